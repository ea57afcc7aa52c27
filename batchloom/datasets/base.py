"""What every dataset provides, and what it gets for that: indexing, pickling and subsets."""

import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from batchloom.datasets.samples import Samples, one_sample
from batchloom.ranges import Ints, ints
from batchloom.sampling.draws import Draws
from batchloom.sampling.layout import Chunking, Layout
from batchloom.sampling.splits import Units
from batchloom.sizes import MIB
from batchloom.storage.cache import Access, BlockCache, Need
from batchloom.storage.column import Column

_OWN_CACHE_BYTES = 64 * MIB


class Location(NamedTuple):
    file: str
    group: str | None  # the path that `*` matched
    row: int


def chunking_of(column: Column, span: int = 1) -> Chunking:
    return Chunking(column.segments, column.grain, column.row_bytes, column.nbytes, column.singly(span))


class Dataset(ABC):
    """A subclass sets `layout` and `identity`, and writes `read`. It holds no open file."""

    layout: Layout
    identity: str  # a digest of the data's shape, not its paths; a checkpoint of other data is refused
    columns: Sequence[Column] = ()  # all that `read` takes from the cache
    ragged: str | None = None  # "list" keeps variable-length rows apart; otherwise batches pad them
    read_together = True  # whether several batches may be one `read`, which suits cheap samples
    widened: Collection[str] = ()  # keys that batches hold as int64, several times their stored size

    _cache: BlockCache | None = None
    _unchecked = 0  # samples indexed since the files were last checked

    @abstractmethod
    def read(self, rows: Ints, cache: BlockCache, rng: Draws) -> Samples:
        """New arrays for these samples, each independent of the others. Safe from any thread."""

    def read_narrow(self, rows: Ints, cache: BlockCache, rng: Draws) -> Samples:
        """As `read`, but the keys in `widened` may be views in their stored type, for the caller to cast."""
        return self.read(rows, cache, rng)

    def needs(self, rows: Ints, rng: Draws) -> Iterable[Need]:
        """What `read` is going to take, so that it is decoded ahead. A hint: leaving it out is only slower."""
        return ()

    def index_of(self, rows: Ints) -> Ints:
        """Each sample's number in its source."""
        return rows

    def locate(self, index: int) -> Location:
        """The file, group and row of a sample, by the number that `return_index` gives."""
        raise TypeError(f"The samples of {type(self).__name__} have no place in a file.")

    def units(self, split_by: str) -> Units:
        """The groups or files, for splitting by them."""
        raise ValueError(f"split_by={split_by!r} does not apply to {type(self).__name__}. Use 'row'.")

    def sample_shapes(self) -> str:
        """The keys, shapes and types of a sample, for people."""
        return ""

    def __len__(self) -> int:
        return len(self.layout)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Many samples in one read. torch's DataLoader calls this for each batch."""
        rows = self._checked(indices)
        if not len(rows):
            return []
        cache = self._own_cache()
        if self._unchecked >= len(self):  # indexing has no epochs, so check after as many samples as one has
            cache.files.recheck()
            self._unchecked = 0
        self._unchecked += len(rows)
        samples = self.read(rows, cache, Draws(0, 0, rows, training=False))
        return [one_sample(samples, at) for at in range(len(rows))]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def _checked(self, indices: Sequence[int]) -> Ints:
        rows, length = ints(list(map(operator.index, indices))), len(self)
        outside = (rows < -length) | (rows >= length)
        if outside.any():
            raise IndexError(f"Index {rows[outside][0]} is out of range for {length} samples.")
        return np.where(rows < 0, rows + length, rows)

    def _own_cache(self) -> BlockCache:
        # After a fork, another thread may have held the old cache's locks.
        if self._cache is None or self._cache.pid != os.getpid():
            limit = max(_OWN_CACHE_BYTES, 2 * sum(column.least_bytes for column in self.columns))
            self._cache = BlockCache(self.columns, Access(limit, self.layout.span))
        return self._cache

    def close(self) -> None:
        """Close the files that indexing opened. They open again when needed."""
        cache, self._cache = self._cache, None
        if cache is not None and cache.pid == os.getpid():
            cache.files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cache": None}

    def __repr__(self) -> str:
        shapes = self.sample_shapes()
        return f"{type(self).__name__}({len(self):,} samples{': ' * bool(shapes)}{shapes})"
