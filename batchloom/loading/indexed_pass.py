"""One pass over a map-style dataset: its order is cut into jobs, threads build them, and batches come in order."""

import contextlib
import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from batchloom.datasets.arrays.row_locator import NamedLocation
from batchloom.datasets.base import Dataset, Values, checked_assemble, checked_request, passed_through
from batchloom.datasets.collation import Samples, collate_samples, ragged_keys
from batchloom.errors import StorageUnavailable
from batchloom.loading.batch_format import (
    Batches,
    CountedBatch,
    as_arrays,
    as_tensors,
    bytes_of,
    is_dense,
    sliced_batches,
    split_column,
    with_extras,
)
from batchloom.loading.batch_source import EpochPass
from batchloom.loading.jobs import Job, JobSizes, jobs_of, jobs_to_keep_ahead
from batchloom.loading.prefetch import Load, Prefetcher
from batchloom.loading.sample_replacer import SampleReplacer
from batchloom.loading.stages.sample_stage import SampleJob
from batchloom.ranges import Ints, ceil_div
from batchloom.reading.cache import JobRequests
from batchloom.sampling.blocks import Shuffle
from batchloom.sizes import MIB
from batchloom.storage.parallel import IN_FLIGHT
from batchloom.transforms.planning import BatchContext

if TYPE_CHECKING:
    from batchloom.loading.indexed_source import IndexedSource

_MOST_JOBS_PLANNED = 1024  # enough to reach a block ahead in every lane
_PLANNED_SAMPLE_BYTES = 1024  # of the limit for each sample that is planned ahead, which takes about a sixteenth of it
_SPANS_A_THREAD = 2  # one that it is loading, and one to go on with
_MOST_REUSED_BYTES = 31 * MIB  # glibc adapts to no more than 32 MiB


class _Built(NamedTuple):
    """A job's batches up to the first that failed, and why it did. For the sample stage, they are `SampleJob`s."""

    batches: Iterable[Any]
    error: Exception | None = None


class _Made(NamedTuple):
    """A job's samples before they are cut into batches."""

    samples: dict[str, Any]
    is_transformed: bool  # by the leading built-in transforms
    threads: int  # that may work on it


