"""Refusing splits with sources of their own that share rows, or values of the field of `split_by`."""

import contextlib
from typing import Any

from batchloom.datasets.arrays import ArrayDataset
from batchloom.datasets.fractions import is_users_own, values_in_samples
from batchloom.datasets.provenance import read_the_same, shared_array, whole_of
from batchloom.datasets.speech.dataset import SpeechDataset
from batchloom.errors import DataError, MissingField, listed
from batchloom.formats.images import check_no_shared_image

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

    if isinstance(dataset, ArrayDataset) and isinstance(other, ArrayDataset):
        arrays, others = ([form for field in one._fields() for form in field.arrays.forms] for one in (dataset, other))
        check_no_shared_image(arrays, others, both)
    if unit_field is not None and dataset is not other:
        _check_units(dataset, other, unit_field, both)


def _check_units(dataset: Any, other: Any, name: str, both: str) -> None:
    other_values = set(_unit_values(other, name))
    shared = [value for value in dict.fromkeys(_unit_values(dataset, name)) if value in other_values]
    if shared:
        file = dataset.locate(0).file if isinstance(dataset, ArrayDataset) else None
        remedy = "Leave them out of one with `where`" if file else "Leave them out of one"
        raise DataError(
            f"{file or type(dataset).__name__}: `split_by` keeps each value of {name!r} in one split, but "
            f"{listed(shared, _MOST_VALUES_LISTED)} are in both {both}. {remedy}, or change `split_by`.",
            file=file,
            field=name,
        )


def _unit_values(dataset: Any, name: str) -> list[Any]:
    """Empty where the data lacks the field, as new data may."""
    with contextlib.suppress(MissingField):
        if isinstance(dataset, ArrayDataset):
            return dataset._units.fields.runs(name).values
        if is_users_own(dataset):
            return values_in_samples(dataset, name)
    return []


def _check_speech(dataset: SpeechDataset, other: SpeechDataset, both: str) -> None:
    """Noise and rooms may serve all splits."""
    own, others = ({audio.file.identity: audio.file for audio in one._speech_pool.files} for one in (dataset, other))
    shared = [file.path for identity, file in own.items() if identity in others]
    if shared and own.keys() != others.keys():
        raise DataError(f"{shared[0]}: its speech is in both {both}. Remove it from one in the config.", file=shared[0])
