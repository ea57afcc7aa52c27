"""Refusing splits with sources of their own that share rows, or values of the field of `split_by`."""

from typing import Any

from batchloom.datasets.arrays import ArrayDataset
from batchloom.datasets.provenance import read_the_same, shared_array, whole_of
from batchloom.datasets.speech.dataset import SpeechDataset
from batchloom.errors import DataError, listed

_MOST_VALUES_LISTED = 5


def check_disjoint(split: str, dataset: Any, other_split: str, other: Any, unit_field: str | None) -> None:
    """Raise `DataError` unless the two share nothing, or are the very same data, which is taken as meant."""
    dataset, other = whole_of(dataset), whole_of(other)
    both = f"`{other_split}` and `{split}`"
    if isinstance(dataset, SpeechDataset) and isinstance(other, SpeechDataset):
        _check_speech(dataset, other, both)
        return

    array = shared_array(other, dataset)
    if array is not None:
        if read_the_same(dataset, other):
            return
        raise array.error(
            f"it has rows that are in both {both}, so a score would be too good. "
            "Leave them out of one, by its glob or with `rows`, or hold out a fraction"
        )

    if unit_field is not None and isinstance(dataset, ArrayDataset) and isinstance(other, ArrayDataset):
        _check_units(dataset, other, unit_field, both)


def _check_units(dataset: ArrayDataset, other: ArrayDataset, name: str, both: str) -> None:
    own, others = dataset._runs_of_unit_field(name), other._runs_of_unit_field(name)
    if own is None or others is None:
        return
    other_values = set(others.values)
    shared = [value for value in own.values if value in other_values]
    if shared:
        file = dataset.locate(0).file
        raise DataError(
            f"{file}: `split_by` keeps each value of {name!r} in one split, but {listed(shared, _MOST_VALUES_LISTED)} "
            f"are in both {both}. Leave them out of one with `where`, or change `split_by`.",
            file=file,
            field=name,
        )


def _check_speech(dataset: SpeechDataset, other: SpeechDataset, both: str) -> None:
    """Noise and rooms may serve all splits."""
    own, others = ({audio.file.identity: audio.file for audio in one._speech_pool.files} for one in (dataset, other))
    shared = [file.path for identity, file in own.items() if identity in others]
    if shared and own.keys() != others.keys():
        raise DataError(f"{shared[0]}: its speech is in both {both}. Remove it from one in the config.", file=shared[0])
