"""Opening the files of a source once, to learn which arrays make up each field and that they line up."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from batchloom.datasets.arrays.field_finder import FieldFinder, FoundField, default_fields, paths_of
from batchloom.datasets.arrays.field_specs import FieldSpec, parse_specs
from batchloom.datasets.arrays.sample_field import SampleField
from batchloom.datasets.containers import open_for_reading
from batchloom.datasets.conventions.opening import warn_of_undecoded
from batchloom.datasets.metadata_progress import with_progress
from batchloom.datasets.sources import Source
from batchloom.errors import DataError, check_choice, listed
from batchloom.formats.ahead import opening_ahead
from batchloom.formats.array import Array, field_error
from batchloom.formats.container import Container
from batchloom.ranges import Ints, edges_of, ints


class Axes(NamedTuple):
    """The stored axis of the rows, and that of the steps if windows run along another."""

    row: int | None
    step: int | None = None

    def of(self, array: Array) -> tuple[int | None, int | None]:
        """Each axis counted from the front. A field with no step axis has one value for all steps."""
        count = len(array.shape)
        if self.row is not None and not -count <= self.row < count:
            raise array.error(
                f"its shape {array.shape} has no axis {self.row} to take rows from. "
                "Leave it out of `fields`, or change `row_axis`"
            )
        row = None if self.row is None else self.row % count
        step = self.step % count if self.step is not None and -count <= self.step < count else None
        return row, None if step == row else step

    def for_field(self, spec: FieldSpec) -> "Axes":
        if spec.static:
            return Axes(None)
        return self if spec.row_axis is None else Axes(spec.row_axis[0], self.step)

    def coincide(self, found: FoundField) -> bool:
        """Whether both name one axis of this array, from its two ends."""
        if self.row is None or self.step is None:
            return False
        low, high = sorted((self.row, self.step))
        return low < 0 <= high == low + len(found.value.shape)

    def rows(self, found: FoundField) -> int:
        assert isinstance(found.value, Array)
        row = self.of(found.value)[0]
        return 1 if row is None else found.value.shape[row]


@dataclass
class Catalog:
    """The rows of all sources, end to end. `fields` and `counts` are by the `array_keys` of each field."""

    source: Source
    axes: Axes
    split: str
    decode: bool | None
    specs: dict[str, FieldSpec] = field(default_factory=dict)
    fields: dict[str, list[FoundField]] = field(default_factory=dict)
    counts: dict[str, list[int]] = field(default_factory=dict)  # the rows that each `FoundField` covers
    rows: int = 0
    leaf_edges: Ints = field(default_factory=lambda: edges_of([]))  # among the rows, of the source's leaves

    def edges(self, key: str) -> Ints:
        return edges_of(self.counts[key])

    def array_keys(self) -> list[str]:
        """The batch keys that are read from arrays, and not from attributes."""
        return [key for key in self.specs if isinstance(self.fields[key][0].value, Array)]

    @cached_property
    def _leaf_numbers(self) -> dict[int, int]:
        return {id(leaf): number for number, leaf in enumerate(self.source.leaves())}

    def rows_of(self, node: Source) -> range:
        """Those of the source, or of one inside it."""
        leaves = list(node.leaves())
        first = self._leaf_numbers[id(leaves[0])]
        return range(self.leaf_edges[first], self.leaf_edges[first + len(leaves)])

    def sample_field(self, key: str, axes: Axes) -> SampleField:
        spec = self.specs[key]
        stack: list[list[Any]] = [[item.value for item in self.fields[name]] for name in spec.array_keys(key)]
        row, step = axes.for_field(spec).of(next((array for array in stack[0] if array.nbytes), stack[0][0]))
        made = SampleField(key, spec, stack, tuple(axis for axis in (row, step) if axis is not None))
        if spec.static:
            made.static_edges = self.edges(key)
        return made

    def probe(self, node: Source, names: Sequence[str]) -> "Catalog":
        """A catalog of a source's rows with just these fields, each named by its key or else its path."""
        axes = Axes(self.axes.row)
        if self.specs.keys() >= set(names) and len(self.rows_of(node)) == self.rows:  # then no file is opened again
            specs = {name: replace(self.specs[name], steps=None, pad=None) for name in names}
            return replace(self, axes=axes, specs=specs)
        return _filled(Catalog(node, axes, self.split, self.decode), names)

    def emptied(self) -> "Catalog":
        """With only what `probe` needs."""
        return Catalog(self.source, self.axes, self.split, self.decode)


