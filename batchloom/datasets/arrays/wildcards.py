"""Matching the `*` in a field's path against the names in a file, as far as a source's `groups` allows."""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from batchloom.config_values import with_split_name
from batchloom.datasets.arrays.catalog import Captures
from batchloom.datasets.collation import as_text
from batchloom.errors import DataError, MissingField, listed
from batchloom.formats.array import Array, field_error
from batchloom.formats.container import Container
from batchloom.reading.engine import read
from batchloom.sampling.frozen import naturally_sorted
from batchloom.storage.store import Store

# An array that lists groups is read whole. A larger one than this is taken for data that was named by mistake.
_MAX_LISTED_GROUPS = 2**26
_MAX_LISTING_BYTES = 64 * _MAX_LISTED_GROUPS


class _PathMatch(NamedTuple):
    """A path in the file that matches a pattern, or the first few of its names."""

    path: str = ""
    captures: Captures = ()
    names: tuple[str, ...] = ()  # the whole names that hold the captures

    def child_path(self, name: str) -> str:
        return f"{self.path}/{name}".lstrip("/")


class GroupFilter:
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
            self._allowed = _read_names(container.array(self._listing_path))
            self._unseen = set(self._allowed)
        yield
        if self._listing_path:
            self.check_all_were_seen(container.file.path)

    def may_want(self, partial: _PathMatch) -> bool:
        """Whether matches under a partly matched path are asked for."""
        if self._allowed is None or not partial.names:
            return True
        return not self._allowed.isdisjoint([*partial.captures, *partial.names])

    def accept(self, match: _PathMatch) -> bool:
        """Whether `groups` names this match, by its path, a name or a capture. If so, it counts as seen."""
        if self._allowed is None:
            return True
        spellings = {match.path, f"/{match.path}", *match.captures, *match.names}
        self._unseen -= spellings
        return not self._allowed.isdisjoint(spellings)

    def check_all_were_seen(self, source: object) -> None:
        if self._allowed is not None and not self._was_applied:
            raise ValueError("`groups` names what `*` may match, but no path in `fields` has a `*`.")
        if self._unseen:
            missing = listed(naturally_sorted(self._unseen))
            raise DataError(f"{source}: `groups` names {missing}, which `*` does not match. Check the names.")


def pattern_of(path: str) -> str:
    """A path up to the end of its last name with a `*`: `data/demo_*` of `data/demo_*/actions`."""
    end = path.find("/", path.rindex("*"))
    return path if end == -1 else path[:end]


def fill_wildcards(pattern: str, captures: Captures) -> str:
    """The pattern with each `*` replaced by its capture."""
    first, *literals = pattern.split("*")
    return first + "".join(capture + literal for capture, literal in zip(captures, literals, strict=True))


def match_pattern(container: Container, pattern: str, groups_only: bool, groups: GroupFilter) -> list[Captures]:
    """The captures of each path in the file that matches. With `groups_only`, arrays do not match."""
    names = pattern.strip("/").split("/")
    matches = [_PathMatch()]
    for depth, name in enumerate(names, start=1):
        if "*" not in name:
            matches = [match._replace(path=match.child_path(name)) for match in matches]
            continue

        needs_group = groups_only or depth < len(names)
        parents = matches
        matches = []
        for parent in parents:
            matches += _match_children(container, parent, name, needs_group, groups)
    return [match.captures for match in matches if groups.accept(match)]


def _match_children(
    container: Container, parent: _PathMatch, name_pattern: str, needs_group: bool, groups: GroupFilter
) -> list[_PathMatch]:
    """The children of `parent` that match one name with `*`. It is an error if a wanted parent has none."""
    literals = map(re.escape, name_pattern.split("*"))
    regex = re.compile("(.*)".join(literals), re.DOTALL)

    children = container.children(parent.path)
    by_name = []
    for child in children:
        match = regex.fullmatch(child)
        if match:
            captures = parent.captures + match.groups()
            by_name.append(_PathMatch(parent.child_path(child), captures, (*parent.names, child)))

    matches = by_name
    if needs_group:
        matches = [match for match in by_name if container.kind(match.path) != "array"]
    if matches or not groups.may_want(parent):
        return matches

    file = container.file.path
    path = parent.child_path(name_pattern)
    if by_name:
        raise field_error(file, path, "`*` matches only arrays, and no group. End the path there")
    existing = children if children else container.walk()
    raise MissingField.like(field_error(file, path, f"`*` matches nothing. There is {listed(existing)}"))


def _read_names(array: Array) -> set[str]:
    if math.prod(array.shape) > _MAX_LISTED_GROUPS or array.nbytes > _MAX_LISTING_BYTES:
        raise array.error(f"its shape {array.shape} is too large for a list of groups. Check `groups`")
    with Store() as store:
        names = read(array, array.whole, store)
    return set(map(as_text, names.ravel().tolist()))
