"""Making one batch with users' code: fetching its samples, transforming each, and collating them."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data._utils import collate as torch_collate

from batchloom.datasets.collation import Samples, each_sample, is_numeric, padded
from batchloom.loading.batch_format import as_tensors, bytes_of, is_strided
from batchloom.loading.stages.mailbox import MOST_COPIED_BYTES
from batchloom.loading.stages.seeding import (
    bind_to_global_rngs,
    global_rng_snapshot,
    own_generator_states,
    seed_global_rngs,
)

SeedRngs = Callable[[int], None]

_SAMPLES_WATCHED = 8  # for draws, at the start of an evaluation. Each takes about 0.2 ms


@dataclass
class SampleTask:
    """One batch to make."""

    samples: Samples | list[Any]  # an array for each key, the samples of a stream, or indices of a user's dataset
    sample_seeds: list[int]
    batch_seed: int  # for `__getitems__`
    ragged: list[str]  # the keys whose samples differ in shape
    epoch: int
    position: int  # of its first sample
    refuses_draws: bool = False  # whether to make sure that the transform is not random

    def __len__(self) -> int:
        """The number of batches, as the prefetcher counts them."""
        return 1

    def __str__(self) -> str:
        return f"the batch from position {self.position} of epoch {self.epoch}"


class MadeBatch(NamedTuple):
    """A batch, and what it cost."""

    batch: Any
    nbytes: int
    seconds: float


@dataclass(eq=False)
class BatchMaker:
    """The user's per-sample code. A worker process has a copy of it.

    Attributes:
        dataset: The user's map-style dataset, if the samples are to be fetched from one.
        fetches_batches: Whether that is done through its `__getitems__`.
        ragged: How fields whose samples differ in shape are batched: "pad" or "list".
        pad_values: What each field is padded with, where that is not 0.
    """

    dataset: Any
    fetches_batches: bool
    transform: Callable[[Any], Any] | None
    collate_fn: Callable[[list[Any]], Any] | None
    ragged: str | None
    pad_values: Mapping[str, float]
    _rngs_bound_in_pid: int | None = field(default=None, init=False)

    def inputs(self) -> list[Any]:
        """All that the batches depend on, besides their tasks."""
        return [self.dataset, self.fetches_batches, self.transform, self.collate_fn, self.ragged, self.pad_values]

    def make(self, task: SampleTask, seed_rngs: SeedRngs = seed_global_rngs) -> MadeBatch:
        """The global RNGs are seeded for each sample, so its draws do not depend on where it is made."""
        if self._rngs_bound_in_pid != os.getpid():
            bind_to_global_rngs(self.transform, self.collate_fn, self.dataset)
            self._rngs_bound_in_pid = os.getpid()

        started = time.perf_counter()
        items = task.samples if isinstance(task.samples, list) else each_sample(task.samples)
        batch = self._collate(self._samples(items, task, seed_rngs), items[0], task.ragged)
        return MadeBatch(batch, bytes_of(batch), time.perf_counter() - started)

    def _samples(self, items: list[Any], task: SampleTask, seed_rngs: SeedRngs) -> Any:
        if self.fetches_batches:
            seed_rngs(task.batch_seed)
            items = self.dataset.__getitems__(items)
            if self.transform is None:
                return items  # as under torch's DataLoader, it may be anything that `collate_fn` takes
            self._check_one_sample_per_index(items, task)

        fetches_singly = self.dataset is not None and not self.fetches_batches
        if not fetches_singly and self.transform is None:
            seed_rngs(task.sample_seeds[-1])  # `collate_fn` goes on from the last sample's seed
            return items

        samples: list[Any] = []
        for item, sample_seed in zip(items, task.sample_seeds, strict=True):
            seed_rngs(sample_seed)
            sample = self.dataset[item] if fetches_singly else item
            if self.transform is not None and task.refuses_draws and len(samples) < _SAMPLES_WATCHED:
                sample = _without_draws(self.transform, sample)
            elif self.transform is not None:
                sample = self.transform(sample)
            samples.append(sample)
        return samples

    def _check_one_sample_per_index(self, fetched: Any, task: SampleTask) -> None:
        if isinstance(fetched, Mapping) or len(fetched) != len(task.sample_seeds):
            raise ValueError(
                f"`sample_transform` needs {type(self.dataset).__name__}.__getitems__ to return one sample for "
                "each index. Return a list of them, or use `transform`, which gets whole batches."
            )

    def _collate(self, samples: Any, stored_sample: Any, ragged_keys: list[str]) -> Any:
        if self.collate_fn is not None:
            return self.collate_fn(samples)
        if not ragged_keys or not isinstance(samples[0], dict):
            return default_collate(samples)

        batch: dict[str, Any] = {}
        for key in samples[0]:
            values = [sample[key] for sample in samples]
            # Values that kept the axes that they were read with are still ragged; decoded images, say, are not.
            if key not in ragged_keys or getattr(values[0], "ndim", None) != np.ndim(stored_sample[key]):
                batch[key] = default_collate(values)
                continue
            arrays = [np.array(value) for value in values]
            columns = {key: arrays} if self.ragged == "list" else padded(key, arrays, self.pad_values.get(key, 0))
            batch |= as_tensors(columns)
        return batch


def _without_draws(transform: Callable[[Any], Any], sample: Any) -> Any:
    states = global_rng_snapshot(), own_generator_states(transform)
    sample = transform(sample)
    if (global_rng_snapshot(), own_generator_states(transform)) != states:
        raise ValueError(
            "`sample_transform` draws random numbers, and so would augment the data of an evaluation. Set "
            "`eval_sample_transform` to a function without them, or to the same one if that is meant."
        )
    return sample


def default_collate(samples: Any) -> Any:
    """torch's `default_collate`, with any functions that users have registered for it.

    It is quicker, ignores torch's default device, and takes NumPy's wider unsigned numbers, which torch refuses.
    """
    functions: dict[Any, Any] = {np.unsignedinteger: _collate_unsigned}
    for kind, function in torch_collate.default_collate_fn_map.items():
        functions[kind] = _IN_PLACE_OF_TORCHS.get(function, function)
    return torch_collate.collate(samples, collate_fn_map=functions)


def _collate_arrays(arrays: Any, *, collate_fn_map: Any) -> Any:
    """torch would make a tensor of each array."""
    kinds = {(type(array), getattr(array, "dtype", None), getattr(array, "shape", None)) for array in arrays}
    if len(kinds) == 1 and type(arrays[0]) is np.ndarray and is_numeric(arrays[0]):
        return torch.from_numpy(np.array(arrays))
    with torch.device("cpu"):
        return torch_collate.collate_numpy_array_fn(arrays, collate_fn_map=collate_fn_map)


def _collate_tensors(tensors: Any, *, collate_fn_map: Any) -> Any:
    """In a worker, torch would stack them into new shared memory, which costs more than a small batch's copy."""
    if is_strided(tensors[0]) and tensors[0].nbytes * len(tensors) <= MOST_COPIED_BYTES:
        return torch.stack(tensors)
    return torch_collate.collate_tensor_fn(tensors, collate_fn_map=collate_fn_map)


def _collate_unsigned(numbers: Any, *, collate_fn_map: Any) -> torch.Tensor:
    values = np.array(numbers)
    return torch.from_numpy(values.view(values.dtype.name))  # C's `unsigned long long` is another type to torch


def _collate_numbers(numbers: Any, *, collate_fn_map: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.tensor(numbers, dtype=dtype, device="cpu")


_IN_PLACE_OF_TORCHS: dict[Any, Any] = {
    torch_collate.collate_numpy_array_fn: _collate_arrays,
    torch_collate.collate_tensor_fn: _collate_tensors,
    torch_collate.collate_numpy_scalar_fn: _collate_numbers,
    torch_collate.collate_int_fn: _collate_numbers,
    torch_collate.collate_float_fn: partial(_collate_numbers, dtype=torch.float64),
}
