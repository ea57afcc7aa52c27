"""The sample stage, which runs a user's own dataset, `sample_transform` and `collate_fn`."""

import contextlib
import os
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any

from batchloom.datasets.collation import Samples
from batchloom.loading.adapters import fetches_batches
from batchloom.loading.jobs import Job, JobSizes
from batchloom.loading.prefetch import Prefetcher, refuse_if_forked
from batchloom.loading.run_config import RunConfig
from batchloom.loading.stages.batch_maker import BatchMaker, MadeBatch, SampleTask
from batchloom.loading.stages.seeding import DrawDetector, preserved_global_rngs
from batchloom.loading.stages.workers import WorkerSlot
from batchloom.transforms.chain import Chain

_JOBS_AHEAD_EACH = 2  # for each thread or worker, unless `prefetch` is set


@dataclass
class SampleJob:
    """Batches for the sample stage to make."""

    job: Job
    samples: Samples | list[Any]  # the job's whole arrays, or the samples of a stream
    ragged: list[str] = field(default_factory=list)  # the keys whose samples differ in shape


Collated = tuple[Any, SampleJob, slice]  # a batch, its job, and which of the job's samples it holds
MadeBatches = Generator[MadeBatch, None, None]


class SampleStage:
    """Has a `BatchMaker` make the batches of a pass: in the caller, on threads or in worker processes.

    Args:
        config: The loader's settings.
        worker_slot: Keeps the workers between passes.
        dataset: The user's map-style dataset, if the stage is to fetch the samples from one.
        ragged: How fields whose samples differ in shape are batched: "pad" or "list".
        pad_values: What each field is padded with, where that is not 0.
    """

    def __init__(
        self,
        config: RunConfig,
        worker_slot: WorkerSlot,
        dataset: Any = None,
        ragged: str | None = None,
        pad_values: Mapping[str, float] | None = None,
    ) -> None:
        options = config.options
        transform = options._sample_transform_for(config.training)
        self.dataset = dataset
        self.collate_fn = options.collate_fn
        self.needed = dataset is not None or transform is not None or self.collate_fn is not None
        has_transforms = bool(Chain(options._transform_for(config.training), config.training).active)
        ragged = ragged or options.ragged
        self.maker = BatchMaker(
            dataset, fetches_batches(dataset), transform, self.collate_fn, ragged, pad_values or {}, has_transforms
        )
        is_unasked = not config.training and options.eval_sample_transform is None
        self._refuses_draws = is_unasked and transform is not None and not config.trainer_context.old_defaults
        self._prefetch = options.prefetch
        self._timeout = options.timeout
        self._workers = (options.num_workers or 0) if self.needed else 0
        self._worker_slot = worker_slot
        if not self._workers:
            worker_slot.drop(BatchMaker)

        # A user's code may not be safe on threads, so it gets them only if `num_threads` asks for them. Nor may it
        # run beside a step that changes torch's default dtype.
        may_use_threads = dataset is not None and not config.trainer_context.steps_change_dtype
        self._threads = 0
        if may_use_threads and options.num_threads is not None:
            self._threads = options.num_threads

    @property
    def parallelism(self) -> int:
        """The workers or threads that make batches, or 0 if the caller does."""
        return self._workers or self._threads

    @property
    def jobs_ahead(self) -> int:
        """How many jobs keep them busy."""
        return _JOBS_AHEAD_EACH * self.parallelism

    def run(self, jobs: Iterator[SampleJob], sizes: JobSizes | None = None) -> Generator[Collated, None, None]:
        """The batches of all jobs, in order. What they cost is recorded in `sizes`."""
        origins: deque[tuple[SampleJob, slice]] = deque()
        read_errors: list[Exception] = []

        def tasks_by_job() -> Iterator[list[SampleTask]]:
            try:
                for number, job in enumerate(jobs):
                    origins.extend((job, part) for part in job.job.batch_slices())
                    tasks = self._tasks(job)
                    tasks[0].refuses_draws = self._refuses_draws and number == 0
                    yield tasks
            except Exception as error:  # raised below, after the batches before it
                read_errors.append(error)

        pid = os.getpid()
        job_bytes = 0
        job_seconds = 0.0
        with contextlib.closing(self._make(tasks_by_job(), sizes)) as made:
            for batch, nbytes, seconds in made:
                job, part = origins.popleft()
                job_bytes += nbytes
                job_seconds += seconds / max(1, self.parallelism)  # they share out the batches of each job
                if part.stop == len(job.job.rows) and sizes is not None and sizes.cost is not None:
                    sizes.cost.record(len(job.job), job_bytes, job_seconds)
                    job_bytes = 0
                    job_seconds = 0.0
                yield batch, job, part
                refuse_if_forked(pid)
        if read_errors:
            raise read_errors[0]

    def _tasks(self, job: SampleJob) -> list[SampleTask]:
        draws = job.job.draws
        sample_seeds = draws.child("sample").bits().tolist()
        batch_seeds = draws.child("batch").bits()
        samples = job.samples
        if self.dataset is not None and isinstance(samples, dict):
            samples = samples["row"].tolist()

        tasks = []
        for part in job.job.batch_slices():
            own = samples[part] if isinstance(samples, list) else {key: values[part] for key, values in samples.items()}
            batch_seed = int(batch_seeds[part.start])
            position = int(draws.positions[part.start])
            tasks.append(SampleTask(own, sample_seeds[part], batch_seed, job.ragged, draws.epoch, position))
        return tasks

    def _window(self, sizes: JobSizes | None) -> int:
        """The batches to make ahead. Whatever their size, no worker or thread is left without one."""
        if self._prefetch is None:
            return self.jobs_ahead if sizes is None else max(self.jobs_ahead, sizes.window(self.jobs_ahead))
        wanted = self._prefetch if sizes is None else sizes.window(self.jobs_ahead)
        return max(1, self._workers, min(self._prefetch, self._threads), wanted)

    def _make(self, jobs: Iterator[list[SampleTask]], sizes: JobSizes | None) -> MadeBatches:
        if self._workers:
            window = partial(self._window, sizes)
            return self._worker_slot.run(self.maker, jobs, workers=self._workers, window=window, timeout=self._timeout)
        if self._threads:
            return self._make_on_threads(chain.from_iterable(jobs), sizes)
        return self._make_in_caller(chain.from_iterable(jobs))

    def _make_in_caller(self, tasks: Iterator[SampleTask]) -> MadeBatches:
        for task in tasks:
            with preserved_global_rngs():
                made = self.maker.make(task)
            yield made

    def _make_on_threads(self, tasks: Iterator[SampleTask], sizes: JobSizes | None) -> MadeBatches:
        """Threads share the global RNGs, so they are used only if making the first batch draws nothing from those."""
        probe: Prefetcher[SampleTask, tuple[MadeBatch, bool]] = Prefetcher(1, self._timeout)
        for made, drew in probe.run(islice(tasks, 1), self._make_and_detect_draws, window=lambda: 1):
            yield made
            if drew:
                yield from self._make_in_caller(tasks)
            else:
                make_unseeded = partial(self.maker.make, seed_rngs=lambda seed: None)
                prefetcher: Prefetcher[SampleTask, MadeBatch] = Prefetcher(self._threads, self._timeout)
                yield from prefetcher.run(tasks, make_unseeded, partial(self._window, sizes))

    def _make_and_detect_draws(self, task: SampleTask) -> tuple[MadeBatch, bool]:
        detector = DrawDetector()
        with preserved_global_rngs():
            made = self.maker.make(task, detector.seed)
            return made, detector.saw_draws()
