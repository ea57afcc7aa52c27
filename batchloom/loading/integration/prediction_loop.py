"""Giving Lightning's prediction loop the `batch_indices` that it passes to callbacks."""

import sys
from collections.abc import Callable
from typing import Any

from batchloom.loading.index_tracker import IndexTracker
from batchloom.ranges import Ints

IndexOf = Callable[[Ints], Ints]  # from a dataset's own sample numbers to those that `return_index` gives


class _SeenIndices:
    """Stands in for Lightning's list of the indices in each batch, and works out only those that are asked for."""

    def __init__(self, index_tracker: IndexTracker, index_of: IndexOf) -> None:
        self._index_tracker = index_tracker
        self._index_of = index_of

    def __getitem__(self, batch_index: int) -> list[int]:
        return self._index_of(self._index_tracker[batch_index]).tolist()


def with_seen_indices(batch_sampler: Any, loop: Any, index_tracker: IndexTracker, index_of: IndexOf) -> Any:
    """The batch sampler in Lightning's own wrapper, the only form from which the loop takes `batch_indices`."""
    # Each of Lightning's two packages has such a class, so it is taken from the loop's own module.
    loop_module = sys.modules[loop._get_batch_indices.__module__]
    wrapper = loop_module._IndexBatchSamplerWrapper(batch_sampler)
    wrapper.seen_batch_indices = _SeenIndices(index_tracker, index_of)
    return wrapper
