"""Cutting an epoch into jobs of one or more batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from batchloom.ranges import Ints
from batchloom.reading.cache import JobRequests
from batchloom.sampling.draws import Draws
from batchloom.sampling.orders import Order
from batchloom.sampling.steps import Steps

_ORDER_RUN = 16384  # positions ordered at a time: a run of 256 costs ten times as much for each


@dataclass(eq=False)
class Job:
    step: int
    rows: Ints
    draws: Draws
    edges: list[int]  # of its batches among `rows`
    demand: JobRequests | None = None  # once its rows have been requested
    replaced: np.ndarray | None = None  # with `max_damaged`, whether each sample stands in for a damaged one

    def __str__(self) -> str:
        return f"batch {self.step} of epoch {self.draws.epoch} to be read and transformed"

    def batches(self) -> Iterator["Job"]:
        for step, (start, stop) in enumerate(pairwise(self.edges), self.step):
            yield Job(step, self.rows[start:stop], self.draws[start:stop], [0, stop - start])


def jobs_of(
    steps: Steps,
    first: int,
    order: Order,
    batch_rows: int,
    together: int,
    seed: int,
    epoch: int,
    training: bool,
) -> Iterator[Job]:
    """Jobs of `together` batches, from step `first` on."""
    total, stretch = len(steps), together * max(1, _ORDER_RUN // (together * batch_rows))
    for start in range(first, total, stretch):
        positions, edges = steps.positions(start, min(total, start + stretch))
        rows, bounds = order(positions), edges.tolist()
        for at in range(0, len(bounds) - 1, together):
            own = bounds[at : at + together + 1]
            part = slice(own[0], own[-1])
            draws = Draws(seed, epoch, positions[part], training)
            yield Job(start + at, rows[part], draws, [edge - own[0] for edge in own])
