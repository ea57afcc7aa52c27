"""Compressed sparse matrices. A line is a row of a CSR matrix, or a column of a CSC one."""

import math
from collections.abc import Hashable, Sequence
from itertools import pairwise

import numpy as np

from batchloom.formats.array import Array, Box
from batchloom.formats.composed import ComposedArray, Read
from batchloom.io.store import Store
from batchloom.ranges import Ints
from batchloom.sampling import frozen
from batchloom.sizes import MIB

_DENSE_BYTES = 4 * MIB  # of dense rows at a time, on their way to being held sparse

Entries = tuple[Ints, np.ndarray, np.ndarray]  # where each line starts and the last stops; the places; the values


class SparseMatrix(ComposedArray):
    """It reads as the dense matrix. `indptr` has been checked, and `indices` are checked as they are read."""

    def __init__(self, name: str, shape: tuple[int, int], axis: int, indptr: Ints, indices: Array, data: Array) -> None:
        self.axis = axis  # of the lines
        self.width = shape[1 - axis]
        self.indptr = indptr
        self.indices = indices
        self.data = data
        self.place_dtype = np.dtype(np.uint16 if self.width <= 2**16 else np.int64 if self.width > 2**31 else np.int32)
        entries = int(indptr[-1] - indptr[0])
        self.line_bytes = frozen.sparse_line_bytes(shape[axis], entries, self.width, data.stored.itemsize)
        super().__init__(data.file, name, shape, data.dtype, (1, 1))
        # Set apart, as the bound on a chunk's size would count it dense.
        lines = frozen.sparse_chunk(shape[axis], entries, max(data.chunks[0], indices.chunks[0]))
        self.chunks = (max(1, self.width), lines) if axis else (lines, max(1, self.width))
        self.encoded = data.encoded or indices.encoded
        self.method = f"sparse {'CSC' if axis else 'CSR'}; {data.method}"

    @property
    def key(self) -> Hashable:
        return self.data.key, "sparse"

    def verify(self, store: Store) -> None:
        self.indices.verify(store)
        self.data.verify(store)

    def entries(self, lines: slice, read: Read) -> Entries:
        """Those of some lines, with no place twice in a line."""
        edges = self.indptr[lines.start : lines.stop + 1]
        stored = (slice(int(edges[0]), int(edges[-1])),)
        edges = edges - edges[0]
        places = read(self.indices, stored)
        values = read(self.data, stored)
        if len(places) and (places.min() < 0 or places.max() >= self.width):
            entry = int(np.argmax((places < 0) | (places >= self.width)))
            line = lines.start + int(edges.searchsorted(entry, "right")) - 1
            raise self.error(
                f"its sparse index is broken: row {line} names the place {places[entry]} in {self.indices.name!r}, "
                f"but a row has {self.width}. Write the matrix again",
                range(line, line + 1),
            )
        places = places.astype(self.place_dtype, copy=False)
        if _ascend_in_each_line(edges, places):
            return edges, places, values
        return _without_repeats((edges, places, values), self.width)

    def compose(self, box: Box, read: Read, out: np.ndarray) -> None:
        edges, places, values = self.entries(box[self.axis], read)
        lines = np.arange(len(edges) - 1).repeat(np.diff(edges))
        side = box[1 - self.axis]
        if side.stop - side.start < self.width:
            inside = (places >= side.start) & (places <= side.stop - 1)
            lines = lines[inside]
            places = places[inside].astype(np.int64) - side.start
            values = values[inside]
        target = out.T if self.axis else out
        target[...] = 0
        target[lines, places] = values


def _ascend_in_each_line(edges: Ints, places: np.ndarray) -> bool:
    ascends = np.ones(len(places) + 1, bool)
    np.greater(places[1:], places[:-1], out=ascends[1:-1])
    ascends[edges] = True
    return bool(ascends.all())


def _without_repeats(entries: Entries, width: int) -> Entries:
    """Entries at one place add up, as in SciPy."""
    edges, places, values = entries
    line_starts = np.arange(len(edges)) * width
    flat = line_starts[:-1].repeat(np.diff(edges)) + places
    ordered = np.sort(flat)
    is_new = np.append(True, ordered[1:] != ordered[:-1])
    if is_new.all():
        return entries
    firsts = np.flatnonzero(is_new)
    sums = np.add.reduceat(values[flat.argsort(kind="stable")], firsts, dtype=values.dtype)
    flat = ordered[firsts]
    return flat.searchsorted(line_starts), (flat % width).astype(places.dtype), sums


