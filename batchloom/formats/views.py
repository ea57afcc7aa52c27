"""Arrays that are parts of stored ones, or other shapes of them."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from batchloom.formats import dtypes
from batchloom.formats.array import Array, Box
from batchloom.formats.storage import ChunkStorage, in_one_piece, strides_of
from batchloom.io.store import Store
from batchloom.sampling.frozen import flattened_chunk


class _Part(Array):
    """Some of the values of `outer`."""

    outer: Array

    def _adopt(self, outer: Array) -> None:
        self.outer = outer
        self.method = outer.method
        self.encoded = outer.encoded
        self.meaning = outer.meaning

    @property
    def base(self) -> Array:
        return self.outer.base

    def verify(self, store: Store) -> None:
        self.outer.verify(store)


def _inside_elements(storage: ChunkStorage | None, kind: np.dtype, offset: int) -> ChunkStorage | None:
    """The storage of values of this type, which may add axes, that lie at an offset in each element."""
    if storage is None:
        return None
    return replace(
        storage,
        tile=storage.tile + kind.shape,
        strides=storage.strides + strides_of(kind.shape, kind.base.itemsize),
        origin=storage.origin + (0,) * len(kind.shape),
        start=storage.start + offset,
    )


class TableColumn(_Part):
    """One column of a compound table."""

    def __init__(self, table: Array, column: str) -> None:
        assert table.stored.fields is not None
        kind, offset, *_ = table.stored.fields[column]
        super().__init__(table.file, f"{table.name}.{column}", table.shape, kind, table.chunks)
        self._adopt(table)
        self.column = column
        self.storage = _inside_elements(table.storage, kind, offset)

    @property
    def key(self) -> Hashable:
        return self.outer.key, self.column

    def base_box(self, box: Box) -> Box:
        return self.outer.base_box(box[: len(self.outer.shape)])

    def pick(self, base_values: np.ndarray, box: Box) -> np.ndarray:
        axes = len(self.outer.shape)
        inner: Any = ..., *box[axes:]
        return self.outer.pick(base_values, box[:axes])[self.column][inner]


class _AsNumbers(_Part):
    def __init__(self, outer: Array) -> None:
        kind = dtypes.numeric(outer.stored)
        super().__init__(outer.file, outer.name, outer.shape, kind, outer.chunks)
        self._adopt(outer)
        self.storage = _inside_elements(outer.storage, kind, 0)
        times = [leaf.name for leaf in dtypes.leaves(outer.stored) if leaf.kind in "mM"]
        self.meaning = replace(outer.meaning, time_unit=", ".join(times))

    @property
    def key(self) -> Hashable:
        return self.outer.key, "as numbers"

    def base_box(self, box: Box) -> Box:
        return self.outer.base_box(box[: len(self.outer.shape)])

    def pick(self, base_values: np.ndarray, box: Box) -> np.ndarray:
        axes = len(self.outer.shape)
        inner: Any = ..., *box[axes:]
        return dtypes.as_numeric(self.outer.pick(base_values, box[:axes]))[inner]


def as_numbers(array: Array) -> Array:
    """The array with its times as int64, and its opaque elements as a further axis of uint8."""
    return _AsNumbers(array) if any(leaf.kind in "mMV" for leaf in dtypes.leaves(array.stored)) else array


class SlicedArray(_Part):
    """Every `step`-th element from `start` to `stop` along one axis. The others are never copied."""

    def __init__(self, outer: Array, axis: int, start: int, stop: int, step: int = 1) -> None:
        shape = list(outer.shape)
        shape[axis] = len(range(start, stop, step))
        chunks = list(outer.chunks)
        chunks[axis] = -(-chunks[axis] // step)
        super().__init__(outer.file, outer.name, tuple(shape), outer.stored, tuple(chunks))
        self._adopt(outer)
        self.axis = axis
        self.start = start
        self.step = step
        if outer.storage is not None:
            origin = list(outer.storage.origin)
            steps = list(map(outer.storage.step_along, range(len(shape))))
            origin[axis] += start * steps[axis]
            steps[axis] *= step
            self.storage = replace(outer.storage, origin=tuple(origin), steps=tuple(steps))

    @property
    def key(self) -> Hashable:
        return self.outer.key, self.axis, self.start, self.step, self.shape[self.axis]

    def _outer_box(self, box: Box) -> Box:
        side = box[self.axis]
        moved = slice(self.start + side.start * self.step, self.start + (side.stop - 1) * self.step + 1)
        return (*box[: self.axis], moved, *box[self.axis + 1 :])

    def base_box(self, box: Box) -> Box:
        return self.outer.base_box(self._outer_box(box))

    def pick(self, base_values: np.ndarray, box: Box) -> np.ndarray:
        values = self.outer.pick(base_values, self._outer_box(box))
        return values[(*[slice(None)] * self.axis, slice(None, None, self.step))]


class FlattenedArray(_Part):
    """The rows of a two-dimensional array, end to end. Unless they are one run of bytes, only a `Field` reads it."""

    def __init__(self, rows: Array) -> None:
        count, self.width = rows.shape
        one_run = rows.base is rows and rows.run_of(rows.whole) is not None
        chunk = flattened_chunk(rows.shape, rows.chunks, one_run)
        super().__init__(rows.file, rows.name, (count * self.width,), rows.stored, (chunk,))
        self._adopt(rows)
        if one_run:
            self.storage = in_one_piece(self.shape, self.stored.itemsize, rows.run_of(rows.whole) or 0)

    @property
    def base(self) -> Array:
        return self  # its boxes are no boxes of the rows

    @property
    def key(self) -> Hashable:
        return self.outer.key, "flattened"
