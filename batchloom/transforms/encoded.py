"""Finding the image files in one field of a batch. A sample has one file, or several along its leading axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from batchloom.ranges import ints
from batchloom.transforms.ops import ImageBytes, TensorSpec

FILE_ENDS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}  # by Pillow's names of the formats
JPEG_START = b"\xff\xd8\xff"
_FILE_STARTS = (JPEG_START, b"\x89PNG")


@dataclass(frozen=True)
class EncodedSpec(TensorSpec):
    """The spec of rows of bytes, with the files in them. Planning needs those, as an image's size is in its header."""

    files: Sequence[ImageBytes] = ()  # of all samples, in C order


def as_byte_rows(sample: Any) -> Any:
    """One sample's files as an array, each in a row that is padded with zeros. Other values are returned as they are.

    The sample may be bytes, a `str` if it was stored as a string, a tensor, or nested lists of those.
    """
    if isinstance(sample, np.ndarray):
        return sample
    if isinstance(sample, torch.Tensor):
        # torch gives up the GIL for each view that it makes or frees, and threads would queue for it.
        return sample.numpy() if sample.dtype == torch.uint8 else sample
    if isinstance(sample, str):
        sample = sample.encode("utf-8", "surrogateescape")
    if isinstance(sample, bytes):
        return np.frombuffer(sample, np.uint8)
    if not isinstance(sample, list | tuple) or not sample:
        return sample

    parts = [as_byte_rows(part) for part in sample]
    if not all(map(are_byte_rows, parts)):
        return sample
    leading_shape = parts[0].shape[:-1]
    if any(part.shape[:-1] != leading_shape for part in parts):
        return sample

    longest = max(part.shape[-1] for part in parts)
    rows = np.zeros((len(parts), *leading_shape, longest), np.uint8)
    for row, part in zip(rows, parts, strict=True):
        row[..., : part.shape[-1]] = part
    return rows


def are_byte_rows(sample: Any) -> bool:
    return isinstance(sample, np.ndarray) and sample.ndim > 0 and sample.dtype == np.uint8


def with_image_files(samples: Sequence[np.ndarray], real_steps: Any) -> TensorSpec:
    """An `EncodedSpec` if these rows of bytes can be image files, and else their plain spec.

    `real_steps` is the batch's `<key>_mask`, if any. It may mask whole samples, or the steps on their first axis.
    """
    spec = TensorSpec(ints([sample.shape for sample in samples]), torch.uint8)
    if not spec.shapes[:, :-1].all():
        return spec

    rows = samples
    if spec.ndim > 1:
        rows = [sample[index] for sample in samples for index in np.ndindex(sample.shape[:-1])]
    files: list[ImageBytes] = [_without_zero_padding(_as_bytes(row)) for row in rows]
    if isinstance(real_steps, torch.Tensor) and real_steps.dtype == torch.bool:
        _blank_padded_steps(files, spec, real_steps.numpy())

    # A sample with several rows of uint8 may just as well be pixels.
    if spec.ndim > 1 and not _any_looks_encoded(files):
        return spec
    return EncodedSpec(spec.shapes, spec.dtype, files)


def _as_bytes(row: np.ndarray) -> bytes:
    """A variable-length row is a view of bytes already, which then need no copy."""
    owner = row.base
    return owner if type(owner) is bytes and len(owner) == len(row) and row.strides == (1,) else row.tobytes()


def _any_looks_encoded(files: list[ImageBytes]) -> bool:
    return any(file is None or file.startswith(_FILE_STARTS) for file in files)


def _without_zero_padding(row: bytes) -> bytes:
    """Trailing zeros count as padding only if the end of a file comes just before them."""
    if not row.endswith(b"\0"):
        return row
    stripped = row.rstrip(b"\0")
    return stripped if stripped.endswith(tuple(FILE_ENDS.values())) else row


def _blank_padded_steps(files: list[ImageBytes], spec: TensorSpec, real_steps: np.ndarray) -> None:
    """Put None for the steps that were padded with a number. Those that repeat the edge hold a file, and keep it."""
    masks_samples = real_steps.ndim == 1
    masks_steps = real_steps.ndim == 2 and spec.ndim > 1 and (spec.shapes[:, 0] == real_steps.shape[1]).all()
    if not (masks_samples or masks_steps) or len(real_steps) != len(spec):
        return

    is_real = real_steps.reshape(len(spec), -1)
    files_per_step = spec.shapes[:, :-1].prod(axis=1) // is_real.shape[1]
    for index in np.flatnonzero(~is_real.ravel().repeat(files_per_step.repeat(is_real.shape[1]))).tolist():
        file = files[index]
        if file is not None and not file.startswith(_FILE_STARTS):
            files[index] = None
