"""Running one pass over a dataset: its order is cut into jobs, threads build them, and their batches come in order."""

import contextlib
from collections import Counter
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from batchloom.datasets.base import Dataset
from batchloom.io.parallel import IN_FLIGHT
from batchloom.loading.batch_format import CountedBatch
from batchloom.loading.batching.caching import CacheSlot, decoding_warning
from batchloom.loading.batching.job_builder import JobBuilder, JobResult
from batchloom.loading.batching.jobs import Job, jobs_of
from batchloom.loading.batching.prefetch import Prefetcher
from batchloom.loading.batching.prefetch_budget import PrefetchBudget
from batchloom.loading.batching.reservations import CacheReservations
from batchloom.loading.batching.sample_replacer import SampleReplacer
from batchloom.loading.index_tracker import IndexTracker
from batchloom.loading.stages.batch_stage import BatchStage
from batchloom.loading.stages.sample_stage import SampleStage
from batchloom.ranges import ceil_div
from batchloom.reading.cache import Cache
from batchloom.sampling.blocks import Shuffle
from batchloom.sampling.orders import Order
from batchloom.sampling.sampler import Sampler


class _RunningPass(NamedTuple):
    """A cache outlives its passes, so the work of one is what the cache's totals have gained since it began."""

    cache: Cache
    totals_before: Counter[str]

    def work(self) -> Counter[str]:
        return self.cache.store.totals() - self.totals_before


