"""Bringing batches to their device. For CUDA there are two ways, both on a stream beside the training step's.

Plain arrays go a job of many batches at a time, and the caller only takes the pieces:

    reader thread   gather into pinned memory, start the copy, wait for it, split
    model's stream  step k, step k+1, ...

Any other batch goes one step ahead. So transforms, which may enlarge it, keep only two in the GPU's memory:

    reader thread   pin k+1
    side stream              copy k+1, transform k+1, event
    model's stream  step k ..........................  wait for the event, step k+1

torch's allocators keep the buffers alive: a pinned one is not reused before the copies from it have finished, and
one on the device not before each stream that `record_stream` named has passed the point where it was freed.
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from batchloom.loading.devices.pinned import PinnedBuffers
from batchloom.transforms import tensor_ops
from batchloom.transforms.ops import Op

Item = TypeVar("Item")
Batches = Generator[tuple[Any, int], None, None]  # each with the number of its samples


class DeferredOps:
    """A field whose last operations wait for the device, so that it crosses the bus as it is stored."""

    def __init__(self, values: torch.Tensor, ops: list[Op]) -> None:
        self.values = values
        self.ops = ops

    @property
    def nbytes(self) -> int:
        return self.values.nbytes


class _Arrived(dict[str, torch.Tensor]):
    """A batch whose copy to the device has finished."""


def _each(batch: Any, function: Callable[[Any], Any]) -> Any:
    """Maps dense tensors and `DeferredOps`s. What has its own `to`, like a PackedSequence, is left as it is."""
    if isinstance(batch, torch.Tensor):
        is_dense = batch.layout == torch.strided and not (batch.is_nested or batch.is_quantized)
        return function(batch) if is_dense else batch
    if isinstance(batch, DeferredOps):
        return function(batch)
    if type(batch) is dict:
        return {key: _each(value, function) for key, value in batch.items()}
    if type(batch) in (list, tuple) or (hasattr(batch, "_make") and not hasattr(batch, "to")):
        return getattr(batch, "_make", type(batch))(_each(value, function) for value in batch)
    return batch


def finished_on(device: torch.device, batch: Any) -> Any:
    def finish(value: torch.Tensor | DeferredOps) -> torch.Tensor:
        if isinstance(value, DeferredOps):
            return tensor_ops.apply_all(value.ops, finish(value.values))
        return value.to(device, non_blocking=True)

    return _each(batch, finish)


def moved(batch: Any, device: torch.device) -> Any:
    """A plain, blocking move of all that has a `to`, for where no Trainer sees to the rest."""
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if type(batch) in (list, tuple) or hasattr(batch, "_make"):
        return getattr(batch, "_make", type(batch))(moved(value, device) for value in batch)
    if isinstance(batch, dict):
        batch = copy.copy(batch)
        batch.update({key: moved(value, device) for key, value in batch.items()})
    elif dataclasses.is_dataclass(batch):
        batch = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(batch, field.name, moved(getattr(batch, field.name), device))  # it may be frozen
    return batch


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


def _split(columns: Mapping[str, torch.Tensor], sizes: list[int]) -> Iterator[Iterator[tuple[str, torch.Tensor]]]:
    """Each batch's items. Ordinary views would share one version counter, so that to autograd, changing one batch
    in place would change them all."""
    pieces = [column.unsafe_split_with_sizes(sizes) for column in columns.values()]
    return (zip(columns, tensors, strict=True) for tensors in zip(*pieces, strict=True))


class PinnedMemoryTransfer:
    """Leaves batches on the host, in memory from which this CUDA device copies fast."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.buffers = PinnedBuffers(device)

    def pinned(self, batch: Any) -> Any:
        def pin(value: torch.Tensor | DeferredOps) -> Any:
            if isinstance(value, DeferredOps):
                return DeferredOps(pin(value.values), value.ops)
            return self.buffers.pinned(value)

        return _each(batch, pin)

    def split_job(self, arrays: Mapping[str, np.ndarray], sizes: list[int]) -> list[Any]:
        """The batches, of these sizes, of a job's arrays. Safe from any thread."""
        return list(map(dict, _split(self._pinned_columns(arrays), sizes)))

    def _pinned_columns(self, arrays: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
        return {key: self.buffers.pinned(torch.from_numpy(array)) for key, array in arrays.items()}

    def deliver(self, batches: Batches, made_on_device: bool) -> Batches:
        return batches


class DeviceTransfer(PinnedMemoryTransfer):
    """Brings batches to a CUDA device."""

    def split_job(self, arrays: Mapping[str, np.ndarray], sizes: list[int]) -> list[Any]:
        pinned = self._pinned_columns(arrays)
        side = _side_stream(self.device)
        with torch.cuda.device(self.device), torch.cuda.stream(side):
            columns = finished_on(self.device, pinned)
            copied = side.record_event(torch.cuda.Event(blocking=True))  # so that waiting does not spin on a core
        copied.synchronize()
        return list(map(_Arrived, _split(columns, sizes)))

    def deliver(self, batches: Batches, made_on_device: bool) -> Batches:
        """`made_on_device` says that reader threads may have started kernels, which go to the default stream."""
        with contextlib.closing(batches):
            for batch, count, ready in one_ahead(self._send(batch, count) for batch, count in batches):
                yield self._receive(batch, ready, made_on_device), count

    def _send(self, batch: Any, count: int) -> tuple[Any, int, torch.cuda.Event | None]:
        if type(batch) is _Arrived:
            return dict(batch), count, None
        side = _side_stream(self.device)
        with torch.cuda.stream(side):
            return finished_on(self.device, batch), count, side.record_event()

    def _receive(self, batch: Any, ready: torch.cuda.Event | None, made_on_device: bool) -> Any:
        stream = torch.cuda.current_stream(self.device)
        if ready is not None:
            stream.wait_event(ready)
        if made_on_device:
            stream.wait_stream(torch.cuda.default_stream(self.device))

        def claim(tensor: torch.Tensor) -> torch.Tensor:
            tensor.record_stream(stream)
            return tensor

        return _each(batch, claim)
