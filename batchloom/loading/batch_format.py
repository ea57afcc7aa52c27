"""The form of a batch: its tensors, the keys that options add to it, and `as_tuple`."""

from collections.abc import Generator, Mapping
from typing import Any

import numpy as np
import torch

from batchloom.errors import listed
from batchloom.ranges import Ints

CountedBatch = tuple[Any, int]  # a batch, and the number of samples in it
Batches = Generator[CountedBatch, None, None]


def as_tensors(value: Any) -> Any:
    """Wrap each NumPy array as a tensor, also within dicts and lists. Nothing is copied."""
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    if isinstance(value, dict):
        return {key: as_tensors(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_tensors(item) for item in value]
    return value


def with_index(batch: Any, index: Ints) -> Any:
    """The batch with the index of each sample, for the option `return_index`."""
    return _with_extra(batch, "index", index, "return_index")


def with_replaced(batch: Any, replaced: np.ndarray) -> Any:
    """The batch with a flag for each sample that stands in for a damaged one, for the option `max_damaged`."""
    return _with_extra(batch, "replaced", replaced, "max_damaged")


def _with_extra(batch: Any, key: str, values: np.ndarray, option: str) -> Any:
    """A mapping gets the values under `key`. Any other batch becomes a tuple that ends with them."""
    tensor = torch.tensor(values)
    if isinstance(batch, Mapping):
        if key in batch:
            raise ValueError(f"{option} adds {key!r}, which is also a field. Rename it in `fields`.")
        return {**batch, key: tensor}
    if isinstance(batch, tuple | list):
        return (*batch, tensor)
    return batch, tensor


def as_tuple(batch: Any, keys: list[str], may_lack_targets: bool) -> tuple[Any, ...]:
    """The batch's values under these keys. With `may_lack_targets`, all but one may be absent, and give None."""
    if not isinstance(batch, Mapping):
        raise ValueError(f"as_tuple picks keys from a dict, but batches are {type(batch).__name__}. Remove it.")

    missing = [key for key in keys if key not in batch]
    if missing and (not may_lack_targets or len(missing) == len(keys)):
        raise ValueError(f"as_tuple names {listed(missing)}, but batches have {listed(batch)}.")
    return tuple(batch.get(key) for key in keys)
