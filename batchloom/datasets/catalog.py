"""Opening the files of a source once, to learn which arrays make up each field and that they line up."""

import warnings
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from batchloom.datasets.containers import open_for_reading
from batchloom.datasets.conventions.opening import warn_of_undecoded
from batchloom.datasets.fields import FieldFinder, Found, default_fields, parse_fields
from batchloom.datasets.metadata_progress import with_progress
from batchloom.datasets.sources import Source, choose_rows
from batchloom.errors import DataError, check_choice, listed
from batchloom.formats.ahead import opening_ahead
from batchloom.formats.array import Array, field_error
from batchloom.ranges import Ints, edges_of, ints
from batchloom.sampling.runs import Runs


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

    def coincide(self, found: Found) -> bool:
        """Whether both name one axis of this array, from its two ends."""
        if self.row is None or self.step is None:
            return False
        low, high = sorted((self.row, self.step))
        return low < 0 <= high == low + len(found.value.shape)

    def rows(self, found: Found) -> int:
        assert isinstance(found.value, Array)
        row = self.of(found.value)[0]
        return 1 if row is None else found.value.shape[row]


@dataclass
class Catalog:
    """The rows of all sources, end to end."""

    fields: dict[str, list[Found]] = field(default_factory=dict)
    counts: dict[str, list[int]] = field(default_factory=dict)  # the rows that each `Found` covers
    rows: int = 0
    leaf_edges: Ints = field(default_factory=lambda: edges_of([]))  # among the rows, of the source's leaves
    chosen: Runs = field(default_factory=lambda: Runs([], []))

    def edges(self, key: str) -> Ints:
        return edges_of(self.counts[key])

    def array_keys(self) -> list[str]:
        return [key for key, found in self.fields.items() if isinstance(found[0].value, Array)]


def catalog_of(source: Source, axes: Axes, split: str, decode: bool | None = None) -> Catalog:
    check_choice("decode", decode, (None, True, False))
    catalog = Catalog()
    leaves = list(source.leaves())
    # Many plain paths in a list are one job, for one progress bar and one check of `groups`.
    jobs = [(leaf, file) for leaf in leaves for file in leaf.files or [None]]  # type: ignore[list-item]
    finders = {id(leaf.groups): (FieldFinder(leaf.groups, split, decode), leaf) for leaf in leaves}
    ends: dict[int, int] = {}
    expected = parse_fields(leaves[0].fields, split) or {}
    ahead = opening_ahead([file for _, file in jobs], expected.values())
    for _, (leaf, file) in zip(ahead, with_progress(jobs), strict=True):
        finder, fields = finders[id(leaf.groups)][0], parse_fields(leaf.fields, split)
        if file is None:
            _add(catalog, _find_joined(leaf, finder, fields), axes)
        else:
            with open_for_reading(file) as container:
                _add(catalog, finder.find(container, fields or default_fields(container)), axes)
        ends[id(leaf)] = catalog.rows
    for finder, leaf in finders.values():
        finder.finish(leaf)
    _warn_of_repeats(leaves)
    warn_of_undecoded(item.value for found in catalog.fields.values() for item in found)
    catalog.leaf_edges = ints([0, *ends.values()])
    starts = dict(zip(ends, [0, *ends.values()], strict=False))

    def chosen_in(node: Source) -> Runs:
        if node.children:
            runs = Runs.joined([chosen_in(child) for child in node.children])
        else:
            runs = Runs([starts[id(node)]], [ends[id(node)] - starts[id(node)]])
        return runs if node.rows is None else runs.select(choose_rows(node.rows, len(runs), node))

    catalog.chosen = chosen_in(source).merged()
    if not len(catalog.chosen):
        raise DataError(f"{source}: there are no rows to read. Check the files, `rows` and `groups`.")
    return catalog


