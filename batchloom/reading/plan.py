"""Read plans: for any boxes of some arrays, a table of which bytes decode to where. Planning opens no file."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batchloom.formats.array import Array
from batchloom.formats.storage import ChunkStorage
from batchloom.kernel.tables import EXTENTS, SOURCE_STRIDES, TARGET_STRIDES, PlanColumn
from batchloom.ranges import Ints, edges_of, grouped, ints
from batchloom.sizes import KIB, MIB

_MOST_ENTRIES = 2**14  # in one plan, which then takes about 3 MB
_PIECE_BYTES = 4 * MIB  # of plain bytes in one read
_SHORT_RUN_BYTES = 4 * KIB  # for shorter runs a system call costs more than mapping their pages

Axes = Sequence[int | None]  # the array's axis for each axis of a box; None adds one of length 1


class Boxes(NamedTuple):
    """Box i starts at `corners[i]` of array `arrays[i]`, and goes to the bytes from `target_starts[i]`."""

    arrays: Ints
    corners: Ints
    extents: Ints
    target_starts: Ints
    target_strides: Ints  # for all boxes, or for each


@dataclass(frozen=True, eq=False)
class ReadPlan:
    """`entries` has a row for each piece of a chunk, with the columns of `PlanColumn`. Size 0 means unwritten."""

    planner: "Planner"
    entries: Ints
    arrays: Ints  # the number of each entry's array
    through_map: bool = False

    def select(self, chosen: np.ndarray) -> "ReadPlan":
        return ReadPlan(self.planner, self.entries[chosen], self.arrays[chosen], self.through_map)

    def in_file_order(self) -> "ReadPlan":
        """So that neighbours are read together, and all entries of a chunk share its decoding."""
        if len(self.entries) < 2:
            return self
        files = self.entries[:, PlanColumn.SOURCE]
        offsets = self.entries[:, PlanColumn.OFFSET]
        if len(self.planner.files) == 1:
            return self if (offsets[1:] >= offsets[:-1]).all() else self.select(offsets.argsort(kind="stable"))
        return self.select(np.lexsort((offsets, files)))


def joined(plans: Sequence[ReadPlan]) -> ReadPlan:
    """One plan from those for several parts of the same stored arrays, such as the columns of a table."""
    if len(plans) == 1:
        return plans[0]
    edges = edges_of([len(plan.entries) for plan in plans])
    entries = np.zeros((edges[-1], max(plan.entries.shape[1] for plan in plans)), np.int64)
    entries[:, EXTENTS] = 1
    for start, plan in zip(edges.tolist(), plans, strict=False):
        entries[start : start + len(plan.entries), : plan.entries.shape[1]] = plan.entries
    arrays = np.concatenate([plan.arrays for plan in plans])
    return ReadPlan(plans[0].planner, entries, arrays, any(plan.through_map for plan in plans))


class Planner:
    """The storage of some arrays as tables, so that boxes of them all are planned in one go."""

    def __init__(self, arrays: Sequence[Array], axes: Sequence[Axes]) -> None:
        self.arrays = arrays
        self.axes = axes
        self.files = list(dict.fromkeys(array.file for array in arrays))
        # A failed read through a map kills the process, so nothing across a network is mapped.
        self.distant = any(file.distant for file in self.files)
        numbers = {file: number for number, file in enumerate(self.files)}
        described = [_describe(array, own, numbers[array.file]) for array, own in zip(arrays, axes, strict=True)]
        self._templates = ints([template for template, _ in described])
        grids = ints([grid for _, grid in described]).reshape(len(arrays), len(axes[0]), 5)
        self._tiles, self._origins, self._steps, self._cell_strides, self._grid_lengths = np.moveaxis(
            grids, 2, 0
        ).copy()
        self._any_stepped = bool((self._steps > 1).any())
        storages = [array.storage for array in arrays if array.storage is not None]
        self._any_plain = any(not storage.filters for storage in storages)
        self._any_indexed = any(storage.index is not None for storage in storages)
        # The axes inside a table's record are never read apart from the record.
        strides = self._templates[:, SOURCE_STRIDES]
        self._between_records = strides >= self._templates[:, PlanColumn.ELEMENT_SIZE, None]
        self._inner_axes = (strides[:, None, :] < strides[:, :, None]) & self._between_records[:, None, :]

    def plans(self, boxes: Boxes, target: int, may_map: bool) -> Iterator[ReadPlan]:
        """Plans that together fill the boxes in the buffer number `target`."""
        steps = self._steps.take(boxes.arrays, 0)
        lows = boxes.corners * steps + self._origins.take(boxes.arrays, 0)
        highs = lows + (boxes.extents - 1) * steps + 1
        tiles = self._tiles.take(boxes.arrays, 0)
        sides = tiles
        through_map = False
        if self._any_plain:
            sides, through_map = self._piece_sides(boxes.arrays, highs - lows, tiles, may_map)
        first_cells = lows // sides
        counts = (highs - 1) // sides - first_cells + 1
        templates = self._templates.take(boxes.arrays, 0)
        templates[:, PlanColumn.TARGET] = target
        templates[:, TARGET_STRIDES] = boxes.target_strides
        templates[:, PlanColumn.TARGET_START] = boxes.target_starts
        for box, cells in pieces_of(first_cells, counts):
            piece_sides = sides.take(box, 0)
            piece_lows = lows.take(box, 0)
            starts = np.maximum(cells * piece_sides, piece_lows)
            extents = np.minimum((cells + 1) * piece_sides, highs.take(box, 0)) - starts
            places = starts - piece_lows  # in the box
            if self._any_stepped:
                box, starts, extents, places = _on_steps(box, starts, extents, places, steps.take(box, 0))
            arrays = boxes.arrays[box]
            entries = templates.take(box, 0)
            entries[:, EXTENTS] = extents
            entries[:, PlanColumn.TARGET_START] += _dot(places, entries[:, TARGET_STRIDES])
            self._locate(entries, arrays, starts, tiles.take(box, 0))
            if self._any_stepped:
                entries[:, EXTENTS] = (extents - 1) // steps.take(box, 0) + 1
                entries[:, SOURCE_STRIDES] *= steps.take(box, 0)
            yield ReadPlan(self, entries, arrays, through_map)

    def _piece_sides(self, arrays: Ints, extents: Ints, tiles: Ints, may_map: bool) -> tuple[Ints, bool]:
        """The shape of what is read at a time, and whether from a map.

        An encoded chunk is read whole. Plain bytes are cut so that little is read that the box does not want.
        """
        templates = self._templates.take(arrays, 0)
        strides = templates[:, SOURCE_STRIDES]
        extents = np.minimum(extents, tiles)
        inner_extents = np.where(self._inner_axes.take(arrays, 0), extents[:, None, :], 1)
        run_bytes = inner_extents.prod(2) * templates[:, PlanColumn.ELEMENT_SIZE, None]
        may_be_cut = (templates[:, PlanColumn.CODEC, None] == 0) & (extents > 1)
        sparse = may_be_cut & (strides > 2 * run_bytes)
        if may_map and not self.distant and (sparse & (run_bytes < _SHORT_RUN_BYTES)).any():
            return tiles, True
        # Pieces are counted from the array's start, so where it has several chunks they might straddle two.
        unchunked = self._grid_lengths.take(arrays, 0) == 1
        long = may_be_cut & unchunked & (strides * extents > _PIECE_BYTES)
        sides = np.where(long, np.maximum(1, _PIECE_BYTES // np.maximum(1, strides)), tiles)
        return np.where(sparse, 1, sides), False

    def _locate(self, entries: Ints, arrays: Ints, starts: Ints, tiles: Ints) -> None:
        """Fill in where the pieces from `starts` lie in the file and in their chunks."""
        inside = starts
        if self._any_indexed and len(entries):
            chunks, inside = np.divmod(starts, tiles)
            numbers = _dot(chunks, self._cell_strides.take(arrays, 0))
            for own in [slice(None)] if len(self.arrays) == 1 else grouped(arrays):
                _look_up(self.arrays[arrays[own][0]].storage, numbers[own], entries, own)
        strides = entries[:, SOURCE_STRIDES]
        entries[:, PlanColumn.SOURCE_START] += _dot(inside, strides)
        plain = (entries[:, PlanColumn.CODEC] == 0) & (entries[:, PlanColumn.SIZE] > 0)
        if plain.any():  # of a plain chunk, only the records from the piece's first to its last are read
            strides = np.where(plain[:, None] & self._between_records.take(arrays, 0), strides, 0)
            skipped = _dot(inside, strides)
            reach = _dot(entries[:, EXTENTS] - 1, strides) + entries[:, PlanColumn.ELEMENT_SIZE]
            entries[:, PlanColumn.OFFSET] += skipped
            entries[:, PlanColumn.SOURCE_START] -= skipped
            entries[:, PlanColumn.SIZE] = np.where(plain, reach, entries[:, PlanColumn.SIZE])

    def rows_at(self, number: int, offset: int) -> range:
        """The rows, along the first axis of the boxes, of the chunk that holds this byte of an array's file."""
        array = self.arrays[number]
        storage = array.storage
        axis = next((axis for axis in self.axes[number][:2] if axis is not None), None)
        if storage is None or axis is None:
            return range(1)
        if storage.index is None or axis >= storage.index.sizes.ndim:
            return range(array.shape[axis])
        index = storage.index
        cell = np.argwhere((index.offsets <= offset) & (offset < index.offsets + index.sizes))[0]
        start = int(cell[axis]) * storage.tile[axis] - storage.origin[axis]
        return range(max(0, start), min(array.shape[axis], start + storage.tile[axis]))


