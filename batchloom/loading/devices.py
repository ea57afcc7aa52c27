"""Where batches go, and bringing them there.

For CUDA there are two ways, both from pinned (page-locked) memory and on a stream beside the training step's. Arrays go
a job of many batches at a time, with their built-in transforms, and the caller only takes the pieces:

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
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from batchloom.buffers import Buffers
from batchloom.loading.batch_format import Batches, as_tensors, is_strided, map_values, split_tensor
from batchloom.transforms.gpu import DeferredOps, apply_all, on_side_stream, using_gpu
from batchloom.transforms.ops import dtype_name

Item = TypeVar("Item")

_HOST = torch.device("cpu")
_TENSOR_KINDS = "biufc"  # the kinds of NumPy dtype that a tensor can hold: booleans and numbers
_DTYPES_FOR_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}  # in place of those that it lacks


@dataclass(frozen=True)
class Destination:
    """Where a loader puts its batches. Choosing one does not start CUDA, which would break ranks that are forked later.

    Attributes:
        device: Their device. It is None if neither the option nor a Trainer names one; they then stay on the host.
        gpu: The CUDA device that memory is pinned for, if there is such a device. Batches may still stay on the host,
            for others to copy.
        moves_all: Whether the loader also moves what is not a strided tensor, which is otherwise left to the Trainer.
    """

    device: torch.device | None = None
    gpu: torch.device | None = None
    moves_all: bool = False


def check_device(device: object) -> None:
    """Raise unless this is a valid value of the `device` option."""
    if isinstance(device, str | torch.device):
        with contextlib.suppress(RuntimeError):
            if device == "auto" or torch.device(device):
                return
    raise ValueError(f"device={device!r} is not valid. Give 'auto', 'cpu', or a device like 'cuda:0'.")


def destination_of(option: str, trainer_device: torch.device | None, hooks_want_host: bool) -> Destination:
    """The destination for a value of the `device` option. `trainer_device` is None unless a Trainer is running."""
    if option != "auto" and torch.device(option).type != "cpu":
        device = torch.device(option)
        _check_is_there(device)
        return Destination(device, _if_cuda(device), moves_all=True)
    if trainer_device is None:  # host batches are pinned for the GPU that they are likely to be copied to
        return Destination() if option == "auto" else Destination(_HOST, torch.device("cuda"))
    stays_on_host = option != "auto" or hooks_want_host
    return Destination(_HOST if stays_on_host else trainer_device, _if_cuda(trainer_device))


def _if_cuda(device: torch.device) -> torch.device | None:
    return device if device.type == "cuda" else None


def _check_is_there(device: torch.device) -> None:
    if device.type not in ("cuda", "mps"):
        return
    count = torch.get_device_module(device.type).device_count()
    if (device.index or 0) >= count:
        raise ValueError(
            f"device={str(device)!r} is not there: torch finds {count} {device.type.upper()} devices. "
            "Set device='auto'."
        )


def _allocate(size: int, device: torch.device) -> torch.Tensor:
    with using_gpu(device):
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


class PinnedBuffers(Buffers):
    """Lends pinned memory to NumPy, and recognises it when it comes back in a tensor. Safe from any thread.

    torch's allocator knows a block only by the tensor's storage, which `torch.from_numpy` loses, or by its first
    address, which a slice loses. So whatever is copied must be, or be a view of, a tensor from `pinned`.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        # The blocks that are in use, by address. Each array's `base` is the tensor that owns the memory.
        self._lent: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Like `np.empty`, in pinned memory if the array can become a tensor."""
        size = math.prod(shape) * dtype.itemsize
        if size == 0 or dtype.kind not in _TENSOR_KINDS:
            return np.empty(shape, dtype)
        block = _allocate(size, self._device)
        memory = block.numpy()
        self._lent[block.data_ptr()] = memory
        return memory.view(dtype).reshape(shape)

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same values in pinned memory: in place if they fill a lent block, or else as a copy.

        `Tensor.pin_memory` would not do. It keeps the strides, and so raises for an expanded tensor. It also passes
        on a user's own pinned buffer, which they may refill while the copy is under way.
        """
        if not tensor.is_cpu or tensor.numel() == 0:
            return tensor

        # Only for its strides: the tensor's own if they are dense, as with channels last, or else the nearest such.
        dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor)
        memory = self._lent.get(tensor.data_ptr())
        fills_block = memory is not None and memory.nbytes == tensor.nbytes and dense.stride() == tensor.stride()
        is_plain = not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
        if fills_block and is_plain:
            assert memory is not None and isinstance(memory.base, torch.Tensor)
            return _view_like(memory.base, dense)

        block = _allocate(tensor.nbytes, self._device)
        return _view_like(block, dense).copy_(tensor)


