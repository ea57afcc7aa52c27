"""Undoing one filter of one chunk. Each step is compiled when a file first needs it.

A step reads `size` bytes at `source`, fills `room` bytes at `target`, and gives the size of its result or a failure.
`width` is the size of an element.
"""

import numpy as np

from batchloom.kernel.jit import helper, inlined
from batchloom.kernel.libraries import BLOSC, CRC32, DEFLATE, GZIP, LZ4, ZLIB, ZSTD
from batchloom.kernel.memory import (
    big_endian_32,
    big_endian_64,
    byte_at,
    call,
    copy,
    fill,
    int32_at,
    read,
    record,
    smaller,
    write,
)
from batchloom.kernel.tables import BAD_CHECKSUM, BAD_CRC, BAD_STREAM, CHECKSUM_BYTES, WRONG_SIZE
from batchloom.kernel.workspace import STATE, decompress, in_python

_LOW_32 = 2**32 - 1
_LONGEST_LITERAL = 32
_REGISTER_BYTES = 16  # on any CPU
_LZ4_HEADER_BYTES = 12
_BLOSCLZ_FAR = 8191  # a distance beyond this has two more bytes
_BLOSC_HEADER_BYTES = 16
_BLOSC_SMALLEST_BLOCK_LIMIT = 2**16  # a tiny chunk may name a block that is larger than itself
_FLETCHER_WORDS_AT_A_TIME = 2**16  # the sums stay far below 64 bits
_CASTAGNOLI = 0x82F63B78  # the polynomial of CRC-32C, reflected


def zlib(workspace: int, source: int, size: int, target: int, room: int, width: int) -> int:
    return decompress(workspace, ZLIB, source, size, target, room)


def gzip(workspace: int, source: int, size: int, target: int, room: int, width: int) -> int:
    return decompress(workspace, GZIP, source, size, target, room)


def zstd(workspace: int, source: int, size: int, target: int, room: int, width: int) -> int:
    return decompress(workspace, ZSTD, source, size, target, room)


def lz4_block(workspace: int, source: int, size: int, target: int, room: int, width: int) -> int:
    return decompress(workspace, LZ4, source, size, target, room)


def sized_lz4(workspace: int, source: int, size: int, target: int, room: int, width: int) -> int:
    """Zarr's LZ4: the decoded size, then one block."""
    if size < 4:
        return BAD_STREAM
    if int32_at(source) != room:
        return WRONG_SIZE
    return decompress(workspace, LZ4, source + 4, size - 4, target, room)


def deflate(workspace: int, source: int, size: int, target: int, room: int, width: int) -> int:
    """A ZIP member, whose stream has no checksum of its own."""
    state = record(workspace, 0, STATE)
    written = decompress(workspace, DEFLATE, source, size, target, room)
    if written < 0:
        return written
    if state.functions[CRC32] == 0:
        crc = in_python(workspace, CRC32, target, room, 0, 0)
    else:
        crc = call(state.functions[CRC32], (0, target, room)) & _LOW_32
    if crc < 0:
        return crc
    return room if crc == state.parameter else BAD_CRC


def lz4(workspace: int, source: int, size: int, target: int, room: int, width: int) -> int:
    """HDF5's LZ4 filter: the total size, the size of a block, then each block behind its stored size."""
    if size < _LZ4_HEADER_BYTES:
        return BAD_STREAM
    block = big_endian_32(source + 8)
    if big_endian_64(source) != room or block == 0:
        return WRONG_SIZE
    at = _LZ4_HEADER_BYTES
    for start in range(0, room, block):
        if size - at < 4:
            return BAD_STREAM
        stored = big_endian_32(source + at)
        length = smaller(block, room - start)
        at += 4
        if stored > size - at:
            return BAD_STREAM
        if stored == length:  # kept raw, since it did not shrink
            copy(target + start, source + at, length)
        else:
            written = decompress(workspace, LZ4, source + at, stored, target + start, length)
            if written < 0:
                return written
        at += stored
    return room


def blosc(workspace: int, source: int, size: int, target: int, room: int, width: int) -> int:
    if size < _BLOSC_HEADER_BYTES:
        return BAD_STREAM
    # Blosc trusts its header and would read past the buffer.
    block = int32_at(source + 8)
    stored = int32_at(source + 12)
    if int32_at(source + 4) != room or stored < _BLOSC_HEADER_BYTES or stored > size:
        return WRONG_SIZE
    if block <= 0 or (block > room and block > _BLOSC_SMALLEST_BLOCK_LIMIT):
        return WRONG_SIZE
    return decompress(workspace, BLOSC, source, size, target, room)


@inlined
def _copy_literal(target: int, source: int, length: int, left: int, room: int) -> int:
    """Copy up to 32 bytes of the `left` in a stream. With room to spare it copies all 32, which is quicker."""
    if left >= _LONGEST_LITERAL and room >= _LONGEST_LITERAL:
        copy(target, source, _LONGEST_LITERAL)
    elif length > left:
        return BAD_STREAM
    elif length > room:
        return WRONG_SIZE
    else:
        copy(target, source, length)
    return length


