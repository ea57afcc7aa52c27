"""Fields whose rows are volumes, of which only boxes are ever read."""

import copy
import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from batchloom.formats.array import Array
from batchloom.kernel.tables import Bytes
from batchloom.ranges import Ints, c_strides, ceil_div, edges_of, ints, range_of, unravelled
from batchloom.reading.boxes import Read, read
from batchloom.reading.field import Field, Request
from batchloom.reading.plan import Boxes, pieces_of
from batchloom.reading.streams import FieldStreams
from batchloom.sizes import MIB
from batchloom.storage.store import Store

# The order depends on these two, so they may not change.
_STREAMED_TILE_ELEMENTS = 2**15  # along the cut axes: enough that a read is not mostly overhead
_SMALL_CHUNK_BYTES = 1 * MIB  # as of a short last shard, which is decoded whole for each of its tiles


class VolumeField(Field):
    """Its row shape is that of a box: `sides` along some axes of a row, and all of the others.

    Requests say where each box starts with their `corners`. The volumes may differ in size along those axes.
    """

    _may_hold_sparse = False  # boxes are cut from dense tiles

    def __init__(self, arrays: Sequence[Array], axes: tuple[int, ...], sides: Mapping[int, int]) -> None:
        self._sides = sides
        super().__init__(arrays, axes)
        self.least_bytes = max(map(_chunk_bytes, self.arrays.forms))
        self.coarsest = max(self.arrays.forms, key=_chunk_bytes)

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
        if self.encoded:
            return len(self.tiles) * self.tiles.most_bytes
        return self.arrays.total(lambda array: array.nbytes)

    def chunk_along(self, number: int) -> int:
        """The longest chunk along one of the axes that are cut."""
        if not self.encoded:
            return 1
        axis = self.leading_axes + list(self._sides)[number]
        return int(self.tiles.sides[:, axis].max())

    @cached_property
    def tiles(self) -> "Tiles":
        return Tiles(self)

    @cached_property
    def streams(self) -> FieldStreams:
        return _VolumeStreams(self, tuple(self._sides))

    def in_streams(self) -> "VolumeField":
        """The field with tiles of a few volumes, which are cut from its streams."""
        field = copy.copy(self)
        field.tiles = Tiles(self, volumes=int(self.streams.grain.max()))
        return field


