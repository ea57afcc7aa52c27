"""Copying DALI's outputs to torch tensors. They cannot be shared, because DALI may reuse its buffers."""

import ctypes
import functools
from typing import Any

import torch
from nvidia.dali import tensors
from nvidia.dali.types import DALIDataType

DALI_DTYPES = {
    torch.bool: DALIDataType.BOOL,
    torch.uint8: DALIDataType.UINT8,
    torch.uint16: DALIDataType.UINT16,
    torch.uint32: DALIDataType.UINT32,
    torch.uint64: DALIDataType.UINT64,
    torch.int8: DALIDataType.INT8,
    torch.int16: DALIDataType.INT16,
    torch.int32: DALIDataType.INT32,
    torch.int64: DALIDataType.INT64,
    torch.float16: DALIDataType.FLOAT16,
    torch.float32: DALIDataType.FLOAT,
    torch.float64: DALIDataType.FLOAT64,
}
_TORCH_DTYPES = {dali_dtype: torch_dtype for torch_dtype, dali_dtype in DALI_DTYPES.items()}


def copy_to_torch(output: Any, device_id: int | None, stacked: bool) -> torch.Tensor | list[torch.Tensor]:
    """Copy a finished output of a pipeline to one tensor if `stacked`, and else to one for each sample.

    The copy stays on the output's device. On a GPU it is ready for the current stream.
    """
    shapes = [torch.Size(shape) for shape in output.shape()]
    counts = [shape.numel() for shape in shapes]
    if isinstance(output, tensors.TensorListGPU):
        flat = _flat_copy_on_gpu(output, sum(counts), device_id)
    else:
        flat = _flat_copy_on_cpu(output, sum(counts))

    if stacked:
        return flat.view((len(shapes), *shapes[0]))
    return [sample.view(shape) for sample, shape in zip(flat.split(counts), shapes, strict=True)]


def _flat_copy_on_cpu(output: Any, count: int) -> torch.Tensor:
    flat = torch.empty(count, dtype=_TORCH_DTYPES[output.dtype])
    if count:
        output.copy_to_external(ctypes.c_void_p(flat.data_ptr()))
    return flat


def _flat_copy_on_gpu(output: Any, count: int, device_id: int | None) -> torch.Tensor:
    stream = _copy_stream(device_id)
    with torch.cuda.stream(stream):
        flat = torch.empty(count, dtype=_TORCH_DTYPES[output.dtype], device=stream.device)
    output.copy_to_external(ctypes.c_void_p(flat.data_ptr()), ctypes.c_void_p(stream.cuda_stream), non_blocking=False)
    flat.record_stream(torch.cuda.current_stream(stream.device))
    return flat


@functools.cache
def _copy_stream(device: int) -> torch.cuda.Stream:
    """A stream for the copies alone, so that waiting for a copy does not mean waiting for the training step."""
    return torch.cuda.Stream(device)
