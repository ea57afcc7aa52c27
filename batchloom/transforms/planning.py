"""From built-in transforms and a batch to the operations for each field, and back to a batch."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from batchloom.errors import DataError, listed
from batchloom.sampling.draws import Draws
from batchloom.transforms.base import Key, Transform, UnfitSample
from batchloom.transforms.decoding import DecodeImage, Undecodable
from batchloom.transforms.encoded import Encoded, as_encoded, as_rows
from batchloom.transforms.ops import Decode, Form, Op

Values = torch.Tensor | list[torch.Tensor]  # a list where samples may differ in shape


@dataclass
class BatchContext:
    """What the loader knows of a batch."""

    draws: Draws
    locate: Callable[[int], str] = lambda sample: f"sample {sample} of the batch"
    padded: Collection[str] = ()  # keys whose samples were padded, and so come with `<key>_lengths`
    ragged: str | None = None  # how samples that differ in shape are to be batched
    threads: int = 1  # that may work on this batch
    pad_values: Mapping[Any, float] = field(default_factory=dict)  # by key, where padding is not 0


@dataclass
class FieldOps:
    """All that is to be done to one field."""

    key: Key
    values: Values
    form: Form  # after the operations so far
    ragged: str | None  # "pad" or "list" if the result is batched so, or None if it is stacked
    ops: list[Op] = field(default_factory=list)
    causes: list[Transform] = field(default_factory=list)  # of each operation


def is_padded(batch: dict[Any, Any], key: Key, origin: BatchContext) -> bool:
    return key in origin.padded and f"{key}_lengths" in batch and isinstance(batch[key], torch.Tensor)


def inner_lengths(batch: dict[Any, Any], key: Key) -> torch.Tensor | None:
    """Those of the rows on the last axis, where each sample has several of varying length, as a window does."""
    values = batch.get(key)
    lengths = batch.get(f"{key}_lengths")
    if not isinstance(values, torch.Tensor) or not isinstance(lengths, torch.Tensor):
        return None
    return lengths if lengths.ndim > 1 and lengths.shape == values.shape[:-1] else None


def work_on(batch: dict[Any, Any], key: Key, step: Transform, origin: BatchContext) -> FieldOps:
    """A field as it stands, without any padding."""
    if key not in batch:
        raise ValueError(f"{step} needs {key!r}, but batches have {listed(batch)}.")
    values, ragged, decodes = batch[key], None, isinstance(step, DecodeImage)
    if isinstance(values, np.ndarray):
        values = torch.from_numpy(values.copy())
    if is_padded(batch, key, origin):
        shapes = batch.get(f"{key}_shapes", batch[f"{key}_lengths"][:, None]).tolist()
        values, ragged = [row[tuple(map(slice, shape))] for row, shape in zip(values, shapes, strict=True)], "pad"
    elif isinstance(values, list | tuple):
        values, ragged = [as_rows(value) if decodes else value for value in values], "list"
    if isinstance(values, torch.Tensor) and values.ndim:
        form = Form(np.tile(np.array(values.shape[1:], np.int64), (len(values), 1)), values.dtype)
    elif ragged and values and all(isinstance(v, torch.Tensor) and v.ndim == values[0].ndim for v in values):
        form = Form(np.array([value.shape for value in values], np.int64), values[0].dtype)
    else:
        held = f"a list of {type(values[0]).__name__}" if ragged and values else f"a {type(values).__name__}"
        raise ValueError(f"{step} needs numbers for each sample, but {key!r} is {held}.")
    if decodes:
        form = as_encoded(values, form, batch.get(f"{key}_mask"))
    return FieldOps(key, values, form, origin.ragged if isinstance(form, Encoded) else ragged)


def plan(steps: Sequence[tuple[Transform, Draws]], batch: dict[Any, Any], origin: BatchContext) -> list[FieldOps]:
    works: dict[Key, FieldOps] = {}
    for step, draws in steps:
        works |= {key: work_on(batch, key, step, origin) for key in step.fields if key not in works}
        own = [works[key] for key in step.fields if len(works[key].form)]
        if step.aligned:
            _check_aligned(step, own, origin)
        for work in own:
            if step.random and len(work.form) != len(draws):
                raise ValueError(
                    f"{step} draws for {len(draws)} samples, but {work.key!r} has {len(work.form)}. "
                    "Put it before the code that changes the number of samples."
                )
            with located(work.key, origin):
                for op in step.plan(work.key, work.form, draws[:]):
                    work.ops.append(op)
                    work.causes.append(step)
                    work.form = op.after
            if step.settles_size and work.form.ndim <= 3:  # more axes, as of a video, may still differ
                work.ragged = None
    for work in works.values():
        if work.ragged is None and not work.form.uniform:
            other = int((work.form.shapes != work.form.shapes[0]).any(1).argmax())
            raise DataError(
                f"{origin.locate(other)}: {work.key!r} has shape {work.form.shape(other)} after {work.causes[-1]}, "
                f"but {origin.locate(0)} has {work.form.shape()}. Crop or resize to one size, or set `ragged`."
            )
    return list(works.values())


def _check_aligned(step: Transform, works: list[FieldOps], origin: BatchContext) -> None:
    for work in works[1:]:
        first, sizes = works[0].form.shapes[:, -2:], work.form.shapes[:, -2:]
        if first.shape == sizes.shape and len(differing := np.flatnonzero((first != sizes).any(1))):
            at = int(differing[0])
            raise ValueError(
                f"{step} cuts its fields alike, but {works[0].key!r} has shape {works[0].form.shape(at)} and "
                f"{work.key!r} has {work.form.shape(at)} ({origin.locate(at)}). Resize them to one size first."
            )


@contextmanager
def located(key: Key, origin: BatchContext) -> Iterator[None]:
    """Say which stored sample was at fault."""
    try:
        yield
    except Undecodable as error:
        raise DataError(
            f"{origin.locate(error.sample)}: the image in {key!r} does not decode: {error}. "
            "Repair it, or leave it out with the source's `rows`."
        ) from error.__cause__
    except UnfitSample as error:
        raise ValueError(f"{error} It is {origin.locate(int(error.sample))}.") from None


def store(batch: dict[Any, Any], work: FieldOps, values: Values, origin: BatchContext) -> None:
    """Put a field's result in the batch. `values` is one tensor if `work.ragged` is None, else a list."""
    lengths, shapes = f"{work.key}_lengths", f"{work.key}_shapes"
    if is_padded(batch, work.key, origin):
        del batch[lengths]
        if batch[work.key].ndim > 2:
            batch.pop(shapes, None)
    elif work.ops and isinstance(work.ops[0], Decode) and inner_lengths(batch, work.key) is not None:
        del batch[lengths]
    if work.ragged != "pad":
        batch[work.key] = values
        return
    sizes = work.form.shapes
    batch[work.key] = values[0].new_full((len(values), *sizes.max(0).tolist()), origin.pad_values.get(work.key, 0))
    for target, sample in zip(batch[work.key], values, strict=True):
        target[tuple(map(slice, sample.shape))] = sample
    batch[lengths] = torch.tensor(sizes[:, 0])
    if work.form.ndim > 1:
        batch[shapes] = torch.tensor(sizes)
    origin.padded = {*origin.padded, str(work.key)}
