"""The step that undoes HDF5's Blosc2 filter. `codecs` says what a step is.

An HDF5 chunk is a Blosc2 frame that holds one Blosc2 chunk, which is a row of blocks. In a "b2nd" frame each block is a
box of the array, padded at the edges. c-blosc2 has the layouts, in README_CFRAME_FORMAT and README_CHUNK_FORMAT.

The filter itself writes nothing else. What other writers add, such as plugins, is left to the package blosc2.
"""

import numpy as np

from batchloom.kernel.boxes import AXIS, copy_box, merged
from batchloom.kernel.codecs import LONGEST_LITERAL, copy_literal, copy_match
from batchloom.kernel.jit import helper
from batchloom.kernel.libraries import BLOSC2, LZ4, ZLIB, ZSTD
from batchloom.kernel.memory import (
    big_endian_32,
    big_endian_64,
    byte_at,
    copy,
    fill,
    int32_at,
    product,
    read,
    record,
    smaller,
    stack,
)
from batchloom.kernel.shuffles import unshuffle, unshuffle_bits
from batchloom.kernel.tables import BAD_STREAM, WRONG_SIZE
from batchloom.kernel.workspace import STATE, decompress, in_python

_UNUSUAL = -100  # a status: sound as far as can be seen, but not for the kernel

# Where a frame has its fields, which are big-endian.
_MAGIC_AT = 2
_HEADER_SIZE_AT = 11
_FRAME_SIZE_AT = 16
_DECODED_SIZE_AT = 30
_CHUNKS_SIZE_AT = 39
_ITEM_SIZE_AT = 48
_LAYER_COUNT_AT = 93
_FIRST_LAYER_AT = 94
_MAGIC = int.from_bytes(b"b2frame\0", "big")
_B2ND = int.from_bytes(b"b2nd", "big")
_MAX_AXES = 16

_CHUNK = np.dtype(
    {
        "names": ["flags", "width", "size", "block_size", "stored_size", "more_flags"],
        "formats": ["u1", "u1", "<i4", "<i4", "<i4", "<u2"],
        "offsets": [2, 3, 4, 8, 12, 30],
    }
)
_CHUNK_HEADER_BYTES = _CHUNK.itemsize
_FILTERS_AT, _FILTER_OPTIONS_AT, _FILTER_SLOTS = 16, 24, 6
_LONG_HEADER, _COPIED, _UNSPLIT = 0x05, 0x02, 0x10  # flags
_NO_FILTER, _SHUFFLE, _BITSHUFFLE, _TRUNCATION = 0, 1, 2, 4
_BLOSCLZ_FORMAT, _LZ4_FORMAT, _ZLIB_FORMAT, _ZSTD_FORMAT, _PLUGIN_FORMAT = 0, 1, 3, 4, 6
_ALL_ZEROS = 0x81  # the top byte of the offset of a chunk that is not stored
_FAR_MATCH = 8191

# Of the array in a frame: its length, that of a block, and the bytes between neighbours in each.
_SIDE = np.dtype([(name, np.int64) for name in ("length", "block_length", "block_stride", "stride")])
_SIDES_BYTES = _MAX_AXES * _SIDE.itemsize
_AXES_BYTES = _MAX_AXES * AXIS.itemsize


def frame(workspace: int, source: int, size: int, target: int, room: int) -> int:
    status = _frame(workspace, source, size, target, room)
    return in_python(workspace, BLOSC2, source, size, target, room) if status == _UNUSUAL else status


