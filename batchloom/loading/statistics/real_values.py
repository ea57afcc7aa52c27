"""Keeping padding and fill values out of what `Normalize` measures.

They become NaN, which is never measured, as early as they can. So they stay marked through crops, flips and permutes.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import torch

from batchloom.datasets.arrays import ArrayDataset
from batchloom.datasets.base import Dataset
from batchloom.datasets.gaps import Gaps
from batchloom.datasets.subset import Subset
from batchloom.transforms import Cast, DecodeImage, Normalize, Permute, Reshape
from batchloom.transforms.base import Key, Transform
from batchloom.transforms.planning import inner_lengths
from batchloom.transforms.values import ChannelLayout


def _gaps_in(dataset: Any, key: Key) -> Gaps:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset._gaps(key) if isinstance(dataset, ArrayDataset) and isinstance(key, str) else Gaps()


def with_gaps_marked(dataset: Dataset, step: Normalize, earlier: list[Any]) -> list[Any]:
    """The steps before `step`, with a further one for each of its fields that may hold values which are not real."""
    steps = list(earlier)
    for key in step.fields:
        gaps = _gaps_in(dataset, key)
        if gaps.mask is None and not gaps.fill_values:
            continue
        first = max((place + 1 for place, other in enumerate(steps) if _needs_stored_values(other, key)), default=0)
        axis = gaps.step_axis
        for other in steps[:first]:
            axis = _moved(axis, other, key)
        steps.insert(first, _MarkGaps(key, gaps._replace(step_axis=axis)))
    return steps


def _moved(axis: int | None, step: Any, key: Key) -> int | None:
    """Where an axis of a field's samples is after a transform."""
    if isinstance(step, Permute) and key in step.fields and axis is not None and axis < len(step.dims):
        return [dim % len(step.dims) for dim in step.dims].index(axis)
    return axis


def tell_channels(dataset: Any, steps: list[Any]) -> None:
    """Tell each Normalize where `steps` and stacks have put the channels. `steps` are a loader's own copies."""
    for place, step in enumerate(steps):
        if isinstance(step, Normalize):
            step._note_channels({key: _channels_of(dataset, key, steps[:place]) for key in step.fields})


def _channels_of(dataset: Any, key: Key, earlier: list[Any]) -> ChannelLayout:
    gaps = _gaps_in(dataset, key)
    stack_axis = gaps.stack_axis
    step_axis = 0 if gaps.steps_first else None
    for other in earlier:
        if isinstance(other, Reshape) and key in other.fields:
            return ChannelLayout()
        if isinstance(other, DecodeImage) and key in other.fields and stack_axis is not None:
            return ChannelLayout(1 + gaps.steps_first)  # the colours, after the axis of the cameras
        stack_axis = _moved(stack_axis, other, key)
        step_axis = _moved(step_axis, other, key)
    return ChannelLayout(int(step_axis == 0)) if stack_axis is None else ChannelLayout(stack_axis, stacked=True)


def _needs_stored_values(step: Any, key: Key) -> bool:
    """Whether NaN would not survive it, or might break it."""
    if not isinstance(step, Transform):
        return not isinstance(step, _MarkGaps)
    to_integers = isinstance(step, Cast) and not getattr(torch, step.dtype).is_floating_point
    return key in step.fields and (to_integers or isinstance(step, DecodeImage))


@dataclass(frozen=True)
class _MarkGaps:
    key: Key
    gaps: Gaps

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, dict) or self.key not in batch:
            return batch
        values = batch[self.key]
        masks = batch.get(self.gaps.mask)
        if isinstance(values, torch.Tensor):
            return batch | {self.key: self._marked(values, masks)}
        if not all(isinstance(sample, torch.Tensor) for sample in values):
            return batch
        each = [None] * len(values) if masks is None else masks[:, None]
        marked = [self._marked(sample[None], mask)[0] for sample, mask in zip(values, each, strict=True)]
        return batch | {self.key: marked}

    def _marked(self, values: torch.Tensor, masks: torch.Tensor | None) -> torch.Tensor:
        if values.is_complex():
            return values
        exact_type = torch.float32 if values.itemsize <= 2 or values.dtype == torch.float32 else torch.float64
        values = values.to(exact_type, copy=True)
        values[torch.isin(values, torch.tensor(self.gaps.fill_values, dtype=exact_type))] = torch.nan
        if masks is None or self.gaps.step_axis is None:
            return values
        axis = 1 + self.gaps.step_axis
        if axis < values.ndim and (len(values), values.shape[axis]) == masks.shape:
            values.movedim(axis, 1)[~masks] = torch.nan
        else:
            warnings.warn(
                f"Normalize counts the padding of {self.key!r}: after the transforms before it, {self.gaps.mask!r} "
                "no longer fits its steps. Put Normalize before them, or give `mean` and `std`.",
                stacklevel=2,
            )
        return values


def without_inner_padding(batch: dict[Any, Any], key: Key) -> dict[Any, Any]:
    """With NaN after the end of each row, where a sample has several rows of varying length."""
    lengths = inner_lengths(batch, key)
    if lengths is None or batch[key].is_complex():
        return batch
    padding = torch.arange(batch[key].shape[-1]) >= lengths[..., None]
    return batch | {key: batch[key].double().masked_fill(padding, torch.nan)}


def warn_of_steps_as_channels(dataset: Dataset, step: Normalize, earlier: list[Any]) -> None:
    """The first axis of a window is its steps, and Normalize takes the first axis for the channels."""
    if step.axis is not None or not all(isinstance(other, Transform) for other in earlier):
        return
    rearranged = {key for other in earlier if isinstance(other, Permute | Reshape) for key in other.fields}
    keys = [key for key in step.fields if key not in rearranged and _gaps_in(dataset, key).window_first]
    if keys:
        warnings.warn(
            f"{step} has no `axis`, and with `window` the first axis of {keys[0]!r} is its steps, not its channels. "
            "Set axis=1 to measure the channels of each step, or axis=-1 if they come last.",
            stacklevel=2,
        )
