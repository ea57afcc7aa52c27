"""Arrays of references to other arrays, as MATLAB stores cells and the fields of struct arrays."""

import math
from collections.abc import Sequence

import h5py
import numpy as np

from batchloom.formats.array import Array, Box, within
from batchloom.formats.composed import ComposedArray, Read
from batchloom.formats.dtypes import is_text


class ReferenceArray(ComposedArray):
    """Each element is the array or text that it points to. `targets` describes those, and `element` fits all."""

    method = "references to other arrays"

    def __init__(self, references: Array, targets: np.ndarray, element: np.dtype) -> None:
        shape = references.shape
        stored = element if is_text(element) else h5py.vlen_dtype(element)
        super().__init__(references.file, references.name, shape, stored, (1,) * len(shape))
        self.targets = targets
        self.element = element
        self.encoded = any(target.encoded for target in targets.flat)

    def compose(self, box: Box, read: Read, out: np.ndarray) -> None:
        for place, target in np.ndenumerate(within(self.targets, box)):
            values = read(target, target.whole)
            out[place] = values.item() if is_text(self.element) else np.atleast_1d(values).astype(self.element)


def targets_as_rows(arrays: Sequence[Array], axes: tuple[int, ...]) -> list[Array] | None:
    """The array that each row points to, if every row is a single reference. Such rows are read by plan."""
    rows: list[Array] = []
    for array in arrays:
        references = array.base
        if not isinstance(references, ReferenceArray):
            return None
        if math.prod(array.shape) != math.prod(array.shape[axis] for axis in axes):
            return None
        targets = array.pick(within(references.targets, array.base_box(array.whole)), array.whole)
        rows += np.moveaxis(targets, axes, range(len(axes))).flat
    return rows or None
