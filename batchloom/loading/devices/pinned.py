"""Page-locked host memory, from which a GPU copies while the host goes on.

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


def _allocate(size: int, device: torch.device) -> torch.Tensor:
    with torch.cuda.device(device):  # or a new thread would start CUDA on device 0
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)


class PinnedBuffers(Buffers):
    """Lends pinned memory to NumPy, and knows it again in a tensor. Safe from any thread."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        # By address. Each array's `base` is the tensor that owns the memory.
        self._lent: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if not size or dtype.kind not in "biufc":
            return np.empty(shape, dtype)
        block = _allocate(size, self._device)
        memory = block.numpy()
        self._lent[block.data_ptr()] = memory
        return memory.view(dtype).reshape(shape)

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same values in pinned memory: in place if they fill a lent block, else as a copy.

        Not `Tensor.pin_memory`. That keeps the strides, and so raises for an expanded tensor. It also passes on a
        user's own pinned buffer, which they may refill while the copy is under way.
        """
        if not tensor.is_cpu or not tensor.numel():
            return tensor
        # Only for its strides: the tensor's own if they are dense, as with channels last, or else the nearest such.
        dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor)
        memory = self._lent.get(tensor.data_ptr())
        is_plain = not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
        if memory is not None and is_plain and memory.nbytes == tensor.nbytes and dense.stride() == tensor.stride():
            assert isinstance(memory.base, torch.Tensor)
            return _laid_out(memory.base, dense)
        return _laid_out(_allocate(tensor.nbytes, self._device), dense).copy_(tensor)


def _laid_out(block: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return block.view(like.dtype).as_strided(like.shape, like.stride())
