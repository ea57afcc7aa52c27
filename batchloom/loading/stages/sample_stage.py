"""Users' per-sample Python code, with the global generators seeded for each sample."""

import contextlib
import os
import random
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from batchloom.datasets.collation import padded
from batchloom.loading.adapters import fetches_batches
from batchloom.loading.batch_format import as_tensors, with_index
from batchloom.loading.options import Options
from batchloom.loading.prefetch import Prefetcher
from batchloom.loading.stages.albumentations import use_global_generators
from batchloom.ranges import Ints
from batchloom.sampling.draws import Draws


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32])
    torch.default_generator.manual_seed(seed)


def _generator_states() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


@contextlib.contextmanager
def borrowed_generators() -> Iterator[None]:
    """Leave the global generators as they were, so that the model's own draws are not disturbed."""
    python, numpy, tensor = _generator_states()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensor)


def _generator_mark() -> tuple[Any, ...]:
    python, numpy, tensor = _generator_states()
    return python, numpy[1].tobytes(), numpy[2:], tensor.numpy().tobytes()


def default_collate(samples: Any) -> Any:
    """torch's, which by itself cannot take NumPy's wider unsigned numbers."""
    return collate(samples, collate_fn_map={np.unsignedinteger: _collate_unsigned, **default_collate_fn_map})


def _collate_unsigned(numbers: Any, *, collate_fn_map: Any = None) -> torch.Tensor:
    values = np.array(numbers)
    return torch.from_numpy(values.view(values.dtype.name))  # C's `unsigned long long` is another type to torch


@dataclass
class SampleTask:
    """One batch to make. `items` are its samples, or their numbers in the user's dataset."""

    items: list[Any]
    draws: Draws
    index: Ints | None
    ragged: list[str] = field(default_factory=list)  # keys whose samples differ in shape
    rows: Ints | None = None  # in one of our datasets
    replaced: np.ndarray | None = None

    def __str__(self) -> str:
        return f"the batch from position {self.draws.positions[0]} of epoch {self.draws.epoch}"


