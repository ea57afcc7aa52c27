"""Plain rows that are gathered straight from a memory map, so that the page cache does the caching."""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from batchloom.formats.array import Array
from batchloom.formats.storage import strides_of
from batchloom.kernel.tables import Bytes, SpanColumn
from batchloom.reading import engine
from batchloom.reading.field import Field
from batchloom.reading.slabs.base import span_table
from batchloom.storage.files import Unreadable
from batchloom.storage.handle import Handle
from batchloom.storage.store import Store


class _RowView(NamedTuple):
    """How to see the rows of an array in the map of its file."""

    array: Array
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]

    def of(self, mapped: Bytes, field: Field) -> np.ndarray:
        return np.ndarray(self.shape, field.held_dtype, mapped, self.offset, self.strides)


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
        self._views = []
        for part, rows in enumerate(np.diff(field.edges).tolist()):
            layout = row_layout(field, part)
            assert layout is not None
            offset, row_stride = layout
            shape = (rows, *field.held_shape)
            self._views.append(_RowView(field.parts[part].array, shape, offset, (row_stride, *inner_strides)))

    def sources(self, field: Field, store: Store) -> list[np.ndarray]:
        """The arrays that `spans` point into. They are for one gather, as each call checks that the files are whole."""
        return [view.of(engine.mapped(view.array, store), field) for view in self._views]

    def find_row(self, field: Field, row: int, store: Store) -> np.ndarray | None:
        """A view of one row of the field, on an axis of length one. None leaves a failure to the usual way."""
        part = bisect_right(self._edges, row) - 1
        try:
            if part not in self._open_parts:
                view = self._views[part]
                handle = store.handle(view.array.file)
                self._open_parts[part] = handle, view.of(handle.mapped(), field)
            handle, rows = self._open_parts[part]
            handle.check()  # touching the map of a file that has shrunk is fatal
        except (Unreadable, OSError):
            self._open_parts.pop(part, None)
            return None
        return rows[row - self._edges[part], None]


def row_layout(field: Field, part: int) -> tuple[int, int] | None:
    """The offset and the stride of a part's rows, if each is one run of plain bytes, as a batch holds it."""
    array, axes = field.parts[part]
    if field.scratch_needed[part] or array.storage is None:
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
