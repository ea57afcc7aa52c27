"""Folding a list of operations into the fewest stages of the kernel.

Crops, flips and permutes only change a view of the sample, which is copied once, or resampled. Arithmetic waits until
after that copy wherever the result is the same, so that bytes move in their stored type, and only those that are kept.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from batchloom.kernel import values
from batchloom.kernel.moving import Axis, joined, move
from batchloom.kernel.program import Numbers, Program, Stage, all_equal
from batchloom.kernel.resampling import Resizing, resample
from batchloom.transforms.ops import (
    Affine,
    Convert,
    Crop,
    Flip,
    Op,
    Resample,
    TensorSpec,
    Transpose,
    View,
    dtype_name,
)


class _ViewAxis(NamedTuple):
    """One axis of a view: `before` zeros, then `real` values that lie `stride` bytes apart, then zeros to its end."""

    real: Numbers
    stride: Numbers
    before: Numbers = 0


class _Arithmetic(NamedTuple):
    """An operation on values that waits for its turn. The offset and factor of an `Affine` follow any permutes."""

    op: Affine | Convert
    numbers: list[np.ndarray]

    def varies_along(self, last_axes: int) -> bool:
        return any(length > 1 for array in self.numbers for length in array.shape[-last_axes:])

    def stages(self, spec: TensorSpec) -> list[Stage]:
        dtypes = dtype_name(self.op.before.dtype), dtype_name(self.op.after.dtype)
        if isinstance(self.op, Convert):
            return values.convert(*dtypes)
        offset, factor = self.numbers
        return values.affine(*dtypes, offset, factor, spec.distinct_shapes)


def fold(
    spec: TensorSpec, ops: Sequence[Op], strides: Sequence[Numbers] | None = None, unpacking: Sequence[Stage] = ()
) -> Program:
    """The program for some operations.

    Args:
        spec: Of the samples before them.
        strides: Of each axis of a sample, in bytes. By default, samples are contiguous.
        unpacking: What turns stored values into those that `spec` describes.
    """
    folder = _ProgramBuilder(spec, strides, unpacking)
    for op in ops:
        folder.add(op)
    return folder.finish()


def contiguous_strides(lengths: Sequence[Numbers], itemsize: int) -> list[Numbers]:
    strides: list[Numbers] = [itemsize]
    for length in reversed(lengths):
        strides.insert(0, strides[0] * length)
    return strides[1:]


class _ProgramBuilder:
    """A program so far, and the work that is not yet in it: a view or a resizing, and then some arithmetic."""

    def __init__(self, spec: TensorSpec, strides: Sequence[Numbers] | None, unpacking: Sequence[Stage]) -> None:
        self._program = Program()
        self._spec = spec  # after all operations so far
        self._unpacking = unpacking
        self._arithmetic: list[_Arithmetic] = []
        self._resizing: Resizing | None = None
        self._interpolation = self._resized_dtype = ""
        self._itemsize = unpacking[0].source_size if unpacking else spec.dtype.itemsize  # of what the view shows
        self._view_whole(strides)

    def _view_whole(self, strides: Sequence[Numbers] | None = None) -> None:
        lengths = self._spec.lengths
        self._axes = list(map(_ViewAxis, lengths, strides or contiguous_strides(lengths, self._itemsize)))
        self._start: Numbers = 0  # of the view's first real value
        self._padded = False
        self._whole_counts = self._spec.value_counts

    def add(self, op: Op) -> None:
        match op:
            case Crop():
                self._crop(op)
            case Flip():
                self._flip(op)
            case Transpose():
                self._transpose(op)
            case Resample():
                self._resample(op)
            case Affine():
                self._arithmetic.append(_Arithmetic(op, [op.offset, op.factor]))
            case Convert():
                self._arithmetic.append(_Arithmetic(op, []))
            case View():
                self._flush()
                self._spec = op.after
                self._view_whole()
            case _:
                raise TypeError(f"{type(op).__name__} has no stage in the kernel")
        self._spec = op.after

    def finish(self) -> Program:
        self._flush()
        if not self._program.stages:
            self._add([self._move()])
        self._program.stream_results(len(self._spec))
        return self._program

    # Changing the view

    def _crop(self, op: Crop) -> None:
        pads = op.margin > 0
        if self._arithmetic_varies_along(2) or (pads and self._has_arithmetic):
            self._flush()
        if pads:
            self._flush_resizing()

        tops, lefts = op.corners.T
        height, width = op.after.lengths[-2:]
        resizing = self._resizing
        if resizing is None:
            self._axes[-2:] = (
                self._cut(self._axes[-2], tops, height, pads),
                self._cut(self._axes[-1], lefts, width, pads),
            )
            self._padded |= pads
            return
        lefts = np.where(resizing.flipped, resizing.box_width - width - lefts, lefts)
        self._resizing = resizing._replace(
            top=resizing.top + tops, left=resizing.left + lefts, box_height=height, box_width=width
        )

    def _cut(self, axis: _ViewAxis, corners: Numbers, length: Numbers, pads: bool) -> _ViewAxis:
        """Move the view's start along an axis, and give what is left of that."""
        if not (pads or self._padded):
            self._start = self._start + corners * axis.stride
            return _ViewAxis(length, axis.stride)
        first_real = axis.before - corners
        before = np.minimum(np.maximum(first_real, 0), length)
        stop = np.minimum(np.maximum(first_real + axis.real, 0), length)
        self._start = self._start + (before - first_real) * axis.stride
        return _ViewAxis(stop - before, axis.stride, before)

    def _flip(self, op: Flip) -> None:
        if self._arithmetic_varies_along(1):
            self._flush()
        if self._resizing is not None:
            self._resizing = self._resizing._replace(flipped=self._resizing.flipped ^ op.flipped)
            return
        real, stride, before = self._axes[-1]
        self._start = self._start + op.flipped * ((real - 1) * stride)
        if self._padded:
            before = np.where(op.flipped, self._spec.lengths[-1] - before - real, before)
        self._axes[-1] = _ViewAxis(real, np.where(op.flipped, -stride, stride), before)

    def _transpose(self, op: Transpose) -> None:
        self._flush_resizing()
        self._axes = [self._axes[dim] for dim in op.dims]
        for waiting in self._arithmetic:
            waiting.numbers[:] = [array.transpose(op.dims) for array in waiting.numbers]

    def _resample(self, op: Resample) -> None:
        dtype = op.before.dtype
        is_half = dtype_name(dtype) in values.HALVES
        if is_half and op.interpolation != "nearest":
            wide_before, wide_after = op.before.with_dtype(torch.float32), op.after.with_dtype(torch.float32)
            self.add(Convert(op.before, wide_before))
            self.add(Resample(wide_before, wide_after, op.interpolation))
            self.add(Convert(wide_after, op.after))
            return

        if self._has_arithmetic or self._resizing is not None or self._as_resizing(op) is None:
            self._flush()
        self._resizing = self._as_resizing(op)
        self._interpolation = op.interpolation
        self._resized_dtype = dtype_name(dtype)

    def _as_resizing(self, op: Resample) -> Resizing | None:
        """The view as the kernel resizes it: images at even distances, whose rows are runs of whole pixels."""
        *leading, rows, columns = self._axes
        channels: Numbers = 1
        if not all_equal(columns.stride, self._itemsize) and leading and all_equal(leading[-1].stride, self._itemsize):
            channels = leading.pop().real
        planes = joined([Axis(axis.real, axis.stride, 0) for axis in leading]) or [Axis(1, 0, 0)]
        rows_are_runs = all_equal(columns.stride, channels * self._itemsize) or all_equal(columns.real, 1)
        if self._padded or len(planes) > 1 or not rows_are_runs:
            return None

        height, width = op.after.lengths[-2:]
        source = self._start, planes[0].extent, planes[0].source_stride, channels, rows.stride, rows.real, columns.real
        return Resizing(*source, height, width, top=0, left=0, box_height=height, box_width=width, flipped=0)

    @property
    def _has_arithmetic(self) -> bool:
        return bool(self._unpacking or self._arithmetic)

    def _arithmetic_varies_along(self, last_axes: int) -> bool:
        return any(waiting.varies_along(last_axes) for waiting in self._arithmetic)

    # Adding stages

    def _add(self, stages: Sequence[Stage]) -> None:
        self._program.add(stages, self._spec.value_counts)

    def _flush_resizing(self) -> None:
        if self._resizing is not None:
            self._add([resample(self._resized_dtype, self._interpolation, self._resizing)])
            self._resizing = None
            self._view_whole()

    def _flush(self) -> None:
        """Put all that waits into the program, whose result is then the samples so far, contiguous."""
        self._flush_resizing()
        if not self._is_whole():
            self._add([self._move()])
        self._add(self._unpacking)
        for waiting in self._arithmetic:
            self._add(waiting.stages(self._spec))
        self._unpacking = ()
        self._arithmetic = []
        self._itemsize = self._spec.dtype.itemsize
        self._view_whole()

    def _is_whole(self) -> bool:
        """Whether the view shows all values, in the order in which they lie."""
        strides = contiguous_strides(self._spec.lengths, self._itemsize)
        in_order = all(all_equal(axis.stride, stride) for axis, stride in zip(self._axes, strides, strict=True))
        return in_order and not self._padded and all_equal(self._spec.value_counts, self._whole_counts)

    def _move(self) -> Stage:
        strides = contiguous_strides(self._spec.lengths, self._itemsize)
        box = [Axis(axis.real, axis.stride, stride) for axis, stride in zip(self._axes, strides, strict=True)]
        target_start = sum(axis.before * stride for axis, stride in zip(self._axes, strides, strict=True))
        cleared = self._spec.value_counts * self._itemsize if self._padded else 0
        return move(self._itemsize, box, self._start, target_start, cleared)
