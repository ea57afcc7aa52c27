"""The steps that undo HDF5's bitshuffle filter, which takes the elements in blocks. `codecs` says what a step is."""

from batchloom.kernel.jit import helper
from batchloom.kernel.memory import big_endian_32, big_endian_64, copy, larger, record, smaller
from batchloom.kernel.tables import BAD_STREAM, WRONG_SIZE, DecodeStep
from batchloom.kernel.workspace import STATE, undo

_HEADER_BYTES = 12
_DEFAULT_BLOCK_BYTES = 8192
_LEAST_DEFAULT_BLOCK = 128  # in elements
_LZ4, _ZSTD, _BIT_PLANES = map(int, (DecodeStep.LZ4_BLOCK, DecodeStep.ZSTD, DecodeStep.BIT_PLANES))
_UNCOMPRESSED = 0


def plain(workspace: int, source: int, size: int, target: int, room: int, width: int) -> int:
    return _blocks(workspace, _UNCOMPRESSED, source, size, target, size, width)


def with_lz4(workspace: int, source: int, size: int, target: int, room: int, width: int) -> int:
    return _blocks(workspace, _LZ4, source, size, target, room, width)


def with_zstd(workspace: int, source: int, size: int, target: int, room: int, width: int) -> int:
    return _blocks(workspace, _ZSTD, source, size, target, room, width)


@helper
def _blocks(workspace: int, compressor: int, source: int, size: int, target: int, room: int, width: int) -> int:
    """Each block has a multiple of eight elements, and the few that are left follow as they are.

    With a compressor, the total size and that of a block come first, and each block is behind its stored size.
    """
    state = record(workspace, 0, STATE)
    source_end = source + size
    block = state.parameter
    if compressor != _UNCOMPRESSED:
        if size < _HEADER_BYTES:
            return BAD_STREAM
        if big_endian_64(source) != room:
            return WRONG_SIZE
        block = big_endian_32(source + 8) // width
        source += _HEADER_BYTES
    if block == 0:
        block = larger(_LEAST_DEFAULT_BLOCK, _DEFAULT_BLOCK_BYTES // width & ~7)
    if (block < 0) | (block & 7 != 0) | (room % width != 0):
        return WRONG_SIZE

    left = room // width
    while left >= 8:
        count = smaller(block, left & ~7)
        stored = length = count * width
        planes = source
        if compressor != _UNCOMPRESSED:
            if source_end - source < 4:
                return BAD_STREAM
            stored = big_endian_32(source)
            source += 4
            if stored > source_end - source:
                return BAD_STREAM
            planes = state.block
            status = undo(workspace, compressor, source, stored, planes, length, width)
            if status < 0:
                return status
        status = undo(workspace, _BIT_PLANES, planes, length, target, length, width)
        if status < 0:
            return status
        source += stored
        target += length
        left -= count
    if left * width > source_end - source:
        return BAD_STREAM
    copy(target, source, left * width)
    return room
