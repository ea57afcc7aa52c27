"""Planning the operations on each field of a batch, and putting their results back into the batch.

Samples that differ in shape come padded, with `<key>_lengths` and perhaps `<key>_shapes`. Transforms see them without
the padding, and they are padded again only if they may still differ afterwards.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from batchloom.buffers import Buffers
from batchloom.datasets.collation import is_numeric, is_ragged
from batchloom.errors import DataError, listed
from batchloom.formats.dtypes import native
from batchloom.ranges import Ints
from batchloom.reading.stored_rows import StoredRows
from batchloom.sampling.draws import Draws
from batchloom.transforms.base import Key, Transform, UnfitSample
from batchloom.transforms.batches import Mixed, fields_of, rebuild_batch
from batchloom.transforms.decoding import DecodeImage, UndecodableImage, as_byte_rows, with_image_files
from batchloom.transforms.ops import Decode, Op, TensorSpec
from batchloom.transforms.pixel_cache import PixelCache

Values = torch.Tensor | list[torch.Tensor]  # a list where samples may differ in shape

_IMAGE_AXES = 3  # CHW. A sample with more axes, such as a video, may still differ in those after a crop or resize


@dataclass
class BatchContext:
    """What the loader knows of a batch, or of a job, besides its values."""

    draws: Draws
    locate: Callable[[int], str] = lambda sample: f"sample {sample} of the batch"  # names a sample in a message
    padded: Collection[str] = ()  # keys whose samples were padded, and so come with `<key>_lengths`
    ragged: str | None = None  # how samples that differ in shape are to be batched
    threads: int = 1  # how many may work on this batch
    pad_values: Mapping[Any, float] = field(default_factory=dict)  # by key, where padding is not 0
    buffers: Buffers | None = None  # where the memory of results comes from
    padded_like: Mapping[Any, Any] = field(default_factory=dict)  # keys that a function made, it seems of a padded key
    job_transformed: bool = False  # whether the leading built-in transforms have run, on the batch's whole job
    pixels: PixelCache | None = None  # where decoded images are kept


@dataclass
class FieldOps:
    """One field of a batch, and the operations that a back end is to run on it."""

    key: Key
    values: Values | StoredRows  # before the operations, without padding
    spec: TensorSpec  # after the operations
    ragged: str | None  # "pad" or "list" if the result is batched so, or None if its samples must have one shape
    ops: list[Op] = field(default_factory=list)
    causes: list[Transform] = field(default_factory=list)  # the transform that planned each operation

    @property
    def stacked(self) -> bool:
        """Whether a back end is to give one tensor, and not a list. Samples of one shape need no copy to be padded."""
        return self.ragged != "list" and self.spec.uniform


def plan(steps: Sequence[tuple[Transform, Draws]], batch: dict[Any, Any], context: BatchContext) -> list[FieldOps]:
    """The operations of some consecutive transforms, for each field that they name. The batch is not changed."""
    planned: dict[Key, FieldOps] = {}
    for step, draws in steps:
        for key in step.fields:
            if key not in planned:
                planned[key] = start_field_ops(batch, key, step, context)

        nonempty = [planned[key] for key in step.fields if len(planned[key].spec)]
        if step.aligned:
            _check_aligned(step, nonempty, context)
        for field_ops in nonempty:
            _add_step(field_ops, step, draws, context)
    return list(planned.values())


def start_field_ops(batch: dict[Any, Any], key: Key, step: Transform, context: BatchContext) -> FieldOps:
    """A field without its padding, and with no operations yet. `step` is the first transform that names it."""
    if key not in batch:
        raise ValueError(f"{step} needs {key!r}, but batches have {listed(batch)}.")
    if key in context.padded_like:
        origin = context.padded_like[key]
        raise ValueError(
            f"{step} would take the padding of {key!r} for values: it has the shape of {origin!r}, which is padded. "
            f"Have your function also return `{key}_shapes` and `{key}_lengths`, as copies of that field's."
        )
    values = batch[key]
    is_uncollated = isinstance(values, np.ndarray) and not is_numeric(values)
    if isinstance(values, np.ndarray) and not is_uncollated:
        values = torch.from_numpy(values.copy())

    if isinstance(step, DecodeImage):
        return _start_decoding(batch, key, values.tolist() if is_uncollated else values, step, context)

    ragged = None
    if is_uncollated and values.ndim == 1 and is_ragged(values):
        ragged = context.ragged or "pad"
        values = [torch.from_numpy(sample.astype(native(sample.dtype))) for sample in values]
    elif _is_padded(batch, key, context):
        ragged = "pad"
        values = _unpadded_samples(values, batch, key)
    elif isinstance(values, list | tuple):
        ragged = values.ragged if isinstance(values, Mixed) else "list"
        values = list(values)
    return FieldOps(key, values, _spec_of(values, key, step), ragged)


def _start_decoding(batch: dict[Any, Any], key: Key, values: Any, step: Transform, context: BatchContext) -> FieldOps:
    """A field of image files. A decoder takes them from the spec, so it has no values."""
    samples = as_byte_rows(values) if isinstance(values, torch.Tensor) else values
    if isinstance(samples, np.ndarray | list | tuple) and np.iterable(samples):
        samples = list(map(as_byte_rows, samples))
        if _is_padded(batch, key, context):
            samples = _unpadded_samples(samples, batch, key)
        spec = with_image_files(samples, batch.get(f"{key}_mask"), context.pixels)
        if spec is not None:  # the lengths of the files say nothing of the sizes of their images
            return FieldOps(key, [], spec, context.ragged)
    return FieldOps(key, values, _spec_of(values, key, step), context.ragged)  # which the step will refuse


def _spec_of(values: Any, key: Key, step: Transform) -> TensorSpec:
    """The spec of a tensor or a list of tensors. Anything else is refused."""
    if isinstance(values, StoredRows):
        return TensorSpec.of(len(values), values.shape[1:], getattr(torch, values.dtype.name))
    if isinstance(values, torch.Tensor) and values.ndim:
        return TensorSpec.of(len(values), values.shape[1:], values.dtype)

    if isinstance(values, list) and values:
        first = values[0]
        if all(isinstance(sample, torch.Tensor) and sample.ndim == first.ndim for sample in values):
            shapes = np.array([sample.shape for sample in values], np.int64)
            return TensorSpec(shapes, first.dtype)
        description = f"a list of {type(first).__name__}"
    else:
        description = f"a {type(values).__name__}"
    raise ValueError(f"{step} needs numbers for each sample, but {key!r} is {description}.")


def _add_step(field_ops: FieldOps, step: Transform, draws: Draws, context: BatchContext) -> None:
    if step.random and len(field_ops.spec) != len(draws):
        raise ValueError(
            f"{step} draws for {len(draws)} samples, but {field_ops.key!r} has {len(field_ops.spec)}. "
            "Put it before the code that changes the number of samples."
        )

    rewound_draws = draws[:]  # a copy that starts from the first call, so that all fields get the same numbers
    with locating_errors(field_ops.key, context):
        for op in step.plan(field_ops.key, field_ops.spec, rewound_draws):
            field_ops.ops.append(op)
            field_ops.causes.append(step)
            field_ops.spec = op.after

    if step.settles_size and field_ops.spec.ndim <= _IMAGE_AXES:
        field_ops.ragged = None


def _check_aligned(step: Transform, fields: list[FieldOps], context: BatchContext) -> None:
    """Refuse a sample whose fields differ in height or width."""
    for other in fields[1:]:
        first = fields[0]
        if first.spec.image_sizes.shape != other.spec.image_sizes.shape:
            continue  # the transform itself says what is wrong with such a field
        differing = np.flatnonzero((first.spec.image_sizes != other.spec.image_sizes).any(axis=1))
        if len(differing):
            sample = int(differing[0])
            raise ValueError(
                f"{step} cuts its fields alike, but {first.key!r} has shape {first.spec.shape(sample)} and "
                f"{other.key!r} has {other.spec.shape(sample)} ({context.locate(sample)}). "
                "Resize them to one size first."
            )


@contextmanager
def locating_errors(key: Key, context: BatchContext) -> Iterator[None]:
    """Turn an `UnfitSample` into an error that says where the sample is stored."""
    try:
        yield
    except UndecodableImage as error:
        raise DataError(
            f"{context.locate(error.sample)}: the image in {key!r} does not decode: {error}. "
            "Repair it, or leave it out with the source's `rows`."
        ) from error.__cause__
    except UnfitSample as error:
        raise ValueError(f"{error} It is {context.locate(int(error.sample))}.") from None


def store_result(batch: dict[Any, Any], field_ops: FieldOps, values: Values, context: BatchContext) -> None:
    """Put a field's result in the batch. `values` is one tensor if `field_ops.stacked`, and else a list."""
    _drop_old_lengths(batch, field_ops, context)
    key, ragged = field_ops.key, field_ops.ragged
    if ragged == "pad" and isinstance(key, str):
        _store_padded(batch, key, values, field_ops.spec.shapes, context)
    elif ragged == "pad" or (ragged is None and not field_ops.stacked):  # a tuple has no place for the lengths
        batch[key] = Mixed(values, ragged, f" after {field_ops.causes[-1]}" if field_ops.causes else "")
    else:
        batch[key] = values


