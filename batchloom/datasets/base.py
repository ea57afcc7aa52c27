"""`Dataset`, the class that every dataset extends.

A batch takes two calls, with the Loader's reading between them::

    requests = dataset.request(samples, rng)        # which stored rows these samples need
    values = ...                                    # the Loader reads those rows, ahead of time and on its threads
    batch = dataset.assemble(values, samples, rng)  # what the samples are
"""

import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from types import FrameType, GenericAlias, MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from batchloom import startup
from batchloom.datasets.collation import Samples, checked_samples, one_sample
from batchloom.datasets.indexing import IndexingCache, indexing_limit
from batchloom.datasets.layout_inference import inferred_layout
from batchloom.datasets.patches import Patches
from batchloom.errors import listed
from batchloom.near_misses import KnownKeywords
from batchloom.ranges import Ints, ints
from batchloom.reading.access import AccessPattern
from batchloom.reading.cache import Cache
from batchloom.reading.field import Field, Request
from batchloom.sampling.draws import Draws
from batchloom.sampling.frozen import probed_samples
from batchloom.sampling.hashing import digest
from batchloom.sampling.layout import Layout
from batchloom.sampling.runs import Runs
from batchloom.sampling.splits import SplitUnits

if TYPE_CHECKING or startup.needs_torch():
    from torch.utils.data import Dataset as _MapStyle
else:

    class _MapStyle:
        __class_getitem__ = classmethod(GenericAlias)


class Location(NamedTuple):
    """Where a sample is stored."""

    file: str
    group: str | None  # the path that `*` matched
    row: int


class StoredSteps(NamedTuple):
    """The rows that a dataset's samples are made from."""

    fields: list[Field]  # that have a row for each step
    steps: Runs


class Values(dict[str, np.ndarray]):
    """What `assemble` gets: the rows of each request by its name, and the means to read more."""

    def __init__(self, rows: Samples, cache: Cache | IndexingCache) -> None:
        super().__init__(rows)
        self._cache = cache
        self.store = cache.store  # the loader's open files

    def read(self, request: Request) -> np.ndarray:
        """Read rows that `request` could not name, since they follow from other rows. They are not cached."""
        return self._cache.read_directly({"rows": request})["rows"]


