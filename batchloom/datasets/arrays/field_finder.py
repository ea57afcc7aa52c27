"""Finding the arrays and attributes that `fields` names in one file, with the matches of `*` that `groups` allows."""

import contextlib
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from batchloom.config_values import with_split_name
from batchloom.datasets.arrays.catalog import Captures, FoundField
from batchloom.errors import DataError, MissingField, listed
from batchloom.formats.array import field_error
from batchloom.formats.container import Container
from batchloom.formats.conventions.metadata import values_of
from batchloom.formats.conventions.opening import open_array, own_fields, variables_among
from batchloom.formats.conventions.predictions import is_description
from batchloom.formats.dtypes import as_numeric, as_text, check_deliverable, native
from batchloom.formats.hdf5.library import H5PY_FAULTS
from batchloom.progress_bars import with_progress
from batchloom.released import old_defaults
from batchloom.sampling.frozen import naturally_sorted
from batchloom.storage.files import File, Unreadable

# An array that lists groups is read whole. A larger one than this is taken for data that was named by mistake.
_MAX_LISTED_GROUPS = 2**26
_MAX_LISTING_BYTES = 64 * _MAX_LISTED_GROUPS


class _FieldPath(NamedTuple):
    """A path from `fields`, taken apart. `demo_*/obs@rate` has the pattern `demo_*` and the attribute `rate`."""

    path: str  # of the array, or of the array or group that holds the attribute
    attribute: str | None
    pattern: str | None  # None if there is no `*` to match


def default_paths(container: Container) -> dict[str, str]:
    """The path for each batch key where `fields` is left out: every top-level array."""
    if paths := own_fields(container):
        return paths

    # A broken link is kept, to be reported: it may be an array whose file was left behind.
    names = [name for name in container.children("") if container.kind(name) == "array" or container.dangles(name)]
    names = variables_among(container, (name for name in names if not is_description(container, name)))
    if not names:
        raise DataError(
            f"{container.file.path}: there is no array at its top level. "
            f"Set `fields` from those that exist: {listed(container.walk())}."
        )
    return {name: name for name in naturally_sorted(names)}


class FieldFinder:
    """Finds fields in file after file, in those matches of `*` that a source's `groups` allows."""

    def __init__(
        self, groups: Any, split: str, decode: bool | None = None, last_matches: "LastMatches | None" = None
    ) -> None:
        self._last_matches = last_matches or LastMatches()
        self._groups = _GroupFilter(groups, split)
        self._decode = decode

    def find(
        self, container: Container, paths: Mapping[str, str], static: Collection[str] = ()
    ) -> dict[str, list[FoundField]]:
        """For each name in `paths`, its one array or attribute, or with `*` one for each match.

        `static` has the names of the static fields. All lists are empty if `groups` names nothing in this file.
        """
        fields = {name: _parse_path(container, path) for name, path in paths.items()}
        patterns = {name: field.pattern for name, field in fields.items() if field.pattern is not None}
        found: dict[str, list[FoundField]] = {name: [] for name in fields}

        if container.has_one_array and not old_defaults():
            _check_one_name(container, paths.values())

        matches = []
        if patterns:
            matches = self._find_matches(container, fields, patterns, static)
            if not matches:
                return found

        for name, field in fields.items():
            if name not in patterns:
                found[name].append(self._open(container, field))
        for captures in with_progress(matches, "group"):
            for name in patterns:
                found[name].append(self._open(container, fields[name], captures))
        return found

    def check_groups_were_found(self, source: object) -> None:
        """Call it after the last file. Raises if `groups` names something that was in none of them."""
        self._groups.check_all_were_seen(source)

    def _find_matches(
        self,
        container: Container,
        fields: Mapping[str, _FieldPath],
        patterns: Mapping[str, str],
        static: Collection[str],
    ) -> list[Captures]:
        """What `*` matches for any of the arrays, in natural order. A group that lacks one then fails to open."""
        # An attribute or a static field may have fewer `*`: it then belongs to a group above the arrays.
        leading = [name for name in patterns if fields[name].attribute is None and name not in static]
        if not leading:
            leading = list(patterns)
        wildcard_count = max(pattern.count("*") for pattern in patterns.values())
        if any(patterns[name].count("*") != wildcard_count for name in leading):
            raise ValueError(f"The paths in `fields` have different numbers of `*`: {listed(patterns.values())}.")

        # Where the path goes on after the pattern, only groups can match.
        searches = dict.fromkeys((patterns[name], patterns[name] != fields[name].path) for name in leading)
        matches: set[Captures] = set()
        with self._groups.applied_to(container):
            for pattern, groups_only in searches:
                found = self._last_matches.of(container, pattern, groups_only)
                matches.update(match.captures for match in self._groups.chosen(container, found))

        # Each match is sorted as one text. No name holds a NUL, so it can be taken apart again.
        texts = naturally_sorted("\0".join(captures) for captures in matches)
        return [tuple(text.split("\0")) for text in texts]

    def _open(self, container: Container, field: _FieldPath, captures: Captures = ()) -> FoundField:
        path = field.path
        group = None
        if field.pattern is not None:
            own_captures = captures[: field.pattern.count("*")]
            path = _fill_wildcards(path, own_captures)
            group = _fill_wildcards(field.pattern, own_captures)

        file = container.file.path
        if field.attribute is None:
            return FoundField(file, group, path, open_array(container, path, self._decode), captures)
        value = _read_attribute(container, path, field.attribute)
        return FoundField(file, group, f"{path}@{field.attribute}", value, captures)


