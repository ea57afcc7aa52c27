"""The `Storage` that keeps the bytes of remote files in `cache_dir`.

An entry of pages holds `ENTRY_BYTES` of one version of an object. Pages that were never fetched are holes in it:

    | a checksum for each page | page 0 | page 1 | (hole) | page 3 | ...

An object that is read whole, before its version is known, has an entry that names the version:

    | a checksum | the size and the version, as a line | the bytes |

Bytes count only if they match their checksum. So correctness needs no lock. Locks only keep two ranks from fetching the
same bytes.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import deflate
import numpy as np

from batchloom.ranges import ceil_div
from batchloom.sizes import KIB, MIB
from batchloom.storage import locks
from batchloom.storage.disk_cache import DiskCache, cache_of
from batchloom.storage.protocol import Count, Found, Range, Stat
from batchloom.storage.remote import RemoteStorage
from batchloom.storage.settings import StorageSettings
from batchloom.storage.urls import Url

PAGE_BYTES = 16 * KIB  # a read is widened to whole pages
ENTRY_BYTES = 8 * MIB  # the unit of eviction

_ENTRY_PAGES = ENTRY_BYTES // PAGE_BYTES
_CHECKSUM = np.dtype("<u8")  # a CRC-32, plus `_WRITTEN_BIT`
_WRITTEN_BIT = 1 << 32  # it tells a CRC of zero from a hole
_CHECKSUM_TABLE_BYTES = _ENTRY_PAGES * _CHECKSUM.itemsize
_READS_AT_A_TIME = 256  # this bounds the locks, and the memory for widening
_POLL_SECONDS = 0.005

Write = tuple[int, memoryview]  # an offset in an entry, and the bytes for it
Wanted = TypeVar("Wanted", "_Pages", "_Object")


@functools.lru_cache(maxsize=64)
def cached_storage(settings: StorageSettings) -> "CachedStorage":
    cache = cache_of(settings)
    assert cache is not None
    return CachedStorage(cache)


class CachedStorage(RemoteStorage):
    """Each dataset has its own, which asks the store once whether an object in the cache is still current."""

    def __init__(self, cache: DiskCache) -> None:
        self._cache = cache
        self._current: set[int] = set()  # the `_Object.key`s that the store has confirmed

    def read_ranges(self, ranges: Sequence[Range], count: Count) -> None:
        """Each range must lie in one entry."""
        download = super().read_ranges

        def fetch(lacking: list[_Pages]) -> None:
            download([part for pages in lacking for part in pages.missing_ranges()], count)
            self._save([(pages.path, pages.writes()) for pages in lacking])

        download([part for part in ranges if not self._cache.can_cache(part.file)], count)
        ranges = [part for part in ranges if part.file.version]
        for first in range(0, len(ranges), _READS_AT_A_TIME):
            wanted = [_Pages(self._cache, part) for part in ranges[first : first + _READS_AT_A_TIME]]
            self._load_or_fetch(wanted, _Pages.load, fetch, count)
            for pages in wanted:
                pages.hand_over()

    def read_objects(self, paths: Sequence[Url], last: int | None, count: Count) -> list[Found]:
        download = super().read_objects

        if last is not None and last <= 1:  # a question for the current version
            return download(paths, last, count)

        def load(entry: _Object) -> bool:
            return entry.load() and entry.key in self._current

        def fetch(entries: list[_Object]) -> None:
            saved = [entry for entry in entries if entry.found]
            for entry, now in zip(saved, download([entry.url for entry in saved], 1, count), strict=True):
                if now is None or entry.found is None or now[1] != entry.found[1]:
                    entry.found = None
                else:
                    count(cache_hits=1)
            lacking = [entry for entry in entries if not entry.found]
            for entry, found in zip(lacking, download([entry.url for entry in lacking], last, count), strict=True):
                entry.found = found
            kept = [new for new in lacking if new.found and self._cache.can_keep(new.url, new.found[1].version)]
            for entry in lacking:
                self._cache.remove(entry.path)  # of another version, or damaged
            self._save([(entry.path, entry.writes()) for entry in kept])
            self._current.update(entry.key for entry in entries if entry.found)

        wanted = [_Object(self._cache, path, last) for path in paths]
        for first in range(0, len(wanted), _READS_AT_A_TIME):
            self._load_or_fetch(wanted[first : first + _READS_AT_A_TIME], load, fetch, count)
        return [entry.found for entry in wanted]

    def _load_or_fetch(
        self, wanted: list[Wanted], load: Callable[[Wanted], bool], fetch: Callable[[list[Wanted]], None], count: Count
    ) -> None:
        """Fetch together what the cache lacks, except what others are fetching: wait for that."""
        lacking = [item for item in wanted if not load(item)]
        count(cache_hits=len(wanted) - len(lacking))
        if not lacking:
            return
        try:
            descriptor = self._cache.open_fetch_locks()
        except OSError as error:
            self._cache.note_failure(error)
            fetch(lacking)
            return

        deadline = time.monotonic() + (locks.PATIENCE_SECONDS if locks.HAS_RANGES else -1)
        try:
            while lacking:
                is_late = time.monotonic() > deadline
                ours = dict.fromkeys(item for item in lacking if is_late or locks.try_lock(descriptor, *item.lock))
                still_lacking = [item for item in ours if not load(item)]  # another rank may just have fetched them
                count(cache_hits=len(ours) - len(still_lacking))
                fetch(still_lacking)
                locks.unlock(descriptor)
                lacking = [item for item in lacking if item not in ours]
                if not ours:
                    time.sleep(_POLL_SECONDS)
        finally:
            locks.unlock(descriptor)
            os.close(descriptor)

    def _save(self, entries: list[tuple[str, list[Write]]]) -> None:
        """As far as the disk allows."""
        try:
            sizes = [sum(len(data) for _, data in writes) for _, writes in entries]
            new_tables = {path for path, _ in entries if path.endswith(".pages") and not os.path.exists(path)}
            has_room = not entries or self._cache.reserve(sum(sizes) + len(new_tables) * _CHECKSUM_TABLE_BYTES)
            for (path, writes), size in zip(entries, sizes, strict=True):
                if has_room or self._cache.reserve(size):
                    with open(self._cache.open(path), "r+b") as stream:
                        _write(stream, writes)
        except OSError as error:
            self._cache.note_failure(error)


def _write(stream: Any, writes: Iterable[Write]) -> None:
    for offset, data in writes:
        stream.seek(offset)
        stream.write(data)


def _lock_of(path: str, first: int, stop: int) -> tuple[int, int]:
    """The range of the file of locks that stands for some pages of an entry."""
    start = deflate.crc32(os.fsencode(os.path.basename(path))) * _ENTRY_PAGES
    return start + first, start + stop


class _Pages:
    """The pages that cover a range. They are numbered within their entry."""

    def __init__(self, cache: DiskCache, wanted: Range) -> None:
        self._wanted = wanted
        self.path = cache.path_of(wanted.file, f"{wanted.start // ENTRY_BYTES:x}", "pages")
        self._crc_seed = deflate.crc32(os.path.basename(self.path).encode())  # so that another entry's pages fail

        self._start = wanted.start - wanted.start % PAGE_BYTES  # in the object
        stop = min(wanted.file.size, ceil_div(wanted.start + len(wanted.out), PAGE_BYTES) * PAGE_BYTES)
        self._data = np.empty(stop - self._start, np.uint8).data

        first = self._start % ENTRY_BYTES // PAGE_BYTES
        self._numbers = range(first, first + ceil_div(len(self._data), PAGE_BYTES))
        self._missing = [self._numbers]  # the runs of pages that are absent or damaged

    @property
    def lock(self) -> tuple[int, int]:
        return _lock_of(self.path, self._missing[0].start, self._missing[-1].stop)

    def load(self) -> bool:
        """Read what the entry has, and return whether that is all."""
        first = self._numbers.start
        checksums = np.zeros(len(self._numbers), _CHECKSUM)
        with contextlib.suppress(OSError), open(self.path, "rb", buffering=0) as stream:
            stream.seek(first * _CHECKSUM.itemsize)
            stream.readinto(checksums.data.cast("B"))
            if checksums.any():
                stream.seek(_CHECKSUM_TABLE_BYTES + first * PAGE_BYTES)
                stream.readinto(self._data)
                os.utime(self.path)  # marks the entry as recently used

        self._missing = []
        for number, checksum in zip(self._numbers, checksums.tolist(), strict=True):
            if checksum == 0 or checksum != self._checksum_of(number):
                goes_on = self._missing and self._missing[-1].stop == number
                self._missing.append(range(self._missing.pop().start if goes_on else number, number + 1))
        return not self._missing

    def missing_ranges(self) -> list[Range]:
        entry_start = self._start - self._start % ENTRY_BYTES
        return [Range(self._wanted.file, entry_start + run[0] * PAGE_BYTES, self._of(run)) for run in self._missing]

    def writes(self) -> list[Write]:
        """What saves the missing pages, once they are fetched."""
        writes = []
        for run in self._missing:
            checksums = np.array([self._checksum_of(number) for number in run], _CHECKSUM)
            writes.append((_CHECKSUM_TABLE_BYTES + run.start * PAGE_BYTES, self._of(run)))
            writes.append((run.start * _CHECKSUM.itemsize, checksums.data.cast("B")))
        return writes

    def hand_over(self) -> None:
        _, start, out = self._wanted
        out[:] = self._data[start - self._start :][: len(out)]

    def _of(self, run: range) -> memoryview:
        first = self._numbers.start
        return self._data[(run.start - first) * PAGE_BYTES : (run.stop - first) * PAGE_BYTES]

    def _checksum_of(self, number: int) -> int:
        return _WRITTEN_BIT | deflate.crc32(self._of(range(number, number + 1)), self._crc_seed ^ number)


class _Object:
    """The entry for a whole object, or for its `last` bytes."""

    def __init__(self, cache: DiskCache, url: Url, last: int | None) -> None:
        self.url = url
        self.path = cache.object_path(url, f"{last or 0:x}")
        self.lock = _lock_of(self.path, 0, 1)
        self.found: Found = None

    @property
    def key(self) -> int:
        return hash((self.path, self.found and self.found[1]))

    def load(self) -> bool:
        self.found = None
        with contextlib.suppress(OSError), open(self.path, "rb") as stream:
            checksum, line, data = stream.read(_CHECKSUM.itemsize), stream.readline(), stream.read()
            if checksum == self._checksum_of(line, data):
                size, _, version = line[:-1].decode(errors="surrogateescape").partition(" ")
                self.found = data, Stat(int(size), version=version)
                os.utime(self.path)
        return self.found is not None

    def writes(self) -> list[Write]:
        assert self.found is not None
        data, stat = self.found
        line = f"{stat.size} {stat.version}\n".encode(errors="surrogateescape")
        head = self._checksum_of(line, data) + line
        return [(0, memoryview(head)), (len(head), memoryview(data))]

    def _checksum_of(self, line: bytes, data: Any) -> bytes:
        seed = deflate.crc32(os.path.basename(self.path).encode() + line)
        return (_WRITTEN_BIT | deflate.crc32(data, seed)).to_bytes(_CHECKSUM.itemsize, "little")
