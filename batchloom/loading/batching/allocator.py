"""Keeping glibc from handing memory back between one job and the next."""

import numpy as np

from batchloom.sizes import MIB

_MOST_BYTES = 31 * MIB  # glibc adapts to no more than 32 MiB


def reuse_freed_memory(size: int) -> None:
    """Let the allocator keep about twice `size` of freed memory for reuse.

    Otherwise each job's arrays are new pages, and the faults cost more than the gather. glibc raises its
    thresholds to the largest block that it has seen freed, so freeing one, never touched, is all it takes.
    """
    np.empty(min(size, _MOST_BYTES), np.uint8)
