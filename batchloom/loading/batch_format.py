"""The form of a batch: tensors, and the keys that options add to it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from batchloom.ranges import Ints

CountedBatch = tuple[Any, int]  # a batch, and the number of samples in it


def as_tensors(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    if isinstance(value, dict):
        return {key: as_tensors(item) for key, item in value.items()}
    return [as_tensors(item) for item in value] if isinstance(value, list) else value


def with_index(batch: Any, index: Ints) -> Any:
    if isinstance(batch, Mapping):
        if "index" in batch:
            raise ValueError("return_index adds 'index', which is also a field. Rename it in `fields`.")
        return {**batch, "index": torch.tensor(index)}
    return (*batch, torch.tensor(index)) if isinstance(batch, tuple | list) else (batch, torch.tensor(index))


def with_replaced(batch: Any, replaced: np.ndarray) -> Any:
    marks = torch.tensor(replaced)
    if not isinstance(batch, Mapping):
        return (*batch, marks) if isinstance(batch, tuple | list) else (batch, marks)
    if "replaced" in batch:
        raise ValueError("max_damaged adds 'replaced', which is also a field. Rename it in `fields`.")
    return {**batch, "replaced": marks}
