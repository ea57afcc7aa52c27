"""What `Normalize` has measured, on its way into a checkpoint and out of one."""

from collections.abc import Mapping
from typing import Any

from batchloom.loading.statistics.normalize_steps import is_unmeasured
from batchloom.transforms import Normalize, Scale, SubtractMean
from batchloom.transforms.base import Key
from batchloom.transforms.values import Statistics

STATE_KEY = "batchloom_normalize"

_Numbers = dict[str, list[list[float]]]  # the means and deviations, by `_label`


def _label(steps: list[Any], place: int, key: Key) -> str:
    """Names a field and the units that it is in. It holds no path, and no other field, which new data may lack."""
    words = [repr(key)]
    for step in steps[: place + 1]:
        if isinstance(step, Scale) and key in step.fields:
            words.append(f"Scale({step.factor})")
        elif isinstance(step, SubtractMean) and key in step.fields:
            words.append("SubtractMean")
        elif isinstance(step, Normalize) and key in step.fields:
            words.append("Normalize")
    return " ".join(words)


def _chain_name(training: bool) -> str:
    return "training" if training else "evaluation"


def state_in(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    """Lightning files a DataModule's state under the class's name, and another class may be reading it."""
    return next((value for value in checkpoint.values() if isinstance(value, Mapping) and STATE_KEY in value), {})


class SavedStatistics:
    """Knows the numbers that loaders have last used, and those of a checkpoint, which then replace measuring."""

    def __init__(self) -> None:
        self.awaited = False  # whether the Trainer is about to load a checkpoint, so that measuring would be in vain
        self._used: dict[str, _Numbers] = {}  # by chain, since that of evaluation may measure for itself
        self._loaded: dict[str, _Numbers] = {}
        self._loaded_for: Any = None

    def state(self) -> dict[str, Any]:
        chains = {name: dict(numbers) for name, numbers in (self._loaded | self._used).items() if numbers}
        return {STATE_KEY: chains} if chains else {}

    def load(self, state: Mapping[str, Any], training_inputs: Any) -> None:
        self._used = {}
        self._loaded = dict(state.get(STATE_KEY, {}))
        self._loaded_for = training_inputs

    def forget(self) -> None:
        self.load({}, None)

    @property
    def loaded(self) -> bool:
        return bool(self._loaded)

    def drop_unless_for(self, training_inputs: Any) -> None:
        """Training data that is assigned after the load is measured as usual."""
        if training_inputs != self._loaded_for:
            self._loaded = {}

    def note(self, training: bool, steps: list[Any], statistics: dict[int, Statistics]) -> None:
        self._used[_chain_name(training)] = {
            _label(steps, place, key): [list(mean), list(std)]
            for place, of_step in statistics.items()
            for key, (mean, std) in of_step.items()
        }

    def covers(self, steps: list[Any]) -> bool:
        """Whether a checkpoint saved now would have numbers for all of these."""
        known = {label for numbers in (self._loaded | self._used).values() for label in numbers}
        unmeasured = [(place, step) for place, step in enumerate(steps) if is_unmeasured(step)]
        return all(_label(steps, place, key) in known for place, step in unmeasured for key in step.fields)

    def recall(self, training: bool, steps: list[Any]) -> dict[int, Statistics] | None:
        """By the place of each `Normalize` without numbers of its own. None unless the checkpoint has them all."""
        known = self._loaded.get(_chain_name(not training), {}) | self._loaded.get(_chain_name(training), {})
        statistics: dict[int, Statistics] = {place: {} for place, step in enumerate(steps) if is_unmeasured(step)}
        for place, of_step in statistics.items():
            for key in steps[place].fields:
                numbers = known.get(_label(steps, place, key))
                if numbers is None:
                    return None
                of_step[key] = (numbers[0], numbers[1])
        return statistics
