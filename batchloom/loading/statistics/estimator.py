"""Measuring what `Normalize` needs on the training data, and again whenever the statistics may no longer hold."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from batchloom.datasets.base import Dataset
from batchloom.datasets.wrappers import Subset
from batchloom.loading.adapters import users_dataset
from batchloom.loading.batch_source import EpochPass
from batchloom.loading.cursor import Cursor
from batchloom.loading.indexed_source import IndexedSource
from batchloom.loading.once_logger import LogOnce
from batchloom.loading.open_data import Measurement, OpenData
from batchloom.loading.options import Options
from batchloom.loading.run_config import RunConfig, TrainerContext
from batchloom.loading.snapshot import ByIdentity, attribute_snapshots, snapshot
from batchloom.loading.statistics.channels import set_channels
from batchloom.loading.statistics.moments import batch_moments, combine_moments
from batchloom.loading.statistics.normalize_steps import copy_steps, is_unmeasured, training_counterpart
from batchloom.loading.statistics.real_values import with_gaps_marked
from batchloom.sampling.runs import Runs
from batchloom.transforms import Normalize
from batchloom.transforms.base import Transform
from batchloom.transforms.chain import Chain
from batchloom.transforms.values import Statistics

_MEASURING_BATCH_SIZE = 64  # fixed, so that the last bits of a sum do not depend on the user's batch size
_MOST_RUNS = 1000  # of consecutive samples, so that a few samples do not decode all of a compressed file
_MOST_CHANNELS_LOGGED = 8  # with more, the log line shows only the first few and the last few

# The options that measuring takes over from the loader.
_READING_OPTIONS = (
    "sample_transform",
    "collate_fn",
    "num_workers",
    "num_threads",
    "memory_limit",
    "timeout",
    "max_damaged",
)


@dataclass
class SharedStatistics:
    """The statistics that a training Loader measured last. Evaluating Loaders that are made after it follow them."""

    statistics: Statistics


# How an evaluating Loader finds the training Loader that last measured for the same `Normalize`.
_last_shared: weakref.WeakKeyDictionary[Normalize, SharedStatistics] = weakref.WeakKeyDictionary()


@dataclass
class StatisticsEstimator:
    """Finds the statistics for each `Normalize` that has no `mean` and `std`.

    Every rank measures the same samples in the same order, so all get the same numbers without communicating.

    Attributes:
        training_data: Gives the data to measure on, or None. It is called only if there is something to measure, since
            it may open files.
        shared: The statistics of each `Normalize` so far. This dict belongs to the loader, and outlives the estimator.
    """

    training_data: Callable[[], OpenData | None]
    options: Options
    trainer_context: TrainerContext
    shared: dict[Normalize, SharedStatistics]
    log_once: LogOnce

    def statistics_for(self, steps: list[Any]) -> dict[int, Statistics]:
        """The statistics of each step that needs them, by its index."""
        return {index: self._statistics_at(steps, index) for index, step in enumerate(steps) if is_unmeasured(step)}

    def _statistics_at(self, steps: list[Any], index: int) -> Statistics:
        normalize = steps[index]
        data = self.training_data()
        if data is None:
            return self._follow_training_loader(normalize)

        training_steps = Chain(self.options.transform).steps
        training_index = training_counterpart(steps, index, training_steps)
        if training_index is None:
            statistics = self._recall_or_measure(data, steps[: index + 1])
        else:
            statistics = self._recall_or_measure(data, training_steps[: training_index + 1])
        self._share(normalize, statistics)
        return statistics

    def _share(self, normalize: Normalize, statistics: Statistics) -> None:
        """Make new statistics known to the transform, to evaluating Loaders and to the log."""
        shared = self.shared.setdefault(normalize, SharedStatistics({}))
        if shared.statistics is statistics:
            return
        shared.statistics = statistics
        normalize.statistics = statistics
        _last_shared[normalize] = shared
        for key, (mean, std) in statistics.items():
            self.log_once(
                f"Normalize measured {key!r} on the training data: mean={_as_text(mean)}, std={_as_text(std)}"
            )

    def _follow_training_loader(self, normalize: Normalize) -> Statistics:
        """For a loader without training data: the statistics that the transform has got from elsewhere."""
        if normalize in self.shared:
            return self.shared[normalize].statistics
        if not normalize.statistics:
            raise ValueError(
                f"{normalize} has no `mean` and `std`, and there is no training data to measure them on. Give both, "
                "or set `train`; without a DataModule, make the training Loader with this same transform first."
            )

        shared = _last_shared.get(normalize)
        if shared is None or shared.statistics is not normalize.statistics:  # no training Loader set them
            shared = SharedStatistics(normalize.statistics)
        self.shared[normalize] = shared
        return shared.statistics

    def _recall_or_measure(self, data: OpenData, steps: list[Any]) -> Statistics:
        """The statistics for the last of the steps. They are measured unless an earlier measurement still holds."""
        pipeline = [self.options.sample_transform, self.options.collate_fn, *steps]
        users_objects = [part for part in pipeline if not isinstance(part, Transform)]
        users_objects.append(users_dataset(data.dataset))
        attributes_before = [attribute_snapshots(part) for part in users_objects]
        for measurement in data.measurements:
            if _still_holds(measurement, pipeline, attributes_before):
                return measurement.statistics

        statistics = self._measure(data.dataset, steps)

        # What changed while measuring is an object's own bookkeeping, such as a count of its calls.
        attributes_after = [attribute_snapshots(part) for part in users_objects]
        stable_attributes = list(map(_common_items, attributes_before, attributes_after))
        data.measurements = [earlier for earlier in data.measurements if earlier.pipeline[-1] is not steps[-1]]
        data.measurements.append(Measurement(pipeline, snapshot(pipeline), stable_attributes, statistics))
        return statistics

    def _measure(self, dataset: Any, steps: list[Any]) -> Statistics:
        """Read the dataset through all steps but the last, and measure what would reach that one."""
        steps = copy_steps(steps, self.statistics_for(steps[:-1]), self.trainer_context.old_defaults)
        *earlier_steps, normalize = steps
        if not isinstance(dataset, Dataset):
            raise ValueError(
                f"{normalize} cannot measure an iterable dataset without using it up. Give `mean` and `std`."
            )
        set_channels(dataset, steps)

        config = self._measuring_config(with_gaps_marked(dataset, normalize, earlier_steps))
        data = OpenData(_spread_subset(dataset, normalize.max_samples))
        source = IndexedSource(data, config, self.log_once, measuring=True)
        source.batch_stage.reduce = partial(batch_moments, normalize)
        batches = source.batches(EpochPass(Cursor()), totals=Counter())
        try:
            with contextlib.closing(batches):
                return combine_moments(normalize, (moments for moments, _ in batches))
        finally:
            data.release()

    def _measuring_config(self, steps: list[Any]) -> RunConfig:
        """An evaluation on the host by a single rank, which is the same whatever the run's seed and ranks."""
        reading_options = {name: getattr(self.options, name) for name in _READING_OPTIONS}
        reading_options["eval_sample_transform"] = self.options.sample_transform  # which may then draw
        options = Options(batch_size=_MEASURING_BATCH_SIZE, seed=0, backend="torch", transform=steps, **reading_options)
        trainer_context = TrainerContext(ranks_on_node=self.trainer_context.ranks_on_node)
        return RunConfig.resolve(options, trainer_context, training=False, rank=0, world_size=1)


def _still_holds(measurement: Measurement, pipeline: list[Any], attributes: list[dict[str, Any]]) -> bool:
    """Whether the measurement was made with these very objects, and nothing that it noted of them has changed."""
    if list(map(ByIdentity, measurement.pipeline)) != list(map(ByIdentity, pipeline)):
        return False
    unchanged_attributes = list(map(_common_items, measurement.attributes, attributes))
    return measurement.snapshot == snapshot(pipeline) and unchanged_attributes == measurement.attributes


def _common_items(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in first.items() if name in second and second[name] == value}


def _spread_subset(dataset: Dataset, max_samples: int | None) -> Dataset:
    """At most `max_samples` samples, in runs that are spread evenly over the data."""
    if max_samples is None or len(dataset) <= max_samples:
        return dataset
    run_count = min(_MOST_RUNS, max_samples)
    starts = np.arange(run_count) * len(dataset) // run_count
    lengths = np.full(run_count, max_samples // run_count)
    return Subset(dataset, Runs(starts, lengths), dataset.identity)


def _as_text(values: list[float]) -> str:
    return np.array2string(np.array(values), separator=", ", threshold=_MOST_CHANNELS_LOGGED)
