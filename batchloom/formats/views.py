"""Arrays that are parts of other arrays, or their values in another type, shape or order.

All but a reordered array are views, which change the read plan and copy nothing.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from batchloom.formats import dtypes
from batchloom.formats.array import Array, Box, Place
from batchloom.formats.chunks import in_one_piece, strides_of
from batchloom.formats.composed import ComposedArray, Read
from batchloom.formats.sparse import SparseMatrix
from batchloom.ranges import Ints, ceil_div
from batchloom.sampling.frozen import flattened_chunk
from batchloom.sampling.hashing import digest
from batchloom.storage.store import Store


class _ArrayView(Array):
    """A view of the array `outer`, which may itself be a view."""

    def __init__(
        self, outer: Array, name: str, shape: tuple[int, ...], stored: np.dtype, chunks: tuple[int, ...]
    ) -> None:
        super().__init__(outer.file, name, shape, stored, chunks)
        self.outer = outer
        self.method = outer.method
        self.encoded = outer.encoded
        self.meaning = outer.meaning

    @property
    def base(self) -> Array:
        return self.outer.base

    @property
    def identity(self) -> Hashable:
        return self.outer.identity

    def verify(self, store: Store) -> None:
        self.outer.verify(store)

    @property
    def place(self) -> Place:
        return self.outer.place

    def at(self, place: Place) -> Self:
        view = super().at(place)
        view.outer = self.outer.at(place)
        view.name = view.outer.name + self.name.removeprefix(self.outer.name)
        return view


class _ElementView(_ArrayView):
    """A view of the values of type `stored` that lie `offset` bytes into each element of `outer`.

    If that type is itself an array, the view has its axes after those of `outer`.
    """

    def __init__(self, outer: Array, name: str, stored: np.dtype, offset: int) -> None:
        super().__init__(outer, name, outer.shape, stored, outer.chunks)
        storage = outer.storage
        if storage is not None:
            self.storage = replace(
                storage,
                tile=storage.tile + stored.shape,
                strides=storage.strides + strides_of(stored.shape, stored.base.itemsize),
                origin=storage.origin + (0,) * len(stored.shape),
                start=storage.start + offset,
            )

    @property
    def form(self) -> Hashable:
        outer = self.outer.form
        return outer and self._form_with(outer, self.name.removeprefix(self.outer.name))

    def base_box(self, box: Box) -> Box:
        return self.outer.base_box(box[: len(self.outer.shape)])

    def pick(self, base_values: np.ndarray, box: Box) -> np.ndarray:
        outer_axes = len(self.outer.shape)
        outer_values = self.outer.pick(base_values, box[:outer_axes])
        index_in_element: Any = (..., *box[outer_axes:])
        return self._view_of(outer_values)[index_in_element]

    def _view_of(self, outer_values: np.ndarray) -> np.ndarray:
        """This view's values, from whole elements of `outer`."""
        raise NotImplementedError


class TableColumn(_ElementView):
    """One column of a compound table."""

    def __init__(self, table: Array, column: str) -> None:
        assert table.stored.fields is not None
        stored, offset, *_title = table.stored.fields[column]
        super().__init__(table, f"{table.name}.{column}", stored, offset)
        self.column = column

    @property
    def key(self) -> Hashable:
        return self.outer.key, self.column

    def _view_of(self, outer_values: np.ndarray) -> np.ndarray:
        return outer_values[self.column]


class _NumericView(_ElementView):
    """The bytes of an array, as its `dtypes.numeric` type."""

    def __init__(self, outer: Array) -> None:
        super().__init__(outer, outer.name, dtypes.numeric(outer.stored), offset=0)
        time_types = [leaf.name for leaf in dtypes.leaves(outer.stored) if leaf.kind in "mM"]
        self.meaning = replace(outer.meaning, time_unit=", ".join(time_types))

    @property
    def key(self) -> Hashable:
        return self.outer.key, "as numbers"

    def _view_of(self, outer_values: np.ndarray) -> np.ndarray:
        return dtypes.as_numeric(outer_values)


class UnsignedView(_ElementView):
    """An array of signed integers, with its bytes taken for unsigned ones."""

    def __init__(self, outer: Array) -> None:
        super().__init__(outer, outer.name, np.dtype(outer.stored.str.replace("i", "u")), offset=0)

    @property
    def key(self) -> Hashable:
        return self.outer.key, "unsigned"

    def _view_of(self, outer_values: np.ndarray) -> np.ndarray:
        return outer_values.astype(self.dtype)


def as_numbers(array: Array) -> Array:
    """The array with its times as int64, and its opaque elements as a further axis of uint8."""
    if any(leaf.kind in "mMV" for leaf in dtypes.leaves(array.stored)):
        return _NumericView(array)
    return array


class SlicedArray(_ArrayView):
    """Every `step`-th element from `start` to `stop` along one axis. The others are never copied."""

    def __init__(self, outer: Array, axis: int, start: int, stop: int, step: int = 1) -> None:
        shape = list(outer.shape)
        shape[axis] = len(range(start, stop, step))
        chunks = list(outer.chunks)
        chunks[axis] = ceil_div(chunks[axis], step)
        super().__init__(outer, outer.name, tuple(shape), outer.stored, tuple(chunks))
        self.axis = axis
        self.start = start
        self.step = step

        if outer.storage is not None:
            origin = list(outer.storage.origin)
            steps = [outer.storage.step_along(any_axis) for any_axis in range(len(shape))]
            origin[axis] += start * steps[axis]
            steps[axis] *= step
            self.storage = replace(outer.storage, origin=tuple(origin), steps=tuple(steps))

    @property
    def key(self) -> Hashable:
        return self.outer.key, self.axis, self.start, self.step, self.shape[self.axis]

    def _outer_box(self, box: Box) -> Box:
        """The smallest box of `outer` that holds this box, with the skipped elements in between."""
        side = box[self.axis]
        first = self.start + side.start * self.step
        last = self.start + (side.stop - 1) * self.step
        return (*box[: self.axis], slice(first, last + 1), *box[self.axis + 1 :])

    def base_box(self, box: Box) -> Box:
        return self.outer.base_box(self._outer_box(box))

    def pick(self, base_values: np.ndarray, box: Box) -> np.ndarray:
        values = self.outer.pick(base_values, self._outer_box(box))
        earlier_axes = [slice(None)] * self.axis
        return values[(*earlier_axes, slice(None, None, self.step))]


class FlattenedArray(_ArrayView):
    """The rows of a two-dimensional array, end to end. Unless they are one run of bytes, only a `Field` reads it."""

    def __init__(self, rows: Array) -> None:
        row_count, width = rows.shape
        run_offset = rows.run_of(rows.whole) if rows.base is rows else None
        chunk = flattened_chunk(rows.shape, rows.chunks, run_offset is not None)
        super().__init__(rows, rows.name, (row_count * width,), rows.stored, chunks=(chunk,))
        self.width = width
        if run_offset is not None:
            self.storage = in_one_piece(self.shape, self.stored.itemsize, run_offset)

    @property
    def base(self) -> Array:
        return self  # a range of it is no box of the rows, so it cannot be read as a view of them

    @property
    def key(self) -> Hashable:
        return self.outer.key, "flattened"


def reordered(array: Array, axis: int, order: Ints) -> Array:
    """What `array.take(order, axis)` would be. `order` names each index once."""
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
        indices = self._order[box[self._axis]]
        first = int(indices.min())
        stored_box = (*box[: self._axis], slice(first, int(indices.max()) + 1), *box[self._axis + 1 :])
        out[...] = read(self._stored, stored_box).take(indices - first, self._axis)
