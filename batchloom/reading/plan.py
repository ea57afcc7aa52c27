"""Read plans: for any boxes of some arrays, a table of which bytes decode to where. Planning opens no file."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from batchloom.formats.array import Array
from batchloom.formats.chunks import ChunkIndex, KeyedChunks
from batchloom.formats.table import ArrayTable, ByForm, chunk_files
from batchloom.kernel.tables import EXTENTS, SOURCE_STRIDES, TARGET_STRIDES, PlanColumn, Source, plan_width
from batchloom.ranges import Ints, ceil_div, edges_of, grouped, ints
from batchloom.sizes import KIB, MIB
from batchloom.storage.files import File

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

    def select(self, chosen: np.ndarray) -> "Boxes":
        """It needs `target_strides` for each box."""
        return Boxes(*(column[chosen] for column in self))


class _AxisGrid(NamedTuple):
    """How one axis of a box lies in an array's grid of chunks. The defaults are for an axis that is not stored."""

    tile: int = 1  # the length of a chunk
    origin: int = 0  # the stored index of the array's first element
    step: int = 1  # between the stored indices of its elements
    cell_stride: int = 0  # between the numbers of neighbouring chunks
    cells: int = 1


@dataclass(frozen=True, eq=False)
class ReadPlan:
    """`entries` has a row for each piece of a chunk, with the columns of `PlanColumn`. Size 0 means unwritten.

    The source of a keyed chunk is the complement of its number, until `found_plans` has found it.
    """

    planner: "Planner"
    entries: Ints
    arrays: Ints  # the number of each entry's array
    sources: Sequence[File] | Sequence[Source]
    through_map: bool = False
    chunks: Ints | None = None  # the number of each entry's chunk, once keyed chunks have been found

    def select(self, chosen: np.ndarray) -> "ReadPlan":
        chunks = None if self.chunks is None else self.chunks[chosen]
        return ReadPlan(self.planner, self.entries[chosen], self.arrays[chosen], self.sources, self.through_map, chunks)

    def in_file_order(self) -> "ReadPlan":
        """So that neighbours are read together, and all entries of a chunk share its decoding."""
        if len(self.entries) < 2:
            return self
        files = self.entries[:, PlanColumn.SOURCE]
        offsets = self.entries[:, PlanColumn.OFFSET]
        if len(self.sources) > 1:
            return self.select(np.lexsort((offsets, files)))
        if (offsets[1:] >= offsets[:-1]).all():
            return self
        return self.select(offsets.argsort(kind="stable"))


def joined(plans: Sequence[ReadPlan]) -> ReadPlan:
    """One plan from those for several parts of the same stored arrays, such as the columns of a table."""
    if len(plans) == 1:
        return plans[0]
    edges = edges_of([len(plan.entries) for plan in plans])
    width = max(plan.entries.shape[1] for plan in plans)
    entries = np.zeros((edges[-1], width), np.int64)
    entries[:, EXTENTS] = 1  # for the axes that a narrower plan lacks
    for start, plan in zip(edges.tolist(), plans, strict=False):
        entries[start : start + len(plan.entries), : plan.entries.shape[1]] = plan.entries
    arrays = np.concatenate([plan.arrays for plan in plans])
    return ReadPlan(plans[0].planner, entries, arrays, plans[0].sources, any(plan.through_map for plan in plans))


