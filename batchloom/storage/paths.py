"""From a path, folder, glob or list file to the data files that it names."""

import glob
import os
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from itertools import chain, compress, islice
from typing import NamedTuple

from batchloom.errors import DataError
from batchloom.sampling.frozen import naturally_sorted
from batchloom.storage.braces import expand_braces
from batchloom.storage.failures import AccessDenied, ObjectNotFound
from batchloom.storage.list_files import ListLine, read_list_file
from batchloom.storage.locations import (
    as_on_disk,
    is_folder,
    kind_of,
    list_folder,
    located,
    matches_of,
    suffix_of,
)
from batchloom.storage.parallel import parallel_map_if_slow
from batchloom.storage.protocol import FOLDER
from batchloom.storage.urls import Url, has_wildcard

_MAX_LIST_DEPTH = 8  # lists that nest deeper are taken for a loop
_BY_PRODUCT = re.compile(r"_(common_)?metadata|cache-[0-9a-f]{16}.*\.arrow")
IMAGE_LABELS = "metadata.parquet"  # as Hugging Face's folders of images have it
_PACKED = (".gz", ".bz2", ".xz", ".zst")
_FILES_DESCRIBED = 8  # of a folder without data, which are looked at to say what it holds instead


class KnownFormats(NamedTuple):
    """What a search is told of the formats of data files."""

    names: str  # for messages, such as "HDF5, NPZ or NPY"
    suffixes: Collection[str]
    describe: Callable[[str], str | None]  # for a file that is known to be neither data nor a list: what it is
    describe_text: Callable[[str], str | None]  # the same for one that may be a list, if it turns out not to be
    in_marked: Callable[[str], list[str]]  # the data in a folder that a file in it gives away, as in a Zarr store
    choose: Callable[[list[str], list[str]], list[str]]  # the data among the data files and folders that lie together
    claims_folder: Callable[[str], bool]  # whether a folder that has none of that is itself the data
    member_suffixes: tuple[str, ...] = ()  # of the files that make up such a folder, and are no data by themselves


