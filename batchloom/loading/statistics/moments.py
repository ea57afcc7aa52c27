"""The means and standard deviations that `Normalize` measures on the training split."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from batchloom.datasets.base import Dataset
from batchloom.datasets.subset import Subset
from batchloom.errors import DataError
from batchloom.loading.statistics.real_values import without_inner_padding
from batchloom.sampling.runs import Runs
from batchloom.transforms import Normalize
from batchloom.transforms.base import Key
from batchloom.transforms.chain import batch_as_dict
from batchloom.transforms.ops import TensorSpec
from batchloom.transforms.planning import BatchContext, locating_errors, start_field_ops
from batchloom.transforms.values import Statistics

_RUNS = 1000  # of consecutive samples, so that a few samples do not decode all of a compressed file
_BATCH_VALUES = 2**22


def thinned(dataset: Dataset, most: int | None) -> Dataset:
    """At most so many samples, spread evenly over the data."""
    if most is None or len(dataset) <= most:
        return dataset
    runs = min(_RUNS, most)
    firsts = np.arange(runs) * len(dataset) // runs
    return Subset(dataset, Runs(firsts, np.full(runs, most // runs)), dataset.identity)


class Moments:
    """Counts, means and summed squared deviations for each channel, of the values that are finite."""

    def __init__(self, values: np.ndarray) -> None:
        """`values` has a row for each channel."""
        finite = np.isfinite(values)
        values = np.where(finite, values, 0).astype(np.float64)
        self.count = finite.sum(1)
        self.mean = values.sum(1) / np.maximum(1, self.count)
        self.squares = np.square((values - self.mean[:, None]) * finite).sum(1)

    def add(self, other: "Moments") -> None:
        """Chan's update, which does not lose a small spread beside a large mean."""
        gap, share = other.mean - self.mean, other.count / np.maximum(1, self.count + other.count)
        self.squares = self.squares + other.squares + gap**2 * self.count * share
        self.mean, self.count = self.mean + gap * share, self.count + other.count

    def result(self) -> tuple[list[float], list[float]]:
        std = np.sqrt(self.squares / np.maximum(1, self.count))
        constant = std <= 1e-14 * np.abs(self.mean)  # but for rounding
        return self.mean.tolist(), np.where(constant, 1.0, std).tolist()


def moments_of(step: Normalize) -> Callable[[Any, BatchContext], dict[Key, list[Moments]]]:
    """A last stage for the reader threads, which reduces a batch to its moments."""

    def reduce(batch: Any, origin: BatchContext) -> dict[Key, list[Moments]]:
        moments = {}
        for key in step.fields:
            work = start_field_ops(without_inner_padding(batch_as_dict(batch, step), key), key, step, origin)
            with locating_errors(key, origin):
                axis = _measured_axis(step, key, work.spec, ragged=work.ragged is not None)
            if isinstance(work.values, torch.Tensor):
                parts: Iterable[torch.Tensor] = work.values.split(max(1, _BATCH_VALUES // work.values[0].numel()))
            else:
                parts = (sample[None] for sample in work.values)
            moments[key] = [Moments(_by_channel(part, axis)) for part in parts]
        return moments

    return reduce


def _measured_axis(step: Normalize, key: Key, spec: TensorSpec, ragged: bool) -> int | None:
    axis = step.channel_axis(key, spec)
    return None if step._has_one_channel(key, spec.ndim, ragged) else axis


def _by_channel(samples: torch.Tensor, axis: int | None) -> np.ndarray:
    values = (samples.float() if samples.dtype == torch.bfloat16 else samples).numpy(force=True)
    return (
        values.reshape(1, -1) if axis is None else np.moveaxis(values, axis + 1, 0).reshape(values.shape[axis + 1], -1)
    )


def combined(step: Normalize, batches: Iterable[dict[Key, list[Moments]]]) -> Statistics:
    totals: dict[Key, Moments] = {}
    for batch in batches:
        for key, parts in batch.items():
            for part in parts:
                if len(part.count) != len(totals.setdefault(key, part).count):
                    raise DataError(
                        f"{step} measures each channel, but samples of {key!r} have {len(totals[key].count)} and "
                        f"{len(part.count)}. Set `axis` to the axis of the channels."
                    )
                if part is not totals[key]:
                    totals[key].add(part)
    return {key: total.result() for key, total in totals.items()}
