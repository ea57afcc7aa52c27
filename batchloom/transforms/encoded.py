"""Finding the image files in one field of a batch. A sample has one, or several along any leading axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from batchloom.transforms.ops import Form

ENDS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_STARTS = (b"\xff\xd8\xff", b"\x89PNG")

File = bytes | None  # None for a step that is only padding


@dataclass(frozen=True)
class Encoded(Form):
    """The form of rows of bytes, with the bytes: an image's size is in its header."""

    files: Sequence[Sequence[File]] = ()  # for each sample, in C order


def as_rows(value: Any) -> Any:
    """One sample's files as a tensor, each in a row that is padded with zeros. Those stored as strings are `str`."""
    if isinstance(value, str):
        value = value.encode("utf-8", "surrogateescape")
    if isinstance(value, bytes):
        return torch.from_numpy(np.frombuffer(value, np.uint8).copy())
    if not isinstance(value, list | tuple) or not value:
        return value
    parts = [as_rows(part) for part in value]
    if not all(
        isinstance(part, torch.Tensor) and part.ndim and part.shape[:-1] == parts[0].shape[:-1] for part in parts
    ):
        return value
    rows = parts[0].new_zeros((len(parts), *parts[0].shape[:-1], max(part.shape[-1] for part in parts)))
    for row, part in zip(rows, parts, strict=True):
        row[..., : part.shape[-1]] = part
    return rows


def as_encoded(samples: Any, form: Form, real_steps: Any) -> Form:
    """The form with its files, if these samples can be files. `real_steps` may mask them, or their first axis."""
    if form.dtype != torch.uint8 or not form.ndim or not form.shapes[:, :-1].all():
        return form
    files: list[list[File]] = []
    for sample in samples:
        rows = sample.numpy().reshape(sample.shape[:-1].numel(), sample.shape[-1])
        files.append([_unpadded(row.tobytes()) for row in rows])
    if isinstance(real_steps, torch.Tensor) and real_steps.dtype == torch.bool:
        _blank_padding(files, form, real_steps.numpy())
    if form.ndim == 1:
        return Encoded(form.shapes, form.dtype, files)
    # Rows of pixels are rows of uint8 too.
    looks_encoded = any(file is None or file.startswith(_STARTS) for sample in files for file in sample)
    return Encoded(form.shapes, form.dtype, files) if looks_encoded else form


def _unpadded(row: bytes) -> bytes:
    file = row.rstrip(b"\0")
    return file if file.endswith(tuple(ENDS.values())) else row


def _blank_padding(files: list[list[File]], form: Form, real_steps: np.ndarray) -> None:
    """Steps that were padded with a number hold no file. Those that repeat the edge do."""
    masks_steps = real_steps.ndim == 2 and form.ndim > 1 and (form.shapes[:, 0] == real_steps.shape[1]).all()
    if real_steps.shape[:1] != (len(form),) or not (masks_steps or real_steps.ndim == 1):
        return
    for sample, real in zip(files, real_steps.reshape(len(form), -1), strict=True):
        for place in np.flatnonzero(~real.repeat(len(sample) // len(real))).tolist():
            if not (sample[place] or b"").startswith(_STARTS):
                sample[place] = None
