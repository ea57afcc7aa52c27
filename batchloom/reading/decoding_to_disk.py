"""Writing all values of an encoded array to a plain file, in little memory however large its chunks are."""

import contextlib
import itertools
import math
import os
import tempfile
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from batchloom.formats.array import Array, Box
from batchloom.formats.npz import ZIP_FAULTS, CompressedMember
from batchloom.kernel.tables import DecodeStep, codec_of
from batchloom.reading import engine
from batchloom.sizes import MIB
from batchloom.storage.parallel import parallel_map
from batchloom.storage.store import Store

PIECE_BYTES = 8 * MIB  # in memory at a time, on each thread
_STREAMED_BYTES = 32 * MIB  # a smaller chunk is decoded in memory, which is faster
_MOST_THREADS = 8  # with a piece each, which bounds the memory
# zlib is the one codec that Python can feed piece by piece.
_STREAMED_CODECS = (codec_of([DecodeStep.ZLIB]), codec_of([DecodeStep.ZLIB, DecodeStep.SHUFFLE]))


def is_fortran(array: Array) -> bool:
    """Whether the file gets the first axis innermost. A stream is written in the order that it comes in."""
    return isinstance(array, CompressedMember) and array.header.fortran


def write_decoded(array: Array, path: str) -> None:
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
            yield from member.stream(store, PIECE_BYTES)
        except ZIP_FAULTS as error:
            raise member.damage(error, range(member.shape[0])) from error


def _allocate(file: BinaryIO, size: int) -> None:
    """A full disk must fail here. In a write through a map it would kill the process."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
        return
    file.writelines(bytes(min(PIECE_BYTES, size - start)) for start in range(0, size, PIECE_BYTES))
    file.flush()


def _values_in(path: str, array: Array) -> np.ndarray:
    """A new map for each piece, so that the pages written so far do not count as this process's memory."""
    return np.asarray(np.memmap(path, array.stored, "r+", shape=array.shape))


def _boxes(shape: tuple[int, ...], chunks: tuple[int, ...], element_bytes: int) -> Iterator[Box]:
    """Boxes of whole chunks that tile a shape, each of about a piece."""
    sides = [min(side, length) for side, length in zip(chunks, shape, strict=True)]
    for axis in reversed(range(len(sides))):
        times = max(1, PIECE_BYTES // (math.prod(sides) * element_bytes))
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
        for start in range(offset, offset + size, PIECE_BYTES):
            data = store.read(array.file, start, min(PIECE_BYTES, offset + size - start)).tobytes()
            while left >= 0 and not inflater.eof:
                piece = inflater.decompress(data, PIECE_BYTES)
                if not piece:
                    break
                left -= len(piece)
                data = inflater.unconsumed_tail
                yield piece
    if left or not inflater.eof:
        raise array.damage("the compressed stream is broken", rows)
