"""Finding the arrays and attributes that `fields` names in one file."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from batchloom.datasets.arrays.field_specs import FieldSpec, parse_specs
from batchloom.datasets.collation import as_text
from batchloom.datasets.conventions.opening import open_array, variables_among
from batchloom.datasets.conventions.sparse import is_scipy_file
from batchloom.datasets.metadata_progress import with_progress
from batchloom.errors import DataError, MissingField, listed
from batchloom.formats.array import Array, field_error
from batchloom.formats.container import Container
from batchloom.formats.dtypes import as_numeric, check_deliverable, native
from batchloom.formats.hdf5.library import H5PY_FAULTS
from batchloom.io.files import Unreadable
from batchloom.io.store import Store
from batchloom.reading.engine import read
from batchloom.sampling.frozen import naturally_sorted

MAX_GROUP_NAMES = 2**26

Texts = tuple[str, ...]  # what each `*` of a path stands for


class FoundField(NamedTuple):
    """A field in one file, or in one match of `*` there."""

    file: str
    group: str | None
    name: str
    value: Array | np.ndarray  # an attribute is its value
    texts: Texts = ()


def parse_fields(fields: Any, split: str) -> dict[str, str] | None:
    """The path of each array that `fields` names."""
    specs = parse_specs(fields, split)
    return None if specs is None else paths_of(specs)


def paths_of(specs: Mapping[str, FieldSpec]) -> dict[str, str]:
    return {
        name: path for key, spec in specs.items() for name, path in zip(spec.array_keys(key), spec.paths, strict=True)
    }


def default_fields(container: Container) -> dict[str, str]:
    if is_scipy_file(container):
        return {"data": "/"}
    # A broken link is kept, to be reported: it may be an array whose file was left behind.
    names = [name for name in container.children("") if container.kind(name) == "array" or container.dangles(name)]
    names = variables_among(container, names)
    if not names:
        raise DataError(
            f"{container.file.path}: there is no array at its top level. "
            f"Set `fields` from those that exist: {listed(container.walk())}."
        )
    return {name: name for name in naturally_sorted(names)}


class FieldFinder:
    """Finds fields file after file, and remembers which of the names in `groups` turned up."""

    def __init__(self, groups: Any, split: str, decode: bool | None = None) -> None:
        self._decode = decode
        self._listing = groups.replace("{split}", split) if isinstance(groups, str) else None
        if groups is not None and not isinstance(groups, Iterable):
            raise ValueError(f"groups={groups!r} must be a list of names, or the path of an array that lists them.")
        self._allowed = None if groups is None else set() if self._listing else set(map(as_text, groups))
        self._unseen = set(self._allowed or ())
        self._used = False

    def find(
        self, container: Container, fields: Mapping[str, str], static: Collection[str] = ()
    ) -> dict[str, list[FoundField]]:
        """Each field's parts. None has any, if `groups` names nothing in this file."""
        places = {key: _split_attribute(container, path) for key, path in fields.items()}
        patterns = {
            key: path[: (path + "/").index("/", path.rindex("*"))]
            for key, (path, _) in places.items()
            if "*" in path and (container.format == "NPY" or container.kind(path) is None)
        }
        found: dict[str, list[FoundField]] = {key: [] for key in fields}
        matches = self._matches(container, patterns, places, static) if patterns else []
        if patterns and not matches:
            return found
        for key in fields:
            if key not in patterns:
                found[key].append(_get(container, self._decode, None, *places[key]))
        for match in with_progress(matches, "group"):
            for key, pattern in patterns.items():
                (path, attribute), texts = places[key], match[: pattern.count("*")]
                group = _fill(pattern, texts)
                found[key].append(_get(container, self._decode, group, _fill(path, texts), attribute, match))
        return found

    def finish(self, place: object) -> None:
        if self._allowed is not None and not self._used:
            raise ValueError("`groups` names what `*` may match, but no path in `fields` has a `*`.")
        if self._unseen:
            missing = listed(naturally_sorted(self._unseen))
            raise DataError(f"{place}: `groups` names {missing}, which `*` does not match. Check the names.")

    def _matches(
        self,
        container: Container,
        patterns: Mapping[str, str],
        places: Mapping[str, tuple[str, str | None]],
        static: Collection[str],
    ) -> list[Texts]:
        """A match for one array must exist for all fields, so that a group which lacks one is an error."""
        self._used = True
        leading = [key for key in patterns if places[key][1] is None and key not in static] or list(patterns)
        # An attribute or a static field may have fewer: it then belongs to a group above the arrays.
        most = max(pattern.count("*") for pattern in patterns.values())
        if any(patterns[key].count("*") != most for key in leading):
            raise ValueError(f"The paths in `fields` have different numbers of `*`: {listed(patterns.values())}.")
        if self._listing:
            self._allowed = _names_in(container.array(self._listing))
            self._unseen = set(self._allowed)
        matches: set[Texts] = set()
        for pattern, inner in dict.fromkeys((patterns[key], patterns[key] != places[key][0]) for key in leading):
            matches.update(self._match(container, pattern, inner))
        if self._listing:
            self.finish(container.file.path)
        return [tuple(joined.split("\0")) for joined in naturally_sorted(map("\0".join, matches))]

    def _match(self, container: Container, pattern: str, inner: bool) -> list[Texts]:
        """With `inner`, the path goes on after the pattern, so only groups match."""
        level: list[tuple[str, Texts, Texts]] = [("", (), ())]  # path, texts, and the names that hold them
        parts = pattern.strip("/").split("/")
        for depth, part in enumerate(parts):
            if "*" not in part:
                level = [(f"{path}/{part}".lstrip("/"), texts, names) for path, texts, names in level]
                continue
            wildcard = re.compile("(.*)".join(map(re.escape, part.split("*"))), re.DOTALL)
            groups_only, above, level = inner or depth < len(parts) - 1, level, []
            for path, texts, names in above:
                children = container.children(path)
                here = [
                    (f"{path}/{child}".lstrip("/"), texts + match.groups(), (*names, child))
                    for child in children
                    if (match := wildcard.fullmatch(child))
                ]
                kept = [entry for entry in here if container.kind(entry[0]) != "array"] if groups_only else here
                if not kept and (not names or self._allowed is None or self._allowed & {*texts, *names}):
                    cause = "only arrays, and no group. End the path there" if here else "nothing"
                    there = "" if here else f". There is {listed(children or container.walk())}"
                    error = field_error(
                        container.file.path, f"{path}/{part}".lstrip("/"), f"`*` matches {cause}{there}"
                    )
                    raise error if here else MissingField.like(error)
                level += kept
        if self._allowed is None:
            return [texts for _, texts, _ in level]
        matches = []
        for path, texts, names in level:
            if self._allowed & (spellings := {path, f"/{path}", *texts, *names}):
                self._unseen -= spellings
                matches.append(texts)
        return matches


