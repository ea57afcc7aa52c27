"""Reserving room in the cache for the jobs to come, so that their chunks are decoded before they are built."""

from collections.abc import Sequence

from batchloom.datasets.base import Dataset
from batchloom.loading.batching.jobs import Job
from batchloom.loading.batching.prefetch import Load
from batchloom.loading.batching.prefetch_budget import PrefetchBudget
from batchloom.reading.cache import Cache, JobRequests

_MOST_JOBS_AHEAD = 1024  # enough to reach a block ahead in every lane
_PLANNED_SAMPLE_BYTES = 1024  # of the limit for each sample that is planned ahead, which takes about a sixteenth of it
_SPANS_A_THREAD = 2  # one that it is loading, and one to go on with


def requests_of(job: Job, dataset: Dataset, cache: Cache) -> JobRequests:
    """What a job reads. The dataset is asked only once, since its `request` may use up random draws."""
    if job.requests is None:
        job.requests = cache.prepare(dataset._requests(job.rows, job.draws), job.rows)
    return job.requests


class CacheReservations:
    """The prefetcher's `Reservations`. It asks the dataset what each job needs, and the cache for room."""

    def __init__(self, dataset: Dataset, cache: Cache, budget: PrefetchBudget, threads: int) -> None:
        self._dataset = dataset
        self._cache = cache
        self._threads = threads
        self._job_bytes = budget.job_bytes
        by_memory = cache.access.limit // (_PLANNED_SAMPLE_BYTES * budget.job_samples)
        self._most_jobs = min(_MOST_JOBS_AHEAD, by_memory)

    @property
    def horizon(self) -> int:
        """So many jobs use up a span in every lane, and keep all threads loading."""
        spans = self._cache.access.lanes + _SPANS_A_THREAD * self._threads
        return min(self._most_jobs, spans * self._cache.span_bytes // self._job_bytes)

    def reserve(self, job: Job, urgent: bool) -> Sequence[Load] | None:
        try:
            requests = requests_of(job, self._dataset, self._cache)
        except Exception:  # it comes again when the job is built, after the batches before it
            job.draws = job.draws[:]  # from their first call again
            return None
        return self._cache.reserve(requests, urgent, self._job_bytes, self._threads)

    def release(self) -> None:
        self._cache.release()
