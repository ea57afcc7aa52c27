"""The numbers of each `Normalize` that has no `mean` and `std`: measuring them, and keeping them while they hold."""

import contextlib
import warnings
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
from batchloom.loading.open_data import OpenData
from batchloom.loading.options import Options
from batchloom.loading.run_config import RunConfig, TrainerContext
from batchloom.loading.snapshot import Derived, attribute_spec
from batchloom.sampling.runs import Runs
from batchloom.transforms import Normalize
from batchloom.transforms.base import Transform
from batchloom.transforms.chain import Chain
from batchloom.transforms.statistics.channels import set_channels
from batchloom.transforms.statistics.moments import batch_moments, combine_moments
from batchloom.transforms.statistics.real_values import with_gaps_marked
from batchloom.transforms.statistics.steps import copy_steps, label_of, training_counterpart, unmeasured
from batchloom.transforms.values import Statistics

_MEASURING_BATCH_SIZE = 64  # fixed, so that the last bits of a sum do not depend on the user's batch size
_MOST_RUNS = 1000  # of consecutive samples, so that a few samples do not decode all of a compressed file
_MOST_CHANNELS_LOGGED = 8  # with more, the log line shows only the first few and the last few

# The options that measuring takes over from the loader.
_READING_OPTIONS = (
    "sample_transform",
    "collate_fn",
    "ragged",
    "num_workers",
    "num_threads",
    "memory_limit",
    "timeout",
    "max_damaged",
)


@dataclass
class Measurer:
    """Measures for one loader. Every rank reads the same samples in the same order, so none need communicate.

    Attributes:
        training_data: Gives the data to measure on, or None. It is called only if there is something to measure, since
            it may open files.
    """

    training_data: Callable[[], OpenData | None]
    options: Options
    trainer_context: TrainerContext
    log_once: LogOnce

    def spec(self, data: OpenData, steps: list[Any]) -> dict[str, Any]:
        """All that a measurement for the last of the steps depends on."""
        pipeline = [self.options.sample_transform, self.options.collate_fn, *steps]
        spec: dict[str, Any] = {"data": data.token, "pipeline": pipeline}
        users_objects = [part for part in pipeline if not isinstance(part, Transform)]
        for number, part in enumerate([*users_objects, users_dataset(data.dataset)]):
            spec |= {f"{number}.{name}": value for name, value in attribute_spec(part).items()}
        return spec

    def measure(self, dataset: Any, steps: list[Any], earlier_statistics: dict[int, Statistics]) -> Statistics:
        """Read the dataset through all steps but the last, and measure what would reach that one."""
        steps = copy_steps(steps, earlier_statistics, self.trainer_context.old_defaults)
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
        source.sample_stage.maker.precedes_transforms = True
        batches = source.batches(EpochPass(Cursor()), totals=Counter())
        batches = source.batch_stage.deliver(batches, source.runs_users_code, data.workers)
        try:
            with contextlib.closing(batches):
                statistics = combine_moments(normalize, (moments for moments, _ in batches))
        finally:
            data.release()

        for key, (mean, std) in statistics.items():
            numbers = f"mean={_as_text(mean)}, std={_as_text(std)}"
            self.log_once(f"Normalize measured {key!r} on the training data: {numbers}")
        return statistics

    def _measuring_config(self, steps: list[Any]) -> RunConfig:
        """An evaluation on the host by a single rank, which is the same whatever the run's seed and ranks."""
        reading_options = {name: getattr(self.options, name) for name in _READING_OPTIONS}
        reading_options["eval_sample_transform"] = self.options.sample_transform  # which may then draw
        options = Options(batch_size=_MEASURING_BATCH_SIZE, seed=0, backend="torch", transform=steps, **reading_options)
        trainer_context = TrainerContext(ranks_on_node=self.trainer_context.ranks_on_node)
        return RunConfig.resolve(options, trainer_context, training=False, rank=0, world_size=1)


class _Measurement(Derived[Statistics]):
    """What one `Normalize` has measured last. Loaders without training data hold it too, and so follow it."""

    def __init__(self, statistics: Statistics | None = None) -> None:
        super().__init__(statistics)
        self._names: list[str] = []

    def update(self, spec_now: Callable[[], dict[str, Any]], measure: Callable[[], Statistics]) -> Statistics:
        """The statistics, which are measured unless the last ones still hold."""
        spec = spec_now()
        if self.value is not None and self.holds({name: spec.get(name) for name in self._names}):
            return self.value

        self.expire()
        before: Derived[None] = Derived(spec=spec)
        self.value = measure()

        # What changed while measuring is an object's own bookkeeping, such as a count of its calls.
        bookkeeping = set(before.changes(spec_now())) - {"pipeline"}
        self._names = [name for name in spec if name not in bookkeeping]
        self.accept({name: spec[name] for name in self._names})
        return self.value


# How a loader without training data finds the measurement that has last set a transform's `statistics`.
_latest: weakref.WeakKeyDictionary[Normalize, weakref.ref[_Measurement]] = weakref.WeakKeyDictionary()


