"""Limits on the memory that Python and NumPy allocate."""

import contextlib
import tracemalloc


@contextlib.contextmanager
def allocating_less_than(limit):
    """Fails if what the block allocates takes `limit` bytes or more at any moment."""
    tracemalloc.start()
    try:
        yield
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < limit
