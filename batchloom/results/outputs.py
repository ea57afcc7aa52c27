"""Turning what `predict_step` returns into NumPy arrays by key."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from batchloom.errors import listed

DEFAULT_KEY = "prediction"  # for an output that is not a dict

Outputs = dict[str, np.ndarray]  # of one batch, each with the samples on its first axis


def to_arrays(outputs: Any, sample_count: int | None) -> Outputs:
    """Convert and check what `predict_step` has returned for a batch of `sample_count` samples.

    If `sample_count` is None, the first array decides it. The keys of nested dicts are joined with "/", so that they
    become groups in the file.
    """
    if not isinstance(outputs, Mapping):
        outputs = {DEFAULT_KEY: outputs}
    flattened = list(_flatten(outputs))
    arrays = {key: _to_array(key, value) for key, value in flattened}
    if len(arrays) < len(flattened):
        raise ValueError(f"predict_step gave two keys of one name: {listed(key for key, _ in flattened)}. Rename one.")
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
    if isinstance(value, np.ndarray) and value.dtype.kind == "U":
        return _encoded(key, value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return value

    raise ValueError(
        f"PredictionWriter cannot write {key!r}, a {type(value).__name__}. "
        "Have predict_step return a tensor, or a dict of tensors, arrays and lists of strings."
    )


def _encoded(key: str, texts: np.ndarray) -> np.ndarray:
    """As UTF-8. Bytes that a file held in another encoding were served as surrogates, and become those bytes again."""
    try:
        encoded = [text.encode("utf-8", "surrogateescape") for text in texts.ravel().tolist()]
    except UnicodeEncodeError as error:
        raise ValueError(f"PredictionWriter cannot write {key!r}: {error}. Return valid text.") from None
    if any(b"\0" in text for text in encoded):
        raise ValueError(f"PredictionWriter cannot write {key!r}: HDF5's strings hold no NUL. Return it as uint8.")
    return np.array(encoded, bytes).reshape(texts.shape)
