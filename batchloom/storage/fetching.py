"""Fetching many byte ranges of remote files: neighbours in one request, and many requests at once."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from batchloom.kernel.tables import Bytes
from batchloom.ranges import Ints, edges_of
from batchloom.sizes import KIB
from batchloom.storage.cached import ENTRY_BYTES
from batchloom.storage.files import File, storage_of
from batchloom.storage.parallel import IN_FLIGHT
from batchloom.storage.protocol import Count, Range, Storage
from batchloom.threads import ThreadPool

Item = TypeVar("Item")

# Two ranges share a request if the gap between them is small. A gap of this size is always fetched: it may be a node of
# HDF5's index, which lies among the chunks, and the headers of another request cost as much.
_FREE_GAP_BYTES = 4 * KIB
_MAX_GAP_BYTES = 256 * KIB
_RANGE_TO_GAP_RATIO = 4  # between those, both ranges must be so many times the gap, which bounds the waste


class CoalescedRanges(NamedTuple):
    """Stretches of files that cover some ranges and the small gaps between them.

    They are fetched end to end into one buffer.
    """

    files: Ints  # for each stretch: the number of its file,
    starts: Ints  # its offset in that file,
    sizes: Ints  # and its size
    buffer_offsets: Ints  # for each of the original ranges, its offset in the buffer


def coalesce_ranges(files: Ints, offsets: Ints, sizes: Ints) -> CoalescedRanges:
    """Coalesce neighbouring ranges. They must be sorted by file number and then by offset, and may overlap."""
    stops = offsets + sizes
    starts_a_file = np.diff(files, prepend=-1) != 0

    # How far the ranges so far reach in each file. Shifting each file past the one before lets one pass serve all.
    shifts = np.cumsum(starts_a_file) * int(stops.max() + 1)
    reach = np.maximum.accumulate(stops + shifts) - shifts

    gaps = offsets[1:] - reach[:-1]
    smaller_neighbours = np.minimum(sizes[1:], sizes[:-1])
    allowed_gaps = np.clip(smaller_neighbours // _RANGE_TO_GAP_RATIO, _FREE_GAP_BYTES, _MAX_GAP_BYTES)
    starts_a_stretch = starts_a_file | np.append(True, gaps > allowed_gaps)
    ends_a_stretch = np.append(starts_a_stretch[1:], True)

    stretch_starts = offsets[starts_a_stretch]
    stretch_sizes = reach[ends_a_stretch] - stretch_starts
    stretch_of_range = np.cumsum(starts_a_stretch) - 1
    offsets_in_stretch = offsets - stretch_starts[stretch_of_range]
    buffer_offsets = edges_of(stretch_sizes)[stretch_of_range] + offsets_in_stretch
    return CoalescedRanges(files[starts_a_stretch], stretch_starts, stretch_sizes, buffer_offsets)


def read_ranges(ranges: Iterable[Range], count: Count) -> None:
    """Fill ranges of any files, each through its own storage."""
    by_storage: dict[Storage, list[Range]] = defaultdict(list)
    for file, start, out in ranges:
        # Cut where the disk cache's entries meet. That also spreads a long range over several connections.
        cuts = [0, *range(ENTRY_BYTES - start % ENTRY_BYTES, len(out), ENTRY_BYTES), len(out)]
        parts = [Range(file, start + first, out[first:stop]) for first, stop in pairwise(cuts) if stop > first]
        by_storage[storage_of(file.path)] += parts

    started = time.perf_counter()
    for storage, parts in by_storage.items():
        storage.read_ranges(parts, count)
    count(read_seconds=time.perf_counter() - started)


def read_coalesced(files: Sequence[File], ranges: CoalescedRanges, count: Count) -> Bytes:
    """Read the stretches end to end into a new buffer. `ranges.files` are indices into `files`."""
    edges = edges_of(ranges.sizes).tolist()
    buffer = np.empty(edges[-1], np.uint8)
    view = buffer.data
    stretches = zip(ranges.files.tolist(), ranges.starts.tolist(), pairwise(edges), strict=True)
    read_ranges((Range(files[number], start, view[first:stop]) for number, start, (first, stop) in stretches), count)
    return buffer


class Fetcher:
    """Owns the threads that wait for network mounts, and bounds the fetched bytes that wait to be decoded."""

    def __init__(self, max_bytes: int, count: Count) -> None:
        self._max_bytes = max_bytes
        self._count = count
        self._lock = threading.Lock()  # guards `_reserved_bytes` and `_pool`
        self._freed = threading.Condition(self._lock)
        self._reserved_bytes: dict[int, int] = {}  # by thread, so that none waits for what Ctrl-C has left of its own
        self._pool: ThreadPool | None = None

    @contextlib.contextmanager
    def room_for(self, size: int) -> Iterator[None]:
        """Wait until `size` more bytes fit the bound, and reserve them. A larger size waits until it is alone."""
        thread = threading.get_ident()

        def fits() -> bool:
            taken = sum(reserved for other, reserved in self._reserved_bytes.items() if other != thread)
            return taken == 0 or taken + size <= self._max_bytes

        try:
            with self._lock:
                self._freed.wait_for(fits)
                self._reserved_bytes[thread] = size
            yield
        finally:
            with self._lock:
                self._reserved_bytes.pop(thread, None)
                self._freed.notify_all()

    def fetch(self, files: Sequence[File], ranges: CoalescedRanges) -> Bytes:
        return read_coalesced(files, ranges, self._count)

    def for_each(self, function: Callable[[Item], None], items: Sequence[Item]) -> None:
        """Call `function` on all items in parallel. It must not call this again: the threads could deadlock."""
        if len(items) == 1:
            function(items[0])
            return

        with self._lock:
            if self._pool is None:
                self._pool = ThreadPool(IN_FLIGHT, "batchloom-fetch")
            calls = [self._pool.submit(function, item) for item in items]
        try:
            for call in calls:
                call.result()
        finally:
            for call in calls:
                call.cancel()

    def close(self) -> None:
        """End the threads. They start again on the next use."""
        with self._lock:
            pool = self._pool
            self._pool = None
        if pool is not None:
            pool.shutdown()
