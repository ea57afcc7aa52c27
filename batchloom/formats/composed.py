"""Arrays whose values are put together from other arrays, or are already in memory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import h5py
import numpy as np

from batchloom.formats.array import Array, Box, values_in
from batchloom.formats.dtypes import assign_by_name, is_text
from batchloom.storage.files import File

Read = Callable[[Array, Box], np.ndarray]  # gives the values in a box of any array


class ComposedArray(Array, ABC):
    """An array that has no bytes of its own in the file, such as a sparse matrix."""

    @abstractmethod
    def compose(self, box: Box, read: Read, out: np.ndarray) -> None:
        """Fill `out`, which may be strided or of a wider type, from what `read` gives. Safe from any thread."""


class InMemoryArray(ComposedArray):
    """An array so small that its values were read with the metadata, and stay in memory."""

    method = "read with the metadata"
    encoded = False

    def __init__(self, file: File, name: str, values: np.ndarray) -> None:
        super().__init__(file, name, values.shape, values.dtype, chunks=(1,) * values.ndim)
        self.values = values

    def compose(self, box: Box, read: Read, out: np.ndarray) -> None:
        assign_by_name(out, values_in(self.values, box))


class ReferenceArray(ComposedArray):
    """An array whose elements read as the arrays or texts that they point to.

    Attributes:
        targets: An object array of the same shape, with the `Array` that each element points to.
        element: A type that holds the values of all targets.
    """

    method = "references to other arrays"

    def __init__(self, references: Array, targets: np.ndarray, element: np.dtype) -> None:
        shape = references.shape
        stored = element if is_text(element) else h5py.vlen_dtype(element)
        super().__init__(references.file, references.name, shape, stored, chunks=(1,) * len(shape))
        self.targets = targets
        self.element = element
        self.encoded = any(target.encoded for target in targets.flat)

    def compose(self, box: Box, read: Read, out: np.ndarray) -> None:
        for index, target in np.ndenumerate(values_in(self.targets, box)):
            values = read(target, target.whole)
            if is_text(self.element):
                out[index] = values.item()
            else:
                out[index] = np.atleast_1d(values).astype(self.element)


def targets_as_rows(arrays: Sequence[Array], axes: tuple[int, ...]) -> list[Array] | None:
    """The array that each row points to, if every row is a single reference. Otherwise None.

    `axes` are those that count the rows. Such rows can be read by the kernel, without `compose`.
    """
    rows: list[Array] = []
    for array in arrays:
        references = array.base
        if not isinstance(references, ReferenceArray):
            return None
        row_count = math.prod(array.shape[axis] for axis in axes)
        if math.prod(array.shape) != row_count:
            return None

        base_targets = values_in(references.targets, array.base_box(array.whole))
        targets = array.pick(base_targets, array.whole)
        rows += np.moveaxis(targets, axes, range(len(axes))).flat
    return rows or None
