"""A rank's predictions, batch after batch in a temporary file, until all ranks are done."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from batchloom.errors import listed
from batchloom.ranges import Ints

LONE_KEY = "prediction"

Arrays = dict[str, np.ndarray]


def as_arrays(outputs: Any, count: int | None) -> Arrays:
    """What `predict_step` has returned for `count` samples, if that is known. Nested dicts become groups."""
    arrays = dict(_flattened(outputs, "") if isinstance(outputs, Mapping) else [(LONE_KEY, _array(LONE_KEY, outputs))])
    if not arrays:
        raise ValueError("predict_step returned an empty dict, so there is nothing to write.")
    for key, values in arrays.items():
        if count is None and values.ndim:
            count = len(values)
        if values.shape[:1] != (count,):
            raise ValueError(
                f"predict_step gave {key!r} the shape {values.shape} for a batch of {count} samples. "
                "PredictionWriter needs the samples on the first axis."
            )
    return arrays


def _flattened(outputs: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    for key, value in outputs.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", _array(f"{prefix}{key}", value)


def _array(key: str, value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, list | tuple) and all(isinstance(item, str | int | float) for item in value):
        value = np.array(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufcU":
        return value
    raise ValueError(
        f"PredictionWriter cannot write {key!r}, a {type(value).__name__}. "
        "Have predict_step return a tensor, or a dict of tensors, arrays and lists of strings."
    )


@dataclass
class Column:
    """One key over many batches."""

    dtype: str
    shape: list[int]  # of a sample: the largest on each axis
    varies: bool = False

    @classmethod
    def of(cls, values: np.ndarray) -> "Column":
        return cls("str" if values.dtype.kind == "U" else values.dtype.name, list(values.shape[1:]))

    def joined(self, other: "Column", key: str) -> "Column":
        if other.dtype != self.dtype or len(other.shape) != len(self.shape):
            raise ValueError(
                f"predict_step gave {key!r} as {self.dtype} {tuple(self.shape)} for one batch and as {other.dtype} "
                f"{tuple(other.shape)} for another. Give it one type and one number of axes."
            )
        largest = list(map(max, self.shape, other.shape))
        return Column(self.dtype, largest, self.varies or other.varies or self.shape != other.shape)


@dataclass
class Summary:
    columns: dict[str, Column] = field(default_factory=dict)
    batches: int = 0
    samples: int = 0
    stop: int = 0  # one past the highest sample number

    def add(self, other: "Summary") -> None:
        if self.batches and other.batches and other.columns.keys() != self.columns.keys():
            raise ValueError(
                f"predict_step gave the keys {listed(self.columns)} for one batch and {listed(other.columns)} for "
                "another. Return the same keys each time."
            )
        for key, column in other.columns.items():
            self.columns[key] = self.columns.get(key, column).joined(column, key)
        self.batches += other.batches
        self.samples += other.samples
        self.stop = max(self.stop, other.stop)


class Spool:
    """A run of NPY arrays: for each batch its sample numbers, and then each key's values."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary = Summary()
        self._summary_path = path.with_suffix(".json")

    def append(self, samples: Ints, arrays: Arrays) -> None:
        columns = {key: Column.of(values) for key, values in arrays.items()}
        self.summary.add(Summary(columns, 1, len(samples), int(samples.max(initial=-1)) + 1))
        with self.path.open("ab") as file:
            for values in (samples, *(arrays[key] for key in self.summary.columns)):
                np.save(file, values, allow_pickle=False)

    def finish(self) -> None:
        self._summary_path.write_text(json.dumps(asdict(self.summary)))

    @classmethod
    def finished_at(cls, path: Path) -> "Spool":
        spool = cls(path)
        saved = json.loads(spool._summary_path.read_text())
        columns = {key: Column(**column) for key, column in saved.pop("columns").items()}
        spool.summary = Summary(columns, **saved)
        return spool

    def __iter__(self) -> Iterator[tuple[Ints, Arrays]]:
        if not self.summary.batches:
            return
        with self.path.open("rb") as file:
            for _ in range(self.summary.batches):
                samples = np.load(file, allow_pickle=False)
                yield samples, {key: np.load(file, allow_pickle=False) for key in self.summary.columns}
