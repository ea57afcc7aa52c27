"""Noticing that a dataset, its files, a transform or an option was assigned, or changed in place.

Nothing reacts to a change when it is made. All that is built from users' values is a `Derived`, whose owner asks it
before each use whether it still holds.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from batchloom.config_values import plain
from batchloom.transforms.base import Transform
from batchloom.transforms.per_sample import PerSample

T = TypeVar("T")
Spec = Mapping[str, Any]  # all that something is built from, by name

_SCALARS = (bool, int, float, str, bytes, slice, range, type(None))


class Derived(Generic[T]):
    """A value, with a frozen copy of the spec that it was built from. `value` stays until another is set."""

    def __init__(self, value: T | None = None, spec: Spec | None = None) -> None:
        self.value = value
        self._frozen: dict[str, Any] | None = None
        if spec is not None:
            self.accept(spec)

    def __contains__(self, name: str) -> bool:
        """Whether the accepted spec has this name."""
        return name in (self._frozen or {})

    def get(self, spec: Spec, build: Callable[[], T]) -> T:
        """The value for this spec, which is built now unless the last one holds."""
        if self.value is None or not self.holds(spec):
            self.value = build()
            self.accept(spec)
        return self.value

    def holds(self, spec: Spec) -> bool:
        return self._frozen is not None and not self.changes(spec)

    def changes(self, spec: Spec) -> list[str]:
        """The names that have other values than in the accepted spec, or that only one of the two has."""
        before = self._frozen or {}
        changed = [name for name, value in spec.items() if name not in before or before[name] != _snapshot(value)]
        return changed + [name for name in before if name not in spec]

    def accept(self, spec: Spec) -> None:
        """Declare that the value fits this spec."""
        self._frozen = {name: _snapshot(value) for name, value in spec.items()}

    def expire(self) -> None:
        """Make no spec hold, because of a change that none shows."""
        self._frozen = None


class ByIdentity:
    """Wraps a value so that it equals only the very same object. Holding it keeps another from getting its `id`."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.value is self.value


def _snapshot(value: Any) -> Any:
    """Something that equals an earlier snapshot for as long as the value means the same.

    Objects of unknown types are compared by identity.
    """
    if isinstance(value, bool):
        return ByIdentity(value)  # True is no valid batch size, though it equals 1
    if isinstance(value, float) and math.isnan(value):
        return "nan"  # NaN would never equal itself
    if isinstance(value, (*_SCALARS, ByIdentity)):
        return value
    if isinstance(value, np.dtype):
        return str(value)

    if type(value) in (list, tuple):
        return [_snapshot(item) for item in value]
    if type(value) is dict:
        return [(key, _snapshot(item)) for key, item in value.items()]  # a list, since the order of `fields` matters

    if isinstance(value, torch.Tensor):
        # torch counts a tensor's changes in place, unless it was made in inference mode.
        version = None if value.is_inference() else value._version
        return ByIdentity(value), version
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        content_hash = hashlib.sha1(value.tobytes(), usedforsecurity=False).digest()
        return value.dtype, value.shape, content_hash
    if isinstance(value, Transform | PerSample):
        arguments = [getattr(value, field.name) for field in dataclasses.fields(value) if field.init]
        return ByIdentity(value), _snapshot(arguments)

    built_in = plain(value)
    if built_in is value:
        return ByIdentity(value)
    return _snapshot(built_in)


def dataset_spec(dataset: Any) -> Any:
    """What stands for a dataset in a spec: which one it is, how long, and for a list which objects it holds."""
    if type(dataset) is list:
        sample_ids = tuple(map(id, dataset))
        return ByIdentity(dataset), hash(sample_ids)
    try:
        return ByIdentity(dataset), len(dataset)
    except TypeError:
        return ByIdentity(dataset), None


def attribute_spec(value: Any) -> dict[str, Any]:
    """Each public attribute of a user's transform or dataset.

    Arrays and containers may be large, so they are compared by identity.
    """
    attributes = value.keywords if isinstance(value, functools.partial) else getattr(value, "__dict__", {})
    spec = {}
    for name, attribute in attributes.items():
        if name.startswith("_") or name == "training":  # Lightning switches `training` on a model's submodules
            continue
        spec[name] = attribute if isinstance(attribute, _SCALARS) else ByIdentity(attribute)
    return spec
