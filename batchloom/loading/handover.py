"""Bringing batches to a CUDA device one step ahead, on a stream beside the training step's.

    reader thread   pin k+1
    side stream              copy k+1, transform k+1, event
    model's stream  step k ..........................  wait for the event, step k+1

torch's allocators keep the buffers alive: a pinned one is not reused before the copies from it have finished, and
one on the device not before each stream that `record_stream` named has passed the point where it was freed.
"""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from batchloom.transforms import tensor_ops
from batchloom.transforms.ops import Op

Item = TypeVar("Item")


class Deferred:
    """A field whose last operations wait for the device, so that it crosses the bus as it is stored."""

    def __init__(self, values: torch.Tensor, ops: list[Op]) -> None:
        self.values, self.ops = values, ops

    @property
    def nbytes(self) -> int:
        return self.values.nbytes


def _each(batch: Any, function: Callable[[Any], Any]) -> Any:
    """Maps dense tensors and `Deferred`s. What has its own `to`, like a PackedSequence, is left to Lightning."""
    if isinstance(batch, Deferred) or (isinstance(batch, torch.Tensor) and batch.layout == torch.strided):
        return function(batch)
    if type(batch) is dict:
        return {key: _each(value, function) for key, value in batch.items()}
    if type(batch) in (list, tuple) or (hasattr(batch, "_make") and not hasattr(batch, "to")):
        return getattr(batch, "_make", type(batch))(_each(value, function) for value in batch)
    return batch


def finished_on(device: torch.device, batch: Any) -> Any:
    def finish(value: torch.Tensor | Deferred) -> torch.Tensor:
        if isinstance(value, Deferred):
            return tensor_ops.apply_all(value.ops, finish(value.values))
        return value.to(device, non_blocking=True)

    return _each(batch, finish)


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Yields each item once the next is made. An error still comes after the items before it."""
    held: list[Item] = []
    try:
        for item in items:
            held.append(item)
            if len(held) > 1:
                yield held.pop(0)
    except Exception:
        yield from held
        raise
    yield from held


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since torch keeps a pool of memory for every stream."""
    return torch.cuda.Stream(device)


@dataclass
class Handover:
    device: torch.device

    def pinned(self, batch: Any) -> Any:
        def pin(value: torch.Tensor | Deferred) -> Any:
            if isinstance(value, Deferred):
                return Deferred(pin(value.values), value.ops)
            return value.pin_memory() if value.is_cpu else value

        return _each(batch, pin)

    def deliver(self, batches: Generator[tuple[Any, int], None, None]) -> Generator[tuple[Any, int], None, None]:
        with contextlib.closing(batches):
            for batch, count, ready in one_ahead(self._send(batch, count) for batch, count in batches):
                yield self._receive(batch, ready), count

    def _send(self, batch: Any, count: int) -> tuple[Any, int, torch.cuda.Event]:
        side = _side_stream(self.device)
        with torch.cuda.stream(side):
            return finished_on(self.device, batch), count, side.record_event()

    def _receive(self, batch: Any, ready: torch.cuda.Event) -> Any:
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(ready)
        stream.wait_stream(torch.cuda.default_stream(self.device))  # where a reader thread's own kernels went

        def claim(tensor: torch.Tensor) -> torch.Tensor:
            tensor.record_stream(stream)
            return tensor

        return _each(batch, claim)
