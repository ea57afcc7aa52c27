"""What a dataset provides, and what it gets for that: an order, a cache, indexing and pickling."""

import operator
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np

from batchloom.datasets.collation import Samples, checked_samples, one_sample
from batchloom.datasets.layout_inference import inferred_layout
from batchloom.datasets.patches import Patches
from batchloom.io.store import Store
from batchloom.ranges import Ints, ints
from batchloom.reading.access import AccessPattern
from batchloom.reading.cache import Cache
from batchloom.reading.field import Field, Request
from batchloom.sampling.draws import Draws
from batchloom.sampling.frozen import probed_samples
from batchloom.sampling.hashing import digest
from batchloom.sampling.layout import Layout
from batchloom.sampling.splits import SplitUnits
from batchloom.sizes import MIB

_OWN_CACHE_BYTES = 64 * MIB


class Location(NamedTuple):
    file: str
    group: str | None  # the path that `*` matched
    row: int


class Dataset(ABC):
    """A subclass says what its samples read, and what it makes of that. Order, threads, ranks and resume come free.

    Both methods get an int64 array of sample numbers, often those of several batches, and may run on any thread and
    more than once. Each sample must follow from its number and `rng` alone. `testing.check_dataset` tries that.

    >>> class Differences(Dataset):
    ...     def __init__(self, path):
    ...         self.x = open_field(path, "x")
    ...     def __len__(self):
    ...         return len(self.x) - 1
    ...     def request(self, samples, rng):
    ...         return {"now": self.x.rows(samples), "next": self.x.rows(samples + 1)}
    ...     def assemble(self, values, samples, rng):
    ...         return {"step": values["next"] - values["now"]}
    """

    ragged: str | None = None  # "list" keeps variable-length rows apart; otherwise batches pad them
    read_together = True  # whether several batches may be one job, which suits cheap samples
    pad_values: Mapping[str, float] = MappingProxyType({})  # by batch key, where padding is not 0
    patches: Patches | None = None

    _indexing: "_Indexing | None" = None
    # For what depends on all the samples of a batch, such as how far they are padded. `assemble` may get several.
    _finish_batch: Callable[[dict[str, Any]], dict[str, Any]] | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def request(self, samples: Ints, rng: Draws) -> dict[str, Request]:
        """The rows that these samples need, under any names. They are read ahead."""

    def assemble(self, values: Samples, samples: Ints, rng: Draws) -> Samples:
        """An array for each batch key, with the samples on its first axis. By default, the values as they are.

        `values` has a new array for each request. `rng` goes on from the draws that `request` took.
        """
        return values

    @cached_property
    def layout(self) -> Layout:
        """All that an order knows of the data."""
        if not len(self):
            raise ValueError(f"The {type(self).__name__} has no samples.")
        return inferred_layout(len(self), self._probe)

    @cached_property
    def identity(self) -> str:
        """A digest of the data's shape, not its paths or values. A checkpoint of other data is refused."""
        return digest(len(self), *(part for field in self._fields() for part in (field.row_shape, field.edges)))

    def _fields(self) -> list[Field]:
        return list(dict.fromkeys(request.field for request in self._probe(probed_samples(len(self)))))

    def _probe(self, samples: Ints, training: bool = False) -> Iterable[Request]:
        """What some samples request, outside any epoch."""
        return self._requests(samples, Draws(0, 0, samples, training)).values()

    def _requests(self, samples: Ints, rng: Draws) -> Mapping[str, Request]:
        unchangeable = samples.view()
        unchangeable.flags.writeable = False
        requests = self.request(unchangeable, rng)
        if not isinstance(requests, Mapping) or not all(isinstance(each, Request) for each in requests.values()):
            raise TypeError(
                f"{type(self).__name__}.request gave {requests!r:.100}. "
                "Return a dict of requests, like {'x': self.x.rows(samples)}."
            )
        return requests

    def _assembled(self, values: Samples, samples: Ints, rng: Draws, store: Store) -> Samples:
        """`store` is for a dataset that decides what to read as it goes."""
        made = self.assemble(values, samples.copy(), rng)
        return checked_samples(made, len(samples), f"{type(self).__name__}.assemble")

    def _narrow_keys(self) -> Collection[str]:
        """Keys that batches hold as int64, several times their stored size."""
        return ()

    def _assembled_narrow(self, values: Samples, samples: Ints, rng: Draws) -> Samples:
        """As `assemble`, but the `_narrow_keys` may be views in their stored type, for the caller to cast."""
        return self.assemble(values, samples, rng)

    def _read(self, samples: Ints, rng: Draws, cache: Cache) -> Samples:
        """From request to samples, with nothing read ahead."""
        values = cache.read(self._requests(samples, rng), samples)
        return self._assembled(values, samples, rng, cache.store)

    def index_of(self, rows: Ints) -> Ints:
        """Each sample's number in its source."""
        return rows

    def locate(self, index: int) -> Location:
        """The file, group and row of a sample, by the number that `return_index` gives."""
        raise TypeError(f"The samples of {type(self).__name__} have no place in a file.")

    def units(self, split_by: Any) -> SplitUnits:
        """The groups, files or values of a field, for splitting by them."""
        raise ValueError(f"split_by={split_by!r} does not apply to {type(self).__name__}. Use 'row'.")

    def sample_shapes(self) -> str:
        """The keys, shapes and types of a sample, for people."""
        return ""

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Many samples in one read. torch's DataLoader calls this for each batch."""
        kind = type(self)
        overridden = kind.__getitem__ is not Dataset.__getitem__ and kind.__getitems__ is Dataset.__getitems__
        # A subclass's own `__getitem__` makes the samples, and it is here that it gets the stored ones.
        if overridden and sys._getframe(1).f_code.co_name != "__getitem__":
            return [self[index] for index in indices]
        rows = self._checked(indices)
        if not len(rows):
            return []
        # After a fork, another thread may have held the old locks.
        if self._indexing is None or self._indexing.cache.pid != os.getpid():
            self._indexing = _Indexing(Cache(self._access_by_index()))
        rng = Draws(0, 0, rows, training=False)
        indexing = self._indexing
        samples = self._assembled(indexing.read(self._requests(rows, rng), rows), rows, rng, indexing.cache.store)
        return [one_sample(samples, at) for at in range(len(rows))]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def _checked(self, indices: Sequence[int]) -> Ints:
        rows, length = ints(list(map(operator.index, indices))), len(self)
        outside = (rows < -length) | (rows >= length)
        if outside.any():
            raise IndexError(f"Index {rows[outside][0]} is out of range for {length} samples.")
        return np.where(rows < 0, rows + length, rows)

    def _access_by_index(self) -> AccessPattern:
        limit = max(_OWN_CACHE_BYTES, 2 * sum(field.least_bytes for field in self._fields()))
        return AccessPattern(limit, len(self), self._probe)

    def close(self) -> None:
        """Close the files that indexing opened. They open again when needed."""
        indexing = self._indexing
        self._indexing = None
        if indexing is not None and indexing.cache.pid == os.getpid():
            indexing.cache.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_indexing": None}

    def __repr__(self) -> str:
        shapes = self.sample_shapes()
        return f"{type(self).__name__}({len(self):,} samples{': ' * bool(shapes)}{shapes})"


class LaidOutDataset(Dataset):
    """One that sets its `layout` and `identity` itself, as all the built-in ones do."""

    def __len__(self) -> int:
        return len(self.layout)


class _Indexing:
    """The cache behind `dataset[i]`, which threads take turns at."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._lock = threading.Lock()
        self._unchecked = 0  # samples since the files were last checked

    def read(self, requests: Mapping[str, Request], samples: Ints) -> Samples:
        with self._lock:
            # Indexing has no epochs, so files are checked after as many samples as one has.
            if self._unchecked >= self.cache.access.samples:
                self.cache.store.recheck()
                self._unchecked = 0
            self._unchecked += len(samples)
            return self.cache.read(requests, samples)