def settled(batch: Any, context: BatchContext) -> Any:
    """The batch as users get it: each `Mixed` field is padded, listed or refused."""
    if isinstance(batch, Mixed):
        return settled([batch], context)[0]
    values = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list | tuple) else ()
    if Mixed not in map(type, values):
        return batch

    fields = fields_of(batch) or {}
    for key, samples in [item for item in fields.items() if isinstance(item[1], Mixed)]:
        shapes = np.array([sample.shape for sample in samples], np.int64)
        if samples.ragged == "list":
            fields[key] = list(samples)
        elif samples.ragged == "pad" and isinstance(key, str):
            _store_padded(fields, key, samples, shapes, context)
        elif samples.ragged == "pad" or not (differs := (shapes != shapes[0]).any(axis=1)).any():
            fields[key] = _padded(samples, shapes, 0)
        else:
            other = int(differs.argmax())
            raise DataError(
                f"{context.locate(other)}: {key!r} has shape {tuple(samples[other].shape)}{samples.cause}, but "
                f"{context.locate(0)} has {tuple(samples[0].shape)}. Crop or resize to one size, or set `ragged` to "
                "'pad' or 'list', or give a `collate_fn`."
            )
    return rebuild_batch(fields, like=batch)


def remove_padding(batch: dict[Any, Any], key: Key, context: BatchContext) -> None:
    """Put a padded field's samples back as they were, to be padded again in the end."""
    if _is_padded(batch, key, context):
        batch[key] = Mixed(_unpadded_samples(batch[key], batch, key), "pad")
        del batch[f"{key}_lengths"]
        batch.pop(f"{key}_shapes", None)


