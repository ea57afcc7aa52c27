"""What `predict_step` returns, as NumPy arrays by key, and the temporary file that holds one rank's until the end."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from batchloom.errors import listed
from batchloom.ranges import Ints

DEFAULT_KEY = "prediction"  # for an output that is not a dict

Outputs = dict[str, np.ndarray]  # of one batch, each with the samples on its first axis

_TEXT_DTYPE = "str"  # stands for UTF-8 bytes of any length


def to_arrays(outputs: Any, sample_count: int | None) -> Outputs:
    """Convert and check what `predict_step` has returned for a batch of `sample_count` samples.

    If `sample_count` is None, the first array decides it. The keys of nested dicts are joined with "/", so that they
    become groups in the file.
    """
    if not isinstance(outputs, Mapping):
        outputs = {DEFAULT_KEY: outputs}
    flattened = list(_flatten(outputs))
    if len(dict(flattened)) < len(flattened):
        raise ValueError(f"predict_step gave two keys of one name: {listed(key for key, _ in flattened)}. Rename one.")
    arrays: Outputs = {}
    for key, value in flattened:
        if _is_list_of_arrays(value):
            arrays[key], shapes = _padded(key, [_to_array(key, sample) for sample in value])
            arrays.setdefault(f"{key}_shapes", shapes)
        else:
            arrays[key] = _to_array(key, value)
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


def _is_list_of_arrays(value: Any) -> bool:
    """As a batch has ragged samples. A tuple is more likely several outputs."""
    return (
        isinstance(value, list) and bool(value) and all(isinstance(item, torch.Tensor | np.ndarray) for item in value)
    )


def _padded(key: str, samples: list[np.ndarray]) -> tuple[np.ndarray, Ints]:
    """The samples in one array, padded with zeros, and the shape of each."""
    if len({(sample.dtype, sample.ndim) for sample in samples}) > 1:
        raise ValueError(
            f"predict_step gave {key!r} as a list of tensors with different types or numbers of axes. "
            "A list must have one tensor for each sample. Return several outputs as a dict."
        )
    shapes = np.array([sample.shape for sample in samples], np.int64)
    padded = np.zeros((len(samples), *shapes.max(axis=0)), samples[0].dtype)
    for number, sample in enumerate(samples):
        corner: tuple[Any, ...] = (number, *map(slice, sample.shape))
        padded[corner] = sample
    return padded, shapes


def _to_array(key: str, value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        # Under tensor parallelism, it may be a DTensor that is spread over the ranks, or the promise of a collective.
        value = value.full_tensor() if hasattr(value, "full_tensor") else value
        value = value.wait() if hasattr(value, "wait") else value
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
        "Have predict_step return a tensor, or a dict of tensors, arrays and lists of those or of strings."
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


@dataclass
class OutputSpec:
    """The dtype and the shape of a sample for one key of the predictions, over one batch or many."""

    dtype: str
    shape: list[int]  # the largest length on each axis
    shape_varies: bool = False

    @classmethod
    def of(cls, values: np.ndarray) -> "OutputSpec":
        dtype = _TEXT_DTYPE if values.dtype.kind == "S" else values.dtype.name
        return cls(dtype, list(values.shape[1:]))

    @property
    def is_text(self) -> bool:
        return self.dtype == _TEXT_DTYPE

    def combined_with(self, other: "OutputSpec", key: str) -> "OutputSpec":
        """The spec that covers both. `key` is for the error if there is none."""
        if other.dtype != self.dtype or len(other.shape) != len(self.shape):
            raise ValueError(
                f"predict_step gave {key!r} as {self.dtype} {tuple(self.shape)} for one batch and as {other.dtype} "
                f"{tuple(other.shape)} for another. Give it one type and one number of axes."
            )

        largest_shape = [max(lengths) for lengths in zip(self.shape, other.shape, strict=True)]
        shape_varies = self.shape_varies or other.shape_varies or self.shape != other.shape
        return OutputSpec(self.dtype, largest_shape, shape_varies)


@dataclass
class SpoolManifest:
    """What one spool or several hold. It is enough to create the output's datasets before any batch is read back."""

    specs: dict[str, OutputSpec] = field(default_factory=dict)
    batch_count: int = 0
    sample_count: int = 0
    sample_stop: int = 0  # one past the highest sample number

    @classmethod
    def of_batch(cls, samples: Ints, outputs: Outputs) -> "SpoolManifest":
        return cls(
            specs={key: OutputSpec.of(values) for key, values in outputs.items()},
            batch_count=1,
            sample_count=len(samples),
            sample_stop=int(samples.max(initial=-1)) + 1,
        )

    @classmethod
    def from_json(cls, text: str) -> "SpoolManifest":
        entries = json.loads(text)
        specs = {key: OutputSpec(**spec) for key, spec in entries.pop("specs").items()}
        return cls(specs, **entries)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def add(self, other: "SpoolManifest") -> None:
        """Count the batches of `other` too. They must have the same keys."""
        if self.batch_count and other.batch_count and other.specs.keys() != self.specs.keys():
            raise ValueError(
                f"predict_step gave the keys {listed(self.specs)} for one batch and {listed(other.specs)} for "
                "another. Return the same keys each time."
            )

        for key, spec in other.specs.items():
            spec_so_far = self.specs.get(key, spec)
            self.specs[key] = spec_so_far.combined_with(spec, key)
        self.batch_count += other.batch_count
        self.sample_count += other.sample_count
        self.sample_stop = max(self.sample_stop, other.sample_stop)


class Spool:
    """The predictions of one rank for one loader.

    The file is a sequence of NPY arrays: for each batch its sample numbers, and then the values of each key. `finish`
    writes the manifest beside it, after which any rank can read it back.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = SpoolManifest()
        self._manifest_path = path.with_suffix(".json")

    @classmethod
    def open_finished(cls, path: Path) -> "Spool":
        spool = cls(path)
        spool.manifest = SpoolManifest.from_json(spool._manifest_path.read_text())
        return spool

    def append(self, samples: Ints, outputs: Outputs) -> None:
        self.manifest.add(SpoolManifest.of_batch(samples, outputs))
        with self.path.open("ab") as file:
            np.save(file, samples, allow_pickle=False)
            for key in self.manifest.specs:  # in the same order for every batch
                np.save(file, outputs[key], allow_pickle=False)

    def finish(self) -> None:
        self._manifest_path.write_text(self.manifest.to_json())

    def __iter__(self) -> Iterator[tuple[Ints, Outputs]]:
        """The sample numbers and the outputs of each batch."""
        if not self.manifest.batch_count:
            return  # there is no file

        with self.path.open("rb") as file:
            for _ in range(self.manifest.batch_count):
                samples = np.load(file, allow_pickle=False)
                outputs = {key: np.load(file, allow_pickle=False) for key in self.manifest.specs}
                yield samples, outputs
