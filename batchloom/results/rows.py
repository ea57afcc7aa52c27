"""Writing predictions to an HDF5 dataset, each in the row of its sample."""

import h5py
import numpy as np

from batchloom.ranges import Ints
from batchloom.results.spool import OutputSpec


class RowWriter:
    """Writes one key of the predictions to a dataset that has a row for each sample.

    If samples differ in shape, they are padded with zeros, and the dataset `<key>_shapes` has each one's own shape.
    With `shapes_given`, the predictions have that key themselves.
    """

    def __init__(
        self, group: h5py.Group, key: str, spec: OutputSpec, sample_count: int, shapes_given: bool = False
    ) -> None:
        self._is_text = spec.is_text
        dtype = h5py.string_dtype() if spec.is_text else np.dtype(spec.dtype)
        self._values = group.create_dataset(key, (sample_count, *spec.shape), dtype)

        self._shapes = None
        if spec.shape_varies and not shapes_given:
            self._shapes = group.create_dataset(f"{key}_shapes", (sample_count, len(spec.shape)), np.int64)

    def write(self, samples: Ints, values: np.ndarray) -> None:
        """Write one batch. `samples` may be in any order, and a sample that is repeated keeps its first value."""
        if not len(samples):
            return

        rows: slice | Ints
        are_consecutive = (np.diff(samples) == 1).all()
        if are_consecutive:
            rows = slice(samples[0], samples[-1] + 1)
        else:
            # h5py takes only strictly increasing indices.
            rows, first_occurrences = np.unique(samples, return_index=True)
            values = values[first_occurrences]

        sample_shape = values.shape[1:]
        if values.size:
            unpadded = [slice(0, length) for length in sample_shape]
            self._values[rows, *unpadded] = values.astype(object) if self._is_text else values
        if self._shapes is not None:
            self._shapes[rows] = np.tile(sample_shape, (len(values), 1))
