"""The stage that crops, pads, flips and permutes: one strided copy, for values of any type."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from batchloom.kernel import boxes
from batchloom.kernel.jit import address_of, inlined
from batchloom.kernel.memory import clear, copy, instructions, record, smaller
from batchloom.kernel.program import Numbers, Stage, all_equal, record_type, table_of

_HEADER = record_type(["cleared", "source_start", "target_start", "itemsize", "axis_count"])  # the axes follow it
_HEADER_BYTES = _HEADER.itemsize
_VECTOR_BYTES = 16
_LONGEST_STEP = 4  # between the values of a line, up to which it is read in vectors: the channels of a pixel
_STRIP_BYTES = 1024  # of each source line that are transposed at a time, so that the target's lines stay in the cache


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
    step = _step_of_lines(itemsize, axes)
    if step and len(axes) == 1:
        axes.insert(0, Axis(1, 0, 0))
    columns = [cleared, source_start, target_start, itemsize, len(axes), *itertools.chain(*axes)]
    if step:
        function = _move_lines(itemsize, step)
    else:
        function = _move_transposed(itemsize) if _is_transposed(itemsize, axes) else _move_box()
    return Stage(function, itemsize, itemsize, table_of(columns), elementwise=False)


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


def _step_of_lines(itemsize: int, axes: Sequence[Axis]) -> int:
    """How many values apart the last axis is read, forwards or backwards, if vectors can do that. Otherwise 0."""
    if not axes or itemsize >= _VECTOR_BYTES or not all_equal(axes[-1].target_stride, itemsize):
        return 0
    strides = np.abs(axes[-1].source_stride)
    stride = int(strides.flat[0])
    step, rest = divmod(stride, itemsize)
    return step if step <= _LONGEST_STEP and not rest and all_equal(strides, stride) else 0


def _is_transposed(itemsize: int, axes: Sequence[Axis]) -> bool:
    """Whether the last two axes change places, and are long enough for squares of vectors."""
    if len(axes) < 2 or itemsize >= _VECTOR_BYTES:
        return False
    are_long = all(np.min(axis.extent) * itemsize >= _VECTOR_BYTES for axis in axes[-2:])
    return are_long and all_equal(axes[-2].source_stride, itemsize) and all_equal(axes[-1].target_stride, itemsize)


@functools.cache
def _move_box() -> int:
    def move_box(source: int, target: int, start: int, count: int, arguments: int) -> None:
        header = record(arguments, 0, _HEADER)
        axes = arguments + _HEADER_BYTES
        clear(target, header.cleared)
        for number in range(header.axis_count):
            if record(axes, number, boxes.AXIS).extent == 0:  # the crop holds only padding
                return
        axis_count, run = boxes.merged(axes, header.axis_count, header.itemsize)
        boxes.copy_box(target + header.target_start, source + header.source_start, axes, axis_count, run)

    return address_of(move_box)


@functools.cache
def _move_lines(size: int, step: int) -> int:
    """For crops, flips and taking a pixel's channels apart, where LLVM would move one value at a time."""
    lanes = _VECTOR_BYTES // size
    forwards = _vector_copy(size, step)
    backwards = _vector_copy(size, -step)

    def move_lines(source: int, target: int, start: int, count: int, arguments: int) -> None:
        header = record(arguments, 0, _HEADER)
        axes = arguments + _HEADER_BYTES
        clear(target, header.cleared)
        plane_axes = header.axis_count - 2
        lines, line = record(axes, plane_axes, boxes.AXIS), record(axes, plane_axes + 1, boxes.AXIS)
        line_count, source_stride, target_stride = lines.extent, lines.source_stride, lines.target_stride
        length, stride = line.extent, line.source_stride
        planes = 1
        for number in range(plane_axes):
            planes *= record(axes, number, boxes.AXIS).extent

        for plane in range(planes):
            source_line, target_line = _plane_offsets(axes, plane_axes, plane)
            source_line += source + header.source_start
            target_line += target + header.target_start
            for _ in range(line_count):
                if length < lanes:
                    for at in range(length):
                        copy(target_line + at * size, source_line + at * stride, size)
                else:
                    at = -lanes
                    while at < length - lanes:
                        at = smaller(at + lanes, length - lanes)  # the last vector may overlap the one before
                        if stride > 0:
                            forwards(target_line + at * size, source_line + at * step * size)
                        else:
                            backwards(target_line + at * size, source_line - at * step * size)
                source_line += source_stride
                target_line += target_stride

    return address_of(move_lines, size, step)


