"""The sizes of rows that differ in size, taken from metadata wherever it has them."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from batchloom.formats.array import Array
from batchloom.formats.dtypes import element_of
from batchloom.formats.hdf5.variable import VariableArray
from batchloom.ranges import Ints, ints
from batchloom.reading.direct import read_range
from batchloom.reading.field import Field
from batchloom.storage.store import Store

_ROWS_AT_A_TIME = 4096  # bounds the memory, where the rows themselves must be read


def row_lengths(array: Array, store: Store, axes: tuple[int, ...] = (0,)) -> Ints:
    """For each row of an array of variable-length values, the length of its longest value."""
    # HDF5 stores each value's length in its reference, so the values need not be read.
    has_references = isinstance(array, VariableArray)
    field = Field([array.references if isinstance(array, VariableArray) else array], axes)
    rows_at_a_time = max(_ROWS_AT_A_TIME, int(field.grain.max(initial=1)))

    pieces = [ints([])]
    for start in range(0, len(field), rows_at_a_time):
        stop = min(len(field), start + rows_at_a_time)
        rows = read_range(field, start, stop, store)
        lengths = rows["length"] if has_references else np.vectorize(len, [np.int64])(rows)
        lengths_by_row = ints(lengths).reshape(len(rows), -1)
        pieces.append(lengths_by_row.max(axis=1, initial=0))
    return np.concatenate(pieces)


def is_padded(field: Field) -> bool:
    """Whether its rows can differ in size: from array to array, or because its values have variable length."""
    return field.ragged or element_of(field.dtype) is not None


class RowSizes:
    """Gives the number of values in rows, summed over those fields that batches pad. It measures on first use."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields

    def __call__(self, rows: Ints) -> Ints:
        return self._sizes[rows]

    @cached_property
    def _sizes(self) -> Ints:
        sizes = np.zeros(len(self._fields[0]), np.int64)
        for field in self._fields:
            if is_padded(field):
                sizes += _row_sizes(field)
        return sizes


def _row_sizes(field: Field) -> Ints:
    if field.ragged:
        size_by_array = ints([math.prod(field.row_shape_of(array)) for array in field.arrays])
        return size_by_array.repeat(np.diff(field.edges))
    with Store() as store:
        return np.concatenate([row_lengths(array, store, field.axes) for array in field.arrays])
