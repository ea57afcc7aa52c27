"""Assembled samples, which are one array for each key, and how they are collated into a batch or taken singly."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchloom.buffers import is_unshared
from batchloom.formats.dtypes import as_text, native
from batchloom.reading.stored_rows import StoredRows

# The first axis numbers the samples. Variable-length values are objects, and tables are records.
Samples = dict[str, np.ndarray]

_SMALL_ROW_BYTES = 1024  # copying such rows twice is quicker than a loop over them


def is_numeric(values: np.ndarray) -> bool:
    return values.dtype.kind in "biufc"


def is_ragged(values: np.ndarray) -> bool:
    """Whether each element is itself an array, so that they may differ in shape."""
    return values.dtype.kind == "O" and values.size > 0 and isinstance(values.flat[0], np.ndarray)


def ragged_keys(samples: Samples) -> list[str]:
    """The keys under which each sample is one array, of a shape of its own."""
    return [key for key, values in samples.items() if values.ndim == 1 and is_ragged(values)]


def checked_samples(assembled: object, count: int, method_name: str) -> Samples:
    """Check what a dataset's method returned for `count` samples, and make arrays of it that a batch can own."""
    if not isinstance(assembled, Mapping) or not assembled:
        raise TypeError(f"{method_name} gave {assembled!r:.100}. Return a dict with an array for each batch key.")

    samples: dict[str, Any] = {}
    for key, values in assembled.items():
        if isinstance(values, StoredRows):
            samples[key] = values
            continue
        if not isinstance(values, np.ndarray):
            values = _as_array(values)
        if values.shape[:1] != (count,):
            raise ValueError(
                f"{method_name} gave {key!r} the shape {values.shape} for {count} samples. "
                "Put the samples on the first axis."
            )
        fits_a_tensor = values.flags.carray and values.dtype.isnative
        if not fits_a_tensor:
            values = values.astype(native(values.dtype), order="C")
        samples[key] = values
    return samples


def _as_array(values: Any) -> np.ndarray:
    """A list of arrays may be ragged, so it stays one object for each sample, even where their shapes agree."""
    if isinstance(values, list) and values and isinstance(values[0], np.ndarray) and values[0].ndim:
        return np.fromiter(values, object, len(values))
    return np.asarray(values)


def one_sample(samples: Samples, position: int) -> dict[str, Any]:
    """The sample at this position, as `dataset[i]` gives it."""
    return {key: _one_value(values, position) for key, values in samples.items()}


def each_sample(samples: Samples) -> list[dict[str, Any]]:
    """All samples, as `one_sample` gives them."""
    columns = []
    for values in samples.values():
        column = values if is_numeric(values) else [_one_value(values, position) for position in range(len(values))]
        columns.append(column)
    return [dict(zip(samples, sample, strict=True)) for sample in zip(*columns, strict=True)]


def _one_value(values: np.ndarray, position: int) -> Any:
    if is_numeric(values):
        return values[position]
    if not values.dtype.names:
        return _as_lists(values[position : position + 1])[0]

    record = {}
    for name in values.dtype.names:
        column = values[name]
        if is_numeric(column):
            record[name] = column[position].copy()  # a view would have the strides of the table
        else:
            record[name] = _one_value(column, position)
    return record


def collate_samples(
    samples: Samples, ragged: str | None, pad_values: Mapping[str, float] | None = None
) -> dict[str, Any]:
    """Make one batch: numbers stay arrays, text becomes lists, and a table becomes a dict of its columns.

    Ragged rows are padded, or left as a list of arrays if `ragged` is "list".
    """
    batch: dict[str, Any] = {}
    for key, values in samples.items():
        if not isinstance(values, np.ndarray) or is_numeric(values):  # a transform may have made a tensor of it
            batch[key] = values
        elif values.dtype.names:
            columns = {name: values[name].copy() for name in values.dtype.names}
            batch[key] = collate_samples(columns, ragged)
        elif is_ragged(values) and ragged != "list":
            pad = pad_values.get(key, 0) if pad_values else 0
            batch |= _collate_padded(samples, key, pad)
        else:
            batch[key] = _as_lists(values)
    return batch


def _collate_padded(samples: Samples, key: str, pad: float) -> dict[str, np.ndarray]:
    """As `padded`, for a key whose samples may each have several ragged rows."""
    rows = samples[key]
    batch = {}
    for name, values in padded(key, list(rows.flat), pad).items():
        if name != key and name in samples:
            raise ValueError(f"Padding {key!r} adds {name!r}, which is also a field. Rename it in `fields`.")
        batch[name] = values.reshape(*rows.shape, *values.shape[1:])
    return batch


def padded(key: str, rows: Sequence[np.ndarray], pad: float = 0) -> dict[str, np.ndarray]:
    """The rows padded to one shape under `key`, with `{key}_lengths`, and `{key}_shapes` if they have several axes."""
    shapes = np.array([row.shape for row in rows], np.int64)
    lengths = shapes[:, 0].copy()
    out = np.zeros((len(rows), *shapes.max(axis=0)), native(rows[0].dtype))
    if pad:
        out.fill(pad)

    if out[0].nbytes <= _SMALL_ROW_BYTES and _differ_only_in_length(shapes):
        is_real = np.arange(out.shape[1]) < lengths[:, None]
        out[is_real] = np.concatenate(rows)
    else:
        for target, row in zip(out, rows, strict=True):
            corner = tuple(map(slice, row.shape))
            target[corner] = row

    batch = {key: out, f"{key}_lengths": lengths}
    if rows[0].ndim > 1:
        batch[f"{key}_shapes"] = shapes
    return batch


def _differ_only_in_length(shapes: np.ndarray) -> bool:
    return bool((shapes[:, 1:] == shapes[0, 1:]).all())


def _as_lists(values: np.ndarray) -> Any:
    """Strings, or copies of variable-length rows, in nested lists."""
    return _converted(values.tolist())


def _converted(value: Any) -> Any:
    if isinstance(value, list):
        return [_converted(item) for item in value]
    if isinstance(value, np.ndarray):
        return value.astype(native(value.dtype), copy=not (value.flags.c_contiguous and is_unshared(value)))
    return as_text(value)