@helper
def _frame(workspace: int, source: int, size: int, target: int, room: int) -> int:
    if size <= _FIRST_LAYER_AT or big_endian_64(source + _MAGIC_AT) != _MAGIC:
        return BAD_STREAM
    header_size = big_endian_32(source + _HEADER_SIZE_AT)
    chunks_size = big_endian_64(source + _CHUNKS_SIZE_AT)
    left = size - header_size - _CHUNK_HEADER_BYTES - 8  # after the chunks comes one of their offsets
    if (big_endian_64(source + _FRAME_SIZE_AT) > size) | (chunks_size < 0) | (chunks_size > left):
        return BAD_STREAM

    sides = stack(_SIDES_BYTES)
    axes = 0
    item_size = big_endian_32(source + _ITEM_SIZE_AT)
    if byte_at(source + _LAYER_COUNT_AT) != 0:
        axes = _read_shapes(source, header_size, item_size, room, sides)
    if axes < 0:
        return axes

    offsets = source + header_size + chunks_size
    if record(offsets, 0, _CHUNK).size != 8:
        return _UNUSUAL
    offset = read(offsets + _CHUNK_HEADER_BYTES, 0, np.int64)
    if offset >> 56 & 255 == _ALL_ZEROS:
        if (axes == 0) & (big_endian_64(source + _DECODED_SIZE_AT) != room):
            return WRONG_SIZE
        fill(target, 0, room)
        return room
    if offset < 0:
        return _UNUSUAL
    if offset > chunks_size - _CHUNK_HEADER_BYTES:
        return BAD_STREAM
    chunk = source + header_size + offset
    if not _CHUNK_HEADER_BYTES <= record(chunk, 0, _CHUNK).stored_size <= chunks_size - offset:
        return BAD_STREAM
    return _chunk(workspace, chunk, target, room, sides, axes, item_size)


@helper
def _read_shapes(source: int, header_size: int, item_size: int, room: int, sides: int) -> int:
    """Fill in the `sides` from a frame's b2nd layer, and give their number.

    The layer is in MessagePack: its version, the number of axes, and the shapes of the array, a chunk and a block.
    """
    if header_size < _FIRST_LAYER_AT + 10:
        return BAD_STREAM
    if big_endian_32(source + _FIRST_LAYER_AT + 1) != _B2ND:
        return _UNUSUAL
    layer = big_endian_32(source + _FIRST_LAYER_AT + 6) + 5  # past the layer's own size
    if layer + 3 > header_size:
        return BAD_STREAM
    axes = byte_at(source + layer + 2)
    shape = layer + 5
    chunk_shape = shape + 9 * axes + 1
    block_shape = chunk_shape + 5 * axes + 1
    if (axes < 1) | (axes > _MAX_AXES) | (block_shape + 5 * axes - 1 > header_size):
        return BAD_STREAM
    stride = block_stride = item_size
    is_one_chunk = True
    for axis in range(axes - 1, -1, -1):
        side = record(sides, axis, _SIDE)
        side.length = big_endian_64(source + shape + 9 * axis)
        side.block_length = big_endian_32(source + block_shape + 5 * axis)
        side.stride = stride
        side.block_stride = block_stride
        stride = product(stride, side.length)
        block_stride = product(block_stride, side.block_length)
        is_one_chunk &= big_endian_32(source + chunk_shape + 5 * axis) == side.length
    if (stride != room) | (block_stride < 1) | (room < 1):
        return WRONG_SIZE
    return axes if is_one_chunk & (block_stride <= room) else _UNUSUAL


@helper
def _filter_of(chunk: int) -> int:
    """The one filter that a chunk's blocks went through."""
    header = record(chunk, 0, _CHUNK)
    if header.flags & _LONG_HEADER != _LONG_HEADER or header.more_flags != 0:
        return _UNUSUAL
    found = _NO_FILTER
    for slot in range(_FILTER_SLOTS):
        code = byte_at(chunk + _FILTERS_AT + slot)
        if (code != _NO_FILTER) & (code != _TRUNCATION):
            if (found != _NO_FILTER) | (code > _BITSHUFFLE) | (byte_at(chunk + _FILTER_OPTIONS_AT + slot) != 0):
                return _UNUSUAL
            found = code
    return _UNUSUAL if header.flags >> 5 == _PLUGIN_FORMAT else found


