"""The torch back end. On the host it takes a few samples at a time through all operations, while they are in cache.

Crops, flips and arithmetic use NumPy there: torch would start a team of threads under each reader thread.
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
from batchloom.transforms.decoding import decoded_sample
from batchloom.transforms.ops import Affine, Crop, Decode, Flip, Op, Resample
from batchloom.transforms.planning import FieldOps, Values

_PIECE_VALUES = 2**18  # as float32, about what a core's cache holds
_THREAD_VALUES = 2 * MIB  # less work than this does not pay for starting a thread


def device_ops(work: FieldOps) -> list[Op]:
    """The last operations, from where the samples have one shape and so a device can take them all at once."""
    ops: list[Op] = []
    for op in reversed(work.ops if work.ragged is None and work.ops and work.values[0].is_cpu else []):
        if isinstance(op, Decode) or not (op.before.uniform and op.after.uniform):
            break
        ops.insert(0, op)
    return ops


def run(values: Values, ops: Sequence[Op], stacked: bool, threads: int = 1, buffers: Buffers | None = None) -> Values:
    """One tensor if `stacked`, else one for each sample. The input is left as it is."""
    if not ops:
        return values if isinstance(values, torch.Tensor) == stacked else _regrouped(values)
    count, last = len(values), ops[-1].after
    forms = [ops[0].before, *(op.after for op in ops)]
    together = stacked and not isinstance(ops[0], Decode) and all(form.uniform for form in forms)
    together = together and isinstance(values, torch.Tensor)
    if not values[0].is_cpu or values[0].requires_grad or any(form.dtype == torch.bfloat16 for form in forms):
        return _run_on_tensors(values, ops, stacked, together)

    largest = max(1, *(math.prod(form.shape()) for form in forms))
    piece = max(1, _PIECE_VALUES // largest) if together else 1
    arrays = _array(values) if isinstance(values, torch.Tensor) else [_array(value) for value in values]
    dtype = torch.empty(0, dtype=last.dtype).numpy().dtype
    empty = np.empty if buffers is None else buffers.empty
    out = empty((count, *last.shape()), dtype) if stacked else [np.empty(shape, dtype) for shape in last.shapes]

    def do_piece(start: int) -> None:
        rows = slice(start, start + piece)
        part = arrays[rows] if isinstance(arrays, np.ndarray) else arrays[start][None]
        target = out[rows] if isinstance(out, np.ndarray) else out[start][None]
        for op in ops:
            part = _apply(op, part, rows, target if op is ops[-1] else None)
        if part is not target:
            target[...] = part

    _for_each(do_piece, range(0, count, piece), min(threads, count * largest // _THREAD_VALUES))
    return torch.from_numpy(out) if isinstance(out, np.ndarray) else [torch.from_numpy(sample) for sample in out]


def _regrouped(values: Values) -> Values:
    return list(values) if isinstance(values, torch.Tensor) else torch.stack(values)


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


def _run_on_tensors(values: Values, ops: Sequence[Op], stacked: bool, together: bool) -> Values:
    """For what NumPy cannot hold."""
    if isinstance(ops[0], Decode):
        return run(run(values, ops[:1], stacked=False), ops[1:], stacked)
    if together and isinstance(values, torch.Tensor):
        return tensor_ops.apply_all(ops, values)
    samples = [tensor_ops.apply_all(ops, value[None], slice(at, at + 1))[0] for at, value in enumerate(values)]
    return torch.stack(samples) if stacked else samples


def _for_each(function: Callable[[int], None], items: range, threads: int) -> None:
    if threads < 2:
        for item in items:
            function(item)
        return
    with ThreadPoolExecutor(threads, "batchloom-transform") as pool:
        list(pool.map(function, items))


def _apply(op: Op, values: np.ndarray, rows: slice, out: np.ndarray | None) -> np.ndarray:
    """The result may be a view of `values`, or `out`."""
    match op:
        case Decode():
            return decoded_sample(op, rows.start)[None]
        case Crop():
            return _cropped(values, op.corners[rows], op.after.shape(rows.start)[-2:])
        case Flip():
            flipped = op.flipped[rows]
            if len(values) == 1:
                return values[..., ::-1] if flipped[0] else values
            values = values.copy()
            values[flipped] = values[flipped, ..., ::-1]
            return values
        case Resample(interpolation="nearest"):
            for axis in (-2, -1):
                values = values.take(tensor_ops.nearest(values.shape[axis], op.after.shapes[rows.start, axis]), axis)
            return values
        case Affine() if op.after.dtype == torch.float32 and op.offset.dtype == np.float32:
            out = np.empty(values.shape, np.float32) if out is None else out
            out[...] = values
            out -= op.offset
            out *= op.factor
            return out
    forwards = values if min(values.strides) >= 0 and values.flags.writeable else values.copy()
    return tensor_ops.apply(op, torch.from_numpy(forwards), rows).numpy()


def _cropped(values: np.ndarray, corners: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    height, width = values.shape[-2:]
    tops, lefts = corners.T.tolist()
    top, left = max(tops), max(lefts)
    if margin := max(0, -min(tops), -min(lefts), top + size[0] - height, left + size[1] - width):
        padded = np.zeros((*values.shape[:-2], height + 2 * margin, width + 2 * margin), values.dtype)
        padded[..., margin:-margin, margin:-margin] = values
        values, corners, top, left = padded, corners + margin, top + margin, left + margin
    if len(values) == 1:
        return values[..., top : top + size[0], left : left + size[1]]
    windows = np.moveaxis(sliding_window_view(values, size, (-2, -1)), (-4, -3), (1, 2))
    return windows[np.arange(len(values)), corners[:, 0], corners[:, 1]]