def _warn_of_repeats(leaves: list[Source]) -> None:
    for leaf in leaves:
        for file, count in Counter(leaf.files).most_common(1):
            if count > 1:
                warnings.warn(
                    f"{file} is listed {count} times, so its rows repeat. "
                    "To draw rows more often, give their source a `weight`.",
                    stacklevel=4,
                )


def _find_joined(leaf: Source, finder: FieldFinder, fields: dict[str, str] | None) -> dict[str, list[Found]]:
    if missing := [key for key in fields or () if key not in leaf.join]:
        raise ValueError(f"`fields` has {listed(missing)}, but `join` gives files only for {listed(leaf.join)}.")
    found: dict[str, list[Found]] = {}
    for key in fields or leaf.join:
        found[key] = []
        ahead = opening_ahead(leaf.join[key], [fields[key]] if fields else ())
        for _, file in zip(ahead, with_progress(leaf.join[key]), strict=True):
            with open_for_reading(file) as container:
                path = fields[key] if fields else key
                if not fields and container.kind(key) is None and len(only := list(islice(container.walk(), 2))) == 1:
                    path = only[0]
                found[key] += finder.find(container, {key: path})[key]
    return found


def _add(catalog: Catalog, found: dict[str, list[Found]], axes: Axes) -> None:
    if not any(found.values()):  # `groups` names nothing in this file
        return
    if lacking := [key for key, parts in found.items() if not parts]:
        file = next(parts[0].file for parts in found.values() if parts)
        raise DataError(f"{file}: `groups` names nothing in the files joined to it for {listed(lacking)}.")
    arrays = {key: parts for key, parts in found.items() if isinstance(parts[0].value, Array)}
    if not arrays:
        raise ValueError(f"`fields` needs at least one array, but {listed(found)} are all attributes.")
    counts = {key: [axes.rows(part) for part in parts] for key, parts in arrays.items()}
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
                f"there are {len(parts)} values of this attribute for {len(arrays[first])} arrays. Give one each",
            )
    if catalog.fields and found.keys() != catalog.fields.keys():
        raise DataError(
            f"{arrays[first][0].file}: it has the fields {listed(found)}, but "
            f"{next(iter(catalog.fields.values()))[0].file} has {listed(catalog.fields)}. "
            "Set `fields` to those that all files have."
        )
    for key, parts in found.items():
        known = catalog.fields.setdefault(key, [])
        if known and isinstance(known[0].value, Array) != (key in arrays):
            raise ValueError(f"The field {key!r} is an array in one source and an attribute in another.")
        known += parts
        catalog.counts.setdefault(key, []).extend(counts[key])
    catalog.rows += total


def _check_rows(first: list[Found], expected: list[int], parts: list[Found], counts: list[int]) -> None:
    if len(counts) == len(expected):  # then they pair up, and equal totals would hide a shift
        _check_pairs(first, parts)
        for ours, count, theirs, wanted in zip(parts, counts, first, expected, strict=True):
            if count != wanted:
                raise _disagreement(ours, count, theirs, wanted)
    elif sum(counts) != sum(expected):
        raise _disagreement(parts[0], int(ints(counts).sum()), first[0], sum(expected), " in all")


def _check_pairs(first: list[Found], parts: list[Found]) -> None:
    """Joined files are searched apart, and their matches of `*` must not pair up merely by number."""
    for ours, theirs in zip(parts, first, strict=False):
        if ours.texts and theirs.texts and ours.texts != theirs.texts:
            cause = f"it would be paired with {theirs.name!r} in {theirs.file}. `*` must match the same names in both"
            raise field_error(ours.file, ours.name, cause)


def _disagreement(ours: Found, count: int, theirs: Found, wanted: int, scope: str = "") -> DataError:
    other = repr(theirs.name) if theirs.file == ours.file else f"{theirs.name!r} in {theirs.file}"
    cause = f"it has {count} rows{scope} but {other} has {wanted}. Set `fields` to arrays of equal length"
    return field_error(ours.file, ours.name, cause)
