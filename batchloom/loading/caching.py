"""Fitting a cache to an order, and saying when no cache can make that order cheap."""

import os
from functools import partial

from batchloom.datasets.base import Dataset
from batchloom.errors import DataError
from batchloom.reading.access import Access, Pattern
from batchloom.reading.arrangement import arrange
from batchloom.reading.cache import Cache
from batchloom.reading.estimate import excess_decoding
from batchloom.sampling.blocks import Shuffle
from batchloom.sampling.plan import Plan
from batchloom.sizes import format_bytes, parse_bytes

_TOLERATED_DECODING = 2.5  # times the bytes that the samples need; every other row of a chunk costs 2
_LIMIT_GROWTH = 1.5  # from one limit that advice tries to the next
_MOST_LIMITS_TRIED = 48


class CacheSlot:
    """Where a split keeps its cache from one pass to the next, so that data which fits is decoded once.

    It pickles empty.
    """

    def __init__(self) -> None:
        self._kept: tuple[object, Cache] | None = None

    def cache_for(self, dataset: Dataset, plan: Plan, shuffle: Shuffle) -> Cache:
        """The kept cache if it suits and no other pass is using it; else a new one."""
        key = dataset.layout, plan.limit, plan.training, shuffle, _lanes(plan, shuffle)
        if self._kept is not None:
            kept_key, cache = self._kept
            if kept_key == key and cache.pid == os.getpid() and not cache.in_use:
                return cache
        self._kept = key, Cache(access_of(dataset, plan, shuffle))
        return self._kept[1]

    def drop(self) -> None:
        self._kept = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return CacheSlot, ()


def access_of(dataset: Dataset, plan: Plan, shuffle: Shuffle) -> Access:
    patterns: dict[str, Pattern] = {"none": "in order", "blocks": "blocks", "global": "scattered"}
    return Access(
        plan.limit,
        len(dataset.layout),
        partial(dataset._probe, training=plan.training),
        patterns[shuffle.kind],
        _lanes(plan, shuffle),
        plan.blocks_for(shuffle).edges,
        plan.blocks_for(shuffle).samples_at,
        ranks=plan.world_size,
    )


def _lanes(plan: Plan, shuffle: Shuffle) -> int:
    if plan.layout.continuous:
        return plan.step_size // plan.world_size
    return max(1, shuffle.lanes)


def decoding_warning(dataset: Dataset, plan: Plan, cache: Cache) -> str | None:
    """A warning if an epoch decodes far more than it needs. Each remedy in it has been tried on the same estimate."""
    excess = excess_decoding(cache.groups, cache.access)
    if excess <= _TOLERATED_DECODING:
        return None
    remedies = []
    if plan.shuffle.kind == "global" and _is_cheap(dataset, plan.with_options(shuffle="blocks")):
        remedies.append('shuffle="blocks"')
    if plan.shuffle.block_size and _is_cheap(dataset, plan.with_options(block_size=None)):
        remedies.append("block_size=None")
    limit = plan.limit
    for _ in range(_MOST_LIMITS_TRIED):
        limit = parse_bytes(format_bytes(limit * _LIMIT_GROWTH + 1))
        if _is_cheap(dataset, plan.with_options(limit=limit)):
            remedies.append(f"memory_limit={format_bytes(limit)}")
            break
    costliest = max((group for group in cache.groups if group.encoded), key=lambda group: group.total_bytes)
    return (
        f"Each epoch decodes about {excess:,.0f} times the bytes that its samples need. {costliest.main} is decoded "
        f"in whole chunks, and memory_limit={format_bytes(plan.limit)} cannot keep them until their other rows "
        f"are used. Set {' or '.join(remedies) or 'a larger memory_limit'} to avoid that."
    )


def _is_cheap(dataset: Dataset, plan: Plan) -> bool:
    access = access_of(dataset, plan, plan.shuffle)
    try:
        return excess_decoding(arrange(access), access) <= _TOLERATED_DECODING
    except DataError:
        return False
