"""`cache_decoded` for images: a file in `cache_dir` that keeps the pixels of each image under a hash of its bytes.

    | a hash table of entries | pixels | pixels | ...

So pixels are never outdated, whatever happens to the source. Processes share the file without locks: pixels are only
appended, and their entry counts only once its checksum has been seen to fit them.
"""

import math
import mmap
import os
import struct
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import PIL
import simplejpeg
import xxhash

from batchloom.kernel.tables import Bytes
from batchloom.reading.field import Field
from batchloom.sizes import format_bytes
from batchloom.storage.disk_cache import DiskCache, digest
from batchloom.storage.files import File
from batchloom.storage.handle import maps_allowed

_ENTRY = struct.Struct("<16sQQ")  # the hash of the file, where its pixels start, and their checksum
_MOST_PROBES = 64  # which a table that is half empty hardly ever needs
_MOST_SLOTS = 2**30
_MOST_IN_A_ROW = 64
_USED_SHARE = 0.9  # of the limit: an eviction frees the rest, so it never has to take these files

_open_caches: "weakref.WeakSet[PixelCache]" = weakref.WeakSet()


class _IndexSnapshot(NamedTuple):
    """The file at one time."""

    version: tuple[int, int, int]  # its size comes first
    mapped: Bytes | None
    checked: np.ndarray  # for each slot, a mix of the entry whose pixels were found sound


