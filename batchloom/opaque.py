"""Keeping libraries from taking our objects apart because they are dataclasses.

OmegaConf would turn an instantiated object back into a config, and `fabric.load` would load state into a copy.
"""

from dataclasses import is_dataclass
from typing import Any


class _InstanceFields:
    """`__dataclass_fields__` that instances have and their class has not: `fields` works, and `is_dataclass` denies."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields

    def __get__(self, instance: object, owner: type) -> dict[str, Any]:
        if instance is None and not any(map(_is_inheriting_fields, type.__subclasses__(owner))):
            raise AttributeError("__dataclass_fields__")
        return self._fields


def _is_inheriting_fields(subclass: type) -> bool:
    """Whether `@dataclass` has begun on this class and not ended."""
    return "__dataclass_params__" in vars(subclass) and "__dataclass_fields__" not in vars(subclass)


def hide_fields(cls: Any) -> None:
    """Call it when an instance is made, so that it also reaches users' subclasses with their own `@dataclass`."""
    if is_dataclass(cls):
        cls.__dataclass_fields__ = _InstanceFields(cls.__dataclass_fields__)  # type: ignore[assignment, misc]
