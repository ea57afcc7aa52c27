"""Making the batches of a pass: jobs, their reading on threads, and tensors."""

import contextlib
import time
from collections import Counter
from collections.abc import Generator, Iterator
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
import torch

from batchloom.datasets.base import Dataset
from batchloom.datasets.samples import Samples, as_batch, is_numeric, is_ragged, one_sample
from batchloom.loading.allocator import reuse_freed_memory
from batchloom.loading.caching import CacheSlot
from batchloom.loading.finishing import Finisher, as_tensors, with_index
from batchloom.loading.jobs import Job, jobs_of
from batchloom.loading.per_sample import SampleStage, SampleTask
from batchloom.loading.prefetch import Prefetcher
from batchloom.ranges import Ints
from batchloom.sampling.blocks import Shuffle
from batchloom.sampling.draws import Draws
from batchloom.sampling.plan import Plan
from batchloom.sizes import MIB
from batchloom.storage.cache import BlockCache, Lease
from batchloom.transforms.planning import Origin

_JOB_BYTES = 4 * MIB  # handing a job to a thread and back costs as much as copying about 100 KiB
_JOB_ROWS = 2**15
_MAX_HORIZON = 1024

Counted = tuple[Any, int]  # a batch, and the samples in it
Built = tuple[Any, Exception | None]  # a job's batches up to the first that failed, and why it did


