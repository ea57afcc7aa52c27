"""Keeping libraries from taking our objects apart because they are dataclasses."""

import sys
from typing import Any

from batchloom.callers import module_of

# OmegaConf would turn an instantiated object back into a config, and `fabric.load` would load state into a copy.
_LIBRARIES_THAT_UNPACK = ("omegaconf.", "lightning_utilities.")


class _HiddenFields:
    """A class's `__dataclass_fields__`, absent only when one of those libraries asks `is_dataclass`."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields

    def __get__(self, instance: object, owner: type | None = None) -> dict[str, Any]:
        caller = sys._getframe(1)
        if caller.f_code.co_name == "is_dataclass" and caller.f_back is not None:
            caller = caller.f_back
        if module_of(caller).startswith(_LIBRARIES_THAT_UNPACK):
            raise AttributeError("__dataclass_fields__")
        return self._fields


def hide_fields(cls: Any) -> None:
    """Call it when an instance is made, so that it also reaches users' subclasses with their own `@dataclass`."""
    if not isinstance(vars(cls).get("__dataclass_fields__"), _HiddenFields):
        cls.__dataclass_fields__ = _HiddenFields(cls.__dataclass_fields__)
