"""Compressed sparse matrices.

A line is a row of a CSR matrix, or a column of a CSC one. An entry is a stored value, with its index in its line.
"""

import copy
import math
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from batchloom.buffers import Buffers
from batchloom.formats.array import Array, Box
from batchloom.formats.composed import ComposedArray, Read
from batchloom.ranges import Ints
from batchloom.sampling import frozen
from batchloom.sampling.hashing import digest
from batchloom.sizes import MIB
from batchloom.storage.store import Store

_DENSE_BYTES_AT_A_TIME = 4 * MIB  # the rows of a view are dense for a moment, on their way into the cache


class SparseLines(NamedTuple):
    """The entries of some consecutive lines, as in SciPy: line i has those from `indptr[i]` to `indptr[i + 1]`."""

    indptr: Ints  # it starts at 0
    indices: np.ndarray
    values: np.ndarray


class SparseMatrix(ComposedArray):
    """A CSR or CSC matrix, which reads as the dense matrix.

    Attributes:
        axis: The axis that counts the lines: 0 for CSR, and 1 for CSC.
        width: The length of a line.
        indptr: Where each line's entries start, and where the last stop. The caller has checked it.
        indices: The stored index of each entry. They are checked as they are read.
        data: The stored value of each entry.
        line_bytes: About how much memory one line takes in the cache.
    """

    def __init__(self, name: str, shape: tuple[int, int], axis: int, indptr: Ints, indices: Array, data: Array) -> None:
        # The real chunks are set below, since the base class would count their size as dense and might refuse it.
        super().__init__(data.file, name, shape, data.dtype, chunks=(1, 1))
        self.axis = axis
        self.width = shape[1 - axis]
        self.indptr = indptr
        self.indices = indices
        self.data = data
        self.encoded = data.encoded or indices.encoded
        self.method = f"sparse {self.layout}; {data.method}"
        self._index_dtype = _smallest_index_dtype(self.width)
        self._new_indices: np.ndarray | None = None  # the index that each stored one stands for

        line_count = shape[axis]
        entry_count = int(indptr[-1] - indptr[0])
        self.line_bytes = frozen.sparse_line_bytes(line_count, entry_count, self.width, data.stored.itemsize)

        entries_per_chunk = max(data.chunks[0], indices.chunks[0])
        lines_per_chunk = frozen.sparse_chunk(line_count, entry_count, entries_per_chunk)
        whole_line = max(1, self.width)
        self.chunks = (lines_per_chunk, whole_line) if axis == 0 else (whole_line, lines_per_chunk)

    @property
    def layout(self) -> str:
        return "CSR" if self.axis == 0 else "CSC"

    @property
    def key(self) -> Hashable:
        return self.data.key, "sparse", digest(self._new_indices)

    @property
    def identity(self) -> Hashable:
        return self.data.identity

    def reordered(self, order: Ints) -> "SparseMatrix":
        """The matrix whose lines have at index i what those of this one have at `order[i]`."""
        matrix = copy.copy(self)
        matrix._new_indices = order.argsort().astype(self._index_dtype)
        return matrix

    def verify(self, store: Store) -> None:
        self.indices.verify(store)
        self.data.verify(store)

    def entries_box(self, lines: slice) -> Box:
        """The box of `indices` and `data` that holds the entries of some lines."""
        return (slice(int(self.indptr[lines.start]), int(self.indptr[lines.stop])),)

    def read_lines(self, lines: slice, read: Read) -> SparseLines:
        """The entries of some lines, with no index twice in a line."""
        indptr = self.indptr[lines.start : lines.stop + 1] - self.indptr[lines.start]
        box = self.entries_box(lines)
        indices = read(self.indices, box)
        values = read(self.data, box)
        self._check_indices(indices, indptr, lines.start)

        entries = SparseLines(indptr, indices.astype(self._index_dtype, copy=False), values)
        if not _indices_ascend(entries):
            entries = _sum_duplicates(entries, self.width)
        return entries if self._new_indices is None else entries._replace(indices=self._new_indices[entries.indices])

    def compose(self, box: Box, read: Read, out: np.ndarray) -> None:
        indptr, indices, values = self.read_lines(box[self.axis], read)
        lines = np.arange(len(indptr) - 1).repeat(np.diff(indptr))

        wanted = box[1 - self.axis]
        if wanted.stop - wanted.start < self.width:
            last = wanted.stop - 1  # `stop` itself may not fit the type of the indices
            is_wanted = (indices >= wanted.start) & (indices <= last)
            lines = lines[is_wanted]
            indices = indices[is_wanted].astype(np.int64) - wanted.start
            values = values[is_wanted]

        out_by_line = out if self.axis == 0 else out.T
        out_by_line[...] = 0
        out_by_line[lines, indices] = values

    def _check_indices(self, indices: np.ndarray, indptr: Ints, first_line: int) -> None:
        if not len(indices) or (indices.min() >= 0 and indices.max() < self.width):
            return
        bad_entry = int(np.argmax((indices < 0) | (indices >= self.width)))
        line = first_line + int(indptr.searchsorted(bad_entry, "right")) - 1
        raise self.error(
            f"its sparse index is broken: row {line} names the place {indices[bad_entry]} in {self.indices.name!r}, "
            f"but a row has {self.width}. Write the matrix again",
            range(line, line + 1),
        )


