"""Finding the arrays and attributes that `fields` names in one file."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from batchloom.datasets.samples import one_sample
from batchloom.errors import DataError, listed
from batchloom.storage.array import Array, Container, field_error
from batchloom.storage.dtypes import check_deliverable, native
from batchloom.storage.files import OpenFiles, Unreadable
from batchloom.storage.h5py_array import H5PY_FAULTS
from batchloom.storage.paths import naturally_sorted


class Found(NamedTuple):
    """A field in one file, or in one match of `*` there."""

    file: str
    group: str | None
    name: str
    value: Array | np.ndarray  # an attribute is its value


def parse_fields(fields: Any, split: str) -> dict[str, str] | None:
    """A mapping of batch key to path."""
    if fields is None:
        return None
    paths = [fields] if isinstance(fields, str) else fields
    if isinstance(paths, list) and all(isinstance(path, str) for path in paths):
        paths = {path: path for path in paths}
    if not (isinstance(paths, Mapping) and paths and all(isinstance(p, str) and p for p in paths.values())):
        raise ValueError(f"fields={fields!r} must be a list of array paths, or a mapping of batch key to path.")
    return {str(key): path.replace("{split}", split) for key, path in paths.items()}


def default_fields(container: Container) -> dict[str, str]:
    names = naturally_sorted(name for name in container.children("") if container.kind(name) == "array")
    if not names:
        raise DataError(
            f"{container.file.path}: there is no array at its top level. "
            f"Set `fields` from those that exist: {listed(container.walk())}."
        )
    return {name: name for name in names}


class FieldFinder:
    """Finds fields file after file, and remembers which of the names in `groups` turned up."""

    def __init__(self, groups: Any, split: str) -> None:
        self.groups = groups.replace("{split}", split) if isinstance(groups, str) else groups
        self._unseen = set() if groups is None or isinstance(groups, str) else set(map(str, groups))
        self._used = False

    def find(self, container: Container, fields: Mapping[str, str]) -> dict[str, list[Found]]:
        file, allowed = container.file.path, self._allowed(container)
        places = {key: _split_attribute(container, path) for key, path in fields.items()}
        patterns = {
            key: path[: (path + "/").index("/", path.rindex("*"))]
            for key, (path, _) in places.items()
            if "*" in path and (container.format == "NPY" or container.kind(path) is None)
        }
        # A match for one field must exist for all, so that a group which lacks a field is an error.
        matches: dict[tuple[str, ...], None] = {}
        for pattern, inner in {(pattern, pattern != places[key][0]) for key, pattern in patterns.items()}:
            matches |= self._match(container, pattern, inner, allowed)
        if isinstance(self.groups, str) and patterns:
            self.finish(file)
        ordered = [tuple(joined.split("\0")) for joined in naturally_sorted(map("\0".join, matches))]
        self._used |= bool(patterns)
        found: dict[str, list[Found]] = {key: [] for key in fields}
        for key in fields.keys() - patterns.keys():
            found[key].append(_get(container, None, *places[key]))
        for texts in ordered:
            for key, pattern in patterns.items():
                path, attribute = places[key]
                if pattern.count("*") != len(texts):
                    raise ValueError(f"The paths in `fields` have different numbers of `*`: {listed(fields.values())}.")
                found[key].append(_get(container, _fill(pattern, texts), _fill(path, texts), attribute))
        return found

    def finish(self, place: object) -> None:
        if self.groups is not None and not self._used and not isinstance(self.groups, str):
            raise ValueError("`groups` names what `*` may match, but no path in `fields` has a `*`.")
        if self._unseen:
            missing = listed(naturally_sorted(self._unseen))
            raise DataError(f"{place}: `groups` names {missing}, which `*` does not match. Check the names.")

    def _allowed(self, container: Container) -> set[str] | None:
        if not isinstance(self.groups, str):
            return None if self.groups is None else set(map(str, self.groups))
        array = container.array(self.groups)
        with OpenFiles() as files:
            names = one_sample({"names": array.read(array.whole, files).reshape(1, -1)}, 0)["names"]
        self._unseen = set(map(str, names))
        return set(self._unseen)

    def _match(
        self, container: Container, pattern: str, inner: bool, allowed: set[str] | None
    ) -> dict[tuple[str, ...], None]:
        """For each match, the text that each `*` stands for. With `inner`, only groups match."""
        level: list[tuple[str, tuple[str, ...], tuple[str, ...]]] = [("", (), ())]  # path, texts, names
        for part in pattern.strip("/").split("/"):
            if "*" not in part:
                level = [(f"{path}/{part}".lstrip("/"), texts, names) for path, texts, names in level]
                continue
            wildcard = re.compile("(.*)".join(map(re.escape, part.split("*"))), re.DOTALL)
            level = [
                (f"{path}/{child}".lstrip("/"), texts + match.groups(), (*names, child))
                for path, texts, names in level
                for child in container.children(path)
                if (match := wildcard.fullmatch(child))
            ]
        if not level:
            parent = pattern[: pattern.index("*")].rpartition("/")[0]
            there = listed(container.children(parent.strip("/")) or container.walk())
            raise field_error(container.file.path, pattern, f"`*` matches nothing. The file has {there}")
        matches: dict[tuple[str, ...], None] = {}
        for path, texts, names in level:
            spellings = {path, *texts, *names}
            if (allowed is None or allowed & spellings) and not (inner and container.kind(path) == "array"):
                self._unseen -= spellings
                matches[texts] = None
        if not matches and allowed is None:
            raise field_error(container.file.path, pattern, "`*` matches only arrays, and no group. End the path there")
        return matches


def _fill(pattern: str, texts: tuple[str, ...]) -> str:
    return "".join(part + text for part, text in zip(pattern.split("*"), (*texts, ""), strict=True))


def _split_attribute(container: Container, path: str) -> tuple[str, str | None]:
    if "@" not in path or container.kind(path) == "array":
        return path, None
    owner, _, attribute = path.partition("@")
    return owner.rstrip("/"), attribute


def _get(container: Container, group: str | None, path: str, attribute: str | None) -> Found:
    file = container.file.path
    if attribute is None:
        return Found(file, group, path, container.array(path))
    name = f"{path}@{attribute}"
    try:
        if container.kind(path) is None:
            raise Unreadable(f"there is no {path!r} to hold the attribute. The file has {listed(container.walk())}")
        attributes = container.attributes(path)
        if attribute not in attributes:
            raise Unreadable(f"there is no such attribute. Those that exist: {listed(attributes)}")
        value = np.asarray(attributes[attribute])
        if value.dtype.kind in "SUO" and all(isinstance(item, str | bytes) for item in value.flat):
            return Found(file, group, name, value.astype(object))
        check_deliverable(value.dtype)
    except (Unreadable, *H5PY_FAULTS) as error:
        raise field_error(file, name, error) from error
    return Found(file, group, name, value.astype(native(value.dtype)))
