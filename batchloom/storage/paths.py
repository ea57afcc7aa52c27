"""From a path, folder, glob or list file to the data files that it names."""

import glob
import os
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import NamedTuple

from batchloom.errors import DataError
from batchloom.sampling.frozen import naturally_sorted
from batchloom.storage.failures import ObjectNotFound
from batchloom.storage.list_files import ListLine, read_list_file
from batchloom.storage.locations import (
    glob_local,
    glob_remote,
    has_wildcard,
    is_folder,
    list_folder,
    located,
    suffix_of,
)
from batchloom.storage.parallel import parallel_map, parallel_map_if_slow
from batchloom.storage.urls import Url

_MAX_LIST_DEPTH = 8  # lists that nest deeper are taken for a loop


class KnownFormats(NamedTuple):
    """What a search is told of the formats of data files."""

    names: str  # for messages, such as "HDF5, NPZ or NPY"
    suffixes: Collection[str]
    why_no_list: Callable[[str], str | None]  # for a file that is known to be neither: what it is, and the remedy


@dataclass(frozen=True)
class FileSearch:
    """Finds the files that a source names. The same rules serve a disk and a URL, so both give the same order."""

    is_data: Callable[[str], bool]  # picks the data among a folder's files, and tells a data file from a list of them
    formats: KnownFormats
    folder: str = ""  # where relative paths start. By default, the working folder
    depth: int = 0  # how many globs and lists have led here

    def find(self, source: str) -> list[str]:
        """The files of a data file, a folder, a glob or a list file, which is a path or a URL."""
        path = located(source, self.folder)
        if isinstance(path, Url):
            return self._find_remote(path)
        if os.path.isdir(path):
            return self._in_local_folder(path)
        if os.path.isfile(path):
            return self._file_or_list(path)
        if glob.has_magic(source):
            return self._in_local_glob(path)
        raise DataError(f"{path}: there is no such file or folder. Check the path.")

    def _nested(self) -> "FileSearch":
        return replace(self, depth=self.depth + 1)

    def _file_or_list(self, path: str) -> list[str]:
        return [path] if self.is_data(path) else self._in_list(path)

    def _is_clutter(self, name: str) -> bool:
        """Whether a file is hidden or a README."""
        if name.startswith("."):
            return True
        return name.lower().startswith("readme") and suffix_of(name) not in self.formats.suffixes

    # On a disk

    def _in_local_folder(self, folder: str) -> list[str]:
        try:
            names = os.listdir(folder)
        except OSError as error:
            raise DataError(f"{folder}: cannot be opened: {error.strerror}. Check the folder.") from None

        files = self._local_data_among([os.path.join(folder, name) for name in names if not self._is_clutter(name)])
        if not files:
            raise _no_data_in_folder(folder)
        return files

    def _in_local_glob(self, pattern: str) -> list[str]:
        matches = [match for match in glob_local(pattern) if not self._is_clutter(os.path.basename(match))]
        if not matches:
            raise _no_match(pattern)
        files = self._local_data_among(matches)
        if files:
            return files

        # The matches are no data files, so they are folders of them, or else lists.
        folders = [match for match in matches if os.path.isdir(match)]
        sources = naturally_sorted(folders or matches)
        return _concatenated(map(self._nested().find, sources))

    def _local_data_among(self, paths: list[str]) -> list[str]:
        def is_data_if_file(path: str) -> bool | None:
            is_file_or_broken_link = os.path.isfile(path) or not os.path.exists(path)
            return self.is_data(path) if is_file_or_broken_link else None

        verdicts = parallel_map_if_slow(is_data_if_file, paths)
        files = [path for path, verdict in zip(paths, verdicts, strict=True) if verdict is not None]
        are_data = [verdict for verdict in verdicts if verdict is not None]
        return naturally_sorted(_data_and_namesakes(files, are_data))

    # Behind a URL

    def _find_remote(self, url: Url) -> list[str]:
        if has_wildcard(url):
            return self._in_remote_glob(url)
        if not is_folder(url):
            return self._file_or_list(url)

        files = self._remote_data_among(list_folder(url))
        if not files:
            raise _no_data_in_folder(url)
        return files

    def _in_remote_glob(self, pattern: Url) -> list[str]:
        matches = [match for match in glob_remote(pattern) if not self._is_clutter(match.name)]
        if not matches:
            raise _no_match(pattern)
        files = self._remote_data_among(matches)
        if files:
            return files

        # The matches are no data files, so they are folders of them, or else lists.
        folders = [match for match in matches if match.is_known_folder]
        sources = _sorted_urls(folders or matches)
        return _concatenated(map(self._nested()._in_remote_match, sources))

    def _in_remote_match(self, url: Url) -> list[str]:
        """The files in a folder or list that a glob has matched. Brackets in its name are first taken literally."""
        if not url.is_known_folder:
            return self._in_list(url)
        files = self._remote_data_among(list_folder(url))
        if files:
            return files
        return self._find_remote(url)

    def _remote_data_among(self, urls: list[Url]) -> list[str]:
        files = _sorted_urls([url for url in urls if not url.is_known_folder and not self._is_clutter(url.name)])
        are_data = list(parallel_map(self.is_data, files))
        return _data_and_namesakes(list(files), are_data)

    # In a list file

    def _in_list(self, path: str) -> list[str]:
        description = self.formats.why_no_list(path)
        if description is not None:
            raise DataError(f"{path}: it is {description}.")
        lines = read_list_file(path)
        if lines is None:
            names = self.formats.names
            raise DataError(f"{path}: it is not an {names} file, nor a text list of files. Check the path.")
        if self.depth > _MAX_LIST_DEPTH:
            raise DataError(f"{path}: lists of files name each other in a loop. Name data files in it.")

        files_on_line = self._nested()._on_line
        if self.depth == 0:  # only the outermost list gets threads, or lists that name each other would multiply them
            files = _concatenated(parallel_map_if_slow(files_on_line, lines))
        else:
            files = _concatenated(map(files_on_line, lines))
        if not files:
            raise DataError(f"{path}: this list names no files. Put one path on each line.")
        return files

    def _on_line(self, line: ListLine) -> list[str]:
        if isinstance(line.list_path, Url):
            url = line.url_in_remote_list()
            try:
                return self._find_remote(url)
            except ObjectNotFound as error:
                raise DataError(f"{line.where}: {error}", file=error.file) from None
        if line.is_url:
            return replace(self, folder="").find(line.unquoted)
        return _concatenated(map(self.find, line.local_paths(self.folder, self.formats.names)))