@inlined
def _copy_match(target: int, distance: int, length: int, room: int) -> None:
    """Repeat `length` bytes from `distance` back. With room to spare it copies whole registers, and overshoots."""
    end = target + length
    roomy = room >= length + _REGISTER_BYTES
    if roomy and distance >= _REGISTER_BYTES:
        while target < end:
            copy(target, target - distance, _REGISTER_BYTES)
            target += _REGISTER_BYTES
    elif roomy and distance == 1:
        repeated = byte_at(target - 1)
        while target < end:
            fill(target, repeated, _REGISTER_BYTES)
            target += _REGISTER_BYTES
    elif roomy and length <= smaller(distance, 8):
        write(target, 0, np.int64, read(target - distance, 0, np.int64))
    else:
        while target < end:
            write(target, 0, np.uint8, byte_at(target - distance))
            target += 1


def lzf(workspace: int, source: int, size: int, target: int, room: int, width: int) -> int:
    """A control byte under 32 starts a literal. Any other holds a match's length and the top of its distance."""
    source_end = source + size
    target_start = target
    target_end = target + room
    while source < source_end:
        control = byte_at(source)
        source += 1
        if control < _LONGEST_LITERAL:
            length = _copy_literal(target, source, control + 1, source_end - source, target_end - target)
            if length < 0:
                return length
            source += length
            target += length
            continue
        length = (control >> 5) + 2
        if length == 9 and source < source_end:
            length += byte_at(source)
            source += 1
        if source == source_end:
            return BAD_STREAM
        distance = ((control & 31) << 8) + byte_at(source) + 1
        source += 1
        if distance > target - target_start:
            return BAD_STREAM
        if length > target_end - target:
            return WRONG_SIZE
        _copy_match(target, distance, length, target_end - target)
        target += length
    return room if target == target_end else WRONG_SIZE


def blosclz(workspace: int, source: int, size: int, target: int, room: int, width: int) -> int:
    """As lzf, but a match may be of any length, and its distance may take two more bytes."""
    source_end = source + size
    target_start = target
    target_end = target + room
    mask = _LONGEST_LITERAL - 1  # the top of the first byte is a version
    while source < source_end:
        control = byte_at(source) & mask
        mask = 255
        source += 1
        if control < _LONGEST_LITERAL:
            length = _copy_literal(target, source, control + 1, source_end - source, target_end - target)
            if length < 0:
                return length
            source += length
            target += length
            continue
        length = (control >> 5) + 2
        more = 255 * (length == 9)
        while (more == 255) & (source < source_end):
            more = byte_at(source)
            length += more
            source += 1
        if source == source_end:
            return BAD_STREAM
        distance = ((control & 31) << 8) + byte_at(source) + 1
        source += 1
        if distance > _BLOSCLZ_FAR:
            if source_end - source < 2:
                return BAD_STREAM
            distance += (byte_at(source) << 8) + byte_at(source + 1)
            source += 2
        if distance > target - target_start:
            return BAD_STREAM
        if length > target_end - target:
            return WRONG_SIZE
        _copy_match(target, distance, length, target_end - target)
        target += length
    return room if target == target_end else WRONG_SIZE


@helper
def _folded(total: int) -> int:
    """The remainder of 65535, but a multiple other than 0 gives 65535, as HDF5's end-around carry does."""
    return (total - 1) % 65535 + 1 if total > 0 else 0


def fletcher32(workspace: int, source: int, size: int, target: int, room: int, width: int) -> int:
    """The last four bytes are the checksum of the others, summed as big-endian words. The result stays in place."""
    if size <= CHECKSUM_BYTES:
        return WRONG_SIZE
    length = size - CHECKSUM_BYTES
    words = length >> 1
    total = 0
    sum_of_totals = 0
    for first in range(0, words, _FLETCHER_WORDS_AT_A_TIME):
        for word in range(first, smaller(words, first + _FLETCHER_WORDS_AT_A_TIME)):
            total += byte_at(source + 2 * word) << 8 | byte_at(source + 2 * word + 1)
            sum_of_totals += total
        total = _folded(total)
        sum_of_totals = _folded(sum_of_totals)
    if length & 1:
        total += byte_at(source + length - 1) << 8
        sum_of_totals += total
    checksum = _folded(sum_of_totals) << 16 | _folded(total)
    return length if checksum == int32_at(source + length) & _LOW_32 else BAD_CHECKSUM


def _crc32c_table() -> np.ndarray:
    """Row i has the remainder of each byte that i zero bytes follow."""
    remainders = np.arange(256, dtype=np.uint32)
    rows = []
    for _ in range(8):
        for _ in range(8):
            remainders = (remainders >> 1) ^ ((remainders & 1) * np.uint32(_CASTAGNOLI))
        rows.append(remainders)
    return np.array(rows)


_CRC32C_TABLE = _crc32c_table()


def crc32c(workspace: int, source: int, size: int, target: int, room: int, width: int) -> int:
    """The last four bytes are the CRC-32C of the others. The result stays in place."""
    if size <= CHECKSUM_BYTES:
        return WRONG_SIZE
    length = size - CHECKSUM_BYTES
    crc = _LOW_32
    for number in range(length >> 3):
        word = read(source, number, np.int64) ^ crc
        crc = 0
        for place in range(8):
            crc ^= _CRC32C_TABLE[7 - place, (word >> 8 * place) & 255]
    for at in range(length & ~7, length):
        crc = (crc >> 8) ^ _CRC32C_TABLE[0, (crc ^ byte_at(source + at)) & 255]
    return length if crc ^ _LOW_32 == int32_at(source + length) & _LOW_32 else BAD_CHECKSUM
