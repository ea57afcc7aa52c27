"""Making the feed that suits a dataset, once all that its transforms need has been measured."""

import contextlib
import dataclasses
from collections import Counter
from typing import Any

import numpy as np

from batchloom.datasets.base import Dataset
from batchloom.loading.adapters import adapted
from batchloom.loading.feed import Feed, Setting
from batchloom.loading.indexed_feed import IndexedFeed
from batchloom.loading.options import Options
from batchloom.loading.statistics import combined, counterpart, is_unmeasured, moments_of, thinned, with_statistics
from batchloom.loading.stream_feed import StreamFeed
from batchloom.transforms import Normalize
from batchloom.transforms.chain import Chain
from batchloom.transforms.values import Statistics

_MEASURED_TOGETHER = 64  # fixed, so that the last bits of a sum do not depend on the batch size


def make_feed(source: Any, options: Options, training: bool, rank: int, world_size: int, setting: Setting) -> Feed:
    steps = Chain(options._transform_for(training)).steps
    if any(map(is_unmeasured, steps)):
        measured = _Measurer(source if training else None, options, rank, setting).resolve(steps)
        options = dataclasses.replace(options, transform=measured, eval_transform=None)
    kind = IndexedFeed if isinstance(source, Dataset) else StreamFeed
    return kind(source, options, training, rank, world_size, setting)


@dataclasses.dataclass
class _Measurer:
    """Every rank reads the same samples in the same order, so all get the same numbers without talking."""

    training_source: Any
    options: Options
    rank: int
    setting: Setting

    def resolve(self, steps: list[Any]) -> list[Any]:
        return [self._resolved(steps, place) if is_unmeasured(step) else step for place, step in enumerate(steps)]

    def _resolved(self, steps: list[Any], place: int) -> Normalize:
        statistics = self._statistics(steps, place)
        own = any(statistics is known for _, known in self.setting.shared["statistics"])  # not another loader's
        for key, numbers in statistics.items() if own else ():
            mean, std = (np.array2string(np.array(values), separator=", ", threshold=8) for values in numbers)
            self.setting.say(self.rank, f"Normalize measured {key!r} on the training data: mean={mean}, std={std}")
        return with_statistics(steps[place], statistics)

    def _statistics(self, steps: list[Any], place: int) -> Statistics:
        training_steps = Chain(self.options.transform).steps
        if (same := counterpart(steps, place, training_steps)) is not None:
            steps, place = training_steps, same
        step, known = steps[place], self.setting.shared.setdefault("statistics", [])
        recipe = [self.options.sample_transform, self.options.collate_fn, *steps[: place + 1]]
        for other, statistics in known:
            if len(other) == len(recipe) and all(a is b for a, b in zip(other, recipe, strict=True)):
                return statistics
        data = self.setting.training_data() if self.setting.training_data else self.training_source
        if data is None:
            if step.statistics:  # a training Loader has measured them
                return step.statistics
            raise ValueError(
                f"{step} has no `mean` and `std`, and there is no training data to measure them on. Give both, "
                "or set `train`; without a DataModule, make the training Loader with this same transform first."
            )
        statistics = self._measure(adapted(data), self.resolve(steps[:place]), step)
        known.append((recipe, statistics))
        return statistics

    def _measure(self, data: Any, earlier: list[Any], step: Normalize) -> Statistics:
        if not isinstance(data, Dataset):
            raise ValueError(f"{step} cannot measure an iterable dataset without using it up. Give `mean` and `std`.")
        names = ("sample_transform", "collate_fn", "num_workers", "num_threads", "memory_limit", "timeout")
        options = Options(
            batch_size=_MEASURED_TOGETHER,
            seed=0,
            backend="torch",
            transform=earlier,
            **{name: getattr(self.options, name) for name in names},
        )
        setting = Setting(ranks_on_node=self.setting.ranks_on_node)
        feed = IndexedFeed(thinned(data, step.max_samples), options, False, 0, 1, setting)
        feed.finisher.reduce = moments_of(step)
        with contextlib.closing(feed.batches(setting.progress.begin(), Counter())) as batches:
            return combined(step, (moments for moments, _ in batches))
