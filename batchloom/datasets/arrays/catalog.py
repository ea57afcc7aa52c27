"""The catalog: which arrays make up each field of a source, and which rows each covers.

`scanning.py` adds one file at a time, whose fields must line up with each other and with those before.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from batchloom.datasets.arrays.field_specs import FieldSpec, uses_steps
from batchloom.datasets.sources import Source
from batchloom.errors import DataError, listed
from batchloom.formats.array import Array, field_error
from batchloom.formats.table import ArrayTable, TableBuilder
from batchloom.formats.texts import Texts, narrowed
from batchloom.ranges import Ints, edges_of, ints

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


FoundFields = dict[str, list[FoundField]]  # by catalog name, with a part for each match of `*` or joined file


@dataclass(frozen=True, eq=False)
class Column:
    """One field in all files. It has a part for each file, or for each match of `*`."""

    paths: list[str]  # of the files that were opened, which may link to others
    path_of: np.ndarray  # for each part, the number of its file
    groups: Texts  # empty where the field has no `*`
    names: Texts
    edges: Ints  # the first row that each part covers, then the number of rows
    values: ArrayTable | Sequence[np.ndarray] | np.ndarray  # attributes are stacked if they have one type and shape
    categories: list[str] | None = None  # the names of its codes, if it is a table's column of text

    def __len__(self) -> int:
        return len(self.path_of)

    @property
    def is_attribute(self) -> bool:
        return not isinstance(self.values, ArrayTable)

    def file(self, part: int) -> str:
        return self.paths[self.path_of[part]]

    def error(self, part: int, cause: object) -> DataError:
        """An error to raise, which names a part and its file."""
        return field_error(self.file(part), self.names[part], cause)


class _ColumnBuilder:
    def __init__(self, first: FoundField) -> None:
        self.first = first
        self._path_numbers: dict[str, int] = {}
        self._path_of: list[int] = []
        self._groups: list[str] = []
        self._names: list[str] = []
        self._counts: list[int] = []
        self._arrays = TableBuilder()
        self._attributes: list[np.ndarray] = []

    def add(self, parts: list[FoundField], counts: list[int]) -> None:
        self._counts += counts
        for file, group, name, value, _ in parts:
            self._path_of.append(self._path_numbers.setdefault(file, len(self._path_numbers)))
            self._groups.append(group or "")
            self._names.append(name)
            if isinstance(value, Array):
                self._arrays.add(value)
            else:
                self._attributes.append(value)

    def finish(self) -> Column:
        names = Texts.of(self._names)
        values: ArrayTable | list[np.ndarray] | np.ndarray = self._attributes
        if not self._attributes:
            values = self._arrays.finish()
            names = names.shared_with(values.names)
        elif len({(value.dtype, value.shape) for value in self._attributes}) == 1:
            values = np.stack(self._attributes)
        groups = names if self._groups == self._names else Texts.of(self._groups)
        path_of = narrowed(ints(self._path_of))
        return Column(list(self._path_numbers), path_of, groups, names, edges_of(self._counts), values)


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
        row = None if self.row is None else self.of(array).row
        return 1 if row is None else array.shape[row]


@dataclass
class Catalog:
    """The fields of a source, with the rows of all its files numbered end to end.

    `specs` is by batch key. `fields` is by catalog name, of which a key has one for each of its paths.
    The first of those is the key itself.
    """

    source: Source
    axes: Axes
    split: str
    decode: bool | None
    align: bool = True
    labels: dict[str, Any] = field(default_factory=dict)  # by catalog name, as plain values: see `FileAligner`
    specs: dict[str, FieldSpec] = field(default_factory=dict)
    fields: dict[str, Column] = field(default_factory=dict)
    rows: int = 0
    leaf_edges: Ints = field(default_factory=lambda: edges_of([]))  # the first row of each leaf, then `rows`

    def edges(self, name: str) -> Ints:
        """The first row of each of a field's arrays or attributes, then the number of rows."""
        return self.fields[name].edges

    def arrays(self, name: str) -> ArrayTable:
        """The arrays of a field that is no attribute."""
        return cast(ArrayTable, self.fields[name].values)

    def array_keys(self) -> list[str]:
        """The batch keys that are read from arrays."""
        return [key for key in self.specs if not self.fields[key].is_attribute]

    def attribute_keys(self) -> list[str]:
        """The batch keys that are attributes."""
        return [key for key in self.specs if self.fields[key].is_attribute]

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

    def finest(self) -> Column:
        """The field that is divided into the most files and groups."""
        columns = [column for column in self.fields.values() if not column.is_attribute]
        return max(columns, key=lambda column: (len(column), bool(column.groups.data)))

    def parts_of(self, source: Source) -> list[int]:
        """The parts of `finest` that have rows of a node."""
        rows = self.rows_of(source)
        edges = self.finest().edges
        first, stop = edges.searchsorted([rows.start, rows.stop]).tolist()
        return (first + np.flatnonzero(np.diff(edges[first : stop + 1]))).tolist()

    def extra_rows(self, name: str) -> Ints:
        """For each part of a field, the rows that it has beyond those of the shortest array beside it."""
        column = self.fields[name]
        spec = self.specs.get(name) or self.specs[name.rpartition(" (")[0]]  # see `catalog_names`
        if column.is_attribute or spec.static:
            return np.zeros(len(column), np.int64)
        return self.arrays(name).column(self.axes.for_field(spec).row_count) - np.diff(column.edges)

    def emptied(self) -> "Catalog":
        """A copy that knows only where its rows lie, which is cheap to keep and still serves `catalog_of_fields`."""
        return replace(self, specs={}, fields={"": self.finest()})

    @cached_property
    def _leaf_numbers(self) -> dict[int, int]:
        return {id(leaf): number for number, leaf in enumerate(self.source.leaves())}


