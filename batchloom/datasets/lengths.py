"""The sizes of rows that differ in size, from metadata wherever it has them."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from batchloom.formats.array import Array
from batchloom.formats.dtypes import element_of
from batchloom.formats.hdf5.variable import VariableArray
from batchloom.io.store import Store
from batchloom.ranges import Ints, ints
from batchloom.reading.direct import read_range
from batchloom.reading.field import Field

_ROWS_AT_A_TIME = 4096  # where the rows themselves must be read


def row_lengths(array: Array, store: Store, axes: tuple[int, ...] = (0,)) -> Ints:
    """For each row of an array of variable-length values, the length of its longest."""
    has_references = isinstance(array, VariableArray)
    field = Field([array.references if isinstance(array, VariableArray) else array], axes)
    step = max(_ROWS_AT_A_TIME, int(field.grain.max(initial=1)))
    found = [ints([])]
    for start in range(0, len(field), step):
        rows = read_range(field, start, min(len(field), start + step), store)
        lengths = rows["length"] if has_references else np.vectorize(len, [np.int64])(rows)
        found.append(ints(lengths).reshape(len(rows), -1).max(1, initial=0))
    return np.concatenate(found)


def is_padded(field: Field) -> bool:
    return field.ragged or element_of(field.dtype) is not None


class RowSizes:
    """The values in each row of some fields together, counting those that batches pad. Found when first needed."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields

    @cached_property
    def _sizes(self) -> Ints:
        sizes = np.zeros(len(self._fields[0]), np.int64)
        for field in filter(is_padded, self._fields):
            sizes += _row_sizes(field)
        return sizes

    def __call__(self, rows: Ints) -> Ints:
        return self._sizes[rows]


def _row_sizes(field: Field) -> Ints:
    if field.ragged:
        return ints([math.prod(field.row_shape_of(array)) for array in field.arrays]).repeat(np.diff(field.edges))
    with Store() as store:
        return np.concatenate([row_lengths(array, store, field.axes) for array in field.arrays])