class Planner:
    """The storage of some arrays as tables, so that boxes of them all are planned in one go.

    `axes` has, for each form of the arrays, its axis for each axis of a box.
    """

    def __init__(self, arrays: Sequence[Array], axes: Sequence[Axes]) -> None:
        self.arrays = ArrayTable.of(arrays)
        self.axes = ByForm(axes, self.arrays)
        self.files = self.arrays.files
        # A failed read through a map kills the process, so nothing across a network is mapped.
        self.distant = any(file.distant for file in self.files)
        forms = self.arrays.forms

        # These have a row for each form, and the grid's tables a column for each axis.
        self._templates = ints(list(map(_entry_template, forms, axes)))
        grids = list(map(_axis_grids, forms, axes))
        grid_table = ints(grids).reshape(len(forms), len(axes[0]), len(_AxisGrid._fields))
        grid_columns = np.moveaxis(grid_table, 2, 0).copy()
        self._tiles, self._origins, self._steps, self._cell_strides, self._grid_lengths = grid_columns

        self._any_stepped = bool((self._steps > 1).any())
        storages = [form.storage for form in forms if form.storage is not None]
        self._any_plain = any(not storage.filters for storage in storages)
        self._any_indexed = any(storage.index is not None for storage in storages)
        self.any_keyed = any(isinstance(storage.index, KeyedChunks) for storage in storages)
        # The axes inside a table's record are never read apart from the record.
        strides = self._templates[:, SOURCE_STRIDES]
        self._between_records = strides >= self._templates[:, PlanColumn.ELEMENT_SIZE, None]
        self._inner_axes = (strides[:, None, :] < strides[:, :, None]) & self._between_records[:, None, :]

    def plans(self, boxes: Boxes, target: int, may_map: bool) -> Iterator[ReadPlan]:
        """Plans that together fill the boxes in the buffer number `target`."""
        forms = self._forms_of(boxes.arrays)

        # In stored indices, box i reaches from `lows[i]` to `highs[i]`.
        steps = self._steps.take(forms, axis=0)
        lows = boxes.corners * steps + self._origins.take(forms, axis=0)
        highs = lows + (boxes.extents - 1) * steps + 1

        # It is cut into pieces along a grid, which for encoded arrays is that of the chunks.
        tiles = self._tiles.take(forms, axis=0)
        sides = tiles
        through_map = False
        if self._any_plain:
            sides, through_map = self._piece_sides(forms, highs - lows, tiles, may_map)
        first_cells = lows // sides
        counts = (highs - 1) // sides - first_cells + 1

        templates = self._templates.take(forms, axis=0)
        templates[:, PlanColumn.TARGET] = target
        templates[:, TARGET_STRIDES] = boxes.target_strides
        templates[:, PlanColumn.TARGET_START] = boxes.target_starts

        # From here on there is a row for each piece, and `box` has the number of its box.
        for box, cells in pieces_of(first_cells, counts):
            piece_sides = sides.take(box, axis=0)
            piece_lows = lows.take(box, axis=0)
            starts = np.maximum(cells * piece_sides, piece_lows)
            stops = np.minimum((cells + 1) * piece_sides, highs.take(box, axis=0))
            extents = stops - starts
            in_box = starts - piece_lows
            if self._any_stepped:
                box, starts, extents, in_box = _on_steps(box, starts, extents, in_box, steps.take(box, axis=0))

            arrays = boxes.arrays[box]
            entries = templates.take(box, axis=0)
            entries[:, EXTENTS] = extents
            entries[:, PlanColumn.TARGET_START] += _dot(in_box, entries[:, TARGET_STRIDES])
            self._locate(entries, arrays, starts, tiles.take(box, axis=0))
            if self._any_stepped:
                piece_steps = steps.take(box, axis=0)
                entries[:, EXTENTS] = ceil_div(extents, piece_steps)
                entries[:, SOURCE_STRIDES] *= piece_steps
            yield ReadPlan(self, entries, arrays, self.files, through_map)

    def _forms_of(self, arrays: Ints) -> Ints:
        return arrays if len(self.arrays) == 1 else self.arrays.form_of.take(arrays)

    def _piece_sides(self, forms: Ints, extents: Ints, tiles: Ints, may_map: bool) -> tuple[Ints, bool]:
        """The shape of what is read at a time, and whether from a map.

        An encoded chunk is read whole. Plain bytes are cut so that little is read that the box does not want.
        """
        templates = self._templates.take(forms, axis=0)
        strides = templates[:, SOURCE_STRIDES]
        extents = np.minimum(extents, tiles)
        inner_extents = np.where(self._inner_axes.take(forms, axis=0), extents[:, None, :], 1)
        run_bytes = inner_extents.prod(axis=2) * templates[:, PlanColumn.ELEMENT_SIZE, None]
        may_be_cut = (templates[:, PlanColumn.CODEC, None] == 0) & (extents > 1)
        sparse = may_be_cut & (strides > 2 * run_bytes)
        if may_map and not self.distant and (sparse & (run_bytes < _SHORT_RUN_BYTES)).any():
            return tiles, True
        # Pieces are counted from the array's start, so where it has several chunks they might straddle two.
        unchunked = self._grid_lengths.take(forms, axis=0) == 1
        long = may_be_cut & unchunked & (strides * extents > _PIECE_BYTES)
        sides = np.where(long, np.maximum(1, _PIECE_BYTES // np.maximum(1, strides)), tiles)
        return np.where(sparse, 1, sides), False

    def _locate(self, entries: Ints, arrays: Ints, starts: Ints, tiles: Ints) -> None:
        """Fill in where the pieces from `starts` lie in the file and in their chunks."""
        forms = self._forms_of(arrays)
        inside = starts
        numbers = None
        if self._any_indexed and len(entries):
            chunks, inside = np.divmod(starts, tiles)
            numbers = _dot(chunks, self._cell_strides.take(forms, axis=0))
        if len(self.arrays) > 1:
            self._look_up(entries, arrays, numbers)
        elif numbers is not None:
            self._look_up_in_index(0, numbers, entries, slice(None))
        strides = entries[:, SOURCE_STRIDES]
        entries[:, PlanColumn.SOURCE_START] += _dot(inside, strides)
        plain = (entries[:, PlanColumn.CODEC] == 0) & (entries[:, PlanColumn.SIZE] > 0)
        if plain.any():  # of a plain chunk, only the records from the piece's first to its last are read
            strides = np.where(plain[:, None] & self._between_records.take(forms, axis=0), strides, 0)
            skipped = _dot(inside, strides)
            reach = _dot(entries[:, EXTENTS] - 1, strides) + entries[:, PlanColumn.ELEMENT_SIZE]
            entries[:, PlanColumn.OFFSET] += skipped
            entries[:, PlanColumn.SOURCE_START] -= skipped
            entries[:, PlanColumn.SIZE] = np.where(plain, reach, entries[:, PlanColumn.SIZE])

    def _look_up(self, entries: Ints, arrays: Ints, numbers: Ints | None) -> None:
        """Fill in the file, offset and size of each entry's chunk, which has this number in its array."""
        table = self.arrays
        rows = table.first_chunks.take(arrays)
        in_table: np.ndarray | slice = slice(None)
        if rows.min(initial=0) < 0:  # some arrays keep their chunks themselves
            in_table = rows >= 0
            own = np.flatnonzero(rows < 0)
            entries[own, PlanColumn.SOURCE] = table.file_of.take(arrays[own])
            if numbers is not None:
                for same_array in grouped(arrays[own]):
                    chosen = own[same_array]
                    self._look_up_in_index(int(arrays[chosen[0]]), numbers[chosen], entries, chosen)

        rows = (rows if numbers is None else rows + numbers)[in_table]
        entries[in_table, PlanColumn.SOURCE] = table.chunks.files.take(rows)
        entries[in_table, PlanColumn.OFFSET] = table.chunks.offsets.take(rows)
        entries[in_table, PlanColumn.SIZE] = table.chunks.sizes.take(rows)

    def _look_up_in_index(self, array: int, numbers: Ints, entries: Ints, chosen: Ints | slice) -> None:
        """Fill in the chosen entries from the index of their array's chunks, which have these numbers."""
        storage = self.arrays[array].storage
        if storage is None or storage.index is None:
            return
        if isinstance(storage.index, KeyedChunks):
            entries[chosen, PlanColumn.SOURCE] = ~numbers
            return
        entries[chosen, PlanColumn.OFFSET] = storage.index.offsets.take(numbers)
        entries[chosen, PlanColumn.SIZE] = storage.index.sizes.take(numbers)
        if storage.index.file_of is not None:
            entries[chosen, PlanColumn.SOURCE] = self._file_numbers[array][storage.index.file_of.take(numbers)]
        if storage.index.skipped is not None:  # some chunks were stored without some of the filters
            masks, mask_of_chunk = np.unique(storage.index.skipped.take(numbers), return_inverse=True)
            codecs = ints([storage.codec(mask) for mask in masks.tolist()])
            entries[chosen, PlanColumn.CODEC] = codecs[mask_of_chunk]

    @cached_property
    def _file_numbers(self) -> dict[int, Ints]:
        """For each array whose chunks have files of their own, the numbers of those among `files`."""
        numbers = {file: number for number, file in enumerate(self.files)}
        _, firsts = np.unique(self.arrays.form_of, return_index=True)
        forms = zip(firsts.tolist(), self.arrays.forms, strict=True)
        return {array: ints([numbers[file] for file in chunk_files(form)]) for array, form in forms}

    def rows_of_chunk(self, number: int, chunk: int) -> range:
        """The rows, along the first axis of the boxes, that a chunk of this array has."""
        array = self.arrays[number]
        storage = array.storage
        axis = next((axis for axis in self.axes[number][:2] if axis is not None), None)
        if storage is None or axis is None:
            return range(1)
        if storage.index is None or axis >= len(storage.index.grid):
            return range(array.shape[axis])
        cell = np.unravel_index(chunk, storage.index.grid)
        start = int(cell[axis]) * storage.tile[axis] - storage.origin[axis]
        return range(max(0, start), min(array.shape[axis], start + storage.tile[axis]))

    def chunk_at(self, number: int, offset: int, source: int) -> int:
        """The chunk of this array that holds a byte of one of the `files`."""
        storage = self.arrays[number].storage
        index = storage and storage.index
        if not isinstance(index, ChunkIndex):
            return 0
        holds_it = (index.offsets <= offset) & (offset < index.offsets + index.sizes)
        if self.files[source] in index.files:
            holds_it &= index.file_of == index.files.index(self.files[source])
        return int(holds_it.argmax())


def _entry_template(array: Array, axes: Axes) -> list[int]:
    """The columns that all entries of a form share."""
    template = [0] * plan_width(len(axes))
    storage = array.storage
    if storage is None:
        return template
    template[PlanColumn.OFFSET] = storage.offset
    template[PlanColumn.SIZE] = storage.size
    template[PlanColumn.CODEC] = storage.codec()
    template[PlanColumn.DECODED_SIZE] = storage.decoded_bytes
    template[PlanColumn.ELEMENT_SIZE] = storage.record_bytes
    template[PlanColumn.PARAMETER] = storage.parameter
    template[PlanColumn.SOURCE_START] = storage.start
    template[PlanColumn.RUN] = array.stored.itemsize
    template[SOURCE_STRIDES] = [0 if axis is None else storage.strides[axis] for axis in axes]
    return template


def _axis_grids(array: Array, axes: Axes) -> list[_AxisGrid]:
    storage = array.storage
    if storage is None:
        return [_AxisGrid()] * len(axes)
    cells = () if storage.index is None else storage.index.grid
    cells += (1,) * (len(array.shape) - len(cells))
    grids = []
    for axis in axes:
        if axis is None:
            grids.append(_AxisGrid())
            continue
        cell_stride = math.prod(cells[axis + 1 :])
        step = storage.step_along(axis)
        grids.append(_AxisGrid(storage.tile[axis], storage.origin[axis], step, cell_stride, cells[axis]))
    return grids


def _on_steps(box: Ints, starts: Ints, extents: Ints, in_box: Ints, steps: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """Pieces narrowed to run from the first to the last element that the steps choose. Those with none are left out."""
    skipped = -in_box % steps
    counts = ceil_div(extents - skipped, steps)
    starts = starts + skipped
    extents = (counts - 1) * steps + 1
    in_box = (in_box + skipped) // steps
    filled = (counts > 0).all(axis=1)
    return box[filled], starts[filled], extents[filled], in_box[filled]


def pieces_of(first_cells: Ints, counts: Ints) -> Iterator[tuple[Ints, Ints]]:
    """The box and the cell of each piece.

    Where they are too many for one plan, each has the same few pieces of every box. Scattered rows of a tiled array
    then still meet in the plan that decodes their tile.
    """
    boxes = np.arange(len(counts))
    totals = counts.prod(axis=1)
    most = int(totals.max())
    if most == 1:
        yield boxes, first_cells
        return
    pieces_at_a_time = most  # of each box
    if totals.sum() > _MOST_ENTRIES:
        pieces_at_a_time = max(1, _MOST_ENTRIES // len(boxes))
    split_axes = np.flatnonzero(counts.max(axis=0) > 1).tolist()
    for first in range(0, most, pieces_at_a_time):
        taken = np.minimum(np.maximum(0, totals - first), pieces_at_a_time)
        box = boxes.repeat(taken)
        taken_before = taken.cumsum() - taken
        numbers = np.arange(first, first + len(box)) - taken_before[box]  # of each piece within its box
        cells = first_cells.take(box, axis=0)
        for axis in reversed(split_axes[1:]):
            numbers, along = np.divmod(numbers, counts[box, axis])
            cells[:, axis] += along
        cells[:, split_axes[0]] += numbers
        yield box, cells


def _dot(left: Ints, right: Ints) -> Ints:
    """The dot product of each row of one with the same row of the other."""
    return np.einsum("ij,ij->i", left, right)
