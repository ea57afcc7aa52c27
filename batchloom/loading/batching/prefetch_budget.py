"""How large the jobs of a pass are, and how many are prefetched, within the memory that the cache leaves."""

from batchloom.loading.batching.allocator import reuse_freed_memory
from batchloom.sampling.sampler import Sampler
from batchloom.sizes import MIB

# After a gather the CPU's caches are cold, so the Python around a job holds the GIL for about 0.3 ms.
_JOB_BYTES = 16 * MIB
_NARROW_JOB_BYTES = 64 * MIB  # of tokens as int64, of which a job gathers only an eighth or a quarter
_LEAST_JOB_BYTES = 2 * MIB  # in a short epoch, where larger ones would leave threads idle
_JOBS_FOR_EACH_THREAD = 3  # at least, in a short epoch, so that the threads finish at about the same time
_JOB_SAMPLES = 2**15  # of tiny samples, whose numbers and draws would outweigh their values
_LEAST_PREFETCH_SHARE = 16  # one part in so many of the limit, however much of it the cache takes
_SPARE_JOBS = 2  # beyond one a thread, so that a thread finds a job while the oldest is still being built
_ARRAYS_A_JOB = 4  # roughly: as gathered, as assembled, and their temporaries


class PrefetchBudget:
    """The size of one pass's jobs.

    Args:
        batch_samples: Of this rank's largest batch.
        batch_bytes: Its size.
        cache_bytes: The most that the cache will hold.
        prefetch: The option: the most batches to make ahead.
        joins_batches: Whether a job may be several batches, which saves work for each.
        widens_late: Whether jobs keep tokens in their stored type. They count as widened all the same.
    """

    def __init__(
        self,
        sampler: Sampler,
        *,
        batch_samples: int,
        batch_bytes: int,
        cache_bytes: int,
        threads: int,
        prefetch: int | None,
        joins_batches: bool,
        widens_late: bool,
    ) -> None:
        self._room = max(sampler.limit // _LEAST_PREFETCH_SHARE, sampler.limit - cache_bytes)
        self._most_jobs = threads + _SPARE_JOBS
        self._most_job_bytes = _NARROW_JOB_BYTES if widens_late else _JOB_BYTES

        self.job_batches = 1
        if joins_batches:
            epoch_bytes = sampler.length // sampler.step_size * batch_bytes
            by_bytes = self._wanted_job_bytes(epoch_bytes, threads) // batch_bytes
            by_samples = _JOB_SAMPLES // batch_samples
            self.job_batches = max(1, min(by_bytes, by_samples))
        if prefetch is not None:
            self.job_batches = max(1, min(self.job_batches, prefetch // self._most_jobs))
            self._most_jobs = prefetch // self.job_batches

        self.job_samples = self.job_batches * batch_samples
        self.job_bytes = self.job_batches * batch_bytes

    def _wanted_job_bytes(self, epoch_bytes: int, threads: int) -> int:
        for_short_epochs = max(_LEAST_JOB_BYTES, epoch_bytes // (_JOBS_FOR_EACH_THREAD * max(1, threads)))
        for_the_room = self._room // (self._most_jobs + 1)
        return min(self._most_job_bytes, for_short_epochs, for_the_room)

    def window(self, job_bytes: int) -> int:
        """How many jobs of this size to build ahead. One more is with the caller."""
        return max(1, min(self._most_jobs, self._room // job_bytes - 1))

    def prepare_allocator(self) -> None:
        """Have the allocator keep what the jobs free, for the jobs after them."""
        in_flight_bytes = _ARRAYS_A_JOB * (self._most_jobs + 1) * self.job_bytes
        reuse_freed_memory(min(self._room // 2, in_flight_bytes))
