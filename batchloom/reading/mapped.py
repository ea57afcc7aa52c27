"""Rows that need no slab, since they lie in a memory map or in a user's array as a batch holds them."""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from batchloom.formats.array import Array
from batchloom.formats.chunks import strides_of
from batchloom.formats.objects import MemoryArray
from batchloom.kernel.tables import Bytes, SpanColumn
from batchloom.reading.field import Field, Request
from batchloom.reading.slabs import span_table
from batchloom.storage.files import Unreadable
from batchloom.storage.handle import Handle
from batchloom.storage.store import Store


class _RowView(NamedTuple):
    """How to see the rows of an array in the map of its file."""

    array: Array
    first: int  # among the field's rows
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]

    def of(self, mapped: Bytes, field: Field) -> np.ndarray:
        return np.ndarray(self.shape, field.held_dtype, mapped, self.offset, self.strides)

    def for_request(self, request: Request, store: Store) -> np.ndarray:
        def attempt() -> Bytes:
            handle = store.handle(self.array.file)
            if handle.lacks_bytes():
                self.provide(handle, request, store)
            return handle.mapped()

        with self.array.naming_errors():
            return self.of(store.with_retries(attempt, self.array.file), request.field)

    def provide(self, handle: Handle, request: Request, store: Store) -> None:
        starts = np.maximum(request.starts.reshape(-1) - self.first, 0)
        stops = np.minimum(request.stops.reshape(-1) - self.first, self.shape[0])
        is_here = starts < stops
        sizes = (stops - starts - 1) * self.strides[0] + request.field.held_row_bytes
        handle.provide(self.offset + starts[is_here] * self.strides[0], sizes[is_here], store)


class _MemoryView(NamedTuple):
    rows: np.ndarray

    def for_request(self, request: Request, store: Store) -> np.ndarray:
        return self.rows


def rows_in_memory(field: Field, part: int) -> np.ndarray | None:
    """A part's rows, if they are in a user's array, each as one run of the bytes that a batch holds."""
    array, axes = field.parts[part]
    if not isinstance(array, MemoryArray) or field.held_dtype.hasobject:
        return None
    if array.values.dtype != field.held_dtype:  # not `stored`, since pickling may have changed its byte order
        return None
    rows = np.moveaxis(array.values, axes, range(len(axes))) if axes else array.values[None]
    if len(axes) == 2:
        return rows.reshape(-1, *field.held_shape) if rows.flags.c_contiguous else None
    return rows if rows[:1].flags.c_contiguous and rows.strides[0] >= field.held_row_bytes else None


class MappedRows:
    """Stands in for a slab whose spans, one for each of the field's arrays, are always loaded."""

    by_block = False

    def __init__(self, field: Field) -> None:
        self.spans = span_table(field.edges[:-1], field.edges[1:])
        self.spans[:, SpanColumn.SOURCE] = np.arange(len(field.parts))
        self.spans[:, SpanColumn.POSITION] = 0

        inner_strides = strides_of(field.held_shape, field.held_dtype.itemsize)
        self._edges = field.edges.tolist()
        self._open_parts: dict[int, tuple[Handle, np.ndarray]] = {}  # for `find_row`
        self._views: list[_RowView | _MemoryView] = []
        for part, rows in enumerate(np.diff(field.edges).tolist()):
            if (in_memory := rows_in_memory(field, part)) is not None:
                self._views.append(_MemoryView(in_memory))
                continue
            layout = row_layout(field, part)
            assert layout is not None
            offset, row_stride = layout
            shape = (rows, *field.held_shape)
            strides = (row_stride, *inner_strides)
            self._views.append(_RowView(field.parts[part].array, self._edges[part], shape, offset, strides))

    def sources(self, request: Request, store: Store) -> list[np.ndarray]:
        """The arrays that `spans` point into. They are for one gather, as each call checks that the files are whole."""
        return [view.for_request(request, store) for view in self._views]

    def find_row(self, field: Field, row: int, store: Store) -> np.ndarray | None:
        """A view of one row of the field, on an axis of length one. None leaves a failure to the usual way."""
        part = bisect_right(self._edges, row) - 1
        view = self._views[part]
        if isinstance(view, _MemoryView):
            return view.rows[row - self._edges[part], None]
        try:
            if part not in self._open_parts:
                handle = store.handle(view.array.file)
                self._open_parts[part] = handle, view.of(handle.mapped(), field)
            handle, rows = self._open_parts[part]
            if handle.lacks_bytes():
                view.provide(handle, field.rows([row]), store)
            handle.check()  # touching the map of a file that has shrunk is fatal
        except (Unreadable, OSError):
            self._open_parts.pop(part, None)
            return None
        return rows[row - self._edges[part], None]


def row_layout(field: Field, part: int) -> tuple[int, int] | None:
    """The offset and the stride of a part's rows, if each is one run of plain bytes, as a batch holds it."""
    array, axes = field.parts[part]
    if field.ragged or not field.plannable[part] or array.storage is None:
        return None
    first_row = tuple(slice(0, 1) if axis in axes else side for axis, side in enumerate(array.whole))
    offset = array.run_of(first_row)
    if offset is None:
        return None
    if not axes:  # the whole array is one row
        return offset, field.held_row_bytes
    row_stride = array.storage.strides[axes[-1]]
    if len(axes) == 2:
        trajectory_axis, step_axis = axes
        if array.storage.strides[trajectory_axis] != array.shape[step_axis] * row_stride:
            return None
    return offset, row_stride
