"""Decoding a long deflated stream bit by bit, with a decoder that can be copied to go on from the same place later."""

import copy
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batchloom.kernel.tables import (
    BAD_CHECKSUM,
    BAD_STREAM,
    CHECKSUM_BYTES,
    DAMAGE,
    WRONG_SIZE,
    Bytes,
    DecodeStep,
    codec_of,
)
from batchloom.sizes import KIB
from batchloom.storage.files import File

ReadBytes = Callable[[File, int, int], Bytes]  # from an offset, so many

_SPARE_INPUT = 1.1  # times what the stream's mean ratio suggests, so that a second read is seldom needed
_LEAST_INPUT_BYTES = 2 * KIB
_PIECES_IN_A_REQUEST = 4  # across a network, where each read has its price
_FLETCHER_MODULUS = 2**16 - 1
_FLETCHER_PIECE_BYTES = 256 * KIB  # whose sums stay far below 64 bits


class Stream(NamedTuple):
    """The `size` bytes from `offset` of a file, which inflate to `decoded_size`."""

    file: File
    offset: int
    size: int
    decoded_size: int
    crc: int | None  # of a ZIP member, which is bare deflate. None for zlib's format, which has its own checksum
    has_fletcher32: bool = False  # in the bytes that follow it


class Layers(NamedTuple):
    """What else was done to a deflated chunk."""

    is_zip_member: bool = False
    checksum_bytes: int = 0  # after the stored stream
    inner_checksum_bytes: int = 0  # after the decoded bytes. zlib's own checksum covers them too
    is_shuffled: bool = False
    shuffled_checksum_bytes: int = 0  # those of the inner ones that were shuffled along


def _known_layers() -> dict[int, Layers]:
    shuffle, checksum = DecodeStep.SHUFFLE, DecodeStep.FLETCHER32
    after_inflating = {
        (): Layers(),
        (shuffle,): Layers(is_shuffled=True),
        (checksum,): Layers(inner_checksum_bytes=CHECKSUM_BYTES),
        (checksum, shuffle): Layers(inner_checksum_bytes=CHECKSUM_BYTES, is_shuffled=True),
        (shuffle, checksum): Layers(False, 0, CHECKSUM_BYTES, True, shuffled_checksum_bytes=CHECKSUM_BYTES),
    }
    known = {codec_of([DecodeStep.DEFLATE]): Layers(is_zip_member=True)}
    for steps, layers in after_inflating.items():
        known[codec_of([DecodeStep.ZLIB, *steps])] = layers
        known[codec_of([checksum, DecodeStep.ZLIB, *steps])] = layers._replace(checksum_bytes=CHECKSUM_BYTES)
    return known


LAYERS = _known_layers()  # by each codec whose chunks can be read in parts


class DamagedStream(Exception):
    """`cause` is words for the damage."""

    def __init__(self, stream: Stream, cause: str) -> None:
        super().__init__(stream, cause)
        self.stream = stream
        self.cause = cause


class StoredBytes:
    """A stream's bytes as they are stored, for one thread that goes through them from front to back."""

    def __init__(self, stream: Stream, read: ReadBytes, piece_bytes: int) -> None:
        self.stream = stream
        self._read = read
        self._piece_bytes = piece_bytes
        self._most_bytes = piece_bytes * (_PIECES_IN_A_REQUEST if stream.file.distant else 1)
        self._start = 0
        self._data = memoryview(b"")

    def at(self, start: int, wanted: int) -> memoryview:
        """Some bytes from `start`, for a decoder that has `wanted` bytes to give. None are left at the end."""
        stream = self.stream
        if not 0 <= start - self._start < len(self._data):
            likely = int(_SPARE_INPUT * wanted * stream.size / stream.decoded_size) + _LEAST_INPUT_BYTES
            size = min(likely, self._most_bytes, stream.size - start)
            self._data = self._read(stream.file, stream.offset + start, size).data
            self._start = start
        return self._data[start - self._start :][: self._piece_bytes]  # zlib copies what it leaves over


class Decoder:
    """A place in a stream: `position` among the decoded bytes. It is for one thread, but any may copy it."""

    def __init__(self, stream: Stream) -> None:
        self.position = 0
        self._consumed = 0  # of the stored bytes
        self._held = b""  # decoded, but not yet given out
        self._inflater = zlib.decompressobj(zlib.MAX_WBITS if stream.crc is None else -zlib.MAX_WBITS)

    def copy(self) -> "Decoder":
        twin = copy.copy(self)
        twin._inflater = self._inflater.copy()
        if twin._inflater.unconsumed_tail:  # only another call lets go of that, and it may give a byte
            twin._held = twin._inflater.decompress(b"", 1)
        return twin

    def decode(self, size: int, stored: StoredBytes, goal: int) -> bytes:
        """The next `size` bytes, on the way to the position `goal`. It may raise `zlib.error` too."""
        pieces = [self._held] if self._held else []
        missing = size - len(self._held)
        self._held = b""
        while missing:
            if self._inflater.eof:
                raise DamagedStream(stored.stream, DAMAGE[WRONG_SIZE])
            pieces.append(self._step(missing, stored, goal - self.position - size + missing))
            missing -= len(pieces[-1])
        self.position += size
        return b"".join(pieces)

    def finish(self, stored: StoredBytes) -> None:
        """Check that the stream ends here. That is where zlib compares its own checksum."""
        while not self._inflater.eof:
            if self._step(1, stored, 1):
                raise DamagedStream(stored.stream, DAMAGE[WRONG_SIZE])

    def _step(self, most: int, stored: StoredBytes, wanted: int) -> bytes:
        data = stored.at(self._consumed, wanted)
        decoded = self._inflater.decompress(data, most)
        if not (decoded or data or self._inflater.eof):
            raise DamagedStream(stored.stream, DAMAGE[BAD_STREAM])
        self._consumed += len(data) - len(self._inflater.unconsumed_tail)
        return decoded


def check_fletcher32(stream: Stream, read: ReadBytes) -> None:
    """HDF5's checksum of a stream's stored bytes: the sum of their big-endian words, and that of its running values."""
    total = 0
    sum_of_totals = 0
    for start in range(0, stream.size, _FLETCHER_PIECE_BYTES):
        data = read(stream.file, stream.offset + start, min(_FLETCHER_PIECE_BYTES, stream.size - start))
        words = np.append(data, np.zeros(len(data) % 2, np.uint8)).view(">u2")
        totals = total + words.cumsum(dtype=np.int64)
        total = int(totals[-1]) % _FLETCHER_MODULUS
        sum_of_totals = (sum_of_totals + int(totals.sum())) % _FLETCHER_MODULUS
    expected = read(stream.file, stream.offset + stream.size, CHECKSUM_BYTES).view("<u2") % _FLETCHER_MODULUS
    if expected.tolist() != [total, sum_of_totals]:
        raise DamagedStream(stream, DAMAGE[BAD_CHECKSUM])
