"""What the names of a source's files say: the split that each belongs to, and which hold different fields."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from batchloom.cli.inspection.array_names import is_target
from batchloom.config_values import launch_folder, split_as_text
from batchloom.datasets.sources import parse_source
from batchloom.errors import DataError
from batchloom.formats.array import Array
from batchloom.formats.detection import DATA_SUFFIXES, FORMATS, find_files, is_array_file
from batchloom.storage.locations import suffix_of
from batchloom.storage.urls import is_url

_SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLIT_WORDS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
_MAX_JOINED_FIELDS = 6  # with more names, one that is like a label's is so by chance
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def split_folders(source: str | list[str]) -> list[str]:
    """The subfolders of a local folder, if they are such as `train` and `val` and it holds no data itself."""
    if not isinstance(source, str) or not os.path.isdir(source):
        return []
    names = [name for word in _SPLIT_WORDS for name in (word, word.title())]
    found = {_SPLIT_WORDS[name.lower()]: name for name in names if os.path.isdir(os.path.join(source, name))}
    if "train" not in found or len(found) == 1:  # alone, it may be a class of images
        return []
    markers = [marker for file_format in FORMATS.values() for marker in file_format.markers]
    if any(name in markers or suffix_of(name) in DATA_SUFFIXES for name in os.listdir(source)):
        return []
    return [os.path.join(source, name) for name in found.values()]


def files_of_splits(source: str | list[str]) -> list[str]:
    """The files of a folder or glob, if they are of several splits. A dataset takes such tables only one by one."""
    try:
        paths = find_files(source, is_array_file, launch_folder(), ranked=True) if isinstance(source, str) else []
    except DataError:
        return []
    return _as_sources(paths) if files_by_split(paths) else []


def files_by_split(paths: Sequence[str]) -> dict[str, list[str]]:
    """The files of each split. It is empty unless the names tell training files from those of another split."""
    by_split = defaultdict(list)
    for path, words in _own_words(paths).items():
        splits = [_SPLIT_WORDS[word.lower()] for word in words if word.lower() in _SPLIT_WORDS]
        if splits:
            by_split[splits[0]].append(path)
    if "train" not in by_split or len(by_split) == 1:
        return {}
    return {split: by_split[split] for split in ("train", "val", "test") if split in by_split}


def fields_of_files(arrays: Mapping[str, Array]) -> dict[str, str]:
    """For files of one array each, such as X_train.npy and y_train.npy: the field that each holds a part of.

    It is empty if they seem to be shards of one field.
    """
    keys = {}
    for path, words in _own_words(list(arrays)).items():
        keys[path] = "_".join(word for word in words if word.lower() not in _SPLIT_WORDS) or "x"
    examples = {key: arrays[path] for path, key in keys.items()}

    has_input_and_target = len(set(map(is_target, examples))) == 2 and len(examples) <= _MAX_JOINED_FIELDS
    forms = {(len(array.shape), _name_in_file(array)) for array in examples.values()}
    return keys if has_input_and_target or len(forms) == len(examples) > 1 else {}


def _name_in_file(array: Array) -> str:
    return "" if suffix_of(array.file.path) == ".npy" else array.name


def _own_words(paths: Sequence[str]) -> dict[str, list[str]]:
    """The words in each path, without its suffix and those at the start that all paths have."""
    words = {path: _WORD.findall(os.path.splitext(path)[0]) for path in paths}
    shared = len(os.path.commonprefix(list(words.values())))  # noqa: RUF071 - these are lists
    return {path: own[shared:] for path, own in words.items()}


def _as_sources(paths: Sequence[str]) -> list[str]:
    return [path if is_url(path) else split_as_text(path) for path in paths]


def short_source(paths: Sequence[str]) -> str | list[str]:
    """A source that names just these files: their folder or a glob if one does, and else the list of them."""
    texts = _as_sources(paths)
    if len(texts) == 1:
        return texts[0]

    folder, name = os.path.split(texts[0])
    for candidate in (folder, f"{folder}/{re.sub(r'[0-9]+(?=.*[.])', '*', name)}"):
        try:
            if [path for leaf in parse_source(candidate, "train").leaves() for path in leaf.files] == list(paths):
                return candidate
        except DataError:
            continue
    return texts
