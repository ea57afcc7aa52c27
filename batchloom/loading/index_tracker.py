"""Which samples the batches of a prediction hold."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from batchloom.loading.jobs import Job
from batchloom.ranges import Ints

_KEPT_BEHIND = 2  # where the length is unknown, Lightning takes a batch before it has predicted the last


class IndexTracker:
    """The dataset's own sample numbers, noted as batches are planned and forgotten soon after they are handed over."""

    def __init__(self) -> None:
        self._batches: deque[Ints] = deque()
        self._first = 0
        self._handed = 0

    def add(self, samples: Ints) -> None:
        self._batches.append(samples)

    def track(self, jobs: Iterator[Job]) -> Iterator[Job]:
        for job in jobs:
            self._batches.extend(job.rows[start:stop] for start, stop in pairwise(job.edges))
            yield job

    def note_handed(self) -> None:
        self._handed += 1
        if self._handed - self._first > _KEPT_BEHIND:
            self._batches.popleft()
            self._first += 1

    def __getitem__(self, batch: int) -> Ints:
        if batch < self._first:
            raise IndexError(f"Batch {batch} was handed over long ago, and its samples are no longer known.")
        return self._batches[batch - self._first]


class _SeenIndices:
    def __init__(self, index_tracker: IndexTracker, index_of: Callable[[Ints], Ints]) -> None:
        self._index_tracker = index_tracker
        self._index_of = index_of

    def __getitem__(self, batch: int) -> list[int]:
        return self._index_of(self._index_tracker[batch]).tolist()


def with_seen_indices(
    batch_sampler: Any, loop: Any, index_tracker: IndexTracker, index_of: Callable[[Ints], Ints]
) -> Any:
    """The batch sampler in the one form from which Lightning's prediction loop takes `batch_indices`."""
    # From the loop's own module, since each of Lightning's two packages has such a class.
    wrapper = sys.modules[loop._get_batch_indices.__module__]._IndexBatchSamplerWrapper(batch_sampler)
    wrapper.seen_batch_indices = _SeenIndices(index_tracker, index_of)
    return wrapper
