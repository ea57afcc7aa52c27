"""An array whose places along one axis are read in another order than they are stored in."""

from collections.abc import Hashable

import numpy as np

from batchloom.formats.array import Array, Box
from batchloom.formats.composed import ComposedArray, Read
from batchloom.formats.sparse import SparseMatrix
from batchloom.ranges import Ints
from batchloom.sampling.hashing import digest
from batchloom.storage.store import Store


def reordered(array: Array, axis: int, order: Ints) -> Array:
    """What `array.take(order, axis)` would be. `order` names each place once."""
    if isinstance(array, SparseMatrix) and axis != array.axis:
        return array.reordered(order)
    return _ReorderedArray(array, axis, order)


class _ReorderedArray(ComposedArray):
    def __init__(self, stored: Array, axis: int, order: Ints) -> None:
        super().__init__(stored.file, stored.name, stored.shape, stored.dtype, stored.chunks)
        self.method = f"reordered along axis {axis}; {stored.method}"
        self.meaning = stored.meaning
        self._stored = stored
        self._axis = axis
        self._order = order

    @property
    def key(self) -> Hashable:
        return self._stored.key, self._axis, digest(self._order)

    @property
    def identity(self) -> Hashable:
        return self._stored.identity

    def verify(self, store: Store) -> None:
        self._stored.verify(store)

    def compose(self, box: Box, read: Read, out: np.ndarray) -> None:
        places = self._order[box[self._axis]]
        first = int(places.min())
        stored_box = (*box[: self._axis], slice(first, int(places.max()) + 1), *box[self._axis + 1 :])
        out[...] = read(self._stored, stored_box).take(places - first, self._axis)
