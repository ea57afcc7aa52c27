"""Fields whose rows are volumes, of which only boxes are ever read."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property

import numpy as np

from batchloom.formats.array import Array
from batchloom.io.store import Store, maps_allowed
from batchloom.kernel.tables import Bytes
from batchloom.ranges import Ints, edges_of, ints, range_of
from batchloom.reading import engine
from batchloom.reading.field import Field, Request
from batchloom.reading.plan import Boxes, pieces_of


class VolumeField(Field):
    """Its row shape is that of a box: `sides` along some axes of a row, and all of the others.

    Requests say where each box starts with their `corners`. The volumes may differ in size along those axes.
    """

    _may_hold_sparse = False  # boxes are cut from dense tiles

    def __init__(self, arrays: Sequence[Array], axes: tuple[int, ...], sides: Mapping[int, int]) -> None:
        self._sides = sides
        super().__init__(arrays, axes)
        self.least_bytes = max(map(_chunk_bytes, self.arrays))
        self.coarsest = max(self.arrays, key=_chunk_bytes)

    def row_shape_of(self, array: Array) -> tuple[int, ...]:
        return tuple(self._sides.get(axis, length) for axis, length in enumerate(super().row_shape_of(array)))

    @cached_property
    def key(self) -> Hashable:
        return super().key, tuple(self._sides.items())

    @cached_property
    def base_key(self) -> Hashable:
        return self.key

    @property
    def decoded_bytes(self) -> int:
        """Of all its volumes, as a cache holds them."""
        return len(self.tiles) * self.tiles.most_bytes if self.encoded else sum(array.nbytes for array in self.arrays)

    def chunk_along(self, number: int) -> int:
        """The longest chunk along one of the axes that are cut."""
        leading = len(self.planner.axes[0]) - len(self.row_shape)
        return int(self.tiles.sides[:, leading + list(self._sides)[number]].max()) if self.encoded else 1

    @cached_property
    def tiles(self) -> "Tiles":
        return Tiles(self)


def _chunk_bytes(array: Array) -> int:
    return math.prod(map(min, array.chunks, array.shape)) * array.stored.itemsize


def boxes_of(request: Request, runs: Ints) -> Boxes:
    """The boxes of these runs of a request. Each goes to its run's row in an array from the field's `empty`."""
    field = request.field
    assert request.corners is not None
    rows = request.starts.reshape(-1)[runs]
    parts = range_of(field.edges, rows)
    rows = rows - field.edges[parts]
    leading = len(field.planner.axes[0]) - len(field.row_shape)
    places = np.divmod(rows, field.steps[parts]) if leading == 2 else (rows,)
    corners = np.column_stack([*places, request.corners[runs]])
    shape = (1,) * leading + field.row_shape
    strides = _strides_of(ints([shape]), field.held_dtype.itemsize)[0]
    return Boxes(parts, corners, np.broadcast_to(ints(shape), corners.shape), runs * field.held_row_bytes, strides)


def _strides_of(shapes: Ints, itemsize: int) -> Ints:
    strides = np.full_like(shapes, itemsize)
    strides[:, :-1] *= shapes[:, :0:-1].cumprod(1)[:, ::-1]
    return strides


def read_boxes(field: Field, boxes: Boxes, target: Bytes, store: Store) -> None:
    """Fill boxes of a field's arrays, in the type that its rows are held in."""
    boxes = boxes._replace(target_strides=np.broadcast_to(boxes.target_strides, boxes.corners.shape))
    planned = field.scratch_needed[boxes.arrays] <= store.scratch
    if planned.any():
        for plan in field.planner.plans(Boxes(*(column[planned] for column in boxes)), 0, maps_allowed()):
            engine.load(plan, [target], store)
    for part, corner, extents, start, strides in zip(*(column[~planned].tolist() for column in boxes), strict=True):
        # From the order of a box's axes to that of the array's.
        axes = field.planner.axes[part]
        stored = [axes.index(axis) for axis in range(len(field.parts[part].array.shape))]
        box = tuple(slice(corner[at], corner[at] + extents[at]) for at in stored)
        shape = [extents[at] for at in stored]
        out = np.ndarray(shape, field.held_dtype, target, start, [strides[at] for at in stored])
        engine.read(field.parts[part].array, box, store, out)


class Tiles:
    """The chunks of a field's arrays, numbered through them all. Tables have a row for each array."""

    def __init__(self, field: Field) -> None:
        described = [
            [(1, 1, 0) if axis is None else _tile_along(part.array, axis) for axis in axes]
            for part, axes in zip(field.parts, field.planner.axes, strict=True)
        ]
        self.lengths, self.sides, self.phases = np.moveaxis(ints(described), 2, 0)
        self.counts = -(-(self.lengths + self.phases) // self.sides)
        self.edges = edges_of(self.counts.prod(1))
        self.itemsize = field.held_dtype.itemsize
        self.strides = _strides_of(np.minimum(self.sides, self.lengths), self.itemsize)  # inside a tile
        self.most_bytes = int(np.minimum(self.sides, self.lengths).prod(1).max()) * self.itemsize
        self._numbering = _strides_of(self.counts, 1)

    def __len__(self) -> int:
        return int(self.edges[-1])

    def touched(self, boxes: Boxes) -> tuple[Ints, Ints, Ints]:
        """For each piece of a box that lies in one tile: the box, the tile's number, and the tile's corner."""
        sides = self.sides[boxes.arrays]
        shifted = boxes.corners + self.phases[boxes.arrays]
        first_cells = shifted // sides
        counts = (shifted + boxes.extents - 1) // sides - first_cells + 1
        box, cells = (np.concatenate(column) for column in zip(*pieces_of(first_cells, counts), strict=True))
        order = box.argsort(kind="stable")
        box = box[order]
        cells = cells[order]
        parts = boxes.arrays[box]
        return box, self.edges[parts] + (cells * self._numbering[parts]).sum(1), cells

    def bounds(self, parts: Ints, cells: Ints) -> tuple[Ints, Ints]:
        starts = cells * self.sides[parts] - self.phases[parts]
        return np.maximum(0, starts), np.minimum(self.lengths[parts], starts + self.sides[parts])

    def boxes(self, numbers: Ints, target_starts: Ints) -> Boxes:
        parts = range_of(self.edges, numbers)
        cells = (numbers - self.edges[parts])[:, None] // self._numbering[parts] % self.counts[parts]
        starts, stops = self.bounds(parts, cells)
        return Boxes(parts, starts, stops - starts, target_starts, self.strides[parts])


def _tile_along(array: Array, axis: int) -> tuple[int, int, int]:
    """An axis's length, that of its tiles, and how far the first tile starts before the array does."""
    length = array.shape[axis]
    if not array.encoded:  # in a field with compressed files, plain ones are kept in slices
        return length, length if axis >= len(array.shape) - 2 else 1, 0
    chunk = array.chunks[axis]
    storage = array.storage
    phase = 0 if storage is None else storage.origin[axis] // storage.step_along(axis) % chunk
    return length, chunk, phase
