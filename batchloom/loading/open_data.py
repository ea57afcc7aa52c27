"""A dataset, with everything that has been read from it."""

import warnings
from functools import cached_property
from typing import Any

from batchloom.datasets.base import Dataset
from batchloom.loading.adapters import adapted
from batchloom.loading.caching import CacheSlot
from batchloom.loading.snapshot import Derived, dataset_spec
from batchloom.loading.stages.workers import WorkerSlot


class OpenData:
    """Owns all that is derived from one dataset. Another dataset gets a new one, so nothing stale can reach it.

    Attributes:
        original: The dataset as the user gave it.
        token: Stands for this data in a spec that must not keep its memory alive.
        cache: Keeps decoded data from one pass to the next.
        workers: Keeps the worker processes likewise.
        initial_stream_state: An iterable's state before its first pass, to which each evaluation returns.
        stream_checked: Whether it has been checked that an iterable gives all ranks the same samples.
    """

    def __init__(self, original: Any) -> None:
        self.original = original
        self.token = object()
        self.cache = CacheSlot()
        self.workers = WorkerSlot()
        self.initial_stream_state: Any = None
        self.stream_checked = False
        self._opened: Derived[None] = Derived(spec={"dataset": dataset_spec(original)})
        self._warned: set[str] = set()

    @cached_property
    def dataset(self) -> Any:
        """The dataset as a source reads it: a batchloom `Dataset`, or an iterable."""
        return adapted(self.original)

    def holds(self, dataset: Any) -> bool:
        """Whether this is the very dataset that was opened, and it has not visibly changed since."""
        return self._opened.holds({"dataset": dataset_spec(dataset)})

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=3)

    def release(self) -> None:
        """Free the cache and end the workers."""
        self.cache.drop()
        self.workers.drop()

    def close(self) -> None:
        """Release, and close the files too."""
        self.release()
        dataset = vars(self).get("dataset", self.original)  # not the property, which would adapt it only to close it
        if isinstance(dataset, Dataset):
            dataset.close()
