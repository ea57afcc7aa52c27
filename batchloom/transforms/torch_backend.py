"""The torch back end.

On the host it takes a few samples at a time through all operations, while they are in the CPU's cache. Crops, flips
and arithmetic use NumPy there, because torch would start a team of threads under each reader thread. The other
operations, and everything on a GPU, are left to `tensor_ops`.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from batchloom.buffers import Buffers
from batchloom.sizes import MIB
from batchloom.transforms import tensor_ops
from batchloom.transforms.decoding import decode_sample
from batchloom.transforms.ops import Affine, Crop, Decode, Flip, Op, Resample, TensorSpec
from batchloom.transforms.planning import FieldOps, Values

_VALUES_PER_PIECE = 2**18  # as float32, about what a core's cache holds
_VALUES_PER_THREAD = 2 * MIB  # less work than this does not pay for starting a thread

Arrays = np.ndarray | list[np.ndarray]  # a list where samples may differ in shape


def device_ops(field_ops: FieldOps) -> list[Op]:
    """The last operations of a field, from where its samples have one shape, so that a GPU can take them at once."""
    if field_ops.ragged is not None or not field_ops.ops or not field_ops.values[0].is_cpu:
        return []
    ops: list[Op] = []
    for op in reversed(field_ops.ops):
        if isinstance(op, Decode) or not (op.before.uniform and op.after.uniform):
            break
        ops.insert(0, op)
    return ops


def run(values: Values, ops: Sequence[Op], stacked: bool, threads: int = 1, buffers: Buffers | None = None) -> Values:
    """Run operations on the samples of one field. The input is left as it is.

    Args:
        values: One tensor, or one for each sample.
        ops: The operations, in order.
        stacked: Whether to return one tensor, rather than one for each sample.
        threads: The most threads to use.
        buffers: Where the memory of a stacked result comes from. By default it is new.
    """
    if not ops:
        return _regroup(values, stacked)

    specs = [ops[0].before, *(op.after for op in ops)]
    batched = (  # whether each operation can take several samples at once
        stacked
        and isinstance(values, torch.Tensor)
        and not isinstance(ops[0], Decode)
        and all(spec.uniform for spec in specs)
    )
    if not _numpy_can_hold(values[0], specs):
        return _run_with_torch(values, ops, stacked=stacked, batched=batched)

    values_per_sample = max(1, *(math.prod(spec.shape()) for spec in specs))
    samples_per_piece = max(1, _VALUES_PER_PIECE // values_per_sample) if batched else 1
    useful_threads = len(values) * values_per_sample // _VALUES_PER_THREAD

    inputs = _as_arrays(values)
    outputs = _empty_outputs(ops[-1].after, len(values), stacked, buffers)

    def run_piece(start: int) -> None:
        rows = slice(start, start + samples_per_piece)
        _apply_all(ops, _piece_of(inputs, rows), rows, out=_piece_of(outputs, rows))

    _for_each(run_piece, range(0, len(values), samples_per_piece), threads=min(threads, useful_threads))
    return _as_tensors(outputs)


def _regroup(values: Values, stacked: bool) -> Values:
    if isinstance(values, torch.Tensor):
        return values if stacked else list(values)
    return torch.stack(values) if stacked else values


def _numpy_can_hold(sample: torch.Tensor, specs: Sequence[TensorSpec]) -> bool:
    return sample.is_cpu and not sample.requires_grad and all(spec.dtype != torch.bfloat16 for spec in specs)


def _run_with_torch(values: Values, ops: Sequence[Op], *, stacked: bool, batched: bool) -> Values:
    if isinstance(ops[0], Decode):  # only Pillow decodes, so that comes first and by itself
        images = run(values, ops[:1], stacked=False)
        return run(images, ops[1:], stacked)
    if batched and isinstance(values, torch.Tensor):
        return tensor_ops.apply_all(ops, values)

    results = []
    for index, sample in enumerate(values):
        batch_of_one = tensor_ops.apply_all(ops, sample[None], rows=slice(index, index + 1))
        results.append(batch_of_one[0])
    return _regroup(results, stacked)


def _as_arrays(values: Values) -> Arrays:
    if isinstance(values, torch.Tensor):
        return values.numpy(force=True)
    return [sample.numpy(force=True) for sample in values]


def _as_tensors(arrays: Arrays) -> Values:
    if isinstance(arrays, np.ndarray):
        return torch.from_numpy(arrays)
    return [torch.from_numpy(sample) for sample in arrays]


def _empty_outputs(spec: TensorSpec, count: int, stacked: bool, buffers: Buffers | None) -> Arrays:
    dtype = torch.empty(0, dtype=spec.dtype).numpy().dtype
    if not stacked:
        return [np.empty(shape, dtype) for shape in spec.shapes]
    empty = np.empty if buffers is None else buffers.empty
    return empty((count, *spec.shape()), dtype)


def _piece_of(arrays: Arrays, rows: slice) -> np.ndarray:
    """A view of some samples, with a batch axis. A list is always taken one sample at a time."""
    return arrays[rows] if isinstance(arrays, np.ndarray) else arrays[rows.start][None]


def _for_each(function: Callable[[int], None], items: range, threads: int) -> None:
    if threads < 2:
        for item in items:
            function(item)
        return
    with ThreadPoolExecutor(threads, "batchloom-transform") as pool:
        list(pool.map(function, items))  # taking the results raises any error


def _apply_all(ops: Sequence[Op], values: np.ndarray, rows: slice, out: np.ndarray) -> None:
    """Take the samples `rows` of a batch, which are `values`, through all operations and into `out`."""
    for op in ops[:-1]:
        values = _apply(op, values, rows, out=None)
    values = _apply(ops[-1], values, rows, out)
    if values is not out:
        out[...] = values


def _apply(op: Op, values: np.ndarray, rows: slice, out: np.ndarray | None) -> np.ndarray:
    """Run one operation. It may write to `out` and return that, or return a new array or a view of `values`."""
    match op:
        case Decode():
            return decode_sample(op, rows.start)[None]
        case Crop():
            return _crop(values, op.corners[rows], size=op.after.shape(rows.start)[-2:])
        case Flip():
            return _flip(values, op.flipped[rows])
        case Resample(interpolation="nearest"):
            return _resize_nearest(values, size=op.after.shape(rows.start)[-2:])
        case Affine() if op.after.dtype == torch.float32 and op.offset.dtype == np.float32:
            return _affine_float32(values, op, out)

    if min(values.strides) < 0 or not values.flags.writeable:  # torch takes neither
        values = values.copy()
    return tensor_ops.apply(op, torch.from_numpy(values), rows).numpy()


def _crop(values: np.ndarray, corners: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    height, width = values.shape[-2:]
    box_height, box_width = size
    tops, lefts = corners.T.tolist()
    margin = max(0, -min(tops), -min(lefts), max(tops) + box_height - height, max(lefts) + box_width - width)
    if margin:
        padded = np.zeros((*values.shape[:-2], height + 2 * margin, width + 2 * margin), values.dtype)
        padded[..., margin:-margin, margin:-margin] = values
        values = padded
        corners = corners + margin

    if len(values) == 1:  # a lone box can be a view
        top = tops[0] + margin
        left = lefts[0] + margin
        return values[..., top : top + box_height, left : left + box_width]
    # A view of every possible box, with the axes (sample, top, left, ..., height, width).
    boxes = np.moveaxis(sliding_window_view(values, size, axis=(-2, -1)), (-4, -3), (1, 2))
    return boxes[np.arange(len(values)), corners[:, 0], corners[:, 1]]


def _flip(values: np.ndarray, flipped: np.ndarray) -> np.ndarray:
    if len(values) == 1:  # a lone sample can be a view
        return values[..., ::-1] if flipped[0] else values
    values = values.copy()
    values[flipped] = values[flipped, ..., ::-1]
    return values


def _resize_nearest(values: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    for axis in (-2, -1):
        indices = tensor_ops.nearest_indices(values.shape[axis], size[axis])
        values = values.take(indices, axis)
    return values


def _affine_float32(values: np.ndarray, op: Affine, out: np.ndarray | None) -> np.ndarray:
    if out is None:
        out = np.empty(values.shape, np.float32)
    out[...] = values
    out -= op.offset
    out *= op.factor
    return out
