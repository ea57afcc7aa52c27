"""Copying a strided box of bytes."""

import numpy as np

from batchloom.kernel.jit import helper, inlined
from batchloom.kernel.memory import copy, read, record, stack, write

MAX_AXES = 32
AXIS = np.dtype([("extent", np.int64), ("source_stride", np.int64), ("target_stride", np.int64)])

_SHORT_AXIS = 8  # too short to be the inner loop


@inlined
def _copy_runs(target: int, source: int, count: int, target_stride: int, source_stride: int, run: int) -> None:
    for number in range(count):
        copy(target + number * target_stride, source + number * source_stride, run)


@helper
def merged(axes: int, count: int, run: int) -> tuple[int, int]:
    """How many of the axes at this address are left, and their run, without inner ones that are one run of bytes."""
    while count > 0:
        axis = record(axes, count - 1, AXIS)
        if axis.extent > 1 and (axis.source_stride != run or axis.target_stride != run):
            break
        run *= axis.extent
        count -= 1
    return count, run


@helper
def copy_box(target: int, source: int, axes: int, count: int, run: int) -> None:
    """Copy a run of bytes for each element of the `count` axes at the address `axes`."""
    if count == 0:
        copy(target, source, run)
        return
    counters = stack(8 * MAX_AXES)
    inner = count - 1
    for number in range(count - 1, -1, -1):
        write(counters, number, np.int64, 0)
        extent = record(axes, inner, AXIS).extent
        if extent < _SHORT_AXIS and record(axes, number, AXIS).extent > extent:
            inner = number
    line = record(axes, inner, AXIS)
    number = 0
    while number >= 0:
        # With a constant size, each copy is one instruction.
        if run == 1:
            _copy_runs(target, source, line.extent, line.target_stride, line.source_stride, 1)
        elif run == 2:
            _copy_runs(target, source, line.extent, line.target_stride, line.source_stride, 2)
        elif run == 4:
            _copy_runs(target, source, line.extent, line.target_stride, line.source_stride, 4)
        elif run == 8:
            _copy_runs(target, source, line.extent, line.target_stride, line.source_stride, 8)
        elif run == 16:
            _copy_runs(target, source, line.extent, line.target_stride, line.source_stride, 16)
        else:
            _copy_runs(target, source, line.extent, line.target_stride, line.source_stride, run)
        # The other axes count on like an odometer.
        number = count - 1
        while number >= 0:
            axis = record(axes, number, AXIS)
            index = read(counters, number, np.int64)
            if number != inner and index + 1 < axis.extent:
                write(counters, number, np.int64, index + 1)
                source += axis.source_stride
                target += axis.target_stride
                break
            write(counters, number, np.int64, 0)
            source -= index * axis.source_stride
            target -= index * axis.target_stride
            number -= 1
