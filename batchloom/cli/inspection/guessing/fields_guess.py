"""One guess at the `fields` and `row_axis` of some files."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from batchloom.cli.inspection.array_names import is_id, is_label, is_plain_label, is_target, is_weak_label, path_parts
from batchloom.config_values import split_as_text
from batchloom.formats.array import Array
from batchloom.formats.dtypes import is_text

# Datasets add these keys to a batch, and keys that end so. No field may take one of them.
_RESERVED_KEYS = {"index", "window_mask", "patch_origin", "replaced"}
_RESERVED_SUFFIXES = ("_lengths", "_shapes", "_mask")

# A key is made of the last name in a path. If keys then collide, it takes two names, and then in effect all.
_KEY_DEPTHS = (1, 2, 64)


class GuessedField(NamedTuple):
    """One field of a guess."""

    path: str
    size: int  # of all its values, in any one unit; the largest that is no label is taken to be the input
    row_axis: int | None = 0
    array: Array | None = None  # the first of its arrays, if it has any

    @property
    def config_path(self) -> str:
        """The path, in which `{split}` stays text if the file has it in a name."""
        is_in_name = self.array is None or "{split}" in self.array.name
        return split_as_text(self.path) if is_in_name else self.path

    @property
    def is_categorical(self) -> bool:
        return self.array is not None and self.array.meaning.names is not None

    @property
    def has_one_value(self) -> bool:
        """Whether it has one number or text for each sample. A value of varying length, such as a file, is more."""
        if self.array is None or (self.array.dtype.hasobject and not is_text(self.array.dtype)):
            return self.size == 0
        long_axes = [length for length in self.array.shape if length > 1]
        return len(long_axes) <= (0 if self.row_axis is None else 1)

    @property
    def holds_ids(self) -> bool:
        """Whether it only tells samples apart: it has one number or text for each, and a name that says so."""
        if self.array is None or self.is_categorical:
            return False
        return self.has_one_value and is_id(self.path, holds_text=is_text(self.array.dtype))


class FieldsGuess:
    """Fields that seem to make up the samples, with the reason to think so.

    Attributes:
        fields: The input first and the likeliest label second, which is where models look for them.
        id_paths: The fields that were left out, because they only tell samples apart.
        reason: One or two sentences for the user.
        doubt: Why the guess may be wrong, and what to set then. It is empty if the guess is sure.
        options: Other options that these fields need.
        episodes: The source's key of that name, if the files seem to mark them.
    """

    def __init__(
        self, fields: Sequence[GuessedField], reason: str, doubt: str = "", options: dict[str, Any] | None = None
    ) -> None:
        self.reason = reason
        self.doubt = doubt
        self.options = options or {}
        self.episodes: dict[str, Any] | None = None

        model_input = max(fields, key=_input_rank)
        others = [field for field in fields if field is not model_input]
        self.id_paths = [field.path for field in others if field.holds_ids]
        others = [field for field in others if not field.holds_ids]
        self.fields = [model_input, *sorted(others, key=_label_rank)]

    @property
    def keys(self) -> list[str]:
        """The batch key of each field."""
        return _batch_keys([field.path for field in self.fields])

    def along(self, row_axis: int | None) -> "FieldsGuess":
        """The guess that the same fields have their samples along another axis."""
        fields = [field._replace(row_axis=row_axis) for field in self.fields]
        return FieldsGuess(fields, self.reason, self.doubt, self.options)

    def as_options(self) -> dict[str, Any]:
        """The guess as options for a DataModule."""
        paths = [field.config_path for field in self.fields]
        keys = self.keys
        field_specs: dict[str, Any] = dict(zip(keys, paths, strict=True))

        row_axes = {field.row_axis for field in self.fields}
        if len(row_axes) > 1:
            for key, field in zip(keys, self.fields, strict=True):
                if field.row_axis:
                    field_specs[key] = {"path": field.config_path, "row_axis": field.row_axis}
            return {"fields": field_specs} | self.options

        options: dict[str, Any] = {"fields": paths if keys == paths else field_specs}
        (row_axis,) = row_axes
        if row_axis != 0:
            options["row_axis"] = row_axis
        return options | self.options


def _input_rank(field: GuessedField) -> tuple[int, ...]:
    """A sort key that puts the likeliest input last."""
    is_input = not is_target(field.path)
    return not field.holds_ids, not field.has_one_value, is_input, field.size


def _label_rank(field: GuessedField) -> tuple[bool, ...]:
    """A sort key that puts the likeliest label first."""
    return (
        not is_plain_label(field.path),
        not is_label(field.path),
        not is_target(field.path),
        not is_weak_label(field.path),
        is_id(field.path),
        not field.is_categorical,
    )


def _batch_keys(paths: list[str]) -> list[str]:
    """A short key for each path, which collides neither with another nor with one that a dataset adds."""
    short_keys = _shortest_distinct_keys(paths)
    taken = _RESERVED_KEYS | {key + suffix for key in short_keys for suffix in _RESERVED_SUFFIXES}

    keys = []
    for key in short_keys:
        while key in taken:
            key += "_stored"
        keys.append(key)
        taken.add(key)
    return keys


def _shortest_distinct_keys(paths: list[str]) -> list[str]:
    for depth in _KEY_DEPTHS:
        keys = [_key_for(path, depth) for path in paths]
        if len(set(keys)) == len(keys):
            return keys
    return [f"{key}_{number}" for number, key in enumerate(keys, start=1)]


def _key_for(path: str, depth: int) -> str:
    """A key from the last `depth` names. It never starts with `_`, so no file can slip a `_target_` into a config."""
    names = path_parts(path.replace("{split}", ""))
    tail = "/".join(names[-depth:])
    key = re.sub(r"[^A-Za-z0-9]+", "_", tail).strip("_")
    return key or "x"
