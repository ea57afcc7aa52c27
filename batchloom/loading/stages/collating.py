"""Collating what users' code has made of some samples, as torch does, but also where they differ in shape."""

import functools
from collections.abc import Mapping
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate as torch_collate

from batchloom.datasets.collation import is_numeric
from batchloom.loading.batch_format import is_strided
from batchloom.loading.stages.mailbox import MOST_COPIED_BYTES
from batchloom.transforms.batches import Mixed, fields_of, rebuild_batch


def collate(samples: Any, ragged: str | None, ways: Mapping[Any, str | None]) -> Any:
    """A batch in which each field whose samples differ in shape is `Mixed`.

    Args:
        ragged: What is to become of such fields, if nothing gives them one size.
        ways: The same for some keys, which then holds even where their shapes agree.
    """
    if not ways:
        try:
            return default_collate(samples)
        except RuntimeError:
            pass  # the fields are tried one by one

    first = samples[0]
    fields = fields_of(first)
    if fields is None or _is_array(first):
        return collate_column(None, samples, ragged, ways.get(None))
    if not isinstance(first, Mapping) and len(set(map(len, samples))) > 1:
        raise ValueError("The samples of a batch differ in their number of fields. Give a `collate_fn`.")
    batch = {key: collate_column(key, [sample[key] for sample in samples], ragged, ways.get(key)) for key in fields}
    return rebuild_batch(batch, like=[] if type(first) is tuple else first)


def collate_column(key: Any, values: list[Any], ragged: str | None, way: str | None) -> Any:
    """One field of `collate`. The key of samples that have no fields is None."""
    are_arrays = (way or ragged or not isinstance(values[0], list)) and all(map(_is_array, values))
    if way == "list" and not are_arrays:
        return values
    if not (way and are_arrays):
        try:
            return default_collate(values)
        except RuntimeError as error:
            if "equal size" not in str(error):
                raise
            if not are_arrays:
                name = "a sample" if key is None else repr(key)
                raise ValueError(
                    f"The values in {name} differ in length from one sample to the next. Give each array a key of its "
                    "own and set `ragged`, or give a `collate_fn`."
                ) from error

    tensors = [value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value)) for value in values]
    if len({tensor.ndim for tensor in tensors}) > 1:
        raise ValueError(
            f"The samples of {key!r} differ in their number of axes. Make them alike, or give a `collate_fn`."
        )
    # An empty list has no type of its own.
    dtype = functools.reduce(torch.promote_types, {one.dtype for one in tensors if one.numel()} or {tensors[0].dtype})
    # A list would hand out the very tensors that a dataset may keep.
    return Mixed([tensor.to(dtype, copy=(way or ragged) == "list") for tensor in tensors], way or ragged)


def array_keys(sample: Any) -> list[Any]:
    """The keys under which a sample has numbers with an axis."""
    if _is_array(sample):
        return [None]
    return [key for key, value in (fields_of(sample) or {}).items() if _is_array(value)]


def _is_array(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(item, Number) for item in value[:1] + value[-1:])
    return (is_strided(value) or (isinstance(value, np.ndarray) and is_numeric(value))) and value.ndim > 0


def default_collate(samples: Any) -> Any:
    """torch's `default_collate`, with any functions that users have registered for it.

    It is quicker, ignores torch's default device, and takes NumPy's wider unsigned numbers, which torch refuses.
    """
    functions: dict[Any, Any] = {np.unsignedinteger: _collate_unsigned}
    for kind, function in torch_collate.default_collate_fn_map.items():
        functions[kind] = _IN_PLACE_OF_TORCHS.get(function, function)
    return torch_collate.collate(samples, collate_fn_map=functions)


def _collate_arrays(arrays: Any, *, collate_fn_map: Any) -> Any:
    """torch would make a tensor of each array."""
    kinds = {(type(array), getattr(array, "dtype", None), getattr(array, "shape", None)) for array in arrays}
    if len(kinds) == 1 and type(arrays[0]) is np.ndarray and is_numeric(arrays[0]):
        return torch.from_numpy(np.array(arrays))
    if any(min(getattr(array, "strides", ()), default=0) < 0 for array in arrays):  # torch takes no flipped views
        arrays = list(map(np.array, arrays))
    with torch.device("cpu"):
        return torch_collate.collate_numpy_array_fn(arrays, collate_fn_map=collate_fn_map)


def _collate_tensors(tensors: Any, *, collate_fn_map: Any) -> Any:
    """In a worker, torch would stack them into new shared memory, which costs more than a small batch's copy."""
    if is_strided(tensors[0]) and tensors[0].nbytes * len(tensors) <= MOST_COPIED_BYTES:
        return torch.stack(tensors)
    return torch_collate.collate_tensor_fn(tensors, collate_fn_map=collate_fn_map)


def _collate_unsigned(numbers: Any, *, collate_fn_map: Any) -> torch.Tensor:
    values = np.array(numbers)
    return torch.from_numpy(values.view(values.dtype.name))  # C's `unsigned long long` is another type to torch


def _collate_numbers(numbers: Any, *, collate_fn_map: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.tensor(numbers, dtype=dtype, device="cpu")


_IN_PLACE_OF_TORCHS: dict[Any, Any] = {
    torch_collate.collate_numpy_array_fn: _collate_arrays,
    torch_collate.collate_tensor_fn: _collate_tensors,
    torch_collate.collate_numpy_scalar_fn: _collate_numbers,
    torch_collate.collate_int_fn: _collate_numbers,
    torch_collate.collate_float_fn: partial(_collate_numbers, dtype=torch.float64),
}
