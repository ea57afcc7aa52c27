"""Finding the `Normalize` steps of a chain of transforms that need statistics."""

from typing import Any

from batchloom.transforms import Normalize, Scale, SubtractMean


def is_unmeasured(step: Any) -> bool:
    return isinstance(step, Normalize) and step.mean is None


def counterpart(steps: list[Any], place: int, training_steps: list[Any]) -> int | None:
    """The place of the training Normalize that measures the same values, whatever crops come before each."""

    def units(chain: list[Any], stop: int) -> list[str]:
        fields = set(steps[place].fields)
        changing = (step for step in chain[: stop + 1] if isinstance(step, Normalize | Scale | SubtractMean))
        return [repr(step) for step in changing if fields.intersection(step.fields)]

    places = (at for at, step in enumerate(training_steps) if is_unmeasured(step))
    return next((at for at in places if units(training_steps, at) == units(steps, place)), None)
