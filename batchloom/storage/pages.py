"""The bytes of remote files in `cache_dir`.

Each cache entry holds `ENTRY_BYTES` of an object. Pages that were never fetched are holes in the entry:

    | a checksum for each page | page 0 | page 1 | (hole) | page 3 | ...

A page counts only if it matches its checksum, and all writers of a page write the same bytes. So correctness needs no
lock. Locks only keep two ranks from fetching the same page.
"""

import contextlib
import os
from collections.abc import Callable

import deflate
import numpy as np

from batchloom.ranges import ceil_div
from batchloom.sizes import KIB, MIB
from batchloom.storage import locks
from batchloom.storage.disk_cache import DiskCache
from batchloom.storage.files import File
from batchloom.storage.retries import Count

PAGE_BYTES = 16 * KIB  # a read is widened to whole pages
ENTRY_BYTES = 8 * MIB  # the unit of eviction

_CHECKSUM = np.dtype("<u8")  # a page's CRC-32, plus `_WRITTEN_BIT`
_WRITTEN_BIT = 1 << 32  # it tells a CRC of zero from a hole
_CHECKSUM_TABLE_BYTES = ENTRY_BYTES // PAGE_BYTES * _CHECKSUM.itemsize

Download = Callable[[int, memoryview], None]  # fills a buffer with the object's bytes from an offset on


def read_through(cache: DiskCache, file: File, start: int, out: memoryview, download: Download, count: Count) -> None:
    """Fill `out` from the cache, after downloading the pages that it lacks. The range must lie in one entry."""
    stop = start + len(out)
    entry_number = start // ENTRY_BYTES
    try:
        path = cache.path_of(file, f"{entry_number:x}", "pages")
        descriptor = cache.open(path)
    except OSError as error:
        cache.note_failure(error)
        download(start, out)
        return

    try:
        pages = _Pages(descriptor, os.path.basename(path), start, stop, file.size)
        missing = pages.load()
        if missing:
            lock = locks.locked(descriptor, missing[0].start, missing[-1].stop)
            with lock if locks.HAS_RANGES else contextlib.nullcontext():
                missing = pages.load()  # another rank may just have fetched them
                for run in missing:
                    pages.download_and_save(run, download, cache)
        if not missing:
            count(cache_hits=1)
        out[:] = pages.data[start - pages.start : stop - pages.start]
    finally:
        os.close(descriptor)


class _Pages:
    """The pages that cover the object's bytes from `start` to `stop`. Pages are numbered within their entry.

    Attributes:
        start: The offset in the object where the first page begins.
        data: The contents of the pages, once they are loaded or downloaded.
    """

    def __init__(self, descriptor: int, entry_name: str, start: int, stop: int, file_size: int) -> None:
        self._descriptor = descriptor
        self._crc_seed = deflate.crc32(entry_name.encode())  # so that the pages of another entry fail their checksums

        self.start = start - start % PAGE_BYTES
        page_stop = min(file_size, ceil_div(stop, PAGE_BYTES) * PAGE_BYTES)
        self.data = memoryview(bytearray(page_stop - self.start))

        first = self.start % ENTRY_BYTES // PAGE_BYTES
        self._numbers = range(first, first + ceil_div(len(self.data), PAGE_BYTES))

    def load(self) -> list[range]:
        """Read what the entry has, and return the runs of pages that are absent or damaged."""
        first = self._numbers.start
        checksums = np.zeros(len(self._numbers), _CHECKSUM)
        with contextlib.suppress(OSError):
            self._read_into(checksums.data.cast("B"), first * _CHECKSUM.itemsize)
            if checksums.any():
                self._read_into(self.data, _CHECKSUM_TABLE_BYTES + first * PAGE_BYTES)
                os.utime(self._descriptor)  # marks the entry as recently used

        is_intact = [
            checksum != 0 and checksum == self._checksum_of(number)
            for number, checksum in zip(self._numbers, checksums.tolist(), strict=True)
        ]
        # Padded with True at both ends, the changes come in pairs: where a bad run starts, and where it stops.
        changes = first + np.flatnonzero(np.diff(is_intact, prepend=True, append=True))
        return [range(start, stop) for start, stop in changes.reshape(-1, 2).tolist()]

    def download_and_save(self, run: range, download: Download, cache: DiskCache) -> None:
        """Download a run of pages into `data`, and write it to the entry if the disk allows."""
        data = self._data_of(run)
        download(self.start + self._offset_in_data(run.start), data)
        checksums = np.array([self._checksum_of(number) for number in run], _CHECKSUM)

        try:
            added_bytes = len(data)
            if os.fstat(self._descriptor).st_size == 0:
                added_bytes += _CHECKSUM_TABLE_BYTES
            if cache.reserve(added_bytes):
                self._write(data, _CHECKSUM_TABLE_BYTES + run.start * PAGE_BYTES)
                self._write(checksums.data.cast("B"), run.start * _CHECKSUM.itemsize)
        except OSError as error:
            cache.note_failure(error)

    def _offset_in_data(self, number: int) -> int:
        return (number - self._numbers.start) * PAGE_BYTES

    def _data_of(self, run: range) -> memoryview:
        return self.data[self._offset_in_data(run.start) : self._offset_in_data(run.stop)]

    def _checksum_of(self, number: int) -> int:
        offset = self._offset_in_data(number)
        page = self.data[offset : offset + PAGE_BYTES]
        return _WRITTEN_BIT | deflate.crc32(page, self._crc_seed ^ number)

    def _read_into(self, out: memoryview, offset: int) -> None:
        with open(self._descriptor, "rb", buffering=0, closefd=False) as stream:
            stream.seek(offset)
            stream.readinto(out)

    def _write(self, data: memoryview, offset: int) -> None:
        os.lseek(self._descriptor, offset, os.SEEK_SET)
        while len(data):
            written = os.write(self._descriptor, data)
            data = data[written:]