def has_sparse_rows(arrays: Sequence[Array], axes: tuple[int, ...]) -> bool:
    """Whether these are all sparse matrices, or views of them, with lines as their rows."""
    for array in arrays:
        matrix = array.base
        if isinstance(matrix, SparseMatrix) and len(array.shape) == 2 and axes and axes[0] != matrix.axis:
            layout, lines = ("CSC", "columns") if matrix.axis else ("CSR", "rows")
            method = "tocsr" if matrix.axis else "tocsc"
            raise array.error(
                f"it is a {layout} matrix of shape {matrix.shape}, of which only whole {lines} can be read. Set "
                f"row_axis={matrix.axis} if those are the samples, or store it with `{method}()`"
            )
    return len(axes) == 1 and all(isinstance(array.base, SparseMatrix) for array in arrays)


class SparseRows(ComposedArray):
    """The rows of a sparse matrix, or of a view of one, as a cache holds them: a pair of places and values each."""

    def __init__(self, array: Array, axis: int) -> None:
        matrix = array.base
        assert isinstance(matrix, SparseMatrix)
        super().__init__(array.file, array.name, (array.shape[axis],), np.dtype(object), (array.chunks[axis],))
        self.array = array
        self.axis = axis
        self.matrix = matrix
        self.encoded = matrix.encoded
        self.method = matrix.method
        self.held_bytes = array.shape[axis] * matrix.line_bytes

    @property
    def key(self) -> Hashable:
        return self.array.key, self.axis, "rows"

    def compose(self, box: Box, read: Read, out: np.ndarray) -> None:
        [rows] = box
        if self.array is self.matrix:
            out[:] = _as_pairs(self.matrix.entries(rows, read))
            return
        read_once = _ReadAhead(self.matrix, self.array.base_box(self._box(rows))[self.matrix.axis], read)
        step = max(1, _DENSE_BYTES // max(1, self.matrix.width * self.matrix.dtype.itemsize))
        for start in range(rows.start, rows.stop, step):
            stop = min(rows.stop, start + step)
            out[start - rows.start : stop - rows.start] = _as_pairs(self._of_view(slice(start, stop), read_once))

    def _box(self, rows: slice) -> Box:
        return tuple(rows if axis == self.axis else side for axis, side in enumerate(self.array.whole))

    def _of_view(self, rows: slice, read: Read) -> Entries:
        box = self._box(rows)
        base_box = self.array.base_box(box)
        base_values = np.empty([side.stop - side.start for side in base_box], self.matrix.dtype)
        self.matrix.compose(base_box, read, base_values)
        values = np.moveaxis(self.array.pick(base_values, box), self.axis, 0)
        values = values.reshape(len(values), math.prod(values.shape[1:]))
        lines, places = np.nonzero(values)
        place_dtype = np.min_scalar_type(values.shape[1])
        return lines.searchsorted(np.arange(len(values) + 1)), places.astype(place_dtype), values[lines, places]


class _ReadAhead:
    """Serves the entries of some lines piece by piece, so that their chunks are decoded once."""

    def __init__(self, matrix: SparseMatrix, lines: slice, read: Read) -> None:
        self._start = int(matrix.indptr[lines.start])
        stored = (slice(self._start, int(matrix.indptr[lines.stop])),)
        self._values = {array: read(array, stored) for array in (matrix.indices, matrix.data)}

    def __call__(self, array: Array, box: Box) -> np.ndarray:
        return self._values[array][box[0].start - self._start : box[0].stop - self._start]


def _as_pairs(entries: Entries) -> np.ndarray:
    edges, places, values = entries
    pairs = ((places[start:stop], values[start:stop]) for start, stop in pairwise(edges.tolist()))
    return np.fromiter(pairs, object, len(edges) - 1)


def densified(pairs: np.ndarray, row_shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Dense rows from an array of what `SparseRows` gives."""
    width = math.prod(row_shape)
    dense = np.zeros(pairs.size * width, dtype)
    if dense.size:
        places, values = zip(*pairs.flat, strict=True)
        flat = np.arange(0, dense.size, width).repeat(list(map(len, places)))
        flat += np.concatenate(places)
        dense[flat] = np.concatenate(values)
    return dense.reshape(*pairs.shape, *row_shape)
