"""Fetching many byte ranges of remote files: neighbours in one request, and many requests at once."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from batchloom.kernel.tables import Bytes
from batchloom.ranges import Ints, edges_of
from batchloom.sizes import KIB
from batchloom.storage import requests
from batchloom.storage.disk_cache import cache_of
from batchloom.storage.files import File, RemoteFile
from batchloom.storage.pages import ENTRY_BYTES, read_through
from batchloom.storage.parallel import IN_FLIGHT
from batchloom.storage.retries import Count
from batchloom.threads import ThreadPool

Item = TypeVar("Item")

# Two ranges share a request if the gap between them is small. A gap of this size is always fetched: it may be a node of
# HDF5's index, which lies among the chunks, and the headers of another request cost as much.
_FREE_GAP_BYTES = 4 * KIB
_MAX_GAP_BYTES = 256 * KIB
_RANGE_TO_GAP_RATIO = 4  # between those, both ranges must be so many times the gap, which bounds the waste


class RangeRequest(NamedTuple):
    """One request: the bytes of `file` from `start` on, to fill `out`."""

    file: RemoteFile
    start: int
    out: Bytes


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


def split_into_requests(file: RemoteFile, start: int, out: Bytes) -> Iterator[RangeRequest]:
    """Cut a range where the disk cache's entries meet. That also spreads a long one over several connections."""
    done = 0
    while done < len(out):
        offset = start + done
        left_in_entry = ENTRY_BYTES - offset % ENTRY_BYTES
        size = min(len(out) - done, left_in_entry)
        yield RangeRequest(file, offset, out[done : done + size])
        done += size


def fetch_range(request: RangeRequest, count: Count) -> None:
    """Carry out a request in the calling thread, through the disk cache if there is one."""
    file, start, out = request

    def download(offset: int, buffer: memoryview) -> None:
        requests.read_into(file.path, offset, buffer, file.info, count)

    cache = cache_of(file.path.settings)
    if cache is not None and cache.can_cache(file):
        read_through(cache, file, start, out.data, download, count)
    else:
        download(start, out.data)


class Fetcher:
    """Owns the threads that wait for storage, and bounds the fetched bytes that wait to be decoded."""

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
        """Fetch the stretches end to end into a new buffer. `ranges.files` are indices into `files`."""
        edges = edges_of(ranges.sizes).tolist()
        buffer = np.empty(edges[-1], np.uint8)

        range_requests: list[RangeRequest] = []
        stretches = zip(ranges.files.tolist(), ranges.starts.tolist(), strict=True)
        for index, (file_number, start) in enumerate(stretches):
            file = files[file_number]
            assert isinstance(file, RemoteFile)
            out = buffer[edges[index] : edges[index + 1]]
            range_requests += split_into_requests(file, start, out)

        self.fetch_all(range_requests)
        return buffer

    def fetch_all(self, range_requests: Sequence[RangeRequest]) -> None:
        """Carry out the requests in parallel."""
        started = time.perf_counter()
        self.for_each(lambda request: fetch_range(request, self._count), range_requests)
        self._count(read_seconds=time.perf_counter() - started)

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
