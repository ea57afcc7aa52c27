"""Dividing a dataset into the fractions that are held out, and the rest."""

from collections.abc import Mapping
from typing import Any

from batchloom.datasets.arrays import ArrayDataset
from batchloom.datasets.base import Dataset
from batchloom.datasets.patches import hold_out_slabs
from batchloom.datasets.provenance import without_held_out_copies
from batchloom.errors import check_choice
from batchloom.sampling.runs import Runs
from batchloom.sampling.splits import hold_out

Parts = dict[str, tuple[Dataset, Runs]]  # for each split, a dataset and the samples of it


def check_split_by(split_by: Any) -> None:
    if not isinstance(split_by, Mapping):
        check_choice("split_by", split_by, ("row", "group", "file"))
    elif list(split_by) != ["field"] or not isinstance(split_by["field"], str):
        raise ValueError(f"split_by={split_by!r} is not valid. Name a field, like {{'field': 'obs/donor'}}.")


def divide(whole: Dataset, fractions: Mapping[str, float], seed: int, split_by: Any) -> Parts:
    if isinstance(whole, ArrayDataset) and whole.patches is not None:
        return _divide_volumes(whole, fractions, seed, split_by)
    units = None if split_by == "row" else whole.units(split_by)
    parts = without_held_out_copies(whole, hold_out(whole.layout, fractions, seed, units))
    return {split: (whole, chosen) for split, chosen in parts.items()}


def _divide_volumes(whole: ArrayDataset, fractions: Mapping[str, float], seed: int, split_by: Any) -> Parts:
    """Patches overlap, so whole volumes are held out. Evaluation may have a grid of its own."""
    evaluated = whole._for_evaluation()
    assert whole.patches is not None and evaluated.patches is not None
    if len(whole.patches.volume_shapes) == 1 and split_by == "row":
        chosen = hold_out_slabs(whole.patches, evaluated.patches, fractions)
    else:
        volumes = divide(whole._uncut(), fractions, seed, split_by)
        chosen = {
            split: (whole.patches if split == "train" else evaluated.patches).of_volumes(runs)
            for split, (_, runs) in volumes.items()
        }
    return {split: (whole if split == "train" else evaluated, runs) for split, runs in chosen.items()}
