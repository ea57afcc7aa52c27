"""`cache_decoded`: a plain copy in `cache_dir` stands in for an encoded array.

An entry is the array's bytes, then their CRC. One that has made way for others is decoded again when it is needed.
"""

import contextlib
import io
import itertools
import math
import os
import struct
import tempfile
import weakref
import zlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

import deflate
import numpy as np

from batchloom.formats.array import Array, Box, ContiguousArray
from batchloom.formats.container import Container
from batchloom.formats.npz import ZIP_FAULTS, CompressedMember
from batchloom.kernel.tables import DecodeStep, codec_of
from batchloom.reading import engine
from batchloom.sizes import MIB, format_bytes
from batchloom.storage.disk_cache import DiskCache, cache_of, digest
from batchloom.storage.files import File, Unreadable
from batchloom.storage.parallel import parallel_map
from batchloom.storage.retries import Count, count_nothing
from batchloom.storage.settings import StorageSettings, current_settings
from batchloom.storage.store import Store

_CRC = struct.Struct("<I")

_required_entries: weakref.WeakKeyDictionary[StorageSettings, "_RequiredEntries"] = weakref.WeakKeyDictionary()

_PIECE_BYTES = 8 * MIB  # in memory at a time, on each thread
_STREAMED_BYTES = 32 * MIB  # a smaller chunk is decoded in memory, which is faster
_MOST_THREADS = 8  # with a piece each, which bounds the memory
# zlib is the one codec that Python can feed piece by piece.
_STREAMED_CODECS = (codec_of([DecodeStep.ZLIB]), codec_of([DecodeStep.ZLIB, DecodeStep.SHUFFLE]))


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
        self.path = cache.path_of(array.file, digest(array.location, sources), "rows")

    def _crc_of(self, stream: io.BufferedIOBase) -> bytes:
        crc = deflate.crc32(os.path.basename(self.path).encode())
        for start in range(0, self.array.nbytes, _PIECE_BYTES):
            piece = stream.read(min(_PIECE_BYTES, self.array.nbytes - start))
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
            _write_decoded(self.array, temporary)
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
        super().__init__(file, array.name, array.shape, array.stored, 0, _is_fortran(array))
        self.borrowed_rows = array.borrowed_rows
        self._entry = entry

    @property
    def key(self) -> Hashable:
        return self._entry.path

    @property
    def identity(self) -> Hashable:
        return self._entry.array.identity


def open_for_reading(path: str) -> Container:
    """A container whose arrays will be read, so that `cache_decoded` applies to them."""
    container = engine.open_container(path)
    container.stand_in = _decoded_copy
    return container


def _decoded_copy(array: Array) -> Array:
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


def _is_fortran(array: Array) -> bool:
    """Whether the file gets the first axis innermost. A stream is written in the order that it comes in."""
    return isinstance(array, CompressedMember) and array.header.fortran


def _write_decoded(array: Array, path: str) -> None:
    """Raises `OSError` only for faults of the file that is written."""
    with Store() as store, open(path, "r+b") as target:
        if isinstance(array, CompressedMember):
            target.writelines(_member_pieces(array, store))
            return
        _allocate(target, array.nbytes)
        chunk_bytes = math.prod(array.chunks) * array.stored.itemsize

        def write(box: Box) -> None:
            if chunk_bytes > _STREAMED_BYTES and _can_stream(array, box):
                _stream_chunk(array, box, store, path)
            else:
                engine.read(array, box, store, _values_in(path, array)[box])

        threads = 1
        if chunk_bytes <= _STREAMED_BYTES:
            threads = min(_MOST_THREADS, 2 * (os.cpu_count() or 1))  # two a core, since they also wait for the disk
        for _ in parallel_map(write, _boxes(array.shape, array.chunks, array.stored.itemsize), threads):
            pass


def _member_pieces(member: CompressedMember, store: Store) -> Iterator[bytes]:
    with member.naming_errors():
        try:
            yield from member.stream(store, _PIECE_BYTES)
        except ZIP_FAULTS as error:
            raise member.damage(error, range(member.shape[0])) from error


