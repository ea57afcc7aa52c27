"""Noticing that a source, a dataset, a transform or an option was assigned, or changed in place.

Whatever is derived from such values is kept with their snapshot, and made anew once the snapshot differs.
"""

import dataclasses
import functools
import hashlib
import math
from typing import Any

import numpy as np
import torch

from batchloom.datasets.sources import plain
from batchloom.transforms.base import Transform

_SCALARS = (bool, int, float, str, bytes, slice, range, type(None))


class ByIdentity:
    """Equal only for the very same object. Holding it keeps another from getting its `id`."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.value is self.value


def snapshot(value: Any) -> Any:
    """Compares equal to an earlier one as long as the value means the same. Unknown objects go by identity."""
    if isinstance(value, bool):
        return ByIdentity(value)  # True is no valid batch size, though it equals 1
    if isinstance(value, float) and math.isnan(value):
        return "nan"  # which would never equal itself
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, np.dtype):
        return str(value)
    if type(value) in (list, tuple):
        return [snapshot(item) for item in value]
    if type(value) is dict:
        return [(key, snapshot(item)) for key, item in value.items()]  # the order of `fields` matters
    if isinstance(value, torch.Tensor):
        return ByIdentity(value), value.is_inference() or value._version
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.dtype, value.shape, hashlib.sha1(value.tobytes(), usedforsecurity=False).digest()
    if isinstance(value, Transform):
        arguments = [getattr(value, field.name) for field in dataclasses.fields(value) if field.init]
        return ByIdentity(value), snapshot(arguments)
    built_in = plain(value)
    return ByIdentity(value) if built_in is value else snapshot(built_in)


def dataset_snapshot(dataset: Any) -> Any:
    """Which dataset it is and how long. Its samples are not looked at, but a list's may be replaced."""
    if type(dataset) is list:
        return ByIdentity(dataset), hash(tuple(map(id, dataset)))
    try:
        return ByIdentity(dataset), len(dataset)
    except TypeError:
        return ByIdentity(dataset), None


def attribute_snapshots(value: Any) -> dict[str, Any]:
    """The public attributes of a user's transform or dataset. Arrays and containers may be large, so go by identity."""
    attributes = value.keywords if isinstance(value, functools.partial) else getattr(value, "__dict__", {})
    return {
        name: item if isinstance(item, _SCALARS) else ByIdentity(item)
        for name, item in attributes.items()
        if not name.startswith("_") and name != "training"  # Lightning switches that on a model's submodules
    }