class _VolumeStreams(FieldStreams):
    """Whole volumes can be read from a stream of many, unless other arrays of the field have large chunks."""

    def __init__(self, field: VolumeField, cut_axes: tuple[int, ...]) -> None:
        super().__init__(field)
        self._cut_axes = cut_axes

    @property
    def decoders(self) -> int:
        chunk_bytes = self._field.arrays.column(_chunk_bytes)
        return 0 if (chunk_bytes[self.decoders_by_part == 0] > _SMALL_CHUNK_BYTES).any() else super().decoders

    @cached_property
    def _shapes(self) -> Ints:
        return ints([Field.row_shape_of(self._field, array) for array in self._field.arrays.forms])

    @cached_property
    def grain(self) -> Ints:
        """It follows from the cut axes alone, so that all fields of a patch have the same."""
        elements = int(self._shapes[:, self._cut_axes].prod(axis=1).max())
        return ints([max(1, _STREAMED_TILE_ELEMENTS // elements)])

    @property
    def row_bytes(self) -> int:
        return int(self._shapes.prod(axis=1).max()) * self._field.held_dtype.itemsize


def _chunk_bytes(array: Array) -> int:
    return math.prod(map(min, array.chunks, array.shape)) * array.stored.itemsize


def boxes_of(request: Request, runs: Ints) -> Boxes:
    """The boxes of these runs of a request. Each goes to its run's row in an array from the field's `empty`."""
    field = request.field
    assert request.corners is not None
    rows = request.starts.reshape(-1)[runs]
    parts = range_of(field.edges, rows)
    rows = rows - field.edges[parts]
    leading_indices = np.divmod(rows, field.steps[parts]) if field.leading_axes == 2 else (rows,)
    corners = np.column_stack([*leading_indices, request.corners[runs]])
    shape = (1,) * field.leading_axes + field.row_shape
    extents = np.broadcast_to(ints(shape), corners.shape)
    strides = c_strides(ints([shape]), field.held_dtype.itemsize)[0]
    return Boxes(parts, corners, extents, runs * field.held_row_bytes, strides)


def read_boxes(field: Field, boxes: Boxes, target: Bytes, store: Store) -> None:
    """Fill boxes of a field's arrays, in the type that its rows are held in."""
    boxes = boxes._replace(target_strides=np.broadcast_to(boxes.target_strides, boxes.corners.shape))
    read([Read(field, boxes, target.view(field.held_dtype))], store)


class BoxPieces(NamedTuple):
    """The pieces of some boxes that each lie in one tile, box after box."""

    boxes: Ints  # the number of each piece's box
    tiles: Ints  # and of its tile
    cells: Ints  # the tile's index along each axis


class Tiles:
    """The chunks of a field's arrays, numbered through them all. Tables have a row for each array.

    With `volumes`, a tile has so many along the leading axes, whatever the chunks have.
    """

    def __init__(self, field: Field, volumes: int | None = None) -> None:
        described = [
            [_tile_along(part.array, axis) for axis in axes]
            for part, axes in zip(field.parts.forms, field.planner.axes.values, strict=True)
        ]
        self.lengths, self.sides, self.phases = np.moveaxis(ints(described)[field.arrays.form_of], 2, 0)
        if volumes is not None:
            self.phases[:, : field.leading_axes] = 0
            self.sides[:, : field.leading_axes] = [1, volumes][-field.leading_axes :]
        self.counts = ceil_div(self.lengths + self.phases, self.sides)
        self.edges = edges_of(self.counts.prod(1))
        self.itemsize = field.held_dtype.itemsize
        tile_shapes = np.minimum(self.sides, self.lengths)
        self.strides = c_strides(tile_shapes, self.itemsize)  # inside a tile
        self.most_bytes = int(tile_shapes.prod(axis=1).max()) * self.itemsize
        self._numbering = c_strides(self.counts)  # from a cell to its number in its array

    def __len__(self) -> int:
        return int(self.edges[-1])

    def of_request(self, request: Request) -> Ints:
        """The numbers of the tiles that a request touches, with repeats."""
        boxes = boxes_of(request, np.arange(request.starts.size))
        return self.touched(boxes).tiles

    def touched(self, boxes: Boxes) -> BoxPieces:
        sides = self.sides[boxes.arrays]
        shifted = boxes.corners + self.phases[boxes.arrays]
        first_cells = shifted // sides
        counts = (shifted + boxes.extents - 1) // sides - first_cells + 1
        pieces = list(pieces_of(first_cells, counts))
        box_numbers = np.concatenate([numbers for numbers, _ in pieces])
        cells = np.concatenate([cells for _, cells in pieces])

        order = box_numbers.argsort(kind="stable")
        box_numbers = box_numbers[order]
        cells = cells[order]
        parts = boxes.arrays[box_numbers]
        tiles = self.edges[parts] + (cells * self._numbering[parts]).sum(axis=1)
        return BoxPieces(box_numbers, tiles, cells)

    def bounds(self, parts: Ints, cells: Ints) -> tuple[Ints, Ints]:
        """Where the tiles in these cells start and stop in their arrays."""
        starts = cells * self.sides[parts] - self.phases[parts]
        return np.maximum(0, starts), np.minimum(self.lengths[parts], starts + self.sides[parts])

    def boxes(self, numbers: Ints, target_starts: Ints) -> Boxes:
        """These tiles as boxes to read."""
        parts = range_of(self.edges, numbers)
        cells = unravelled(numbers - self.edges[parts], self.counts[parts])
        starts, stops = self.bounds(parts, cells)
        return Boxes(parts, starts, stops - starts, target_starts, self.strides[parts])


def _tile_along(array: Array, axis: int | None) -> tuple[int, int, int]:
    """An axis's length, that of its tiles, and how far the first tile starts before the array does."""
    if axis is None:
        return 1, 1, 0
    length = array.shape[axis]
    if not array.encoded:  # in a field with compressed files, plain ones are kept in two-dimensional slices
        in_slice = axis >= len(array.shape) - 2
        return length, length if in_slice else 1, 0
    chunk = array.chunks[axis]
    storage = array.storage
    if storage is None:
        return length, chunk, 0
    origin = storage.origin[axis] // storage.step_along(axis)
    return length, chunk, origin % chunk
