"""Limits on the memory that Python and NumPy allocate."""

import contextlib
import gc
import tracemalloc

from numba.core import event


class _PeakApartFromCompiling(event.Listener):
    """What Numba takes depends on which tests came earlier, so it is left out."""

    def __init__(self):
        self.peak = 0
        self.kept_by_numba = 0
        self.depth = 0

    def note_peak(self):
        self.before, peak = tracemalloc.get_traced_memory()
        self.peak = max(self.peak, peak - self.kept_by_numba)

    def on_start(self, _):
        if not self.depth:
            self.note_peak()
        self.depth += 1

    def on_end(self, _):
        self.depth -= 1
        if not self.depth:
            gc.collect()
            self.kept_by_numba += tracemalloc.get_traced_memory()[0] - self.before
            tracemalloc.reset_peak()


@contextlib.contextmanager
def allocating_less_than(limit):
    """Fails if what the block allocates takes `limit` bytes or more at any moment."""
    meter = _PeakApartFromCompiling()
    tracemalloc.start()
    try:
        with event.install_listener("numba:compiler_lock", meter):
            yield
        meter.note_peak()
    finally:
        tracemalloc.stop()
    assert meter.peak < limit
