"""The steps that undo HDF5's bitshuffle filter, which takes the elements in blocks. `codecs` says what a step is."""

from batchloom.kernel.jit import helper
from batchloom.kernel.libraries import LZ4, ZSTD
from batchloom.kernel.memory import big_endian_32, big_endian_64, copy, larger, record, smaller
from batchloom.kernel.shuffles import unshuffle_bits
from batchloom.kernel.tables import BAD_STREAM, WRONG_SIZE
from batchloom.kernel.workspace import STATE, decompress

_HEADER_BYTES = 12
_DEFAULT_BLOCK_BYTES = 8192
_LEAST_DEFAULT_BLOCK = 128  # in elements
_UNCOMPRESSED = -1  # in place of a library function


def plain(workspace: int, source: int, size: int, target: int, room: int) -> int:
    """Without compression there is no header, and the plan has the length of a block."""
    return _blocks(workspace, _UNCOMPRESSED, source, size, target, size, record(workspace, 0, STATE).parameter)


def with_lz4(workspace: int, source: int, size: int, target: int, room: int) -> int:
    return _compressed(workspace, LZ4, source, size, target, room)


def with_zstd(workspace: int, source: int, size: int, target: int, room: int) -> int:
    return _compressed(workspace, ZSTD, source, size, target, room)


@helper
def _compressed(workspace: int, function: int, source: int, size: int, target: int, room: int) -> int:
    """The total size, the size of a block, then each block behind its stored size."""
    if size < _HEADER_BYTES:
        return BAD_STREAM
    if big_endian_64(source) != room:
        return WRONG_SIZE
    block = big_endian_32(source + 8) // record(workspace, 0, STATE).element_size
    return _blocks(workspace, function, source + _HEADER_BYTES, size - _HEADER_BYTES, target, room, block)


@helper
def _blocks(workspace: int, function: int, source: int, size: int, target: int, room: int, block: int) -> int:
    """Blocks have `block` elements, and the last a multiple of eight. The few that are left follow as they are."""
    state = record(workspace, 0, STATE)
    width = state.element_size
    if block == 0:
        block = larger(_LEAST_DEFAULT_BLOCK, _DEFAULT_BLOCK_BYTES // width & ~7)
    if (block < 0) | (block & 7 != 0) | (room % width != 0):
        return WRONG_SIZE
    source_end = source + size
    left = room // width
    while left >= 8:
        count = smaller(block, left & ~7)
        length = count * width
        planes = source
        if function == _UNCOMPRESSED:
            source += length
        else:
            if source_end - source < 4:
                return BAD_STREAM
            stored = big_endian_32(source)
            source += 4
            if stored > source_end - source:
                return BAD_STREAM
            planes = state.block
            written = decompress(workspace, function, source, stored, planes, length)
            if written < 0:
                return written
            source += stored
        unshuffle_bits(planes, target, length, width, state.other_block)
        target += length
        left -= count
    if left * width > source_end - source:
        return BAD_STREAM
    copy(target, source, left * width)
    return room
