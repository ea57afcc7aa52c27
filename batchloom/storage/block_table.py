"""Which block holds each row."""

import threading
from typing import NamedTuple

from batchloom.ranges import Ints, distinct, range_of


class Found(NamedTuple):
    """Shared between callers, so not to be changed."""

    block_of_row: Ints
    row_in_block: Ints
    blocks: Ints  # each once, in order


class BlockTable:
    """Block i holds rows `starts[i]` to `stops[i]`. Safe from any thread."""

    def __init__(self, starts: Ints, stops: Ints) -> None:
        self.starts, self.stops = starts, stops
        self._last = threading.local()

    def find(self, rows: Ints) -> Found:
        # Each field of a batch asks about the same rows, and each NumPy call means a wait for the GIL.
        key = (rows.shape, rows.dtype, rows.tobytes())
        if getattr(self._last, "key", None) != key:
            block_of_row = range_of(self.starts, rows)
            found = Found(block_of_row, rows - self.starts[block_of_row], distinct(block_of_row))
            self._last.key, self._last.found = key, found
        return self._last.found