@dataclass(frozen=True)
class FileSearch:
    """Finds the files that a source names. The same rules serve a disk and a URL, so both give the same order."""

    is_data: Callable[[str], bool]  # picks the data among a folder's files, and tells a data file from a list of them
    formats: KnownFormats
    folder: str = ""  # where relative paths start. By default, the working folder
    depth: int = 0  # how many globs and lists have led here

    def find(self, source: str) -> list[str]:
        """The files of a data file, a folder, a glob or a list file, which is a path or a URL."""
        if source.startswith("pipe:"):
            raise DataError("A `pipe:` source is a command, which is never run. Give the URL of the shards itself.")
        path = located(source, self.folder)
        if "{" in source and not os.path.exists(path) and (names := expand_braces(source)) != [source]:
            return _concatenated(parallel_map_if_slow(self.find, names))
        try:
            names_folder = is_folder(path)
        except (ObjectNotFound, AccessDenied):  # a server that lists nothing knows no folders
            if isinstance(path, Url) and (found := self.formats.in_marked(path)):
                path.info = FOLDER
                return found
            raise
        if names_folder:
            return self._in_folder(path)
        names_one_file = not has_wildcard(path) if isinstance(path, Url) else os.path.isfile(path)
        if names_one_file:
            return [path] if self.is_data(path) else self._in_list(path)
        if isinstance(path, Url) or glob.has_magic(source):
            return self._in_glob(path)
        raise DataError(f"{path}: there is no such file or folder. Check the path.")

    def _nested(self) -> "FileSearch":
        return replace(self, depth=self.depth + 1)

    def _in_folder(self, folder: str) -> list[str]:
        if files := self.formats.in_marked(folder):
            return files
        # A million images are neither sorted nor looked into.
        others = (path for path in list_folder(folder) if not path.lower().endswith(self.formats.member_suffixes))
        entries = self._sorted_without_clutter(others)
        files = self._data_among(entries)
        if all(os.path.basename(path) == IMAGE_LABELS for path in files) and self.formats.claims_folder(folder):
            return [folder]
        if files:
            return files
        for path in islice(filter(_may_be_file, entries), _FILES_DESCRIBED):
            if description := self.formats.describe(path) or self.formats.describe_text(path):
                raise DataError(f"{folder}: the folder holds no data files. {path} is {description}.")
        raise DataError(f"{folder}: the folder holds no data files. For subfolders, use a glob with `**`.")

    def _in_glob(self, pattern: str) -> list[str]:
        matches = self._sorted_without_clutter(matches_of(pattern))
        if not matches:
            raise DataError(f"{pattern}: no file matches this pattern. Check the folder and the pattern.")
        files = self._data_among(matches)
        if files:
            return files

        # The matches are no data files, so they are folders of them, or else lists.
        nested = self._nested()
        folders = list(filter(_is_listed_folder, matches))
        if folders:
            return _concatenated(map(nested._in_folder, folders))
        return _concatenated(map(nested._in_list if isinstance(pattern, Url) else nested.find, matches))

    def _data_among(self, paths: list[str]) -> list[str]:
        def is_data_if_file(path: str) -> bool | None:
            return self.is_data(path) if _may_be_file(path) else None

        verdicts = parallel_map_if_slow(is_data_if_file, paths)
        files = [path for path, verdict in zip(paths, verdicts, strict=True) if verdict is not None]
        are_data = [verdict for verdict in verdicts if verdict is not None]
        others = [path for path, verdict in zip(paths, verdicts, strict=True) if verdict is None]
        return self.formats.choose(data_and_namesakes(files, are_data), list(filter(_is_listed_folder, others)))

    def _sorted_without_clutter(self, paths: Iterable[str]) -> list[str]:
        """In natural order. URLs are ordered as the same names would be on a disk, where they are not quoted."""
        by_name = {as_on_disk(path): path for path in paths}
        folder = os.path.commonprefix(list(by_name)).rpartition("/")[0]  # noqa: RUF071 - it has no say in the order
        names = naturally_sorted(name[len(folder) :] for name in by_name)
        return [by_name[folder + name] for name in names if not self._is_clutter(os.path.basename(name))]

    def _is_clutter(self, name: str) -> bool:
        """Whether a file is hidden, a README, or what Dask, Spark or `datasets` leave beside the data."""
        if name.startswith(".") or _BY_PRODUCT.fullmatch(name):
            return True
        return name.lower().startswith("readme") and suffix_of(name) not in self.formats.suffixes

    def _in_list(self, path: str) -> list[str]:
        description = self.formats.describe(path)
        if description is not None:
            raise DataError(f"{path}: it is {description}.")
        lines = read_list_file(path)
        if lines is None:
            names = self.formats.names
            raise DataError(f"{path}: it is not an {names} file, nor a text list of files. Convert it to one of those.")
        if self.depth > _MAX_LIST_DEPTH:
            raise DataError(f"{path}: lists of files name each other in a loop. Name data files in it.")

        files_on_line = self._nested()._on_line
        if lines and (description := self.formats.describe_text(path)):
            try:
                files_on_line(lines[0])
            except DataError as error:
                raise DataError(f"{path}: it is {description}. As a list of files it fails at {error}") from None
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
                return self.find(url)
            except ObjectNotFound as error:
                raise DataError(f"{line.where}: {error}", file=error.file) from None
        if line.is_url:
            return replace(self, folder="").find(line.unquoted)
        return _concatenated(map(self.find, line.local_paths(self.folder, self.formats.names)))


def _concatenated(lists: Iterable[list[str]]) -> list[str]:
    return list(chain.from_iterable(lists))


def _is_listed_folder(path: str) -> bool:
    return kind_of(path) == "folder"


def _may_be_file(path: str) -> bool:
    return kind_of(path) == "file"


def data_and_namesakes(files: list[str], are_data: list[bool]) -> list[str]:
    """The data files, and those named like them: a damaged shard must be an error, and not be skipped."""
    data_files = set(compress(files, are_data))
    if len(data_files) == len(files):
        return files
    data_patterns = set(map(_name_pattern, data_files))
    shard_names = set(map(numbers_alike, data_files))

    def is_packed_shard(path: str) -> bool:
        unpacked, suffix = os.path.splitext(path)
        return suffix in _PACKED and unpacked not in data_files and numbers_alike(unpacked) in shard_names

    return [
        path for path in files if path in data_files or _name_pattern(path) in data_patterns or is_packed_shard(path)
    ]


def numbers_alike(path: str) -> str:
    return re.sub(r"\d+", "0", os.path.basename(path).lower())


def _name_pattern(path: str) -> str:
    """What the names of one set of shards share: the suffix, or else the name with its numbers made alike."""
    name = numbers_alike(path)
    _, suffix = os.path.splitext(name)
    return suffix or name