def _view_like(block: torch.Tensor, template: torch.Tensor) -> torch.Tensor:
    """A block of bytes, seen with the dtype, shape and strides of `template`."""
    return block.view(template.dtype).as_strided(template.shape, template.stride())


class PinnedMemoryTransfer:
    """Leaves batches on the host, in pinned memory, from which the CUDA device `device` copies fast."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.buffers = PinnedBuffers(device)

    def pin(self, batch: Any) -> Any:
        """The batch with its strided tensors in pinned memory. Safe from any thread."""
        return map_values(self._pinned, batch)

    def _pinned(self, value: Any) -> Any:
        if isinstance(value, DeferredOps):
            return DeferredOps(self._pinned(value.values), value.ops)
        return self.buffers.pinned(value) if is_strided(value) else value

    def send_job(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """Transfer a job's arrays whole, and run what operations were left for the device. Safe from any thread."""
        return self.pin(as_tensors(columns))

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
        with on_side_stream(self.device) as stream:
            sent = map_values(self._copied, pinned)
            finished = stream.record_event(torch.cuda.Event(blocking=True))  # so that waiting does not spin a core
            finished.synchronize()
        return sent

    def split_job(self, columns: Mapping[str, Any], sizes: list[int]) -> list[Any]:
        return _split(self.send_job(columns), sizes, _BatchOnDevice)

    def deliver(self, batches: Batches, made_on_device: bool) -> Batches:
        with contextlib.closing(batches):
            sent = (self._send(batch, sample_count) for batch, sample_count in batches)
            for batch, sample_count, ready in _one_ahead(sent):
                yield self._receive(batch, ready, made_on_device), sample_count

    def _copied(self, value: Any) -> Any:
        """Start a strided tensor's copy to the device, and any operations that were left for it."""
        if isinstance(value, DeferredOps):
            return apply_all(value.ops, self._copied(value.values))
        return value.to(self.device, non_blocking=True) if is_strided(value) else value

    def _send(self, batch: Any, sample_count: int) -> tuple[Any, int, torch.cuda.Event | None]:
        """Start a batch's copy and operations on the side stream. The event, if any, marks their end."""
        if type(batch) is _BatchOnDevice:
            return dict(batch), sample_count, None
        with on_side_stream(self.device) as stream:
            batch = map_values(self._copied, batch)
            return batch, sample_count, stream.record_event()

    def _receive(self, batch: Any, ready: torch.cuda.Event | None, made_on_device: bool) -> Any:
        """Make the model's stream wait for the batch, and tell the allocator that this stream uses its memory."""
        model_stream = torch.cuda.current_stream(self.device)
        if ready is not None:
            model_stream.wait_event(ready)
        if made_on_device:
            model_stream.wait_stream(torch.cuda.default_stream(self.device))

        def record_use(value: Any) -> Any:
            if is_strided(value):
                value.record_stream(model_stream)
            return value

        return map_values(record_use, batch)


def transfer_for(destination: Destination) -> PinnedMemoryTransfer | None:
    """The transfer that serves a destination, or None if no CUDA device is involved. This starts CUDA.

    Call it on the thread that iterates: a bare "cuda" could mean another device on each thread.
    """
    gpu = destination.gpu
    copies = destination.device == gpu
    if gpu is None or not (copies or torch.cuda.is_available()):
        return None
    if gpu.index is None:
        gpu = torch.device("cuda", torch.cuda.current_device())
    return DeviceTransfer(gpu) if copies else PinnedMemoryTransfer(gpu)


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


def finish_batches(batches: Batches, destination: Destination) -> Batches:
    """Do what no CUDA transfer does: give values types that the device has, and move all that no Trainer will."""
    device = destination.device
    if device is not None and device.type == "mps":
        batches = _mapped(_narrowed_for_mps, batches)
    if destination.moves_all:
        batches = _mapped(partial(_moved, device), batches)
    return batches


def _mapped(function: Callable[[Any], Any], batches: Batches) -> Batches:
    with contextlib.closing(batches):
        for batch, sample_count in batches:
            yield map_values(function, batch, into_classes=True), sample_count


def _moved(device: torch.device | None, value: Any) -> Any:
    return value.to(device) if callable(getattr(value, "to", None)) else value


def _narrowed_for_mps(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.dtype not in _DTYPES_FOR_MPS:
        return value
    narrow = _DTYPES_FOR_MPS[value.dtype]
    warnings.warn(
        f"MPS has no {dtype_name(value.dtype)}, so batches come as {dtype_name(narrow)}. Where that loses digits, as "
        "with timestamps, Normalize the field. Otherwise Cast it, which ends this warning.",
        stacklevel=1,
    )
    return value.to(narrow)
