"""The form of a batch: its tensors, the keys that options add to it, and `as_tuple`."""

import contextlib
from collections.abc import Generator, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from batchloom.datasets.collation import Samples
from batchloom.errors import listed

CountedBatch = tuple[Any, int]  # a batch, and the number of samples in it
Batches = Generator[CountedBatch, None, None]

_OPTION_OF_EXTRA = {"index": "return_index", "replaced": "max_damaged"}


def as_tensors(value: Any) -> Any:
    """Wrap each NumPy array as a tensor, also within dicts and lists. Nothing is copied."""
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    if isinstance(value, dict):
        return {key: as_tensors(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_tensors(item) for item in value]
    return value


def as_arrays(batch: dict[str, Any]) -> dict[str, Any]:
    """The batch with a NumPy array in place of each tensor that can be one. Nothing is copied."""
    arrays = dict(batch)
    for key, value in batch.items():
        if type(value) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):  # bfloat16, say
                arrays[key] = value.numpy()
    return arrays


def sliced_batches(samples: Samples, slices: list[slice]) -> Iterator[dict[str, Any]]:
    """Batches of tensors that are views of a job's arrays.

    The tensors are made by whoever iterates, one batch at a time, and with `map` in place of a loop: no Python
    bytecode runs for a batch, which costs the GIL least.
    """
    columns = [map(torch.from_numpy, map(values.__getitem__, slices)) for values in samples.values()]
    tensors_by_batch = zip(*columns, strict=True)
    with_keys = partial(zip, list(samples))
    return map(dict, map(with_keys, tensors_by_batch))


def bytes_of(batch: Any) -> int:
    """The size of all tensors and arrays in a batch, also within dicts, lists and tuples."""
    if isinstance(batch, Mapping):
        return sum(map(bytes_of, batch.values()))
    if isinstance(batch, list | tuple):
        return sum(map(bytes_of, batch))
    if isinstance(batch, torch.Tensor):
        return batch.nbytes if batch.layout == torch.strided else 0
    return batch.nbytes if isinstance(batch, np.ndarray) else 0


def with_extras(batch: Any, extras: Mapping[str, Any]) -> Any:
    """The batch with the keys that options add. A batch that is no mapping becomes a tuple that ends with them."""
    if not extras:
        return batch
    if isinstance(batch, Mapping):
        for key in extras:
            if key in batch:
                raise ValueError(f"{_OPTION_OF_EXTRA[key]} adds {key!r}, which is also a field. Rename it in `fields`.")
        return {**batch, **extras}
    if isinstance(batch, tuple | list):
        return (*batch, *extras.values())
    return batch, *extras.values()


def as_tuple(batch: Any, keys: list[str], may_lack_targets: bool) -> tuple[Any, ...]:
    """The batch's values under these keys. With `may_lack_targets`, all but one may be absent, and give None."""
    if not isinstance(batch, Mapping):
        raise ValueError(f"as_tuple picks keys from a dict, but batches are {type(batch).__name__}. Remove it.")

    missing = [key for key in keys if key not in batch]
    if missing and (not may_lack_targets or len(missing) == len(keys)):
        raise ValueError(f"as_tuple names {listed(missing)}, but batches have {listed(batch)}.")
    return tuple(batch.get(key) for key in keys)
