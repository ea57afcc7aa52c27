"""Rows in memory, laid out so that a batch is a single gather."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchloom.errors import DataError, StorageUnavailable
from batchloom.formats.array import Array
from batchloom.formats.storage import strides_of
from batchloom.io.store import Store
from batchloom.kernel.tables import SpanColumn
from batchloom.ranges import Ints, distinct, edges_of, range_of, spread
from batchloom.reading import engine
from batchloom.reading.field import Field, Request
from batchloom.reading.rows import RowRanges, read_rows
from batchloom.sizes import MIB

_MOST_LOAD_BYTES = 16 * MIB
_LEAST_LOAD_BYTES = 1 * MIB  # enough work to outweigh planning it and handing it to a thread
_FILES_IN_A_LOAD = 8  # each may make its thread wait, however small it is
_MOST_LOADS_FOR_FILES = 32
_NEVER_USED = -(2**62)


def _span_table(firsts: Ints, stops: Ints) -> Ints:
    spans = np.zeros((len(firsts), SpanColumn.COLUMNS), np.int64)
    spans[:, SpanColumn.FIRST] = firsts
    spans[:, SpanColumn.STOP] = stops
    spans[:, SpanColumn.POSITION] = SpanColumn.ABSENT
    return spans


class MappedRows:
    """Plain rows that are gathered where they lie in the page cache."""

    by_home = False

    def __init__(self, field: Field) -> None:
        self.spans = _span_table(field.edges[:-1], field.edges[1:])
        self.spans[:, SpanColumn.SOURCE] = np.arange(len(field.parts))
        self.spans[:, SpanColumn.POSITION] = 0
        inner_strides = strides_of(field.held_shape, field.held_dtype.itemsize)
        self._views = []
        for part, rows in enumerate(np.diff(field.edges).tolist()):
            layout = row_layout(field, part)
            assert layout is not None
            offset, stride = layout
            self._views.append((field.parts[part].array, (rows, *field.held_shape), offset, (stride, *inner_strides)))

    def sources(self, field: Field, store: Store) -> list[np.ndarray]:
        return [
            np.ndarray(shape, field.held_dtype, engine.mapped(array, store), offset, strides)
            for array, shape, offset, strides in self._views
        ]


def row_layout(field: Field, part: int) -> tuple[int, int] | None:
    """The offset and the stride of a part's rows, if each is one run of plain bytes, as a batch holds it."""
    array, axes = field.parts[part]
    if field.scratch_needed[part] or array.storage is None:
        return None
    first_row = tuple(slice(0, 1) if axis in axes else side for axis, side in enumerate(array.whole))
    offset = array.run_of(first_row)
    strides = [array.storage.strides[axis] for axis in axes] or [field.held_row_bytes]
    if offset is None or (len(axes) == 2 and strides[0] != array.shape[axes[1]] * strides[1]):
        return None
    return offset, strides[-1]


@dataclass(frozen=True, eq=False)
class SlabLoad:
    """Fills some spans of a slab. Run it once, on any thread."""

    slab: "Slab"
    spans: Ints
    store: Store

    def __call__(self) -> None:
        try:
            self.slab.load(self.spans, self.store)
        except StorageUnavailable:
            raise
        except DataError:
            # The others may be sound. A span that stays absent is read directly, which raises at the batch it spoils.
            for spans in self.slab.units_of(self.spans):
                try:
                    self.slab.load(spans, self.store)
                except StorageUnavailable:
                    raise
                except DataError:
                    self.slab.promised[spans] = False

    def __str__(self) -> str:
        array = self.slab.array_of(self.spans[0])
        return f"decoding field {array.name!r} of {array.file.path}"


