"""Turning what `predict_step` returns into NumPy arrays by key."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

DEFAULT_KEY = "prediction"  # for an output that is not a dict

Outputs = dict[str, np.ndarray]  # of one batch, each with the samples on its first axis


def to_arrays(outputs: Any, sample_count: int | None) -> Outputs:
    """Convert and check what `predict_step` has returned for a batch of `sample_count` samples.

    If `sample_count` is None, the first array decides it. The keys of nested dicts are joined with "/", so that they
    become groups in the file.
    """
    if not isinstance(outputs, Mapping):
        outputs = {DEFAULT_KEY: outputs}
    arrays = {key: _to_array(key, value) for key, value in _flatten(outputs)}
    if not arrays:
        raise ValueError("predict_step returned an empty dict, so there is nothing to write.")

    for key, values in arrays.items():
        if sample_count is None and values.ndim:
            sample_count = len(values)
        if values.shape[:1] != (sample_count,):
            raise ValueError(
                f"predict_step gave {key!r} the shape {values.shape} for a batch of {sample_count} samples. "
                "PredictionWriter needs the samples on the first axis."
            )
    return arrays


def _flatten(outputs: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in outputs.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, prefix=f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _to_array(key: str, value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        if value.dtype == torch.bfloat16:
            value = value.float()  # NumPy has no bfloat16
        return value.numpy(force=True)

    if isinstance(value, list | tuple) and all(isinstance(item, str | int | float) for item in value):
        value = np.array(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufcU":
        return value

    raise ValueError(
        f"PredictionWriter cannot write {key!r}, a {type(value).__name__}. "
        "Have predict_step return a tensor, or a dict of tensors, arrays and lists of strings."
    )
