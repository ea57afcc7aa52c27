"""Folders and globs in remote stores. fsspec's own `glob` is not used: it skips a folder that it fails to list."""

import fnmatch
import glob

from batchloom.storage import requests
from batchloom.storage.parallel import parallel_map
from batchloom.storage.urls import Url, is_web


def has_wildcard(url: Url) -> bool:
    return glob.has_magic(_path_below_host(url))


def list_folder(folder: Url) -> list[Url]:
    """The entries of a folder, each with as much `info` as the listing gives."""
    children = []
    for name, info in requests.children(folder).items():
        child = folder.child(name)
        child.info = info
        children.append(child)
    return children


def glob_remote(pattern: Url) -> list[Url]:
    """Like `glob.glob` with `recursive=True`, for a pattern that has a wildcard."""
    parts = _path_below_host(pattern).rstrip("/").split("/")
    while not glob.has_magic(parts[0]):
        del parts[0]
    root = pattern
    for _ in parts:
        root = root.parent

    listings = _FolderListings(root)
    *folder_parts, last_part = parts
    folders = [root]
    for part in folder_parts:
        folders = listings.matching_folders(folders, part)

    if last_part == "**":
        folders = listings.with_subfolders(folders)
    return list(dict.fromkeys(listings.matching(folders, last_part)))


class _FolderListings:
    """The listings that one glob needs. Each folder is listed once, and those of one depth in parallel."""

    def __init__(self, root: Url) -> None:
        self._children = {root: list_folder(root)}

    def matching(self, folders: list[Url], pattern: str) -> list[Url]:
        """The entries of these folders whose names match one part of a glob."""
        children = self._children_of(folders)
        matches = _with_name_like(children, pattern)
        if not matches:  # where brackets match nothing as a set of characters, they may be part of the names
            matches = _with_name_like(children, pattern.replace("[", "[[]"))
        return matches

    def matching_folders(self, folders: list[Url], pattern: str) -> list[Url]:
        """The folders that one part of a glob leads to from these."""
        if pattern == "**":
            return self.with_subfolders(folders)
        return _only_folders(self.matching(folders, pattern))

    def with_subfolders(self, folders: list[Url]) -> list[Url]:
        """These folders and all below them, but for hidden ones."""
        all_folders = []
        while folders:
            all_folders += folders
            folders = _only_folders(_with_name_like(self._children_of(folders), "*"))
        return all_folders

    def _children_of(self, folders: list[Url]) -> list[Url]:
        unlisted = [folder for folder in folders if folder not in self._children]
        self._children.update(zip(unlisted, parallel_map(list_folder, unlisted), strict=True))
        return [child for folder in folders for child in self._children[folder]]


def _path_below_host(url: Url) -> str:
    # The host of a web URL is left out, since an IPv6 host has brackets. Other protocols may have no host at all.
    return url.path.partition("/")[2] if is_web(url) else url.path


def _only_folders(urls: list[Url]) -> list[Url]:
    return [url for url in urls if url.is_known_folder]


def _with_name_like(urls: list[Url], pattern: str) -> list[Url]:
    """As in a shell, a name that starts with a dot matches only a pattern that does."""
    if not pattern.startswith("."):
        urls = [url for url in urls if not url.name.startswith(".")]
    return [url for url in urls if fnmatch.fnmatchcase(url.name, pattern)]