class Dataset(KnownKeywords, _MapStyle[dict[str, Any]], ABC):
    """The base class of all datasets. Subclass it where the options of `HDF5Dataset` cannot say what a sample is.

    A subclass writes `__len__` and `request`, which names the stored rows that some samples need. It may also write
    `assemble`, which makes the samples from those rows. Shuffling, caching, threads, ranks, resume, `dataset[i]` and
    pickling then work as they do for the built-in datasets. What depends on a whole batch goes in `finish_batch`.
    There is no `super().__init__()` to call.

    `request` and `assemble` handle many samples at once, often those of several batches. They may run on any thread,
    and more than once for the same samples. So each sample must follow from its number and `rng` alone, which
    `batchloom.testing.check_dataset` checks.

    Example:
        >>> import numpy as np
        >>> from batchloom import Dataset, open_field
        >>> class Differences(Dataset):
        ...     def __init__(self, path):
        ...         self.x = open_field(path, "x")
        ...
        ...     def __len__(self):
        ...         return len(self.x) - 1
        ...
        ...     def request(self, samples, rng):
        ...         return {"now": self.x.rows(samples), "next": self.x.rows(samples + 1)}
        ...
        ...     def assemble(self, values, samples, rng):
        ...         return {"step": values["next"] - values["now"]}
        >>> np.savez("squares.npz", x=np.arange(5) ** 2)
        >>> with Differences("squares.npz") as dataset:
        ...     print([int(sample["step"]) for sample in dataset])
        [1, 3, 5, 7]
    """

    ragged: str | None = None
    """How a batch holds values that differ in length: "list" keeps them apart, and anything else pads them."""

    pad_values: Mapping[str, float] = MappingProxyType({})
    """For each batch key, the number that pads it. Keys that are left out are padded with 0."""

    read_together = True
    """Whether one call may get the samples of several batches. Turn it off where a sample is costly to assemble."""

    finishes_batches: bool | None = None
    """Set it to True to have `finish_batch` called. Batches are then made one by one, which is slower."""

    patches: Patches | None = None
    """The grid of patches, if the samples are cut from volumes."""

    _indexing_cache: IndexingCache | None = None  # made by the first `dataset[i]`

    # What a subclass writes.

    @abstractmethod
    def __len__(self) -> int:
        """The number of samples."""

    @abstractmethod
    def request(self, samples: Ints, rng: Draws) -> dict[str, Request]:
        """Name the stored rows that these samples need. It reads nothing itself: the Loader reads the rows ahead.

        Args:
            samples: The numbers of the samples, as a read-only int64 array.
            rng: Random numbers. `uniform`, `integers` and `normal` give one draw for each sample, which follows from
                the seed, the epoch and the sample's position in it. `rng.training` is false in evaluation and under
                `dataset[i]`.

        Returns:
            Requests under any names. A field from `open_field` makes one with `rows(numbers)`.
        """

    def assemble(self, values: Samples, samples: Ints, rng: Draws) -> Samples:
        """Make the samples from the rows that were read. By default, the values are the samples.

        Args:
            values: For each name that `request` gave, a new array of its rows, which may be changed in place.
                `values.read(field.rows(numbers))` reads further rows at once, where they follow from these.
            samples: The same numbers that `request` got.
            rng: It goes on from the draws that `request` took. `rng.child(name)` gives the same draws in both.

        Returns:
            An array for each batch key, with the samples on its first axis.
        """
        return values

    # What a subclass may override.

    def finish_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Do what depends on all the samples of one batch, such as trimming their padding. It needs `finishes_batches`.

        It runs on any thread, after `sample_transform` and before `transform`. A `collate_fn` takes its place.

        Args:
            batch: The collated samples, as NumPy arrays.

        Returns:
            The batch. Its values need not have the samples on their first axis, and arrays become tensors.
        """
        return batch

    def passes_through(self, name: str) -> bool:
        """Whether `assemble` only hands on `values[name]`, as the batch key `name`, without looking at it.

        Transforms then read those rows where they are cached, which saves a copy, and `assemble` gets a stand-in for
        them. It counts only in the class that defines `assemble`, or in a subclass of that.
        """
        return True

    def index_of(self, rows: Ints) -> Ints:
        """The number that `return_index` gives for each of these samples. A split keeps those of its whole source."""
        return rows

    def locate(self, index: int) -> Location:
        """The file, group and row of a sample, by the number that `return_index` gives.

        Raises:
            TypeError: If the dataset does not know where its samples are stored.
        """
        raise TypeError(f"The samples of {type(self).__name__} have no place in a file.")

    def units(self, split_by: Any) -> SplitUnits:
        """The sets of samples that `split_by` keeps together: those of one group, file or value of a field.

        Raises:
            ValueError: If the dataset can only be split by row.
        """
        raise ValueError(
            f"split_by={split_by!r} does not apply to {type(self).__name__}. "
            "Name a key of its samples, like {'field': 'subject'}, or use 'row' if they are independent."
        )

    def sample_shapes(self) -> str:
        """The keys, types and shapes of a sample as one line of text, which `repr` shows. By default, empty."""
        return ""

    @cached_property
    def layout(self) -> Layout:
        """How the samples lie in storage, which is all that a shuffle knows of the data.

        By default it is inferred from what a few samples request.
        """
        if not len(self):
            raise ValueError(f"The {type(self).__name__} has no samples.")
        return inferred_layout(len(self), self._probe)

    @cached_property
    def identity(self) -> str:
        """A digest of the data's shape, but not of its paths or values. A checkpoint with another one is refused."""
        shapes: list[Any] = []
        for field in self._fields():
            shapes += [field.row_shape, field.edges]
        return digest(len(self), *shapes)

    # Use without a Loader.

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> dict[str, Any]:
        """One sample, as a dict of NumPy values. A negative index counts from the end.

        A slice, a list of indices or a mask gives several: under each key one array, or a list if they differ in shape.
        """
        self._check_not_concatenated()
        read = self.__getitems__ if _overrides(self, "__getitems__") else self._read_by_index
        if isinstance(index, int | np.integer):
            return read([index])[0]

        indices = self._indices_in(index)
        if indices.ndim == 0:
            return read([indices.item()])[0]
        if not len(indices):
            return {key: values[:0] for key, values in _stacked(read([0])).items()}
        return _stacked(read(indices.tolist()))

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Many samples in one read. torch's DataLoader calls this for each batch."""
        if not _overrides(self, "__getitems__"):  # a Loader comes here only through such an override
            self._check_needs_no_order()
            if _overrides(self, "__getitem__"):
                return [self[index] for index in indices]
        return self._read_by_index(indices)

    def _read_by_index(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        samples = self._checked(indices)
        if not len(samples):
            return []

        if self._indexing_cache is None or self._indexing_cache.is_inherited:
            self._indexing_cache = IndexingCache(self._access_by_index())
        cache = self._indexing_cache

        assembled = read_samples(self, samples, fixed_draws(samples), cache)
        return [one_sample(assembled, position) for position in range(len(samples))]

    def __add__(self, other: Any) -> Any:
        """torch's ConcatDataset, which reads sample by sample. One dataset with a list of sources is far faster."""
        for dataset in (self, other):
            if isinstance(dataset, Dataset):
                dataset._check_needs_no_order()
        return super().__add__(other)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """All samples, in order of their numbers."""
        return map(self.__getitem__, range(len(self)))

    def close(self) -> None:
        """Close the files that `dataset[i]` opened, as a `with` block does at its end. They open again when needed."""
        cache = self._indexing_cache
        self._indexing_cache = None
        if cache is not None:
            cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_indexing_cache": None}

    def __repr__(self) -> str:
        description = f"{len(self):,} samples"
        shapes = self.sample_shapes()
        if shapes:
            description += f": {shapes}"
        return f"{type(self).__name__}({description})"

    # What the rest of batchloom calls. The underscores leave the plain names free for subclasses.

    def _probe(self, samples: Ints, training: bool = False) -> Iterable[Request]:
        """What some samples request outside any epoch, from which the layout and the cache are planned."""
        return checked_request(self, samples, fixed_draws(samples, training)).values()

    def _fields(self) -> list[Field]:
        """The stored fields that the samples read, each once. By default, those that a few samples request."""
        requests = self._probe(probed_samples(len(self)))
        return list(dict.fromkeys(request.field for request in requests))

    def _stored_steps(self) -> StoredSteps | None:
        """What no other split may read. None if that is not known, as for a user's own class."""
        return None

    def _training_options(self) -> list[str]:
        """The options in force that only a Loader or a `StreamingDataset` can follow."""
        layout = vars(self).get("layout")
        if layout is None:
            return []
        in_force = {"share" if layout.by_share else "weight": layout.sources, "continuous": layout.continuous}
        in_force |= {
            "balance": layout.classes is not None,
            "patch_jitter": self.patches and self.patches.options.jitter,
        }
        return [name for name, value in in_force.items() if value]

    def _check_needs_no_order(self) -> None:
        options = self._training_options()
        if options:
            raise ValueError(
                f"torch's DataLoader, Subset and ConcatDataset take samples by their index, and so would ignore "
                f"{listed(options)} of this {type(self).__name__}. Use StreamingDataset(dataset), or give the dataset "
                "to batchloom's Loader."
            )

    def _access_by_index(self) -> AccessPattern:
        """What a cache is told when the samples are asked for in no known order."""
        return AccessPattern(indexing_limit(self._fields()), len(self), self._probe)

    def _check_not_concatenated(self) -> None:
        """A ConcatDataset only ever asks for `dataset[i]`, so nothing but the caller gives it away."""
        torch_data = sys.modules.get("torch.utils.data")
        frame: FrameType | None = sys._getframe(2)
        while torch_data and frame and frame.f_code.co_name == "__getitem__":
            caller = frame.f_locals.get("self")
            if isinstance(caller, torch_data.ConcatDataset):
                self._check_needs_no_order()
            frame = frame.f_back if caller is self or isinstance(caller, torch_data.Subset) else None

    def _indices_in(self, index: Any) -> np.ndarray:
        if isinstance(index, slice):
            return np.arange(*index.indices(len(self)))
        indices = np.asarray(index)
        if indices.dtype == bool and indices.shape == (len(self),):
            return np.flatnonzero(indices)
        if isinstance(index, tuple) or indices.ndim > 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise TypeError(
                f"{index!r:.100} is no index of rows. Give a number, a slice, a list of numbers or a mask of all rows, "
                "and then the key, as in dataset[:5]['x']."
            )
        return indices

    def _checked(self, indices: Sequence[int]) -> Ints:
        """The sample numbers for Python indices, which may be negative. Raises IndexError for one out of range."""
        length = len(self)
        samples = []
        for index in map(operator.index, indices):
            if not -length <= index < length:
                raise IndexError(f"Index {index} is out of range for {length} samples.")
            samples.append(index % length)
        return ints(samples)


class LaidOutDataset(Dataset):
    """A dataset whose constructor assigns `layout` and `identity`, as the built-in ones do. Nothing is inferred."""

    def __len__(self) -> int:
        """The number of samples."""
        return len(self.layout)


def checked_request(dataset: Dataset, samples: Ints, rng: Draws) -> Mapping[str, Request]:
    """Call `request`, and check its result."""
    read_only = samples.view()
    read_only.setflags(write=False)
    requests = dataset.request(read_only, rng)

    is_valid = isinstance(requests, Mapping) and all(isinstance(value, Request) for value in requests.values())
    if not is_valid:
        raise TypeError(
            f"{type(dataset).__name__}.request gave {requests!r:.100}. "
            "Return a dict of requests, like {'x': self.x.rows(samples)}."
        )
    return requests


def checked_assemble(dataset: Dataset, values: Samples, samples: Ints, rng: Draws) -> Samples:
    """Call `assemble`, and check its result."""
    assembled = dataset.assemble(values, samples.copy(), rng)
    return checked_samples(assembled, len(samples), f"{type(dataset).__name__}.assemble")


def passed_through(dataset: Dataset, name: str) -> bool:
    """Call `passes_through`, unless it was written for another `assemble`."""
    for attributes in map(vars, (dataset, *type(dataset).__mro__)):
        if "passes_through" in attributes:
            return dataset.passes_through(name)
        if "assemble" in attributes:
            break
    return False


def read_samples(dataset: Dataset, samples: Ints, rng: Draws, cache: Cache | IndexingCache) -> Samples:
    """Request, read and assemble these samples on the calling thread, with nothing read ahead."""
    values = cache.read(checked_request(dataset, samples, rng), samples)
    return checked_assemble(dataset, Values(values, cache), samples, rng)


def fixed_draws(samples: Ints, training: bool = False) -> Draws:
    """The `rng` for samples that are read outside any epoch. Its draws follow from their numbers alone."""
    return Draws(seed=0, epoch=0, positions=samples, training=training)


def _stacked(samples: list[dict[str, Any]]) -> dict[str, Any]:
    stacked: dict[str, Any] = {}
    for key, first in samples[0].items():
        values = [sample[key] for sample in samples]
        is_array = isinstance(first, np.ndarray | np.number | np.bool_)
        stacked[key] = np.stack(values) if is_array and len({value.shape for value in values}) == 1 else values
    return stacked


def _overrides(dataset: Dataset, method: str) -> bool:
    return getattr(type(dataset), method) is not getattr(Dataset, method)
