"""A slab for data that fits the memory limit: each span is decoded once, and stays."""

from collections.abc import Sequence

import numpy as np

from batchloom.kernel.tables import SpanColumn
from batchloom.ranges import Ints, distinct, edges_of, range_of, run_starts, spread
from batchloom.reading.field import Field
from batchloom.reading.rows import RowRanges
from batchloom.reading.slabs.base import Slab, span_table


class ResidentSlab(Slab):
    """Every span has a position of its own. Spans with the same number in `units` share chunks, so load together."""

    def __init__(self, fields: Sequence[Field], firsts: Ints, stops: Ints, units: Ints) -> None:
        edges = edges_of(stops - firsts)
        super().__init__(fields, firsts, stops, rows=int(edges[-1]))
        self.positions = edges[:-1]
        self._unit_edges = np.append(run_starts(units), len(units))  # among the spans
        self._complete = False

    def has_room(self, wanted: Ints, job: int, finished: int, urgent: bool) -> bool:
        return True

    def place(self, wanted: Ints, job: int, finished: int) -> Ints:
        absent = distinct(wanted[~self.scheduled[wanted]])
        units = distinct(range_of(self._unit_edges, absent))
        return spread(self._unit_edges[units], np.diff(self._unit_edges)[units])

    def _divided(self, spans: Ints, count: int) -> list[Ints]:
        unit_starts = run_starts(range_of(self._unit_edges, spans))
        count = min(count, len(unit_starts))
        cuts = unit_starts[np.arange(1, count) * len(unit_starts) // count]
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