class Slab(ABC):
    """Decoded spans of some stored arrays' rows, in one array for each of the fields that use them.

    Only one thread at a time decides what goes where. Any thread may load and gather. With `by_home`, span i holds
    all rows of the samples in block i of the order, so spans may overlap; otherwise a row is in one span at most.
    """

    by_home = False

    def __init__(self, fields: Sequence[Field], firsts: Ints, stops: Ints, rows: int) -> None:
        self.fields = list({field.key: field for field in fields}.values())
        self.row_bytes = self._allocate(fields, rows)
        self.span_bytes = int((stops - firsts).max()) * self.row_bytes  # of the largest
        self.spans = _span_table(firsts, stops)
        self.promised = np.zeros(len(firsts), bool)  # loaded, or in a load that has been handed out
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

    def sources(self, field: Field, store: Store) -> list[np.ndarray]:
        return [self._values[field]]

    def spans_of(self, request: Request) -> Ints:
        """The spans that hold the rows of a request, with repeats."""
        spans = self._span_of(request.starts.reshape(-1))
        if (request.length or 1) > 1:
            spans = spread(spans, self._span_of(request.stops.reshape(-1) - 1) - spans + 1)
        return spans

    def _span_of(self, rows: Ints) -> Ints:
        return self._firsts[1:].searchsorted(rows, "right")

    @abstractmethod
    def has_room(self, wanted: Ints, job: int, finished: int, urgent: bool) -> bool:
        """Whether these spans can all be here for job number `job`, while the jobs from `finished` on need theirs."""

    @abstractmethod
    def place(self, wanted: Ints, job: int, finished: int) -> Ints:
        """Give the spans a position, as far as there is room. Returns those that are now to be loaded, in order."""

    def loads(self, spans: Ints, job_bytes: int, store: Store) -> list[SlabLoad]:
        """Usually one load. A job that needs far more than its own size, as the first does, has it shared out."""
        if not len(spans):
            return []
        self.promised[spans] = True
        total = int((self.spans[spans, SpanColumn.STOP] - self.spans[spans, SpanColumn.FIRST]).sum()) * self.row_bytes
        size = min(_MOST_LOAD_BYTES, max(_LEAST_LOAD_BYTES, job_bytes // 2))
        count = max(1, total // size) if total > 2 * job_bytes else 1
        if len(spans) > _FILES_IN_A_LOAD:
            count = max(count, min(_MOST_LOADS_FOR_FILES, self._files_under(spans) // _FILES_IN_A_LOAD))
        return [SlabLoad(self, part, store) for part in self._divided(spans, count)]

    def _files_under(self, spans: Ints) -> int:
        """About how many, since a span may have several."""
        field = self.fields[0]
        if len(field.planner.files) == 1:
            return 1
        return min(len(field.planner.files), len(distinct(range_of(field.edges, self._firsts[spans]))))

    def _divided(self, spans: Ints, count: int) -> list[Ints]:
        return [spans] if count == 1 else np.array_split(spans, min(count, len(spans)))

    def units_of(self, spans: Ints) -> list[Ints]:
        return self._divided(spans, len(spans))

    def load(self, spans: Ints, store: Store) -> None:
        positions = self.positions[spans]
        ranges = RowRanges(self.spans[spans, SpanColumn.FIRST], self.spans[spans, SpanColumn.STOP], positions)
        read_rows(self.fields, ranges, self._targets, store)
        self.spans[spans, SpanColumn.POSITION] = positions

    def settle(self) -> None:
        """Forget the loads that were handed out but never ran. No thread may be at work."""
        self.promised = self.spans[:, SpanColumn.POSITION] != SpanColumn.ABSENT


class ResidentSlab(Slab):
    """Every span has its own place, and stays once it is loaded. Spans of one unit share chunks, so load together."""

    def __init__(self, fields: Sequence[Field], firsts: Ints, stops: Ints, units: Ints) -> None:
        edges = edges_of(stops - firsts)
        super().__init__(fields, firsts, stops, int(edges[-1]))
        self.positions = edges[:-1]
        self._unit_edges = np.append(np.flatnonzero(np.diff(units, prepend=-1)), len(units))
        self.complete = False

    def has_room(self, wanted: Ints, job: int, finished: int, urgent: bool) -> bool:
        return True

    def place(self, wanted: Ints, job: int, finished: int) -> Ints:
        units = distinct(range_of(self._unit_edges, distinct(wanted[~self.promised[wanted]])))
        return spread(self._unit_edges[units], np.diff(self._unit_edges)[units])

    def _divided(self, spans: Ints, count: int) -> list[Ints]:
        unit_starts = np.flatnonzero(np.diff(range_of(self._unit_edges, spans), prepend=-1))
        count = min(count, len(unit_starts))
        return np.split(spans, unit_starts[np.arange(1, count) * len(unit_starts) // count])

    def check_complete(self) -> bool:
        """Whether all is loaded. From then on neighbouring spans are one, which makes finding a row quicker."""
        if not self.complete and self.promised.all() and self.spans[:, SpanColumn.POSITION].min() >= 0:
            merged = RowRanges(self.spans[:, SpanColumn.FIRST], self.spans[:, SpanColumn.STOP], self.positions).merged()
            spans = _span_table(merged.starts, merged.stops)
            spans[:, SpanColumn.POSITION] = merged.positions
            self.spans = spans
            self.complete = True
        return self.complete


class LRUSlab(Slab):
    """A few slots for many spans. The span that has been unused for longest makes way.

    A slot is free again once every job that uses its span has finished. Jobs finish in order, so a number says it.
    """

    def __init__(self, fields: Sequence[Field], firsts: Ints, stops: Ints, slots: int, by_home: bool) -> None:
        self.slot_rows = int((stops - firsts).max())
        super().__init__(fields, firsts, stops, slots * self.slot_rows)
        self.by_home = by_home
        self.slots = slots
        # The last entry of each stands for no span, which is what an empty slot holds.
        self._span_in = np.full(slots, len(firsts))
        self._last_use = np.full(len(firsts) + 1, _NEVER_USED)
        self._wanted_again = np.zeros(len(firsts) + 1, bool)
        self._idle_jobs = 0

    def keep_if_possible(self, spans: Ints, idle_jobs: int) -> None:
        """These spans are wanted again much later. Others make way first, once unused for `idle_jobs`."""
        self._wanted_again[:] = False
        self._wanted_again[spans] = True
        self._idle_jobs = idle_jobs

    def has_room(self, wanted: Ints, job: int, finished: int, urgent: bool) -> bool:
        self._last_use[wanted] = job
        homeless = distinct(wanted[self.positions[wanted] < 0])
        if not len(homeless):
            return True
        last_uses = self._last_use[self._span_in]
        if urgent:
            free = last_uses < finished
        else:  # reading far ahead is not worth decoding anything twice
            free = (last_uses < min(finished, job - self._idle_jobs)) & ~self._wanted_again[self._span_in]
        return int(np.count_nonzero(free)) >= len(homeless)

    def place(self, wanted: Ints, job: int, finished: int) -> Ints:
        self._last_use[wanted] = job
        absent = distinct(wanted[~self.promised[wanted]])
        homeless = absent[self.positions[absent] < 0]
        if not len(homeless):
            return absent
        slots = self._free_slots(len(homeless), job, finished)
        if len(slots) < len(homeless):
            # Those that the job needs last come last, as the next job is likely to go on with them.
            last_need = np.zeros(len(self.positions), np.int64)
            last_need[wanted] = np.arange(len(wanted))
            homeless = homeless[last_need[homeless].argsort()[: len(slots)]]
        evicted = self._span_in[slots]
        evicted = evicted[evicted < len(self.spans)]
        self.spans[evicted, SpanColumn.POSITION] = SpanColumn.ABSENT
        self.positions[evicted] = SpanColumn.ABSENT
        self.promised[evicted] = False
        self._span_in[slots] = homeless
        self.positions[homeless] = slots * self.slot_rows
        return absent[self.positions[absent] >= 0]

    def _free_slots(self, count: int, job: int, finished: int) -> Ints:
        last_uses = self._last_use[self._span_in]
        free = np.flatnonzero(last_uses < finished)
        if len(free) <= count:
            return free
        ages = np.where(self._wanted_again[self._span_in], np.maximum(last_uses, job - self._idle_jobs), last_uses)
        # Of empty slots the first are taken, so that memory is touched only as far as it is needed.
        return np.sort(free[ages[free].argsort(kind="stable")[:count]])
