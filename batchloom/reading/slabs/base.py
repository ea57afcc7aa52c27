"""What all slabs share: the table of their spans, and the loads that fill them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchloom.errors import DataError, StorageUnavailable
from batchloom.formats.array import Array
from batchloom.kernel.tables import SpanColumn
from batchloom.ranges import Ints, distinct, range_of, spread
from batchloom.reading.field import Field, Request, distinct_fields
from batchloom.reading.rows import RowRanges, read_rows
from batchloom.sizes import MIB
from batchloom.storage.store import Store

_MOST_LOAD_BYTES = 32 * MIB  # so that a pass which is broken off does not wait long for its threads
_LEAST_LOAD_BYTES = 1 * MIB  # enough work to outweigh planning it and handing it to a thread
_LOADS_FOR_EACH_THREAD = 2  # so that all finish at about the same time; each load holds the GIL for about 0.6 ms
_FILES_IN_A_LOAD = 8  # each may make its thread wait, however small it is
_MOST_LOADS_FOR_FILES = 32  # about as many as threads can wait for at once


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
        for spans in self.slab.units_of(self.spans):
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

    def sources(self, field: Field, store: Store) -> list[np.ndarray]:
        """The arrays that `spans` point into."""
        return [self._values[field]]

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
    def place(self, wanted: Ints, job: int, finished: int) -> Ints:
        """Give the spans a position, as far as there is room. Returns those that are now to be loaded, in order."""

    def check_complete(self) -> bool:
        """Whether all spans are loaded for good, so that jobs need no reservation."""
        return False

    def schedule(self, spans: Ints, job_bytes: int, threads: int, store: Store) -> list[SlabLoad]:
        """The loads that fill these spans, which have been placed.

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

    def units_of(self, spans: Ints) -> list[Ints]:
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
