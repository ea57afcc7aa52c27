"""Checking that a `Dataset` of your own gives the same samples however it is loaded."""

import pickle
import warnings
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
import torch

from batchloom.datasets.base import Dataset, read_samples
from batchloom.datasets.collation import collate_samples, one_sample
from batchloom.loading.loader import BaseLoader
from batchloom.reading.cache import Cache
from batchloom.reading.memory_plan import plan_memory
from batchloom.sampling.draws import Draws

__all__ = ["check_dataset"]

_RANK_COUNT = 3  # the samples are also read as this many ranks would group them
_GLOBAL_BATCH_SIZE = 2 * _RANK_COUNT
_MAX_BATCHES = 64  # so that the check of a large dataset is quick too
_THREAD_COUNT = 4


def check_dataset(dataset: Dataset) -> None:
    """Check that a dataset keeps the contract that shuffling, threads, ranks and resume depend on.

    A sample must follow from its number and `rng` alone. It must not depend on the samples beside it, the thread, the
    rank or what was read before. The dataset must also return arrays that it does not keep, and must pickle.

    The check reads the first few hundred samples of a shuffled epoch, and the dataset's first and last sample.

    Args:
        dataset: An instance of your subclass of `batchloom.Dataset`.

    Raises:
        AssertionError: The dataset breaks the contract. The message says how, and gives the usual cause.
        TypeError: It is not a `batchloom.Dataset`.

    Example:
        This dataset draws its noise from NumPy's global generator, and not from `rng`.

        >>> import numpy as np
        >>> from batchloom import Dataset, open_field
        >>> from batchloom.testing import check_dataset
        >>> np.savez("data.npz", x=np.arange(12.0))
        >>> class Noisy(Dataset):
        ...     def __init__(self, path):
        ...         self.x = open_field(path, "x")
        ...     def __len__(self):
        ...         return len(self.x)
        ...     def request(self, samples, rng):
        ...         return {"x": self.x.rows(samples)}
        ...     def assemble(self, values, samples, rng):
        ...         return {"x": values["x"] + np.random.normal(size=len(samples))}
        >>> check_dataset(Noisy("data.npz"))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        AssertionError: The same seed gave other batches. Take random numbers from `rng` only, ...
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(f"check_dataset needs a batchloom.Dataset, not a {type(dataset).__name__}.")
    if type(dataset).finish_batch is not Dataset.finish_batch and dataset.finishes_batches is None:
        warnings.warn("`finish_batch` is never called. Set `finishes_batches = True` on the dataset.", stacklevel=2)

    with warnings.catch_warnings():
        # These are about the quality of the shuffle and about speed, which are not what is checked.
        warnings.filterwarnings("ignore", "The shuffle is poor|Each epoch decodes")
        expected = list(_make_loader(dataset, num_threads=0))
        _check_same_seed(dataset, expected)
        _check_samples_are_independent(dataset, expected)
        _check_threads(dataset, expected)
        _check_resume(dataset, expected)
        _check_batches_own_their_memory(dataset, expected)
        _check_pickle(dataset, expected)


def _make_loader(dataset: Dataset, **options: Any) -> BaseLoader:
    return BaseLoader(
        dataset,
        global_batch_size=_GLOBAL_BATCH_SIZE,
        max_batches=_MAX_BATCHES,
        seed=0,
        return_index=True,
        **options,
    )


def _check_same_seed(dataset: Dataset, expected: list[Any]) -> None:
    cause = "The same seed gave other batches. Take random numbers from `rng` only, and keep no state between calls"
    _require_same(expected, _make_loader(dataset, num_threads=0), cause)


def _check_samples_are_independent(dataset: Dataset, expected: list[Any]) -> None:
    """Ranks, batch sizes and resumes all regroup the samples, so each must be the same whichever it is read with."""
    indices = np.concatenate([batch["index"].numpy() for batch in expected])
    first_and_last = [0, len(dataset) - 1]
    samples = np.concatenate([indices % len(dataset), first_and_last])
    positions = np.arange(len(samples))
    cache = Cache(plan_memory(dataset._access_by_index()))

    def read(selection: slice) -> list[dict[str, Any]]:
        rng = Draws(0, 0, positions[selection], training=True)
        columns = read_samples(dataset, samples[selection], rng, cache)
        return [_take_sample(dataset, columns, row) for row in range(len(samples[selection]))]

    cause = "A sample depends on the others in its batch, so ranks would disagree. Treat each sample by itself"
    with cache.opened():
        all_together = read(slice(None))

        one_by_one = []
        for position in positions.tolist():
            one_by_one += read(slice(position, position + 1))
        _require_same(all_together, one_by_one, cause, unit="sample")

        for rank in range(_RANK_COUNT):
            rank_share = slice(rank, None, _RANK_COUNT)
            _require_same(all_together[rank_share], read(rank_share), cause, unit="sample")


def _take_sample(dataset: Dataset, columns: dict[str, Any], row: int) -> dict[str, Any]:
    """One of several samples that were read together, in a form that does not depend on the others."""
    if not dataset.finishes_batches:
        return one_sample(columns, row)

    # As a batch of its own, the sample loses the padding that the others needed.
    batch_of_one = {key: values[row : row + 1] for key, values in columns.items()}
    return dataset.finish_batch(collate_samples(batch_of_one, dataset.ragged, dataset.pad_values))


def _check_threads(dataset: Dataset, expected: list[Any]) -> None:
    cause = "Threads gave other batches. Keep no state between calls, and return new arrays"
    _require_same(expected, _make_loader(dataset, num_threads=_THREAD_COUNT, prefetch=_THREAD_COUNT), cause)


def _check_resume(dataset: Dataset, expected: list[Any]) -> None:
    """Resume after the first batch, in the middle, and before the last batch."""
    cause = "A resumed epoch gave other batches. Keep no state between calls"
    batch_count = len(expected)
    for batches_done in sorted({1, batch_count // 2, batch_count - 1}):
        if batches_done in (0, batch_count):
            continue

        with _make_loader(dataset) as interrupted:
            list(islice(interrupted, batches_done))
            state = interrupted.state_dict()

        resumed = _make_loader(dataset)
        resumed.load_state_dict(state)
        _require_same(expected[batches_done:], resumed, cause)


def _check_batches_own_their_memory(dataset: Dataset, expected: list[Any]) -> None:
    """Overwrite the batches of one pass, and see whether the next pass changes."""
    # If batches do share the dataset's memory, `expected` is about to be overwritten too.
    expected_copy = pickle.loads(pickle.dumps(expected))
    for batch in _make_loader(dataset, num_threads=0):
        for values in batch.values():
            if isinstance(values, torch.Tensor):
                values.numpy().fill(0)

    cause = "Changing a batch changed the dataset. Return new arrays from `assemble`, not views of your own"
    _require_same(expected_copy, _make_loader(dataset, num_threads=0), cause)


def _check_pickle(dataset: Dataset, expected: list[Any]) -> None:
    cause = "Ranks and workers that are spawned need a pickled copy. Keep no open file, lock or lambda on the dataset"
    state = dataset.__getstate__()  # without the class, which does not pickle if it is local to a test
    try:
        copied_state = pickle.loads(pickle.dumps(state))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise AssertionError(f"The dataset does not pickle ({error}). {cause}.") from error

    copy = object.__new__(type(dataset))
    if hasattr(copy, "__setstate__"):
        copy.__setstate__(copied_state)
    else:
        vars(copy).update(copied_state)
    _require_same(expected, _make_loader(copy, num_threads=0), f"A copy gave other batches. {cause}")


def _require_same(expected: list[Any], actual: Iterable[Any], cause: str, unit: str = "batch") -> None:
    """Raise `AssertionError`, with `cause`, at the first batch or sample that differs."""
    for number, (expected_item, actual_item) in enumerate(zip(expected, list(actual), strict=True)):
        keys = expected_item.keys() | actual_item.keys()
        differing = [key for key in keys if not _equal(expected_item.get(key), actual_item.get(key))]
        if differing:
            raise AssertionError(f"{cause}. First seen in {min(differing)!r} of {unit} {number}.")


def _equal(left: Any, right: Any) -> bool:
    """Whether two values have the same structure, dtypes and elements. NaN equals NaN."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_equal(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(_equal, left, right))

    left = np.asarray(left)
    right = np.asarray(right)
    can_be_nan = left.dtype.kind in "fc"
    return left.dtype == right.dtype and np.array_equal(left, right, equal_nan=can_be_nan)
