"""The elementwise stages: changing the dtype, offset and factor, byte order, and netCDF's unpacking.

Dtypes go by name, since NumPy has no bfloat16. Numba has neither that nor float16, so a stage of its own widens those
to float32, or rounds to them from it.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from batchloom.kernel.jit import address_of
from batchloom.kernel.memory import address, read, write
from batchloom.kernel.program import WORD, Program, Stage, addresses_of
from batchloom.ranges import Ints, ints

HALVES = ("float16", "bfloat16")

_U8 = np.dtype(np.uint8)
_U16 = np.dtype(np.uint16)
_U32 = np.dtype(np.uint32)
_F32 = np.dtype(np.float32)
_F64 = np.dtype(np.float64)

_SHORTEST_RUN = 32  # of values with one offset, below which a vector of offsets is quicker
_SHORTEST_VECTOR = 256  # of offsets. A shorter one is repeated, so that the loop over it vectorises
_ENDLESS = 2**62
_SEARCHED_AT_A_TIME = 2048  # for fill values, while the values are in the CPU's cache


def itemsize_of(dtype: str) -> int:
    return 2 if dtype in HALVES else np.dtype(dtype).itemsize


def applied(stages: Sequence[Stage], rows: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """A new array of what elementwise stages make of one with two axes, whose rows may lie apart."""
    if rows.strides[1] != rows.itemsize:
        rows = np.ascontiguousarray(rows)
    out = np.empty(rows.shape, dtype)
    program = Program()
    program.add(stages, rows.shape[1])
    program.stream_results(len(rows))
    program.run(addresses_of(rows), addresses_of(out))
    return out


# Changing the dtype


def convert(source: str, target: str) -> list[Stage]:
    """To integers, it drops the fraction and stops at the ends of the type's range."""
    widening, wide_source = _widened(source)
    rounding, wide_target = _rounded(target)
    if wide_source == wide_target and (widening or rounding):
        return widening + rounding
    cast = Stage(_cast(wide_source, wide_target), wide_source.itemsize, wide_target.itemsize)
    return [*widening, cast, *rounding]


def _widened(dtype: str) -> tuple[list[Stage], np.dtype]:
    """The stages that turn values into a dtype that Numba can compute with, and that dtype."""
    if dtype in HALVES:
        function = _from_float16() if dtype == "float16" else _from_bfloat16()
        return [Stage(function, 2, 4)], _F32
    return [], _U8 if dtype == "bool" else np.dtype(dtype)


def _rounded(dtype: str) -> tuple[list[Stage], np.dtype]:
    """The reverse of `_widened`."""
    if dtype in HALVES:
        function = _to_float16() if dtype == "float16" else _to_bfloat16()
        return [Stage(function, 4, 2)], _F32
    return [], np.dtype(dtype)


@functools.cache
def _cast(source_type: np.dtype, target_type: np.dtype) -> int:
    def plain(source: int, target: int, start: int, count: int, arguments: int) -> None:
        for at in range(count):
            write(target, at, target_type, read(source, at, source_type))

    if target_type.kind not in "iu":
        return address_of(plain, source_type, target_type)
    if source_type.kind == "f":
        return _truncating(source_type, target_type)

    lowest = source_type.type(max(np.iinfo(source_type).min, np.iinfo(target_type).min))
    highest = source_type.type(min(np.iinfo(source_type).max, np.iinfo(target_type).max))

    def clamped(source: int, target: int, start: int, count: int, arguments: int) -> None:
        for at in range(count):
            write(target, at, target_type, min(max(read(source, at, source_type), lowest), highest))

    return address_of(clamped, source_type, target_type)


def float_limits(dtype: np.dtype) -> tuple[float, float]:
    """The least and the greatest float64 that an integer type holds."""
    limits = np.iinfo(dtype)
    highest = float(limits.max)
    if highest != limits.max:  # float64 rounds the largest 64-bit integers up, out of the range
        highest = float(np.nextafter(highest, 0))
    return float(limits.min), highest


def _truncating(source_type: np.dtype, target_type: np.dtype) -> int:
    lowest, highest = float_limits(target_type)
    for_nan = lowest if target_type.itemsize >= 4 else 0.0  # what NumPy and torch give on x86

    def truncated(source: int, target: int, start: int, count: int, arguments: int) -> None:
        for at in range(count):
            value = np.float64(read(source, at, source_type))
            write(target, at, target_type, for_nan if np.isnan(value) else min(max(value, lowest), highest))

    return address_of(truncated, source_type, target_type)


