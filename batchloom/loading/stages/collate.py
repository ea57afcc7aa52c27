"""Collating samples that users' code has made or changed, where there is no `collate_fn`."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate, collate_numpy_array_fn, collate_tensor_fn, default_collate_fn_map

from batchloom.datasets.collation import is_numeric, padded
from batchloom.loading.batch_format import as_tensors
from batchloom.loading.stages.mailbox import MOST_COPIED_BYTES


def default_collate(samples: Any) -> Any:
    """torch's `default_collate`. It is quicker, and extended to NumPy's wider unsigned numbers, which torch refuses."""
    functions: dict[Any, Any] = {np.unsignedinteger: _collate_unsigned, **default_collate_fn_map}
    functions[torch.Tensor] = partial(_collate_tensors, functions[torch.Tensor])
    if functions[np.ndarray] is collate_numpy_array_fn:  # users may have registered their own
        functions[np.ndarray] = _collate_arrays
    return collate(samples, collate_fn_map=functions)


def _collate_arrays(arrays: Any, *, collate_fn_map: Any) -> Any:
    """torch would make a tensor of each array."""
    kinds = {(type(array), getattr(array, "dtype", None), getattr(array, "shape", None)) for array in arrays}
    if len(kinds) == 1 and type(arrays[0]) is np.ndarray and is_numeric(arrays[0]):
        return torch.from_numpy(np.array(arrays))
    return collate_numpy_array_fn(arrays, collate_fn_map=collate_fn_map)


def _collate_tensors(torchs_function: Any, tensors: Any, *, collate_fn_map: Any) -> Any:
    """In a worker, torch would stack them into new shared memory, which costs more than a small batch's copy."""
    first = tensors[0]
    is_dense = torchs_function is collate_tensor_fn and first.layout == torch.strided and not first.is_nested
    if is_dense and first.nbytes * len(tensors) <= MOST_COPIED_BYTES:
        return torch.stack(tensors)
    return torchs_function(tensors, collate_fn_map=collate_fn_map)


def _collate_unsigned(numbers: Any, *, collate_fn_map: Any = None) -> torch.Tensor:
    values = np.array(numbers)
    return torch.from_numpy(values.view(values.dtype.name))  # C's `unsigned long long` is another type to torch


def collate_ragged(
    samples: list[dict[str, Any]],
    *,
    stored_sample: Mapping[str, Any],
    ragged_keys: Collection[str],
    ragged: str | None,
    pad_values: Mapping[str, float],
) -> dict[str, Any]:
    """Collate samples of which some fields differ in shape.

    Args:
        samples: As the user's code has left them.
        stored_sample: One of them as it was read.
        ragged_keys: The fields that differed in shape when they were read.
        ragged: "list" leaves such a field as a list of tensors. Otherwise it is padded.
        pad_values: What each field is padded with, where that is not 0.
    """
    batch: dict[str, Any] = {}
    for key in samples[0]:
        values = [sample[key] for sample in samples]
        # Values that kept their number of axes are still ragged; decoded images, say, are not.
        is_ragged = key in ragged_keys and getattr(values[0], "ndim", None) == np.ndim(stored_sample[key])
        if not is_ragged:
            batch[key] = default_collate(values)
            continue

        arrays = [np.array(value) for value in values]
        if ragged == "list":
            batch[key] = as_tensors(arrays)
        else:
            batch |= as_tensors(padded(key, arrays, pad_values.get(key, 0)))
    return batch
