"""Rows in memory, laid out so that a batch is a single gather.

A *span* is a run of a field's rows that is loaded and evicted as one. A *slab* is one allocation with many spans.
`ResidentSlab` keeps them all, `LRUSlab` and `TileSlab` take turns in a few *slots*.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchloom.errors import DataError, StorageUnavailable
from batchloom.formats.array import Array
from batchloom.kernel.load import load
from batchloom.kernel.tables import EXTENTS, SOURCE_STRIDES, TARGET_STRIDES, PlanColumn, SpanColumn, plan_width
from batchloom.ranges import Ints, distinct, edges_of, range_of, run_starts, spread
from batchloom.reading import engine
from batchloom.reading.field import Field, Request, distinct_fields
from batchloom.reading.plan import Boxes
from batchloom.reading.rows import RowRanges, read_rows
from batchloom.reading.volumes import VolumeField, boxes_of, read_boxes
from batchloom.sizes import MIB
from batchloom.storage.store import Store

_MOST_LOAD_BYTES = 32 * MIB  # so that a pass which is broken off does not wait long for its threads
_LEAST_LOAD_BYTES = 1 * MIB  # enough work to outweigh planning it and handing it to a thread
_LOADS_FOR_EACH_THREAD = 2  # so that all finish at about the same time; each load holds the GIL for about 0.6 ms
_FILES_IN_A_LOAD = 8  # each may make its thread wait, however small it is
_MOST_LOADS_FOR_FILES = 32  # about as many as threads can wait for at once

_NEVER_USED = -(2**62)  # a job number before all others, which arithmetic does not overflow


def span_table(firsts: Ints, stops: Ints) -> Ints:
    """The table that the kernel gathers by, with no span loaded yet."""
    spans = np.zeros((len(firsts), SpanColumn.COLUMNS), np.int64)
    spans[:, SpanColumn.FIRST] = firsts
    spans[:, SpanColumn.STOP] = stops
    spans[:, SpanColumn.POSITION] = SpanColumn.ABSENT
    return spans


@dataclass(frozen=True, eq=False)
class SlabLoad:
    """Fills some spans of a slab. Run it once, on any thread."""

    slab: "Slab"
    spans: Ints
    store: Store

    def __call__(self) -> None:
        if self._try_to_load(self.spans):
            return
        # The others may be sound. A span that stays absent is read directly, which raises at the batch it spoils.
        for spans in self.slab.bundles_of(self.spans):
            if not self._try_to_load(spans):
                self.slab.scheduled[spans] = False

    def _try_to_load(self, spans: Ints) -> bool:
        try:
            self.slab.load(spans, self.store)
        except StorageUnavailable:
            raise
        except DataError:
            return False
        return True

    def __str__(self) -> str:
        array = self.slab.array_of(self.spans[0])
        return f"decoding field {array.name!r} of {array.file.path}"


class Slab(ABC):
    """Decoded spans of some stored arrays' rows, in one array for each of the fields that use them.

    Only one thread at a time decides what goes where. Any thread may load and gather. With `by_block`, span i holds
    all rows of the samples in block i of the shuffle, so spans may overlap; otherwise a row is in one span at most.
    """

    by_block = False

    def __init__(self, fields: Sequence[Field], firsts: Ints, stops: Ints, rows: int) -> None:
        self.fields = distinct_fields(fields)
        self.row_bytes = self._allocate(fields, rows)
        self.span_bytes = int((stops - firsts).max()) * self.row_bytes  # of the largest
        self.spans = span_table(firsts, stops)
        self.scheduled = np.zeros(len(firsts), bool)  # loaded, or in a load that has been handed out
        self.positions = np.full(len(firsts), SpanColumn.ABSENT)  # where each span is, or is going to be
        self._firsts = firsts

    def _allocate(self, fields: Sequence[Field], rows: int) -> int:
        """Make room for so many rows, and return the bytes of one."""
        by_key = {field.key: field.empty(rows) for field in self.fields}
        self._targets = list(by_key.values())
        self._values = {field: by_key[field.key] for field in fields}
        return sum(field.held_row_bytes for field in self.fields)

    def array_of(self, span: int) -> Array:
        field = self.fields[0]
        return field.arrays[range_of(field.edges, self.spans[span, SpanColumn.FIRST])]

    def sources(self, request: Request, store: Store) -> list[np.ndarray]:
        """The arrays that `spans` point into."""
        return [self._values[request.field]]

    def find_row(self, field: Field, row: int, store: Store) -> np.ndarray | None:
        """A view of one row of the field, on an axis of length one, if it is loaded. No other thread may be at work."""
        span = self.spans[self._firsts.searchsorted(row, "right") - 1].tolist()
        first, position = span[SpanColumn.FIRST], span[SpanColumn.POSITION]
        if self.by_block or position == SpanColumn.ABSENT or not first <= row < span[SpanColumn.STOP]:
            return None
        return self._values[field][position + row - first, None]

    def spans_of(self, request: Request) -> Ints:
        """The spans that hold the rows of a request, with repeats."""
        spans = self._span_of(request.starts.reshape(-1))
        if request.run_length == 1:
            return spans
        last_spans = self._span_of(request.stops.reshape(-1) - 1)
        return spread(spans, last_spans - spans + 1)

    def _span_of(self, rows: Ints) -> Ints:
        return self._firsts[1:].searchsorted(rows, "right")

    @abstractmethod
    def has_room(self, wanted: Ints, job: int, finished: int, urgent: bool) -> bool:
        """Whether these spans can all be here for job number `job`, while the jobs from `finished` on need theirs.

        A job is `urgent` if it is about to be built, and otherwise only read ahead.
        """

    @abstractmethod
    def assign(self, wanted: Ints, job: int, finished: int) -> Ints:
        """Give the spans a position, as far as there is room. Returns those that are now to be loaded, in order."""

    def check_complete(self) -> bool:
        """Whether all spans are loaded for good, so that jobs need no reservation."""
        return False

    def schedule(self, spans: Ints, job_bytes: int, threads: int, store: Store) -> list[SlabLoad]:
        """The loads that fill these spans, which have been assigned their positions.

        That is usually one. A job that needs far more than its own size, as the first does, has it shared out.
        """
        if not len(spans):
            return []
        self.scheduled[spans] = True
        rows = self.spans[spans, SpanColumn.STOP] - self.spans[spans, SpanColumn.FIRST]
        total_bytes = int(rows.sum()) * self.row_bytes
        count = 1
        if total_bytes > 2 * job_bytes:
            even_share = total_bytes // (_LOADS_FOR_EACH_THREAD * threads)
            load_bytes = min(_MOST_LOAD_BYTES, max(_LEAST_LOAD_BYTES, job_bytes // 2, even_share))
            count = max(1, total_bytes // load_bytes)
        if len(spans) > _FILES_IN_A_LOAD:
            for_files = min(_MOST_LOADS_FOR_FILES, self._files_under(spans) // _FILES_IN_A_LOAD)
            count = max(count, for_files)
        return [SlabLoad(self, part, store) for part in self._divided(spans, count)]

    def _files_under(self, spans: Ints) -> int:
        """About how many, since a span may have several."""
        field = self.fields[0]
        if len(field.planner.files) == 1:
            return 1
        arrays = distinct(range_of(field.edges, self._firsts[spans]))
        return min(len(field.planner.files), len(arrays))

    def _divided(self, spans: Ints, count: int) -> list[Ints]:
        return [spans] if count == 1 else np.array_split(spans, min(count, len(spans)))

    def bundles_of(self, spans: Ints) -> list[Ints]:
        """The spans in the smallest groups that can be loaded apart."""
        return self._divided(spans, len(spans))

    def load(self, spans: Ints, store: Store) -> None:
        """Decode the spans into their positions. Only then are they entered in the table, for threads to find."""
        positions = self.positions[spans]
        ranges = RowRanges(self.spans[spans, SpanColumn.FIRST], self.spans[spans, SpanColumn.STOP], positions)
        read_rows(self.fields, ranges, self._targets, store)
        self.spans[spans, SpanColumn.POSITION] = positions

    def forget_scheduled_loads(self) -> None:
        """Forget the loads that were handed out but never ran. No thread may be at work."""
        self.scheduled = self.spans[:, SpanColumn.POSITION] != SpanColumn.ABSENT


class ResidentSlab(Slab):
    """Every span has a position of its own. Spans with the same number in `bundles` share chunks, so load together.

    With `originals`, span i has the values of span `originals[i]`, and takes that one's position instead.
    """

    def __init__(
        self, fields: Sequence[Field], firsts: Ints, stops: Ints, bundles: Ints, originals: Ints | None
    ) -> None:
        numbers = np.arange(len(firsts))
        self._originals = numbers if originals is None else originals
        self._repeats = np.flatnonzero(self._originals != numbers)
        edges = edges_of((stops - firsts) * (self._originals == numbers))
        super().__init__(fields, firsts, stops, rows=int(edges[-1]))
        self.positions = edges[self._originals]
        self._bundle_edges = np.append(run_starts(bundles), len(bundles))  # among the spans
        self._complete = False

    def has_room(self, wanted: Ints, job: int, finished: int, urgent: bool) -> bool:
        return True

    def assign(self, wanted: Ints, job: int, finished: int) -> Ints:
        wanted = self._originals[wanted]
        absent = distinct(wanted[~self.scheduled[wanted]])
        bundles = distinct(range_of(self._bundle_edges, absent))
        return spread(self._bundle_edges[bundles], np.diff(self._bundle_edges)[bundles])

    def load(self, spans: Ints, store: Store) -> None:
        super().load(spans, store)
        if len(self._repeats):
            repeats = self._repeats[np.isin(self._originals[self._repeats], spans)]
            self.spans[repeats, SpanColumn.POSITION] = self.positions[repeats]
            self.scheduled[repeats] = True

    def _divided(self, spans: Ints, count: int) -> list[Ints]:
        bundle_starts = run_starts(range_of(self._bundle_edges, spans))
        count = min(count, len(bundle_starts))
        cuts = bundle_starts[np.arange(1, count) * len(bundle_starts) // count]
        return np.split(spans, cuts)

    def check_complete(self) -> bool:
        if not self._complete and self.scheduled.all() and self.spans[:, SpanColumn.POSITION].min() >= 0:
            self._merge_spans()
            self._complete = True
        return self._complete

    def _merge_spans(self) -> None:
        """Once all is loaded, neighbouring spans can be one, which makes finding a row quicker."""
        ranges = RowRanges(self.spans[:, SpanColumn.FIRST], self.spans[:, SpanColumn.STOP], self.positions)
        merged = ranges.merged()
        spans = span_table(merged.starts, merged.stops)
        spans[:, SpanColumn.POSITION] = merged.positions
        self.spans = spans  # in one assignment, as other threads are gathering
        self._firsts = merged.starts


class LRUSlab(Slab):
    """A few slots of equal size for many spans.

    A slot is free again once every job that uses its span has finished. Jobs finish in order, so the number of the
    last job to use a span is all that it takes to know.
    """

    def __init__(self, fields: Sequence[Field], firsts: Ints, stops: Ints, slots: int, by_block: bool) -> None:
        self.slot_rows = int((stops - firsts).max())
        super().__init__(fields, firsts, stops, rows=slots * self.slot_rows)
        self.by_block = by_block
        self.slots = slots
        # An empty slot holds one more span that stands for none, so that it needs no case of its own.
        no_span = len(firsts)
        self._span_in_slot = np.full(slots, no_span)
        self._last_use = np.full(no_span + 1, _NEVER_USED)
        self._wanted_again = np.zeros(no_span + 1, bool)
        self._idle_jobs = 0

    def keep_if_possible(self, spans: Ints, idle_jobs: int) -> None:
        """These spans are wanted again much later. Others make way first, once unused for `idle_jobs`."""
        self._wanted_again[:] = False
        self._wanted_again[spans] = True
        self._idle_jobs = idle_jobs

    def has_room(self, wanted: Ints, job: int, finished: int, urgent: bool) -> bool:
        self._last_use[wanted] = job
        unassigned = distinct(wanted[self.positions[wanted] < 0])
        if not len(unassigned):
            return True
        last_uses = self._last_use[self._span_in_slot]
        if urgent:
            free = last_uses < finished
        else:  # reading far ahead is not worth decoding anything twice
            long_unused = last_uses < min(finished, job - self._idle_jobs)
            free = long_unused & ~self._wanted_again[self._span_in_slot]
        return int(np.count_nonzero(free)) >= len(unassigned)

    def assign(self, wanted: Ints, job: int, finished: int) -> Ints:
        self._last_use[wanted] = job
        absent = distinct(wanted[~self.scheduled[wanted]])
        unassigned = absent[self.positions[absent] < 0]
        if not len(unassigned):
            return absent

        slots = self._free_slots(len(unassigned), job, finished)
        if len(slots) < len(unassigned):
            # Those that the job needs last come last, as the next job is likely to go on with them.
            last_need = np.zeros(len(self.positions), np.int64)
            last_need[wanted] = np.arange(len(wanted))
            unassigned = unassigned[last_need[unassigned].argsort()[: len(slots)]]

        self._evict(slots)
        self._span_in_slot[slots] = unassigned
        self.positions[unassigned] = slots * self.slot_rows
        return absent[self.positions[absent] >= 0]

    def _evict(self, slots: Ints) -> None:
        evicted = self._span_in_slot[slots]
        evicted = evicted[evicted < len(self.spans)]
        self.spans[evicted, SpanColumn.POSITION] = SpanColumn.ABSENT
        self.positions[evicted] = SpanColumn.ABSENT
        self.scheduled[evicted] = False

    def _free_slots(self, count: int, job: int, finished: int) -> Ints:
        """Up to `count` slots that no running job uses, the least recently used first."""
        last_uses = self._last_use[self._span_in_slot]
        free = np.flatnonzero(last_uses < finished)
        if len(free) <= count:
            return free
        wanted_again = self._wanted_again[self._span_in_slot]
        last_uses = np.where(wanted_again, np.maximum(last_uses, job - self._idle_jobs), last_uses)
        # Of empty slots the first are taken, so that memory is touched only as far as it is needed.
        oldest = last_uses[free].argsort(kind="stable")[:count]
        return np.sort(free[oldest])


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