@functools.cache
def _from_bfloat16() -> int:
    def from_bfloat16(source: int, target: int, start: int, count: int, arguments: int) -> None:
        for at in range(count):
            write(target, at, _U32, read(source, at, _U16) << 16)

    return address_of(from_bfloat16)


@functools.cache
def _to_bfloat16() -> int:
    def to_bfloat16(source: int, target: int, start: int, count: int, arguments: int) -> None:
        for at in range(count):
            bits = np.int64(read(source, at, _U32))
            nearest_even = np.uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            write(target, at, _U16, 0x7FC0 if np.isnan(read(source, at, _F32)) else nearest_even)

    return address_of(to_bfloat16)


# LLVM's own float16 would call a library that the process may lack, on a CPU with no instruction for it.
# float32 has 13 more bits of fraction, and an exponent that is 112 higher.


@functools.cache
def _from_float16() -> int:
    def from_float16(source: int, target: int, start: int, count: int, arguments: int) -> None:
        for at in range(count):
            bits = np.int32(read(source, at, _U16))
            magnitude = np.int32(bits & 0x7FFF)
            subnormal = np.float32(np.float32(magnitude) * np.float32(2.0**-24)).view(np.int32)
            exponent_gain = 112 if magnitude < 0x7C00 else 224  # infinity and NaN keep the highest exponent
            normal = np.int32((magnitude << 13) + (exponent_gain << 23))
            write(target, at, _U32, (subnormal if magnitude < 0x400 else normal) | (bits & 0x8000) << 16)

    return address_of(from_float16)


