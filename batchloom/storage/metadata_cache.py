"""An in-memory cache with read-ahead, for the many small reads that opening a remote file takes."""

import threading
import weakref
from collections.abc import Iterable

import numpy as np

from batchloom.ranges import ceil_div, ints
from batchloom.sizes import KIB, MIB
from batchloom.storage.fetching import Fetcher, coalesce_ranges, read_ranges
from batchloom.storage.files import File
from batchloom.storage.protocol import Count, Range

ByteRange = tuple[int, int]  # offset and size

LARGE_READ_BYTES = 256 * KIB  # a read of this size is data and not metadata, so it is not cached

_BLOCK_BYTES = 4 * KIB
_CAPACITY_FOR_OPENING = 256 * MIB  # room for the index of two million chunks
_CAPACITY_FOR_STREAMING = 2 * MIB

_FIRST_READ_AHEAD_BYTES = 32 * KIB
_MAX_READ_AHEAD_BYTES = 1 * MIB
_MISSES_TO_DOUBLE = 8  # metadata that is spread all over the file is better fetched in few, large steps
# The metadata of a small file should not cost a second copy of its data. So the first read-ahead is at most a small
# share of the file, and the read-ahead falls back to that once a larger share has been fetched.
_FIRST_READ_AHEAD_SHARE = 1 / 32
_MAX_SHARE_FOR_DOUBLING = 1 / 4


class MetadataCache:
    """The blocks of one remote file that have been fetched for its metadata. Safe from any thread.

    When it outgrows `capacity` bytes, it is emptied.
    """

    def __init__(self, file: File, capacity: int = _CAPACITY_FOR_OPENING) -> None:
        self.file = file
        self._max_blocks = capacity // _BLOCK_BYTES
        self._blocks: dict[int, bytes] = {}
        self._misses = 0
        self._last_fetched = range(0)  # the numbers of the blocks that the last miss fetched

    @property
    def read_ahead_bytes(self) -> int:
        """How much to fetch at the next miss."""
        first = min(_FIRST_READ_AHEAD_BYTES, int(self.file.size * _FIRST_READ_AHEAD_SHARE))
        if len(self._blocks) * _BLOCK_BYTES > self.file.size * _MAX_SHARE_FOR_DOUBLING:
            return first
        doublings = self._misses // _MISSES_TO_DOUBLE
        return min(_MAX_READ_AHEAD_BYTES, first << doublings)

    def has(self, offset: int, size: int) -> bool:
        """Whether these bytes can be read without a request."""
        return all(number in self._blocks for number in self._block_numbers(offset, size))

    def read(self, offset: int, size: int, count: Count) -> bytes:
        """Up to `size` bytes. The calling thread may hold h5py's lock."""
        size = min(size, self.file.size - offset)
        if size <= 0:
            return b""
        if size >= LARGE_READ_BYTES and not self.has(offset, size):
            return self._fetch(offset, size, count)

        if len(self._blocks) > self._max_blocks:
            self._blocks = {}
            self._misses = 0
        blocks = self._blocks  # another thread may replace the attribute meanwhile
        numbers = self._block_numbers(offset, size)
        absent = [number for number in numbers if number not in blocks]
        if absent:
            self._fetch_with_read_ahead(blocks, absent, count)

        data = b"".join(blocks[number] for number in numbers)
        start = offset % _BLOCK_BYTES
        return data[start : start + size]

    def prefetch(self, ranges: Iterable[ByteRange], fetcher: Fetcher) -> None:
        """Fetch in parallel whatever is not yet cached of these ranges."""
        wanted = {number for offset, size in ranges for number in self._block_numbers(offset, size)}
        absent = sorted(wanted - self._blocks.keys())
        if not absent:
            return

        offsets = ints(absent) * _BLOCK_BYTES
        sizes = np.minimum(_BLOCK_BYTES, self.file.size - offsets)
        coalesced = coalesce_ranges(np.zeros_like(offsets), offsets, sizes)
        buffer = fetcher.fetch([self.file], coalesced)

        stretches = np.split(buffer, np.cumsum(coalesced.sizes)[:-1])
        for start, stretch in zip(coalesced.starts.tolist(), stretches, strict=True):
            _add_blocks(self._blocks, start, stretch.tobytes())

    def _fetch_with_read_ahead(self, blocks: dict[int, bytes], absent: list[int], count: Count) -> None:
        """Add the absent blocks to `blocks`, and some that follow them."""
        self._misses += 1
        first = absent[0]
        start = first * _BLOCK_BYTES

        read_ahead = self.read_ahead_bytes
        if first == self._last_fetched.stop:  # a library that reads in sequence will go on
            twice_the_last = 2 * len(self._last_fetched) * _BLOCK_BYTES
            read_ahead = max(read_ahead, min(_MAX_READ_AHEAD_BYTES, twice_the_last))

        # The read-ahead ends early at a block that is cached already.
        read_ahead_stop = self._block_numbers(start, read_ahead).stop
        stop = absent[-1] + 1
        while stop < read_ahead_stop and stop not in blocks:
            stop += 1

        self._last_fetched = range(first, stop)
        size = min(self.file.size, stop * _BLOCK_BYTES) - start
        _add_blocks(blocks, start, self._fetch(start, size, count))

    def _fetch(self, offset: int, size: int, count: Count) -> bytes:
        buffer = np.empty(size, np.uint8)
        read_ranges([Range(self.file, offset, buffer.data)], count)
        return buffer.tobytes()

    def _block_numbers(self, offset: int, size: int) -> range:
        stop = min(self.file.size, offset + size)
        return range(offset // _BLOCK_BYTES, ceil_div(stop, _BLOCK_BYTES))


def _add_blocks(blocks: dict[int, bytes], start: int, data: bytes) -> None:
    """Cut `data`, which begins at the start of a block, into blocks."""
    for offset in range(0, len(data), _BLOCK_BYTES):
        blocks[(start + offset) // _BLOCK_BYTES] = data[offset : offset + _BLOCK_BYTES]


_shared_caches: weakref.WeakValueDictionary[File, MetadataCache] = weakref.WeakValueDictionary()
_shared_caches_lock = threading.Lock()


def shared_metadata_cache(file: File) -> MetadataCache | None:
    """The cache that everyone who is opening a remote file shares. It lives as long as someone holds a reference."""
    if not file.remote:
        return None
    with _shared_caches_lock:
        return _shared_caches.setdefault(file, MetadataCache(file))


def cache_for_stream(file: File) -> MetadataCache:
    """The shared cache while the file is being opened. Later a library streams data, and gets a small one."""
    shared = _shared_caches.get(file)
    if shared is not None:
        return shared
    return MetadataCache(file, _CAPACITY_FOR_STREAMING)
