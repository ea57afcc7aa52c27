"""Pinned (page-locked) host memory, from which a GPU copies while the host goes on.

It comes from torch's caching host allocator. That notes an event for each asynchronous copy, and does not hand the
block out again before the event has passed, whoever started the copy. But it knows a block only by the tensor's
storage, which `torch.from_numpy` loses, or by its first address, which a slice loses. So whatever is copied must be, or
be a view of, a tensor from `PinnedBuffers.pinned`.
"""

import math
import weakref

import numpy as np
import torch

from batchloom.buffers import Buffers

_TENSOR_KINDS = "biufc"  # the kinds of NumPy dtype that a tensor can hold: booleans and numbers


def _allocate(size: int, device: torch.device) -> torch.Tensor:
    with torch.cuda.device(device):  # or a new thread would start CUDA on device 0
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)


class PinnedBuffers(Buffers):
    """Lends pinned memory to NumPy, and recognises it when it comes back in a tensor. Safe from any thread."""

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