def _names_in(array: Array) -> set[str]:
    if math.prod(array.shape) > MAX_GROUP_NAMES or array.nbytes > 64 * MAX_GROUP_NAMES:
        raise array.error(f"its shape {array.shape} is too large for a list of groups. Check `groups`")
    with Store() as store:
        return set(map(as_text, read(array, array.whole, store).ravel().tolist()))


def _fill(pattern: str, texts: Texts) -> str:
    return "".join(part + text for part, text in zip(pattern.split("*"), (*texts, ""), strict=True))


def _split_attribute(container: Container, path: str) -> tuple[str, str | None]:
    if "@" not in path or container.kind(path) == "array":
        return path, None
    owner, _, attribute = path.partition("@")
    return owner.rstrip("/"), attribute


def _get(
    container: Container, decode: bool | None, group: str | None, path: str, attribute: str | None, texts: Texts = ()
) -> FoundField:
    file = container.file.path
    if attribute is None:
        return FoundField(file, group, path, open_array(container, path, decode), texts)
    name = f"{path}@{attribute}"
    try:
        if container.kind(path) is None:
            cause = f"there is no {path!r} to hold the attribute. The file has {listed(container.walk())}"
            raise MissingField.like(field_error(file, name, cause))
        attributes = container.attributes(path)
        if attribute not in attributes:
            cause = f"there is no such attribute. Those that exist: {listed(attributes)}"
            raise MissingField.like(field_error(file, name, cause))
        value = np.asarray(attributes[attribute])
        if value.dtype.kind in "SUO" and all(isinstance(item, str | bytes) for item in value.flat):
            return FoundField(file, group, name, value.astype(object), texts)
        value = as_numeric(value)
        check_deliverable(value.dtype)
    except (Unreadable, *H5PY_FAULTS) as error:
        raise field_error(file, name, error) from error
    return FoundField(file, group, name, value.astype(native(value.dtype)), texts)
