"""Jobs: cutting a pass into runs of batches that are made in one go, and how large those runs are."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from operator import sub

import numpy as np

from batchloom.ranges import Ints, ceil_div
from batchloom.reading.cache import JobRequests
from batchloom.sampling.draws import Draws
from batchloom.sampling.orders import Order
from batchloom.sampling.sampler import Sampler
from batchloom.sizes import MIB

_ORDER_RUN = 16384  # positions ordered at a time: a run of 256 costs ten times as much for each

# After a gather the CPU's caches are cold, so the Python around a job holds the GIL for about 0.3 ms.
_JOB_BYTES = 16 * MIB
_FOLDED_JOB_BYTES = 96 * MIB  # planning transforms takes a millisecond or more, and nothing is read twice
_JOB_SAMPLES = 2**17  # of tiny samples, so that the first batch does not wait for more
_NUMBERS_BYTES = 24  # for each sample of a job: its position, its number and its row
_JOB_SECONDS = 0.1  # so that threads finish an epoch together

# A short epoch is cut finer, so that no thread idles, but not into jobs that mostly wait for the GIL. The more
# threads take turns at that, the larger the least job.
_JOBS_FOR_EACH_THREAD = 3
_THREADS_FOR_FULL_JOBS = 16
_LEAST_JOB_SECONDS_A_THREAD = 0.0025

_SPARE_JOBS = 2  # beyond one a thread, so that a thread finds a job while the oldest is still being built
_LEAST_COPYING_THREADS = 2

_MOST_GROWTH = 8  # a job is at most so many times what has been measured, which may not have been typical


@dataclass(eq=False)
class Job:
    """Consecutive batches of one rank."""

    step: int  # of its first batch
    rows: Ints  # the dataset's numbers of its samples
    draws: Draws
    edges: list[int]  # of its batches among `rows`
    requests: JobRequests | None = None  # once the dataset has been asked
    replaced: np.ndarray | None = None  # whether each sample stands in for a damaged one, if any may

    def __len__(self) -> int:
        """The number of batches."""
        return len(self.edges) - 1

    def __str__(self) -> str:
        last_step = self.step + len(self) - 1
        batches = f"batch {self.step}" if len(self) == 1 else f"batches {self.step} to {last_step}"
        return f"{batches} of epoch {self.draws.epoch} to be read and transformed"

    def batch_slices(self) -> list[slice]:
        return list(map(slice, self.edges, self.edges[1:]))

    def batch_sizes(self) -> list[int]:
        return list(map(sub, self.edges[1:], self.edges))

    def batches(self) -> list["Job"]:
        """Each batch as a job of its own."""
        numbered = enumerate(self.batch_slices(), self.step)
        return [Job(step, self.rows[part], self.draws[part], [0, part.stop - part.start]) for step, part in numbered]


class BatchCost:
    """What making a batch has been measured to take. Safe from any thread.

    Attributes:
        nbytes: The size of a batch in the job whose batches were largest, or None before any is known.
        seconds: The time that `batches` batches took. Both sums halve with each new job, so they follow a change.
    """

    def __init__(self) -> None:
        self.nbytes: int | None = None
        self.seconds = 0.0
        self.batches = 0.0
        self._lock = threading.Lock()

    def record(self, batches: int, nbytes: int, seconds: float) -> None:
        with self._lock:
            self.seconds = self.seconds / 2 + seconds
            self.batches = self.batches / 2 + batches
            self.nbytes = max(self.nbytes or 0, nbytes // batches)

    def batches_in(self, seconds: float) -> int:
        """How many batches take up to so long. It is a power of two, so that jobs keep their size and reuse memory."""
        batches = int(seconds * self.batches / max(self.seconds, 1e-9))
        return _power_of_two_up_to(batches)


class JobSizes:
    """How many batches a job has, and how many are made ahead, within the memory that the cache leaves.

    Where transforms, users' code or a first reading may enlarge batches or be slow, the sizes follow a `BatchCost`. A
    pass then starts with a single batch, unless the cost is known from an earlier one.

    Args:
        sample_bytes: The size of a sample as it is read.
        room: The bytes for batches that are made ahead.
        threads: How many threads or workers make batches side by side.
        jobs_ahead: How many jobs keep all of them busy.
        prefetch: The option: the most batches to make ahead.
        joins_batches: Whether a job may be several batches.
        folded: Whether the kernel takes samples from the cache through all their transforms.
        cost: None where batches are only read.
    """

    def __init__(
        self,
        sampler: Sampler,
        *,
        sample_bytes: int,
        room: int,
        threads: int,
        jobs_ahead: int,
        prefetch: int | None,
        joins_batches: bool,
        folded: bool,
        cost: BatchCost | None,
    ) -> None:
        self.cost = cost
        self.batch_samples = min(sampler.length, ceil_div(sampler.step_size, sampler.world_size))
        self.read_bytes = max(1, self.batch_samples * sample_bytes)  # of a batch
        self.room = room
        self._jobs_ahead = jobs_ahead
        self._prefetch = prefetch
        self._share_of_epoch = ceil_div(sampler.length, sampler.step_size * _JOBS_FOR_EACH_THREAD * max(1, threads))

        jobs_in_memory = jobs_ahead + 1  # one is with the caller
        full_bytes = _FOLDED_JOB_BYTES if folded else _JOB_BYTES
        self._most_bytes = min(full_bytes, self.room // jobs_in_memory)
        self._least_bytes = full_bytes * threads // _THREADS_FOR_FULL_JOBS
        self._least_seconds = threads * _LEAST_JOB_SECONDS_A_THREAD
        self._most_batches = max(1, _JOB_SAMPLES // self.batch_samples) if joins_batches else 1
        if prefetch is not None:
            self._most_batches = max(1, min(self._most_batches, prefetch // jobs_in_memory))

    @property
    def job_batches(self) -> int:
        """The batches of the next job."""
        return min(self._wanted_batches(), self._trusted_batches())

    @property
    def settled(self) -> bool:
        """Whether jobs have stopped growing. Until then, to plan far ahead would make many that are too small."""
        return self._is_known() and self._wanted_batches() <= self._trusted_batches()

    def window(self, jobs: int) -> int:
        """How many batches to make ahead in a stage that takes `jobs` of the `jobs_ahead`."""
        if not self._is_known():
            return 1
        job_batches = self.job_batches
        batches_in_room = self.room // self._batch_bytes() - job_batches
        wanted = jobs * job_batches
        if self._prefetch is not None:  # the rest of the job that the caller holds is ahead too
            wanted = self._prefetch - (self._most_batches - 1)
        return max(1, min(wanted, batches_in_room * jobs // self._jobs_ahead))

    def _is_known(self) -> bool:
        return self.cost is None or self.cost.nbytes is not None

    def _batch_bytes(self) -> int:
        made_bytes = None if self.cost is None else self.cost.nbytes
        return max(self.read_bytes, made_bytes or 0) + self.batch_samples * _NUMBERS_BYTES

    def _wanted_batches(self) -> int:
        batch_bytes = self._batch_bytes()
        most = min(self._most_batches, self._most_bytes // batch_bytes)
        least = self._least_bytes // batch_bytes
        if self.cost is not None:
            most = min(most, self.cost.batches_in(_JOB_SECONDS))
            least = min(least, self.cost.batches_in(self._least_seconds))
        return max(1, min(most, max(least, self._share_of_epoch)))

    def _trusted_batches(self) -> int:
        if self.cost is None:
            return self._most_batches
        if not self._is_known():
            return 1
        return _power_of_two_up_to(int(_MOST_GROWTH * self.cost.batches))


def jobs_to_keep_ahead(threads: int, room: int, only_copies: bool) -> int:
    """How many jobs keep the threads busy.

    Where jobs only copy rows that loads have decoded, a few of full size are faster than a small one for each thread,
    since each holds the GIL for as long.
    """
    if only_copies:
        full_jobs = room // _JOB_BYTES - 1  # one more is with the caller
        threads = min(threads, max(_LEAST_COPYING_THREADS, full_jobs - _SPARE_JOBS))
    return threads + _SPARE_JOBS


def jobs_of(sampler: Sampler, order: Order, seed: int, epoch: int, position: int, sizes: JobSizes) -> Iterator[Job]:
    """This rank's jobs, from where all ranks have taken `position` samples to the end of the epoch."""
    steps, step = sampler.steps(position)
    step_count = len(steps)
    run_start = run_stop = step  # the steps that have been ordered
    while step < step_count:
        job_batches = sizes.job_batches
        stop = min(step_count, step + job_batches)
        if stop > run_stop:
            jobs_in_run = max(1, _ORDER_RUN // (job_batches * sizes.batch_samples))
            run_start = step
            run_stop = min(step_count, step + jobs_in_run * job_batches)
            positions, run_edges = steps.positions(run_start, run_stop)
            samples = order(positions)

        edges = run_edges[step - run_start : stop - run_start + 1]
        in_job = slice(edges[0], edges[-1])
        draws = Draws(seed, epoch, positions[in_job], sampler.training)
        yield Job(step, samples[in_job], draws, (edges - edges[0]).tolist())
        step = stop


def _power_of_two_up_to(number: int) -> int:
    return 1 << (max(1, number).bit_length() - 1)