def _describe(array: Array, axes: Axes, file_number: int) -> tuple[list[int], list[tuple[int, ...]]]:
    """A template for its entries, and for each axis its tile, origin and step, and the grid's stride and length."""
    template = [0] * (PlanColumn.AXES + 3 * len(axes))
    storage = array.storage
    if storage is None:
        return template, [(1, 0, 1, 0, 1)] * len(axes)
    template[PlanColumn.SOURCE] = file_number
    template[PlanColumn.OFFSET] = storage.offset
    template[PlanColumn.SIZE] = storage.size
    template[PlanColumn.CODEC] = storage.codec()
    template[PlanColumn.DECODED_SIZE] = storage.decoded_bytes
    template[PlanColumn.ELEMENT_SIZE] = storage.record_bytes
    template[PlanColumn.CHECKSUM] = storage.checksum
    template[PlanColumn.SOURCE_START] = storage.start
    template[PlanColumn.RUN] = array.stored.itemsize
    template[SOURCE_STRIDES] = [0 if axis is None else storage.strides[axis] for axis in axes]
    grid = () if storage.index is None else storage.index.sizes.shape
    grid += (1,) * (len(array.shape) - len(grid))
    return template, [
        (1, 0, 1, 0, 1)
        if axis is None
        else (
            storage.tile[axis],
            storage.origin[axis],
            storage.step_along(axis),
            math.prod(grid[axis + 1 :]),
            grid[axis],
        )
        for axis in axes
    ]


