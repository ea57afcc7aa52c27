"""Reaching the tensors in a batch, however it nests them in dicts, lists and tuples."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from batchloom.loading.batch_format import Batches
from batchloom.transforms import tensor_ops
from batchloom.transforms.ops import Op


class DeferredOps:
    """A field whose last operations are left for the device, so that it crosses the bus as it is stored."""

    def __init__(self, values: torch.Tensor, ops: list[Op]) -> None:
        self.values = values
        self.ops = ops

    @property
    def nbytes(self) -> int:
        return self.values.nbytes


def map_tensors(batch: Any, function: Callable[[Any], Any]) -> Any:
    """The batch with `function` applied to each dense tensor and each `DeferredOps`.

    A container that has its own `to`, like a PackedSequence, is left as it is.
    """
    if isinstance(batch, torch.Tensor):
        is_dense = batch.layout == torch.strided and not (batch.is_nested or batch.is_quantized)
        return function(batch) if is_dense else batch
    if isinstance(batch, DeferredOps):
        return function(batch)
    if type(batch) is dict:
        return {key: map_tensors(value, function) for key, value in batch.items()}
    if type(batch) in (list, tuple):
        return type(batch)(map_tensors(value, function) for value in batch)
    if hasattr(batch, "_make") and not hasattr(batch, "to"):  # a named tuple
        return batch._make(map_tensors(value, function) for value in batch)
    return batch


def finish_on(device: torch.device, batch: Any) -> Any:
    """Start copying the batch's dense tensors to the device, and run its deferred operations there."""

    def finish(value: torch.Tensor | DeferredOps) -> torch.Tensor:
        if isinstance(value, DeferredOps):
            return tensor_ops.apply_all(value.ops, finish(value.values))
        return value.to(device, non_blocking=True)

    return map_tensors(batch, finish)


def move_batches(batches: Batches, device: torch.device) -> Batches:
    """Move all that has a `to` method to the device, with plain blocking copies, as a Trainer otherwise does."""
    with contextlib.closing(batches):
        for batch, sample_count in batches:
            yield _move(batch, device), sample_count


def _move(batch: Any, device: torch.device) -> Any:
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if type(batch) in (list, tuple):
        return type(batch)(_move(value, device) for value in batch)
    if hasattr(batch, "_make"):  # a named tuple
        return batch._make(_move(value, device) for value in batch)

    if isinstance(batch, dict):
        batch = copy.copy(batch)  # which keeps a subclass
        batch.update({key: _move(value, device) for key, value in batch.items()})
    elif dataclasses.is_dataclass(batch):
        batch = copy.copy(batch)
        for field in dataclasses.fields(batch):
            moved = _move(getattr(batch, field.name), device)
            object.__setattr__(batch, field.name, moved)  # it may be frozen
    return batch
