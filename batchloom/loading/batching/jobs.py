"""Cutting an epoch into jobs. A job is one or more batches that a thread reads in one go."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import sub

import numpy as np

from batchloom.loading.batching.prefetch_budget import PrefetchBudget
from batchloom.ranges import Ints
from batchloom.reading.cache import JobRequests
from batchloom.sampling.draws import Draws
from batchloom.sampling.orders import Order
from batchloom.sampling.sampler import Sampler

_ORDER_RUN = 16384  # positions ordered at a time: a run of 256 costs ten times as much for each


@dataclass(eq=False)
class Job:
    """Consecutive batches of one rank."""

    step: int  # of its first batch
    rows: Ints  # the dataset's numbers of its samples
    draws: Draws
    edges: list[int]  # of its batches among `rows`
    requests: JobRequests | None = None  # once the dataset has been asked
    replaced: np.ndarray | None = None  # with `max_damaged`, whether each sample stands in for a damaged one

    def __str__(self) -> str:
        return f"batch {self.step} of epoch {self.draws.epoch} to be read and transformed"

    @property
    def batch_count(self) -> int:
        return len(self.edges) - 1

    def batch_slices(self) -> list[slice]:
        return list(map(slice, self.edges, self.edges[1:]))

    def batch_sizes(self) -> list[int]:
        return list(map(sub, self.edges[1:], self.edges))

    def batches(self) -> Iterator["Job"]:
        """Each batch as a job of its own."""
        for step, batch in enumerate(self.batch_slices(), self.step):
            rows = self.rows[batch]
            yield Job(step, rows, self.draws[batch], [0, len(rows)])


def jobs_of(
    sampler: Sampler, order: Order, seed: int, epoch: int, position: int, budget: PrefetchBudget
) -> Iterator[Job]:
    """This rank's jobs, from where all ranks have taken `position` samples to the end of the epoch."""
    steps, first_step = sampler.steps(position)
    step_count = len(steps)
    steps_at_a_time = budget.job_batches * max(1, _ORDER_RUN // budget.job_samples)
    for start in range(first_step, step_count, steps_at_a_time):
        stop = min(step_count, start + steps_at_a_time)
        positions, step_edges = steps.positions(start, stop)
        samples = order(positions)
        for first in range(0, stop - start, budget.job_batches):
            edges = step_edges[first : first + budget.job_batches + 1]
            in_job = slice(edges[0], edges[-1])
            draws = Draws(seed, epoch, positions[in_job], sampler.training)
            yield Job(start + first, samples[in_job], draws, (edges - edges[0]).tolist())
