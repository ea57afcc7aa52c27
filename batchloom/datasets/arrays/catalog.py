"""The catalog: which arrays make up each field of a source, and which rows each covers. `scanning.py` makes it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from batchloom.datasets.arrays.field_specs import FieldSpec
from batchloom.datasets.sources import Source
from batchloom.formats.array import Array
from batchloom.ranges import Ints, edges_of

Captures = tuple[str, ...]  # the text that each `*` of a path matched


class FoundField(NamedTuple):
    """A field in one file, or in one match of `*` there."""

    file: str
    group: str | None  # the path up to the end of the last name with a `*`
    name: str  # the whole path
    value: Array | np.ndarray  # the description of an array, or the value of an attribute
    captures: Captures = ()

    @property
    def is_attribute(self) -> bool:
        return not isinstance(self.value, Array)


class Axes(NamedTuple):
    """The stored axis of the rows, and that of the steps if they run along another. Either may count from the end."""

    row: int | None  # None if a whole array is one row
    step: int | None = None

    @property
    def present(self) -> tuple[int, ...]:
        """Those of the two that are not None."""
        return tuple(axis for axis in self if axis is not None)

    def for_field(self, spec: FieldSpec) -> "Axes":
        """A dataset's axes, as a field's own `static` or `row_axis` changes them."""
        if spec.static:
            return Axes(row=None)
        if spec.row_axis is None:
            return self
        return Axes(row=spec.row_axis[0], step=self.step)

    def of(self, array: Array) -> "Axes":
        """Both axes counted from the front of this array. Without the step axis, it has one value for all steps."""
        ndim = len(array.shape)
        row = None
        if self.row is not None:
            if not -ndim <= self.row < ndim:
                raise array.error(
                    f"its shape {array.shape} has no axis {self.row} to take rows from. "
                    "Leave it out of `fields`, or change `row_axis`"
                )
            row = self.row % ndim

        if self.step is None or not -ndim <= self.step < ndim:
            return Axes(row)
        step = self.step % ndim
        return Axes(row) if step == row else Axes(row, step)

    def coincide_in(self, array: Array) -> bool:
        """Whether both are one axis of this array, counted from its two ends."""
        if self.row is None or self.step is None:
            return False
        from_end, from_front = sorted((self.row, self.step))
        return from_end < 0 <= from_front and from_end + len(array.shape) == from_front

    def row_count(self, array: Array) -> int:
        row = self.of(array).row
        return 1 if row is None else array.shape[row]


@dataclass
class Catalog:
    """The fields of a source, with the rows of all its files numbered end to end.

    `specs` is by batch key. `fields` and `counts` are by catalog name, of which a key has one for each of its paths.
    The first of those is the key itself.
    """

    source: Source
    axes: Axes
    split: str
    decode: bool | None
    align: bool = True
    labels: dict[str, Any] = field(default_factory=dict)  # by catalog name, as plain values: see `FileAligner`
    specs: dict[str, FieldSpec] = field(default_factory=dict)
    fields: dict[str, list[FoundField]] = field(default_factory=dict)
    counts: dict[str, list[int]] = field(default_factory=dict)  # the number of rows that each `FoundField` covers
    rows: int = 0
    leaf_edges: Ints = field(default_factory=lambda: edges_of([]))  # the first row of each leaf, then `rows`

    def edges(self, name: str) -> Ints:
        """The first row of each of a field's arrays or attributes, then the number of rows."""
        return edges_of(self.counts[name])

    def arrays(self, name: str) -> list[Array]:
        """The arrays of a field that is no attribute."""
        return cast(list[Array], [found.value for found in self.fields[name]])

    def array_keys(self) -> list[str]:
        """The batch keys that are read from arrays."""
        return [key for key in self.specs if not self.fields[key][0].is_attribute]

    def attribute_keys(self) -> list[str]:
        """The batch keys that are attributes."""
        return [key for key in self.specs if self.fields[key][0].is_attribute]

    def distinct_axes(self) -> Axes:
        """`axes`, without the step axis if that turns out to be the row axis in every field."""
        for key in self.array_keys():
            spec = self.specs[key]
            if not spec.static and not self.axes.for_field(spec).coincide_in(self.arrays(key)[0]):
                return self.axes
        return Axes(self.axes.row)

    def rows_of(self, source: Source) -> range:
        """The rows of the whole source, or of a node in it."""
        leaves = list(source.leaves())
        first = self._leaf_numbers[id(leaves[0])]
        return range(self.leaf_edges[first], self.leaf_edges[first + len(leaves)])

    def emptied(self) -> "Catalog":
        """A copy without the fields, which is cheap to keep and still serves `catalog_of_fields`."""
        return Catalog(self.source, self.axes, self.split, self.decode, self.align, self.labels)

    @cached_property
    def _leaf_numbers(self) -> dict[int, int]:
        return {id(leaf): number for number, leaf in enumerate(self.source.leaves())}