@functools.cache
def _to_float16() -> int:
    def to_float16(source: int, target: int, start: int, count: int, arguments: int) -> None:
        for at in range(count):
            bits = np.int32(read(source, at, _U32))
            magnitude = np.int32(bits & 0x7FFFFFFF)
            size = abs(read(source, at, _F32))
            # Beside 0.5, the last bit of a float32 is worth that of a subnormal float16, so the sum does the rounding.
            subnormal = np.int32(np.float32(size + np.float32(0.5)).view(np.int32) - 0x3F000000)
            nearest_even = np.int32(magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
            half = subnormal if size < np.float32(2.0**-14) else np.minimum(nearest_even, np.int32(0x7C00))
            write(target, at, _U16, (0x7E00 if np.isnan(size) else half) | (bits >> 16 & 0x8000))

    return address_of(to_float16)


# Byte order


def to_native(dtype: np.dtype) -> list[Stage]:
    """For real numbers."""
    return [] if dtype.isnative else [Stage(_swap(dtype.itemsize), dtype.itemsize, dtype.itemsize)]


@functools.cache
def _swap(size: int) -> int:
    word = np.dtype(f"u{size}")

    def swap(source: int, target: int, start: int, count: int, arguments: int) -> None:
        for at in range(count):
            value = np.uint64(read(source, at, word))
            swapped = np.uint64(0)
            for byte in range(size):
                swapped = swapped << np.uint64(8) | value >> np.uint64(8 * byte) & np.uint64(0xFF)
            write(target, at, word, swapped)

    return address_of(swap, size)


# Offset and factor


def affine(source: str, target: str, offset: np.ndarray, factor: np.ndarray, shapes: Ints) -> list[Stage]:
    """`(x - offset) * factor`, in the dtype of those arrays, which broadcast over a sample.

    `shapes` has a row for each sample, or one for all.
    """
    widening, wide_source = _widened(source)
    rounding, wide_target = _rounded(target)
    numbers = np.empty((2, *np.broadcast(offset, factor).shape), offset.dtype)
    numbers[0], numbers[1] = offset, factor
    distinct_shapes, shape_numbers = (shapes, [0]) if len(shapes) == 1 else _distinct_rows(shapes, numbers[0])
    patterns = [_pattern(numbers, shape) for shape in distinct_shapes.tolist()]
    arguments = ints([[*addresses_of(pattern), run, pattern.shape[1]] for pattern, run in patterns])

    function = _affine(wide_source, offset.dtype, wide_target)
    stage = Stage(function, wide_source.itemsize, wide_target.itemsize, arguments[shape_numbers], referents=patterns)
    return [*widening, stage, *rounding]


def _distinct_rows(shapes: Ints, numbers: np.ndarray) -> tuple[Ints, Ints]:
    """The shapes that need a pattern each, and which of them each sample has."""
    first_varying = next((axis for axis, length in enumerate(numbers.shape) if length > 1), numbers.ndim)
    relevant = shapes.copy()
    relevant[:, :first_varying] = 1
    distinct, inverse = np.unique(relevant, axis=0, return_inverse=True)
    return distinct, inverse.reshape(-1)


def _pattern(numbers: np.ndarray, shape: list[int]) -> tuple[np.ndarray, int]:
    """A row of offsets and one of factors that repeat through a sample, and how many values in a row share one."""
    varying = [axis for axis, length in enumerate(numbers.shape[1:]) if length > 1]
    if not varying:
        return numbers.reshape(2, 1), _ENDLESS
    first, stop = varying[0], varying[-1] + 1
    run = math.prod(shape[stop:])
    period = math.prod(shape[first:stop])
    is_vector = 0 < run < _SHORTEST_RUN and period > 0
    repeats, spread = (max(1, _SHORTEST_VECTOR // (period * run)), run) if is_vector else (1, 1)
    pattern = np.empty((2, repeats, *shape[first:stop], spread), numbers.dtype)
    pattern[:] = numbers.reshape(2, 1, *numbers.shape[1 + first : 1 + stop], 1)
    return pattern.reshape(2, -1), run // spread


@functools.cache
def _affine(source_type: np.dtype, number_type: np.dtype, target_type: np.dtype) -> int:
    computed = np.complex128 if source_type.kind == "c" else number_type.type
    source_size, number_size, target_size = source_type.itemsize, number_type.itemsize, target_type.itemsize

    def affine(source: int, target: int, start: int, count: int, arguments: int) -> None:
        run = read(arguments, 2, WORD)
        period = read(arguments, 3, WORD)
        number, into_run = divmod(start, run) if start else (0, 0)
        number = number % period if number else 0
        while count:
            offsets = read(arguments, 0, WORD) + number * number_size
            factors = read(arguments, 1, WORD) + number * number_size
            if run == 1:
                length = min(count, period - number)
                for at in range(length):
                    shifted = computed(read(source, at, source_type)) - read(offsets, at, number_type)
                    write(target, at, target_type, shifted * read(factors, at, number_type))
                number = 0
            else:
                length = min(count, run - into_run)
                offset = read(offsets, 0, number_type)
                factor = read(factors, 0, number_type)
                for at in range(length):
                    write(target, at, target_type, (computed(read(source, at, source_type)) - offset) * factor)
                number = number + 1 if number + 1 < period else 0
                into_run = 0
            source += length * source_size
            target += length * target_size
            count -= length

    return address_of(affine, source_type, number_type, target_type)


# netCDF's unpacking


def unpack(
    stored: str, unsigned: bool, target: str, packings: Sequence[tuple[float, float, Sequence[float]]], choices: Ints
) -> list[Stage]:
    """`x * scale + offset` in float64, and NaN for fill values.

    Args:
        unsigned: Whether integers that are stored as signed ones stand for unsigned ones.
        packings: Each is a scale, an offset and the fill values.
        choices: The number of each sample's packing, or one for all.
    """
    widening, wide_source = _widened(stored)
    value_type = np.dtype(f"u{wide_source.itemsize}") if unsigned else wide_source
    numbers = [np.array([scale, offset], _F64) for scale, offset, _ in packings]
    fills = [np.array([np.dtype(stored).type(fill) for fill in packing[2]], wide_source) for packing in packings]
    arguments = ints([[address(one), address(other), len(other)] for one, other in zip(numbers, fills, strict=True)])

    function = _unpack(value_type, np.dtype(target))
    stage = Stage(function, value_type.itemsize, itemsize_of(target), arguments[choices], referents=(numbers, fills))
    return [*widening, stage]


@functools.cache
def _unpack(source_type: np.dtype, target_type: np.dtype) -> int:
    source_size, target_size = source_type.itemsize, target_type.itemsize

    def unpack(source: int, target: int, start: int, count: int, arguments: int) -> None:
        scale = read(read(arguments, 0, WORD), 0, _F64)
        offset = read(read(arguments, 0, WORD), 1, _F64)
        while count:
            length = min(count, _SEARCHED_AT_A_TIME)
            if scale == 1 and offset == 0:
                for at in range(length):
                    write(target, at, target_type, read(source, at, source_type))
            else:
                for at in range(length):
                    write(target, at, target_type, np.float64(read(source, at, source_type)) * scale + offset)
            for number in range(read(arguments, 2, WORD)):
                fill = read(read(arguments, 1, WORD), number, source_type)
                found = False
                for at in range(length):
                    found |= read(source, at, source_type) == fill
                for at in range(length if found else 0):
                    if read(source, at, source_type) == fill:
                        write(target, at, target_type, np.nan)
            source += length * source_size
            target += length * target_size
            count -= length

    return address_of(unpack, source_type, target_type)
