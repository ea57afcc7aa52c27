"""The stage that resizes images, with the antialiasing of Pillow and torch.

It makes eight rows of the result at a time. Source rows are blended first, along their length. That strip is then
turned on its side, so that each of its columns is one vector, and those are blended in turn. So both steps fill the
CPU's vector registers, for any number of channels, whether those lie in planes or side by side.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from batchloom.kernel.jit import address_of, helper, intrinsic
from batchloom.kernel.memory import copy, read, record, write
from batchloom.kernel.program import Numbers, Stage, record_type, table_of
from batchloom.kernel.values import float_limits, itemsize_of
from batchloom.ranges import Ints

_LANES = 8
_RADII = {"nearest": 0, "bilinear": 1, "bicubic": 2}  # of each filter, in pixels
_CUBIC = -0.5  # the slope of the bicubic filter at a distance of one pixel


class Resizing(NamedTuple):
    """The arguments of the stage. Strides are in bytes.

    A sample is `planes` images whose pixels have `channels` values side by side. The result has a plane for each
    channel. Only its box from `top` and `left` is made, and mirrored if `flipped`.
    """

    start: Numbers
    planes: Numbers
    plane_stride: Numbers
    channels: Numbers
    row_stride: Numbers
    height: Numbers
    width: Numbers
    new_height: Numbers
    new_width: Numbers
    top: Numbers
    left: Numbers
    box_height: Numbers
    box_width: Numbers
    flipped: Numbers


_ARGUMENTS = record_type([*Resizing._fields, "radius"])


def resample(dtype: str, interpolation: str, resizing: Resizing) -> Stage:
    """Integers are rounded, and stop at the ends of their range. Only "nearest" takes 16-bit floats."""
    size = itemsize_of(dtype)
    function = _nearest(size) if interpolation == "nearest" else _blending(np.dtype(dtype))
    arguments = table_of([*resizing, _RADII[interpolation]])
    return Stage(function, size, size, arguments, elementwise=False)


@helper
def _nearest_pixel(new_pixel: int, length: int, new_length: int) -> int:
    """The old pixel under the centre of a new one. It uses integers, so that no device rounds a tie its own way."""
    return (2 * new_pixel + 1) * length // (2 * new_length)


@functools.cache
def _nearest(size: int) -> int:
    def nearest(source: int, target: int, start: int, count: int, arguments: int) -> None:
        resize = record(arguments, 0, _ARGUMENTS)
        columns = np.empty(resize.box_width, np.int64)
        for x in range(resize.box_width):
            new_column = resize.left + (resize.box_width - 1 - x if resize.flipped else x)
            columns[x] = _nearest_pixel(new_column, resize.width, resize.new_width) * resize.channels * size
        for plane in range(resize.planes):
            for channel in range(resize.channels):
                image = source + resize.start + plane * resize.plane_stride + channel * size
                for y in range(resize.box_height):
                    row = image + _nearest_pixel(resize.top + y, resize.height, resize.new_height) * resize.row_stride
                    for x in range(resize.box_width):
                        copy(target + x * size, row + columns[x], size)
                    target += resize.box_width * size

    return address_of(nearest, size)


@helper
def _weight(distance: float, radius: int) -> float:
    if distance >= radius:
        return 0.0
    if radius == 1:
        return 1 - distance
    if distance < 1:
        return ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * _CUBIC


@helper
def _taps(
    length: int, new_length: int, first: int, count: int, flipped: int, radius: int, dtype: np.dtype
) -> tuple[Ints, np.ndarray]:
    """For `count` new pixels from `first`: the first and the number of the old pixels in each, and their weights."""
    scale = length / new_length
    blur = max(1.0, scale)
    reach = radius * blur
    ranges = np.empty((count, 2), np.int64)
    weights = np.empty((count, min(length, int(2 * reach) + 2)), dtype)
    for at in range(count):
        centre = (first + (count - 1 - at if flipped else at) + 0.5) * scale - 0.5
        low = max(0, int(centre - reach + 1))
        high = min(length - 1, int(centre + reach))
        # Pixels with no weight are left out at both ends, so that a NaN spreads no further than it must.
        while _weight(abs(low - centre) / blur, radius) == 0:
            low += 1
        while _weight(abs(high - centre) / blur, radius) == 0:
            high -= 1
        total = 0.0
        for old in range(low, high + 1):
            total += _weight(abs(old - centre) / blur, radius)
        for old in range(low, high + 1):
            weights[at, old - low] = _weight(abs(old - centre) / blur, radius) / total
        ranges[at, 0] = low
        ranges[at, 1] = high + 1 - low
    return ranges, weights


@helper
def _blend_rows(
    line: int, row: int, stride: int, length: int, weights: int, count: int, dtype: np.dtype, real: np.dtype
) -> None:
    """Fill `line` with the weighted sum of `count` rows. Two at a time halves the work on `line`."""
    if count % 2:
        weight = read(weights, 0, real)
        for at in range(length):
            write(line, at, real, weight * real.type(read(row, at, dtype)))
    for tap in range(count % 2, count, 2):
        upper, lower = row + tap * stride, row + (tap + 1) * stride
        upper_weight, lower_weight = read(weights, tap, real), read(weights, tap + 1, real)
        for at in range(length):
            pair = upper_weight * real.type(read(upper, at, dtype)) + lower_weight * real.type(read(lower, at, dtype))
            write(line, at, real, read(line, at, real) + pair if tap else pair)


@functools.cache
def _blending(dtype: np.dtype) -> int:
    real = np.dtype(np.float32 if dtype.itemsize <= 2 or dtype == np.float32 else np.float64)
    is_integer = dtype.kind in "iu"
    lowest, highest = map(real.type, float_limits(dtype) if is_integer else (0, 0))
    size, real_size = dtype.itemsize, real.itemsize
    vector_size = _LANES * real_size

    def blending(source: int, target: int, start: int, count: int, arguments: int) -> None:
        resize = record(arguments, 0, _ARGUMENTS)
        radius = resize.radius
        rows, row_weights = _taps(resize.height, resize.new_height, resize.top, resize.box_height, 0, radius, real)
        columns, column_weights = _taps(
            resize.width, resize.new_width, resize.left, resize.box_width, resize.flipped, radius, real
        )
        first_column, stop_column = resize.width, 0
        for x in range(resize.box_width):
            first_column = min(first_column, columns[x, 0])
            stop_column = max(stop_column, columns[x, 0] + columns[x, 1])
        length = (stop_column - first_column) * resize.channels

        # Each strip is eight lines, or as many vectors as a line has values.
        line_size = (length + _LANES - 1) // _LANES * vector_size
        new_line_size = (resize.box_width + _LANES - 1) // _LANES * vector_size
        memory = np.zeros(2 * _LANES * (line_size + new_line_size) + vector_size, np.uint8)
        lines = (np.intp(memory.ctypes.data) + vector_size - 1) & -vector_size
        vectors = lines + _LANES * line_size
        new_vectors = vectors + _LANES * line_size
        new_lines = new_vectors + _LANES * new_line_size
        pixel_size = resize.channels * vector_size

        for plane in range(resize.planes):
            image = source + resize.start + plane * resize.plane_stride + first_column * resize.channels * size
            for top in range(0, resize.box_height, _LANES):
                line_count = min(_LANES, resize.box_height - top)
                for line in range(line_count):
                    y = top + line
                    row = image + rows[y, 0] * resize.row_stride
                    weights = np.intp(row_weights.ctypes.data) + y * row_weights.strides[0]
                    _blend_rows(
                        lines + line * line_size, row, resize.row_stride, length, weights, rows[y, 1], dtype, real
                    )
                for offset in range(0, line_size, vector_size):
                    _transpose(vectors + _LANES * offset, vector_size, lines + offset, line_size, real)

                for channel in range(resize.channels):
                    origin = vectors + channel * vector_size - first_column * pixel_size
                    for x in range(resize.box_width):
                        weights = np.intp(column_weights.ctypes.data) + x * column_weights.strides[0]
                        pixel = origin + columns[x, 0] * pixel_size
                        if columns[x, 1] == 2:  # as in any enlargement. With a constant count there is no loop
                            _blend_vectors(new_vectors + x * vector_size, pixel, pixel_size, weights, 2, real)
                        else:
                            taps = columns[x, 1]
                            _blend_vectors(new_vectors + x * vector_size, pixel, pixel_size, weights, taps, real)
                    for offset in range(0, new_line_size, vector_size):
                        _transpose(new_lines + offset, new_line_size, new_vectors + _LANES * offset, vector_size, real)

                    first_row = (plane * resize.channels + channel) * resize.box_height + top
                    for line in range(line_count):
                        out = target + (first_row + line) * resize.box_width * size
                        for x in range(resize.box_width):
                            value = read(new_lines + line * new_line_size, x, real)
                            write(out, x, dtype, np.rint(min(max(value, lowest), highest)) if is_integer else value)
        memory[0] = 0  # Numba frees an array after its last use, and an address is none

    return address_of(blending, dtype)


def _vector_at(builder: Any, address: Any, element: Any) -> Any:
    return builder.inttoptr(address, ir.VectorType(element, _LANES).as_pointer())


def _shuffled(builder: Any, one: Any, other: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(one, other, ir.Constant(ir.VectorType(ir.IntType(32), _LANES), lanes))


@intrinsic
def _blend_vectors(context: Any, target: Any, source: Any, stride: Any, weights: Any, count: Any, dtype: Any) -> Any:
    """Write the weighted sum of `count` vectors that lie `stride` bytes apart."""
    from numba import types
    from numba.core import cgutils

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source, stride, weights, count, _ = arguments
        element = context.get_value_type(dtype.dtype)
        blank = ir.Constant(ir.VectorType(element, _LANES), None)

        def weighted(tap: Any) -> Any:
            vector = builder.load(_vector_at(builder, builder.add(source, builder.mul(tap, stride)), element))
            weight = builder.load(builder.gep(builder.inttoptr(weights, element.as_pointer()), [tap]))
            in_first_lane = builder.insert_element(blank, weight, ir.IntType(32)(0))
            return builder.fmul(vector, _shuffled(builder, in_first_lane, blank, [0] * _LANES))

        total = cgutils.alloca_once_value(builder, weighted(count.type(0)))
        with cgutils.for_range(builder, count, start=count.type(1)) as loop:
            builder.store(builder.fadd(builder.load(total), weighted(loop.index)), total)
        builder.store(builder.load(total), _vector_at(builder, target, element))

    return types.void(*[types.intp] * 5, dtype), generate


@intrinsic
def _transpose(context: Any, target: Any, target_stride: Any, source: Any, source_stride: Any, dtype: Any) -> Any:
    """Turn a square of eight vectors on its side, by exchanging blocks of four, of two and of one."""
    from numba import types

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, target_stride, source, source_stride, _ = arguments
        element = context.get_value_type(dtype.dtype)

        def row_at(address: Any, stride: Any, row: int) -> Any:
            return _vector_at(builder, builder.add(address, builder.mul(stride, stride.type(row))), element)

        rows = [builder.load(row_at(source, source_stride, row)) for row in range(_LANES)]
        for block in (4, 2, 1):
            lanes = [_LANES + lane - block if lane & block else lane for lane in range(_LANES)]
            for row in [row for row in range(_LANES) if not row & block]:
                upper, lower = rows[row], rows[row + block]
                rows[row] = _shuffled(builder, upper, lower, lanes)
                rows[row + block] = _shuffled(builder, upper, lower, [lane + block for lane in lanes])
        for row, vector in enumerate(rows):
            builder.store(vector, row_at(target, target_stride, row))

    return types.void(*[types.intp] * 4, dtype), generate