def _smallest_index_dtype(width: int) -> np.dtype:
    for dtype in (np.uint16, np.int32):
        if width - 1 <= np.iinfo(dtype).max:
            return np.dtype(dtype)
    return np.dtype(np.int64)


def _indices_ascend(entries: SparseLines) -> bool:
    """Whether the indices strictly ascend within each line, which rules out duplicates."""
    indptr, indices, _ = entries
    ascends = np.ones(len(indices) + 1, bool)
    np.greater(indices[1:], indices[:-1], out=ascends[1:-1])
    ascends[indptr] = True  # the first entry of a line has none before it
    return bool(ascends.all())


def _sum_duplicates(entries: SparseLines, width: int) -> SparseLines:
    """Add up the entries that have the same line and index, as SciPy does."""
    indptr, indices, values = entries
    line_starts = np.arange(len(indptr)) * width
    flat_indices = line_starts[:-1].repeat(np.diff(indptr)) + indices
    sorted_indices = np.sort(flat_indices)
    is_first = np.append(True, sorted_indices[1:] != sorted_indices[:-1])
    if is_first.all():
        return entries

    firsts = np.flatnonzero(is_first)
    sorted_values = values[flat_indices.argsort(kind="stable")]
    unique_indices = sorted_indices[firsts]
    return SparseLines(
        indptr=unique_indices.searchsorted(line_starts),
        indices=(unique_indices % width).astype(indices.dtype),
        values=np.add.reduceat(sorted_values, firsts, dtype=values.dtype),
    )


def has_sparse_rows(arrays: Sequence[Array], axes: tuple[int, ...]) -> bool:
    """Whether these are all sparse matrices or views of them, with one axis that counts the rows.

    Raises `DataError` if the rows would cut across the lines of a matrix.
    """
    for array in arrays:
        matrix = array.base
        if isinstance(matrix, SparseMatrix) and len(array.shape) == 2 and axes and axes[0] != matrix.axis:
            lines = "rows" if matrix.axis == 0 else "columns"
            conversion = "tocsc" if matrix.axis == 0 else "tocsr"
            raise array.error(
                f"it is a {matrix.layout} matrix of shape {matrix.shape}, of which only whole {lines} can be read. Set "
                f"row_axis={matrix.axis} if those are the samples, or store it with `{conversion}()`"
            )
    return len(axes) == 1 and all(isinstance(array.base, SparseMatrix) for array in arrays)


