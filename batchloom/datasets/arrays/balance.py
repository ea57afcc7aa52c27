"""The class of each sample, for `balance` to draw the classes equally often."""

import numpy as np

from batchloom.datasets.arrays.sample_field import SampleField
from batchloom.datasets.arrays.timeline import SamplePositions
from batchloom.datasets.collation import as_text
from batchloom.ranges import Ints
from batchloom.reading.conversion import MISSING_CODE
from batchloom.sizes import MIB
from batchloom.storage.store import Store

MAX_BALANCED = 2**30  # each sample's class is kept in memory
_PIECE_BYTES = 16 * MIB  # labels are read a piece at a time, since one-hot rows are far larger than their classes


def read_labels(field: SampleField, positions: SamplePositions) -> np.ndarray:
    """Read the label of each of these samples, which must be in order."""
    if field.is_cut:
        raise ValueError(f"balance={field.key!r} needs one class for each volume, but `patch` cuts that field.")

    stored = field.stack.main
    chunk_rows = int(stored.grain.max())
    chunk_bytes = max(1, chunk_rows * stored.row_bytes)
    piece_rows = chunk_rows * max(1, _PIECE_BYTES // chunk_bytes)

    rows = positions.steps if field.per_step else positions.rows
    piece_starts = np.flatnonzero(np.diff(rows // piece_rows)) + 1

    labels = []
    with Store() as store:
        for steps in np.split(positions.steps, piece_starts):
            values = field.read_first_steps(SamplePositions(positions.timeline, steps), store)
            labels.append(as_labels(field.key, values))
    return np.concatenate(labels)


def as_labels(key: str, values: np.ndarray) -> np.ndarray:
    """One whole number or string for each row of `values`. A one-hot row gives the index of its 1."""
    rows = values.reshape(len(values), -1)
    if _is_one_hot(rows):
        return rows.argmax(axis=1)

    if rows.shape[1] == 1:
        column = rows[:, 0]
        if column.dtype.kind in "biuSU" or _are_whole_floats(column):
            return column
        if isinstance(column[0], str | bytes):
            return np.array([as_text(value) for value in column])
    raise ValueError(f"balance={key!r} needs one class for each sample: a whole number, a string or a one-hot row.")


def classes_of(key: str, labels: np.ndarray, are_codes: bool) -> Ints:
    """Number the distinct labels from 0. If they are codes of categories, a missing one has no class and gets -1."""
    is_present = labels != MISSING_CODE if are_codes else np.ones(len(labels), bool)
    if not is_present.any():
        raise ValueError(f"balance={key!r} has no classes: its category is missing in every sample.")

    _, numbers = np.unique(labels[is_present], return_inverse=True)
    classes = np.full(len(labels), MISSING_CODE, np.int64)
    classes[is_present] = numbers
    return classes


def _is_one_hot(rows: np.ndarray) -> bool:
    if rows.shape[1] <= 1 or rows.dtype.kind not in "biuf":
        return False
    each_has_a_one = (rows == 1).any(axis=1).all()
    return bool(each_has_a_one and np.count_nonzero(rows) == len(rows))


def _are_whole_floats(values: np.ndarray) -> bool:
    return bool(values.dtype.kind == "f" and np.isfinite(values).all() and not (values % 1).any())
