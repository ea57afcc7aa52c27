"""The stage that resizes images, with the antialiasing of Pillow and torch.

It makes a strip of 8 or 16 rows of the result at a time, in two steps that are the same: blend a square of values, and
turn it on its side. The first blends source rows, and leaves each column of the strip as one vector. The second blends
those. So both fill the CPU's vector registers, for any number of channels, whether those lie in planes or side by side.
"""

import functools
from typing import NamedTuple

import numpy as np

from batchloom.kernel.blending import FIXED_POINT, blend_square, lanes_of
from batchloom.kernel.jit import address_of, helper, inlined
from batchloom.kernel.memory import call, copy, larger, record, smaller
from batchloom.kernel.program import Numbers, Stage, record_type, table_of
from batchloom.kernel.values import itemsize_of

_RADII = {"nearest": 0, "bilinear": 1, "bicubic": 2}  # of each filter, in pixels
_CUBIC = -0.5  # the slope of the bicubic filter at a distance of one pixel
_MOST_FIXED_POINT_SHRINKING = 8  # each term of a sum may lose 1/256, so this keeps the error under a quarter
_FIXED_POINT_ONE = np.iinfo(FIXED_POINT).max + 1  # as a weight

_Taps = tuple[np.ndarray, np.ndarray, np.ndarray]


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


_ARGUMENTS = record_type([*Resizing._fields, "radius", "stand_in"])  # the last, if not 0, is the function for a sample


def resample(dtype: str, interpolation: str, resizing: Resizing) -> Stage:
    """Integers are rounded, and stop at the ends of their range. Only "nearest" takes 16-bit floats."""
    size = itemsize_of(dtype)
    stand_in: Numbers = 0
    if interpolation == "nearest":
        function = _nearest(size)
    elif (dtype, interpolation) == ("uint8", "bilinear"):
        function = _blending(np.dtype(dtype), FIXED_POINT)
        # Sample by sample, so that its result does not depend on its neighbours.
        needs_floats = resizing.height > _MOST_FIXED_POINT_SHRINKING * resizing.new_height
        needs_floats |= resizing.width > _MOST_FIXED_POINT_SHRINKING * resizing.new_width
        if np.any(needs_floats):
            stand_in = needs_floats * _blending(np.dtype(dtype), np.dtype(np.float32))
    else:
        function = _blending(np.dtype(dtype), np.promote_types(dtype, np.float32))
    arguments = table_of([*resizing, _RADII[interpolation], stand_in])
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


@inlined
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
    length: int, new_length: int, box: tuple[int, int, int], radius: int, stride: int, lanes: int, real: np.dtype
) -> tuple[_Taps, int, int]:
    """The old pixels in the new ones of a box, which is a first pixel, their number, and whether they are reversed.

    Returns:
        The taps, and the range of old pixels that they read. Taps are offsets and weights by square, tap and lane, and
        the number of taps in each square. Where a pixel needs fewer, its last repeats with no weight.
    """
    first, count, flipped = box
    scale = length / new_length
    reach = radius * max(1.0, scale)
    sharpness = radius / reach
    is_fixed_point = real.type(0.5) == 0

    squares = (count + lanes - 1) // lanes
    most_taps = smaller(length, int(2 * reach) + 2)
    offsets = np.empty((squares, most_taps, lanes), np.int64)
    weights = np.empty((squares, most_taps, lanes), real)
    tap_counts = np.empty(squares, np.int64)
    lowest, highest = length, 0
    for square in range(squares):
        tap_count = 1
        for lane in range(lanes):
            at = smaller(square * lanes + lane, count - 1)
            centre = (first + (count - 1 - at if flipped else at) + 0.5) * scale - 0.5
            low = larger(0, int(centre - reach + 1))
            high = smaller(length - 1, int(centre + reach))
            lowest, highest = smaller(lowest, low), larger(highest, high)
            tap_count = larger(tap_count, high + 1 - low)
            total = 0.0
            for old in range(low, high + 1):
                total += _weight(abs(old - centre) * sharpness, radius)
            for tap in range(most_taps):
                weight = _weight(abs(low + tap - centre) * sharpness, radius) * (1 / total) if low + tap <= high else 0
                if is_fixed_point:
                    weight = min(weight * _FIXED_POINT_ONE + 0.5, _FIXED_POINT_ONE - 1)
                offsets[square, tap, lane] = smaller(low + tap, high) * stride
                weights[square, tap, lane] = weight
        tap_counts[square] = tap_count
    return (offsets, weights, tap_counts), lowest, highest + 1


