"""From positions in an epoch to places in its listing. Users' seeds and checkpoints rely on every bit of the result.

A block is permuted by a Feistel network over a domain a little larger than the block, which is repeated on results that
fall outside. The low half of a value is a number of bits, and the high half any range, so that the domain fits closely.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from batchloom.kernel.jit import helper, jit
from batchloom.kernel.memory import address, if_at_most, instructions, larger, read, record, smaller, stack, write
from batchloom.ranges import Ints

# SplitMix64's.
INCREMENT = 0x9E3779B97F4A7C15
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9
SECOND_MULTIPLIER = 0x94D049BB133111EB

_ROUNDS = 8
_LEAST_HALF_BITS = 2  # so that even the smallest permutations have two halves to mix
LONGEST = 2**62
_GROUP = 64  # positions that take each step together, so that their loads and multiplications overlap

_BLOCK = np.dtype([(name, np.int64) for name in ("start", "first", "size", "key")])
_VALUE = np.dtype([(name, np.int64) for name in ("offset", "block", "high", "low", "high_size", "low_bits", "key")])
_VALUE_BYTES = _VALUE.itemsize


def shuffled_places(blocks: Ints, length: int, lanes: int, shift: int, positions: Ints) -> Ints:
    """The stream of `length` places is turned by `shift` and cut into lanes, and each block in it is permuted.

    A row of `blocks` has the block's start in the stream, its first place, its size and its key. The lanes are equal
    parts of the stream, and give a place each in turn:

        10 in 3 lanes: 0 1 2 3 | 4 5 6 | 7 8 9  ->  0 4 7  1 5 8  2 6 9  3
    """
    blocks = np.ascontiguousarray(blocks, np.int64)
    places = np.array(positions, np.int64, order="C")
    if not _shuffle(address(blocks), len(blocks), int(length), int(lanes), int(shift), address(places), places.size):
        raise IndexError(f"A position lies outside the epoch of {length} samples.")
    return places


def permute(values: Ints, size: int, key: int) -> Ints:
    """Where each value goes in a random permutation of `range(size)`."""
    one_block = np.array([[0, 0, size, key]], np.uint64).view(np.int64)
    return shuffled_places(one_block, size, 1, 0, values)


def mix(words: np.ndarray) -> None:
    """The last step of SplitMix64, in place, on a contiguous array of 64-bit integers."""
    _mix_all(address(words), words.size)


@instructions
def _mixed(builder: Any, value: Any) -> Any:
    word = value.type
    for shift, multiplier in ((30, FIRST_MULTIPLIER), (27, SECOND_MULTIPLIER), (31, 1)):
        value = builder.mul(builder.xor(value, builder.lshr(value, word(shift))), word(multiplier))
    return value


@jit
def _mix_all(words: int, count: int) -> None:
    for at in range(count):
        write(words, at, np.int64, _mixed(read(words, at, np.int64)))


@instructions
def _hash(builder: Any, half: Any, key: Any, step: Any) -> Any:
    """32 bits from one half. In LLVM's terms, since Numba's integers either do not wrap or turn into floats."""
    word = half.type
    mixed = builder.add(builder.add(half, key), builder.mul(step, word(INCREMENT)))
    mixed = builder.mul(mixed, word(FIRST_MULTIPLIER))
    mixed = builder.xor(mixed, builder.lshr(mixed, word(32)))
    return builder.lshr(builder.mul(mixed, word(SECOND_MULTIPLIER)), word(32))


@instructions
def _scaled(builder: Any, fraction: Any, size: Any) -> Any:
    """`size` times a fraction of 2**32."""
    return builder.lshr(builder.mul(fraction, size), size.type(32))


@instructions
def _bit_length(builder: Any, value: Any) -> Any:
    zero_is_undefined = ir.IntType(1)(0)
    return builder.sub(value.type(64), builder.ctlz(value, zero_is_undefined))


@helper
def _feistel(values: int, count: int) -> None:
    for step in range(0, _ROUNDS, 2):
        for number in range(count):
            value = record(values, number, _VALUE)
            value.low ^= _hash(value.high, value.key, step) & ((1 << value.low_bits) - 1)
        for number in range(count):
            value = record(values, number, _VALUE)
            high = value.high + _scaled(_hash(value.low, value.key, step + 1), value.high_size)
            value.high = high - value.high_size * (high >= value.high_size)


@jit
def _shuffle(blocks: int, block_count: int, length: int, lanes: int, shift: int, places: int, count: int) -> bool:
    """Replace positions by their places. False if any is outside the blocks."""
    if (block_count < 1) | (lanes < 1) | (shift < 0) | (shift >= length) | (length >= LONGEST):
        return count == 0
    shortest_lane = length // lanes
    longer_lanes = length % lanes
    values = stack(_GROUP * _VALUE_BYTES)
    for first in range(0, count, _GROUP):
        group = smaller(_GROUP, count - first)
        for number in range(group):
            position = read(places, first + number, np.int64)
            if (position < 0) | (position >= length):
                return False
            turn = position // lanes
            lane = position - turn * lanes
            offset = lane * shortest_lane + smaller(lane, longer_lanes) + turn + shift
            value = record(values, number, _VALUE)
            value.offset = offset - length * (offset >= length)
            value.block = 0

        left = block_count
        while left > 1:  # all binary searches advance together
            half = left >> 1
            for number in range(group):
                value = record(values, number, _VALUE)
                value.block += if_at_most(record(blocks, value.block + half, _BLOCK).start, value.offset, half)
            left -= half

        for number in range(group):
            value = record(values, number, _VALUE)
            block = record(blocks, value.block, _BLOCK)
            if not 0 <= block.start <= value.offset or not value.offset - block.start < block.size < LONGEST:
                return False
            value.low_bits = larger(_LEAST_HALF_BITS, _bit_length(block.size - 1) >> 1)
            value.high_size = larger(1 << _LEAST_HALF_BITS, ((block.size - 1) >> value.low_bits) + 1)
            value.high = (value.offset - block.start) >> value.low_bits
            value.low = (value.offset - block.start) & ((1 << value.low_bits) - 1)
            value.key = block.key

        _feistel(values, group)
        for number in range(group):
            value = record(values, number, _VALUE)
            block = record(blocks, value.block, _BLOCK)
            while True:
                place = value.high << value.low_bits | value.low
                if place < block.size:
                    break
                _feistel(values + number * _VALUE_BYTES, 1)
            write(places, first + number, np.int64, block.first + place)
    return True
