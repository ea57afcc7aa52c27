"""Samples as they are read, one array for each key, and their two uses: one sample, or a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchloom.formats.dtypes import native

# The first axis numbers the samples. Variable-length values are objects, and tables are records.
Samples = dict[str, np.ndarray]

_SMALL_ROW_BYTES = 1024  # copying these twice is quicker than a loop over them


def is_numeric(values: np.ndarray) -> bool:
    return values.dtype.kind in "biufc"


def is_ragged(values: np.ndarray) -> bool:
    return values.dtype.kind == "O" and values.size > 0 and isinstance(values.flat[0], np.ndarray)


def checked_samples(made: object, count: int, maker: str) -> Samples:
    """What a dataset has assembled, as arrays that a batch can own."""
    if not isinstance(made, Mapping) or not made:
        raise TypeError(f"{maker} gave {made!r:.100}. Return a dict with an array for each batch key.")
    samples = {}
    for key, given in made.items():
        values = given if isinstance(given, np.ndarray) else _as_array(given)
        if values.shape[:1] != (count,):
            raise ValueError(
                f"{maker} gave {key!r} the shape {values.shape} for {count} samples. Put the samples on the first axis."
            )
        usable = values.flags.c_contiguous and values.flags.writeable and values.dtype.isnative
        samples[key] = values if usable else values.astype(native(values.dtype), order="C")
    return samples


def _as_array(given: Any) -> np.ndarray:
    """A list of arrays may be ragged, so it stays one object for each sample, whatever their shapes."""
    if isinstance(given, list) and given and isinstance(given[0], np.ndarray) and given[0].ndim:
        return np.fromiter(given, object, len(given))
    return np.asarray(given)


def one_sample(samples: Samples, at: int) -> dict[str, Any]:
    return {key: _one_value(values, at) for key, values in samples.items()}


def _one_value(values: np.ndarray, at: int) -> Any:
    if is_numeric(values):
        return values[at]
    if values.dtype.names:
        return {
            name: _one_value(values[name], at).copy() if is_numeric(values[name]) else _one_value(values[name], at)
            for name in values.dtype.names
        }
    return _as_lists(values[at : at + 1])[0]


def as_text(value: object) -> str:
    """Bytes that are not UTF-8 survive, and `encode` with the same handler gives them back."""
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)


def _as_lists(values: Any) -> Any:
    """Strings, or copies of variable-length rows, in nested lists."""

    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return [convert(item) for item in value]
        if isinstance(value, np.ndarray):
            return value.astype(native(value.dtype))
        return as_text(value)

    return convert(values.tolist())


def collate_samples(
    samples: Samples, ragged: str | None, pad_values: Mapping[str, float] | None = None
) -> dict[str, Any]:
    """Numeric arrays, lists of strings and dicts of columns. Ragged rows are padded, or listed on request."""
    batch: dict[str, Any] = {}
    for key, values in samples.items():
        if is_numeric(values):
            batch[key] = values
        elif values.dtype.names:
            batch[key] = collate_samples({name: values[name].copy() for name in values.dtype.names}, ragged)
        elif is_ragged(values) and ragged != "list":
            for name, value in padded(key, list(values.flat), (pad_values or {}).get(key, 0)).items():
                if name != key and name in samples:
                    raise ValueError(f"Padding {key!r} adds {name!r}, which is also a field. Rename it in `fields`.")
                batch[name] = value.reshape(*values.shape, *value.shape[1:])
        else:
            batch[key] = _as_lists(values)
    return batch


def padded(key: str, rows: Sequence[np.ndarray], pad: float = 0) -> dict[str, np.ndarray]:
    """The padded rows, their lengths, and their full shapes if they have several axes."""
    shapes = np.array([row.shape for row in rows], np.int64)
    out = np.zeros((len(rows), *shapes.max(0)), native(rows[0].dtype))
    if pad:
        out.fill(pad)
    if out[0].nbytes <= _SMALL_ROW_BYTES and (shapes[:, 1:] == shapes[0, 1:]).all():
        out[np.arange(out.shape[1]) < shapes[:, :1]] = np.concatenate(rows)
    else:
        for target, row in zip(out, rows, strict=True):
            target[tuple(map(slice, row.shape))] = row
    described = {key: out, f"{key}_lengths": shapes[:, 0].copy()}
    return described | {f"{key}_shapes": shapes} if shapes.shape[1] > 1 else described