@helper
def _chunk(workspace: int, chunk: int, target: int, room: int, sides: int, axes: int, item_size: int) -> int:
    state = record(workspace, 0, STATE)
    header = record(chunk, 0, _CHUNK)
    shuffle = _filter_of(chunk)
    if shuffle < 0:
        return shuffle
    block_size = smaller(header.block_size, header.size)
    if (block_size < 1) | (header.width == 0):
        return BAD_STREAM
    size = room
    if axes > 0:
        size = record(sides, 0, _SIDE).block_stride * record(sides, 0, _SIDE).block_length
        if block_size != size:
            return _UNUSUAL
        for axis in range(axes):
            side = record(sides, axis, _SIDE)
            size = product(size, (side.length - 1) // side.block_length + 1)
    if header.size != size:
        return WRONG_SIZE
    blocks = (size - 1) // block_size + 1
    copied = header.flags & _COPIED != 0
    if (size if copied else 4 * blocks) > header.stored_size - _CHUNK_HEADER_BYTES:
        return BAD_STREAM

    box = stack(_AXES_BYTES)
    for number in range(blocks):
        length = smaller(block_size, size - number * block_size)
        place, box_axes, run = number * block_size, 0, length
        if axes > 0:
            place = _place_block(number, sides, axes, box)
            box_axes, run = merged(box, axes, item_size)
        data = chunk + _CHUNK_HEADER_BYTES + number * block_size
        if not copied:
            data = target + place if (box_axes == 0) & (run == length) else state.block
            planes = state.other_block if shuffle == _SHUFFLE else data
            streams = 1 if (header.flags & _UNSPLIT != 0) | (length < block_size) else np.int64(header.width)
            status = _streams(workspace, chunk, number, streams, planes, length)
            if status < 0:
                return status
            if shuffle == _SHUFFLE:
                unshuffle(planes, data, length, np.int64(header.width))
            elif shuffle == _BITSHUFFLE:
                unshuffle_bits(data, data, length, np.int64(header.width), state.other_block)
        if data != target + place:
            copy_box(target + place, data, box, box_axes, run)
    return room


@helper
def _place_block(number: int, sides: int, axes: int, box: int) -> int:
    """Fill in the axes of the `box` that a block has inside the array, and give the byte at which it starts."""
    place = 0
    for position in range(axes - 1, -1, -1):
        side = record(sides, position, _SIDE)
        blocks = (side.length - 1) // side.block_length + 1
        first = number % blocks * side.block_length
        number //= blocks
        place += first * side.stride
        axis = record(box, position, AXIS)
        axis.extent = smaller(side.block_length, side.length - first)
        axis.source_stride = side.block_stride
        axis.target_stride = side.stride
    return place


@helper
def _streams(workspace: int, chunk: int, block: int, count: int, target: int, room: int) -> int:
    """A block is stored in equal parts, each behind its stored size. A size under 1 stands for a repeated byte."""
    header = record(chunk, 0, _CHUNK)
    compressor = header.flags >> 5
    at = int32_at(chunk + _CHUNK_HEADER_BYTES + 4 * block)
    length = room // count
    if (at < _CHUNK_HEADER_BYTES) | (length * count != room):
        return BAD_STREAM
    for part in range(count):
        left = header.stored_size - at - 4
        if left < 0:
            return BAD_STREAM
        stored = int32_at(chunk + at)
        source = chunk + at + 4
        out = target + part * length
        status = BAD_STREAM
        if stored > left:
            return BAD_STREAM
        if stored == 0 or (-256 < stored < 0 < left and byte_at(source) & 1 != 0):
            fill(out, -stored, length)
            stored = smaller(1, -stored)  # the byte that marks it
            status = length
        elif stored < 0:
            return BAD_STREAM
        elif stored == length:
            copy(out, source, length)
            status = length
        elif compressor == _BLOSCLZ_FORMAT:
            status = _blosclz(source, stored, out, length)
        elif (compressor == _LZ4_FORMAT) | (compressor == _ZLIB_FORMAT) | (compressor == _ZSTD_FORMAT):
            function = LZ4 if compressor == _LZ4_FORMAT else ZLIB if compressor == _ZLIB_FORMAT else ZSTD
            status = decompress(workspace, function, source, stored, out, length)
        if status < 0:
            return status
        at += 4 + stored
    return room


@helper
def _blosclz(source: int, size: int, target: int, room: int) -> int:
    """As lzf, but a match may be of any length, and its distance may take two more bytes."""
    source_end = source + size
    target_start = target
    target_end = target + room
    mask = LONGEST_LITERAL - 1  # the top of the first byte is a version
    while source < source_end:
        control = byte_at(source) & mask
        mask = 255
        source += 1
        if control < LONGEST_LITERAL:
            length = copy_literal(target, source, control + 1, source_end - source, target_end - target)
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
        if distance > _FAR_MATCH:
            if source_end - source < 2:
                return BAD_STREAM
            distance += (byte_at(source) << 8) + byte_at(source + 1)
            source += 2
        if distance > target - target_start:
            return BAD_STREAM
        if length > target_end - target:
            return WRONG_SIZE
        copy_match(target, distance, length, target_end - target)
        target += length
    return room if target == target_end else WRONG_SIZE
