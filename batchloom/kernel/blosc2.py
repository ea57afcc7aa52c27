"""The step that undoes HDF5's Blosc2 filter. `codecs` says what a step is.

An HDF5 chunk is a Blosc2 frame that holds one Blosc2 chunk, which is a row of blocks. In a "b2nd" frame each block is a
box of the array, padded at the edges. c-blosc2 has the layouts, in README_CFRAME_FORMAT and README_CHUNK_FORMAT.

The filter itself writes nothing else. What other writers add, such as plugins, is left to the package blosc2.
"""

import numpy as np

from batchloom.kernel.boxes import AXIS, copy_box, merged
from batchloom.kernel.jit import helper
from batchloom.kernel.libraries import BLOSC2
from batchloom.kernel.memory import (
    big_endian_32,
    big_endian_64,
    byte_at,
    copy,
    fill,
    int32_at,
    larger,
    product,
    read,
    record,
    smaller,
    stack,
)
from batchloom.kernel.tables import BAD_STREAM, WRONG_SIZE, DecodeStep
from batchloom.kernel.workspace import STATE, in_python, undo

_UNUSUAL = -100  # a status: sound as far as can be seen, but not for the kernel
_ZEROS = 0  # in place of the address of a chunk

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
_LARGEST_ITEM = 255  # of a larger one, a frame may give the size as 1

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
_BYTE_PLANES, _BIT_PLANES = map(int, (DecodeStep.SHUFFLE, DecodeStep.BIT_PLANES))
# By the format in a chunk's top three flags.
_COMPRESSORS = tuple(map(int, (DecodeStep.BLOSCLZ, DecodeStep.LZ4_BLOCK, 0, DecodeStep.ZLIB, DecodeStep.ZSTD, 0, 0, 0)))
_PLUGIN_FORMAT = 6
_ALL_ZEROS = 0x81  # the top byte of the offset of a chunk that is not stored

# Of the array in a frame: its length, that of a block, and the bytes between neighbours in each.
_SIDE = np.dtype([(name, np.int64) for name in ("length", "block_length", "block_stride", "stride")])
_SIDES_BYTES = _MAX_AXES * _SIDE.itemsize
_AXES_BYTES = _MAX_AXES * AXIS.itemsize


