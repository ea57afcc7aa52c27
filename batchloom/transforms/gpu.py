"""Working on a GPU beside the training step, and the operations as torch calls.

Those calls also take the tensors on the host that the kernel cannot, such as ones with a gradient.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from batchloom.kernel.values import float_limits
from batchloom.transforms.ops import Affine, Convert, Crop, Flip, Op, Resample, Transpose, View, dtype_name

# torch cannot index these unsigned types, so their bits are moved as the signed type of the same size.
_SIGNED_DTYPES = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_NCHW_AXES = 4
_RELAXED_CAPTURE_MODE = 2  # CUDA's CU_STREAM_CAPTURE_MODE_RELAXED


@contextlib.contextmanager
def using_gpu(device: torch.device) -> Iterator[None]:
    """Enter this for all CUDA calls, on any thread.

    Otherwise a call may start CUDA on device 0 too. And while any thread captures a CUDA graph, one that allocates or
    waits would fail and spoil the capture, unless it has declared that its work is no part of that.
    """
    exchange_mode = _capture_mode_exchange()
    mode = ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE_MODE))
    with torch.cuda.device(device):
        exchange_mode(mode)  # which leaves the thread's earlier mode in it
        try:
            yield
        finally:
            exchange_mode(mode)


@functools.cache
def _capture_mode_exchange() -> Callable[[Any], object]:
    """The driver's function, which torch does not expose. Without NVIDIA's driver, as on ROCm, it does nothing."""
    try:
        driver = ctypes.PyDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")  # too quick to give up the GIL for
        return driver.cuThreadExchangeStreamCaptureMode
    except (OSError, AttributeError):
        return lambda mode: None


@contextlib.contextmanager
def on_side_stream(device: torch.device) -> Iterator[torch.cuda.Stream]:
    """Use the stream for copies and transforms, so that waiting for them does not mean waiting for the model."""
    with using_gpu(device):
        stream = _side_stream(device)
        with torch.cuda.stream(stream):
            yield stream


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Each device has only one, since torch keeps memory for every stream."""
    return torch.cuda.Stream(device)


@dataclass(eq=False)
class DeferredOps:
    """A field whose last operations are left for the GPU, so that it crosses the bus as it is stored."""

    values: torch.Tensor
    ops: list[Op]


def apply_all(ops: Sequence[Op], values: torch.Tensor, rows: slice = slice(0, None)) -> torch.Tensor:
    """Run operations on the samples `rows` of a batch, which are `values`. They must have one shape at every step."""
    for op in ops:
        values = apply(op, values, rows)
    return values.contiguous()


def apply(op: Op, values: torch.Tensor, rows: slice) -> torch.Tensor:
    """Run one operation on the samples `rows` of a batch. The result may be a view of `values`."""
    shape = op.after.shape(rows.start)
    match op:
        case Crop() | Flip() | Resample(interpolation="nearest") if values.dtype in _SIGNED_DTYPES:
            signed = values.view(_SIGNED_DTYPES[values.dtype])
            return apply(op, signed, rows).view(values.dtype)
        case Crop():
            return _crop(values, op.corners[rows], shape, op.margin)
        case Flip():
            return _flip(values, op.flipped[rows])
        case Resample(interpolation="nearest"):
            return _resize_nearest(values, shape)
        case Resample():
            return _interpolate(values, shape, op.interpolation)
        case Affine():
            return _affine(values, op)
        case Convert():
            return _convert(values, op.after.dtype)
        case Transpose():
            return values.permute(0, *(dim + 1 for dim in op.dims))
        case View():
            return values.reshape(len(values), *shape)
    raise TypeError(f"{type(op).__name__} is not an operation on tensors")


def _nearest_indices(length: int, new_length: int) -> np.ndarray:
    """The old pixel under the centre of each new one. It uses integers, so that no device rounds a tie its own way."""
    doubled_centres = 2 * np.arange(new_length) + 1
    return doubled_centres * length // (2 * new_length)


def _to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def _crop(values: torch.Tensor, corners: np.ndarray, shape: tuple[int, ...], margin: int) -> torch.Tensor:
    if margin:
        values = functional.pad(values, [margin, margin, margin, margin])
    height, width = shape[-2:]
    # A view of every possible box, with the axes (sample, top, left, ..., height, width).
    boxes = values.unfold(-2, height, 1).unfold(-2, width, 1).movedim((-4, -3), (1, 2))

    samples = torch.arange(len(values), device=values.device)
    tops, lefts = _to_device(corners + margin, values.device).unbind(1)
    return boxes[samples, tops, lefts]


def _flip(values: torch.Tensor, flipped: np.ndarray) -> torch.Tensor:
    sample_ndim = values.ndim - 1
    is_flipped = _to_device(flipped, values.device).view([-1] + [1] * sample_ndim)
    return torch.where(is_flipped, values.flip(-1), values)


def _resize_nearest(values: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    rows = _to_device(_nearest_indices(values.shape[-2], shape[-2]), values.device)
    columns = _to_device(_nearest_indices(values.shape[-1], shape[-1]), values.device)
    return values[..., rows[:, None], columns]


def _interpolate(values: torch.Tensor, shape: tuple[int, ...], mode: str) -> torch.Tensor:
    images = values
    if images.ndim != _NCHW_AXES:
        images = images.reshape(len(images), -1, *images.shape[-2:])
    if values.dtype != torch.float64:
        images = images.float()

    images = functional.interpolate(images, shape[-2:], mode=mode, antialias=True)
    if images.is_floating_point() and not values.is_floating_point():
        images = images.round()
    return _convert(images, values.dtype).reshape(len(values), *shape)


def _affine(values: torch.Tensor, op: Affine) -> torch.Tensor:
    offset = _to_device(op.offset, values.device)
    factor = _to_device(op.factor, values.device)
    if not values.is_complex():
        values = values.to(offset.dtype)
    shifted = values - offset
    return shifted.mul_(factor).to(op.after.dtype)


def _convert(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Like `values.to(dtype)`, but numbers beyond an integer type's range stop at its ends instead of wrapping."""
    if values.dtype == dtype or dtype.is_floating_point or torch.bool in (dtype, values.dtype):
        return values.to(dtype)

    limits = torch.iinfo(dtype)
    if values.is_floating_point():
        return values.double().clamp(*float_limits(np.dtype(dtype_name(dtype)))).to(dtype)

    wide = values.long()
    if values.dtype == torch.uint64:  # its upper half has wrapped around to negative numbers
        wide = wide.masked_fill(wide < 0, torch.iinfo(torch.int64).max)
    return wide.clamp(limits.min, limits.max).to(dtype)
