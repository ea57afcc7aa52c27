"""Columns as arrays. Lists of one length are axes, and any others are variable-length rows."""

import contextlib
import threading
import time
from collections.abc import Hashable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import h5py
import numpy as np

from batchloom.errors import DamagedRows
from batchloom.formats.array import Array, Box, field_error
from batchloom.formats.arrow.groups import Leaf, LeafSizes, RowGroups, Undecodable
from batchloom.formats.composed import UnevenArray
from batchloom.formats.dtypes import is_text
from batchloom.ranges import Ints, edges_of, ints, range_of
from batchloom.storage.store import Store

_with_nulls = threading.local()  # the group that a thread last found a null in, as its other rows then come one by one


class Unfolded(NamedTuple):
    """Some rows of a leaf, with their lists taken apart. Bytes count as a list of uint8."""

    offsets: list[Ints]  # for each depth of lists, from the outermost: where each list starts among the next
    values: np.ndarray

    @property
    def widths(self) -> list[int]:
        """For each depth, the length of its lists, or 0 if they differ."""
        return [_one_length(offsets) or 0 for offsets in self.offsets]


class NullValue(Exception):
    """Its argument is the first row that has one."""


def unfolded(column: Any, leaf: Leaf) -> Unfolded:
    """Take a `pyarrow.Array` apart, or raise `NullValue`."""
    import pyarrow
    from pyarrow import types

    members = iter(leaf.names[1:])
    offsets: list[Ints] = []

    def add_depth(starts: np.ndarray) -> slice:
        offsets.append(starts.astype(np.int64) - starts[0])
        return slice(int(starts[0]), int(starts[-1]))

    while True:
        column = getattr(column, "storage", column)
        if types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if column.null_count:
            position = int(column.is_null().to_numpy(zero_copy_only=False).argmax())
            for starts in reversed(offsets):
                position = int(range_of(starts, position))
            raise NullValue(position)

        kind = column.type
        if types.is_struct(kind):
            column = column.field(next(members))
        elif types.is_fixed_size_list(kind):
            column = column.values[add_depth((column.offset + np.arange(len(column) + 1)) * kind.list_size)]
        elif is_list(kind):
            column = column.values[add_depth(column.offsets.to_numpy() if len(column) else ints([0]))]
        elif is_bytes(kind):
            column = column.cast(pyarrow.large_binary())
            _, starts, data = column.buffers()
            used = add_depth(np.frombuffer(starts, np.int64, len(column) + 1, 8 * column.offset))
            return Unfolded(offsets, np.frombuffer(data or b"", np.uint8)[used])
        else:
            return Unfolded(offsets, column.to_numpy(zero_copy_only=False))


def is_list(kind: Any) -> bool:
    from pyarrow import types

    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def is_bytes(kind: Any) -> bool:
    return "binary" in str(kind) and not kind.num_fields


def _one_length(offsets: Ints) -> int | None:
    lengths = np.diff(offsets)
    return int(lengths[0]) if len(lengths) and (lengths == lengths[0]).all() else None


class _LeafArray(UnevenArray):
    """What is made of one leaf. Its chunks are the file's groups."""

    method = "threads: pyarrow, a group of rows at a time"

    def __init__(
        self, groups: RowGroups, leaf: Leaf, edges: Ints, row_shape: tuple[int, ...], stored: np.dtype
    ) -> None:
        super().__init__(groups.file, ".".join(leaf.names), edges, row_shape, stored)
        self.groups = groups
        self.leaf = leaf
        self.address = leaf.number

    @property
    def key(self) -> Hashable:
        return super().key, type(self).__name__

    def _rows(self, group: int, rows: slice, store: Store) -> Unfolded:
        """Some of a group's rows, which are counted from its first."""
        key = self.file, self.leaf, group
        column: Any
        known_key, column = getattr(_with_nulls, "group", (None, None))
        if known_key != key:
            _with_nulls.group = None, None
            column = self._decoded(group, store)
        try:
            return unfolded(column[rows], self.leaf)
        except NullValue as null:
            _with_nulls.group = key, column
            row = int(self.groups.edges[group]) + (rows.start or 0) + null.args[0]
            cause = f"row {row} has a null, which no batch can hold. Fill or drop such rows, or set `max_damaged`"
            raise field_error(self.file.path, self.name, cause, range(row, row + 1), DamagedRows) from None

    def _decoded(self, group: int, store: Store) -> Any:
        started = time.perf_counter()
        with self._naming_damage(group):
            column = self.groups.decoded(group, self.leaf, store)
            if len(column) != len(self._rows_of(group)):
                raise Undecodable(f"it has {len(column)} rows")
        store.count(bytes_decoded=column.get_total_buffer_size(), decode_seconds=time.perf_counter() - started)
        return column

    def _rows_of(self, group: int) -> range:
        return range(*self.groups.edges[group : group + 2].tolist())

    @contextlib.contextmanager
    def _naming_damage(self, group: int) -> Iterator[None]:
        try:
            yield
        except Undecodable as error:
            raise self.damage(error, self._rows_of(group)) from error


