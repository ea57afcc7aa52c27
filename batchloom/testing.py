"""Trying a `Dataset` of your own against the promises about order."""

import pickle
import warnings
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
import torch

from batchloom.datasets.base import Dataset
from batchloom.datasets.collation import one_sample
from batchloom.loading.loader import Loader
from batchloom.ranges import Ints
from batchloom.reading.cache import Cache
from batchloom.sampling.draws import Draws

__all__ = ["check_dataset"]

_RANKS = 3
_STEP_SIZE = 2 * _RANKS
_MOST_STEPS = 64  # so that a check of a large dataset is quick too


def check_dataset(dataset: Dataset) -> None:
    """Raise `AssertionError`, with the broken promise and its usual cause, unless the dataset keeps them all.

    A sample must follow from its number and `rng` alone: not from the samples beside it, the thread, the rank or
    what was read before. The first few hundred samples of a shuffled epoch are tried, and the last few samples.

    >>> check_dataset(Differences("data.h5"))
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(f"check_dataset needs a batchloom.Dataset, not a {type(dataset).__name__}.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The shuffle is poor|Each epoch decodes")
        expected = list(_loader(dataset, num_threads=0))
        _require_same(
            expected,
            _loader(dataset, num_threads=0),
            "The same seed gave other batches. Take random numbers from `rng` only, and keep no state between calls",
        )
        _check_samples_alone(dataset, np.concatenate([batch["index"].numpy() for batch in expected]))
        _require_same(
            expected,
            _loader(dataset, num_threads=4, prefetch=4),
            "Threads gave other batches. Keep no state between calls, and return new arrays",
        )
        _check_resume(dataset, expected)
        _check_ownership(dataset, expected)
        _check_pickle(dataset, expected)


def _loader(dataset: Dataset, **options: Any) -> Loader:
    return Loader(dataset, global_batch_size=_STEP_SIZE, max_batches=_MOST_STEPS, seed=0, return_index=True, **options)


def _check_samples_alone(dataset: Dataset, indices: Ints) -> None:
    """Ranks, batch sizes and resumes all regroup the samples, so each must be the same in any company."""
    count = len(dataset)
    samples = np.concatenate([indices % count, [0, count - 1]])
    positions = np.arange(len(samples))
    cache = Cache(dataset._access_by_index())

    def read(chosen: slice) -> list[dict[str, Any]]:
        made = dataset._read(samples[chosen], Draws(0, 0, positions[chosen], training=True), cache)
        places = range(len(samples[chosen]))
        if dataset._finish_batch is not None:  # each as a batch of its own, without the others' padding
            return [dataset._finish_batch({key: values[at : at + 1] for key, values in made.items()}) for at in places]
        return [one_sample(made, at) for at in places]

    cause = "A sample depends on the others in its batch, so ranks would disagree. Treat each sample by itself"
    with cache.opened():
        together = read(slice(None))
        _require_same(together, [read(slice(at, at + 1))[0] for at in positions.tolist()], cause, "sample")
        for rank in range(_RANKS):
            _require_same(together[rank::_RANKS], read(slice(rank, None, _RANKS)), cause, "sample")


def _check_resume(dataset: Dataset, expected: list[Any]) -> None:
    for steps in sorted({1, len(expected) // 2, len(expected) - 1} - {0, len(expected)}):
        with _loader(dataset) as first:
            list(islice(first, steps))
            state = first.state_dict()
        resumed = _loader(dataset)
        resumed.load_state_dict(state)
        _require_same(expected[steps:], resumed, "A resumed epoch gave other batches. Keep no state between calls")


def _check_ownership(dataset: Dataset, expected: list[Any]) -> None:
    kept = pickle.loads(pickle.dumps(expected))
    for batch in _loader(dataset, num_threads=0):
        for values in batch.values():
            if isinstance(values, torch.Tensor):
                values.numpy().fill(0)
    cause = "Changing a batch changed the dataset. Return new arrays from `assemble`, not views of your own"
    _require_same(kept, _loader(dataset, num_threads=0), cause)


def _check_pickle(dataset: Dataset, expected: list[Any]) -> None:
    cause = "Ranks and workers that are spawned need a pickled copy. Keep no open file, lock or lambda on the dataset"
    state = dataset.__getstate__()  # without the class, which may be local to a test
    try:
        copied_state = pickle.loads(pickle.dumps(state))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise AssertionError(f"The dataset does not pickle ({error}). {cause}.") from error
    copy = object.__new__(type(dataset))
    getattr(copy, "__setstate__", vars(copy).update)(copied_state)
    _require_same(expected, _loader(copy, num_threads=0), f"A copy gave other batches. {cause}")


def _require_same(expected: list[Any], found: Iterable[Any], cause: str, what: str = "batch") -> None:
    for number, (wanted, got) in enumerate(zip(expected, list(found), strict=True)):
        differing = [key for key in wanted.keys() | got.keys() if not _same(wanted.get(key), got.get(key))]
        if differing:
            raise AssertionError(f"{cause}. First seen in {sorted(differing)[0]!r} of {what} {number}.")


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same, one, other))
    one, other = np.asarray(one), np.asarray(other)
    return one.dtype == other.dtype and np.array_equal(one, other, equal_nan=one.dtype.kind in "fc")
