"""Adapting users' own torch datasets to batchloom's `Dataset`."""

from typing import Any

import torch.utils.data
from torch.utils.data import IterableDataset

from batchloom.datasets.base import Dataset
from batchloom.datasets.wrappers import TorchDataset, without_subsets


class OverriddenDataset(TorchDataset):
    """Adapts a user's subclass of a batchloom dataset that overrides `__getitem__` or `__getitems__`.

    Samples are fetched through the override, but the order, the weights and the identity stay the dataset's own.
    """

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


def adapted(dataset: Any) -> Any:
    """Any map-style dataset as a batchloom `Dataset`. An iterable dataset is returned as it is."""
    # A StreamingDataset shards itself. With the dataset that it wraps, the Loader can do that, and resume too.
    dataset = getattr(dataset, "_unsharded", dataset)
    if isinstance(dataset, Dataset):
        return _respecting_overrides(dataset)

    is_collection = hasattr(dataset, "__len__") or hasattr(dataset, "__iter__")
    if not is_collection or isinstance(dataset, str | bytes | dict):
        raise ValueError(f"{dataset!r:.100} is not a dataset. For files, use ArrayDataset or ArrayDataModule.")
    if isinstance(dataset, list | tuple) and dataset and _is_or_names_dataset(dataset[0]):
        raise ValueError(
            "A list of datasets would be taken for a list of samples. Give one dataset a list of sources, which may "
            "have a `share` each, or join the datasets with torch's ConcatDataset."
        )
    return dataset if _is_stream(dataset) else TorchDataset(dataset)


def _is_or_names_dataset(item: object) -> bool:
    candidate = item.get("path") if isinstance(item, dict) else item
    return isinstance(candidate, Dataset | torch.utils.data.Dataset)


def _respecting_overrides(dataset: Dataset) -> Dataset:
    """The dataset itself, unless it is of a subclass that makes its own samples, which reading in bulk would bypass."""
    cls = type(dataset)
    if cls.__getitem__ is Dataset.__getitem__ and cls.__getitems__ is Dataset.__getitems__:
        return dataset
    layout = getattr(dataset, "layout", None)
    if layout and len(layout) == len(dataset):
        return OverriddenDataset(dataset)
    return TorchDataset(dataset)


def _is_stream(dataset: Any) -> bool:
    is_indexable = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    return isinstance(dataset, IterableDataset) or not is_indexable


def fetches_batches(dataset: Any) -> bool:
    """Whether a user's dataset is to be read a batch at a time, through its `__getitems__`."""
    for cls in type(dataset).__mro__:
        # torch's own wrappers have one only to pass the call on. Read singly, each sample gets a seed of its own.
        if cls is torch.utils.data.Subset:
            return fetches_batches(dataset.dataset)
        if cls is torch.utils.data.StackDataset:
            parts = dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets
            return any(fetches_batches(part) for part in parts)

        if "__getitems__" in vars(cls):
            return callable(dataset.__getitems__)
        if "__getitem__" in vars(cls):  # a base class's `__getitems__` would bypass this override
            return False
    return False


def users_dataset(dataset: Any) -> Any:
    """The user's own dataset that this one adapts, or None."""
    whole = without_subsets(dataset)
    return whole.dataset if isinstance(whole, TorchDataset) else None
