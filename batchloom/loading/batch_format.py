"""The form of a batch: its tensors, the keys that options add to it, and `as_tuple`."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from batchloom.datasets.collation import is_numeric
from batchloom.errors import listed

CountedBatch = tuple[Any, int]  # a batch, and the number of samples in it
Batches = Generator[CountedBatch, None, None]

_OPTION_OF_EXTRA = {"index": "return_index", "replaced": "max_damaged"}


def map_values(function: Callable[[Any], Any], batch: Any, into_classes: bool = False) -> Any:
    """A batch of the same form, with `function` applied to each value in its dicts, lists, tuples and named tuples.

    With `into_classes`, it also copies and enters dataclasses and subclasses of dict. Whatever has its own `to`, like a
    PackedSequence, is one value.
    """
    kind = type(batch)
    if kind is dict:
        return {key: map_values(function, value, into_classes) for key, value in batch.items()}
    if kind is list or kind is tuple:
        return kind(map_values(function, value, into_classes) for value in batch)
    if not (into_classes or isinstance(batch, tuple)) or hasattr(batch, "to"):
        return function(batch)

    if hasattr(batch, "_make"):  # a named tuple
        return batch._make(map_values(function, value, into_classes) for value in batch)
    if isinstance(batch, dict):
        batch = copy.copy(batch)
        batch.update(map_values(function, dict(batch), into_classes))
        return batch
    if dataclasses.is_dataclass(kind):
        batch = copy.copy(batch)
        for field in dataclasses.fields(batch):
            value = map_values(function, getattr(batch, field.name), into_classes)
            object.__setattr__(batch, field.name, value)  # it may be frozen
        return batch
    return function(batch)


def as_tensors(batch: Any) -> Any:
    """Wrap each NumPy array in a batch as a tensor. Nothing is copied."""
    return map_values(_as_tensor, dict(batch) if isinstance(batch, dict) else batch)


def _as_tensor(value: Any) -> Any:
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def is_strided(value: Any) -> bool:
    """Whether it is an ordinary tensor: not sparse, nested or quantized."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized)
    )


def as_arrays(batch: dict[str, Any]) -> dict[str, Any]:
    """The batch with a NumPy array in place of each tensor that can be one. Nothing is copied."""
    arrays = dict(batch)
    for key, value in batch.items():
        if type(value) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):  # bfloat16, say
                arrays[key] = value.numpy()
    return arrays


def is_dense(column: np.ndarray | torch.Tensor) -> bool:
    """Whether batches are mere slices of a job's column."""
    return isinstance(column, torch.Tensor) or is_numeric(column)


def split_tensor(column: torch.Tensor, sizes: list[int]) -> Sequence[torch.Tensor]:
    # Ordinary views would share one version counter, so to autograd, changing one batch in place would change them all.
    return column.unsafe_split_with_sizes(sizes)


def split_column(column: np.ndarray | torch.Tensor, slices: list[slice]) -> Iterator[Any]:
    if isinstance(column, torch.Tensor):
        return iter(split_tensor(column, [part.stop - part.start for part in slices]))
    return map(column.__getitem__, slices)


def sliced_batches(samples: Mapping[str, Any], slices: list[slice]) -> Iterator[dict[str, Any]]:
    """Batches of tensors that are views of a job's columns.

    The tensors are made by whoever iterates, one batch at a time, and with `map` in place of a loop: no Python
    bytecode runs for a batch, which costs the GIL least.
    """
    columns = []
    for column in samples.values():
        pieces = split_column(column, slices)
        columns.append(pieces if isinstance(column, torch.Tensor) else map(torch.from_numpy, pieces))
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
