"""Arrays whose values are put together from other arrays or from uneven chunks, or are already in memory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import h5py
import numpy as np

from batchloom.formats.array import Array, Box, values_in
from batchloom.formats.dtypes import assign_by_name, is_text
from batchloom.ranges import Ints
from batchloom.storage.files import File
from batchloom.storage.store import Store

Read = Callable[[Array, Box], np.ndarray]  # gives the values in a box of any array


class ComposedArray(Array, ABC):
    """An array that has no bytes of its own in the file, such as a sparse matrix."""

    @abstractmethod
    def compose(self, box: Box, read: Read, out: np.ndarray) -> None:
        """Fill `out`, which may be strided or of a wider type, from what `read` gives. Safe from any thread."""


class UnevenArray(Array, ABC):
    """An array whose chunks are runs of whole rows, of any lengths, as Parquet's row groups are.

    Attributes:
        edges: The first row of each chunk, then the number of rows. `chunks` has the longest.
        content_bytes: About the size of its variable-length values. It spares decoding some, and orders depend on it.
    """

    content_bytes = 0

    def __init__(self, file: File, name: str, edges: Ints, row_shape: tuple[int, ...], stored: np.dtype) -> None:
        chunks = (int(np.diff(edges).max(initial=1)), *(max(1, length) for length in row_shape))
        super().__init__(file, name, (int(edges[-1]), *row_shape), stored, chunks)
        self.edges = edges

    @abstractmethod
    def read_chunk(self, chunk: int, box: Box, store: Store, out: np.ndarray) -> None:
        """As `read_with_library`, for a box in one chunk. Its rows are counted from the first of that."""

    def chunks_of(self, start: int, stop: int) -> Iterator[tuple[int, range]]:
        """Each chunk that has some of these rows, and which."""
        for chunk in range(self.edges.searchsorted(start, "right") - 1, self.edges.searchsorted(stop)):
            rows = range(max(start, self.edges.item(chunk)), min(stop, self.edges.item(chunk + 1)))
            if rows:
                yield chunk, rows

    def read_with_library(self, box: Box, store: Store, out: np.ndarray) -> None:
        start = box[0].start
        for chunk, rows in self.chunks_of(start, box[0].stop):
            first = self.edges.item(chunk)
            in_chunk = (slice(rows.start - first, rows.stop - first), *box[1:])
            self.read_chunk(chunk, in_chunk, store, out[rows.start - start : rows.stop - start])


def with_uneven_rows(array: Array, axes: Sequence[int | None]) -> UnevenArray | None:
    """The array or its base, if its uneven chunks cut the rows that these axes number."""
    base = array.base
    return base if isinstance(base, UnevenArray) and tuple(axes) == (0,) and array.shape[0] == base.shape[0] else None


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
