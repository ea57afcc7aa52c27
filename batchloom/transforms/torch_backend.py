"""The torch back end. On the host, the kernel takes each sample through all operations. A GPU gets torch's calls."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from batchloom.buffers import Buffers
from batchloom.kernel.program import Numbers, addresses_of, evenly_spaced
from batchloom.ranges import Ints, ints
from batchloom.reading.stored_rows import StoredRows
from batchloom.sizes import MIB
from batchloom.threads import ThreadPool
from batchloom.transforms import gpu
from batchloom.transforms.decoding import PixelDecoder
from batchloom.transforms.folding import contiguous_strides, fold
from batchloom.transforms.ops import Decode, Op, TensorSpec, dtype_name
from batchloom.transforms.planning import FieldOps, Values

_VALUES_PER_THREAD = 2 * MIB  # less work than this does not pay for starting a thread
_KERNEL_DTYPES = {
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
}

Work = Callable[[range], None]  # makes some of the samples


def device_ops(field_ops: FieldOps) -> list[Op]:
    """The last operations of a field, from where its samples have one shape, so that a GPU can take them at once."""
    if field_ops.ragged is not None or not _is_on_host(field_ops.values):
        return []
    ops: list[Op] = []
    for op in reversed(field_ops.ops):
        if isinstance(op, Decode) or not (op.before.uniform and op.after.uniform):
            break
        ops.insert(0, op)
    return ops


def run(
    values: Values | StoredRows, ops: Sequence[Op], stacked: bool, threads: int = 1, buffers: Buffers | None = None
) -> Values:
    """Run operations on the samples of one field. The input is left as it is.

    Args:
        values: One tensor, one for each sample, or rows in the cache. A `Decode` brings its own.
        ops: The operations, in order.
        stacked: Whether to return one tensor, rather than one for each sample.
        threads: The most threads to use.
        buffers: Where the memory of a stacked result comes from. By default it is new.
    """
    if not ops:
        return _regroup(torch.from_numpy(values.read(buffers)) if isinstance(values, StoredRows) else values, stacked)
    first = ops[0]
    if not (
        isinstance(values, StoredRows) or all(_suits_kernel(one, first.before.dtype) for one in _tensors_of(values))
    ):
        return _run_with_torch(values, ops, stacked)

    results, targets = _empty(ops[-1].after, stacked, buffers)
    work = _decoding(first, ops[1:], targets) if isinstance(first, Decode) else _transforming(values, ops, targets)
    if threads > 1:
        most_values = max(int(np.max(op.after.value_counts)) for op in ops)
        threads = min(threads, len(targets) * most_values // _VALUES_PER_THREAD)
    _share_out(work, len(targets), threads, memory=(values, results))
    return results


def _is_on_host(values: Values | StoredRows) -> bool:
    return isinstance(values, StoredRows) or all(tensor.is_cpu for tensor in _tensors_of(values))


def _suits_kernel(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether its memory holds its values as they read, in a dtype that the kernel knows."""
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and not tensor.requires_grad and tensor.dtype == dtype and dtype in _KERNEL_DTYPES


def _tensors_of(values: Values) -> list[torch.Tensor]:
    return [values] if isinstance(values, torch.Tensor) else values


def _regroup(values: Values, stacked: bool) -> Values:
    if isinstance(values, torch.Tensor):
        return values if stacked else list(values)
    return torch.stack(values) if stacked else values


def _run_with_torch(values: Values, ops: Sequence[Op], stacked: bool) -> Values:
    if isinstance(values, torch.Tensor) and all(op.after.uniform for op in ops):
        return _regroup(gpu.apply_all(ops, values), stacked)
    results = []
    for index, sample in enumerate(values):
        batch_of_one = gpu.apply_all(ops, sample[None], rows=slice(index, index + 1))
        results.append(batch_of_one[0])
    return _regroup(results, stacked)


def _empty(spec: TensorSpec, stacked: bool, buffers: Buffers | None) -> tuple[Values, Ints]:
    """Room for the results, and the address of each sample in it."""
    dtype = np.dtype(np.int16 if spec.dtype == torch.bfloat16 else dtype_name(spec.dtype))  # NumPy has no bfloat16

    def as_tensor(array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor if tensor.dtype == spec.dtype else tensor.view(spec.dtype)

    if stacked:
        out = (buffers or np).empty((len(spec), *spec.shape()), dtype)
        return as_tensor(out), addresses_of(out)
    samples = [as_tensor(np.empty(shape, dtype)) for shape in spec.shapes.tolist()]
    return samples, ints([sample.data_ptr() for sample in samples])


def _transforming(values: Values | StoredRows, ops: Sequence[Op], targets: Ints) -> Work:
    """The work holds only the addresses of the values, so the caller must keep those."""
    spec = ops[0].before
    size = spec.dtype.itemsize
    if isinstance(values, StoredRows):
        return partial(fold(spec, ops, unpacking=values.unpacking).run, values.addresses, targets)

    strides: Sequence[Numbers]
    if isinstance(values, torch.Tensor):
        strides = [stride * size for stride in values.stride()[1:]]
        sources = evenly_spaced(values.data_ptr(), values.stride(0) * size, len(values))
    else:
        strides = list(size * ints([sample.stride() for sample in values]).T)
        sources = ints([sample.data_ptr() for sample in values])
    return partial(fold(spec, ops, strides).run, sources, targets)


def _decoding(decode: Decode, ops: Sequence[Op], targets: Ints) -> Work:
    """Images are decoded as HWC, a few at a time, and the kernel reads them as CHW."""
    *leading, channels, height, width = decode.after.lengths
    *leading_strides, row, column, channel = contiguous_strides([*leading, height, width, channels], 1)
    program = fold(decode.after, ops, [*leading_strides, channel, row, column])
    decoder = PixelDecoder(decode)

    def work(samples: range) -> None:
        for piece in decoder.pieces(samples):
            program.run(decoder.addresses, targets, piece)

    return work


def _share_out(work: Work, count: int, threads: int, memory: object) -> None:
    """`memory` owns the addresses that the work uses. Each thread holds it, since Ctrl-C may end the wait for them."""
    if threads < 2:
        work(range(count))
        return
    edges = [count * number // threads for number in range(threads + 1)]
    pool = ThreadPool(threads, "batchloom-transform")
    try:
        calls = [pool.submit(lambda part, _: work(part), part, memory) for part in map(range, edges, edges[1:])]
        for call in calls:
            call.result()
    finally:
        pool.shutdown()