def _on_steps(box: Ints, starts: Ints, extents: Ints, places: Ints, steps: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """Pieces narrowed to run from the first to the last element that the steps choose. Those with none are left out."""
    skipped = -places % steps
    counts = -(-(extents - skipped) // steps)
    kept = (counts > 0).all(1)
    return box[kept], (starts + skipped)[kept], ((counts - 1) * steps + 1)[kept], ((places + skipped) // steps)[kept]


def pieces_of(first_cells: Ints, counts: Ints) -> Iterator[tuple[Ints, Ints]]:
    """The box and the cell of each piece.

    Where they are too many for one plan, each has the same few pieces of every box. Scattered rows of a tiled array
    then still meet in the plan that decodes their tile.
    """
    boxes = np.arange(len(counts))
    totals = counts.prod(1)
    most = int(totals.max())
    if most == 1:
        yield boxes, first_cells
        return
    width = most if totals.sum() <= _MOST_ENTRIES else max(1, _MOST_ENTRIES // len(boxes))
    split_axes = np.flatnonzero(counts.max(0) > 1).tolist()
    for first in range(0, most, width):
        taken = np.minimum(np.maximum(0, totals - first), width)
        box = boxes.repeat(taken)
        numbers = np.arange(first, first + len(box)) - (taken.cumsum() - taken)[box]
        cells = first_cells.take(box, 0)
        for axis in reversed(split_axes[1:]):
            numbers, along = np.divmod(numbers, counts[box, axis])
            cells[:, axis] += along
        cells[:, split_axes[0]] += numbers
        yield box, cells


def _look_up(storage: ChunkStorage | None, numbers: Ints, entries: Ints, own: Ints | slice) -> None:
    if storage is None or storage.index is None:
        return
    entries[own, PlanColumn.OFFSET] = storage.index.offsets.take(numbers)
    entries[own, PlanColumn.SIZE] = storage.index.sizes.take(numbers)
    if storage.index.skipped is not None:
        masks, which = np.unique(storage.index.skipped.take(numbers), return_inverse=True)
        entries[own, PlanColumn.CODEC] = ints([storage.codec(mask) for mask in masks.tolist()])[which]


def _dot(left: Ints, right: Ints) -> Ints:
    return np.einsum("ij,ij->i", left, right)
