"""Which files a dataset reads, and which of its samples are the same stored rows."""

from collections import defaultdict
from typing import Any

import numpy as np

from batchloom.datasets.base import Dataset, LaidOutDataset
from batchloom.datasets.subset import Subset
from batchloom.datasets.torch_dataset import TorchDataset
from batchloom.io.files import File
from batchloom.reading.field import Field
from batchloom.sampling.runs import Runs


def files_of(dataset: Any) -> list[File]:
    """Each once, in the order of the rows and as it was when it was opened. Users' torch datasets have none."""
    return list(dict.fromkeys(array.file for field in _fields_of(dataset) for array in field.arrays))


def _fields_of(dataset: Any) -> list[Field]:
    while isinstance(dataset, Subset | TorchDataset):
        dataset = dataset.dataset
    return dataset._fields() if isinstance(dataset, Dataset) else []


def without_held_out_copies(dataset: Dataset, parts: dict[str, Runs]) -> dict[str, Runs]:
    """The parts, less each training sample that has a held-out row through another source of the same file."""
    copies = _copies_in(dataset)
    if not copies:
        return parts
    samples = dataset.layout.samples
    span = dataset.layout.span
    held = [samples.select(chosen) for split, chosen in parts.items() if split != "train"]
    held = [runs.without_steps() if span == 1 else runs for runs in held]
    held_starts = np.concatenate([runs.firsts for runs in held])
    held_stops = np.concatenate([runs.stops + span - 1 for runs in held])
    starts = []
    stops = []
    for first, other, length in copies:
        inside = (held_stops > first) & (held_starts < first + length)
        starts.append(np.maximum(held_starts[inside] - first, 0) + other - (span - 1))
        stops.append(np.minimum(held_stops[inside] - first, length) + other)
    order = np.argsort(np.concatenate(starts))
    first_places = samples.below(np.concatenate(starts)[order])
    last_places = np.maximum.accumulate(samples.below(np.concatenate(stops)[order]))
    train = parts["train"].without(first_places, last_places)
    if not len(train):
        raise ValueError(
            "Every training row is held out through another source of the same file. "
            "Lower the fractions, or list the file once with a `weight`."
        )
    return parts if len(train) == len(parts["train"]) else parts | {"train": train}


def _copies_in(dataset: Dataset) -> list[tuple[int, int, int]]:
    """For each stored array that comes twice: its first row in one place, that in another, and its length."""
    if not (isinstance(dataset, LaidOutDataset) and dataset.layout.fields):
        return []
    rows = dataset.layout.fields[0].edges[-1]
    fields = [field for field in _fields_of(dataset) if field.edges[-1] == rows]
    if not fields:
        return []
    # A small file that is joined to several others, such as one mask for all, does not make them the same samples.
    main_files = {array.file for array in max(fields, key=lambda field: field.nbytes).arrays}
    copies = set()
    for field in fields:
        firsts = defaultdict(list)
        for array, first, length in zip(
            field.arrays, field.edges.tolist(), np.diff(field.edges).tolist(), strict=False
        ):
            if array.file in main_files:
                firsts[stored_as(array.file), array.name, length].append(first)
        for (*_, length), places in firsts.items():
            copies |= {(first, other, length) for first in places for other in places if other != first}
    return sorted(copies)


def stored_as(file: File) -> tuple[object, ...]:
    """The same for all links to a file, where its file system numbers them."""
    return file.inode or file.path, file.size, file.mtime_ns
