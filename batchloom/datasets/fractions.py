"""Dividing a dataset into the fractions that are held out for validation and test, and the rest for training."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from batchloom.datasets.arrays import ArrayDataset
from batchloom.datasets.base import Dataset
from batchloom.datasets.patches import hold_out_sections
from batchloom.datasets.provenance import without_held_out_copies
from batchloom.errors import check_choice
from batchloom.released import old_defaults
from batchloom.sampling.runs import Runs
from batchloom.sampling.splits import hold_out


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

    units = None if split_by == "row" else whole.units(split_by)
    parts = hold_out(whole.layout, fractions, seed, units)
    reach_first = 0
    if isinstance(whole, ArrayDataset):
        reach_first = whole._reach.first
        if units is not None and not old_defaults():
            parts = whole._within_their_units(parts, split_by)
    parts = without_held_out_copies(whole, parts, reach_first)
    return {split: SplitSamples(whole, samples) for split, samples in parts.items()}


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
