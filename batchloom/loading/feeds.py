"""Making the feed that suits a dataset."""

from typing import Any

from batchloom.datasets.base import Dataset
from batchloom.loading.feed import Feed, Setting
from batchloom.loading.indexed_feed import IndexedFeed
from batchloom.loading.options import Options
from batchloom.loading.stream_feed import StreamFeed


def make_feed(source: Any, options: Options, training: bool, rank: int, world_size: int, setting: Setting) -> Feed:
    kind = IndexedFeed if isinstance(source, Dataset) else StreamFeed
    return kind(source, options, training, rank, world_size, setting)