def _allocate(file: BinaryIO, size: int) -> None:
    """A full disk must fail here. In a write through a map it would kill the process."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
        return
    file.writelines(bytes(min(_PIECE_BYTES, size - start)) for start in range(0, size, _PIECE_BYTES))
    file.flush()


def _values_in(path: str, array: Array) -> np.ndarray:
    """A new map for each piece, so that the pages written so far do not count as this process's memory."""
    return np.asarray(np.memmap(path, array.stored, "r+", shape=array.shape))


def _boxes(shape: tuple[int, ...], chunks: tuple[int, ...], element_bytes: int) -> Iterator[Box]:
    """Boxes of whole chunks that tile a shape, each of about a piece."""
    sides = [min(side, length) for side, length in zip(chunks, shape, strict=True)]
    for axis in reversed(range(len(sides))):
        times = max(1, _PIECE_BYTES // (math.prod(sides) * element_bytes))
        sides[axis] = min(shape[axis], sides[axis] * times)
    along_axes = [
        [slice(start, min(length, start + side)) for start in range(0, length, side)]
        for length, side in zip(shape, sides, strict=True)
    ]
    return itertools.product(*along_axes)


def _chunk_at(array: Array, box: Box) -> tuple[int, int, int]:
    """The offset, size and codec of the chunk in which a box starts."""
    storage = array.storage
    assert storage is not None and storage.index is not None
    index = storage.index
    cell = tuple(side.start // length for side, length in zip(box, storage.tile, strict=True))
    cell = cell[: index.sizes.ndim]
    skipped = 0 if index.skipped is None else int(index.skipped[cell])
    return int(index.offsets[cell]), int(index.sizes[cell]), storage.codec(skipped)


def _can_stream(array: Array, box: Box) -> bool:
    storage = array.storage
    if storage is None or storage.index is None or storage.record_bytes != array.stored.itemsize:
        return False
    if any(side.stop - side.start > length for side, length in zip(box, storage.tile, strict=True)):
        return False
    _, size, codec = _chunk_at(array, box)
    return size > 0 and codec in _STREAMED_CODECS


def _stream_chunk(array: Array, box: Box, store: Store, path: str) -> None:
    """Inflate into a nameless file, and from there unshuffle and trim a piece at a time."""
    offset, size, codec = _chunk_at(array, box)
    width = array.stored.itemsize
    with tempfile.TemporaryFile(dir=os.path.dirname(path)) as inflated:
        rows = range(box[0].start, box[0].stop)
        inflated.writelines(_inflated(array, offset, size, rows, store))
        inflated.flush()
        box_shape = tuple(side.stop - side.start for side in box)
        for piece in _boxes(box_shape, (1,) * len(box), width):
            if codec == codec_of([DecodeStep.ZLIB]):
                chunk = np.asarray(np.memmap(inflated, np.uint8, "r", shape=(*array.chunks, width)))
            else:
                byte_planes = np.memmap(inflated, np.uint8, "r", shape=(width, *array.chunks))
                chunk = np.moveaxis(byte_planes, 0, -1)
            target = np.memmap(path, np.uint8, "r+", shape=(*array.shape, width))
            target[box][piece] = chunk[piece]


def _inflated(array: Array, offset: int, size: int, rows: range, store: Store) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    left = math.prod(array.chunks) * array.stored.itemsize
    with array.naming_errors(), contextlib.suppress(zlib.error):
        for start in range(offset, offset + size, _PIECE_BYTES):
            data = store.read(array.file, start, min(_PIECE_BYTES, offset + size - start)).tobytes()
            while left >= 0 and not inflater.eof:
                piece = inflater.decompress(data, _PIECE_BYTES)
                if not piece:
                    break
                left -= len(piece)
                data = inflater.unconsumed_tail
                yield piece
    if left or not inflater.eof:
        raise array.damage("the compressed stream is broken", rows)
