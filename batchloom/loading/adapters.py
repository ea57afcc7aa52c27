"""Users' own torch datasets, seen as ours."""

from typing import Any

import torch.utils.data
from torch.utils.data import IterableDataset

from batchloom.datasets.base import Dataset
from batchloom.datasets.subset import Subset
from batchloom.datasets.torch_dataset import TorchDataset


class OverriddenDataset(TorchDataset):
    """A user's subclass of one of our datasets that makes its own samples. It keeps its order, weights and identity."""

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self.layout = dataset.layout
        self.identity = dataset.identity

    def locate(self, index: int) -> Any:
        return self.dataset.locate(index)

    def units(self, split_by: str) -> Any:
        return self.dataset.units(split_by)

    def close(self) -> None:
        self.dataset.close()


def is_stream(dataset: Any) -> bool:
    indexable = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    return isinstance(dataset, IterableDataset) or not indexable


def adapted(dataset: Any) -> Any:
    """One of our datasets, or an iterable."""
    # A StreamingDataset shards itself. The Loader does that, and can resume, with what it wraps.
    dataset = getattr(dataset, "_unsharded", dataset)
    if isinstance(dataset, Dataset):
        if not _overrides_indexing(type(dataset)):
            return dataset
        own_layout = getattr(dataset, "layout", None)
        return OverriddenDataset(dataset) if own_layout and len(own_layout) == len(dataset) else TorchDataset(dataset)
    if isinstance(dataset, str | bytes | dict) or not (hasattr(dataset, "__len__") or hasattr(dataset, "__iter__")):
        raise ValueError(
            f"{dataset!r:.100} is not a dataset. For files, use HDF5Dataset, NPZDataset or their DataModules."
        )
    return dataset if is_stream(dataset) else TorchDataset(dataset)


def _overrides_indexing(kind: type[Dataset]) -> bool:
    return kind.__getitem__ is not Dataset.__getitem__ or kind.__getitems__ is not Dataset.__getitems__


def fetches_batches(dataset: Any) -> bool:
    """Whether a user's dataset is to be read through its `__getitems__`."""
    for kind in type(dataset).__mro__:
        # torch's own only pass the call on. Sample by sample, each gets a seed of its own.
        if kind is torch.utils.data.Subset:
            return fetches_batches(dataset.dataset)
        if kind is torch.utils.data.StackDataset:
            parts = dataset.datasets
            return any(map(fetches_batches, parts.values() if isinstance(parts, dict) else parts))
        if "__getitems__" in vars(kind):
            return callable(dataset.__getitems__)
        if "__getitem__" in vars(kind):  # a `__getitems__` further up would go round it
            return False
    return False


def users_dataset(dataset: Any) -> Any:
    """The user's dataset behind this one, if any."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset.dataset if isinstance(dataset, TorchDataset) else None
