"""Putting predictions in an HDF5 dataset, each at its sample's row."""

import h5py
import numpy as np

from batchloom.ranges import Ints
from batchloom.results.spool import Column


class Rows:
    """Samples that differ in shape are padded with zeros, and `<key>_shapes` has the shape that each came in."""

    def __init__(self, group: h5py.Group, key: str, column: Column, count: int) -> None:
        self._is_text = column.dtype == "str"
        dtype = h5py.string_dtype() if self._is_text else np.dtype(column.dtype)
        self._values = group.create_dataset(key, (count, *column.shape), dtype)
        self._shapes = None
        if column.varies:
            self._shapes = group.create_dataset(f"{key}_shapes", (count, len(column.shape)), np.int64)

    def write(self, samples: Ints, values: np.ndarray) -> None:
        if not len(samples):
            return
        rows: slice | Ints = slice(samples[0], samples[-1] + 1)
        if (np.diff(samples) != 1).any():
            rows, firsts = np.unique(samples, return_index=True)  # h5py takes only rising indices
            values = values[firsts]
        if values.size:
            corner = tuple(map(slice, values.shape[1:]))
            self._values[(rows, *corner)] = values.astype(object) if self._is_text else values
        if self._shapes is not None:
            self._shapes[rows] = np.tile(values.shape[1:], (len(values), 1))