class VariableColumn(_LeafArray):
    """Each row is an array of its own length, with an axis for each depth of its lists."""

    def __init__(self, groups: RowGroups, leaf: Leaf, element: np.dtype, content_bytes: int) -> None:
        super().__init__(groups, leaf, groups.edges, (), h5py.vlen_dtype(element))
        self.content_bytes = content_bytes

    def read_chunk(self, chunk: int, box: Box, store: Store, out: np.ndarray) -> None:
        (starts, *inner), values = self._rows(chunk, box[0], store)
        values = values.copy()  # a view would keep all of the group alive
        for row, (start, stop) in enumerate(pairwise(starts.tolist())):
            shape = [stop - start]
            for offsets in inner:
                width = _one_length(offsets[start : stop + 1]) if start < stop else 0
                if width is None:
                    row += self._rows_of(chunk)[box[0].start]
                    raise self.error(f"the lists inside row {row} differ in length. Pad them, or lay them end to end")
                shape.append(width)
                start, stop = offsets[start], offsets[stop]
            out[row] = values[start:stop].reshape(shape) if inner else values[start:stop]


class DenseColumn(_LeafArray):
    """Numbers, times or texts, alone or in lists of one length."""

    def __init__(
        self, groups: RowGroups, leaf: Leaf, row_shape: tuple[int, ...], element: np.dtype, content_bytes: int
    ) -> None:
        super().__init__(groups, leaf, groups.edges, row_shape, element)
        self.content_bytes = content_bytes

    def read_chunk(self, chunk: int, box: Box, store: Store, out: np.ndarray) -> None:
        values = self._checked(self._rows(chunk, box[0], store), chunk)
        out[...] = values.reshape(len(out), *self.shape[1:])[:, *box[1:]]

    def _checked(self, rows: Unfolded, chunk: int) -> np.ndarray:
        return rows.values


class EvenLists(DenseColumn):
    """Lists whose type allows any length, but which have one: in the first rows, and on average in each group."""

    def as_variable(self) -> Array:
        """For a field whose other files have other lengths."""
        return self if is_text(self.dtype) else VariableColumn(self.groups, self.leaf, self.stored, self.nbytes)

    def _checked(self, rows: Unfolded, chunk: int) -> np.ndarray:
        if tuple(rows.widths) != self.shape[1:]:
            raise self.error(
                f"its first rows all have the shape {self.shape[1:]}, but some from row {self._rows_of(chunk)[0]} on "
                "have not. Write the file with rows of two shapes at its start, to have all read as ragged"
            )
        return rows.values


class ListLengths(_LeafArray):
    """The length of each row's list."""

    def __init__(self, groups: RowGroups, leaf: Leaf) -> None:
        super().__init__(groups, leaf, groups.edges, (), np.dtype(np.int64))

    def read_chunk(self, chunk: int, box: Box, store: Store, out: np.ndarray) -> None:
        out[...] = np.diff(self._rows(chunk, box[0], store).offsets[0])


class FlatValues(_LeafArray):
    """The values of all rows' lists, end to end."""

    def __init__(self, groups: RowGroups, leaf: Leaf, element: np.dtype, sizes: LeafSizes, store: Store) -> None:
        counts = sizes.values.copy()
        lengths = ListLengths(groups, leaf)
        for group in np.flatnonzero(~sizes.are_exact).tolist():
            counts[group] = len(lengths._rows(group, slice(None), store).values)
        super().__init__(groups, leaf, edges_of(counts), (), element)

    def read_chunk(self, chunk: int, box: Box, store: Store, out: np.ndarray) -> None:
        out[...] = self.group(chunk, store).values[box]

    def group(self, chunk: int, store: Store) -> Unfolded:
        """All rows of a group."""
        rows = self._rows(chunk, slice(None), store)
        if len(rows.values) != self.edges[chunk + 1] - self.edges[chunk]:
            raise self.damage("its lists do not hold as many values as its metadata says", self._rows_of(chunk))
        return rows
