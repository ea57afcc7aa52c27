"""A guess at the options for some files, and what names say about arrays."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from batchloom.formats.array import Array
from batchloom.formats.dtypes import is_text

_ADDED_KEYS = {"index", "window_mask", "patch_origin", "replaced"}
_ADDED_SUFFIXES = ("_lengths", "_shapes", "_mask")
_LABEL_WORDS = {"y", "label", "labels", "target", "targets", "class", "classes", "category", "gt", "truth", "celltype"}
_WEAK_LABEL_WORDS = {"type", "cluster", "clusters", "annotation", "leiden", "louvain", "condition"}
_ID_WORDS = {"id", "ids", "idx", "index", "indices", "uid", "uuid", "barcode", "barcodes", "filename", "filenames"}
_NAME_WORDS = {"name", "names", "key", "keys", "path", "paths"}
_INTERNAL = re.compile(r"(^|/)(#refs#|#subsystem#|__categories|_i_[^/]+|_p_[^/]+)(/|$)|^_types/")


class Choice(NamedTuple):
    """A field for the config."""

    path: str
    size: int  # of all its values, in any one unit
    row_axis: int | None = 0
    array: Array | None = None  # the first, unless the field is an attribute

    @property
    def categorical(self) -> bool:
        return self.array is not None and self.array.meaning.names is not None

    @property
    def identifies(self) -> bool:
        """Whether it only tells samples apart: a number or a text for each, with a name that says so."""
        if self.array is None or self.categorical:
            return False
        single = sum(length > 1 for length in self.array.shape) <= (0 if self.row_axis is None else 1)
        return single and is_id(self.path, is_text(self.array.dtype))


@dataclass
class Guess:
    choices: Sequence[Choice]
    reason: str
    doubt: str = ""  # why it may be wrong, and what to set then
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """The input comes first and the label second, which is where models look for them."""
        main = max(self.choices, key=lambda choice: (not choice.identifies, choice.size))
        others = [choice for choice in self.choices if choice is not main]
        self.ids = [choice.path for choice in others if choice.identifies]
        others = [choice for choice in others if choice.path not in self.ids]
        self.choices = [main, *sorted(others, key=_label_rank)]

    def as_options(self) -> dict[str, Any]:
        paths = [choice.path for choice in self.choices]
        keys = _keys_for(paths)
        axes = {choice.row_axis for choice in self.choices}
        fields: dict[str, Any] = dict(zip(keys, paths, strict=True))
        if len(axes) > 1:
            for key, choice in zip(keys, self.choices, strict=True):
                if choice.row_axis:
                    fields[key] = {"path": choice.path, "row_axis": choice.row_axis}
            return {"fields": fields, **self.options}
        shared_axis = {} if axes == {0} else {"row_axis": axes.pop()}
        return {"fields": paths if keys == paths else fields, **shared_axis, **self.options}


def words_of(path: str) -> list[str]:
    """Those of an array's own name: `obs/CellID` has `cell` and `id`."""
    name = re.split(r"[/.@]", path)[-1]
    return [word.lower() for word in re.findall(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+", name)]


def is_label(path: str) -> bool:
    return not _LABEL_WORDS.isdisjoint(words_of(path))


def is_id(path: str, text: bool = False) -> bool:
    """Whether it tells samples apart. A `class_id` or `cluster_id` does not."""
    words = set(words_of(path))
    named_so = words & _ID_WORDS or (text and words & _NAME_WORDS)
    return bool(named_so) and not words & (_LABEL_WORDS | _WEAK_LABEL_WORDS)


def is_internal(path: str) -> bool:
    """Whether it is the bookkeeping of MATLAB, AnnData, PyTables or JLD2."""
    return bool(_INTERNAL.search(path))


def _label_rank(choice: Choice) -> tuple[bool, ...]:
    weak = not _WEAK_LABEL_WORDS.isdisjoint(words_of(choice.path))
    return not is_label(choice.path), not weak, is_id(choice.path), not choice.categorical


def _keys_for(paths: list[str]) -> list[str]:
    """Short batch keys. They never start with `_`, so that no file can slip a `_target_` into the config."""
    for depth in (1, 2, 64):
        tails = ["/".join(re.split(r"[/.@]", path.replace("{split}", ""))[-depth:]) for path in paths]
        keys = [re.sub(r"[^A-Za-z0-9]+", "_", tail).strip("_") or "x" for tail in tails]
        if len(set(keys)) == len(keys):
            break
    else:
        keys = [f"{key}_{number}" for number, key in enumerate(keys, 1)]
    added = _ADDED_KEYS | {key + suffix for key in keys for suffix in _ADDED_SUFFIXES}
    for number, key in enumerate(keys):
        while key in added or key in keys[:number]:
            key += "_stored"
        keys[number] = key
    return keys
