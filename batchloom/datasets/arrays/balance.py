"""The class of each sample, for drawing classes equally often."""

import numpy as np

from batchloom.datasets.arrays.sample_field import SampleField, SamplePositions
from batchloom.datasets.collation import as_text
from batchloom.io.store import Store
from batchloom.ranges import Ints
from batchloom.reading.conversion import MISSING_CODE
from batchloom.sizes import MIB

_PIECE_BYTES = 16 * MIB


def read_labels(reader: SampleField, samples: SamplePositions) -> np.ndarray:
    """The labels of samples that are in order, without holding many one-hot rows at once."""
    if reader.is_cut:
        raise ValueError(f"balance={reader.key!r} needs one class for each volume, but `patch` cuts that field.")
    grain = int(reader.main.grain.max())
    step = grain * max(1, _PIECE_BYTES // max(1, grain * reader.main.row_bytes))
    rows = samples.steps if reader.has_steps else samples.rows
    parts = []
    with Store() as store:
        for steps in np.split(samples.steps, np.flatnonzero(np.diff(rows // step)) + 1):
            parts.append(as_labels(reader.key, reader.first_step(SamplePositions(samples.timeline, steps), store)))
    return np.concatenate(parts)


def classes_of(key: str, labels: np.ndarray, are_codes: bool) -> Ints:
    """The labels numbered from 0. A missing category has no class, and gets -1."""
    present = labels != MISSING_CODE if are_codes else np.ones(len(labels), bool)
    if not present.any():
        raise ValueError(f"balance={key!r} has no classes: its category is missing in every sample.")
    classes = np.full(len(labels), MISSING_CODE, np.int64)
    classes[present] = np.unique(labels[present], return_inverse=True)[1]
    return classes


def as_labels(key: str, values: np.ndarray) -> np.ndarray:
    """One whole number or string for each row."""
    flat, kind = values.reshape(len(values), -1), values.dtype.kind
    if flat.shape[1] > 1 and kind in "biuf" and (flat == 1).any(1).all() and np.count_nonzero(flat) == len(flat):
        return flat.argmax(1)
    if flat.shape[1] == 1:
        if kind in "biuSU" or (kind == "f" and np.isfinite(flat).all() and not (flat % 1).any()):
            return flat[:, 0]
        if isinstance(flat[0, 0], str | bytes):
            return np.array([as_text(value) for value in flat[:, 0]])
    raise ValueError(f"balance={key!r} needs one class for each sample: a whole number, a string or a one-hot row.")