@inlined
def _taps_of(taps: _Taps, square: int) -> tuple[np.intp, np.intp, int]:
    offsets, weights, counts = taps
    first_offset = np.intp(offsets.ctypes.data) + square * offsets.strides[0]
    return first_offset, np.intp(weights.ctypes.data) + square * weights.strides[0], counts[square]


@functools.cache
def _blending(dtype: np.dtype, real: np.dtype) -> int:
    lanes = lanes_of(real)
    is_fixed_point = real == FIXED_POINT
    size = dtype.itemsize
    run_size = lanes * size  # of a vector's values as they are stored
    vector_size = lanes * real.itemsize

    def blending(source: int, target: int, start: int, count: int, arguments: int) -> None:
        resize = record(arguments, 0, _ARGUMENTS)
        if is_fixed_point and resize.stand_in:
            call(resize.stand_in, (source, target, start, count, arguments))
            return
        channels, height, width, radius = resize.channels, resize.box_height, resize.box_width, resize.radius
        across, down = (resize.left, width, resize.flipped), (resize.top, height, 0)
        columns, low, high = _taps(resize.width, resize.new_width, across, radius, channels * vector_size, lanes, real)
        first_value, length = low * channels, (high - low) * channels

        # Rows that are shorter than a vector are first copied to where a whole one can be read.
        is_narrow = length < lanes
        row_stride = run_size if is_narrow else resize.row_stride
        rows, _, _ = _taps(resize.height, resize.new_height, down, radius, row_stride, lanes, real)
        memory = np.empty((length + 2 * lanes + 1) * vector_size + is_narrow * resize.height * run_size, np.uint8)
        edge_square = (np.intp(memory.ctypes.data) + vector_size - 1) & -vector_size
        vectors = edge_square + lanes * vector_size
        narrow_rows = vectors + (length + lanes) * vector_size
        last_value = larger(0, length - lanes)

        for plane in range(resize.planes):
            image = source + resize.start + plane * resize.plane_stride + first_value * size
            if is_narrow:
                for y in range(resize.height):
                    copy(narrow_rows + y * run_size, image + y * resize.row_stride, length * size)
                image = narrow_rows
            for top in range(0, height, lanes):
                taps = _taps_of(rows, top // lanes)
                for value in range(0, length, lanes):
                    at = smaller(value, last_value)
                    blend_square(vectors + at * vector_size, vector_size, image + at * size, taps, dtype, real, real)

                line_count = smaller(lanes, height - top)
                for channel in range(channels):
                    strip = vectors + (channel - first_value) * vector_size
                    lines = target + ((plane * channels + channel) * height + top) * width * size
                    for left in range(0, width, lanes):
                        is_whole = (line_count == lanes) & (left + lanes <= width)
                        out = lines + left * size if is_whole else edge_square
                        out_stride = width * size if is_whole else run_size
                        blend_square(out, out_stride, strip, _taps_of(columns, left // lanes), real, real, dtype)
                        line_size = smaller(lanes, width - left) * size
                        for line in range(0 if is_whole else line_count):
                            copy(lines + (line * width + left) * size, edge_square + line * run_size, line_size)
        # Numba frees an array after its last use, and an address is none.
        memory[0] = rows[2][0] + columns[2][0]

    return address_of(blending, dtype, real)