class Batcher:
    """Turns the steps of an order into batches. What cannot fit the memory limit is refused on construction."""

    def __init__(
        self,
        dataset: Dataset,
        plan: Plan,
        cache_slot: CacheSlot,
        stage: SampleStage,
        finisher: Finisher,
        *,
        threads: int,
        prefetch: int | None,
        timeout: float | None,
        return_index: bool,
    ) -> None:
        self.dataset, self.plan, self.cache_slot, self.stage, self.finisher = dataset, plan, cache_slot, stage, finisher
        self.threads, self.prefetch, self.timeout, self.return_index = threads, prefetch, timeout, return_index
        self.limit = plan.limit
        self._batch_rows = min(plan.length, -(-plan.step_size // plan.world_size))
        # Widening in the caller, a batch at a time, writes to memory that is still in the CPU's cache.
        self._widens_late = bool(dataset.widened) and not (self.finisher.prepares or self.stage.needed)
        layout = dataset.layout
        stored_bytes = layout.span * sum(field.row_bytes for field in layout.fields)
        self._batch_bytes = max(1, self._batch_rows * (stored_bytes if self._widens_late else layout.sample_bytes))
        self._under_way: list[tuple[BlockCache, Counter[str]]] = []
        cache_slot.cache_for(dataset, plan, plan.shuffle)

    def warnings(self) -> list[str]:
        """What the user should hear once about this order on this data."""
        return list(filter(None, [self.plan.poor_shuffle_warning()]))

    def work_under_way(self) -> Counter[str]:
        """Work of running passes that their `totals` do not have yet."""
        return sum((cache.files.totals() - before for cache, before in self._under_way), Counter())

    def batches(
        self, shuffle: Shuffle, seed: int, epoch: int, position: int, totals: Counter[str]
    ) -> Generator[Counted, None, None]:
        """This rank's batches, once all ranks have taken `position` samples. The work is added to `totals`."""
        plan = self.plan
        steps, first = plan.steps(position)
        cache = self.cache_slot.cache_for(self.dataset, plan, shuffle)
        together, prefetcher = self._prefetcher(cache)
        order = plan.order(shuffle, seed, epoch)
        jobs = jobs_of(steps, first, order, self._batch_rows, together, seed, epoch, plan.training)
        counted = (cache, cache.files.totals())
        self._under_way.append(counted)
        try:
            with cache.opened(), contextlib.closing(prefetcher.run(jobs)) as built:
                if not self.stage.needed:
                    yield from _unpacked(built)
                    return
                with contextlib.closing(self.stage.run(_unpacked(built))) as collated:
                    for batch, task in collated:
                        if self.finisher.prepares:
                            padded = task.ragged if self.stage.collate is None else []
                            batch = self.finisher.prepare(batch, self._origin(task.rows, task.draws, padded, 1))
                        yield batch, len(task.draws)
        finally:
            self._under_way = [other for other in self._under_way if other is not counted]
            totals.update(cache.files.totals() - counted[1])

    def _prefetcher(self, cache: BlockCache) -> tuple[int, Prefetcher[Job, Built]]:
        """The batches in a job, and the threads to do the jobs, within the memory that the cache leaves."""
        threads = self.threads if self.stage.dataset is None else 0
        budget, asked = max(self.limit // 16, self.limit - cache.nbytes), self.prefetch
        window, together = 2 * threads + 1, 1
        if self.dataset.read_together and not (self.finisher.transforms or self.stage.needed):
            # Each column costs a job the same few calls, whatever its size.
            size = min(_JOB_BYTES * max(1, len(self.dataset.columns) // 3), budget // (window + 1))
            together = max(1, min(size // self._batch_bytes, _JOB_ROWS // self._batch_rows))
        if asked is not None:
            together = max(1, min(together, asked // window))
            window = asked // together

        enlarges = self.finisher.transforms and not self.stage.needed  # by how much, the first batch shows

        def fit(job_bytes: int) -> int:
            return max(1, min(window, budget // job_bytes - 1))  # one more is with the caller

        def build(job: Job) -> Built:
            built = self._build(job, cache, prefetcher.window)
            if enlarges and built[0]:
                prefetcher.window = fit(max(self._batch_bytes, _tensor_bytes(built[0][0][0])))
            return built

        def reserve(job: Job) -> Lease | None:
            return Lease() if cache.warm else cache.reserve(self.dataset.needs(job.rows, job.draws))

        job_bytes = together * self._batch_bytes
        horizon = 0 if cache.warm else min(_MAX_HORIZON, fit(job_bytes) + threads * cache.block_bytes // job_bytes)
        reuse_freed_memory(min(budget // 2, 4 * (window + 1) * job_bytes))
        ahead = 1 if enlarges else fit(job_bytes)
        prefetcher = Prefetcher(build, threads, ahead, self.timeout, reserve, horizon)
        return together, prefetcher

    def _build(self, job: Job, cache: BlockCache, side_by_side: int) -> Built:
        made: list[Any] = []
        try:
            started = time.perf_counter()
            with cache.files.one_use():
                read = self.dataset.read_narrow if self._widens_late else self.dataset.read
                samples = read(job.rows, cache, job.draws[:])
            cache.files.count(gather_seconds=time.perf_counter() - started)
            if self._widens_late:
                return self._tensors(job, samples), None
            made += self._tasks(job, samples) if self.stage.needed else self._tensors(job, samples)
            if self.finisher.prepares and not self.stage.needed:  # with transforms, a job is one batch
                origin = self._origin(job.rows, job.draws, _ragged_keys(samples), side_by_side)
                return [(self.finisher.prepare(batch, origin), count) for batch, count in made], None
            return made, None
        except Exception as error:
            if len(job.edges) == 2:
                return [], error
        made = []
        for single in job.batches():  # to find the batch that the error belongs to
            batches, failure = self._build(single, cache, side_by_side)
            made += batches
            if failure is not None:
                return made, failure
        return made, None

    def _origin(self, rows: Ints | None, draws: Draws, ragged: list[str], side_by_side: int) -> Origin:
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

        return Origin(draws, locate, ragged, self.dataset.ragged, -(-self.threads // side_by_side))

    def _tensors(self, job: Job, samples: Samples) -> Iterator[Counted]:
        """Lazy, so that the work is done by whoever iterates."""
        parts = list(map(slice, job.edges, job.edges[1:]))
        batches: Iterator[Any]
        if all(map(is_numeric, samples.values())):  # the usual case, with as little Python as can be
            columns = {key: map(values.__getitem__, parts) for key, values in samples.items()}
            for key in columns.keys() & self.dataset.widened if self._widens_late else ():
                columns[key] = map(methodcaller("astype", np.int64), columns[key])
            rows = zip(*(map(torch.from_numpy, column) for column in columns.values()), strict=True)
            batches = map(dict, map(partial(zip, list(columns)), rows))
        else:
            pieces = ({key: values[part] for key, values in samples.items()} for part in parts)
            batches = (as_tensors(as_batch(piece, self.dataset.ragged)) for piece in pieces)
        if self.return_index:
            batches = map(with_index, batches, map(self.dataset.index_of(job.rows).__getitem__, parts))
        return zip(batches, [part.stop - part.start for part in parts], strict=True)

    def _tasks(self, job: Job, samples: Samples) -> list[SampleTask]:
        index = self.dataset.index_of(job.rows) if self.return_index else None
        if self.stage.dataset is not None:
            return [SampleTask(samples["row"].tolist(), job.draws, index, rows=job.rows)]
        items = [one_sample(samples, at) for at in range(len(job.rows))]
        return [SampleTask(items, job.draws, index, _ragged_keys(samples), job.rows)]


def _ragged_keys(samples: Samples) -> list[str]:
    return [key for key, values in samples.items() if values.ndim == 1 and is_ragged(values)]


def _unpacked(built: Iterator[Built]) -> Iterator[Any]:
    for batches, error in built:
        yield from batches
        if error is not None:
            raise error


def _tensor_bytes(batch: Any) -> int:
    if isinstance(batch, dict):
        return sum(map(_tensor_bytes, batch.values()))
    return sum(map(_tensor_bytes, batch)) if isinstance(batch, list | tuple) else getattr(batch, "nbytes", 0)