def _check_one_name(container: Container, paths: Collection[str]) -> None:
    """The array of an NPY file answers to any name, but two names ask for two arrays."""
    names = list(dict.fromkeys(path.partition(".")[0] for path in paths))
    if len(names) > 1:
        raise DataError(
            f"{container.file.path}: it holds one array, but `fields` names {listed(names)}. "
            "Give each field its own file, with `join`.",
            file=container.file.path,
        )


def _parse_path(container: Container, path: str) -> _FieldPath:
    """An `@` or a `*` is just a character if the file has something of that very name."""
    attribute = None
    if "@" in path and container.kind(path) != "array":
        owner, _, attribute = path.partition("@")
        path = owner.rstrip("/")

    # The array of an NPY file answers to any name, so finding it there says nothing.
    has_wildcard = "*" in path and (container.has_one_array or container.kind(path) is None)
    return _FieldPath(path, attribute, _pattern_of(path) if has_wildcard else None)


def _read_attribute(container: Container, owner: str, attribute: str) -> np.ndarray:
    """An attribute as numbers in native byte order, or as objects if it is text."""
    file = container.file.path
    name = f"{owner}@{attribute}"
    try:
        if container.kind(owner) is None:
            cause = f"there is no {owner!r} to hold the attribute. The file has {listed(container.walk())}"
            raise field_error(file, name, cause, kind=MissingField)
        attributes = container.attributes(owner)
        if attribute not in attributes:
            cause = f"there is no such attribute. Those that exist: {listed(attributes)}"
            raise field_error(file, name, cause, kind=MissingField)

        value = np.asarray(attributes[attribute])
        if value.dtype.kind in "SUO" and all(isinstance(item, str | bytes) for item in value.flat):
            return value.astype(object)
        value = as_numeric(value)
        check_deliverable(value.dtype)
    except (Unreadable, *H5PY_FAULTS) as error:
        raise field_error(file, name, error) from error
    return value.astype(native(value.dtype))


class _PathMatch(NamedTuple):
    """A path in the file that matches a pattern, or the first few of its names."""

    path: str = ""
    captures: Captures = ()
    names: tuple[str, ...] = ()  # the whole names that hold the captures

    def child_path(self, name: str) -> str:
        return f"{self.path}/{name}".lstrip("/")


class _GroupFilter:
    """A source's `groups`: the matches of `*` to keep. It remembers which of them have turned up.

    `groups` is None for all matches, a list of names, or the path of an array in each file that lists them.
    """

    def __init__(self, groups: Any, split: str) -> None:
        self._listing_path = None
        self._allowed: set[str] | None = None
        if isinstance(groups, str):
            self._listing_path = with_split_name(groups, split)
            self._allowed = set()
        elif isinstance(groups, Iterable):
            self._allowed = set(map(as_text, groups))
        elif groups is not None:
            raise ValueError(f"groups={groups!r} must be a list of names, or the path of an array that lists them.")

        self._unseen = set() if self._allowed is None else set(self._allowed)
        self._was_applied = False

    @contextlib.contextmanager
    def applied_to(self, container: Container) -> Iterator[None]:
        """Wrap the matching in one file. The groups that a file lists itself must all be in that file."""
        self._was_applied = True
        if self._listing_path:
            self._allowed = _read_names(container, self._listing_path)
            self._unseen = set(self._allowed)
        yield
        if self._listing_path:
            self.check_all_were_seen(container.file.path)

    def may_want(self, partial: _PathMatch) -> bool:
        """Whether matches under a partly matched path are asked for."""
        if self._allowed is None or not partial.names:
            return True
        return not self._allowed.isdisjoint([*partial.captures, *partial.names])

    def chosen(self, container: Container, found: "_Matches") -> list[_PathMatch]:
        """The matches that `groups` names, which then count as seen. It is an error if a wanted parent has none."""
        for parent, name_pattern, has_arrays in found.barren:
            if self.may_want(parent):
                raise _no_match_error(container, parent, name_pattern, has_arrays)
        if self._allowed is None:
            return found.matches
        seen = [name for name in self._allowed if name in found.by_spelling]
        self._unseen.difference_update(seen)
        return [match for name in seen for match in found.by_spelling[name]]

    def check_all_were_seen(self, source: object) -> None:
        if self._allowed is not None and not self._was_applied:
            raise ValueError("`groups` names what `*` may match, but no path in `fields` has a `*`.")
        if self._unseen:
            missing = listed(naturally_sorted(self._unseen))
            raise DataError(f"{source}: `groups` names {missing}, which `*` does not match. Check the names.")