class SparseRows(ComposedArray):
    """The rows of a sparse matrix, or of a view of one, in the form that the cache holds.

    It has one axis. Each element is a pair of arrays: the row's indices and its values. `densified` undoes that.
    """

    def __init__(self, array: Array, axis: int) -> None:
        matrix = array.base
        assert isinstance(matrix, SparseMatrix)
        row_count = array.shape[axis]
        super().__init__(array.file, array.name, (row_count,), np.dtype(object), chunks=(array.chunks[axis],))
        self.array = array
        self.axis = axis
        self.matrix = matrix
        self.encoded = matrix.encoded
        self.method = matrix.method
        self.held_bytes = row_count * matrix.line_bytes

    @property
    def key(self) -> Hashable:
        return self.array.key, self.axis, "rows"

    def compose(self, box: Box, read: Read, out: np.ndarray) -> None:
        [rows] = box
        if self.array is self.matrix:
            out[:] = _as_pairs(self.matrix.read_lines(rows, read))
            return

        # A view can pick only from dense values. So a few rows at a time are made dense, and then sparse again.
        lines = self.array.base_box(self._box_of(rows))[self.matrix.axis]
        read_from_memory = _PreloadedEntries(self.matrix, lines, read)
        dense_line_bytes = max(1, self.matrix.width * self.matrix.dtype.itemsize)
        rows_at_a_time = max(1, _DENSE_BYTES_AT_A_TIME // dense_line_bytes)
        for start in range(rows.start, rows.stop, rows_at_a_time):
            stop = min(rows.stop, start + rows_at_a_time)
            entries = self._read_view_rows(slice(start, stop), read_from_memory)
            out[start - rows.start : stop - rows.start] = _as_pairs(entries)

    def _box_of(self, rows: slice) -> Box:
        box = list(self.array.whole)
        box[self.axis] = rows
        return tuple(box)

    def _read_view_rows(self, rows: slice, read: Read) -> SparseLines:
        box = self._box_of(rows)
        base_box = self.array.base_box(box)
        base_values = np.empty([side.stop - side.start for side in base_box], self.matrix.dtype)
        self.matrix.compose(base_box, read, base_values)

        dense = np.moveaxis(self.array.pick(base_values, box), self.axis, 0)
        row_count = len(dense)
        width = math.prod(dense.shape[1:])
        dense = dense.reshape(row_count, width)

        lines, indices = np.nonzero(dense)
        return SparseLines(
            indptr=lines.searchsorted(np.arange(row_count + 1)),
            indices=indices.astype(np.min_scalar_type(width)),
            values=dense[lines, indices],
        )


class _PreloadedEntries:
    """A `Read` for the entries of some lines. It reads them all at once, so that each chunk is decoded once."""

    def __init__(self, matrix: SparseMatrix, lines: slice, read: Read) -> None:
        box = matrix.entries_box(lines)
        self._first_entry = box[0].start
        self._values = {array: read(array, box) for array in (matrix.indices, matrix.data)}

    def __call__(self, array: Array, box: Box) -> np.ndarray:
        [entries] = box
        return self._values[array][entries.start - self._first_entry : entries.stop - self._first_entry]


def _as_pairs(entries: SparseLines) -> np.ndarray:
    """An object array with the indices and the values of each line."""
    indptr, indices, values = entries
    pairs = ((indices[start:stop], values[start:stop]) for start, stop in pairwise(indptr.tolist()))
    return np.fromiter(pairs, object, count=len(indptr) - 1)


def densified(pairs: np.ndarray, row_shape: tuple[int, ...], dtype: np.dtype, buffers: Buffers | None) -> np.ndarray:
    """Dense rows from an array of the pairs that `SparseRows` gives."""
    width = math.prod(row_shape)
    dense = (buffers or np).empty((pairs.size * width,), dtype)
    dense.fill(0)
    if dense.size:
        indices_by_row, values_by_row = zip(*pairs.flat, strict=True)
        entry_counts = list(map(len, indices_by_row))
        flat_indices = np.arange(0, dense.size, width).repeat(entry_counts)
        flat_indices += np.concatenate(indices_by_row)
        dense[flat_indices] = np.concatenate(values_by_row)
    return dense.reshape(*pairs.shape, *row_shape)
