"""How `memory_limit` is shared out for one way of reading a dataset. It is settled before anything is allocated."""

import contextlib
import math
from dataclasses import dataclass
from functools import cached_property

from batchloom.errors import DataError
from batchloom.ranges import ceil_div
from batchloom.reading.access import SPAN_BYTES, AccessPattern, CacheGroup
from batchloom.reading.cache_policy import choose_policies, seek_plan_of
from batchloom.reading.direct import heap_row_bytes
from batchloom.sizes import MIB
from batchloom.storage.seek_points import SeekPlan
from batchloom.storage.store import Store

_SCRATCH_SHARE = 8  # one decode may take one part in so many of the limit, beside its output
_LEAST_SCRATCH = 32 * MIB  # so that ordinary chunks go through the kernel under any limit
_LEAST_SHARE = 16  # variable-length values and batches each get one part in so many, however much the slabs take
_UNCOUNTED_BYTES = 16 * MIB  # left free for the order's tables and the threads' workspaces
_HEAP_COPIES = 2  # a value as it is read, and in its batch
_ENTRY_BYTES = 640  # of a read plan, with the tables that it is made from


@dataclass(frozen=True, eq=False)
class MemoryPlan:
    """Make one with `plan_memory`.

    Attributes:
        groups: The fields that samples read, with their policies.
        seeks: What to keep for the groups that are read from deflated streams, if any are.
        heap_bytes: The room for variable-length values.
        cache_bytes: The most that a cache will hold, in all.
    """

    access: AccessPattern
    groups: tuple[CacheGroup, ...]
    seeks: SeekPlan | None
    heap_bytes: int
    cache_bytes: int

    @property
    def scratch_bytes(self) -> int:
        return max(_LEAST_SCRATCH, self.access.limit // _SCRATCH_SHARE)

    def batch_room(self, held_by_others: int) -> int:
        """The bytes for batches that are made ahead, while other caches hold some of the same limit."""
        least = self.access.limit // _LEAST_SHARE
        return max(least, self.access.limit - self.cache_bytes - held_by_others - min(least, _UNCOUNTED_BYTES))

    @cached_property
    def hidden_sample_bytes(self) -> int:
        """What reading a sample takes beyond the size that the order counts for it."""
        return self._heap_sample_bytes() + sum(map(_read_plan_bytes, self.groups))

    def _heap_sample_bytes(self) -> int:
        """The order's estimate of variable-length values is from too few rows to rely on."""
        fields = [(field, group.sample_rows) for group in self.groups for field in group.fields if field.in_heap]
        if not fields:
            return 0
        with Store() as store, contextlib.suppress(DataError):  # damage is reported at its batch
            return _HEAP_COPIES * sum(heap_row_bytes(field, store) * rows for field, rows in fields)
        return 0


def plan_memory(access: AccessPattern) -> MemoryPlan:
    """Raises `DataError` for what cannot fit the limit."""
    groups = choose_policies(access)
    seeks = seek_plan_of(groups, access)
    slab_bytes = sum(group.nbytes for group in groups) + (0 if seeks is None else seeks.nbytes)
    heap_bytes = 0
    if any(field.in_heap for group in groups for field in group.fields):
        heap_bytes = max(access.limit // _LEAST_SHARE, (access.limit - slab_bytes) // 2)
    table_bytes = SPAN_BYTES * sum(len(group.firsts) for group in groups)
    return MemoryPlan(access, tuple(groups), seeks, heap_bytes, slab_bytes + table_bytes + heap_bytes)


def _read_plan_bytes(group: CacheGroup) -> int:
    """For one sample. Where a plain row lies in many narrow chunks, the plan to read it is far larger than the row."""
    if group.policy != "direct" or group.encoded:
        return 0
    most_chunks = 0
    for array, axes in group.main.parts.forms:
        tile = () if array.storage is None else array.storage.tile
        sides = [side for axis, side in enumerate(tile) if axis not in axes]
        most_chunks = max(most_chunks, math.prod(map(ceil_div, group.main.row_shape, sides)))
    return _ENTRY_BYTES * max(0, most_chunks - 1)
