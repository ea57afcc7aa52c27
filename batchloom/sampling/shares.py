"""Epochs that take a set share of their samples from each source."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from batchloom.kernel.order import permute
from batchloom.ranges import Ints, edges_of, ints
from batchloom.sampling import frozen
from batchloom.sampling.runs import Runs


def quotas(shares: Sequence[float], total: int) -> list[int]:
    """Whole numbers that sum to `total`. The largest remainders are rounded up, and of equal ones the first."""
    exact = [Fraction(repr(share)) for share in shares]  # 0.3 as it was written, not as it is stored
    scale = total / sum(exact)
    counts = [math.floor(share * scale) for share in exact]
    by_remainder = sorted(range(len(exact)), key=lambda source: counts[source] - exact[source] * scale)
    for source in by_remainder[: total - sum(counts)]:
        counts[source] += 1
    return counts


def turn_of(samples: int, quota: int, epoch: int, key: int) -> Runs:
    """The samples of a source that this epoch uses once more than the others.

    They stand in a ring, in an order that follows from `key`, and each epoch goes on where the last one stopped. So
    none is used again before all have been. The ring is of short runs of neighbours, which share chunks.

        5 samples in the ring 3 0 4 1 2, quota 2:  epoch 0: 3 0   epoch 1: 4 1   epoch 2: 2 3
    """
    count = min(samples, frozen.RUNS_IN_A_RING)
    edges = ints([run * samples // count for run in range(count + 1)])
    order = permute(np.arange(count), count, key)
    ring_starts = np.empty(count, np.int64)
    ring_starts[order] = edges_of(np.diff(edges)[order])[:-1]
    start = epoch * quota % samples
    stop = start + quota % samples

    def below(place: int) -> Ints:
        """For each run, its first sample that is not before this place in the ring."""
        return np.clip(edges[:-1] + place - ring_starts, edges[:-1], edges[1:])

    # In each run: what the turn takes after it has wrapped around, then what it takes before.
    firsts = np.column_stack([edges[:-1], below(start)]).ravel()
    stops = np.column_stack([below(stop - samples), below(stop)]).ravel()
    return Runs(firsts, stops - firsts)
