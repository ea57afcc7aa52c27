"""Fitting a block cache to an order."""

import os
from typing import Any

from batchloom.datasets.base import Dataset
from batchloom.sampling.blocks import Shuffle
from batchloom.sampling.plan import Plan
from batchloom.sizes import MIB
from batchloom.storage.cache import Access, BlockCache


class CacheSlot:
    """Where a split keeps its cache from one pass to the next. It pickles empty."""

    def __init__(self) -> None:
        self._kept: dict[str, Any] = {}

    def cache_for(self, dataset: Dataset, plan: Plan, shuffle: Shuffle) -> BlockCache:
        return cache_for(dataset, plan, shuffle, self._kept)

    def drop(self) -> None:
        self._kept.clear()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return CacheSlot, ()


def cache_for(dataset: Dataset, plan: Plan, shuffle: Shuffle, kept: dict[str, Any]) -> BlockCache:
    """The cache in `kept` if it still suits, so that data which fits is decoded once; else a new one."""
    layout, blocks = dataset.layout, plan.blocks_for(shuffle)
    scattered = shuffle.kind == "global" and not blocks.fits
    rows, block_rows = int(layout.fields[0].edges[-1]) if layout.fields else 0, blocks.target_rows
    if shuffle.kind != "blocks" and 2 * len(layout) * min(layout.span, layout.samples.stride) > rows:
        # Nearly all rows are wanted, in any order or none, so what is kept whole may as well fill in large steps.
        block_rows = max(block_rows, MIB // max(1, sum(field.row_bytes for field in layout.fields)))
    access = Access(
        plan.limit,
        layout.span,
        blocks.fits,
        in_order=shuffle.kind == "none" and not layout.continuous,
        block_rows=block_rows,
        blocks=None if scattered else (blocks.starts, blocks.stops),
        rows=rows,
    )
    key = (layout, access, scattered, shuffle.memory_limit, shuffle.block_size, os.getpid())
    if kept.get("cache key") != key:
        kept |= {"cache": BlockCache(dataset.columns, access), "cache key": key}
    return kept["cache"]