def _drop_old_lengths(batch: dict[Any, Any], field_ops: FieldOps, context: BatchContext) -> None:
    """Remove the keys that describe a field's padding before its operations."""
    key = field_ops.key
    if _is_padded(batch, key, context):
        del batch[f"{key}_lengths"]
        sample_ndim = batch[key].ndim - 1
        if sample_ndim > 1:
            batch.pop(f"{key}_shapes", None)
    elif field_ops.ops and isinstance(field_ops.ops[0], Decode) and inner_lengths(batch, key) is not None:
        del batch[f"{key}_lengths"]


def _store_padded(batch: dict[Any, Any], key: str, samples: Values, shapes: Ints, context: BatchContext) -> None:
    if isinstance(samples, torch.Tensor):
        batch[key] = samples
    else:
        batch[key] = _padded(samples, shapes, context.pad_values.get(key, 0))
    batch[f"{key}_lengths"] = torch.tensor(shapes[:, 0], device="cpu")
    if shapes.shape[1] > 1:
        batch[f"{key}_shapes"] = torch.tensor(shapes, device="cpu")
    context.padded = {*context.padded, key}


def _padded(samples: Values, shapes: Ints, pad_value: float) -> torch.Tensor:
    largest_shape = shapes.max(axis=0).tolist()
    padded = samples[0].new_full((len(samples), *largest_shape), pad_value)
    for target, sample in zip(padded, samples, strict=True):
        target[_leading_box(sample.shape)] = sample
    return padded


def note_padding_of_new_keys(batch: Any, earlier_keys: Collection[Any], context: BatchContext) -> None:
    """After users' functions: a key that they added is padded if it is a padded field, or has its own `_shapes`."""
    if not isinstance(batch, dict):
        return
    origins = [key for key in context.padded if _is_padded(batch, key, context)]
    for key in [key for key in batch if key not in earlier_keys and isinstance(batch[key], torch.Tensor)]:
        origin = next((origin for origin in origins if batch[origin].shape == batch[key].shape), None)
        if f"{key}_shapes" in batch:
            batch.setdefault(f"{key}_lengths", batch[f"{key}_shapes"][:, 0])
        elif origin is not None and batch[origin] is batch[key]:
            for suffix in ("_lengths", "_shapes"):
                if origin + suffix in batch:
                    batch.setdefault(f"{key}{suffix}", batch[origin + suffix])

        if origins and f"{key}_lengths" in batch:
            context.padded = {*context.padded, key}
        elif origin is not None and batch[key].ndim > 2:
            context.padded_like = {**context.padded_like, key: origin}


def _is_padded(batch: dict[Any, Any], key: Key, context: BatchContext) -> bool:
    """Whether the loader padded this field, and no function of the user's has undone that."""
    return key in context.padded and f"{key}_lengths" in batch and isinstance(batch[key], torch.Tensor)


def _unpadded_samples(padded: Any, batch: dict[Any, Any], key: Key) -> list[Any]:
    """Views of the real values in `padded`, which is the batch's field as a tensor or an array."""
    shapes = batch.get(f"{key}_shapes", batch[f"{key}_lengths"][:, None])
    return [sample[_leading_box(shape)] for sample, shape in zip(padded, shapes.tolist(), strict=True)]


def _leading_box(shape: Sequence[int]) -> tuple[slice, ...]:
    """The index of the real values in a sample that was padded from this shape."""
    return tuple(map(slice, shape))


def inner_lengths(batch: dict[Any, Any], key: Key) -> torch.Tensor | None:
    """The lengths of the rows on the last axis, if each sample has several of varying length, as a window does."""
    values = batch.get(key)
    lengths = batch.get(f"{key}_lengths")
    if not isinstance(values, torch.Tensor) or not isinstance(lengths, torch.Tensor):
        return None
    has_one_for_each_row = lengths.ndim > 1 and lengths.shape == values.shape[:-1]
    return lengths if has_one_for_each_row else None
