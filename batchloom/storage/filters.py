"""Undoing HDF5's filters with codecs that release the GIL."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import deflate
import numpy as np

from batchloom.storage.files import Bytes, Unreadable

GZIP, SHUFFLE, FLETCHER32, BLOSC, LZ4, ZSTD = 1, 2, 3, 32001, 32004, 32015
_BLOSC_SNAPPY = 3  # not built into numcodecs

_LARGE_CHUNK_BYTES = 32 * 1024  # smaller ones are joined first: a second copy costs less than a call for each

Buffer = Any  # anything that a memoryview can wrap


def _zstd(data: Buffer, size: int) -> Buffer:
    from numcodecs import zstd

    # With a larger buffer than the frame fills, the rest would pass for data.
    descriptor = data[4]
    single = descriptor >> 5 & 1
    width = (single, 2, 4, 8)[descriptor >> 6]
    at = 5 + (not single) + (0, 1, 2, 4)[descriptor & 3]
    if width and int.from_bytes(data[at : at + width], "little") + 256 * (width == 2) != size:
        raise ValueError("its Zstandard header gives another size")
    return zstd.decompress(data, bytearray(size))


def _blosc(data: Buffer, size: int) -> Buffer:
    from numcodecs import blosc

    # Blosc trusts its header and would read past the buffer.
    decoded, block, stored = struct.unpack_from("<III", data, 4)
    if decoded != size or not 16 <= stored <= len(data) or not 0 < block <= max(size, 2**16):
        raise ValueError("its Blosc header gives other sizes")
    return blosc.decompress(data, bytearray(size))


def _lz4(data: Buffer, size: int) -> Buffer:
    from numcodecs import lz4

    total, block = struct.unpack_from(">QI", data)
    if total != size or not block:
        raise ValueError("its LZ4 header gives another size")
    data, out, at = memoryview(data), bytearray(size), 12
    for start in range(0, size, block):
        target = memoryview(out)[start : start + block]
        (stored,) = struct.unpack_from(">I", data, at)
        payload, at = data[at + 4 : at + 4 + stored], at + 4 + stored
        if stored == len(target):  # kept raw, since it did not shrink
            target[:] = payload
        else:
            lz4.decompress(struct.pack("<I", len(target)) + payload, target)
    return out


def _strip_fletcher32(data: Buffer) -> Buffer:
    from numcodecs.fletcher32 import Fletcher32

    if len(data) <= 4:
        raise ValueError("it is too short to hold a checksum")
    return Fletcher32().decode(data)


_DECOMPRESSORS: dict[int, Callable[[Buffer, int], Buffer]] = {
    GZIP: deflate.zlib_decompress,
    BLOSC: _blosc,
    LZ4: _lz4,
    ZSTD: _zstd,
}
_FAULTS = (deflate.DeflateError, ValueError, RuntimeError, IndexError, struct.error)


def unshuffle(shuffled: Bytes, width: int, out: Bytes) -> None:
    """Interleave byte planes. Both arrays hold one chunk a row; bytes past the last element stay put."""
    count = shuffled.shape[1] // width
    end = count * width
    planes = shuffled[:, :end].reshape(len(shuffled), width, count)
    if width in (2, 4, 8) and end == shuffled.shape[1]:
        # Joining planes in pairs by arithmetic is vectorised: for 4 bytes, twice as fast as strided copies.
        while (pairs := planes.shape[1] // 2) > 0:
            wider = np.dtype(f"<u{2 * planes.itemsize}")
            joined = out.view(wider)[:, None] if pairs == 1 else np.empty((len(planes), pairs, count), wider)
            np.multiply(planes[:, 1::2], wider.type(256**planes.itemsize), out=joined, dtype=wider)
            joined |= planes[:, 0::2]
            planes = joined
        return
    for plane in range(width):
        out[:, plane:end:width] = planes[:, plane]
    out[:, end:] = shuffled[:, end:]


@dataclass(frozen=True, slots=True)
class Filter:
    id: int
    parameters: tuple[int, ...]
    name: str


@dataclass(frozen=True, slots=True)
class Pipeline:
    """An array's filters, in the order that the writer applied them."""

    filters: tuple[Filter, ...]

    def obstacle(self) -> str | None:
        """Why these filters must be left to h5py, if they must."""
        for step in self.filters:
            known = step.id in _DECOMPRESSORS or step.id == FLETCHER32
            if step.id == SHUFFLE:
                known = bool(step.parameters) and step.parameters[0] > 0
            if not known or (step.id == BLOSC and step.parameters[6:7] == (_BLOSC_SNAPPY,)):
                return f"the {step.name} filter"
        if sum(step.id in _DECOMPRESSORS for step in self.filters) > 1:
            return "two compressors in turn"
        return None

    def decode(self, chunks: list[Buffer], skipped: int, out: Bytes) -> None:
        """Fill each row of `out` from one chunk. Bit i of `skipped` says that filter i was not applied."""
        steps = [step for bit, step in enumerate(self.filters) if not skipped >> bit & 1]
        size = out.shape[1]
        # Nearly always the shuffle came first, and then all chunks are unshuffled in one go.
        width = steps.pop(0).parameters[0] if steps and steps[0].id == SHUFFLE else 1
        try:
            while steps:
                step = steps.pop()
                expected = size + 4 * sum(earlier.id == FLETCHER32 for earlier in steps)
                chunks = _undo(step, chunks, expected)
        except _FAULTS as error:
            raise Unreadable(f"{step.name}: {error}") from error
        if set(map(len, chunks)) != {size}:
            raise Unreadable(f"it does not decode to {size} bytes")
        together = 1 if size >= _LARGE_CHUNK_BYTES else len(chunks)
        for at in range(0, len(chunks), together):
            joined = chunks[at] if together == 1 else b"".join(chunks)
            decoded = np.frombuffer(joined, np.uint8).reshape(together, size)
            if width > 1:
                unshuffle(decoded, width, out[at : at + together])
            else:
                out[at : at + together] = decoded


def _undo(step: Filter, chunks: list[Buffer], size: int) -> list[Buffer]:
    if step.id == FLETCHER32:
        return [_strip_fletcher32(chunk) for chunk in chunks]
    if step.id == SHUFFLE:
        plain = [np.empty(len(chunk), np.uint8) for chunk in chunks]
        for chunk, out in zip(chunks, plain, strict=True):
            unshuffle(np.frombuffer(chunk, np.uint8)[None], step.parameters[0], out[None])
        return [out.data for out in plain]
    decompress = _DECOMPRESSORS[step.id]
    return [decompress(chunk, size) for chunk in chunks]
