"""Finding rows that two slices of a user's array share. A slice is another object, so identities do not tell."""

import itertools
from typing import NamedTuple, cast

import numpy as np

from batchloom.datasets.base import StoredSteps
from batchloom.formats.objects import MemoryArray, ObjectArray
from batchloom.reading import engine
from batchloom.sampling.runs import Runs
from batchloom.storage.store import Store

_MOST_PAIRS = 1024  # of arrays, as each costs some reads
_ROWS_COMPARED = 8  # of those that have the same coordinate in two arrays


class _Used(NamedTuple):
    """An array whose rows lie along `axis`, and are the dataset's from `first` on."""

    array: ObjectArray
    axis: int
    first: int
    steps: Runs  # the dataset's rows that its samples are made from

    def rows(self) -> np.ndarray:
        return np.flatnonzero(np.diff(self.steps.below(self.first + np.arange(self.array.shape[self.axis] + 1))))

    def is_whole(self) -> bool:
        count = self.array.shape[self.axis]
        return np.diff(self.steps.below([self.first, self.first + count])).item() == count

    def read(self, row: int, store: Store) -> np.ndarray:
        box = list(self.array.whole)
        box[self.axis] = slice(row, row + 1)
        return engine.read(self.array, tuple(box), store)


def shared_object(one: StoredSteps, other: StoredSteps) -> ObjectArray | None:
    """One of the `arrays` of `other` that is known to have rows of `one`."""
    for own, others in itertools.islice(itertools.product(_objects_in(one), _objects_in(other)), _MOST_PAIRS):
        if _share_memory(own, others) or _have_equal_labelled_rows(own, others):
            return others.array
    return None


def _objects_in(stored: StoredSteps) -> list[_Used]:
    return [
        _Used(cast(ObjectArray, field.arrays[number]), field.axes[0], field.edges.item(number), stored.steps)
        for field in stored.fields
        if len(field.axes) == 1
        for number in np.flatnonzero(field.arrays.column(lambda array: isinstance(array, ObjectArray), bool)).tolist()
    ]


def _share_memory(one: _Used, other: _Used) -> bool:
    """For views that `borrowed_rows` cannot compare, such as `x[::2]` and `x[:100]`."""
    if not (isinstance(one.array, MemoryArray) and isinstance(other.array, MemoryArray)):
        return False
    own, others = one.array.values, other.array.values
    if one.axis == other.axis == 0 and own.strides[0] == others.strides[0] >= 0:
        return False
    return one.is_whole() and other.is_whole() and np.shares_memory(own, others)


def _have_equal_labelled_rows(one: _Used, other: _Used) -> bool:
    """Coordinates alone do not tell: two regions, or two members of an ensemble, have the same times."""
    own, others = (each.array.coordinates.get(each.axis) for each in (one, other))
    if own is None or others is None or any(each.array.dtype.kind not in "biufc" for each in (one, other)):
        return False
    own_rows, other_rows = one.rows(), other.rows()
    try:
        _, in_own, in_other = np.intersect1d(own[own_rows], others[other_rows], return_indices=True)
    except TypeError:  # such as dates and numbers
        return False

    shared = np.column_stack([own_rows[in_own], other_rows[in_other]])
    values = set()
    with Store() as store:
        for own_row, other_row in shared[:: 1 + len(shared) // _ROWS_COMPARED].tolist():
            row = one.read(own_row, store)
            if not np.array_equal(row, other.read(other_row, store), equal_nan=True):
                return False
            values.update(np.unique(np.nan_to_num(row))[:2].tolist())
    return len(values) > 1  # blank rows are equal by chance
