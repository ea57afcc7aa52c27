"""Undoing a chunk's filters from Python, with libraries that release the GIL."""

import struct
from collections.abc import Callable
from typing import Any

import deflate
import numpy as np

from batchloom.kernel import libraries
from batchloom.kernel.tables import (
    BAD_CHECKSUM,
    BAD_CRC,
    BAD_STREAM,
    CHECKSUM_BYTES,
    WRONG_SIZE,
    Bytes,
    DecodeStep,
    steps_of,
)

Buffer = Any  # anything that a memoryview can wrap

_LIBRARY_FAULTS = (deflate.DeflateError, ValueError, RuntimeError, IndexError, struct.error)
_BLOSC_HEADER_BYTES = 16
_BLOSC_SMALLEST_BLOCK_LIMIT = 2**16  # a tiny chunk may name a block that is larger than itself
_LZ4_HEADER_BYTES = 12
_LZ4_SIZE_BYTES = 4


class DecodeError(Exception):
    """Why a chunk does not decode."""


def _lzf(data: Buffer, size: int) -> Buffer:
    decompress = libraries.lzf_of_h5py()
    if decompress is None:
        raise ImportError("lzf chunks need the compiled kernel here. Unset BATCHLOOM_NO_KERNEL.")
    out = np.empty(size, np.uint8)
    written = decompress(bytes(data), len(data), out.ctypes.data, size)
    if not written:
        raise DecodeError(BAD_STREAM)
    return out[:written].data


def _zstd(data: Buffer, size: int) -> Buffer:
    from numcodecs import zstd

    # With a larger buffer than the frame fills, the rest would pass for data.
    if _size_in_zstd_header(data) not in (None, size):
        raise DecodeError(WRONG_SIZE)
    return zstd.decompress(data, bytearray(size))


def _size_in_zstd_header(frame: Buffer) -> int | None:
    """The frame's content size, as RFC 8878 lays it out."""
    descriptor = frame[4]  # after the magic number
    single_segment = bool(descriptor & 0x20)
    size_flag = descriptor >> 6
    if not size_flag and not single_segment:
        return None
    width = 2**size_flag
    window_bytes = 0 if single_segment else 1
    dictionary_bytes = (0, 1, 2, 4)[descriptor & 3]
    start = 5 + window_bytes + dictionary_bytes
    size = int.from_bytes(frame[start : start + width], "little")
    return size + 256 if width == 2 else size


def _blosc(data: Buffer, size: int) -> Buffer:
    from numcodecs import blosc

    # Blosc trusts its header and would read past the buffer.
    decoded, block, stored = struct.unpack_from("<III", data, 4)
    if decoded != size or not _BLOSC_HEADER_BYTES <= stored <= len(data):
        raise DecodeError(WRONG_SIZE)
    if not 0 < block <= max(size, _BLOSC_SMALLEST_BLOCK_LIMIT):
        raise DecodeError(WRONG_SIZE)
    return blosc.decompress(data, bytearray(size))


def _lz4(data: Buffer, size: int) -> Buffer:
    """HDF5's LZ4 filter: the total size, the size of a block, then each block behind its stored size."""
    from numcodecs import lz4

    total, block = struct.unpack_from(">QI", data)
    if total != size or not block:
        raise DecodeError(WRONG_SIZE)
    data = memoryview(data)
    out = bytearray(size)
    offset = _LZ4_HEADER_BYTES
    for start in range(0, size, block):
        target = memoryview(out)[start : start + block]
        (stored,) = struct.unpack_from(">I", data, offset)
        offset += _LZ4_SIZE_BYTES
        payload = data[offset : offset + stored]
        offset += stored
        if len(payload) != stored:
            raise DecodeError(BAD_STREAM)
        if stored == len(target):  # kept raw, since it did not shrink
            target[:] = payload
        else:
            lz4.decompress(struct.pack("<I", len(target)) + payload, target)
    return out


def _without_fletcher32(data: Buffer) -> Buffer:
    from numcodecs.fletcher32 import Fletcher32

    if len(data) <= CHECKSUM_BYTES:
        raise DecodeError(WRONG_SIZE)
    try:
        return Fletcher32().decode(data)
    except RuntimeError:
        raise DecodeError(BAD_CHECKSUM) from None