class SampleStage:
    """Fetches, transforms and collates samples: in the caller, on threads or in worker processes."""

    def __init__(
        self,
        options: Options,
        training: bool,
        dataset: Any = None,
        ragged: str | None = None,
        pad_values: Mapping[str, float] | None = None,
    ) -> None:
        own = training or options.eval_sample_transform is None
        self.transform = options.sample_transform if own else options.eval_sample_transform
        self.collate_fn: Callable[[list[Any]], Any] | None = options.collate_fn
        self.dataset = dataset
        self.ragged = ragged
        self.pad_values = pad_values or {}
        self.workers, self.timeout, self.prefetch = options.num_workers or 0, options.timeout, options.prefetch
        self._fetches_batches = fetches_batches(dataset)
        self._seeded_in: int | None = None  # the process
        # A user's code may not be safe on threads, so it gets them only by asking.
        self.threads = options.num_threads or 0 if dataset is not None else 0

    @property
    def needed(self) -> bool:
        return not (self.dataset is None and self.transform is None and self.collate_fn is None)

    def run(self, tasks: Iterator[SampleTask]) -> Generator[tuple[Any, SampleTask], None, None]:
        if self.workers:
            yield from self._in_workers(tasks)
            return
        if self.threads:
            # Threads share the global generators, so only code that leaves them alone can run side by side.
            for result, drew in Prefetcher(self._probe, 1, 1, self.timeout).run(islice(tasks, 1)):
                yield result
                if not drew:
                    window = max(1, 2 * self.threads if self.prefetch is None else self.prefetch)
                    yield from Prefetcher(self._unseeded, self.threads, window, self.timeout).run(tasks)
        for task in tasks:
            with borrowed_generators():
                batch = self._make(task, seed_generators)
            yield batch, task

    def _probe(self, task: SampleTask) -> tuple[tuple[Any, SampleTask], bool]:
        marks: list[tuple[Any, ...]] = []

        def seed_and_mark(seed: int) -> None:
            marks.append(_generator_mark())
            seed_generators(seed)
            marks.append(_generator_mark())

        with borrowed_generators():
            batch = self._make(task, seed_and_mark)
            marks.append(_generator_mark())
        return (batch, task), marks[1::2] != marks[2::2]

    def _unseeded(self, task: SampleTask) -> tuple[Any, SampleTask]:
        return self._make(task, lambda seed: None), task

    def __getitem__(self, task: SampleTask) -> Any:
        """What a worker process runs."""
        return self._make(task, seed_generators)

    def _make(self, task: SampleTask, seed: Callable[[int], None]) -> Any:
        if self._seeded_in != os.getpid():
            use_global_generators(self.transform, self.collate_fn, self.dataset)
            self._seeded_in = os.getpid()
        samples = self._samples(task, seed)
        batch = self._collate(samples, task) if self.collate_fn is None else self.collate_fn(samples)
        return batch if task.index is None else with_index(batch, task.index)

    def _samples(self, task: SampleTask, seed: Callable[[int], None]) -> Any:
        items = task.items
        if self._fetches_batches:
            seed(int(task.draws.child("batch").bits()[0]))
            items = self.dataset.__getitems__(items)
            if self.transform is None:
                return items  # as under torch's DataLoader, it may be anything that `collate_fn` takes
            if isinstance(items, Mapping) or len(items) != len(task.items):
                raise ValueError(
                    f"`sample_transform` needs {type(self.dataset).__name__}.__getitems__ to return one sample for "
                    "each index. Return a list of them, or use `transform`, which gets whole batches."
                )
        fetches_singly = self.dataset is not None and not self._fetches_batches
        samples = []
        for item, sample_seed in zip(items, task.draws.child("sample").bits().tolist(), strict=True):
            seed(sample_seed)
            sample = self.dataset[item] if fetches_singly else item
            samples.append(sample if self.transform is None else self.transform(sample))
        return samples

    def _collate(self, samples: list[Any], task: SampleTask) -> Any:
        if not task.ragged or not isinstance(samples[0], dict):
            return default_collate(samples)
        batch: dict[str, Any] = {}
        for key in samples[0]:
            values = [sample[key] for sample in samples]
            # Values that kept their number of axes are still ragged; decoded images, say, are not.
            if key in task.ragged and getattr(values[0], "ndim", None) == np.ndim(task.items[0][key]):
                rows = [np.array(value) for value in values]
                pad = self.pad_values.get(key, 0)
                batch |= as_tensors({key: rows} if self.ragged == "list" else padded(key, rows, pad))
            else:
                batch[key] = default_collate(values)
        return batch

    def _in_workers(self, tasks: Iterator[SampleTask]) -> Generator[tuple[Any, SampleTask], None, None]:
        sent: deque[SampleTask] = deque()
        failures: list[Exception] = []

        def send() -> Iterator[SampleTask]:
            try:
                for task in tasks:
                    sent.append(task)
                    yield task
            except Exception as error:  # the batches before it come first
                failures.append(error)

        pool: Any = DataLoader(
            self,  # type: ignore[arg-type]
            sampler=send(),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self.workers,
            timeout=self.timeout or 0,
            prefetch_factor=max(1, self.prefetch // self.workers) if self.prefetch is not None else 2,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        results = iter(pool)
        try:
            for batch in results:
                yield batch, sent.popleft()
        except RuntimeError as error:
            if str(error).startswith("DataLoader timed out"):
                raise TimeoutError(
                    f"No progress for {self.timeout:g} s while waiting for a worker to make {sent[0]}. "
                    "Check the per-sample code, or raise `timeout`."
                ) from None
            raise
        finally:
            results._shutdown_workers()
        if failures:
            raise failures[0]


def _unchanged(batch: Any) -> Any:
    return batch
