"""A DataModule's arguments as plain values, so that checkpoints load with `weights_only=True`.

Slices and built-in transforms are saved as dicts with a marker key. Whatever cannot be saved leaves a placeholder, so
that `load_from_checkpoint` asks for it again instead of silently going without it.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from batchloom import transforms
from batchloom.config_values import plain
from batchloom.datamodules.splits import SPLITS
from batchloom.datasets.sources import with_arrays_as
from batchloom.loading.options import plain_option
from batchloom.storage.urls import has_secrets

# The marker keys. Checkpoints hold them, so they never change.
_TRANSFORM = "batchloom_transform"
_SLICE = "batchloom_slice"
_UNSAVED = "batchloom_unsaved"

_MAX_SAVED_VALUES = 4096  # in one array or list, so that a checkpoint stays small
_SCALAR_TYPES = (type(None), bool, int, float, str)


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    """Whether the function has a `**` parameter."""
    parameters = inspect.signature(function).parameters
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def saveable_arguments(module: Any) -> dict[str, Any]:
    """The hyperparameters of a DataModule: those of its fields that its constructor takes, as plain values."""
    constructor = type(module).__init__
    parameters = inspect.signature(constructor).parameters
    takes_all_fields = takes_any_keyword(constructor)

    arguments = {}
    for field in dataclasses.fields(module):
        if takes_all_fields or field.name in parameters:
            encode = _encode_source if field.name in SPLITS else _encode
            if module._holds_dataset(field.name):
                encode = _encode_dataset
            arguments[field.name] = encode(getattr(module, field.name))

    if arguments.get("storage_options"):
        arguments["storage_options"] = _placeholder("set of options that may be secret")
    return arguments


def restore_arguments(module: Any) -> None:
    """Turn a new DataModule's arguments back into objects, where they come from a checkpoint or a config."""
    for field in dataclasses.fields(module):
        decode = _decode_dataset if module._holds_dataset(field.name) else _decode
        value = getattr(module, field.name)
        setattr(module, field.name, decode(field.name, value))


def _placeholder(description: str) -> dict[str, str]:
    return {_UNSAVED: description}


def _encode(value: Any) -> Any:
    value = plain(value)
    if has_secrets(value):
        return _placeholder("URL with a login or a query")
    if isinstance(value, np.ndarray) and value.size <= _MAX_SAVED_VALUES:
        value = value.tolist()

    if type(value) in _SCALAR_TYPES:
        return value
    # A list of strings, such as paths, is saved whatever its length.
    if type(value) is list and (len(value) <= _MAX_SAVED_VALUES or isinstance(value[0], str)):
        return [_encode(item) for item in value]
    if type(value) is dict:
        return {key: _encode(item) for key, item in value.items()}
    if isinstance(value, slice):
        return {_SLICE: _encode([value.start, value.stop, value.step])}

    class_name = type(value).__name__
    if class_name in transforms.__all__ and type(value) is getattr(transforms, class_name):
        return _encode_transform(value)
    return _placeholder(getattr(value, "__name__", class_name))


def _encode_source(value: Any) -> Any:
    """As `_encode`, but no checkpoint holds the data of `arrays`, however small."""
    return _encode(with_arrays_as(lambda array: _placeholder("source of `arrays`"), value))


def _encode_transform(transform: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(transform) if field.init]
    arguments = {name: _encode(getattr(transform, name)) for name in names}
    return {_TRANSFORM: type(transform).__name__, "arguments": arguments}


def _encode_dataset(value: Any) -> Any:
    """As `_encode`, but a list is one of samples. It is saved only if it is short and would come back as it is."""
    if type(value) is dict:
        return {name: _encode_dataset(dataset) for name, dataset in value.items()}
    if type(value) in (list, tuple) and not _is_small_and_plain(value):
        return _placeholder("list of samples")
    return _encode(value)


def _is_small_and_plain(samples: Any) -> bool:
    """Whether `samples` holds only lists, tuples, dicts and scalars, and few of them at all depths together."""
    pending = [samples]
    value_count = 0
    while pending:
        value = pending.pop()
        if type(value) in _SCALAR_TYPES:
            continue
        if type(value) not in (list, tuple, dict):
            return False

        value_count += len(value)
        if value_count > _MAX_SAVED_VALUES:
            return False
        pending.extend(value.values() if type(value) is dict else value)
    return True


def _decode(argument: str, value: Any) -> Any:
    """The inverse of `_encode`. `argument` names the value in the error for a placeholder."""
    value = plain_option(value)
    if type(value) is list:
        return [_decode(argument, item) for item in value]
    if type(value) is not dict:
        return value

    if _UNSAVED in value:
        raise ValueError(
            f"`{argument}` held a {value[_UNSAVED]}, which checkpoints do not store. "
            f"Pass it again: load_from_checkpoint(path, {argument}=...)."
        )
    if _SLICE in value:
        return slice(*value[_SLICE])

    # LightningCLI gives a transform as `class_path` and `init_args`.
    module_name, _, class_name = str(value.get("class_path")).rpartition(".")
    if module_name.startswith(transforms.__name__) and class_name in transforms.__all__:
        return _decode_transform(argument, class_name, value.get("init_args", {}))
    if value.get(_TRANSFORM) in transforms.__all__:
        return _decode_transform(argument, value[_TRANSFORM], value["arguments"])

    return {key: _decode(argument, item) for key, item in value.items()}


def _decode_transform(argument: str, class_name: str, transform_arguments: Any) -> Any:
    transform_class = getattr(transforms, class_name)
    return transform_class(**_decode(argument, transform_arguments))


def _decode_dataset(argument: str, value: Any) -> Any:
    """As `_decode`, but a list is one of samples, and stays the user's own object."""
    if type(value) is dict and _UNSAVED not in value:
        return {name: _decode_dataset(argument, dataset) for name, dataset in value.items()}
    if type(value) in (list, tuple):
        return value
    return _decode(argument, value)
