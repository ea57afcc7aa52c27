"""Checking that a `Dataset` or a file format of your own gives the right samples however it is loaded."""

import contextlib
import os
import pickle
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from batchloom.datasets.arrays import ArrayDataset
from batchloom.datasets.base import Dataset, read_samples
from batchloom.datasets.collation import collate_samples, one_sample
from batchloom.datasets.provenance import shared_array
from batchloom.errors import DataError
from batchloom.loading.loader import BaseLoader
from batchloom.reading.cache import Cache
from batchloom.reading.memory_plan import plan_memory
from batchloom.sampling.draws import Draws

__all__ = ["check_dataset", "check_format"]

_RANK_COUNT = 3  # the samples are also read as this many ranks would group them
_GLOBAL_BATCH_SIZE = 2 * _RANK_COUNT
_MAX_BATCHES = 64  # so that the check of a large dataset is quick too
_THREAD_COUNT = 4
_CUTS = 24  # lengths to which a file is cut short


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


def check_format(source: Any, expected: Mapping[str, Any], *, urls: bool = True) -> None:
    """Check that a small file or folder is read as all formats must be. Every built-in format passes this.

    Its values must be right by index, shuffled, on threads and ranks, after a resume, in a pickled copy, as windows,
    selections and patches, and behind a URL. Splits that share its rows must be noticed. A missing field, and a file
    that is cut short or replaced, must raise `DataError`. Only copies of the data are ever changed.

    Args:
        source: The path of the data, or a mapping with `arrays`. Give it ten rows or more, in several chunks.
        expected: For each field, all its rows as an array or a list, from another reader or as they were written.
        urls: False, for a format that is read only from a disk.

    Raises:
        AssertionError: The format breaks the contract. The message says how.

    Example:
        >>> import numpy as np
        >>> from batchloom.testing import check_format
        >>> x = np.arange(120, dtype="float32").reshape(10, 3, 4)
        >>> np.savez_compressed("data.npz", x=x)
        >>> check_format("data.npz", {"x": x})
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The shuffle is poor|Each epoch decodes")
        dataset = ArrayDataset(source, list(expected), ragged="list")
        _check_rows(dataset, expected, "It gave other values")
        for key, rows in expected.items():
            _require_same([{key: row} for row in rows], _picked(dataset, key), "Indexing gave other values", "sample")
            if isinstance(rows, np.ndarray) and rows.dtype.kind in "biufc":
                _check_boxes(source, key, rows)
        check_dataset(dataset)
        _check_shared_rows(source, list(expected), len(dataset))
        with _refused("A field that it lacks was not refused"):
            ArrayDataset(source, [*expected, "no such field"])
        if not isinstance(source, Mapping):
            _check_copies(Path(source), expected, urls)


def _picked(dataset: ArrayDataset, key: str) -> list[dict[str, Any]]:
    with dataset:
        return [{key: dataset[index][key]} for index in range(len(dataset))]


def _check_rows(dataset: ArrayDataset, expected: Mapping[str, Any], cause: str) -> None:
    """Each row once, in a shuffle of all rows and in one of blocks."""
    wanted = [dict(zip(expected, row, strict=True)) for row in zip(*expected.values(), strict=True)]
    for shuffle in ("global", "blocks"):
        options: dict[str, Any] = {"shuffle": shuffle, "num_threads": _THREAD_COUNT, "drop_last": False}
        found = []
        for batch in BaseLoader(dataset, batch_size=7, return_index=True, **options):
            for row, index in enumerate(batch["index"].tolist()):
                found.append((index, {key: batch[key][row] for key in expected}))
        found.sort(key=lambda pair: pair[0])
        if [index for index, _ in found] != list(range(len(wanted))):
            raise AssertionError(f"{cause}: {len(found)} rows, and not each of {len(wanted)} once.")
        _require_same(wanted, [sample for _, sample in found], cause, "sample")


def _check_boxes(source: Any, key: str, rows: np.ndarray) -> None:
    """Samples that are not whole rows, and so cut through chunks."""
    windows = np.stack([rows[start : start + 3] for start in range(0, len(rows) - 2, 2)])
    windowed = ArrayDataset({"path": source, "episodes": False}, [key], window=3, stride=2)
    _check_rows(windowed, {key: windows}, "Windows have other values")
    if rows.ndim == 1 or rows.shape[1] < 2:
        return
    selected = ArrayDataset(source, {key: {"path": key, "select": slice(1, None, 2)}})
    _check_rows(selected, {key: rows[:, 1::2]}, "`select` gave other values")
    _check_rows(ArrayDataset(source, [key], row_axis=1), {key: rows.swapaxes(0, 1)}, "`row_axis` gave other values")
    side = rows.shape[-1] - 1
    if side:
        patches = np.stack([row[..., start : start + side] for row in rows for start in (0, 1)])
        _check_rows(ArrayDataset(source, [key], patch=[side], patch_stride=1), {key: patches}, "Patches differ")


def _check_shared_rows(source: Any, fields: list[str], count: int) -> None:
    first, overlapping, rest = (
        ArrayDataset({"path": source, "rows": rows}, fields, ragged="list")
        for rows in (slice(count // 2), slice(count // 2 - 1, None), slice(count // 2, None))
    )
    if shared_array(first, overlapping) is None or shared_array(first, rest) is not None:
        raise AssertionError("Rows that two splits share are not told from others. Keep an array's `identity` fixed.")


def _check_copies(path: Path, expected: Mapping[str, Any], urls: bool) -> None:
    import fsspec

    def opened(source: Any) -> ArrayDataset:
        return ArrayDataset(source, list(expected), ragged="list")

    if urls:
        url = f"memory://{uuid.uuid4().hex}/{path.name}"
        memory = fsspec.filesystem("memory")
        memory.put(str(path), url, recursive=path.is_dir())
        try:
            _check_rows(opened(url), expected, "Behind a URL, it gave other values")
        finally:
            memory.rm(url, recursive=True)
    if path.is_dir():
        return

    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copy(path, folder))
        dataset = opened(copy)
        os.replace(shutil.copy(path, Path(folder, "other")), copy)
        with _refused("A file that was replaced during a run was not noticed. Read through the store"):
            list(BaseLoader(dataset))

        whole = path.read_bytes()
        for size in sorted({*(len(whole) * part // _CUTS for part in range(1, _CUTS)), len(whole) - 1}):
            copy = Path(folder, f"{size}-{path.name}")
            copy.write_bytes(whole[:size])
            try:  # it may lack only what is not needed
                _check_rows(opened(copy), expected, f"Cut to {size} bytes, it was not refused")
            except DataError as error:
                if copy.name not in str(error):
                    raise AssertionError(f"An error does not name the file: {error}") from error


@contextlib.contextmanager
def _refused(cause: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        return
    raise AssertionError(f"{cause}.")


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
