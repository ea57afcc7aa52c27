"""Taking DALI's outputs over as torch tensors. DALI may reuse its own buffers, so they are copied."""

import ctypes
import functools
from typing import Any

import torch
from nvidia.dali import tensors, types

DALI_TYPES = {
    getattr(torch, name): getattr(types.DALIDataType, "FLOAT" if name == "float32" else name.upper())
    for name in "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64".split()  # noqa: SIM905
}
_TORCH_TYPES = {theirs: ours for ours, theirs in DALI_TYPES.items()}


@functools.cache
def _copy_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def flat_copy(output: Any, device_id: int | None) -> torch.Tensor:
    """All values of a finished pipeline output, end to end. On a GPU they are ready for the current stream."""
    dtype, count = _TORCH_TYPES[output.dtype], sum(torch.Size(shape).numel() for shape in output.shape())
    if not isinstance(output, tensors.TensorListGPU):
        flat = torch.empty(count, dtype=dtype)
        if count:
            output.copy_to_external(ctypes.c_void_p(flat.data_ptr()))
        return flat
    # On a stream of its own, so that waiting for the copy is not waiting for the training step.
    stream = _copy_stream(device_id)
    with torch.cuda.stream(stream):
        flat = torch.empty(count, dtype=dtype, device=stream.device)
    output.copy_to_external(ctypes.c_void_p(flat.data_ptr()), ctypes.c_void_p(stream.cuda_stream), non_blocking=False)
    flat.record_stream(torch.cuda.current_stream(stream.device))
    return flat


def copied(output: Any, device_id: int | None, stacked: bool) -> torch.Tensor | list[torch.Tensor]:
    flat, shapes = flat_copy(output, device_id), [torch.Size(shape) for shape in output.shape()]
    if stacked:
        return flat.view((len(shapes), *shapes[0]))
    parts = flat.split([shape.numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
