"""The sample stage: a user's own dataset, `sample_transform` and `collate_fn`."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from batchloom.datasets.collation import Samples, one_sample
from batchloom.loading.adapters import fetches_batches
from batchloom.loading.batch_format import bytes_of
from batchloom.loading.jobs import Job, JobSizes
from batchloom.loading.prefetch import Prefetcher
from batchloom.loading.run_config import RunConfig
from batchloom.loading.stages.albumentations import bind_to_global_rngs
from batchloom.loading.stages.collate import collate_ragged, default_collate
from batchloom.loading.stages.seeding import DrawDetector, preserved_global_rngs, seed_global_rngs
from batchloom.loading.stages.workers import run_in_workers
from batchloom.sampling.draws import Draws

_JOBS_AHEAD_EACH = 2  # for each thread or worker, unless `prefetch` is set


@dataclass
class SampleJob:
    """Batches for the sample stage to make."""

    job: Job
    samples: Samples | list[Any]  # the job's whole arrays, or the samples of a stream
    ragged: list[str] = field(default_factory=list)  # the keys whose samples differ in shape


Collated = tuple[Any, SampleJob, slice]  # a batch, its job, and which of the job's samples it holds


@dataclass
class SampleTask:
    """One batch for the sample stage to make."""

    items: list[Any]  # its samples, or their indices if they are to be fetched from a user's dataset
    draws: Draws
    ragged: list[str]

    def __len__(self) -> int:
        return 1

    def __str__(self) -> str:
        return f"the batch from position {self.draws.positions[0]} of epoch {self.draws.epoch}"


FinishedTask = tuple[Any, SampleTask]  # a batch, and the task that it was made for
SeedRngs = Callable[[int], None]


class SampleStage:
    """Fetches, transforms and collates samples: in the caller, on threads or in worker processes.

    The global RNGs are seeded for each sample, so its draws do not depend on where it is made.

    Args:
        config: The loader's settings.
        dataset: The user's map-style dataset, if the stage is to fetch the samples from one.
        ragged: How fields whose samples differ in shape are batched: "pad" or "list".
        pad_values: What each field is padded with, where that is not 0.
    """

    def __init__(
        self,
        config: RunConfig,
        dataset: Any = None,
        ragged: str | None = None,
        pad_values: Mapping[str, float] | None = None,
    ) -> None:
        options = config.options
        self.dataset = dataset
        self.collate_fn: Callable[[list[Any]], Any] | None = options.collate_fn
        self._transform = options._sample_transform_for(config.training)
        self._fetches_batches = fetches_batches(dataset)
        self._ragged = ragged
        self._pad_values = pad_values or {}
        self._workers = options.num_workers
        self._prefetch = options.prefetch
        self._timeout = options.timeout
        self._rngs_bound_in_pid: int | None = None

        # A user's code may not be safe on threads, so it gets them only if `num_threads` asks for them. Nor may it
        # run beside a step that changes torch's default dtype.
        may_use_threads = dataset is not None and not config.trainer_context.steps_change_dtype
        self._threads = 0
        if may_use_threads and options.num_threads is not None:
            self._threads = options.num_threads

    @property
    def needed(self) -> bool:
        """Whether there is any code of the user's to run. If not, batches are cut straight from the arrays read."""
        return self.dataset is not None or self._transform is not None or self.collate_fn is not None

    @property
    def parallelism(self) -> int:
        """The workers or threads that make batches, or 0 if the caller does."""
        return (self._workers or self._threads) if self.needed else 0

    @property
    def jobs_ahead(self) -> int:
        """How many jobs keep them busy."""
        return _JOBS_AHEAD_EACH * self.parallelism

    # Where the batches are made

    def run(self, jobs: Iterator[SampleJob], sizes: JobSizes | None = None) -> Generator[Collated, None, None]:
        """The batches of all jobs, in order. What they cost is recorded in `sizes`."""
        origins: deque[tuple[SampleJob, slice]] = deque()

        def tasks() -> Iterator[SampleTask]:
            for job in jobs:
                for part in job.job.batch_slices():
                    origins.append((job, part))
                    yield SampleTask(self._items(job.samples, part), job.job.draws[part], job.ragged)

        with contextlib.closing(self._run(tasks())) as finished:
            started = time.perf_counter()
            for batch, _ in finished:
                if sizes is not None and sizes.cost is not None:
                    sizes.cost.record(1, bytes_of(batch), time.perf_counter() - started)
                yield batch, *origins.popleft()
                started = time.perf_counter()

    def _items(self, samples: Samples | list[Any], part: slice) -> list[Any]:
        if isinstance(samples, list):
            return samples[part]
        if self.dataset is not None:
            return samples["row"][part].tolist()
        return [one_sample(samples, number) for number in range(part.start, part.stop)]

    def _run(self, tasks: Iterator[SampleTask]) -> Generator[FinishedTask, None, None]:
        """The batch for each task, in order."""
        if self._workers:
            return run_in_workers(self, tasks, workers=self._workers, prefetch=self._prefetch, timeout=self._timeout)
        if self._threads:
            return self._run_on_threads(tasks)
        return self._run_in_caller(tasks)

    def __getitem__(self, task: SampleTask) -> Any:
        """What a worker process runs, to which this stage is a dataset and each task an index."""
        return self._make_batch(task, seed_global_rngs)

    def _run_in_caller(self, tasks: Iterator[SampleTask]) -> Generator[FinishedTask, None, None]:
        for task in tasks:
            with preserved_global_rngs():
                batch = self._make_batch(task, seed_global_rngs)
            yield batch, task

    def _run_on_threads(self, tasks: Iterator[SampleTask]) -> Generator[FinishedTask, None, None]:
        """Threads share the global RNGs, so they are used only if making the first batch draws nothing from those."""
        probe: Prefetcher[SampleTask, tuple[FinishedTask, bool]] = Prefetcher(1, self._timeout)
        for finished_task, drew in probe.run(islice(tasks, 1), self._make_and_detect_draws, lambda: 1):
            yield finished_task
            if drew:
                yield from self._run_in_caller(tasks)
            else:
                yield from self._run_unseeded(tasks)

    def _run_unseeded(self, tasks: Iterator[SampleTask]) -> Generator[FinishedTask, None, None]:
        window = self.jobs_ahead if self._prefetch is None else max(1, self._prefetch)
        prefetcher: Prefetcher[SampleTask, FinishedTask] = Prefetcher(self._threads, self._timeout)
        return prefetcher.run(tasks, self._make_unseeded, lambda: window)

    def _make_and_detect_draws(self, task: SampleTask) -> tuple[FinishedTask, bool]:
        detector = DrawDetector()
        with preserved_global_rngs():
            batch = self._make_batch(task, detector.seed)
            drew = detector.saw_draws()
        return (batch, task), drew

    def _make_unseeded(self, task: SampleTask) -> FinishedTask:
        return self._make_batch(task, seed_rngs=lambda seed: None), task

    # How one batch is made

    def _make_batch(self, task: SampleTask, seed_rngs: SeedRngs) -> Any:
        if self._rngs_bound_in_pid != os.getpid():
            bind_to_global_rngs(self._transform, self.collate_fn, self.dataset)
            self._rngs_bound_in_pid = os.getpid()

        samples = self._make_samples(task, seed_rngs)
        return self._collate(samples, task)

    def _make_samples(self, task: SampleTask, seed_rngs: SeedRngs) -> Any:
        items = task.items
        if self._fetches_batches:
            batch_seed = task.draws.child("batch").bits()[0]
            seed_rngs(int(batch_seed))
            items = self.dataset.__getitems__(items)
            if self._transform is None:
                return items  # as under torch's DataLoader, it may be anything that `collate_fn` takes
            self._check_one_sample_per_index(items, task)

        fetches_singly = self.dataset is not None and not self._fetches_batches
        sample_seeds = task.draws.child("sample").bits().tolist()
        samples = []
        for item, sample_seed in zip(items, sample_seeds, strict=True):
            seed_rngs(sample_seed)
            sample = self.dataset[item] if fetches_singly else item
            if self._transform is not None:
                sample = self._transform(sample)
            samples.append(sample)
        return samples

    def _check_one_sample_per_index(self, fetched: Any, task: SampleTask) -> None:
        if isinstance(fetched, Mapping) or len(fetched) != len(task.items):
            raise ValueError(
                f"`sample_transform` needs {type(self.dataset).__name__}.__getitems__ to return one sample for "
                "each index. Return a list of them, or use `transform`, which gets whole batches."
            )

    def _collate(self, samples: Any, task: SampleTask) -> Any:
        if self.collate_fn is not None:
            return self.collate_fn(samples)
        if not task.ragged or not isinstance(samples[0], dict):
            return default_collate(samples)
        return collate_ragged(
            samples,
            stored_sample=task.items[0],
            ragged_keys=task.ragged,
            ragged=self._ragged,
            pad_values=self._pad_values,
        )