class IndexedPass:
    """The caller's thread cuts jobs and reserves room in the cache for them. Reader threads load and build them."""

    def __init__(self, source: "IndexedSource", shuffle: Shuffle, epoch: int) -> None:
        self._dataset = dataset = source.dataset
        self._sampler = sampler = source.sampler
        self._config = config = source.config
        self._sample_stage = sample_stage = source.sample_stage
        self._batch_stage = source.batch_stage
        self._shuffle = shuffle
        self._epoch = epoch
        self._order = sampler.order(shuffle, config.seed, epoch)
        self._cache = cache = source.data.cache.cache_for(dataset, sampler, shuffle)
        plan = cache.plan
        self._pixels = source.data.cache.pixels_for(plan)
        self._totals_before = cache.store.totals()

        self._transforms_jobs = not (sample_stage.needed or dataset.finishes_batches)
        keys = self._batch_stage.keys_read_in_place if self._transforms_jobs else []
        self._read_in_place = [key for key in keys if isinstance(key, str) and passed_through(dataset, key)]
        folded = self._transforms_jobs and self._batch_stage.transforms_jobs_on_host and self._read_in_place == keys
        self._replacer = None
        if source.max_damaged:
            self._replacer = SampleReplacer(dataset, cache, self._order, sampler.length, source.max_damaged)

        # A user's torch dataset has nothing to read: the sample stage fetches its samples.
        self._threads = config.threads if sample_stage.dataset is None else 0
        # Until `finish_batch` has run, samples may have the padding of other batches, which users' code must not see.
        shows_unfinished = sample_stage.needed and dataset.finishes_batches
        runs_on_demand = not config.threads and self._batch_stage.runs_users_code and not sample_stage.needed
        starts_slowly = any(group.starts_slowly for group in plan.groups)
        is_measured = sample_stage.needed or self._batch_stage.has_transforms or starts_slowly
        joins_batches = dataset.read_together and not shows_unfinished and not runs_on_demand
        jobs_read_files = plan.heap_bytes > 0 or any(group.policy == "direct" for group in plan.groups)
        room = plan.batch_room(source.data.cache.held_by_others())
        only_copies = joins_batches and not (is_measured or jobs_read_files)
        self._jobs_ahead = jobs_to_keep_ahead(self._threads, room, only_copies)
        self._sizes = JobSizes(
            sampler,
            sample_bytes=dataset.layout.sample_bytes + plan.hidden_sample_bytes,
            room=room,
            threads=sample_stage.parallelism if sample_stage.needed else self._threads,
            jobs_ahead=self._jobs_ahead + sample_stage.jobs_ahead,
            prefetch=config.options.prefetch,
            joins_batches=joins_batches,
            folded=folded,
            cost=source.batch_cost if is_measured else None,
        )

        if self._threads and any(group.distant for group in plan.groups):
            cache.store.limit_decoders(self._threads)
            self._threads += IN_FLIGHT  # these only wait for the network
        self._prefetcher: Prefetcher[Job, _Built] = Prefetcher(self._threads, config.options.timeout)

    def work(self) -> Counter[str]:
        """What this pass has read so far. A cache outlives its passes, so that is what its totals have gained."""
        return self._cache.store.totals() - self._totals_before

    # On the caller's thread

    def batches(self, epoch_pass: EpochPass) -> Batches:
        """This rank's batches, from the start of the pass on."""
        sampler = self._sampler
        jobs = jobs_of(sampler, self._order, self._config.seed, self._epoch, epoch_pass.start.position, self._sizes)
        if epoch_pass.samples is not None:
            jobs = _noting_samples(jobs, epoch_pass)

        _reuse_freed_memory(self._sizes.room // max(2, self._config.threads))
        # Per-sample code copies what it gets, so that gains nothing from pinned memory.
        pinned = None if self._sample_stage.needed else self._batch_stage.pinned_buffers
        spare_buffers = self._jobs_ahead * max(1, len(self._cache.plan.groups))
        reporting = self._cache.store.seek_points.reporting_to(self._prefetcher.check_in)
        with self._cache.opened(spare_buffers, pinned), reporting:
            if self._shuffle.kind == "blocks":
                lane_ends = sampler.own_lane_ends(self._shuffle)
                self._cache.expect_last(self._order(lane_ends), self._sizes.job_batches * self._sizes.batch_samples)
            with contextlib.closing(self._in_order(jobs)) as built:
                yield from self._through_sample_stage(built) if self._sample_stage.needed else built

    def _in_order(self, jobs: Iterator[Job]) -> Generator[Any, None, None]:
        """The batches of all jobs. A job's error is raised after the batches that came before it."""
        results = self._prefetcher.run(jobs, self._build, self._window, reservations=self)
        try:
            for batches, error in results:
                yield from batches
                del batches  # so that their memory can serve the next job
                if error is not None:
                    raise error
        finally:
            results.close()
            if self._prefetcher.stuck:
                self._cache.abandon()

    def _through_sample_stage(self, sample_jobs: Iterator[SampleJob]) -> Iterator[CountedBatch]:
        """Have per-sample code collate the batches, and do the steps that are left for each."""
        collated_by_us = self._sample_stage.collate_fn is None
        with contextlib.closing(self._sample_stage.run(sample_jobs, self._sizes)) as collated:
            for batch, sample_job, part in collated:
                if self._dataset.finishes_batches and collated_by_us and isinstance(batch, dict):
                    batch = as_tensors(self._dataset.finish_batch(as_arrays(batch)))
                batch = with_extras(batch, as_tensors(self._extras(sample_job.job, part)))
                if self._batch_stage.needed:
                    padded_keys = sample_job.ragged if collated_by_us else []
                    context = self._context(sample_job.job, part, padded_keys, self._config.threads)
                    batch = self._batch_stage.prepare(batch, context)
                yield batch, part.stop - part.start

    # What the prefetcher asks, also on the caller's thread

    def _window(self) -> int:
        return self._sizes.window(self._jobs_ahead)

    def horizon(self) -> int:
        """So many batches use up a span in every lane, and keep all threads loading."""
        cache = self._cache
        sizes = self._sizes
        if not cache.span_bytes or not sizes.settled:
            return 0
        spans = cache.access.lanes + _SPANS_A_THREAD * self._threads
        by_memory = cache.access.limit // (_PLANNED_SAMPLE_BYTES * sizes.batch_samples)
        return min(_MOST_JOBS_PLANNED * sizes.job_batches, by_memory, spans * cache.span_bytes // sizes.read_bytes)

    def reserve(self, job: Job, urgent: bool) -> Sequence[Load] | None:
        try:
            requests = self._requests(job)
        except Exception:  # it comes again when the job is built, after the batches before it
            job.draws = job.draws[:]  # from their first call again
            return None
        return self._cache.reserve(requests, urgent, len(job) * self._sizes.read_bytes, self._threads)

    def release(self) -> None:
        self._cache.release()

    def _requests(self, job: Job) -> JobRequests:
        """What a job reads. The dataset is asked only once, since its `request` may use up random draws."""
        if job.requests is None:
            job.requests = self._cache.prepare(checked_request(self._dataset, job.rows, job.draws), job.rows)
        return job.requests

    # On any thread

    def _build(self, job: Job) -> _Built:
        """Gather a job's values, and make its batches. An error is returned, to be raised at the batch it spoils."""
        started = time.perf_counter()
        try:
            made = self._made(job, self._cache.gather(self._requests(job), self._read_in_place))
            batches = self._cut(job, made)
        except Exception as error:
            if isinstance(error, StorageUnavailable) or (len(job) == 1 and self._replacer is None):
                return _Built([], error)
            return self._build_singly(job.batches())
        if self._sample_stage.needed:
            return _Built(batches)

        made_bytes = bytes_of(made.samples)
        if not self._is_only_cut(made):
            prepared = []
            try:
                for batch in batches:
                    prepared.append(batch)
                    self._prefetcher.note_progress()
            except Exception as error:
                if self._replacer is None:
                    return _Built(prepared, error)
                rest = self._build_singly(job.batches()[len(prepared) :])
                return _Built(chain(prepared, rest.batches), rest.error)
            batches = prepared
            made_bytes = max(made_bytes, bytes_of(prepared))
        if self._sizes.cost is not None:
            self._sizes.cost.record(len(job), made_bytes, time.perf_counter() - started)
        return _Built(batches)

    def _build_singly(self, jobs: list[Job]) -> _Built:
        """Make the batches of a failed job one by one, to repair them or to find the one that the error belongs to."""
        batches: list[Iterable[Any]] = []
        try:
            for job in jobs:
                if self._replacer is not None:
                    batches.append(self._replacer.repair(job, self._batches))
                else:
                    values = self._cache.read_directly(checked_request(self._dataset, job.rows, job.draws))
                    batches.append(list(self._batches(job, values)))
                self._prefetcher.note_progress()
        except Exception as error:
            return _Built(chain(*batches), error)
        return _Built(chain(*batches))

    def _batches(self, job: Job, values: Samples) -> Iterable[Any]:
        """From the values of a job's requests to its batches."""
        return self._cut(job, self._made(job, values))

    def _made(self, job: Job, values: Samples) -> _Made:
        """Assemble a job's samples, and transform them as far as that can be done for all at once."""
        started = time.perf_counter()
        samples = checked_assemble(self._dataset, Values(values, self._cache), job.rows, job.draws)
        self._cache.store.count(gather_seconds=time.perf_counter() - started)

        # Jobs too large to be made side by side share out their samples among the threads instead.
        threads = 1
        is_transformed = False
        if self._batch_stage.has_transforms:
            threads = ceil_div(self._config.threads, max(1, self._window() // len(job)))
            if self._transforms_jobs:
                context = self._context(job, slice(None), [], threads)
                samples, is_transformed = self._batch_stage.transform_job(samples, context)
        return _Made(samples, is_transformed, threads)

    def _is_only_cut(self, made: _Made) -> bool:
        """Whether a job's batches are views of its columns, with no work of their own."""
        if self._dataset.finishes_batches or self._batch_stage.has_transforms_left(made.is_transformed):
            return False
        return all(map(is_dense, made.samples.values()))

    def _cut(self, job: Job, made: _Made) -> Iterable[Any]:
        """A job's batches. What work is left for each is done only as the result is iterated."""
        samples = made.samples
        if self._sample_stage.needed:
            return [SampleJob(job, samples, ragged_keys(samples))]

        batch_stage = self._batch_stage
        slices = job.batch_slices()
        sizes = job.batch_sizes()
        batches: Iterable[Any]
        if self._dataset.finishes_batches or not all(map(is_dense, samples.values())):
            pieces = zip(*(split_column(column, slices) for column in samples.values()), strict=True)
            batches = (
                self._collated(job, dict(zip(samples, piece, strict=True)), part)
                for piece, part in zip(pieces, slices, strict=True)
            )
        else:
            samples = with_extras(samples, self._extras(job, slice(None)))
            if batch_stage.transfer is not None and self._is_only_cut(made):
                return zip(batch_stage.transfer.split_job(samples, sizes), sizes, strict=True)
            batches = sliced_batches(samples, slices)

        if batch_stage.needed and not self._is_only_cut(made):
            padded_keys = ragged_keys({key: column for key, column in samples.items() if not is_dense(column)})
            contexts = (self._context(job, part, padded_keys, made.threads, made.is_transformed) for part in slices)
            batches = map(batch_stage.prepare, batches, contexts)
        return zip(batches, sizes, strict=True)

    def _collated(self, job: Job, samples: Samples, part: slice) -> Any:
        """A batch that is no mere slice: it needs padding or finishing, or holds something other than numbers."""
        dataset = self._dataset
        batch = collate_samples(samples, dataset.ragged, dataset.pad_values)
        if dataset.finishes_batches:
            batch = dataset.finish_batch(batch)
        return as_tensors(with_extras(batch, self._extras(job, part)))

    def _extras(self, job: Job, part: slice) -> Samples:
        """What `return_index` and `max_damaged` add for some of a job's samples, as new arrays."""
        extras = {}
        rows = job.rows[part]
        if self._config.options.return_index:
            extras["index"] = np.array(self._dataset.index_of(rows))
        if self._replacer is not None:
            extras["replaced"] = np.zeros(len(rows), bool) if job.replaced is None else job.replaced[part].copy()
        return extras

    def _context(
        self, job: Job, part: slice, padded_keys: list[str], threads: int, job_transformed: bool = False
    ) -> BatchContext:
        dataset = self._dataset
        return BatchContext(
            draws=job.draws[part],
            locate=partial(_describe_sample, dataset, job.rows[part]),
            padded=padded_keys,
            ragged=dataset.ragged,
            threads=threads,
            pad_values=dataset.pad_values,
            buffers=self._batch_stage.pinned_buffers or self._cache.buffers,
            job_transformed=job_transformed,
            pixels=self._pixels,
        )


def _describe_sample(dataset: Dataset, rows: Ints, sample: int) -> str:
    """Where a sample of a batch came from, as exactly as is known, for an error."""
    if sample >= len(rows):
        return f"sample {sample} of the batch"
    index = int(dataset.index_of(rows[sample : sample + 1])[0])
    try:
        file, group, row = location = dataset.locate(index)
    except TypeError:  # its samples are not rows of files
        return f"sample {index}"
    if isinstance(location, NamedLocation):
        return f"{file}, sample {location.name!r} (row {row})"
    if group:
        return f"{file}, group {group!r}, row {row}"
    return f"{file}, row {row}"


def _reuse_freed_memory(size: int) -> None:
    """Let the allocator keep about twice `size` of freed memory for reuse, which it does for each thread.

    Otherwise each job's arrays are new pages, and the faults cost more than the gather. glibc raises its
    thresholds to the largest block that it has seen freed, so freeing one, never touched, is all it takes.
    """
    np.empty(min(size, _MOST_REUSED_BYTES), np.uint8)


def _noting_samples(jobs: Iterator[Job], epoch_pass: EpochPass) -> Iterator[Job]:
    for job in jobs:
        for start, stop in pairwise(job.edges):
            epoch_pass.note_samples(job.rows[start:stop])
        yield job
