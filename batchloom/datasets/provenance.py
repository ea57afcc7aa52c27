"""Which files a dataset reads, and which of its samples are the same stored rows."""

import itertools
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from batchloom.datasets.base import Dataset, LaidOutDataset
from batchloom.datasets.subset import Subset
from batchloom.datasets.torch_dataset import TorchDataset
from batchloom.io.files import File
from batchloom.ranges import Ints
from batchloom.reading.field import Field
from batchloom.sampling.layout import Layout
from batchloom.sampling.runs import Runs


class _RepeatedRows(NamedTuple):
    """A stored array that a dataset has twice: its `length` rows from `first` are also those from `copy_first`."""

    first: int
    copy_first: int
    length: int


def files_of(dataset: Any) -> list[File]:
    """Each file once, in the order of the rows and as it was when it was opened. Users' torch datasets have none."""
    files = [array.file for field in _fields_of(dataset) for array in field.arrays]
    return list(dict.fromkeys(files))


def stored_as(file: File) -> tuple[object, ...]:
    """A key that is the same for all links to a file, where its file system has inode numbers."""
    identifier = file.inode if file.inode else file.path
    return identifier, file.size, file.mtime_ns


def without_held_out_copies(dataset: Dataset, parts: dict[str, Runs]) -> dict[str, Runs]:
    """The samples of each split, less the training samples that have a held-out row by way of a file listed twice."""
    repeats = _repeats_in(dataset)
    if not repeats:
        return parts

    layout = dataset.layout
    held_starts, held_stops = _held_out_rows(layout, parts)
    starts, stops = _copies_of(held_starts, held_stops, repeats)
    starts -= layout.span - 1  # a window that starts so much earlier still reaches the copy

    order = np.argsort(starts)
    first_samples = layout.samples.below(starts[order])
    stop_samples = np.maximum.accumulate(layout.samples.below(stops[order]))
    train = parts["train"].without(first_samples, stop_samples)

    if not len(train):
        raise ValueError(
            "Every training row is held out through another source of the same file. "
            "Lower the fractions, or list the file once with a `weight`."
        )
    if len(train) == len(parts["train"]):
        return parts
    return parts | {"train": train}


def _fields_of(dataset: Any) -> list[Field]:
    while isinstance(dataset, Subset | TorchDataset):
        dataset = dataset.dataset
    return dataset._fields() if isinstance(dataset, Dataset) else []


def _held_out_rows(layout: Layout, parts: dict[str, Runs]) -> tuple[Ints, Ints]:
    """The starts and the stops of the ranges of rows that held-out samples read."""
    held = [layout.samples.select(chosen) for split, chosen in parts.items() if split != "train"]
    if layout.span == 1:
        held = [runs.without_steps() for runs in held]
    starts = np.concatenate([runs.firsts for runs in held])
    stops = np.concatenate([runs.stops + layout.span - 1 for runs in held])
    return starts, stops


def _copies_of(starts: Ints, stops: Ints, repeats: list[_RepeatedRows]) -> tuple[Ints, Ints]:
    """The starts and the stops of the ranges in which these ranges of rows come again."""
    copy_starts = []
    copy_stops = []
    for first, copy_first, length in repeats:
        overlaps = (stops > first) & (starts < first + length)
        copy_starts.append(copy_first + np.maximum(starts[overlaps] - first, 0))
        copy_stops.append(copy_first + np.minimum(stops[overlaps] - first, length))
    return np.concatenate(copy_starts), np.concatenate(copy_stops)


def _repeats_in(dataset: Dataset) -> list[_RepeatedRows]:
    """Every pair of ranges of rows that are the same stored array, in both directions."""
    if not (isinstance(dataset, LaidOutDataset) and dataset.layout.fields):
        return []
    row_count = dataset.layout.fields[0].edges[-1]
    fields = [field for field in _fields_of(dataset) if field.edges[-1] == row_count]
    if not fields:
        return []

    # A small file that is joined to several others, such as one mask for all, does not make them the same samples.
    largest = max(fields, key=lambda field: field.nbytes)
    main_files = {array.file for array in largest.arrays}

    repeats = set()
    for field in fields:
        repeats.update(_repeats_in_field(field, main_files))
    return sorted(repeats)


def _repeats_in_field(field: Field, files: set[File]) -> list[_RepeatedRows]:
    firsts_by_array = defaultdict(list)
    bounds = itertools.pairwise(field.edges.tolist())
    for array, (first, stop) in zip(field.arrays, bounds, strict=False):
        if array.file in files:
            firsts_by_array[stored_as(array.file), array.name, stop - first].append(first)

    repeats = []
    for (_, _, length), firsts in firsts_by_array.items():
        for first, copy_first in itertools.permutations(firsts, 2):
            repeats.append(_RepeatedRows(first, copy_first, length))
    return repeats
