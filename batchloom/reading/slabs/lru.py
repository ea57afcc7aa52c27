"""A slab for data larger than the memory limit: the least recently used span makes way."""

from collections.abc import Sequence

import numpy as np

from batchloom.kernel.tables import SpanColumn
from batchloom.ranges import Ints, distinct
from batchloom.reading.field import Field
from batchloom.reading.slabs.base import Slab

_NEVER_USED = -(2**62)  # a job number before all others, which arithmetic does not overflow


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
        unplaced = distinct(wanted[self.positions[wanted] < 0])
        if not len(unplaced):
            return True
        last_uses = self._last_use[self._span_in_slot]
        if urgent:
            free = last_uses < finished
        else:  # reading far ahead is not worth decoding anything twice
            long_unused = last_uses < min(finished, job - self._idle_jobs)
            free = long_unused & ~self._wanted_again[self._span_in_slot]
        return int(np.count_nonzero(free)) >= len(unplaced)

    def place(self, wanted: Ints, job: int, finished: int) -> Ints:
        self._last_use[wanted] = job
        absent = distinct(wanted[~self.scheduled[wanted]])
        unplaced = absent[self.positions[absent] < 0]
        if not len(unplaced):
            return absent

        slots = self._free_slots(len(unplaced), job, finished)
        if len(slots) < len(unplaced):
            # Those that the job needs last come last, as the next job is likely to go on with them.
            last_need = np.zeros(len(self.positions), np.int64)
            last_need[wanted] = np.arange(len(wanted))
            unplaced = unplaced[last_need[unplaced].argsort()[: len(slots)]]

        self._evict(slots)
        self._span_in_slot[slots] = unplaced
        self.positions[unplaced] = slots * self.slot_rows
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
