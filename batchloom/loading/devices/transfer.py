"""Bringing batches to their device. For CUDA there are two ways, both on a stream beside the training step's.

Arrays go a job of many batches at a time, with their built-in transforms, and the caller only takes the pieces:

    reader thread   gather into pinned memory, start the copy and the transforms, wait for them, split
    model's stream  step k, step k+1, ...

A batch that was padded, or that users' code has made, goes one step ahead:

    reader thread   pin k+1
    side stream              copy k+1, transform k+1, event
    model's stream  step k ..........................  wait for the event, step k+1

torch's allocators keep the buffers alive: a pinned one is not reused before the copies from it have finished, and
one on the device not before each stream that `record_stream` named has passed the point where it was freed.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch

from batchloom.loading.batch_format import Batches, as_tensors, split_tensor
from batchloom.loading.devices.destination import Destination
from batchloom.loading.devices.nested import DeferredOps, finish_on, map_tensors
from batchloom.loading.devices.pinned import PinnedBuffers

Item = TypeVar("Item")


class PinnedMemoryTransfer:
    """Leaves batches on the host, in pinned memory, from which the CUDA device `device` copies fast."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.buffers = PinnedBuffers(device)

    def pin(self, batch: Any) -> Any:
        """The batch with its dense tensors in pinned memory. Safe from any thread."""

        def pin_field(value: torch.Tensor | DeferredOps) -> Any:
            if isinstance(value, DeferredOps):
                return DeferredOps(pin_field(value.values), value.ops)
            return self.buffers.pinned(value)

        return map_tensors(batch, pin_field)

    def send_job(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """Transfer a job's arrays whole, and run what operations were left for the device. Safe from any thread."""
        return self.pin(as_tensors(dict(columns)))

    def split_job(self, columns: Mapping[str, Any], sizes: list[int]) -> list[Any]:
        """Transfer a job's arrays, and cut them into batches of these sizes. Safe from any thread."""
        return _split(self.send_job(columns), sizes, dict)

    def deliver(self, batches: Batches, made_on_device: bool) -> Batches:
        """Finish the transfer of what `pin` or `split_job` gave, on the thread that iterates.

        `made_on_device` says that reader threads may have started kernels, which go to the default stream.
        """
        return batches


class _BatchOnDevice(dict[str, torch.Tensor]):
    """Marks a batch whose copy to the device has finished."""


class DeviceTransfer(PinnedMemoryTransfer):
    """Copies batches from pinned memory on to the CUDA device."""

    def send_job(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        pinned = super().send_job(columns)
        side_stream = _side_stream(self.device)
        with torch.cuda.device(self.device), torch.cuda.stream(side_stream):
            sent = finish_on(self.device, pinned)
            finished = side_stream.record_event(torch.cuda.Event(blocking=True))  # so that waiting does not spin a core
        finished.synchronize()
        return sent

    def split_job(self, columns: Mapping[str, Any], sizes: list[int]) -> list[Any]:
        return _split(self.send_job(columns), sizes, _BatchOnDevice)

    def deliver(self, batches: Batches, made_on_device: bool) -> Batches:
        with contextlib.closing(batches):
            sent = (self._send(batch, sample_count) for batch, sample_count in batches)
            for batch, sample_count, ready in _one_ahead(sent):
                yield self._receive(batch, ready, made_on_device), sample_count

    def _send(self, batch: Any, sample_count: int) -> tuple[Any, int, torch.cuda.Event | None]:
        """Start a batch's copy and operations on the side stream. The event, if any, marks their end."""
        if type(batch) is _BatchOnDevice:
            return dict(batch), sample_count, None
        side_stream = _side_stream(self.device)
        with torch.cuda.stream(side_stream):
            batch = finish_on(self.device, batch)
            ready = side_stream.record_event()
        return batch, sample_count, ready

    def _receive(self, batch: Any, ready: torch.cuda.Event | None, made_on_device: bool) -> Any:
        """Make the model's stream wait for the batch, and tell the allocator that this stream uses its memory."""
        model_stream = torch.cuda.current_stream(self.device)
        if ready is not None:
            model_stream.wait_event(ready)
        if made_on_device:
            model_stream.wait_stream(torch.cuda.default_stream(self.device))

        def record_use(tensor: torch.Tensor) -> torch.Tensor:
            tensor.record_stream(model_stream)
            return tensor

        return map_tensors(batch, record_use)


def transfer_for(destination: Destination) -> PinnedMemoryTransfer | None:
    """The transfer that serves this destination, or None if no CUDA device is involved."""
    if destination.gpu is None:
        return None
    if destination.on_gpu:
        return DeviceTransfer(destination.gpu)
    return PinnedMemoryTransfer(destination.gpu)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The stream for copies and transforms. Each device has only one, since torch keeps memory for every stream."""
    return torch.cuda.Stream(device)


def _split(columns: Mapping[str, torch.Tensor], sizes: list[int], batch_type: type[dict[str, Any]]) -> list[Any]:
    """Cut the columns into batches of these sizes, without copying."""
    pieces_by_column = [split_tensor(column, sizes) for column in columns.values()]
    pieces_by_batch = zip(*pieces_by_column, strict=True)
    return [batch_type(zip(columns, pieces, strict=True)) for pieces in pieces_by_batch]


def _one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Yield each item only once the next has been made. An error still comes after the items before it."""
    waiting: list[Item] = []
    try:
        for item in items:
            waiting.append(item)
            if len(waiting) > 1:
                yield waiting.pop(0)
    except Exception:
        yield from waiting
        raise
    yield from waiting
