"""Making one batch with users' code: fetching its samples, transforming each, and collating them."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from batchloom.datasets.collation import Samples, each_sample, padded
from batchloom.loading.batch_format import as_tensors, bytes_of
from batchloom.loading.stages.collating import array_keys, collate, collate_column
from batchloom.loading.stages.seeding import (
    bind_to_global_rngs,
    global_rng_snapshot,
    own_generator_states,
    seed_global_rngs,
)
from batchloom.sampling.draws import Draws
from batchloom.transforms.planning import BatchContext, settled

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
        precedes_transforms: Whether samples that differ in shape are left for those to crop or pad.
    """

    dataset: Any
    fetches_batches: bool
    transform: Callable[[Any], Any] | None
    collate_fn: Callable[[list[Any]], Any] | None
    ragged: str | None
    pad_values: Mapping[str, float]
    precedes_transforms: bool
    _rngs_bound_in_pid: int | None = field(default=None, init=False)

    def inputs(self) -> list[Any]:
        """All that the batches depend on, besides their tasks."""
        return [value for name, value in vars(self).items() if not name.startswith("_")]

    def make(self, task: SampleTask, seed_rngs: SeedRngs = seed_global_rngs) -> MadeBatch:
        """The global RNGs are seeded for each sample, so its draws do not depend on where it is made."""
        if self._rngs_bound_in_pid != os.getpid():
            bind_to_global_rngs(self.transform, self.collate_fn, self.dataset)
            self._rngs_bound_in_pid = os.getpid()

        started = time.perf_counter()
        items = task.samples if isinstance(task.samples, list) else each_sample(task.samples)
        batch = self._collate(self._samples(items, task, seed_rngs), items[0], task)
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

    def _collate(self, samples: Any, stored_sample: Any, task: SampleTask) -> Any:
        if self.collate_fn is not None:
            return self.collate_fn(samples)
        if isinstance(task.samples, list):
            # Nothing says which fields of a user's dataset may differ. So all count, and every batch has the same keys.
            ways = dict.fromkeys(array_keys(samples[0]), self.ragged) if self.ragged else {}
            batch = collate(samples, self.ragged, ways)
        elif (task.ragged or self.ragged) and isinstance(samples[0], dict):
            batch = self._collate_ragged(samples, stored_sample, task)
        else:
            batch = collate(samples, self.ragged, {})

        if self.precedes_transforms:
            return batch
        draws = Draws(0, task.epoch, np.zeros(0, np.int64), training=False)
        return settled(batch, BatchContext(draws, pad_values=self.pad_values))

    def _collate_ragged(self, samples: list[Any], stored_sample: Any, task: SampleTask) -> dict[str, Any]:
        assert isinstance(task.samples, dict)
        batch: dict[str, Any] = {}
        for key in samples[0]:
            values = [sample[key] for sample in samples]
            # Values that kept the axes that they were read with are still ragged; decoded images, say, are not.
            if key in task.ragged and getattr(values[0], "ndim", None) == np.ndim(stored_sample[key]):
                arrays = [np.array(value) for value in values]
                columns = {key: arrays} if self.ragged == "list" else padded(key, arrays, self.pad_values.get(key, 0))
                batch |= as_tensors(columns)
                continue
            # Rows that were filtered get their lengths even in a batch where those happen to agree.
            before = task.samples[key].shape[1:] if key in task.samples else ()
            after = getattr(values[0], "shape", ())
            is_filtered = self.ragged == "pad" and before and after != before and after[1:] == before[1:]
            batch[key] = collate_column(key, values, self.ragged, "pad" if is_filtered else None)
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