class KnownStatistics:
    """The home of the numbers. A Loader has its own, and a DataModule has one for all of its loaders.

    Attributes:
        saved: The numbers in use, as a checkpoint holds them. "training" and "evaluation" each have their own, since an
            `eval_transform` may have its own `Normalize`. Under each `label_of` are the means and the deviations.
        is_loaded: Whether `saved` came from a checkpoint. Its numbers are then used in place of measuring.
        is_awaited: Whether a checkpoint is about to be loaded, so that nothing is measured.
    """

    def __init__(self) -> None:
        self.load({})
        self.forget_measurements()
        self.is_awaited = False

    def load(self, saved: dict[str, dict[str, Any]]) -> None:
        self.saved = {chain: dict(by_label) for chain, by_label in saved.items()}
        self.is_loaded = bool(saved)

    def forget_measurements(self) -> None:
        self._measured: dict[Normalize, _Measurement] = {}  # by the transform that measures
        self._used: dict[Normalize, _Measurement] = {}  # by each transform that has the numbers
        self._published: dict[Normalize, Statistics] = {}  # what was last set as its `statistics`

    def covers(self, steps: list[Any]) -> bool:
        """Whether a checkpoint saved now would have all numbers that these transforms need."""
        return self._look_up(steps, "evaluation") is not None

    def for_steps(self, steps: list[Any], training: bool, measurer: Measurer) -> dict[int, Statistics]:
        """The statistics of each step that needs them, by its index. They are also set as its `statistics`."""
        if self.is_awaited:
            return {index: {} for index in unmeasured(steps)}  # placeholders: no batch is read before the load

        chain = "training" if training else "evaluation"
        statistics = self._look_up(steps, chain) if self.is_loaded else None
        if statistics is not None:
            for index, numbers in statistics.items():
                steps[index].statistics = numbers
        else:
            if self.is_loaded:
                warnings.warn(
                    "The transforms differ from those that the checkpoint has Normalize's numbers for, so these are "
                    "measured on `train` as it now is.",
                    stacklevel=2,
                )
            statistics = self._measure_all(steps, measurer)

        by_label = self.saved.get(chain, {}) if self.is_loaded else {}
        for index, numbers in statistics.items():
            by_label |= {label_of(steps, index, key): [list(mean), list(std)] for key, (mean, std) in numbers.items()}
        self.saved[chain] = by_label
        return statistics

    def _look_up(self, steps: list[Any], chain: str) -> dict[int, Statistics] | None:
        """None unless `saved` has all that are needed. Those of the other chain serve where it lacks some."""
        by_label = self.saved.get("training", {}) | self.saved.get("evaluation", {}) | self.saved.get(chain, {})
        try:
            return {
                index: {key: tuple(by_label[label_of(steps, index, key)]) for key in steps[index].fields}
                for index in unmeasured(steps)
            }
        except KeyError:
            return None

    def _measure_all(self, steps: list[Any], measurer: Measurer) -> dict[int, Statistics]:
        return {index: self._measure_last(steps[: index + 1], measurer) for index in unmeasured(steps)}

    def _measure_last(self, steps: list[Any], measurer: Measurer) -> Statistics:
        normalize = steps[-1]
        data = measurer.training_data()
        if data is None:
            return self._follow(normalize)

        steps = training_counterpart(steps, Chain(measurer.options.transform).steps)
        measurement = self._measured.setdefault(steps[-1], _Measurement())
        statistics = measurement.update(
            partial(measurer.spec, data, steps),
            lambda: measurer.measure(data.dataset, steps, self._measure_all(steps[:-1], measurer)),
        )
        if self._published.get(normalize) is not statistics:  # once, since another Loader may share the transform
            self._published[normalize] = statistics
            normalize.statistics = statistics
            _latest[normalize] = weakref.ref(measurement)
        self._used[normalize] = measurement
        return statistics

    def _follow(self, normalize: Normalize) -> Statistics:
        """Without training data: the statistics that the transform has got from elsewhere."""
        if normalize not in self._used:
            if not normalize.statistics:
                raise ValueError(
                    f"{normalize} has no `mean` and `std`, and there is no training data to measure them on. Give "
                    "both, or set `train`; without a DataModule, make the training Loader with this same transform "
                    "first."
                )
            latest = _latest[normalize]() if normalize in _latest else None
            if latest is None or latest.value is not normalize.statistics:  # no training Loader set them
                latest = _Measurement(normalize.statistics)
            self._used[normalize] = latest
        return self._used[normalize].value or {}


def _spread_subset(dataset: Dataset, max_samples: int | None) -> Dataset:
    """At most `max_samples` samples, in runs that are spread evenly over the data."""
    if max_samples is None or len(dataset) <= max_samples:
        return dataset
    run_count = min(_MOST_RUNS, max_samples)
    starts = np.arange(run_count) * len(dataset) // run_count
    lengths = np.full(run_count, max_samples // run_count)
    return Subset(dataset, Runs(starts, lengths), dataset.identity)


def _as_text(values: list[Any]) -> str:
    return np.array2string(np.ravel(values), separator=", ", threshold=_MOST_CHANNELS_LOGGED)
