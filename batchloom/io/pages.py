"""Remote bytes in `cache_dir`. A file holds one segment of an object: a table of checksums, then pages with holes.

A page counts only if it matches its checksum, and all writers of a page write the same bytes. So no lock is needed
to be right. Locks only keep two ranks from fetching the same page.
"""

import contextlib
import os
import struct
import sys
import time
from collections.abc import Callable, Iterator

import deflate
import numpy as np

from batchloom.io.disk_cache import DiskCache
from batchloom.io.files import File
from batchloom.io.retries import Count
from batchloom.sizes import KIB, MIB

if sys.platform != "win32":
    import fcntl

PAGE_BYTES = 16 * KIB  # a read is widened to whole pages
SEGMENT_BYTES = 8 * MIB  # what makes way at a time
_CHECK = np.dtype("<u8")  # a page's CRC and a bit that tells it from a hole
_WRITTEN = 1 << 32
_TABLE_BYTES = SEGMENT_BYTES // PAGE_BYTES * _CHECK.itemsize
_LOCK_PATIENCE_SECONDS = 10  # the holder may be stopped, and then we fetch for ourselves
_LOCK_POLL_SECONDS = 0.005
_FLOCK = struct.Struct("hhqqi4x")  # Linux's `struct flock`

Download = Callable[[int, memoryview], None]  # fills a buffer from an offset


def read_through(cache: DiskCache, file: File, start: int, out: memoryview, download: Download, count: Count) -> None:
    """Bytes of one segment, from the cache as far as it has them. The rest are downloaded and kept."""
    stop = start + len(out)
    number = start // SEGMENT_BYTES
    try:
        path = cache.path_of(file, f"{number:x}", "pages")
        descriptor = cache.open(path)
    except OSError as error:
        cache.note_failure(error)
        download(start, out)
        return
    try:
        pages = _Pages(descriptor, os.path.basename(path), start, stop, file.size)
        missing = pages.load()
        if missing:
            with _claimed(descriptor, missing[0].start, missing[-1].stop):
                missing = pages.load()  # another rank may just have fetched them
                for run in missing:
                    pages.fill(run, download, cache)
        if not missing:
            count(cache_hits=1)
        out[:] = pages.data[start - pages.start : stop - pages.start]
    finally:
        os.close(descriptor)


class _Pages:
    """The pages that cover some bytes. They are numbered within their segment."""

    def __init__(self, descriptor: int, name: str, start: int, stop: int, file_size: int) -> None:
        self._descriptor = descriptor
        self._seed = deflate.crc32(name.encode())  # so that the pages of another entry fail
        self.start = start - start % PAGE_BYTES
        self.data = memoryview(bytearray(min(file_size, stop + -stop % PAGE_BYTES) - self.start))
        first = self.start % SEGMENT_BYTES // PAGE_BYTES
        self._numbers = range(first, first + -(-len(self.data) // PAGE_BYTES))

    def _bytes_of(self, run: range) -> memoryview:
        first = self._numbers.start
        return self.data[(run.start - first) * PAGE_BYTES : (run.stop - first) * PAGE_BYTES]

    def _check_of(self, number: int) -> int:
        return _WRITTEN | deflate.crc32(self._bytes_of(range(number, number + 1)), self._seed ^ number)

    def load(self) -> list[range]:
        """Read what is there, and return the runs of pages that are absent or damaged."""
        checks = np.zeros(len(self._numbers), _CHECK)
        with contextlib.suppress(OSError):
            self._read_into(checks.data.cast("B"), self._numbers.start * _CHECK.itemsize)
            if checks.any():
                self._read_into(self.data, _TABLE_BYTES + self._numbers.start * PAGE_BYTES)
                os.utime(self._descriptor)  # marks it as used
        sound = [
            check != 0 and check == self._check_of(number)
            for number, check in zip(self._numbers, checks.tolist(), strict=True)
        ]
        edges = self._numbers.start + np.flatnonzero(np.diff(sound, prepend=True, append=True))
        return [range(first, stop) for first, stop in edges.reshape(-1, 2).tolist()]

    def fill(self, run: range, download: Download, cache: DiskCache) -> None:
        data = self._bytes_of(run)
        start = self.start + (run.start - self._numbers.start) * PAGE_BYTES
        download(start, data)
        checks = np.array([self._check_of(number) for number in run], _CHECK)
        try:
            table_bytes = 0 if os.fstat(self._descriptor).st_size else _TABLE_BYTES
            if cache.reserve(len(data) + table_bytes):
                self._write(data, _TABLE_BYTES + run.start * PAGE_BYTES)
                self._write(checks.data.cast("B"), run.start * _CHECK.itemsize)
        except OSError as error:
            cache.note_failure(error)

    def _read_into(self, out: memoryview, offset: int) -> None:
        with open(self._descriptor, "rb", buffering=0, closefd=False) as stream:
            stream.seek(offset)
            stream.readinto(out)

    def _write(self, data: memoryview, offset: int) -> None:
        os.lseek(self._descriptor, offset, os.SEEK_SET)
        while len(data):
            data = data[os.write(self._descriptor, data) :]


@contextlib.contextmanager
def _claimed(descriptor: int, first: int, stop: int) -> Iterator[None]:
    """Wait until nobody else is fetching these pages. Only Linux has locks on ranges that threads respect too."""
    if sys.platform != "linux":
        yield
        return

    def set_lock(kind: int) -> None:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, first, stop - first, 0))

    deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            set_lock(fcntl.F_WRLCK)
            break
        except BlockingIOError:
            time.sleep(_LOCK_POLL_SECONDS)
        except OSError:  # this file system has no locks
            break
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            set_lock(fcntl.F_UNLCK)
