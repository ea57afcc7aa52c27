"""What a reader thread does with one job: gather its values, assemble its samples, and make its batches."""

import time
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from batchloom.datasets.base import Dataset
from batchloom.datasets.collation import Samples, is_ragged, one_sample
from batchloom.errors import StorageUnavailable
from batchloom.loading.batch_format import CountedBatch, as_tensors, with_index, with_replaced
from batchloom.loading.batching.jobs import Job
from batchloom.loading.batching.reservations import requests_of
from batchloom.loading.batching.sample_replacer import SampleReplacer
from batchloom.loading.batching.slicing import collated_batches, is_plain, plain_batches
from batchloom.loading.devices.transfer import PinnedMemoryTransfer
from batchloom.loading.stages.batch_stage import BatchStage
from batchloom.loading.stages.sample_stage import SampleStage, SampleTask
from batchloom.ranges import Ints, ceil_div
from batchloom.reading.cache import Cache
from batchloom.sampling.draws import Draws
from batchloom.transforms.planning import BatchContext


class JobResult(NamedTuple):
    """A job's batches up to the first that failed, and why it did. With a sample stage, they are its tasks."""

    batches: Any
    error: Exception | None = None


class JobBuilder:
    """Builds the jobs of one pass. Safe from any thread."""

    def __init__(
        self,
        dataset: Dataset,
        cache: Cache,
        sample_stage: SampleStage,
        batch_stage: BatchStage,
        replacer: SampleReplacer | None,
        *,
        threads: int,
        return_index: bool,
        narrow_keys: Collection[str],
    ) -> None:
        self._dataset = dataset
        self._cache = cache
        self._sample_stage = sample_stage
        self._batch_stage = batch_stage
        self._replacer = replacer
        self._threads = threads
        self._return_index = return_index
        self._narrow_keys = narrow_keys  # left in their stored type until a batch is taken

    def build(self, job: Job, concurrent_jobs: int) -> JobResult:
        """An error is returned, not raised, so that the batches before it are still served."""
        if self._replacer is not None:
            job.replaced = np.zeros(len(job.rows), bool)
        try:
            values = self._cache.gather(requests_of(job, self._dataset, self._cache))
            return JobResult(self._batches(job, values, concurrent_jobs))
        except StorageUnavailable as error:
            return JobResult([], error)
        except Exception as error:
            if job.batch_count == 1 and self._replacer is None:
                return JobResult([], error)

        if self._replacer is not None:
            batches, failure = self._replacer.repair(job, partial(self._batches, concurrent_jobs=concurrent_jobs))
            return JobResult(batches, failure)
        return self._build_batch_by_batch(job, concurrent_jobs)

    def _build_batch_by_batch(self, job: Job, concurrent_jobs: int) -> JobResult:
        """After a job has failed, to find the batch that the error belongs to."""
        batches: list[Any] = []
        for single in job.batches():
            try:
                values = self._cache.read_directly(self._dataset._requests(single.rows, single.draws))
                batches += self._batches(single, values, concurrent_jobs)
            except Exception as error:
                return JobResult(batches, error)
        return JobResult(batches)

    def _batches(self, job: Job, values: Samples, concurrent_jobs: int) -> Iterable[Any]:
        """From the values of a job's requests to its batches, or to its tasks for the sample stage."""
        if self._narrow_keys:
            return self._tensors(job, self._dataset._assembled_narrow(values, job.rows, job.draws))

        started = time.perf_counter()
        samples = self._dataset._assembled(values, job.rows, job.draws, self._cache.store)
        self._cache.store.count(gather_seconds=time.perf_counter() - started)

        if self._sample_stage.needed:
            return self._sample_tasks(job, samples)
        if not self._batch_stage.needed:
            return self._tensors(job, samples)
        transfer = self._batch_stage.transfer
        if transfer is not None and not self._batch_stage.has_transforms and is_plain(self._dataset, samples):
            return self._transferred(job, samples, transfer)
        # With transforms, a job is one batch.
        context = self._context(job.rows, job.draws[:], _ragged_keys(samples), concurrent_jobs)
        return [(self._batch_stage.prepare(batch, context), count) for batch, count in self._tensors(job, samples)]

    def _tensors(self, job: Job, samples: Samples) -> Iterator[CountedBatch]:
        slices = job.batch_slices()
        batches: Iterator[Any]
        if is_plain(self._dataset, samples):
            batches = plain_batches(samples, slices, self._narrow_keys)
        else:
            batches = collated_batches(self._dataset, samples, slices)
        if self._return_index:
            index = self._dataset.index_of(job.rows)
            batches = map(with_index, batches, map(index.__getitem__, slices))
        if job.replaced is not None:
            batches = map(with_replaced, batches, map(job.replaced.__getitem__, slices))
        return zip(batches, job.batch_sizes(), strict=True)

    def _transferred(self, job: Job, samples: Samples, transfer: PinnedMemoryTransfer) -> Iterator[CountedBatch]:
        """A whole job goes towards the GPU at once."""
        if self._return_index:
            index = with_index(samples, self._dataset.index_of(job.rows))["index"]
            samples = samples | {"index": index.numpy()}
        sizes = job.batch_sizes()
        return zip(transfer.split_job(samples, sizes), sizes, strict=True)

    def _sample_tasks(self, job: Job, samples: Samples) -> list[SampleTask]:
        """With a sample stage, a job is one batch."""
        index = self._dataset.index_of(job.rows) if self._return_index else None
        if self._sample_stage.dataset is not None:  # the user's own, from which the stage fetches the samples
            items = samples["row"].tolist()
            return [SampleTask(items, job.draws[:], index, rows=job.rows, replaced=job.replaced)]
        items = [one_sample(samples, number) for number in range(len(job.rows))]
        return [SampleTask(items, job.draws[:], index, _ragged_keys(samples), job.rows, job.replaced)]

    def finish_collated(self, batch: Any, task: SampleTask) -> CountedBatch:
        """The steps that are left for a batch that the sample stage has collated."""
        collated_by_us = self._sample_stage.collate_fn is None
        if task.replaced is not None:
            batch = with_replaced(batch, task.replaced)
        if self._dataset._finish_batch is not None and collated_by_us and isinstance(batch, dict):
            batch = as_tensors(self._dataset._finish_batch(batch))
        if self._batch_stage.needed:
            padded_keys = task.ragged if collated_by_us else []
            context = self._context(task.rows, task.draws, padded_keys, concurrent_jobs=1)
            batch = self._batch_stage.prepare(batch, context)
        return batch, len(task.draws)

    def _context(self, rows: Ints | None, draws: Draws, ragged_keys: list[str], concurrent_jobs: int) -> BatchContext:
        """Batches too large to be made side by side share out their samples among the threads instead."""
        dataset = self._dataset
        threads = ceil_div(self._threads, concurrent_jobs)
        describe = partial(_describe_sample, dataset, rows)
        return BatchContext(draws, describe, ragged_keys, dataset.ragged, threads, dataset.pad_values)


def _ragged_keys(samples: Samples) -> list[str]:
    return [key for key, values in samples.items() if values.ndim == 1 and is_ragged(values)]


def _describe_sample(dataset: Dataset, rows: Ints | None, sample: int) -> str:
    """Where a sample of a batch came from, as exactly as is known, for an error."""
    if rows is None or sample >= len(rows):
        return f"sample {sample} of the batch"
    index = int(dataset.index_of(rows[sample : sample + 1])[0])
    try:
        file, group, row = dataset.locate(index)
    except TypeError:  # its samples are not rows of files
        return f"sample {index}"
    if group:
        return f"{file}, group {group!r}, row {row}"
    return f"{file}, row {row}"
