"""Memory for large batches, used again once nothing refers to it.

The system clears fresh memory page by page, which can cost more than cropping and normalizing into it.
"""

import math
import threading
import weakref
from collections import deque

import numpy as np

from batchloom.sizes import MIB

_LEAST_BYTES = 4 * MIB  # the allocator itself reuses smaller blocks
_MOST_SPARE = 3


class Buffers:
    """Safe from any thread. The spare memory is freed with this object."""

    def __init__(self) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=_MOST_SPARE)
        self._lock = threading.Lock()  # for taking; a finalizer may run anywhere, so it only appends

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_BYTES:
            return np.empty(shape, dtype)
        memory = self._take(size)
        # Through a memoryview, so that every view and tensor keeps `lent` alive, not just `memory`.
        lent = np.frombuffer(memory.data, dtype)
        weakref.finalize(lent, _give_back, weakref.ref(self), memory)
        return lent.reshape(shape)

    def _take(self, size: int) -> np.ndarray:
        with self._lock:
            for _ in range(len(self._spare)):
                memory = self._spare.popleft()
                if len(memory) == size:
                    return memory
                self._spare.append(memory)
        return np.empty(size, np.uint8)


def _give_back(owner: weakref.ref[Buffers], memory: np.ndarray) -> None:
    if (buffers := owner()) is not None:
        buffers._spare.append(memory)
