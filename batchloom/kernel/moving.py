"""The stage that crops, pads, flips and permutes: one strided copy. It is compiled for each size of value."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchloom.kernel.jit import address_of
from batchloom.kernel.memory import clear, copy, read, write
from batchloom.kernel.program import WORD, Numbers, Stage, all_equal, table_of

_SHORT_AXIS = 8  # too short to be the inner loop
_HEADER_WORDS = 4  # of the arguments. After them, each axis has its extent, source stride and target stride


class Axis(NamedTuple):
    """One axis of a box. Strides are in bytes, and may be negative."""

    extent: Numbers
    source_stride: Numbers
    target_stride: Numbers


def bits_type(itemsize: int) -> np.dtype:
    """A dtype that moves values of this size unchanged."""
    return np.dtype(np.complex128 if itemsize == 16 else f"u{itemsize}")


def move(itemsize: int, axes: Sequence[Axis], source_start: Numbers, target_start: Numbers, cleared: Numbers) -> Stage:
    """Copy a box of each sample, after setting the first `cleared` bytes of its target to zero."""
    axes = merged(axes)
    axes += [Axis(1, 0, 0)] * (2 - len(axes))
    if np.max(axes[0].extent) < min(_SHORT_AXIS, np.max(axes[1].extent)):
        axes[:2] = axes[1], axes[0]
    columns = [cleared, source_start, target_start, len(axes), *itertools.chain(*axes)]
    return Stage(_move(itemsize), itemsize, itemsize, table_of(columns), elementwise=False)


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """The same box in as few axes as can be, the innermost first."""
    result: list[Axis] = []
    for axis in reversed(axes):
        if all_equal(axis.extent, 1):
            continue
        if result and _continues(axis, result[-1]):
            result[-1] = result[-1]._replace(extent=result[-1].extent * axis.extent)
        else:
            result.append(axis)
    return result


def _continues(outer: Axis, inner: Axis) -> bool:
    in_source = all_equal(outer.source_stride, inner.extent * inner.source_stride)
    return in_source and all_equal(outer.target_stride, inner.extent * inner.target_stride)


@functools.cache
def _move(size: int) -> int:
    bits = bits_type(size)

    def move(source: int, target: int, start: int, count: int, arguments: int) -> None:
        clear(target, read(arguments, 0, WORD))
        source += read(arguments, 1, WORD)
        target += read(arguments, 2, WORD)
        axis_count = read(arguments, 3, WORD)
        axes = arguments + _HEADER_WORDS * 8
        length, source_step, target_step = read(axes, 0, WORD), read(axes, 1, WORD), read(axes, 2, WORD)
        lines, source_stride, target_stride = read(axes, 3, WORD), read(axes, 4, WORD), read(axes, 5, WORD)

        planes = 1
        for axis in range(2, axis_count):
            planes *= read(axes, 3 * axis, WORD)
        for plane in range(planes):
            line_in, line_out, rest = source, target, plane
            for axis in range(2, axis_count):
                rest, index = divmod(rest, read(axes, 3 * axis, WORD))
                line_in += index * read(axes, 3 * axis + 1, WORD)
                line_out += index * read(axes, 3 * axis + 2, WORD)

            # With a constant step, each of these loops vectorises.
            for _ in range(lines):
                if target_step == size and source_step == size:
                    copy(line_out, line_in, length * size)
                elif target_step == size and source_step == -size:
                    for at in range(length):
                        write(line_out, at, bits, read(line_in, -at, bits))
                elif target_step == size and source_step == 3 * size:
                    for at in range(length):
                        write(line_out, at, bits, read(line_in, 3 * at, bits))
                else:
                    for at in range(length):
                        copy(line_out + at * target_step, line_in + at * source_step, size)
                line_in += source_stride
                line_out += target_stride

    return address_of(move, size)
