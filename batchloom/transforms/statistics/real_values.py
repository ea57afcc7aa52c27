"""Keeping gaps, which are padding and fill values, out of what `Normalize` measures.

They are marked as NaN, which is never measured. That is done as early as it can be, so that the marks follow the values
through crops, flips and permutes.
"""

from dataclasses import dataclass
from typing import Any

import torch

from batchloom.datasets.arrays.sample_field import Gaps
from batchloom.datasets.base import Dataset
from batchloom.transforms import Cast, DecodeImage, Normalize
from batchloom.transforms.base import Key, Transform
from batchloom.transforms.planning import inner_lengths
from batchloom.transforms.statistics.channels import axis_after, gaps_of

_EXACT_IN_FLOAT32_BYTES = 2  # float32 holds every value of a type that is no wider than this


def with_gaps_marked(dataset: Dataset, normalize: Normalize, earlier_transforms: list[Any]) -> list[Any]:
    """The transforms before `normalize`, and among them one that marks the gaps of each field that may have some."""
    transforms = list(earlier_transforms)
    for key in normalize.fields:
        gaps = gaps_of(dataset, key)
        if gaps.mask is None and not gaps.fill_values:
            continue

        index = _earliest_index_for_marks(transforms, key)
        step_axis = gaps.step_axis
        for transform in transforms[:index]:
            step_axis = axis_after(transform, key, step_axis)
        transforms.insert(index, _MarkGaps(key, gaps._replace(step_axis=step_axis), normalize._old_defaults))
    return transforms


def _earliest_index_for_marks(transforms: list[Any], key: Key) -> int:
    """The index just after the last transform that needs the field's values as they are stored."""
    earliest = 0
    for index, transform in enumerate(transforms):
        if _needs_stored_values(transform, key):
            earliest = index + 1
    return earliest


def _needs_stored_values(transform: Any, key: Key) -> bool:
    """Whether NaN in the field would not survive the transform, or might break it."""
    if isinstance(transform, _MarkGaps):
        return False
    if not isinstance(transform, Transform):  # a user's function
        return True
    if key not in transform.fields:
        return False
    if isinstance(transform, Cast):
        return not getattr(torch, transform.dtype).is_floating_point
    return isinstance(transform, DecodeImage)


@dataclass(frozen=True)
class _MarkGaps:
    """A function of a batch that sets one field's padding and fill values to NaN."""

    key: Key
    gaps: Gaps
    old_defaults: bool

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, dict) or self.key not in batch:
            return batch
        values = batch[self.key]
        masks = batch.get(self.gaps.mask)
        if isinstance(values, torch.Tensor):
            return batch | {self.key: self._mark(values, masks)}
        if not all(isinstance(sample, torch.Tensor) for sample in values):
            return batch

        # The samples differ in shape, so each is marked as a batch of one.
        sample_masks = [None] * len(values) if masks is None else masks[:, None]
        marked = [self._mark(sample[None], mask)[0] for sample, mask in zip(values, sample_masks, strict=True)]
        return batch | {self.key: marked}

    def _mark(self, values: torch.Tensor, masks: torch.Tensor | None) -> torch.Tensor:
        """A floating-point copy of a batch of values, with NaN in its gaps. `masks` is true for real time steps."""
        if values.is_complex():
            return values
        fits_float32 = values.itemsize <= _EXACT_IN_FLOAT32_BYTES or values.dtype == torch.float32
        dtype = torch.float32 if fits_float32 else torch.float64
        values = values.to(dtype, copy=True)

        fill_values = torch.tensor(self.gaps.fill_values, dtype=dtype, device=values.device)
        values[torch.isin(values, fill_values)] = torch.nan
        if masks is None or self.gaps.step_axis is None:
            return values

        step_axis = self.gaps.step_axis + 1  # in the batch
        masks_fit = step_axis < values.ndim and masks.shape == (len(values), values.shape[step_axis])
        if masks_fit:
            values.movedim(step_axis, 1)[~masks] = torch.nan
        elif not (masks.all() or self.old_defaults):
            raise ValueError(
                f"Normalize would count the padding of {self.key!r}: after the transforms before it, "
                f"{self.gaps.mask!r} no longer fits its steps. Put Normalize before them, or give `mean` and `std`."
            )
        return values


def with_inner_padding_marked(batch: dict[Any, Any], key: Key) -> dict[Any, Any]:
    """The batch with NaN after the end of each row, if the field's samples have several rows of varying length."""
    lengths = inner_lengths(batch, key)
    if lengths is None or batch[key].is_complex():
        return batch
    values = batch[key].double()
    is_padding = torch.arange(values.shape[-1], device=values.device) >= lengths[..., None]
    return batch | {key: values.masked_fill(is_padding, torch.nan)}