@functools.cache
def _move_transposed(size: int) -> int:
    """For putting many channels last. The last square along each axis may overlap the one before."""
    lanes = _VECTOR_BYTES // size
    strip = _STRIP_BYTES // size
    transpose = _square_transpose(size)

    def move_transposed(source: int, target: int, start: int, count: int, arguments: int) -> None:
        header = record(arguments, 0, _HEADER)
        axes = arguments + _HEADER_BYTES
        clear(target, header.cleared)
        plane_axes = header.axis_count - 2
        rows, columns = record(axes, plane_axes, boxes.AXIS), record(axes, plane_axes + 1, boxes.AXIS)
        height, target_stride = rows.extent, rows.target_stride
        width, source_stride = columns.extent, columns.source_stride
        planes = 1
        for number in range(plane_axes):
            planes *= record(axes, number, boxes.AXIS).extent

        for plane in range(planes):
            source_plane, target_plane = _plane_offsets(axes, plane_axes, plane)
            source_plane += source + header.source_start
            target_plane += target + header.target_start
            for top in range(0, height, strip):
                for left in range(0, width, lanes):
                    column = smaller(left, width - lanes)
                    source_line = source_plane + column * source_stride
                    target_line = target_plane + column * size
                    for first in range(top, smaller(top + strip, height), lanes):
                        row = smaller(first, height - lanes)
                        transpose(
                            target_line + row * target_stride, target_stride, source_line + row * size, source_stride
                        )

    return address_of(move_transposed, size)


@inlined
def _plane_offsets(axes: int, count: int, plane: int) -> tuple[int, int]:
    source = target = 0
    for number in range(count - 1, -1, -1):
        axis = record(axes, number, boxes.AXIS)
        index = plane % axis.extent if number else plane
        plane = plane // axis.extent if number else 0
        source += index * axis.source_stride
        target += index * axis.target_stride
    return source, target


def _vector_copy(size: int, step: int) -> Any:
    """An intrinsic that fills a vector with values `step` apart. It reads nothing before or beyond those."""
    lanes = _VECTOR_BYTES // size
    vector = ir.VectorType(ir.IntType(8 * size), lanes)
    wanted = [lane * step for lane in range(lanes)]
    lowest, highest = min(wanted), max(wanted)
    starts = [*range(lowest, highest + 1 - lanes, lanes), highest + 1 - lanes]

    def copy_vector(builder: Any, target: Any, source: Any) -> None:
        result = vector(None)
        for start in starts:
            address = builder.add(source, source.type(start * size))
            piece = builder.load(builder.inttoptr(address, vector.as_pointer()), align=1)
            picks = [lanes + at - start if 0 <= at - start < lanes else lane for lane, at in enumerate(wanted)]
            result = builder.shuffle_vector(result, piece, ir.VectorType(ir.IntType(32), lanes)(picks))
        builder.store(result, builder.inttoptr(target, vector.as_pointer()), align=1)

    return instructions(copy_vector)


def _square_transpose(size: int) -> Any:
    """An intrinsic that transposes as many vectors as one has values, by zipping their two halves again and again."""
    lanes = _VECTOR_BYTES // size
    half = lanes // 2
    pointer = ir.VectorType(ir.IntType(8 * size), lanes).as_pointer()
    picks = ir.VectorType(ir.IntType(32), lanes)
    zips = [picks([start + lane // 2 + lane % 2 * lanes for lane in range(lanes)]) for start in (0, half)]

    def transpose_square(builder: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> None:
        def line(start: Any, stride: Any, number: int) -> Any:
            return builder.inttoptr(builder.add(start, builder.mul(stride, stride.type(number))), pointer)

        vectors = [builder.load(line(source, source_stride, number), align=1) for number in range(lanes)]
        for _ in range(half.bit_length()):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [builder.shuffle_vector(*pair, zipped) for pair in pairs for zipped in zips]
        for number, vector in enumerate(vectors):
            builder.store(vector, line(target, target_stride, number), align=1)

    return instructions(transpose_square)
