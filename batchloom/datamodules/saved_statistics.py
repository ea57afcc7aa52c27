"""Saving the means and deviations that `Normalize` has measured in a checkpoint, and using them after a load.

With them, a checkpoint can be evaluated without its training data.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from batchloom.loading.statistics.normalize_steps import is_unmeasured
from batchloom.transforms import Normalize, Scale, SubtractMean
from batchloom.transforms.base import Key
from batchloom.transforms.values import Statistics

STATE_KEY = "batchloom_normalize"

# As a checkpoint has them: a list of means and a list of deviations for each `_label`.
_StatisticsByLabel = dict[str, list[list[float]]]


class SavedStatistics:
    """The statistics that a DataModule's loaders last used, and those that it has loaded from a checkpoint.

    Both are kept for each of two chains of transforms, training's and evaluation's, since an `eval_transform` may
    have a `Normalize` of its own. In the methods, `steps` are the transforms of the chain that `training` chooses.
    """

    def __init__(self) -> None:
        self._used: dict[str, _StatisticsByLabel] = {}
        self._loaded: dict[str, _StatisticsByLabel] = {}
        self._training_inputs_at_load: Any = None
        self.is_awaited = False  # whether a checkpoint is about to be loaded

    def state_dict(self) -> dict[str, Any]:
        """The entries to add to the DataModule's state. There are none if nothing has been measured."""
        chains = {name: dict(by_label) for name, by_label in self._latest().items() if by_label}
        return {STATE_KEY: chains} if chains else {}

    def _latest(self) -> dict[str, _StatisticsByLabel]:
        return self._loaded | self._used

    def load(self, state: Mapping[str, Any], training_inputs: Any) -> None:
        """Use the statistics in `state` for as long as `train` has the inputs in this snapshot."""
        self._used = {}
        self._loaded = dict(state.get(STATE_KEY, {}))
        self._training_inputs_at_load = training_inputs

    def clear(self) -> None:
        self.load({}, None)

    @contextlib.contextmanager
    def awaiting_checkpoint(self, awaits: bool) -> Iterator[None]:
        """If `awaits`, loaders made in this block measure nothing, since a checkpoint is about to be loaded."""
        self.is_awaited = awaits
        try:
            yield
        finally:
            self.is_awaited = False

    def record(self, training: bool, steps: list[Any], statistics: dict[int, Statistics]) -> None:
        """Note, for the next checkpoint, the statistics that a loader uses. They are by index in `steps`."""
        if self.is_awaited:
            return

        by_label = {}
        for index, step_statistics in statistics.items():
            for key, (mean, std) in step_statistics.items():
                by_label[_label(steps, index, key)] = [list(mean), list(std)]
        self._used[_chain_name(training)] = by_label

    def covers(self, steps: list[Any]) -> bool:
        """Whether a checkpoint saved now would have statistics for each `Normalize` that needs them."""
        saved_labels: set[str] = set()
        for by_label in self._latest().values():
            saved_labels.update(by_label)

        for index in _unmeasured_indices(steps):
            for key in steps[index].fields:
                if _label(steps, index, key) not in saved_labels:
                    return False
        return True

    def recall(
        self, training: bool, steps: list[Any], snapshot_training_inputs: Callable[[], Any]
    ) -> dict[int, Statistics] | None:
        """The loaded statistics for each `Normalize` that has none of its own, by its index in `steps`.

        They are also set as that step's `statistics`. None means that the caller must measure them.
        """
        unmeasured = _unmeasured_indices(steps)
        if self.is_awaited:
            return {index: {} for index in unmeasured}  # placeholders: no batch is read before the load
        if not unmeasured or not self._loaded:
            return None

        if snapshot_training_inputs() != self._training_inputs_at_load:
            self._loaded = {}  # training data that is assigned after the load is measured as usual
            return None

        statistics = self._look_up(training, steps)
        if statistics is None:
            warnings.warn(
                "The transforms differ from those that the checkpoint has Normalize's numbers for, so these are "
                "measured on `train` as it now is.",
                stacklevel=2,
            )
            return None

        for index, step_statistics in statistics.items():
            steps[index].statistics = step_statistics
        return statistics

    def _look_up(self, training: bool, steps: list[Any]) -> dict[int, Statistics] | None:
        """None unless the checkpoint has all that are needed. Those of the other chain serve where it lacks some."""
        own_chain = self._loaded.get(_chain_name(training), {})
        other_chain = self._loaded.get(_chain_name(not training), {})
        by_label = other_chain | own_chain

        statistics: dict[int, Statistics] = {}
        for index in _unmeasured_indices(steps):
            statistics[index] = {}
            for key in steps[index].fields:
                label = _label(steps, index, key)
                if label not in by_label:
                    return None
                mean, std = by_label[label]
                statistics[index][key] = (mean, std)
        return statistics


def _unmeasured_indices(steps: list[Any]) -> list[int]:
    return [index for index, step in enumerate(steps) if is_unmeasured(step)]


def _chain_name(training: bool) -> str:
    return "training" if training else "evaluation"


def _label(steps: list[Any], index: int, key: Key) -> str:
    """The name in a checkpoint of the statistics that `steps[index]` has for the field `key`.

    It lists the transforms that set the field's units, as in "'x' Scale(0.5) Normalize". It has no path and no other
    field in it, since new data may lack those.
    """
    words = [repr(key)]
    for step in steps[: index + 1]:
        if isinstance(step, Scale) and key in step.fields:
            words.append(f"Scale({step.factor})")
        elif isinstance(step, SubtractMean) and key in step.fields:
            words.append("SubtractMean")
        elif isinstance(step, Normalize) and key in step.fields:
            words.append("Normalize")
    return " ".join(words)
