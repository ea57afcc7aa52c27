"""A dataset, with everything that has been read or measured from it."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from batchloom.datasets.base import Dataset
from batchloom.loading.adapters import adapted
from batchloom.loading.caching import CacheSlot
from batchloom.loading.snapshot import dataset_snapshot
from batchloom.transforms.values import Statistics


@dataclass
class Measurement:
    """What one `Normalize` has measured, and all that the numbers depend on besides the data."""

    recipe: list[Any]  # the per-sample functions, the transforms before it, and itself
    snapshot: Any  # of the recipe
    attributes: list[dict[str, Any]]  # of the user's objects in the recipe, and of their dataset
    statistics: Statistics


class OpenData:
    """The one owner of what is derived from a dataset. Other data gets a new one, so nothing old can reach it."""

    def __init__(self, given: Any) -> None:
        self.original = given
        self.cache = CacheSlot()
        self.measurements: list[Measurement] = []
        self.stream_start: Any = None  # an iterable's state before its first pass, to which evaluation returns
        self.stream_checked = False  # whether all ranks were seen to get the same stream
        self._snapshot = dataset_snapshot(given)
        self._warnings: set[str] = set()

    @cached_property
    def dataset(self) -> Any:
        """One of our datasets, or an iterable."""
        return adapted(self.original)

    def holds(self, given: Any) -> bool:
        return dataset_snapshot(given) == self._snapshot

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warnings.warn(message, stacklevel=3)

    def close(self) -> None:
        """Free the memory and the files. What was measured stays."""
        self.cache.drop()
        dataset = vars(self).get("dataset", self.original)
        if isinstance(dataset, Dataset):
            dataset.close()
