"""Making the batches of a pass: jobs, their reading on threads, and tensors."""

import contextlib
import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial
from operator import methodcaller, sub
from typing import Any

import numpy as np
import torch

from batchloom.datasets.base import Dataset
from batchloom.datasets.collation import Samples, collate_samples, is_numeric, is_ragged, one_sample
from batchloom.errors import StorageUnavailable
from batchloom.io.overlap import IN_FLIGHT
from batchloom.loading.allocator import reuse_freed_memory
from batchloom.loading.batch_format import CountedBatch, as_tensors, with_index, with_replaced
from batchloom.loading.caching import CacheSlot, decoding_warning
from batchloom.loading.devices.transfer import PinnedMemoryTransfer
from batchloom.loading.index_tracker import IndexTracker
from batchloom.loading.jobs import Job, jobs_of
from batchloom.loading.prefetch import Load, Prefetcher
from batchloom.loading.sample_replacer import SampleReplacer
from batchloom.loading.stages.batch_stage import BatchStage
from batchloom.loading.stages.sample_stage import SampleStage, SampleTask
from batchloom.ranges import Ints
from batchloom.reading.cache import Cache, JobRequests
from batchloom.sampling.blocks import Shuffle
from batchloom.sampling.draws import Draws
from batchloom.sampling.sampler import Sampler
from batchloom.sizes import MIB
from batchloom.transforms.planning import BatchContext

# After a gather the CPU's caches are cold, so the Python around a job holds the GIL for about 0.3 ms.
_JOB_BYTES = 16 * MIB
_LEAST_JOB_BYTES = 2 * MIB  # in a short epoch, where larger ones would leave threads idle
_JOBS_FOR_EACH_THREAD = 3
_JOB_ROWS = 2**15
_LEAST_PREFETCH_SHARE = 16  # of the limit, however much of it the cache takes
_MOST_JOBS_AHEAD = 1024
_PLANNED_SAMPLE_BYTES = 1024  # of the limit for each sample that is planned ahead, which takes about a sixteenth of it

Built = tuple[Any, Exception | None]  # a job's batches up to the first that failed, and why it did


