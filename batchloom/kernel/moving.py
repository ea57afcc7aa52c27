"""The stage that crops, pads, flips and permutes: one strided copy, for values of any type."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from batchloom.kernel import boxes
from batchloom.kernel.jit import address_of
from batchloom.kernel.memory import clear, record
from batchloom.kernel.program import Numbers, Stage, all_equal, record_type, table_of

_HEADER = record_type(["cleared", "source_start", "target_start", "itemsize", "axis_count"])  # the axes follow it
_HEADER_BYTES = _HEADER.itemsize


class Axis(NamedTuple):
    """One axis of a box, as in `boxes.AXIS`. Strides are in bytes, and may be negative."""

    extent: Numbers
    source_stride: Numbers
    target_stride: Numbers


def move(itemsize: int, axes: Sequence[Axis], source_start: Numbers, target_start: Numbers, cleared: Numbers) -> Stage:
    """Copy a box of each sample, after setting the first `cleared` bytes of its target to zero."""
    axes = joined(axes)
    if len(axes) > boxes.MAX_AXES:
        raise ValueError(f"A sample has {len(axes)} axes to move, and at most {boxes.MAX_AXES} are supported.")
    columns = [cleared, source_start, target_start, itemsize, len(axes), *itertools.chain(*axes)]
    return Stage(_move(), itemsize, itemsize, table_of(columns), elementwise=False)


def joined(axes: Sequence[Axis]) -> list[Axis]:
    """The same box with one axis for neighbours that go on from each other in every sample."""
    result: list[Axis] = []
    for axis in axes:
        if all_equal(axis.extent, 1):
            continue
        if result and _continues(result[-1], axis):
            axis = axis._replace(extent=result.pop().extent * axis.extent)
        result.append(axis)
    return result


def _continues(outer: Axis, inner: Axis) -> bool:
    in_target = all_equal(outer.target_stride, inner.extent * inner.target_stride)
    return in_target and all_equal(outer.source_stride, inner.extent * inner.source_stride)


@functools.cache
def _move() -> int:
    def move(source: int, target: int, start: int, count: int, arguments: int) -> None:
        header = record(arguments, 0, _HEADER)
        axes = arguments + _HEADER_BYTES
        clear(target, header.cleared)
        for number in range(header.axis_count):
            if record(axes, number, boxes.AXIS).extent == 0:  # the crop holds only padding
                return
        axis_count, run = boxes.merged(axes, header.axis_count, header.itemsize)
        boxes.copy_box(target + header.target_start, source + header.source_start, axes, axis_count, run)

    return address_of(move)
