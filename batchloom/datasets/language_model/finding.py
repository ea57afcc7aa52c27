"""Which files a source of tokens names. A text file can be a corpus, or a list of files."""

import os
import re
from typing import Any

from batchloom.config_values import launch_folder, plain
from batchloom.datasets.sources import Source, parse_source
from batchloom.formats.paths import DATA_SUFFIXES, decode_text, is_array_file
from batchloom.formats.tokens import RAW_SUFFIXES, TEXT_SUFFIXES, suffix_of
from batchloom.io.locations import appended, is_file, located, with_suffix
from batchloom.io.store import peek
from batchloom.io.urls import Url, is_url

_TOKEN_SUFFIXES = DATA_SUFFIXES | RAW_SUFFIXES | {".idx"}
_HEAD_BYTES = 8192


def find_token_files(source: Any, split: str) -> Source:
    folder, named = launch_folder(), set()

    def spelled_out(value: Any) -> Any:
        """Notes the paths, and completes those that are Megatron's prefixes."""
        if isinstance(value, list):
            return [spelled_out(item) for item in value]
        if isinstance(value, dict) and "path" in value:
            return value | {"path": spelled_out(value["path"])}
        if isinstance(value, str):
            path = located(value.replace("{split}", split), folder)
            named.add(path)
            if _is_prefix(path):
                return appended(path if isinstance(path, Url) else value, ".bin")
        return value

    def is_data(path: str) -> bool:
        suffix = suffix_of(path)
        if suffix in _TOKEN_SUFFIXES or is_array_file(path):
            return True
        # A folder's other files, such as meta.pkl or a vocabulary, are no tokens.
        return (suffix in TEXT_SUFFIXES or path in named) and not _is_list(path, folder)

    found = parse_source(spelled_out(plain(source)), split, keys=("path", "weight", "share"), is_data=is_data)
    for leaf in found.leaves():
        files = set(leaf.files)
        paired = [(file, with_suffix(file, ".bin") if suffix_of(file) == ".idx" else file) for file in leaf.files]
        leaf.files = [data for file, data in paired if data == file or data not in files]
    return found


def _is_prefix(path: str) -> bool:
    if isinstance(path, Url) and (suffix_of(path) in _TOKEN_SUFFIXES or path.endswith("/") or "*" in path):
        return False  # not worth a request
    return not (os.path.isdir(path) or is_file(path)) and is_file(appended(path, ".idx"))


def _is_list(path: str, folder: str) -> bool:
    """Whether most of the first lines are paths. They need not exist: a list with wrong paths is still no corpus."""
    head = peek(path, 0, _HEAD_BYTES)
    try:
        lines = [line.strip("\x1a\ufeff \t") for line in decode_text(head).splitlines()]
    except UnicodeDecodeError:
        return False
    names = [re.split(r"\s+#", line)[0].strip("\"'“”‘’") for line in lines if not line.startswith("#")]  # noqa: RUF001
    names = [os.path.expanduser(name) for name in names if name][:20]
    roots = (os.path.dirname(path), folder)

    def is_path(name: str) -> bool:
        name = Url(name) if is_url(name) else name  # without its query
        if suffix_of(name) in _TOKEN_SUFFIXES | TEXT_SUFFIXES or re.fullmatch(r"\S*/\*+", name):
            return True
        return bool(name.strip("./")) and any(os.path.exists(os.path.join(root, name)) for root in roots)

    return 2 * sum(map(is_path, names)) > len(names)