def _pattern_of(path: str) -> str:
    """A path up to the end of its last name with a `*`: `data/demo_*` of `data/demo_*/actions`."""
    end = path.find("/", path.rindex("*"))
    return path if end == -1 else path[:end]


def _fill_wildcards(pattern: str, captures: Captures) -> str:
    """The pattern with each `*` replaced by its capture."""
    first, *literals = pattern.split("*")
    return first + "".join(capture + literal for capture, literal in zip(captures, literals, strict=True))


class _Matches:
    """The paths in a file that match a pattern. With `groups_only`, arrays do not match.

    Attributes:
        barren: Each parent under which nothing matches, with the name that fails and whether arrays have such a name.
    """

    def __init__(self, container: Container, pattern: str, groups_only: bool) -> None:
        self.matches = [_PathMatch()]
        self.barren: list[tuple[_PathMatch, str, bool]] = []
        names = pattern.strip("/").split("/")
        for depth, name in enumerate(names, start=1):
            if "*" not in name:
                self.matches = [match._replace(path=match.child_path(name)) for match in self.matches]
                continue

            parents = self.matches
            self.matches = []
            for parent in parents:
                self._add_children(container, parent, name, needs_group=groups_only or depth < len(names))

    def _add_children(self, container: Container, parent: _PathMatch, name_pattern: str, needs_group: bool) -> None:
        literals = map(re.escape, name_pattern.split("*"))
        regex = re.compile("(.*)".join(literals), re.DOTALL)

        by_name = []
        for child in container.children(parent.path):
            match = regex.fullmatch(child)
            if match:
                captures = parent.captures + match.groups()
                by_name.append(_PathMatch(parent.child_path(child), captures, (*parent.names, child)))

        matches = [match for match in by_name if container.kind(match.path) != "array"] if needs_group else by_name
        self.matches += matches
        if not matches:
            self.barren.append((parent, name_pattern, bool(by_name)))

    @cached_property
    def by_spelling(self) -> dict[str, list[_PathMatch]]:
        """`groups` may name a match by its path, a name or a capture."""
        matches: dict[str, list[_PathMatch]] = {}
        for match in self.matches:
            for spelling in {match.path, f"/{match.path}", *match.captures, *match.names}:
                matches.setdefault(spelling, []).append(match)
        return matches


class LastMatches:
    """The matches in the file that was searched last, since many sources may each name a few of its groups."""

    def __init__(self) -> None:
        self._file: File | None = None
        self._found: dict[tuple[str, bool], _Matches] = {}

    def of(self, container: Container, pattern: str, groups_only: bool) -> _Matches:
        if container.file != self._file:
            self._file = container.file
            self._found = {}
        if (pattern, groups_only) not in self._found:
            self._found[pattern, groups_only] = _Matches(container, pattern, groups_only)
        return self._found[pattern, groups_only]


def _no_match_error(container: Container, parent: _PathMatch, name_pattern: str, has_arrays: bool) -> DataError:
    file = container.file.path
    path = parent.child_path(name_pattern)
    if has_arrays:
        return field_error(file, path, "`*` matches only arrays, and no group. End the path there")
    existing = container.children(parent.path) or container.walk()
    return field_error(file, path, f"`*` matches nothing. There is {listed(existing)}", kind=MissingField)


def _read_names(container: Container, path: str) -> set[str]:
    array = container.array(path)
    if math.prod(array.shape) > _MAX_LISTED_GROUPS or array.nbytes > _MAX_LISTING_BYTES:
        raise array.error(f"its shape {array.shape} is too large for a list of groups. Check `groups`")
    return set(map(as_text, values_of(array, container).ravel().tolist()))
