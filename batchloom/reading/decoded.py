"""`cache_decoded`: a plain copy in `cache_dir` stands in for an encoded array.

An entry is the array's bytes, then their CRC. One that has made way for others is decoded again when it is needed.
"""

import contextlib
import io
import os
import struct
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field

import deflate

from batchloom.formats.array import Array
from batchloom.formats.contiguous import ContiguousArray
from batchloom.reading.decoding_to_disk import PIECE_BYTES, is_fortran, write_decoded
from batchloom.sizes import format_bytes
from batchloom.storage.disk_cache import DiskCache, cache_of, digest
from batchloom.storage.files import File, Unreadable
from batchloom.storage.retries import Count, count_nothing
from batchloom.storage.settings import StorageSettings, current_settings

_CRC = struct.Struct("<I")

_required_entries: weakref.WeakKeyDictionary[StorageSettings, "_RequiredEntries"] = weakref.WeakKeyDictionary()


@dataclass
class _RequiredEntries:
    """The entries of the data that is opened with one set of settings. They must fit side by side."""

    paths: set[str] = field(default_factory=set)
    size: int = 0


class DecodedEntry:
    """The file in `cache_dir` that holds one array's decoded bytes."""

    def __init__(self, array: Array, cache: DiskCache) -> None:
        self.array = array
        self.cache = cache
        self.size = array.nbytes + _CRC.size
        sources = sorted(map(repr, getattr(array, "sources", ())))  # of a virtual array
        self.path = cache.path_of(array.file, digest(array.place, sources), "rows")

    def _crc_of(self, stream: io.BufferedIOBase) -> bytes:
        crc = deflate.crc32(os.path.basename(self.path).encode())
        for start in range(0, self.array.nbytes, PIECE_BYTES):
            piece = stream.read(min(PIECE_BYTES, self.array.nbytes - start))
            crc = deflate.crc32(piece, crc)
        return _CRC.pack(crc)

    def is_whole(self) -> bool:
        try:
            with open(self.path, "rb") as stream:
                return self._crc_of(stream) == stream.read(_CRC.size + 1)  # one more, to notice a longer file
        except OSError:
            return False

    def make_whole(self) -> None:
        if self.is_whole():
            return
        try:
            with self.cache.sole_writer(self.path):
                if not self.is_whole():  # unless another rank was at it
                    self._write()
        except OSError as error:
            raise Unreadable(
                f"its {format_bytes(self.size)} of decoded rows cannot be written to {self.cache.folder} "
                f"({error.strerror}). Make room there, choose another `cache_dir`, or unset `cache_decoded`"
            ) from None

    def _write(self) -> None:
        self.cache.remove(self.path)
        self.cache.reserve(self.size)
        with self.cache.writing(self.path, self.size) as temporary:
            write_decoded(self.array, temporary)
            with open(temporary, "r+b") as stream:
                stream.write(self._crc_of(stream))


@dataclass(frozen=True, slots=True, kw_only=True)
class DecodedFile(File):
    """A decoded copy. Its `path` is the source's, which users know, and it changes when the source does."""

    entry_path: str
    entry: DecodedEntry = field(compare=False, repr=False)

    def open(self) -> io.FileIO:
        try:
            stream = io.FileIO(self.entry_path)
        except FileNotFoundError:
            self.entry.make_whole()
            stream = io.FileIO(self.entry_path)
        with contextlib.suppress(OSError):
            os.utime(self.entry_path)  # marks it as used
        return stream

    def check(self, descriptor: int | None = None, count: Count = count_nothing) -> None:
        source = self.entry.array.file
        if descriptor is None or not source.distant:
            source.check(count=count)
        if descriptor is not None and os.stat(descriptor).st_size != self.entry.size:
            raise Unreadable(f"its decoded copy {self.entry_path} was cut short. Start again, which decodes it anew")


class DecodedArray(ContiguousArray):
    """An encoded array, as it is read from its decoded copy."""

    method = "mapped: decoded once into cache_dir"

    def __init__(self, entry: DecodedEntry) -> None:
        array = entry.array
        source = array.file
        file = DecodedFile(source.path, array.nbytes, source.mtime_ns, source.inode, entry_path=entry.path, entry=entry)
        super().__init__(file, array.name, array.shape, array.stored, 0, is_fortran(array))
        self.borrowed_rows = array.borrowed_rows
        self._entry = entry

    @property
    def key(self) -> Hashable:
        return self._entry.path

    @property
    def identity(self) -> Hashable:
        return self._entry.array.identity


def decoded_copy(array: Array) -> Array:
    """The array itself, unless `cache_decoded` is set and applies to it."""
    settings = current_settings()
    cache = cache_of(settings)
    if cache is None or not settings.cache_decoded:
        return array
    if not (array.encoded and array.shape and array.nbytes):
        return array
    if array.stored.hasobject or array.base is not array:  # objects have no plain bytes, and a view shares its base's
        return array
    if not cache.can_cache(array.file):
        raise Unreadable("the store gives no version of it, so a decoded copy might be outdated. Unset `cache_decoded`")
    entry = DecodedEntry(array, cache)
    _check_room(entry, _required_entries.setdefault(settings, _RequiredEntries()))
    entry.make_whole()
    return DecodedArray(entry)


def _check_room(entry: DecodedEntry, required: _RequiredEntries) -> None:
    if entry.path not in required.paths:
        required.paths.add(entry.path)
        required.size += entry.size
    try:
        limit = entry.cache.limit
    except OSError as error:
        raise Unreadable(f"{entry.cache.folder} cannot be written ({error.strerror}). Check `cache_dir`") from None
    if required.size > limit:
        size = format_bytes(required.size)
        raise Unreadable(
            f"the decoded rows take at least {size}, and the cache may hold {format_bytes(limit)}. "
            "Raise `cache_limit`, or unset `cache_decoded`"
        )
