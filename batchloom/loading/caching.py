"""Fitting a cache to an order, and saying when no cache can make that order cheap."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

from batchloom.datasets.base import Dataset
from batchloom.errors import DataError
from batchloom.reading.access import AccessPattern, Pattern
from batchloom.reading.cache import Cache
from batchloom.reading.cache_policy import choose_policies, excess_decoding
from batchloom.sampling.blocks import Shuffle
from batchloom.sampling.sampler import Sampler
from batchloom.sizes import format_bytes, parse_bytes

_TOLERATED_DECODING = 2.5  # times the bytes that the samples need; every other row of a chunk costs 2
_LIMIT_GROWTH = 1.5  # from one limit that advice tries to the next
_MOST_LIMITS_TRIED = 48  # which reaches from kilobytes to terabytes
_PATTERNS: dict[str, Pattern] = {"none": "in order", "blocks": "blocks", "global": "scattered"}  # by kind of shuffle


class CacheSlot:
    """Where a split keeps its cache from one pass to the next, so that data which fits is decoded once.

    It pickles empty.
    """

    def __init__(self) -> None:
        self._cache: Cache | None = None
        self._key: object = None  # all that the cache was made for

    def cache_for(self, dataset: Dataset, sampler: Sampler, shuffle: Shuffle) -> Cache:
        """The kept cache if it suits and no other pass is using it; else a new one."""
        key = dataset.layout, sampler.limit, sampler.training, shuffle, sampler.own_lanes(shuffle)
        cache = self._cache
        if cache is not None and self._key == key and cache.pid == os.getpid() and not cache.in_use:
            return cache
        cache = Cache(access_of(dataset, sampler, shuffle))
        self._cache = cache
        self._key = key
        return cache

    def drop(self) -> None:
        self._cache = None
        self._key = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return CacheSlot, ()


def access_of(dataset: Dataset, sampler: Sampler, shuffle: Shuffle) -> AccessPattern:
    """How a pass under this shuffle will ask for the dataset's samples."""
    blocks = sampler.blocks_for(shuffle)
    return AccessPattern(
        limit=sampler.limit,
        samples=len(dataset.layout),
        request=partial(dataset._probe, training=sampler.training),
        pattern=_PATTERNS[shuffle.kind],
        lanes=sampler.own_lanes(shuffle),
        block_edges=blocks.edges,
        samples_at=blocks.samples_at,
        ranks=sampler.world_size,
        shares_lanes=sampler.ranks_on_a_lane(shuffle) > 1,
        splits_blocks=sampler.splits_blocks(shuffle),
        in_sweeps=bool(shuffle.sweeps),
    )


def decoding_warning(dataset: Dataset, sampler: Sampler, cache: Cache) -> str | None:
    """A warning if an epoch decodes far more than it needs. Each remedy in it has been tried on the same estimate."""
    excess = excess_decoding(cache.groups, cache.access)
    if excess <= _TOLERATED_DECODING:
        return None
    remedies = " or ".join(_remedies(dataset, sampler)) or "a larger memory_limit"
    costliest = max((group for group in cache.groups if group.encoded), key=lambda group: group.total_bytes)
    return (
        f"Each epoch decodes about {excess:,.0f} times the bytes that its samples need. {costliest.main} is decoded "
        f"in whole chunks, and memory_limit={format_bytes(sampler.limit)} cannot keep them until their other rows "
        f"are used. Set {remedies} to avoid that."
    )


def _remedies(dataset: Dataset, sampler: Sampler) -> Iterator[str]:
    if sampler.shuffle.kind == "global" and _is_cheap(dataset, sampler, shuffle="blocks"):
        yield 'shuffle="blocks"'
    if sampler.shuffle.block_size and _is_cheap(dataset, sampler, block_size=None):
        yield "block_size=None"
    if sampler.asked_lanes != "auto" and _is_cheap(dataset, sampler, lanes="auto"):
        yield 'lanes="auto"'
    limit = sampler.limit
    for _ in range(_MOST_LIMITS_TRIED):
        printed = format_bytes(limit * _LIMIT_GROWTH + 1)
        limit = parse_bytes(printed)  # the very limit that the user will set
        if _is_cheap(dataset, sampler, limit=limit):
            yield f"memory_limit={format_bytes(limit)}"
            return


def _is_cheap(dataset: Dataset, sampler: Sampler, **changes: Any) -> bool:
    try:
        changed = sampler.with_options(**changes)
        access = access_of(dataset, changed, changed.shuffle)
        return excess_decoding(choose_policies(access), access) <= _TOLERATED_DECODING
    except (DataError, ValueError):
        return False