def _concatenated(lists: Iterable[list[str]]) -> list[str]:
    return list(chain.from_iterable(lists))


def _sorted_urls(urls: list[Url]) -> list[Url]:
    """In the order that the same names would have on a disk, where they are not quoted."""
    by_path = {url.path: url for url in urls}
    return [by_path[path] for path in naturally_sorted(by_path)]


def _data_and_namesakes(files: list[str], are_data: list[bool]) -> list[str]:
    """The data files, and those named like them: a damaged shard must be an error, and not be skipped."""
    data_files = set(compress(files, are_data))
    if len(data_files) == len(files):
        return files
    data_patterns = set(map(_name_pattern, data_files))
    return [path for path in files if path in data_files or _name_pattern(path) in data_patterns]


def _name_pattern(path: str) -> str:
    """What the names of one set of shards share: the suffix, or else the name with its numbers made alike."""
    name = re.sub(r"\d+", "0", os.path.basename(path).lower())
    _, suffix = os.path.splitext(name)
    return suffix or name


def _no_data_in_folder(folder: str) -> DataError:
    return DataError(f"{folder}: the folder holds no data files. For subfolders, use a glob with `**`.")


def _no_match(pattern: str) -> DataError:
    return DataError(f"{pattern}: no file matches this pattern. Check the folder and the pattern.")
