"""Constructor arguments as plain values, so that checkpoints load with `weights_only=True`."""

import dataclasses
from typing import Any

import numpy as np

from batchloom import transforms
from batchloom.config_values import plain
from batchloom.io.urls import has_secrets
from batchloom.loading.options import plain_option

_TRANSFORM, _SLICE, _UNSAVED = "batchloom_transform", "batchloom_slice", "batchloom_unsaved"
_MAX_SAVED_NUMBERS = 4096  # a checkpoint stays small


def saved(value: Any) -> Any:
    """What cannot be saved leaves a mark, so that it is asked for again instead of silently missing."""
    value = plain(value)
    if has_secrets(value):
        return unsaved("URL with a login or a query")
    if isinstance(value, np.ndarray) and value.size <= _MAX_SAVED_NUMBERS:
        value = value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list and (len(value) <= _MAX_SAVED_NUMBERS or isinstance(value[0], str)):
        return [saved(item) for item in value]
    if type(value) is dict:
        return {key: saved(item) for key, item in value.items()}
    if isinstance(value, slice):
        return {_SLICE: saved([value.start, value.stop, value.step])}
    name = type(value).__name__
    if name in transforms.__all__ and type(value) is getattr(transforms, name):
        arguments = {field.name: saved(getattr(value, field.name)) for field in dataclasses.fields(value) if field.init}
        return {_TRANSFORM: name, "arguments": arguments}
    return {_UNSAVED: getattr(value, "__name__", name)}


def unsaved(what: str) -> dict[str, str]:
    return {_UNSAVED: what}


def saved_dataset(value: Any) -> Any:
    """A list of samples is kept only if it is short, and would come back exactly as it is."""
    if type(value) is dict:
        return {key: saved_dataset(item) for key, item in value.items()}
    if type(value) in (list, tuple) and not _is_small_and_plain(value):
        return {_UNSAVED: "list of samples"}
    return saved(value)


def _is_small_and_plain(samples: Any) -> bool:
    waiting = [samples]
    seen = 0
    while waiting:
        value = waiting.pop()
        if type(value) in (list, tuple, dict):
            seen += len(value)
            if seen > _MAX_SAVED_NUMBERS:
                return False
            waiting += value.values() if type(value) is dict else value
        elif value is not None and type(value) not in (bool, int, float, str):
            return False
    return True


def restored_dataset(name: str, value: Any) -> Any:
    """A list of samples stays the user's own."""
    if type(value) is dict and _UNSAVED not in value:
        return {key: restored_dataset(name, item) for key, item in value.items()}
    return value if type(value) in (list, tuple) else restored(name, value)


def restored(name: str, value: Any) -> Any:
    value = plain_option(value)
    if type(value) is list:
        return [restored(name, item) for item in value]
    if type(value) is not dict:
        return value
    if _UNSAVED in value:
        raise ValueError(
            f"`{name}` held a {value[_UNSAVED]}, which checkpoints do not store. "
            f"Pass it again: load_from_checkpoint(path, {name}=...)."
        )
    if _SLICE in value:
        return slice(*value[_SLICE])
    module, _, kind = str(value.get("class_path")).rpartition(".")
    if module.startswith(transforms.__name__) and kind in transforms.__all__:  # LightningCLI's way to name one
        return getattr(transforms, kind)(**restored(name, value.get("init_args", {})))
    if value.get(_TRANSFORM) in transforms.__all__:
        return getattr(transforms, value[_TRANSFORM])(**restored(name, value["arguments"]))
    return {key: restored(name, item) for key, item in value.items()}
