"""Noticing that a dataset, its files, a transform or an option was assigned, or changed in place.

Whatever is derived from such values is kept with their snapshot, and is made again once the snapshot differs.
"""

import dataclasses
import functools
import hashlib
import math
from typing import Any

import numpy as np
import torch

from batchloom.config_values import plain
from batchloom.transforms.base import Transform

_SCALARS = (bool, int, float, str, bytes, slice, range, type(None))


class ByIdentity:
    """Wraps a value so that it equals only the very same object. Holding it keeps another from getting its `id`."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.value is self.value


def snapshot(value: Any) -> Any:
    """Something that equals an earlier snapshot for as long as the value means the same.

    Objects of unknown types are compared by identity.
    """
    if isinstance(value, bool):
        return ByIdentity(value)  # True is no valid batch size, though it equals 1
    if isinstance(value, float) and math.isnan(value):
        return "nan"  # NaN would never equal itself
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, np.dtype):
        return str(value)

    if type(value) in (list, tuple):
        return [snapshot(item) for item in value]
    if type(value) is dict:
        return [(key, snapshot(item)) for key, item in value.items()]  # a list, since the order of `fields` matters

    if isinstance(value, torch.Tensor):
        # torch counts a tensor's changes in place, unless it was made in inference mode.
        version = None if value.is_inference() else value._version
        return ByIdentity(value), version
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        content_hash = hashlib.sha1(value.tobytes(), usedforsecurity=False).digest()
        return value.dtype, value.shape, content_hash
    if isinstance(value, Transform):
        arguments = [getattr(value, field.name) for field in dataclasses.fields(value) if field.init]
        return ByIdentity(value), snapshot(arguments)

    built_in = plain(value)
    if built_in is value:
        return ByIdentity(value)
    return snapshot(built_in)


def dataset_snapshot(dataset: Any) -> Any:
    """A snapshot of which dataset it is and how long. For a list, also of which objects its samples are."""
    if type(dataset) is list:
        sample_ids = tuple(map(id, dataset))
        return ByIdentity(dataset), hash(sample_ids)
    try:
        return ByIdentity(dataset), len(dataset)
    except TypeError:
        return ByIdentity(dataset), None


def attribute_snapshots(value: Any) -> dict[str, Any]:
    """A snapshot of each public attribute of a user's transform or dataset.

    Arrays and containers may be large, so they are compared by identity.
    """
    attributes = value.keywords if isinstance(value, functools.partial) else getattr(value, "__dict__", {})
    snapshots = {}
    for name, attribute in attributes.items():
        if name.startswith("_") or name == "training":  # Lightning switches `training` on a model's submodules
            continue
        snapshots[name] = attribute if isinstance(attribute, _SCALARS) else ByIdentity(attribute)
    return snapshots