def catalog_of(source: Source, axes: Axes, split: str, decode: bool | None = None) -> Catalog:
    check_choice("decode", decode, (None, True, False))
    catalog = _filled(Catalog(source, axes, split, decode), probed=())
    _warn_of_repeats(list(source.leaves()))
    warn_of_undecoded(item.value for found in catalog.fields.values() for item in found)
    return catalog


def _filled(catalog: Catalog, probed: Sequence[str]) -> Catalog:
    split = catalog.split
    leaves = list(catalog.source.leaves())
    # Many plain paths in a list are one job, for one progress bar and one check of `groups`.
    jobs = [(leaf, file) for leaf in leaves for file in leaf.files or [None]]  # type: ignore[list-item]
    finders = {id(leaf.groups): (FieldFinder(leaf.groups, split, catalog.decode), leaf) for leaf in leaves}
    given = {
        key: parse_specs(fields, split) for key, fields in {id(leaf.fields): leaf.fields for leaf in leaves}.items()
    }
    ends: dict[int, int] = {}
    ahead = opening_ahead([file for _, file in jobs], paths_of(given[id(leaves[0].fields)] or {}).values())
    for _, (leaf, file) in zip(ahead, with_progress(jobs), strict=True):
        finder = finders[id(leaf.groups)][0]
        specs = given[id(leaf.fields)]
        if file is None:
            _add(catalog, *_find_joined(leaf, finder, specs, probed, split))
        else:
            with open_for_reading(file) as container:
                specs = specs or {key: FieldSpec((path,)) for key, path in default_fields(container).items()}
                specs = _narrowed(specs, probed, split)
                _add(catalog, specs, finder.find(container, paths_of(specs), _static_keys(specs)))
        ends[id(leaf)] = catalog.rows
    for finder, leaf in () if probed else finders.values():
        finder.finish(leaf)
    catalog.leaf_edges = ints([0, *ends.values()])
    return catalog


def _narrowed(specs: dict[str, FieldSpec], probed: Sequence[str], split: str) -> dict[str, FieldSpec]:
    """The probed fields, without steps, after one array that says what the rows are."""
    if not probed:
        return specs
    anchor = _anchor(specs)
    narrowed = {anchor: FieldSpec(specs[anchor].paths[:1], row_axis=specs[anchor].row_axis)}
    by_path = {path: spec for spec in specs.values() for path in spec.paths}
    for name in probed:
        path = name.replace("{split}", split)
        like = by_path.get(path, FieldSpec(()))
        spec = specs.get(name) or FieldSpec((path,), static=like.static, row_axis=like.row_axis)
        narrowed[name] = replace(spec, steps=None, pad=None)
    return narrowed


def _anchor(specs: dict[str, FieldSpec]) -> str:
    return min(
        specs, key=lambda key: (specs[key].static or "@" in specs[key].paths[0], -specs[key].paths[0].count("*"))
    )


def _static_keys(specs: dict[str, FieldSpec]) -> list[str]:
    return [name for key, spec in specs.items() if spec.static for name in spec.array_keys(key)]


def _warn_of_repeats(leaves: list[Source]) -> None:
    for leaf in leaves:
        for file, count in Counter(leaf.files).most_common(1):
            if count > 1:
                warnings.warn(
                    f"{file} is listed {count} times, so its rows repeat. "
                    "To draw rows more often, give their source a `weight`.",
                    stacklevel=4,
                )


def _find_joined(
    leaf: Source, finder: FieldFinder, given: dict[str, FieldSpec] | None, probed: Sequence[str], split: str
) -> tuple[dict[str, FieldSpec], dict[str, list[FoundField]]]:
    missing = [key for key in given or () if key not in leaf.join]
    if missing:
        raise ValueError(f"`fields` has {listed(missing)}, but `join` gives files only for {listed(leaf.join)}.")
    all_specs = given or {key: FieldSpec((key,)) for key in leaf.join}
    specs = _narrowed(all_specs, probed, split)
    found: dict[str, list[FoundField]] = {}
    for key, spec in specs.items():
        files = leaf.join.get(key) or leaf.join[_anchor(all_specs)]
        paths = paths_of({key: spec})
        ahead = opening_ahead(files, paths.values())
        for _, file in zip(ahead, with_progress(files), strict=True):
            with open_for_reading(file) as container:
                own = paths if given or key not in leaf.join else {key: _joined_path(container, key)}
                for name, parts in finder.find(container, own).items():
                    found.setdefault(name, []).extend(parts)
    return specs, found


