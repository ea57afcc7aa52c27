"""The operations on torch tensors, a whole batch at a time and on any device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from batchloom.transforms.ops import Affine, Convert, Crop, Flip, Op, Resample, Transpose, View

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def apply_all(ops: Sequence[Op], values: torch.Tensor, rows: slice = slice(0, None)) -> torch.Tensor:
    """`values` are the samples `rows` of a batch, and have one shape at every step."""
    for op in ops:
        values = apply(op, values, rows)
    return values.contiguous()


def apply(op: Op, values: torch.Tensor, rows: slice) -> torch.Tensor:
    def sent(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(values.device, non_blocking=True)

    shape = op.after.shape(rows.start)
    bits = values.view(_SIGNED[values.dtype]) if values.dtype in _SIGNED else values  # torch cannot index those
    match op:
        case Crop():
            padded = functional.pad(bits, [op.margin] * 4) if op.margin else bits
            windows = padded.unfold(-2, shape[-2], 1).unfold(-2, shape[-1], 1).movedim((-4, -3), (1, 2))
            tops, lefts = sent(op.corners[rows] + op.margin).unbind(1)
            moved = windows[torch.arange(len(values), device=values.device), tops, lefts]
        case Flip():
            moved = torch.where(sent(op.flipped[rows]).view(-1, *[1] * len(shape)), bits.flip(-1), bits)
        case Resample(interpolation="nearest"):
            down, across = (sent(nearest(values.shape[axis], shape[axis])) for axis in (-2, -1))
            moved = bits[..., down[:, None], across]
        case Resample():
            return _blended(values, shape, op.interpolation)
        case Affine():
            offset, factor = sent(op.offset), sent(op.factor)
            result = (values if values.is_complex() else values.to(offset.dtype)) - offset
            return result.mul_(factor).to(op.after.dtype)
        case Convert():
            return _converted(values, op.after.dtype)
        case Transpose():
            return values.permute(0, *(dim + 1 for dim in op.dims))
        case View():
            return values.reshape(len(values), *shape)
        case _:
            raise TypeError(f"{type(op).__name__} is not an operation on tensors")
    return moved.view(values.dtype) if values.dtype in _SIGNED else moved


def nearest(length: int, new_length: int) -> np.ndarray:
    """The old pixel under the centre of each new one. In integers, so that no device rounds a tie its own way."""
    return (2 * np.arange(new_length) + 1) * length // (2 * new_length)


def _blended(values: torch.Tensor, shape: tuple[int, ...], mode: str) -> torch.Tensor:
    images = values if values.ndim == 4 else values.reshape(len(values), -1, *values.shape[-2:])
    if not (values.dtype == torch.uint8 and values.is_cpu) and values.dtype != torch.float64:
        images = images.float()
    images = functional.interpolate(images, shape[-2:], mode=mode, antialias=True)
    if images.is_floating_point() and not values.is_floating_point():
        images = images.round()
    return _converted(images, values.dtype).reshape(len(values), *shape)


def _converted(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if values.dtype == dtype or dtype.is_floating_point or torch.bool in (dtype, values.dtype):
        return values.to(dtype)
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    if values.is_floating_point():
        highest = float(high) if float(high) == high else float(np.nextafter(float(high), 0))
        return values.double().clamp(low, highest).to(dtype)
    wide = values.long()
    if values.dtype == torch.uint64:
        wide = wide.masked_fill(wide < 0, torch.iinfo(torch.int64).max)
    return wide.clamp(low, high).to(dtype)
