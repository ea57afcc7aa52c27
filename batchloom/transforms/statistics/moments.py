"""The arithmetic of measuring: a mean and a standard deviation for each channel, built up batch by batch."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from batchloom.errors import DataError
from batchloom.reading.stored_rows import StoredRows
from batchloom.transforms import Normalize
from batchloom.transforms.base import Key
from batchloom.transforms.batches import batch_as_dict
from batchloom.transforms.planning import BatchContext, inner_lengths, locating_errors, start_field_ops
from batchloom.transforms.statistics.real_values import with_inner_padding_marked
from batchloom.transforms.values import Statistics

_VALUES_AT_A_TIME = 2**22  # bounds the float64 copies that are made of a batch of large samples
_ROUNDING_ERROR = 1e-14  # a channel whose deviation is at most this share of its mean is taken to be constant


class Moments:
    """The count, the mean and the sum of squared deviations of each channel's finite values."""

    def __init__(self, values: np.ndarray) -> None:
        """The last axis of `values` runs over those of one channel."""
        is_finite = np.isfinite(values)
        values = np.where(is_finite, values, 0).astype(np.float64)
        self.count = is_finite.sum(axis=-1)
        self.mean = values.sum(axis=-1) / np.maximum(1, self.count)

        deviations = values - self.mean[..., None]
        deviations[~is_finite] = 0
        self.squared_deviations = np.square(deviations).sum(axis=-1)

    def add(self, other: "Moments") -> None:
        """Take in the moments of more values by Chan's update, which keeps a small spread beside a large mean."""
        total_count = self.count + other.count
        other_share = other.count / np.maximum(1, total_count)
        mean_difference = other.mean - self.mean
        between_groups = mean_difference**2 * self.count * other_share

        self.squared_deviations = self.squared_deviations + other.squared_deviations + between_groups
        self.mean = self.mean + mean_difference * other_share
        self.count = total_count

    def mean_and_std(self) -> tuple[list[Any], list[Any]]:
        """A constant channel gets a deviation of 1, so that it can be divided by."""
        std = np.sqrt(self.squared_deviations / np.maximum(1, self.count))
        is_constant = std <= _ROUNDING_ERROR * np.abs(self.mean)
        return self.mean.tolist(), np.where(is_constant, 1.0, std).tolist()


BatchMoments = dict[Key, list[Moments]]  # for each field, the moments of each part of a batch


def batch_moments(normalize: Normalize, batch: Any, context: BatchContext) -> BatchMoments:
    """Reduce a batch to the moments of the fields that `normalize` applies to. It runs on the reader threads."""
    moments = {}
    for key in normalize.fields:
        fields = with_inner_padding_marked(batch_as_dict(batch, normalize), key)
        field = start_field_ops(fields, key, normalize, context)
        with locating_errors(key, context):
            is_ragged = field.ragged is not None or inner_lengths(fields, key) is not None
            axes = normalize._measured_axes(key, field.spec, is_ragged)
        assert not isinstance(field.values, StoredRows)  # only a job has those
        moments[key] = [Moments(_by_channel(part, axes)) for part in _parts_of(field.values)]
    return moments


def _parts_of(values: torch.Tensor | list[torch.Tensor]) -> Iterable[torch.Tensor]:
    """A field's samples as smaller batches. Samples that may differ in shape make one each."""
    if not isinstance(values, torch.Tensor):
        return (sample[None] for sample in values)
    samples_at_a_time = max(1, _VALUES_AT_A_TIME // values[0].numel())
    return values.split(samples_at_a_time)


def _by_channel(samples: torch.Tensor, axes: list[int]) -> np.ndarray:
    """The values of a batch, with a row for each place along these axes of a sample."""
    if samples.dtype == torch.bfloat16:  # which NumPy lacks
        samples = samples.float()
    values = samples.numpy(force=True)
    if not axes:
        return values.reshape(1, -1)
    channels_first = np.moveaxis(values, [axis + 1 for axis in axes], range(len(axes)))
    return channels_first.reshape(*channels_first.shape[: len(axes)], -1)


def combine_moments(normalize: Normalize, batches: Iterable[BatchMoments]) -> Statistics:
    """The mean and standard deviation of each field over all batches."""
    totals: dict[Key, Moments] = {}
    for batch in batches:
        for key, parts in batch.items():
            for part in parts:
                if key in totals:
                    _check_same_channels(normalize, key, totals[key], part)
                    totals[key].add(part)
                else:
                    totals[key] = part
    return {key: total.mean_and_std() for key, total in totals.items()}


def _check_same_channels(normalize: Normalize, key: Key, total: Moments, part: Moments) -> None:
    if part.count.shape != total.count.shape:
        raise DataError(
            f"{normalize} measures each channel, but samples of {key!r} have {total.count.size} and "
            f"{part.count.size}. Set `axis` to the axis of the channels."
        )
