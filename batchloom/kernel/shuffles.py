"""The steps that undo shuffles, which put like bytes or bits of all elements together. `codecs` says what a step is."""

from typing import Any

import numpy as np
from llvmlite import ir

from batchloom.kernel.memory import byte_at, copy, instructions, read, record, write
from batchloom.kernel.tables import DecodeStep
from batchloom.kernel.workspace import STATE, undo

_SHUFFLE = int(DecodeStep.SHUFFLE)
_LANES = 32  # bytes in a vector
_VECTOR = ir.VectorType(ir.IntType(8), _LANES)


def _interleaver(width: int) -> Any:
    """An intrinsic that interleaves one vector from each of `width` planes, which lie `stride` bytes apart."""

    def interleave(builder: Any, target: Any, source: Any, stride: Any) -> None:
        vectors = []
        for plane in range(width):
            start = builder.add(source, builder.mul(stride, stride.type(plane)))
            vectors.append(builder.load(builder.inttoptr(start, _VECTOR.as_pointer()), align=1))
        while len(vectors) > 1:  # neighbours are zipped, as elements that double in size
            element = ir.IntType(8 * width // len(vectors))
            halves = [builder.bitcast(vector, ir.VectorType(element, _LANES)) for vector in vectors]
            order = [lane + side for lane in range(_LANES) for side in (0, _LANES)]
            mask = ir.Constant(ir.VectorType(ir.IntType(32), 2 * _LANES), order)
            vectors = [builder.shuffle_vector(*halves[at : at + 2], mask) for at in range(0, len(halves), 2)]
        builder.store(vectors[0], builder.inttoptr(target, vectors[0].type.as_pointer()), align=1)

    return instructions(interleave)


_interleave_2 = _interleaver(2)
_interleave_4 = _interleaver(4)
_interleave_8 = _interleaver(8)


def byte_planes(workspace: int, source: int, size: int, target: int, room: int, width: int) -> int:
    """Interleave `width` planes of bytes. Bytes past the last whole element are stored as they are."""
    count = size // width if width > 1 else 0
    done = 0
    while done + _LANES <= count:
        if width == 2:
            _interleave_2(target + 2 * done, source + done, count)
        elif width == 4:
            _interleave_4(target + 4 * done, source + done, count)
        elif width == 8:
            _interleave_8(target + 8 * done, source + done, count)
        else:
            break
        done += _LANES
    for element in range(done, count):
        for plane in range(width):
            write(target, element * width + plane, np.uint8, byte_at(source + plane * count + element))
    copy(target + count * width, source + count * width, size - count * width)
    return size


@instructions
def _transposed_bits(builder: Any, word: Any) -> Any:
    """Eight bytes as a square of bits, mirrored in its diagonal: corners are swapped in squares of 2, 4 and 8."""
    for distance, corners in (7, 0x00AA00AA00AA00AA), (14, 0x0000CCCC0000CCCC), (28, 0x00000000F0F0F0F0):
        shift = word.type(distance)
        swapped = builder.and_(builder.xor(word, builder.lshr(word, shift)), word.type(corners))
        word = builder.xor(word, builder.xor(swapped, builder.shl(swapped, shift)))
    return word


def bit_planes(workspace: int, source: int, size: int, target: int, room: int, width: int) -> int:
    """Interleave 8 * `width` planes of bits, if need be in place. Elements past the last eight are not shuffled."""
    scratch = record(workspace, 0, STATE).other_block
    count = size // width & ~7
    whole = count * width
    for plane in range(width):
        undo(workspace, _SHUFFLE, source + plane * count, count, scratch + plane * count, count, 8)
    for word in range(whole >> 3):
        write(scratch, word, np.int64, _transposed_bits(read(scratch, word, np.int64)))
    if target != source:
        copy(target + whole, source + whole, size - whole)
    status = undo(workspace, _SHUFFLE, scratch, whole, target, whole, width)
    return status if status < 0 else size
