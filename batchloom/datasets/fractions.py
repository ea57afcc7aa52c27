"""Dividing a dataset into the fractions that are held out for validation and test, and the rest for training."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from batchloom.datasets.arrays import ArrayDataset
from batchloom.datasets.base import Dataset, LaidOutDataset
from batchloom.datasets.patches import hold_out_sections
from batchloom.datasets.provenance import whole_of, without_held_out_copies
from batchloom.datasets.wrappers import TorchDataset
from batchloom.errors import MissingField, check_choice, listed
from batchloom.released import old_defaults
from batchloom.sampling.runs import Runs
from batchloom.sampling.splits import SplitUnits, hold_out


class SplitSamples(NamedTuple):
    """One split: a dataset, and those of its samples that belong to the split."""

    dataset: Dataset
    samples: Runs


def check_split_by(split_by: Any) -> None:
    if not isinstance(split_by, Mapping):
        check_choice("split_by", split_by, ("row", "group", "file"))
    elif list(split_by) != ["field"] or not isinstance(split_by["field"], str):
        raise ValueError(f"split_by={split_by!r} is not valid. Name a field, like {{'field': 'obs/donor'}}.")


def divide(whole: Dataset, fractions: Mapping[str, float], seed: int, split_by: Any) -> dict[str, SplitSamples]:
    """Hold out the fraction of each split in `fractions`, and give the rest to "train"."""
    if isinstance(whole, ArrayDataset) and whole.patches is not None:
        return _divide_volumes(whole, fractions, seed, split_by)

    units = _units_of(whole, split_by)
    parts = hold_out(whole.layout, fractions, seed, units)
    reach_first = 0
    if isinstance(whole, ArrayDataset):
        reach_first = whole._reach.first
        if units is not None and not old_defaults():
            parts = whole._units.kept_apart(parts, split_by)
    parts = without_held_out_copies(whole, parts, reach_first)
    return {split: SplitSamples(whole, samples) for split, samples in parts.items()}


def _units_of(whole: Dataset, split_by: Any) -> SplitUnits | None:
    knows_units = type(whole).units is not Dataset.units
    if split_by == "row":
        arrays = whole_of(whole)
        has_episodes = isinstance(arrays, ArrayDataset) and arrays._units.episode_edges is not None
        return whole.units("row") if has_episodes and knows_units else None
    if isinstance(split_by, Mapping) and not knows_units and is_users_own(whole):
        _, classes = np.unique(values_in_samples(whole, split_by["field"]), return_inverse=True)
        starts = np.flatnonzero(np.diff(classes, prepend=-1))
        return SplitUnits(np.append(starts, len(classes)), classes[starts])
    return whole.units(split_by)


def is_users_own(dataset: Any) -> bool:
    """Whether it can be indexed, and is none of the built-in datasets."""
    is_indexed = hasattr(dataset, "__len__") and (hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__"))
    return is_indexed and (isinstance(dataset, TorchDataset) or not isinstance(dataset, LaidOutDataset))


def values_in_samples(dataset: Any, name: str) -> list[Any]:
    """What each sample of a user's own dataset has under a key. In tuples, the name is a position."""
    dataset = dataset.dataset if isinstance(dataset, TorchDataset) else dataset
    if name in (getattr(dataset, "column_names", None) or ()):  # Hugging Face's datasets read a column by itself
        values = dataset.with_format(None)[name][:]
    else:
        values = (_value_in(sample, name) for sample in _samples_of(dataset))

    singles = []
    for value in map(np.asarray, values):
        if value.size != 1 or value.dtype.kind not in "biufSU":
            raise ValueError(f"`split_by` needs one number or text for each sample, but {name!r} is {value!r:.100}.")
        singles.append(value.item())
    return singles


def _samples_of(dataset: Any) -> Iterator[Any]:
    if hasattr(dataset, "__getitem__"):
        return map(dataset.__getitem__, range(len(dataset)))
    return (dataset.__getitems__([index])[0] for index in range(len(dataset)))


def _value_in(sample: Any, name: str) -> Any:
    if isinstance(sample, Mapping) and name in sample:
        return sample[name]
    if isinstance(sample, tuple | list) and name.isdecimal() and int(name) < len(sample):
        return sample[int(name)]
    if not isinstance(sample, Mapping) and hasattr(sample, name):
        return getattr(sample, name)
    has = f"the keys {listed(sample)}" if isinstance(sample, Mapping) else "no keys: name a position, like '2'"
    raise MissingField(f"`split_by` names {name!r}, but the dataset's samples have {has}.", field=name)


def _divide_volumes(
    training: ArrayDataset, fractions: Mapping[str, float], seed: int, split_by: Any
) -> dict[str, SplitSamples]:
    """Patches overlap, so whole volumes are held out, or sections if there is only one volume."""
    evaluation = training._for_evaluation()  # it may have a grid of its own
    assert training.patches is not None and evaluation.patches is not None
    datasets = {"train": training} | dict.fromkeys(fractions, evaluation)

    if len(training.patches.volume_shapes) == 1 and split_by == "row":
        parts = hold_out_sections(training.patches, evaluation.patches, fractions)
    else:
        parts = {}
        for split, volumes in divide(training._uncut(), fractions, seed, split_by).items():
            patches = training.patches if split == "train" else evaluation.patches
            parts[split] = patches.of_volumes(volumes.samples)
    return {split: SplitSamples(datasets[split], samples) for split, samples in parts.items()}
