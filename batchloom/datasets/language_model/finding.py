"""Which files a source of tokens names. A text file can be a corpus, or a list of files."""

import contextlib
import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from batchloom.config_values import launch_folder, plain, with_split_name
from batchloom.datasets.sources import Source, parse_source
from batchloom.errors import DataError
from batchloom.formats.detection import DATA_SUFFIXES, find_files, is_array_file
from batchloom.formats.tokens import RAW_SUFFIXES, TEXT_SUFFIXES
from batchloom.storage.list_files import decode_text, lines_of
from batchloom.storage.locations import appended, is_file, located, suffix_of, with_suffix
from batchloom.storage.store import peek
from batchloom.storage.urls import Url, is_url

_TOKEN_SUFFIXES = DATA_SUFFIXES | RAW_SUFFIXES | {".idx"}
_TABLE_SUFFIXES = (".parquet", ".arrow")

# How much of a text file is looked at to tell a list of files from a corpus.
_HEAD_BYTES = 8192
_HEAD_NAMES = 20

_FOLDER_GLOB = re.compile(r"\S*/\*+")


def find_token_files(source: Any, split: str) -> Source:
    """Parse a source of tokens. A Megatron pair, named by either file or by their prefix, becomes its `.bin`."""
    folder = launch_folder()
    named_paths: set[str] = set()
    named_folders: dict[str, str] = {}  # by the folder, what names all of it

    def with_prefixes_completed(value: Any) -> Any:
        """The same source with `.bin` after each Megatron prefix. It also fills `named_paths`."""
        if isinstance(value, list):
            return [with_prefixes_completed(item) for item in value]
        if isinstance(value, dict) and "path" in value:
            return value | {"path": with_prefixes_completed(value["path"])}
        if isinstance(value, str):
            path = located(with_split_name(value, split), folder)
            named_paths.add(path)
            named_folders[path.removesuffix("/*").rstrip("/")] = path
            if _is_megatron_prefix(path):
                return appended(path if isinstance(path, Url) else value, ".bin")
        return value

    @functools.cache
    def names_tables(parent: str) -> bool:
        """Text that the same folder or glob names is their README, or belongs to their tokenizer."""
        with contextlib.suppress(DataError, KeyError):
            return bool(find_files(named_folders[parent], lambda path: suffix_of(path) in _TABLE_SUFFIXES))
        return False

    def is_data(path: str) -> bool:
        suffix = suffix_of(path)
        if suffix in _TOKEN_SUFFIXES or is_array_file(path):
            return True
        # A folder's other files, such as meta.pkl or a vocabulary, are no tokens.
        may_be_data = path in named_paths or (suffix in TEXT_SUFFIXES and not names_tables(os.path.dirname(path)))
        return may_be_data and not _is_file_list(path, folder)

    completed = with_prefixes_completed(plain(source))
    parsed = parse_source(completed, split, keys=("path", "weight", "share"), is_data=is_data)
    for leaf in parsed.leaves():
        leaf.files = _without_index_files(leaf.files)
    return parsed


def _without_index_files(files: list[str]) -> list[str]:
    """Replace each `.idx` with its `.bin`, or drop it if that is among the files already."""
    all_files = set(files)
    data_files = []
    for file in files:
        if suffix_of(file) != ".idx":
            data_files.append(file)
        elif with_suffix(file, ".bin") not in all_files:
            data_files.append(with_suffix(file, ".bin"))
    return data_files


def _is_megatron_prefix(path: str) -> bool:
    """Whether nothing has this name, but `<path>.idx` exists."""
    if isinstance(path, Url) and (suffix_of(path) in _TOKEN_SUFFIXES or path.endswith("/") or "*" in path):
        return False  # not worth a request
    if os.path.isdir(path) or is_file(path):
        return False
    return is_file(appended(path, ".idx"))


def _is_file_list(path: str, folder: str) -> bool:
    """Whether most of the first lines are paths. They need not exist: a list with wrong paths is still no corpus."""
    head = peek(path, 0, _HEAD_BYTES)
    try:
        lines = lines_of(path, decode_text(head))
    except UnicodeDecodeError:
        return False
    names = [os.path.expanduser(line.unquoted) for line in lines if line.unquoted][:_HEAD_NAMES]
    roots = (os.path.dirname(path), folder)
    paths = [name for name in names if _looks_like_path(name, roots)]
    return len(paths) > len(names) / 2


def _looks_like_path(name: str, roots: Sequence[str]) -> bool:
    if is_url(name):
        name = Url(name)  # so that its suffix is found without its query
    if suffix_of(name) in _TOKEN_SUFFIXES | TEXT_SUFFIXES or _FOLDER_GLOB.fullmatch(name):
        return True
    if not name.strip("./"):  # such a line would exist as a folder, whatever the text is
        return False
    return any(os.path.exists(os.path.join(root, name)) for root in roots)
