"""Memory for batches, used again once nothing refers to it.

The system clears fresh memory page by page, which can cost more than gathering or normalizing into it.
"""

import math
import weakref
from collections import deque

import numpy as np

from batchloom.sizes import MIB

_MOST_SIZES = 8  # a batch has a few fields; where sizes keep changing, keeping blocks gains nothing
_CACHE_LINE = 64  # blocks start on one, so that vectors and streamed lines are aligned


class Buffers:
    """A pool of memory blocks. Safe from any thread.

    It keeps up to `most_spare` blocks of each size, which are freed with the pool. Arrays under `least_bytes` are left
    to the allocator.
    """

    def __init__(self, least_bytes: int = 4 * MIB, most_spare: int = 3) -> None:
        self._least_bytes = least_bytes
        self.most_spare = most_spare
        self._spare: dict[int, deque[np.ndarray]] = {}
        self._used_sizes: set[int] = set()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Like `np.empty`. The memory returns to the pool once no array or tensor refers to it."""
        size = math.prod(shape) * dtype.itemsize
        if size < self._least_bytes or dtype.hasobject or not self.most_spare:
            return np.empty(shape, dtype)
        spare = self._spare_of(size)
        try:
            memory = spare.pop()  # the last one returned is the likeliest to be in the CPU's cache
        except IndexError:
            memory = np.empty(size + _CACHE_LINE, np.uint8)
            memory = memory[-memory.ctypes.data % _CACHE_LINE :][:size]
        # Through a memoryview, so that every view and tensor keeps `lent` alive, not just `memory`.
        lent = np.frombuffer(memory.data, dtype)
        finalizer = weakref.finalize(lent, _give_back, weakref.ref(spare), memory)
        finalizer.atexit = False
        return lent.reshape(shape)

    def drop_unused(self) -> None:
        """Free the blocks whose size has not been asked for since the last call."""
        self._spare = {size: spare for size, spare in self._spare.copy().items() if size in self._used_sizes}
        self._used_sizes = set()

    def _spare_of(self, size: int) -> deque[np.ndarray]:
        if size not in self._spare and len(self._spare) >= _MOST_SIZES:
            # The half that came last stays, since jobs that grow end at the size that they keep.
            self._spare = dict(list(self._spare.items())[_MOST_SIZES // 2 :])
            self._used_sizes = set(self._spare)
        self._used_sizes.add(size)
        return self._spare.setdefault(size, deque(maxlen=self.most_spare))


def _give_back(owner: weakref.ref[deque[np.ndarray]], memory: np.ndarray) -> None:
    spare = owner()
    if spare is not None:
        spare.append(memory)


class Unshared(np.ndarray):
    """Memory that was filled for one job, and that no cache keeps. Views of it can go into a batch without a copy."""


def is_unshared(view: np.ndarray) -> bool:
    base = view.base
    return isinstance(base, Unshared) or (isinstance(base, np.ndarray) and is_unshared(base))
