"""Finding the `Normalize` steps of a list of transforms that need statistics, and giving them those."""

import copy
from typing import Any

from batchloom.transforms import DecodeImage, Normalize, RandomResizedCrop, Resize, Scale, SubtractMean
from batchloom.transforms.base import Transform
from batchloom.transforms.values import Statistics


def is_unmeasured(step: Any) -> bool:
    """Whether this is a `Normalize` that was given no `mean` and `std`, so that they must be measured."""
    return isinstance(step, Normalize) and step.mean is None


def training_counterpart(steps: list[Any], index: int, training_steps: list[Any]) -> int | None:
    """The index of the training `Normalize` that sees the same values as `steps[index]`, if there is one.

    Crops and the like may differ between the two lists. What rescales the values may not.
    """
    fields = set(steps[index].fields)
    rescalings = _rescalings(steps[: index + 1], fields)
    for training_index, step in enumerate(training_steps):
        if is_unmeasured(step) and _rescalings(training_steps[: training_index + 1], fields) == rescalings:
            return training_index
    return None


def _rescalings(steps: list[Any], fields: set[Any]) -> list[str]:
    """A description of each step that changes the scale of one of these fields."""
    rescaling_steps = [step for step in steps if isinstance(step, Normalize | Scale | SubtractMean)]
    return [repr(step) for step in rescaling_steps if fields.intersection(step.fields)]


def copy_steps(steps: list[Any], statistics: dict[int, Statistics], old_defaults: bool) -> list[Any]:
    """The steps for a source to keep, with `statistics` given to the steps at their indices.

    Built-in transforms are copied and checked again, so that a change to the originals waits for the next pass.
    """
    copies = []
    class_fields: list[Any] = []
    for index, step in enumerate(steps):
        is_built_in = isinstance(step, Transform) and type(step).__module__.startswith("batchloom.")
        if is_built_in or index in statistics:
            step = copy.copy(step)
            step.__post_init__()
        if index in statistics:
            step.statistics = statistics[index]
        if isinstance(step, Transform):
            step._old_defaults = old_defaults
        if isinstance(step, DecodeImage) and step.mode == "P":
            class_fields += step.fields
        if isinstance(step, Resize | RandomResizedCrop):
            step._class_fields = tuple(class_fields)
        copies.append(step)
    return copies
