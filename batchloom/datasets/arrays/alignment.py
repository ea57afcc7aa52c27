"""Adding the fields of one file to a catalog, after checking that they line up with each other and with the rest."""

from collections.abc import Mapping
from typing import NamedTuple, cast

from batchloom.datasets.arrays.catalog import Axes, Catalog, FoundField
from batchloom.datasets.arrays.field_specs import FieldSpec
from batchloom.errors import DataError, listed
from batchloom.formats.array import Array, field_error

FoundFields = dict[str, list[FoundField]]  # by catalog name, with a part for each match of `*` or joined file


class _CountedParts(NamedTuple):
    """The arrays of one field, and the number of rows in each."""

    parts: list[FoundField]
    counts: list[int]


def add_to_catalog(catalog: Catalog, specs: Mapping[str, FieldSpec], found: FoundFields) -> None:
    """Append the rows of one file, or of one set of joined files."""
    if not any(found.values()):  # `groups` names nothing in this file
        return
    _check_none_is_empty(found)

    spec_by_name = {name: spec for key, spec in specs.items() for name in spec.catalog_names(key)}
    for name, parts in found.items():
        _check_attribute_options(parts[0], spec_by_name[name])

    # The field that is divided into the most arrays sets the rows, and the others are checked against it.
    with_rows = _count_rows(found, spec_by_name, catalog.axes)
    reference = max(with_rows.values(), key=lambda counted: len(counted.parts))
    counts = {}
    for name, parts in found.items():
        if name in with_rows:
            _check_rows(with_rows[name], reference)
            counts[name] = with_rows[name].counts
        else:
            counts[name] = _rows_covered(name, parts, reference)

    _check_like_earlier_files(catalog, specs, found, file=reference.parts[0].file)
    for key, spec in specs.items():
        catalog.specs.setdefault(key, spec)
    for name, parts in found.items():
        catalog.fields.setdefault(name, []).extend(parts)
        catalog.counts.setdefault(name, []).extend(counts[name])
    catalog.rows += sum(reference.counts)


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


def _check_like_earlier_files(catalog: Catalog, specs: Mapping[str, FieldSpec], found: FoundFields, file: str) -> None:
    if not catalog.fields:
        return
    if found.keys() != catalog.fields.keys():
        first_file = next(iter(catalog.fields.values()))[0].file
        raise DataError(
            f"{file}: it has the fields {listed(found)}, but {first_file} has {listed(catalog.fields)}. "
            "Set `fields` to those that all files have."
        )

    for key, spec in specs.items():
        earlier = catalog.specs.get(key, spec)
        if earlier is not spec and earlier.options != spec.options:
            raise ValueError(
                f"The field {key!r} has other options in one source than in another. Only `path` may differ."
            )

    for name, parts in found.items():
        if parts[0].is_attribute != catalog.fields[name][0].is_attribute:
            raise ValueError(f"The field {name!r} is an array in one source and an attribute in another.")
