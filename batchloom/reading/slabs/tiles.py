"""Decoded chunks of volumes in memory, from which boxes are copied."""

from collections.abc import Sequence

import numpy as np

from batchloom.formats.array import Array
from batchloom.kernel.load import load
from batchloom.kernel.tables import EXTENTS, SOURCE_STRIDES, TARGET_STRIDES, PlanColumn, SpanColumn, plan_width
from batchloom.ranges import Ints, range_of
from batchloom.reading import engine
from batchloom.reading.field import Field, Request
from batchloom.reading.plan import Boxes
from batchloom.reading.slabs.lru import LRUSlab
from batchloom.reading.volumes import VolumeField, boxes_of, read_boxes
from batchloom.storage.store import Store


class TileSlab(LRUSlab):
    """An LRU slab for patches. Span i is tile i, one decoded chunk, and a slot is one row of bytes."""

    def __init__(self, field: VolumeField, slots: int) -> None:
        self._field = field
        self._tiles = field.tiles
        numbers = np.arange(len(self._tiles))
        super().__init__([field], numbers, numbers + 1, slots, by_block=False)

    def _allocate(self, fields: Sequence[Field], rows: int) -> int:
        self._memory = np.empty(rows * self._tiles.most_bytes, np.uint8)
        return self._tiles.most_bytes

    def array_of(self, span: int) -> Array:
        return self._field.arrays[range_of(self._tiles.edges, span)]

    def spans_of(self, request: Request) -> Ints:
        return self._tiles.of_request(request)

    def load(self, spans: Ints, store: Store) -> None:
        positions = self.positions[spans]
        read_boxes(self._field, self._tiles.boxes(spans, positions * self.row_bytes), self._memory, store)
        self.spans[spans, SpanColumn.POSITION] = positions

    def copy_boxes(self, request: Request, out: np.ndarray, done: np.ndarray) -> int:
        """Fill the boxes whose tiles are all here, and return how many are still missing."""
        runs = np.flatnonzero(~done)
        boxes = boxes_of(request, runs)
        pieces = self._tiles.touched(boxes)
        positions = self.spans[pieces.tiles, SpanColumn.POSITION]
        whole = np.ones(len(runs), bool)
        whole[pieces.boxes[positions == SpanColumn.ABSENT]] = False
        if not whole.any():
            return len(runs)

        copied = whole[pieces.boxes]
        plan = self._copy_plan(boxes, pieces.boxes[copied], pieces.cells[copied], positions[copied])
        load(plan, [self._memory], [engine.as_bytes(out)])
        done[runs[whole]] = True
        return len(runs) - int(whole.sum())

    def _copy_plan(self, boxes: Boxes, box_numbers: Ints, cells: Ints, positions: Ints) -> Ints:
        """A read plan whose file is the slab's memory, with an entry for each piece of a box in a tile."""
        parts = boxes.arrays[box_numbers]
        corners = boxes.corners[box_numbers]
        tile_starts, tile_stops = self._tiles.bounds(parts, cells)
        tile_strides = self._tiles.strides[parts]
        starts = np.maximum(tile_starts, corners)
        stops = np.minimum(tile_stops, corners + boxes.extents[box_numbers])

        plan = np.zeros((len(box_numbers), plan_width(corners.shape[1])), np.int64)
        plan[:, PlanColumn.OFFSET] = positions * self.row_bytes
        plan[:, PlanColumn.SIZE] = self.row_bytes
        plan[:, PlanColumn.SOURCE_START] = ((starts - tile_starts) * tile_strides).sum(axis=1)
        plan[:, PlanColumn.TARGET_START] = boxes.target_starts[box_numbers] + (starts - corners) @ boxes.target_strides
        plan[:, PlanColumn.RUN] = self._tiles.itemsize
        plan[:, EXTENTS] = stops - starts
        plan[:, SOURCE_STRIDES] = tile_strides
        plan[:, TARGET_STRIDES] = boxes.target_strides
        return plan