class Batcher:
    """Turns the steps of an order into batches. What cannot fit the memory limit is refused on construction."""

    def __init__(
        self,
        dataset: Dataset,
        sampler: Sampler,
        cache_slot: CacheSlot,
        stage: SampleStage,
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
        self.stage = stage
        self.batch_stage = batch_stage
        self.threads = threads
        self.prefetch = prefetch
        self.timeout = timeout
        self.return_index = return_index
        self.max_damaged = max_damaged
        self._batch_rows = min(sampler.length, -(-sampler.step_size // sampler.world_size))
        # Widening in the caller, a batch at a time, writes to memory that is still in the CPU's cache.
        self._widened_late = () if batch_stage.needed or stage.needed else dataset._narrow_keys()
        self._under_way: list[tuple[Cache, Counter[str]]] = []
        cache = cache_slot.cache_for(dataset, sampler, sampler.shuffle)
        self._batch_bytes = max(1, self._batch_rows * (dataset.layout.sample_bytes + cache.heap_sample_bytes))
        self._warnings = [sampler.poor_shuffle_warning(), decoding_warning(dataset, sampler, cache)]

    def warnings(self) -> list[str]:
        """What the user should hear once about this order on this data."""
        return [warning for warning in self._warnings if warning]

    def work_under_way(self) -> Counter[str]:
        """Work of running passes that their `totals` do not have yet."""
        return sum((cache.store.totals() - before for cache, before in self._under_way), Counter())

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
        sampler = self.sampler
        steps, first = sampler.steps(position)
        order = sampler.order(shuffle, seed, epoch)
        cache = self.cache_slot.cache_for(self.dataset, sampler, shuffle)
        counted = cache, cache.store.totals()
        self._under_way.append(counted)
        replacer = (
            SampleReplacer(self.dataset, cache, order, sampler.length, self.max_damaged) if self.max_damaged else None
        )
        together, prefetcher = self._prefetcher(cache, replacer)
        jobs = jobs_of(steps, first, order, self._batch_rows, together, seed, epoch, sampler.training)
        if index_tracker is not None:
            jobs = index_tracker.track(jobs)
        # Forked workers would not inherit pinned memory.
        pinned = None if self.stage.needed else self.batch_stage.pinned_buffers
        try:
            with cache.opened(prefetcher.window * len(cache.groups), pinned):
                if shuffle.kind == "blocks":
                    lane_ends = np.arange(max(0, sampler.length - shuffle.lanes), sampler.length)
                    cache.expect_last(order(lane_ends), together * self._batch_rows)
                built = _run(prefetcher, jobs, cache)
                with contextlib.closing(built):
                    yield from self._through_stage(built) if self.stage.needed else built
        finally:
            self._under_way = [other for other in self._under_way if other is not counted]
            totals.update(cache.store.totals() - counted[1])

    def _through_stage(self, tasks: Iterator[Any]) -> Iterator[CountedBatch]:
        with contextlib.closing(self.stage.run(tasks)) as collated:
            for batch, task in collated:
                if task.replaced is not None:
                    batch = with_replaced(batch, task.replaced)
                if self.dataset._finish_batch is not None and self.stage.collate_fn is None and isinstance(batch, dict):
                    batch = as_tensors(self.dataset._finish_batch(batch))
                if self.batch_stage.needed:
                    padded = task.ragged if self.stage.collate_fn is None else []
                    batch = self.batch_stage.prepare(batch, self._origin(task.rows, task.draws, padded, 1))
                yield batch, len(task.draws)

    def _prefetcher(self, cache: Cache, replacer: SampleReplacer | None) -> tuple[int, Prefetcher[Job, Built]]:
        """The batches in a job, and the threads to do the jobs, within the memory that the cache leaves."""
        threads = self.threads if self.stage.dataset is None else 0
        budget = max(self.sampler.limit // _LEAST_PREFETCH_SHARE, self.sampler.limit - cache.nbytes)
        window = threads + 2  # so that a thread finds a job while the first is still being built
        together = 1
        if self.dataset.read_together and not (self.batch_stage.has_transforms or self.stage.needed):
            epoch_bytes = self.sampler.length // self.sampler.step_size * self._batch_bytes
            size = max(_LEAST_JOB_BYTES, epoch_bytes // (_JOBS_FOR_EACH_THREAD * max(1, threads)))
            size = min(size, _JOB_BYTES, budget // (window + 1))
            together = max(1, min(size // self._batch_bytes, _JOB_ROWS // self._batch_rows))
        if self.prefetch is not None:
            together = max(1, min(together, self.prefetch // window))
            window = self.prefetch // together
        enlarges = self.batch_stage.has_transforms and not self.stage.needed  # by how much, the first batch shows

        def fit(job_bytes: int) -> int:
            return max(1, min(window, budget // job_bytes - 1))  # one more is with the caller

        def build(job: Job) -> Built:
            built = self._build(job, cache, prefetcher.window, replacer)
            if enlarges and built[0]:
                prefetcher.window = fit(max(self._batch_bytes, _tensor_bytes(built[0][0][0])))
            return built

        job_bytes = together * self._batch_bytes
        reuse_freed_memory(min(budget // 2, 4 * (window + 1) * job_bytes))
        if cache.distant and threads:  # most of these only wait
            cache.store.limit_decoders(threads)
            threads += IN_FLIGHT
        reservations = _Reservations(self.dataset, cache, threads, job_bytes, together * self._batch_rows)
        prefetcher = Prefetcher(build, threads, 1 if enlarges else fit(job_bytes), self.timeout, reservations)
        return together, prefetcher

    def _build(self, job: Job, cache: Cache, side_by_side: int, replacer: SampleReplacer | None) -> Built:
        if replacer is not None:
            job.replaced = np.zeros(len(job.rows), bool)
        try:
            values = cache.answer(job.demand or _demand_of(job, self.dataset, cache))
            return self._finish(job, values, cache, side_by_side), None
        except Exception as error:
            if isinstance(error, StorageUnavailable) or (len(job.edges) == 2 and replacer is None):
                return [], error
        if replacer is not None:
            return replacer.repair(job, partial(self._finish, cache=cache, side_by_side=side_by_side))
        made: list[Any] = []
        for single in job.batches():  # to find the batch that the error belongs to
            try:
                values = cache.read_directly(self.dataset._requests(single.rows, single.draws))
                made += self._finish(single, values, cache, side_by_side)
            except Exception as error:
                return made, error
        return made, None

    def _finish(self, job: Job, values: Samples, cache: Cache, side_by_side: int) -> Iterable[Any]:
        """A job's batches, or its tasks for the per-sample stage."""
        if self._widened_late:
            return self._tensors(job, self.dataset._assembled_narrow(values, job.rows, job.draws))
        started = time.perf_counter()
        samples = self.dataset._assembled(values, job.rows, job.draws, cache.store)
        cache.store.count(gather_seconds=time.perf_counter() - started)
        if self.stage.needed:
            return self._tasks(job, samples)
        transfer = self.batch_stage.transfer
        if transfer is not None and not self.batch_stage.has_transforms and self._is_plain(samples):
            return self._handed_over(job, samples, transfer)
        made = self._tensors(job, samples)
        if not self.batch_stage.needed:
            return made
        # With transforms, a job is one batch.
        origin = self._origin(job.rows, job.draws[:], _ragged_keys(samples), side_by_side)
        return [(self.batch_stage.prepare(batch, origin), count) for batch, count in made]

    def _is_plain(self, samples: Samples) -> bool:
        """Whether batches are mere slices of these arrays."""
        return self.dataset._finish_batch is None and all(map(is_numeric, samples.values()))

    def _handed_over(self, job: Job, samples: Samples, transfer: PinnedMemoryTransfer) -> Iterator[CountedBatch]:
        """A whole job goes towards the GPU at once."""
        if self.return_index:
            index = with_index(samples, self.dataset.index_of(job.rows))["index"]
            samples = samples | {"index": index.numpy()}
        sizes = list(map(sub, job.edges[1:], job.edges))
        return zip(transfer.split_job(samples, sizes), sizes, strict=True)

    def _origin(self, rows: Ints | None, draws: Draws, ragged: list[str], side_by_side: int) -> BatchContext:
        """Batches too large to be made side by side share out their samples among the threads instead."""

        def locate(sample: int) -> str:
            if rows is None or sample >= len(rows):
                return f"sample {sample} of the batch"
            index = int(self.dataset.index_of(rows[sample : sample + 1])[0])
            try:
                file, group, row = self.dataset.locate(index)
            except TypeError:
                return f"sample {index}"
            return f"{file}, {f'group {group!r}, ' * bool(group)}row {row}"

        threads = -(-self.threads // side_by_side)
        return BatchContext(draws, locate, ragged, self.dataset.ragged, threads, self.dataset.pad_values)

    def _tensors(self, job: Job, samples: Samples) -> Iterator[CountedBatch]:
        """Plain arrays are wrapped by whoever iterates, one batch at a time, which costs the GIL least."""
        parts = list(map(slice, job.edges, job.edges[1:]))
        batches: Iterator[Any]
        finish = self.dataset._finish_batch
        if self._is_plain(samples):  # the usual case, with as little Python as can be
            arrays = {key: map(values.__getitem__, parts) for key, values in samples.items()}
            for key in arrays.keys() & self._widened_late:
                arrays[key] = map(methodcaller("astype", np.int64), arrays[key])
            columns = [map(torch.from_numpy, each) for each in arrays.values()]
            batches = map(dict, map(partial(zip, list(samples)), zip(*columns, strict=True)))
        else:
            pieces = ({key: values[part] for key, values in samples.items()} for part in parts)
            collated = (collate_samples(piece, self.dataset.ragged, self.dataset.pad_values) for piece in pieces)
            batches = iter([as_tensors(batch if finish is None else finish(batch)) for batch in collated])
        if self.return_index:
            batches = map(with_index, batches, map(self.dataset.index_of(job.rows).__getitem__, parts))
        if job.replaced is not None:
            batches = map(with_replaced, batches, map(job.replaced.__getitem__, parts))
        return zip(batches, map(sub, job.edges[1:], job.edges), strict=True)

    def _tasks(self, job: Job, samples: Samples) -> list[SampleTask]:
        index = self.dataset.index_of(job.rows) if self.return_index else None
        if self.stage.dataset is not None:
            return [SampleTask(samples["row"].tolist(), job.draws[:], index, rows=job.rows, replaced=job.replaced)]
        items = [one_sample(samples, at) for at in range(len(job.rows))]
        return [SampleTask(items, job.draws[:], index, _ragged_keys(samples), job.rows, job.replaced)]


def _ragged_keys(samples: Samples) -> list[str]:
    return [key for key, values in samples.items() if values.ndim == 1 and is_ragged(values)]


def _run(prefetcher: Prefetcher[Job, Built], jobs: Iterator[Job], cache: Cache) -> Generator[Any, None, None]:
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


def _demand_of(job: Job, dataset: Dataset, cache: Cache) -> JobRequests:
    job.demand = cache.demand(dataset._requests(job.rows, job.draws), job.rows)
    return job.demand


class _Reservations:
    """Asks the dataset what each job needs, and the cache for room. It looks a block ahead in every lane."""

    def __init__(self, dataset: Dataset, cache: Cache, threads: int, job_bytes: int, job_samples: int) -> None:
        self._dataset = dataset
        self._cache = cache
        self._threads = threads
        self._job_bytes = job_bytes
        self._most_jobs = min(_MOST_JOBS_AHEAD, cache.access.limit // (_PLANNED_SAMPLE_BYTES * job_samples))

    @property
    def horizon(self) -> int:
        spans = self._cache.access.lanes + 2 * self._threads
        return min(self._most_jobs, spans * self._cache.span_bytes // self._job_bytes)

    def reserve(self, job: Job, urgent: bool) -> Sequence[Load] | None:
        try:
            demand = job.demand or _demand_of(job, self._dataset, self._cache)
        except Exception:  # it comes again when the job is built, after the batches before it
            job.draws = job.draws[:]
            return None
        return self._cache.reserve(demand, urgent, self._job_bytes)

    def release(self) -> None:
        self._cache.release()


def _tensor_bytes(batch: Any) -> int:
    if isinstance(batch, dict):
        return sum(map(_tensor_bytes, batch.values()))
    return sum(map(_tensor_bytes, batch)) if isinstance(batch, list | tuple) else getattr(batch, "nbytes", 0)
