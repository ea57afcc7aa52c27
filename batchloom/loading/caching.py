"""Fitting a cache to an order, and saying when no cache can make that order cheap."""

import contextlib
import itertools
import os
import weakref
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from batchloom.datasets.base import Dataset
from batchloom.errors import DataError
from batchloom.reading.access import AccessPattern, Pattern
from batchloom.reading.cache import Cache
from batchloom.reading.cache_policy import excess_decoding
from batchloom.reading.memory_plan import MemoryPlan, plan_memory
from batchloom.sampling.blocks import Shuffle
from batchloom.sampling.sampler import Sampler
from batchloom.sizes import format_bytes, parse_bytes
from batchloom.transforms.pixel_cache import PixelCache, pixel_cache_of

_TOLERATED_DECODING = 2.5  # times the bytes that the samples need; every other row of a chunk costs 2
_LIMIT_GROWTH = 1.5  # from one limit that advice tries to the next
_MOST_LIMITS_TRIED = 48  # which reaches from kilobytes to terabytes
_BATCHES_SHARE = 8  # one part in so many of the limit is never given to caches that lie idle
_PATTERNS: dict[str, Pattern] = {"none": "in order", "blocks": "blocks", "global": "scattered"}  # by kind of shuffle

_passes = itertools.count(1)


class CacheSlot:
    """Where a dataset keeps its cache from one pass to the next, so that data which fits is decoded once.

    The slots of one split share one limit. It pickles empty, and apart from the others.
    """

    def __init__(self) -> None:
        self._key: object = None  # all that the plan was made for
        self._plan: MemoryPlan | None = None
        self._cache: Cache | None = None
        self._pixels: PixelCache | None = None
        self._used_at = 0
        self._split = weakref.WeakSet([self])

    @staticmethod
    def share_limit(slots: Collection["CacheSlot"]) -> None:
        split = weakref.WeakSet(slots)
        for slot in slots:
            slot._split = split

    def plan_for(self, dataset: Dataset, sampler: Sampler, shuffle: Shuffle, limit: int | None = None) -> MemoryPlan:
        """Raises `DataError` for what cannot fit the limit, which is the sampler's unless given."""
        limit = limit or sampler.limit
        key = dataset.layout, limit, sampler.training, shuffle, sampler.own_lanes(shuffle)
        if self._plan is None or self._key != key:
            self._plan = plan_memory(replace(access_of(dataset, sampler, shuffle), limit=limit))
            self._key = key
            self._cache = None
        return self._plan

    def cache_for(self, dataset: Dataset, sampler: Sampler, shuffle: Shuffle) -> Cache:
        """For a pass that begins: the kept cache if it suits and no other pass is using it, or else a new one."""
        plan = self._plan_beside_others(dataset, sampler, shuffle) or self.plan_for(dataset, sampler, shuffle)
        self._make_room(plan.cache_bytes, sampler.limit)
        if self._cache is None or self._cache.pid != os.getpid() or self._cache.in_use:
            self._cache = Cache(plan)
        self._used_at = next(_passes)
        return self._cache

    def pixels_for(self, plan: MemoryPlan) -> PixelCache | None:
        """Where `DecodeImage` keeps pixels, if the dataset was opened with `cache_decoded`."""
        if self._pixels is None or self._pixels.pid != os.getpid():
            self._pixels = pixel_cache_of([field for group in plan.groups for field in group.fields])
        return self._pixels

    def held_by_others(self) -> int:
        """The bytes that the split's other caches keep for their next pass."""
        return sum(cache.nbytes for cache in self._other_caches().values() if not cache.in_use)

    def _other_caches(self) -> dict["CacheSlot", Cache]:
        """The one that was used longest ago comes first."""
        slots = sorted(self._split, key=lambda slot: slot._used_at)
        return {slot: slot._cache for slot in slots if slot is not self and slot._cache is not None}

    def _plan_beside_others(self, dataset: Dataset, sampler: Sampler, shuffle: Shuffle) -> MemoryPlan | None:
        """While another pass of the split runs, one that is in order makes do with a share of the limit, if it can."""
        if shuffle.kind == "none" and any(cache.in_use for cache in self._other_caches().values()):
            with contextlib.suppress(DataError):
                plan = self.plan_for(dataset, sampler, shuffle, max(1, sampler.limit // len(self._split)))
                return plan if excess_decoding(plan.groups, plan.access) <= _TOLERATED_DECODING else None
        return None

    def _make_room(self, needed: int, limit: int) -> None:
        """Passes take turns, so the caches that were used longest ago are the next to be needed, and are kept."""
        room = limit - limit // _BATCHES_SHARE - needed
        for slot, cache in self._other_caches().items():
            if not cache.in_use and cache.nbytes > room:
                slot._cache = None
                continue
            room -= cache.nbytes
            if not cache.in_use:
                cache.drop_buffers()

    def drop(self) -> None:
        self._key = None
        self._plan = None
        self._cache = None
        self._pixels = None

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


def refuse_truncated_files(plan: MemoryPlan) -> None:
    """A shuffle might come to the last row of such a file only after hours, or never."""
    for group in plan.groups:
        for array in group.main.arrays.forms:
            if array.base.truncation:
                raise array.error(f"{array.base.truncation}, or set `max_damaged` to train on the other samples")


def decoding_warning(dataset: Dataset, sampler: Sampler, plan: MemoryPlan) -> str | None:
    """A warning if an epoch decodes far more than it needs. Each remedy in it has been tried on the same estimate."""
    excess = excess_decoding(plan.groups, plan.access)
    if excess <= _TOLERATED_DECODING:
        return None
    remedies = " or ".join(_remedies(dataset, sampler)) or "a larger memory_limit"
    costliest = max((group for group in plan.groups if group.encoded), key=lambda group: group.total_bytes)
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
        plan = plan_memory(access_of(dataset, changed, changed.shuffle))
        return excess_decoding(plan.groups, plan.access) <= _TOLERATED_DECODING
    except (DataError, ValueError):
        return False