def _joined_path(container: Container, key: str) -> str:
    """The array of this name, or the file's only one."""
    arrays = [] if container.kind(key) else list(islice(container.walk(), 2))
    return arrays[0] if len(arrays) == 1 else key


def _add(catalog: Catalog, specs: dict[str, FieldSpec], found: dict[str, list[FoundField]]) -> None:
    if not any(found.values()):  # `groups` names nothing in this file
        return
    if lacking := [key for key, parts in found.items() if not parts]:
        file = next(parts[0].file for parts in found.values() if parts)
        raise DataError(f"{file}: `groups` names nothing in the files joined to it for {listed(lacking)}.")
    spec_of = {name: spec for key, spec in specs.items() for name in spec.array_keys(key)}
    for key, parts in found.items():
        _check_attribute(parts[0], spec_of[key])
    arrays = {
        key: parts for key, parts in found.items() if isinstance(parts[0].value, Array) and not spec_of[key].static
    }
    if not arrays:
        raise ValueError(f"`fields` needs at least one array, but {listed(found)} are all attributes or static.")
    counts = {key: list(map(catalog.axes.for_field(spec_of[key]).rows, parts)) for key, parts in arrays.items()}
    first = max(arrays, key=lambda key: len(arrays[key]))
    total = sum(counts[first])
    for key, parts in found.items():
        if key in arrays:
            _check_rows(arrays[first], counts[first], parts, counts[key])
        elif len(parts) == len(arrays[first]) or (len(parts) == 1 and not parts[0].texts):
            _check_pairs(arrays[first], parts)
            counts[key] = counts[first] if len(parts) > 1 else [total]
        else:
            raise field_error(
                arrays[first][0].file,
                key,
                f"there are {len(parts)} values of this attribute or static field for {len(arrays[first])} arrays. "
                "Give one each",
            )
    if catalog.fields and found.keys() != catalog.fields.keys():
        raise DataError(
            f"{arrays[first][0].file}: it has the fields {listed(found)}, but "
            f"{next(iter(catalog.fields.values()))[0].file} has {listed(catalog.fields)}. "
            "Set `fields` to those that all files have."
        )
    for key, spec in specs.items():
        known_spec = catalog.specs.setdefault(key, spec)
        if known_spec is not spec and known_spec.options != spec.options:
            raise ValueError(
                f"The field {key!r} has other options in one source than in another. Only `path` may differ."
            )
    for key, parts in found.items():
        known = catalog.fields.setdefault(key, [])
        if known and isinstance(known[0].value, Array) != isinstance(parts[0].value, Array):
            raise ValueError(f"The field {key!r} is an array in one source and an attribute in another.")
        known += parts
        catalog.counts.setdefault(key, []).extend(counts[key])
    catalog.rows += total


def _check_attribute(found: FoundField, spec: FieldSpec) -> None:
    if not isinstance(found.value, Array) and (spec.stack_axis, spec.steps, spec.select) != (None, None, None):
        cause = "an attribute has one value for all steps, and cannot be stacked or selected from. Give just its path"
        raise field_error(found.file, found.name, cause)


def _check_rows(first: list[FoundField], expected: list[int], parts: list[FoundField], counts: list[int]) -> None:
    if len(counts) == len(expected):  # then they pair up, and equal totals would hide a shift
        _check_pairs(first, parts)
        for ours, count, theirs, wanted in zip(parts, counts, first, expected, strict=True):
            if count != wanted:
                raise _disagreement(ours, count, theirs, wanted)
    elif sum(counts) != sum(expected):
        raise _disagreement(parts[0], int(ints(counts).sum()), first[0], sum(expected), " in all")


def _check_pairs(first: list[FoundField], parts: list[FoundField]) -> None:
    """Joined files are searched apart, and their matches of `*` must not pair up merely by number."""
    for ours, theirs in zip(parts, first, strict=False):
        if ours.texts and theirs.texts and ours.texts != theirs.texts:
            cause = f"it would be paired with {theirs.name!r} in {theirs.file}. `*` must match the same names in both"
            raise field_error(ours.file, ours.name, cause)


def _disagreement(ours: FoundField, count: int, theirs: FoundField, wanted: int, scope: str = "") -> DataError:
    other = repr(theirs.name) if theirs.file == ours.file else f"{theirs.name!r} in {theirs.file}"
    cause = f"it has {count} rows{scope} but {other} has {wanted}. Set `fields` to arrays of equal length"
    return field_error(ours.file, ours.name, cause)
