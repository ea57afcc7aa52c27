"""Cutting a job's samples, which are one array for each key, into batches of tensors."""

from collections.abc import Collection, Iterator
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
import torch

from batchloom.datasets.base import Dataset
from batchloom.datasets.collation import Samples, collate_samples, is_numeric
from batchloom.loading.batch_format import as_tensors

_widen = methodcaller("astype", np.int64)


def is_plain(dataset: Dataset, samples: Samples) -> bool:
    """Whether batches are mere slices of these arrays."""
    return dataset._finish_batch is None and all(map(is_numeric, samples.values()))


def plain_batches(samples: Samples, slices: list[slice], narrow_keys: Collection[str]) -> Iterator[dict[str, Any]]:
    """The usual case: each batch is a view of the job's arrays. Those under `narrow_keys` become int64.

    The tensors are made by whoever iterates, one batch at a time, and with `map` in place of a loop: no Python
    bytecode runs for a batch, which costs the GIL least.
    """
    columns = []
    for key, values in samples.items():
        arrays = map(values.__getitem__, slices)
        if key in narrow_keys:
            arrays = map(_widen, arrays)
        columns.append(map(torch.from_numpy, arrays))
    tensors_by_batch = zip(*columns, strict=True)
    with_keys = partial(zip, list(samples))
    return map(dict, map(with_keys, tensors_by_batch))


def collated_batches(dataset: Dataset, samples: Samples, slices: list[slice]) -> Iterator[Any]:
    """For samples that need padding, or that are not numbers. The work is done now, on the reader's thread."""
    batches = []
    for batch_slice in slices:
        batch_samples = {key: values[batch_slice] for key, values in samples.items()}
        batch = collate_samples(batch_samples, dataset.ragged, dataset.pad_values)
        if dataset._finish_batch is not None:
            batch = dataset._finish_batch(batch)
        batches.append(as_tensors(batch))
    return iter(batches)
