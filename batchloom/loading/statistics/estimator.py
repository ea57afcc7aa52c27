"""Measuring what `Normalize` needs on the training data, again whenever the numbers may no longer hold."""

import contextlib
import copy
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchloom.datasets.base import Dataset
from batchloom.loading.adapters import users_dataset
from batchloom.loading.batch_source import EpochPass
from batchloom.loading.cursor import Cursor
from batchloom.loading.indexed_source import IndexedSource
from batchloom.loading.open_data import Measurement, OpenData
from batchloom.loading.options import Options
from batchloom.loading.run_config import RunConfig, TrainerContext
from batchloom.loading.snapshot import ByIdentity, attribute_snapshots, snapshot
from batchloom.loading.statistics.moments import combined, moments_of, thinned
from batchloom.loading.statistics.normalize_steps import counterpart, is_unmeasured
from batchloom.loading.statistics.real_values import tell_channels, warn_of_steps_as_channels, with_gaps_marked
from batchloom.transforms import Normalize
from batchloom.transforms.base import Transform
from batchloom.transforms.chain import Chain
from batchloom.transforms.values import Statistics

_MEASURED_TOGETHER = 64  # fixed, so that the last bits of a sum do not depend on the batch size
_OPTIONS_OF_READING = ("sample_transform", "collate_fn", "num_workers", "num_threads", "memory_limit", "timeout")


@dataclass
class SharedStatistics:
    """The numbers that a training Loader has last measured, for the evaluating Loaders made after it."""

    statistics: Statistics


_last_shared: weakref.WeakKeyDictionary[Normalize, SharedStatistics] = weakref.WeakKeyDictionary()


def settled(steps: list[Any], statistics: dict[int, Statistics]) -> list[Any]:
    """Checked copies of the built-in transforms, so that a change to the user's own waits for the next pass."""
    copies = []
    for place, step in enumerate(steps):
        if place in statistics or (isinstance(step, Transform) and type(step).__module__.startswith("batchloom.")):
            step = copy.copy(step)
            step.__post_init__()
        if place in statistics:
            step.statistics = statistics[place]
        copies.append(step)
    return copies


@dataclass
class StatisticsEstimator:
    """Every rank reads the same samples in the same order, so all get the same numbers without talking."""

    training_data: Callable[[], OpenData | None]  # opened only if something is to be measured
    options: Options
    trainer_context: TrainerContext
    shared: dict[Normalize, SharedStatistics]  # the loader's, which outlives this
    say: Callable[[str], None]

    def statistics_for(self, steps: list[Any]) -> dict[int, Statistics]:
        """By the place of each `Normalize` that has no numbers of its own."""
        return {place: self._statistics(steps, place) for place, step in enumerate(steps) if is_unmeasured(step)}

    def _statistics(self, steps: list[Any], place: int) -> Statistics:
        step = steps[place]
        data = self.training_data()
        if data is None:
            return self._borrowed(step)
        training_steps = Chain(self.options.transform).steps
        same = counterpart(steps, place, training_steps)
        statistics = self._measured(data, steps[: place + 1] if same is None else training_steps[: same + 1])
        shared = self.shared.setdefault(step, SharedStatistics({}))
        if shared.statistics is not statistics:
            shared.statistics = statistics
            step.statistics = statistics
            _last_shared[step] = shared
            self._announce(statistics)
        return statistics

    def _borrowed(self, step: Normalize) -> Statistics:
        if step not in self.shared:
            if not step.statistics:
                raise ValueError(
                    f"{step} has no `mean` and `std`, and there is no training data to measure them on. Give both, "
                    "or set `train`; without a DataModule, make the training Loader with this same transform first."
                )
            shared = _last_shared.get(step)
            is_live = shared is not None and shared.statistics is step.statistics
            self.shared[step] = shared if shared and is_live else SharedStatistics(step.statistics)
        return self.shared[step].statistics

    def _announce(self, statistics: Statistics) -> None:
        for key, numbers in statistics.items():
            mean, std = (np.array2string(np.array(values), separator=", ", threshold=8) for values in numbers)
            self.say(f"Normalize measured {key!r} on the training data: mean={mean}, std={std}")

    def _measured(self, data: OpenData, steps: list[Any]) -> Statistics:
        """For the last of the steps."""
        recipe = [self.options.sample_transform, self.options.collate_fn, *steps]
        users_objects = [part for part in recipe if not isinstance(part, Transform)]
        users_objects.append(users_dataset(data.dataset))
        before = [attribute_snapshots(part) for part in users_objects]
        for known in data.measurements:
            if list(map(ByIdentity, known.recipe)) == list(map(ByIdentity, recipe)):
                unchanged = list(map(_common_items, known.attributes, before))
                if known.snapshot == snapshot(recipe) and unchanged == known.attributes:
                    return known.statistics
        statistics = self._measure(data.dataset, steps)
        # What changed while measuring is an object's own bookkeeping, such as a count of its calls.
        after = [attribute_snapshots(part) for part in users_objects]
        attributes = list(map(_common_items, before, after))
        data.measurements = [known for known in data.measurements if known.recipe[-1] is not steps[-1]]
        data.measurements.append(Measurement(recipe, snapshot(recipe), attributes, statistics))
        return statistics

    def _measure(self, dataset: Any, steps: list[Any]) -> Statistics:
        *earlier, step = settled(steps, self.statistics_for(steps[:-1]))
        if not isinstance(dataset, Dataset):
            raise ValueError(f"{step} cannot measure an iterable dataset without using it up. Give `mean` and `std`.")
        tell_channels(dataset, [*earlier, step])
        warn_of_steps_as_channels(dataset, step, earlier)
        options = Options(
            batch_size=_MEASURED_TOGETHER,
            seed=0,
            backend="torch",
            max_damaged=self.options.max_damaged,
            transform=with_gaps_marked(dataset, step, earlier),
            **{name: getattr(self.options, name) for name in _OPTIONS_OF_READING},
        )
        trainer_context = TrainerContext(ranks_on_node=self.trainer_context.ranks_on_node)
        config = RunConfig.resolve(options, trainer_context, training=False, rank=0, world_size=1)
        data = OpenData(thinned(dataset, step.max_samples))
        source = IndexedSource(data, config, self.say, measuring=True)
        source.batch_stage.reduce = moments_of(step)
        try:
            with contextlib.closing(source.batches(EpochPass(Cursor()), Counter())) as batches:
                return combined(step, (moments for moments, _ in batches))
        finally:
            data.cache.drop()


def _common_items(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in first.items() if name in second and second[name] == value}