class PixelCache:
    """For the images of one source, of which there are about `count`. Safe from any thread.

    The file is made on first use. If the disk fails or the limit is reached, images are decoded as without a cache.
    """

    def __init__(self, cache: DiskCache, source: File, name: str, count: int) -> None:
        self._cache = cache
        # Entries of other versions are removed, so this keeps apart from those of the source itself.
        self._source = File(f"pixels of {source.path}", source.size, source.mtime_ns, source.inode)
        self._slots = min(_MOST_SLOTS, 2 << max(_MOST_PROBES, count).bit_length())
        self._table_bytes = self._slots * _ENTRY.size + mmap.PAGESIZE
        self._part = digest(name, self._slots, PIL.__version__, simplejpeg.__version__)
        self._lock = threading.Lock()  # for the position of each descriptor
        self._view: _IndexSnapshot | None = None
        self._path = ""
        self._size = 0
        self._takes_more = True
        self.pid = os.getpid()

    def find(self, keys: list[bytes], sizes: list[int]) -> list[Bytes | None]:
        """The pixels under each key, read-only, or None where there are none."""
        try:
            view = self._current_view()
            return [self._find(view, key, size) for key, size in zip(keys, sizes, strict=True)]
        except OSError as error:
            self._give_up(error)
            return [None] * len(keys)

    def add(self, key: bytes, pixels: Bytes) -> None:
        """Keep the pixels that `find` lacked."""
        try:
            if self._takes_more and self._has_room(len(pixels)):
                self._append(key, pixels)
        except OSError as error:
            self._give_up(error)

    def _find(self, view: _IndexSnapshot, key: bytes, size: int) -> Bytes | None:
        for slot in self._slots_of(key):
            found, offset, checksum = _ENTRY.unpack(self._bytes(view, slot * _ENTRY.size, _ENTRY.size).data)
            if not offset:
                break
            if found == key and offset + size <= view.version[0]:
                pixels = self._bytes(view, offset, size)
                mix = checksum ^ offset ^ _seed_of(key)
                if view.checked[slot] == mix or _checksum(key, pixels) == checksum:
                    view.checked[slot] = mix
                    return pixels
        return None

    def _slots_of(self, key: bytes) -> range:
        first = _seed_of(key) % (self._slots - _MOST_PROBES)
        return range(first, first + _MOST_PROBES)

    def _bytes(self, view: _IndexSnapshot, offset: int, size: int) -> Bytes:
        return self._read(offset, size) if view.mapped is None else view.mapped[offset : offset + size]

    def _read(self, offset: int, size: int) -> Bytes:
        with self._lock:
            self._stream.seek(offset)
            return np.frombuffer(self._stream.read(size).ljust(size, b"\0"), np.uint8)

    def _current_view(self) -> _IndexSnapshot:
        """After any change, all checksums are checked anew. And to touch the map of a file that has shrunk is fatal."""
        with self._lock:
            if not self._path:
                self._open()
            if os.fstat(self._stream.fileno()).st_size < self._table_bytes:
                self._stream.seek(self._table_bytes - 1)
                self._stream.write(b"\0")  # unlike a truncation, this cannot cut what another process has just added
            status = os.fstat(self._stream.fileno())
            version = status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if self._view is None or self._view.version != version:
                self._size = status.st_size - self._table_bytes
                self._view = _IndexSnapshot(version, self._map(status.st_size), np.zeros(self._slots, np.uint64))
            return self._view

    def _map(self, size: int) -> Bytes | None:
        if not maps_allowed():
            return None
        return np.frombuffer(mmap.mmap(self._stream.fileno(), size, access=mmap.ACCESS_READ), np.uint8)

    def _open(self) -> None:
        path = self._cache.path_of(self._source, self._part, "rows")
        self._stream = open(self._cache.open(path), "r+b", buffering=0)  # noqa: SIM115 - it lives as long as this
        weakref.finalize(self, self._stream.close)
        self._end = open(path, "ab", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._end.close)
        os.utime(path)  # marks it as used
        self._path = path
        _open_caches.add(self)

    def _has_room(self, size: int) -> bool:
        sizes = {other._path: other._size for other in list(_open_caches) if other._cache is self._cache}
        if sum(sizes.values()) + size <= self._cache.limit * _USED_SHARE and self._cache.reserve(size):
            return True
        self._takes_more = False
        self._cache.warn(
            f"The decoded images take more than the {format_bytes(self._cache.limit)} that cache_dir may hold, so the "
            "others are decoded each time. Raise `cache_limit` to keep them all."
        )
        return False

    def _append(self, key: bytes, pixels: Bytes) -> None:
        slots = self._slots_of(key)
        checksum = _checksum(key, pixels)
        with self._lock:
            self._end.write(pixels.data)
            stop = self._end.tell()
            self._size = stop - self._table_bytes
            self._stream.seek(slots.start * _ENTRY.size)
            entries = _ENTRY.iter_unpack(self._stream.read(len(slots) * _ENTRY.size))
            slot = next((slot for slot, (_, offset, _) in zip(slots, entries, strict=False) if not offset), None)
            if slot is not None:
                self._stream.seek(slot * _ENTRY.size)
                self._stream.write(_ENTRY.pack(key, stop - len(pixels), checksum))
        is_evicted = not os.fstat(self._stream.fileno()).st_nlink
        if slot is None:  # it is full of images that have since changed, so the next run starts afresh
            self._cache.remove(self._path)
        if slot is None or is_evicted:
            self._takes_more = False

    def _give_up(self, error: OSError) -> None:
        self._takes_more = False
        self._cache.note_failure(error)


def pixel_cache_of(fields: Sequence[Field]) -> PixelCache | None:
    """One for all of a dataset's fields that may hold images, if they have `cache_decoded`."""
    fields = [field for field in fields if field.dtype.kind in "OS" or field.dtype == np.uint8]
    arrays = [field.arrays[0].base for field in fields]
    if not arrays or arrays[0].pixel_cache is None:
        return None
    names = repr([array.name for array in arrays])
    return PixelCache(arrays[0].pixel_cache, arrays[0].file, names, sum(map(_most_images, fields)))


def _most_images(field: Field) -> int:
    """A field of uint8 has each file along its last axis, unless it is pixels already."""
    if field.dtype == np.uint8:
        return len(field) * min(math.prod(field.row_shape[:-1]), _MOST_IN_A_ROW)
    return len(field) * math.prod(field.row_shape)


def key_of(file: bytes, options: int) -> bytes:
    """`options` stands for all but the file that its pixels depend on."""
    return xxhash.xxh3_128_digest(file, options)


def _seed_of(key: bytes) -> int:
    return int.from_bytes(key[:8], "little")


def _checksum(key: bytes, pixels: Bytes) -> int:
    return xxhash.xxh3_64_intdigest(pixels.data, _seed_of(key))