class _CountedParts(NamedTuple):
    """The arrays of one field, and the number of rows in each."""

    parts: list[FoundField]
    counts: list[int]


class CatalogBuilder:
    """Fills an empty catalog. Its `specs` and `rows` grow with each file, and its `fields` come with `finish`."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._columns: dict[str, _ColumnBuilder] = {}
        all_fields = {id(leaf.fields): leaf.fields for leaf in catalog.source.leaves()}
        self._may_be_uneven = catalog.axes.step is None and uses_steps(*all_fields.values())  # see `overhangs.py`

    def add(self, specs: Mapping[str, FieldSpec], found: FoundFields) -> None:
        """Append the rows of one file, or of one set of joined files."""
        if not any(found.values()):  # `groups` names nothing in this file
            return
        _check_none_is_empty(found)

        spec_by_name = {name: spec for key, spec in specs.items() for name in spec.catalog_names(key)}
        for name, parts in found.items():
            _check_attribute_options(parts[0], spec_by_name[name])

        # The field that is divided into the most arrays sets the rows, and the others are checked against it.
        with_rows = _count_rows(found, spec_by_name, self._catalog.axes)
        reference = max(with_rows.values(), key=lambda counted: len(counted.parts))
        if self._may_be_uneven:
            with_rows = _cut_to_shortest(with_rows, len(reference.parts))
            reference = max(with_rows.values(), key=lambda counted: len(counted.parts))
        counts = {}
        for name, parts in found.items():
            if name not in with_rows:
                counts[name] = _rows_covered(name, parts, reference)
                continue
            if with_rows[name] is not reference:
                _check_rows(with_rows[name], reference)
            counts[name] = with_rows[name].counts

        if self._columns:
            self._check_like_earlier_files(specs, found, file=reference.parts[0].file)
        else:
            self._columns = {name: _ColumnBuilder(parts[0]) for name, parts in found.items()}
        for key, spec in specs.items():
            self._catalog.specs.setdefault(key, spec)
        for name, parts in found.items():
            self._columns[name].add(parts, counts[name])
        self._catalog.rows += sum(reference.counts)

    def finish(self) -> None:
        self._catalog.fields = {name: column.finish() for name, column in self._columns.items()}

    def _check_like_earlier_files(self, specs: Mapping[str, FieldSpec], found: FoundFields, file: str) -> None:
        if found.keys() != self._columns.keys():
            first_file = next(iter(self._columns.values())).first.file
            raise DataError(
                f"{file}: it has the fields {listed(found)}, but {first_file} has {listed(self._columns)}. "
                "Set `fields` to those that all files have."
            )

        for key, spec in specs.items():
            earlier = self._catalog.specs.get(key, spec)
            if earlier is not spec and earlier != spec and earlier.options != spec.options:
                raise ValueError(
                    f"The field {key!r} has other options in one source than in another. Only `path` may differ."
                )

        for name, parts in found.items():
            if parts[0].is_attribute != self._columns[name].first.is_attribute:
                raise ValueError(f"The field {name!r} is an array in one source and an attribute in another.")


def _check_none_is_empty(found: FoundFields) -> None:
    empty = [name for name, parts in found.items() if not parts]
    if empty:
        file = next(parts[0].file for parts in found.values() if parts)
        raise DataError(f"{file}: `groups` names nothing in the files joined to it for {listed(empty)}.")


def _check_attribute_options(part: FoundField, spec: FieldSpec) -> None:
    has_array_options = spec.stack_axis is not None or spec.steps is not None or spec.select is not None
    if part.is_attribute and has_array_options:
        cause = "an attribute has one value for all steps, and cannot be stacked or selected from. Give just its path"
        raise field_error(part.file, part.name, cause)


def _count_rows(found: FoundFields, spec_by_name: Mapping[str, FieldSpec], axes: Axes) -> dict[str, _CountedParts]:
    """The fields that have rows of their own: all but attributes and static fields."""
    with_rows = {}
    for name, parts in found.items():
        spec = spec_by_name[name]
        if parts[0].is_attribute or spec.static:
            continue
        own_axes = axes.for_field(spec)
        counts = [own_axes.row_count(cast(Array, part.value)) for part in parts]
        with_rows[name] = _CountedParts(parts, counts)

    if not with_rows:
        raise ValueError(f"`fields` needs at least one array, but {listed(found)} are all attributes or static.")
    return with_rows


def _cut_to_shortest(with_rows: dict[str, _CountedParts], part_count: int) -> dict[str, _CountedParts]:
    """Of the fields with so many arrays, each array counts only the rows that all beside it have."""
    peers = {name: counted for name, counted in with_rows.items() if len(counted.parts) == part_count}
    shortest = list(map(min, zip(*(counted.counts for counted in peers.values()), strict=True)))
    return with_rows | {name: counted._replace(counts=shortest) for name, counted in peers.items()}


def _rows_covered(name: str, parts: list[FoundField], reference: _CountedParts) -> list[int]:
    """The rows that each part of an attribute or static field stands for: those of one array, or all of them."""
    is_one_for_all = len(parts) == 1 and not parts[0].captures
    if is_one_for_all:
        return [sum(reference.counts)]
    if len(parts) != len(reference.parts):
        raise field_error(
            reference.parts[0].file,
            name,
            f"there are {len(parts)} values of this attribute or static field for {len(reference.parts)} arrays. "
            "Give one each",
        )
    _check_pairs(parts, reference.parts)
    return reference.counts


def _check_rows(field: _CountedParts, reference: _CountedParts) -> None:
    if len(field.parts) != len(reference.parts):
        total = sum(field.counts)
        expected_total = sum(reference.counts)
        if total != expected_total:
            raise _row_count_error(field.parts[0], f"{total} rows in all", reference.parts[0], expected_total)
        return

    # Equally many arrays pair up, and equal totals alone would hide a shift between them.
    _check_pairs(field.parts, reference.parts)
    for index, count in enumerate(field.counts):
        expected = reference.counts[index]
        if count != expected:
            raise _row_count_error(field.parts[index], f"{count} rows", reference.parts[index], expected)


def _check_pairs(parts: list[FoundField], reference_parts: list[FoundField]) -> None:
    """Joined files are searched apart, and their matches of `*` must not pair up merely by number."""
    for part, other in zip(parts, reference_parts, strict=True):
        if part.captures and other.captures and part.captures != other.captures:
            cause = f"it would be paired with {other.name!r} in {other.file}. `*` must match the same names in both"
            raise field_error(part.file, part.name, cause)


def _row_count_error(part: FoundField, rows_text: str, other: FoundField, other_count: int) -> DataError:
    other_name = repr(other.name) if other.file == part.file else f"{other.name!r} in {other.file}"
    cause = f"it has {rows_text} but {other_name} has {other_count}. Set `fields` to arrays of equal length"
    return field_error(part.file, part.name, cause)