class Batcher:
    """Turns the steps of a sampler into batches. What cannot fit the memory limit is refused on construction."""

    def __init__(
        self,
        dataset: Dataset,
        sampler: Sampler,
        cache_slot: CacheSlot,
        sample_stage: SampleStage,
        batch_stage: BatchStage,
        *,
        threads: int,
        prefetch: int | None,
        timeout: float | None,
        return_index: bool,
        max_damaged: int = 0,
    ) -> None:
        self.dataset = dataset
        self.sampler = sampler
        self.cache_slot = cache_slot
        self.sample_stage = sample_stage
        self.batch_stage = batch_stage
        self.threads = threads
        self.prefetch = prefetch
        self.timeout = timeout
        self.return_index = return_index
        self.max_damaged = max_damaged
        self._running: list[_RunningPass] = []

        cache = cache_slot.cache_for(dataset, sampler, sampler.shuffle)
        # Widening tokens in the caller, a batch at a time, writes to memory that is still in the CPU's cache.
        has_stages = batch_stage.needed or sample_stage.needed
        self._narrow_keys = () if has_stages else dataset._narrow_keys()

        sample_bytes = dataset.layout.sample_bytes + cache.heap_sample_bytes
        self._batch_samples = min(sampler.length, ceil_div(sampler.step_size, sampler.world_size))
        self._batch_bytes = max(1, self._batch_samples * sample_bytes)
        self._warnings = [sampler.poor_shuffle_warning(), decoding_warning(dataset, sampler, cache)]

    def warnings(self) -> list[str]:
        """What the user should hear once about this order on this data."""
        return [warning for warning in self._warnings if warning]

    def work_under_way(self) -> Counter[str]:
        """Work of running passes that their `totals` do not have yet."""
        return sum((running.work() for running in self._running), Counter())

    def batches(
        self,
        shuffle: Shuffle,
        seed: int,
        epoch: int,
        position: int,
        totals: Counter[str],
        index_tracker: IndexTracker | None = None,
    ) -> Generator[CountedBatch, None, None]:
        """This rank's batches, once all ranks have taken `position` samples. The work is added to `totals`."""
        order = self.sampler.order(shuffle, seed, epoch)
        cache = self.cache_slot.cache_for(self.dataset, self.sampler, shuffle)
        budget = self._budget(cache)
        builder = self._builder(cache, order)
        prefetcher = self._prefetcher(cache, budget, builder)

        jobs = jobs_of(self.sampler, order, seed, epoch, position, budget)
        if index_tracker is not None:
            jobs = index_tracker.track(jobs)

        # Forked workers would not inherit pinned memory.
        pinned = None if self.sample_stage.needed else self.batch_stage.pinned_buffers
        spare_buffers = prefetcher.window * len(cache.groups)
        with self._counting(cache, totals), cache.opened(spare_buffers, pinned):
            if shuffle.kind == "blocks":
                lane_ends = np.arange(max(0, self.sampler.length - shuffle.lanes), self.sampler.length)
                cache.expect_last(order(lane_ends), budget.job_samples)
            with contextlib.closing(_in_order(prefetcher, jobs, cache)) as built:
                yield from self._through_sample_stage(built, builder) if self.sample_stage.needed else built

    @contextlib.contextmanager
    def _counting(self, cache: Cache, totals: Counter[str]) -> Iterator[None]:
        running = _RunningPass(cache, cache.store.totals())
        self._running.append(running)
        try:
            yield
        finally:
            self._running = [other for other in self._running if other is not running]
            totals.update(running.work())

    def _through_sample_stage(self, tasks: Iterator[Any], builder: JobBuilder) -> Iterator[CountedBatch]:
        with contextlib.closing(self.sample_stage.run(tasks)) as collated:
            for batch, task in collated:
                yield builder.finish_collated(batch, task)

    @property
    def _reader_threads(self) -> int:
        """None for a user's torch dataset, whose samples the sample stage fetches."""
        return self.threads if self.sample_stage.dataset is None else 0

    def _budget(self, cache: Cache) -> PrefetchBudget:
        batch_by_batch = self.batch_stage.has_transforms or self.sample_stage.needed
        return PrefetchBudget(
            self.sampler,
            batch_samples=self._batch_samples,
            batch_bytes=self._batch_bytes,
            cache_bytes=cache.nbytes,
            threads=self._reader_threads,
            prefetch=self.prefetch,
            joins_batches=self.dataset.read_together and not batch_by_batch,
            widens_late=bool(self._narrow_keys),
        )

    def _builder(self, cache: Cache, order: Order) -> JobBuilder:
        replacer = None
        if self.max_damaged:
            replacer = SampleReplacer(self.dataset, cache, order, self.sampler.length, self.max_damaged)
        return JobBuilder(
            self.dataset,
            cache,
            self.sample_stage,
            self.batch_stage,
            replacer,
            threads=self.threads,
            return_index=self.return_index,
            narrow_keys=self._narrow_keys,
        )

    def _prefetcher(self, cache: Cache, budget: PrefetchBudget, builder: JobBuilder) -> Prefetcher[Job, JobResult]:
        # Transforms may enlarge a batch. One job is built at a time until the first shows by how much.
        may_enlarge = self.batch_stage.has_transforms and not self.sample_stage.needed
        window = 1 if may_enlarge else budget.window(budget.job_bytes)

        def build(job: Job) -> JobResult:
            result = builder.build(job, concurrent_jobs=prefetcher.window)
            if may_enlarge and result.batches:
                batch, _ = result.batches[0]
                prefetcher.window = budget.window(max(self._batch_bytes, _tensor_bytes(batch)))
            return result

        threads = self._reader_threads
        if cache.distant and threads:
            cache.store.limit_decoders(threads)
            threads += IN_FLIGHT  # these only wait for the network
        budget.prepare_allocator()
        reservations = CacheReservations(self.dataset, cache, budget, threads)
        prefetcher = Prefetcher(build, threads, window, self.timeout, reservations)
        return prefetcher


def _in_order(prefetcher: Prefetcher[Job, JobResult], jobs: Iterator[Job], cache: Cache) -> Generator[Any, None, None]:
    """The batches of all jobs. A job's error is raised after the batches that came before it."""
    results = prefetcher.run(jobs)
    try:
        for batches, error in results:
            yield from batches
            del batches  # so that their memory can serve the next job
            if error is not None:
                raise error
    finally:
        results.close()
        if prefetcher.stuck:
            cache.abandon()


def _tensor_bytes(batch: Any) -> int:
    if isinstance(batch, dict):
        return sum(map(_tensor_bytes, batch.values()))
    if isinstance(batch, list | tuple):
        return sum(map(_tensor_bytes, batch))
    return getattr(batch, "nbytes", 0)
