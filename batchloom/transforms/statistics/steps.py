"""The `Normalize` steps in a list of transforms: which need statistics, what those are called, and giving them."""

import copy
from typing import Any

from batchloom.transforms import DecodeImage, Normalize, RandomResizedCrop, Resize, Scale, SubtractMean
from batchloom.transforms.base import Key, Transform
from batchloom.transforms.values import Statistics


def unmeasured(steps: list[Any]) -> list[int]:
    """The index of each `Normalize` that was given no `mean` and `std`, so that they must be measured."""
    return [index for index, step in enumerate(steps) if isinstance(step, Normalize) and step.mean is None]


def label_of(steps: list[Any], index: int, key: Key) -> str:
    """The name in a checkpoint of the statistics that `steps[index]` has for the field `key`.

    It lists the transforms that set the field's units, as in "'x' Scale(0.5) Normalize". It has no path and no other
    field in it, since new data may lack those.
    """
    words = [repr(key)]
    for step in _rescaling(steps[: index + 1], {key}):
        if isinstance(step, Scale):
            words.append(f"Scale({step.factor})")
        else:
            words.append("Normalize" if isinstance(step, Normalize) else "SubtractMean")
    return " ".join(words)


def training_counterpart(steps: list[Any], training_steps: list[Any]) -> list[Any]:
    """The training steps up to a `Normalize` that sees the same values as the last of `steps`, or else `steps`.

    Crops and the like may differ between the two lists. What rescales the values may not.
    """
    fields = set(steps[-1].fields)
    for index in unmeasured(training_steps):
        candidate = training_steps[: index + 1]
        if repr(_rescaling(candidate, fields)) == repr(_rescaling(steps, fields)):
            return candidate
    return steps


def _rescaling(steps: list[Any], fields: set[Any]) -> list[Any]:
    """The steps that change the scale of one of these fields."""
    return [step for step in steps if isinstance(step, Normalize | Scale | SubtractMean) and fields & set(step.fields)]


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
