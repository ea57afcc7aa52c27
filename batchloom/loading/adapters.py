"""Users' own torch datasets, seen as ours."""

from typing import Any

from torch.utils.data import IterableDataset

from batchloom.datasets.base import Dataset
from batchloom.datasets.subset import Subset
from batchloom.datasets.torch_dataset import TorchDataset


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def adapted(dataset: Any) -> Any:
    """One of our datasets, or an iterable."""
    # A StreamingDataset shards itself. The Loader does that, and can resume, with what it wraps.
    dataset = getattr(dataset, "_unsharded", dataset)
    if isinstance(dataset, Dataset):
        return dataset
    if isinstance(dataset, str | bytes | dict) or not (hasattr(dataset, "__len__") or hasattr(dataset, "__iter__")):
        raise ValueError(
            f"{dataset!r:.100} is not a dataset. For files, use HDF5Dataset, NPZDataset or their DataModules."
        )
    return dataset if is_stream(dataset) else TorchDataset(dataset)


def users_dataset(dataset: Dataset) -> Any:
    """The user's dataset behind this one, if any."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset.dataset if isinstance(dataset, TorchDataset) else None