_DECOMPRESSORS: dict[DecodeStep, Callable[[Buffer, int], Buffer]] = {
    DecodeStep.ZLIB: deflate.zlib_decompress,
    DecodeStep.DEFLATE: deflate.deflate_decompress,
    DecodeStep.LZF: _lzf,
    DecodeStep.ZSTD: _zstd,
    DecodeStep.LZ4: _lz4,
    DecodeStep.BLOSC: _blosc,
}


def unshuffle(shuffled: Bytes, width: int, out: Bytes) -> None:
    """Interleave byte planes. Both arrays hold one chunk a row; bytes past the last element stay put."""
    count = shuffled.shape[1] // width
    end = count * width
    planes = shuffled[:, :end].reshape(len(shuffled), width, count)
    if width in (2, 4, 8) and end == shuffled.shape[1]:
        _join_planes(planes, out)
        return
    for plane in range(width):
        out[:, plane:end:width] = planes[:, plane]
    out[:, end:] = shuffled[:, end:]


def _join_planes(planes: np.ndarray, out: Bytes) -> None:
    """Join planes in pairs by arithmetic, which is vectorised: for 4 bytes, twice as fast as strided copies."""
    chunks, _, count = planes.shape
    while planes.shape[1] > 1:
        pairs = planes.shape[1] // 2
        wider = np.dtype(f"<u{2 * planes.itemsize}")
        joined = out.view(wider)[:, None] if pairs == 1 else np.empty((chunks, pairs, count), wider)
        low_planes = planes[:, 0::2]
        high_planes = planes[:, 1::2]
        np.multiply(high_planes, wider.type(256**planes.itemsize), out=joined, dtype=wider)
        joined |= low_planes
        planes = joined


def _unshuffled(chunk: Buffer, width: int) -> Buffer:
    out = np.empty(len(chunk), np.uint8)
    unshuffle(np.frombuffer(chunk, np.uint8)[None], width, out[None])
    return out.data


def decode(chunks: list[Buffer], codec: int, size: int, width: int, checksum: int, out: Bytes | None = None) -> Bytes:
    """Chunks of one kind, each decoded to a row of `size` bytes, in `out` if it is given."""
    steps = list(steps_of(codec))
    # Nearly always the shuffle is undone last, and then for all chunks in one go.
    shuffled = steps[-1] == DecodeStep.SHUFFLE
    if shuffled:
        steps.pop()
    for number, step in enumerate(steps, 1):
        checksums_left = steps[number:].count(DecodeStep.FLETCHER32)
        expected = size + CHECKSUM_BYTES * checksums_left
        try:
            chunks = _undo(step, chunks, expected, width, checksum)
        except _LIBRARY_FAULTS as error:
            raise DecodeError(BAD_STREAM) from error
    if set(map(len, chunks)) != {size}:
        raise DecodeError(WRONG_SIZE)
    joined = chunks[0] if len(chunks) == 1 else b"".join(chunks)
    decoded = np.frombuffer(joined, np.uint8).reshape(len(chunks), size)
    if out is None and not shuffled:
        return decoded
    if out is None:
        out = np.empty_like(decoded)
    if shuffled:
        unshuffle(decoded, width, out)
    else:
        out[...] = decoded
    return out


def _undo(step: DecodeStep, chunks: list[Buffer], size: int, width: int, checksum: int) -> list[Buffer]:
    if step == DecodeStep.FLETCHER32:
        return [_without_fletcher32(chunk) for chunk in chunks]
    if step == DecodeStep.SHUFFLE:
        return [_unshuffled(chunk, width) for chunk in chunks]
    decompress = _DECOMPRESSORS[step]
    chunks = [decompress(chunk, size) for chunk in chunks]
    if set(map(len, chunks)) != {size}:
        raise DecodeError(WRONG_SIZE)
    if step == DecodeStep.DEFLATE and any(deflate.crc32(chunk) != checksum for chunk in chunks):
        raise DecodeError(BAD_CRC)
    return chunks
