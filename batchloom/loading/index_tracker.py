"""Remembering which samples the batches of a prediction hold."""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise

from batchloom.loading.jobs import Job
from batchloom.ranges import Ints

# Where the length is unknown, Lightning takes a batch before it has predicted the one before.
_DELIVERED_BATCHES_KEPT = 2


class IndexTracker:
    """Gives the samples of a batch, as the dataset numbers them, by the batch's number in the pass.

    A batch is noted when it is planned, and forgotten soon after it is delivered.
    """

    def __init__(self) -> None:
        self._batches: deque[Ints] = deque()
        self._forgotten = 0
        self._delivered = 0

    def add(self, samples: Ints) -> None:
        """Note the samples of the next batch."""
        self._batches.append(samples)

    def track(self, jobs: Iterator[Job]) -> Iterator[Job]:
        """Pass the jobs on, and note the batches of each."""
        for job in jobs:
            self._batches.extend(job.rows[start:stop] for start, stop in pairwise(job.edges))
            yield job

    def note_delivered(self) -> None:
        self._delivered += 1
        if self._delivered - self._forgotten > _DELIVERED_BATCHES_KEPT:
            self._batches.popleft()
            self._forgotten += 1

    def __getitem__(self, batch_index: int) -> Ints:
        if batch_index < self._forgotten:
            raise IndexError(f"Batch {batch_index} was handed over long ago, and its samples are no longer known.")
        return self._batches[batch_index - self._forgotten]
