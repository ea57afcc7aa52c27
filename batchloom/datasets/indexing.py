"""The cache behind `dataset[i]`, for reading without a Loader."""

import os
import threading
from collections.abc import Iterable, Mapping

from batchloom.datasets.collation import Samples
from batchloom.ranges import Ints
from batchloom.reading.access import AccessPattern
from batchloom.reading.cache import Cache
from batchloom.reading.field import Field, Request
from batchloom.reading.memory_plan import plan_memory
from batchloom.sizes import GIB, MIB

_DEFAULT_LIMIT = 64 * MIB  # there is no `memory_limit` to follow, and each DataLoader worker has a cache of its own
_MIN_CHUNKS_HELD = 2  # of each field, however large they are
_LARGEST_HELD_STREAM = 1 * GIB  # a longer one is read in parts, within this much


def indexing_limit(fields: Iterable[Field]) -> int:
    """The most bytes that the cache of a dataset with these fields may hold."""
    bytes_for_one_row = sum(map(_held_for_one_row, fields))
    return max(_DEFAULT_LIMIT, _MIN_CHUNKS_HELD * bytes_for_one_row)


def _held_for_one_row(field: Field) -> int:
    is_streamed = field.least_bytes > _LARGEST_HELD_STREAM and field.streams.fit(_LARGEST_HELD_STREAM)
    return _LARGEST_HELD_STREAM // _MIN_CHUNKS_HELD if is_streamed else field.least_bytes


class IndexingCache:
    """A cache that any thread may read through, one at a time."""

    def __init__(self, access: AccessPattern) -> None:
        self._cache = Cache(plan_memory(access))
        self._cache.verify()
        self.store = self._cache.store
        self.read_directly = self._cache.read_directly  # needs no lock
        self._lock = threading.Lock()
        self._samples_since_check = 0

    @property
    def is_inherited(self) -> bool:
        """Whether it came through a fork. It is then unusable, since a thread of the parent may have held its locks."""
        return self._cache.pid != os.getpid()

    def read(self, requests: Mapping[str, Request], samples: Ints) -> Samples:
        with self._lock:
            # A Loader checks for changed files every epoch. Indexing has no epochs, so it counts an epoch's samples.
            if self._samples_since_check >= self._cache.access.samples:
                self.store.recheck()
                self._samples_since_check = 0
            self._samples_since_check += len(samples)
            return self._cache.single_rows(requests) or self._cache.read(requests, samples)

    def close(self) -> None:
        if not self.is_inherited:
            self.store.close()