def frame(workspace: int, source: int, size: int, target: int, room: int, width: int) -> int:
    sides = stack(_SIDES_BYTES)
    box = stack(_AXES_BYTES)
    chunk = _find_chunk(source, size)
    axes = _read_shapes(source, room, sides) if chunk >= 0 else chunk
    shuffle = _check_chunk(chunk, room, sides, axes) if (axes >= 0) & (chunk != _ZEROS) else axes
    if shuffle == _UNUSUAL:
        return in_python(workspace, BLOSC2, source, size, target, room)
    if shuffle < 0:
        return shuffle
    if chunk == _ZEROS:
        fill(target, 0, room)
        return room

    state = record(workspace, 0, STATE)
    header = record(chunk, 0, _CHUNK)
    block_size = smaller(header.block_size, header.size)
    for number in range((header.size - 1) // block_size + 1):
        start = number * block_size
        length = smaller(block_size, header.size - start)
        place, box_axes, run = start, 0, length
        if axes > 0:
            place = _place_block(number, sides, axes, box)
            box_axes, run = merged(box, axes, record(sides, axes - 1, _SIDE).stride)
        data = chunk + _CHUNK_HEADER_BYTES + start
        if header.flags & _COPIED == 0:
            data = target + place if (box_axes == 0) & (run == length) else state.block
            planes = state.other_block if shuffle == _BYTE_PLANES else data
            status = _streams(workspace, chunk, number, length == block_size, planes, length)
            if (status >= 0) & (shuffle != _NO_FILTER):
                status = undo(workspace, shuffle, planes, length, data, length, np.int64(header.width))
            if status < 0:
                return status
        if data != target + place:
            copy_box(target + place, data, box, box_axes, run)
    return room


@helper
def _find_chunk(source: int, size: int) -> int:
    """The address of a frame's chunk. After the chunks comes one more, which holds their offsets."""
    if size <= _FIRST_LAYER_AT or big_endian_64(source + _MAGIC_AT) != _MAGIC:
        return BAD_STREAM
    header_size = big_endian_32(source + _HEADER_SIZE_AT)
    chunks_size = big_endian_64(source + _CHUNKS_SIZE_AT)
    most = size - header_size - _CHUNK_HEADER_BYTES - 8
    if (big_endian_64(source + _FRAME_SIZE_AT) > size) | (chunks_size < 0) | (chunks_size > most):
        return BAD_STREAM
    offsets = source + header_size + chunks_size
    if record(offsets, 0, _CHUNK).size != 8:
        return _UNUSUAL
    offset = read(offsets + _CHUNK_HEADER_BYTES, 0, np.int64)
    if offset < 0:
        return _ZEROS if offset >> 56 & 255 == _ALL_ZEROS else _UNUSUAL
    if offset > chunks_size - _CHUNK_HEADER_BYTES:
        return BAD_STREAM
    chunk = source + header_size + offset
    return chunk if record(chunk, 0, _CHUNK).stored_size <= chunks_size - offset else BAD_STREAM


@helper
def _read_shapes(source: int, room: int, sides: int) -> int:
    """Fill in the `sides` from a frame's b2nd layer, and give their number, which is 0 without one.

    The layer is in MessagePack: its version, the number of axes, and the shapes of the array, a chunk and a block.
    """
    if byte_at(source + _LAYER_COUNT_AT) == 0:
        return 0 if big_endian_64(source + _DECODED_SIZE_AT) == room else WRONG_SIZE
    header_size = big_endian_32(source + _HEADER_SIZE_AT)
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
    items = 1
    for axis in range(axes):
        items = product(items, big_endian_64(source + shape + 9 * axis))
    stride = block_stride = room // larger(1, items)
    if (stride <= _LARGEST_ITEM) & (stride != big_endian_32(source + _ITEM_SIZE_AT)):
        return WRONG_SIZE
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
    if (stride != room) | (room < 1) | (block_stride < 1) | (block_stride > room):
        return WRONG_SIZE
    return axes if is_one_chunk else _UNUSUAL


@helper
def _check_chunk(chunk: int, room: int, sides: int, axes: int) -> int:
    """The step that unshuffles a chunk's blocks, if its header agrees with the frame's."""
    header = record(chunk, 0, _CHUNK)
    if (header.flags & _LONG_HEADER != _LONG_HEADER) | (header.flags >> 5 == _PLUGIN_FORMAT) | (header.more_flags != 0):
        return _UNUSUAL
    shuffle = _NO_FILTER
    for slot in range(_FILTER_SLOTS):
        code = byte_at(chunk + _FILTERS_AT + slot)
        if (code != _NO_FILTER) & (code != _TRUNCATION):
            if (shuffle != _NO_FILTER) | (code > _BITSHUFFLE) | (byte_at(chunk + _FILTER_OPTIONS_AT + slot) != 0):
                return _UNUSUAL
            shuffle = _BYTE_PLANES if code == _SHUFFLE else _BIT_PLANES

    block_size = smaller(header.block_size, header.size)
    size = room
    if axes > 0:
        size = record(sides, 0, _SIDE).block_stride * record(sides, 0, _SIDE).block_length
        if block_size != size:
            return WRONG_SIZE
        for axis in range(axes):
            side = record(sides, axis, _SIDE)
            size = product(size, (side.length - 1) // side.block_length + 1)
    if (header.size != size) | (block_size < 1):
        return WRONG_SIZE
    needed = size if header.flags & _COPIED != 0 else 4 * ((size - 1) // block_size + 1)  # the blocks, or their starts
    return shuffle if (header.width > 0) & (_CHUNK_HEADER_BYTES + needed <= header.stored_size) else BAD_STREAM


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
def _streams(workspace: int, chunk: int, block: int, is_full: bool, target: int, room: int) -> int:
    """A full block may be split in a part for each byte of an element. Each part is behind its stored size."""
    header = record(chunk, 0, _CHUNK)
    compressor = _COMPRESSORS[header.flags >> 5]
    count = np.int64(header.width) if is_full & (header.flags & _UNSPLIT == 0) else 1
    length = room // count
    at = int32_at(chunk + _CHUNK_HEADER_BYTES + 4 * block)
    if (at < _CHUNK_HEADER_BYTES) | (length * count != room) | (compressor == 0):
        return BAD_STREAM
    for out in range(target, target + room, length):
        left = header.stored_size - at - 4
        if left < 0:
            return BAD_STREAM
        stored = int32_at(chunk + at)
        at += 4
        if (stored > left) | (stored < -255):
            return BAD_STREAM
        if stored <= 0:  # it stands for a repeated byte, and a mark follows unless that is 0
            if stored < 0 and (left == 0 or byte_at(chunk + at) & 1 == 0):
                return BAD_STREAM
            fill(out, -stored, length)
            at += stored < 0
            continue
        if stored == length:
            copy(out, chunk + at, length)
        else:
            status = undo(workspace, compressor, chunk + at, stored, out, length, 1)
            if status < 0:
                return status
        at += stored
    return room
