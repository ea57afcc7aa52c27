"""Fetching many ranges of remote files: neighbours in one request, and many requests at once."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from batchloom.io import requests
from batchloom.io.disk_cache import cache_of
from batchloom.io.files import File, RemoteFile
from batchloom.io.overlap import IN_FLIGHT
from batchloom.io.pages import SEGMENT_BYTES, read_through
from batchloom.io.retries import Count
from batchloom.kernel.tables import Bytes
from batchloom.ranges import Ints, edges_of
from batchloom.sizes import KIB

Item = TypeVar("Item")

_FREE_GAP_BYTES = 4 * KIB  # a node of HDF5's index, which lies among the chunks; a request's headers cost as much
_MOST_GAP_BYTES = 256 * KIB
_GAP_SHARE = 4  # a larger gap is bridged only beside ranges this many times its size, which bounds the waste


class Piece(NamedTuple):
    """What one request fetches, and where that goes."""

    file: RemoteFile
    start: int
    out: Bytes


class Joined(NamedTuple):
    """Stretches of files that cover some ranges. In a buffer they lie end to end."""

    files: Ints
    starts: Ints
    sizes: Ints
    places: Ints  # of each range in that buffer


def join(files: Ints, offsets: Ints, sizes: Ints) -> Joined:
    """The ranges are sorted by file number, then offset. They may overlap."""
    new_file = np.diff(files, prepend=-1) != 0
    # With the files laid far apart on one line, the ranges of all are joined in one go.
    shifts = np.cumsum(new_file) * int((offsets + sizes).max() + 1)
    reach = np.maximum.accumulate(offsets + sizes + shifts) - shifts
    bridged = np.clip(np.minimum(sizes[1:], sizes[:-1]) // _GAP_SHARE, _FREE_GAP_BYTES, _MOST_GAP_BYTES)
    first = new_file | np.append(True, offsets[1:] - reach[:-1] > bridged)
    starts = offsets[first]
    lengths = reach[np.append(first[1:], True)] - starts
    stretch = np.cumsum(first) - 1
    return Joined(files[first], starts, lengths, edges_of(lengths)[stretch] + offsets - starts[stretch])


def pieces_of(file: RemoteFile, start: int, out: Bytes) -> Iterator[Piece]:
    """Cut where the cache's segments meet. That also spreads a long range over several connections."""
    done = 0
    while done < len(out):
        size = min(len(out) - done, SEGMENT_BYTES - (start + done) % SEGMENT_BYTES)
        yield Piece(file, start + done, out[done : done + size])
        done += size


def fetch_piece(piece: Piece, count: Count) -> None:
    file, start, out = piece

    def download(first: int, buffer: memoryview) -> None:
        requests.read_into(file.path, first, buffer, file.info, count)

    cache = cache_of(file.path.settings)
    if cache is not None and cache.keeps(file):
        read_through(cache, file, start, out.data, download, count)
    else:
        download(start, out.data)


class Fetcher:
    """Owns the threads that wait for storage, and bounds the fetched bytes that wait to be decoded."""

    def __init__(self, room: int, count: Count) -> None:
        self._room = room
        self._count = count
        self._taken = 0
        self._changed = threading.Condition()
        self._pool: ThreadPoolExecutor | None = None

    @contextlib.contextmanager
    def room_for(self, size: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._taken or self._taken + size <= self._room)
            self._taken += size
        try:
            yield
        finally:
            with self._changed:
                self._taken -= size
                self._changed.notify_all()

    def fetch(self, files: Sequence[File], joined: Joined) -> Bytes:
        """The stretches, end to end."""
        edges = edges_of(joined.sizes).tolist()
        data = np.empty(edges[-1], np.uint8)
        pieces: list[Piece] = []
        for at, (number, start) in enumerate(zip(joined.files.tolist(), joined.starts.tolist(), strict=True)):
            file = files[number]
            assert isinstance(file, RemoteFile)
            pieces += pieces_of(file, start, data[edges[at] : edges[at + 1]])
        self.fetch_pieces(pieces)
        return data

    def fetch_pieces(self, pieces: Sequence[Piece]) -> None:
        started = time.perf_counter()
        self.for_each(lambda piece: fetch_piece(piece, self._count), pieces)
        self._count(read_seconds=time.perf_counter() - started)

    def for_each(self, function: Callable[[Item], None], items: Sequence[Item]) -> None:
        """Side by side. `function` must not call this again."""
        if len(items) == 1:
            function(items[0])
            return
        with self._changed:
            self._pool = self._pool or ThreadPoolExecutor(IN_FLIGHT, "batchloom-fetch")
            started = [self._pool.submit(function, item) for item in items]
        try:
            for future in started:
                future.result()
        finally:
            for future in started:
                future.cancel()

    def close(self) -> None:
        with self._changed:
            pool = self._pool
            self._pool = None
        if pool is not None:
            pool.shutdown()
