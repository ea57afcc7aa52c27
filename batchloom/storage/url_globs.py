"""Matching a glob against a store's listings. fsspec's own `glob` skips a folder that it fails to list."""

import fnmatch
import glob
from collections.abc import Callable

from batchloom.storage.parallel import parallel_map
from batchloom.storage.urls import Url, path_below_host


def glob_urls(pattern: Url, children: Callable[[Url], list[Url]]) -> list[Url]:
    """Like `glob.glob` with `recursive=True`, for a pattern that has a wildcard."""
    parts = path_below_host(pattern).rstrip("/").split("/")
    while not glob.has_magic(parts[0]):
        del parts[0]
    root = pattern
    for _ in parts:
        root = root.parent

    listings = _FolderListings(root, children)
    *folder_parts, last_part = parts
    folders = [root]
    for part in folder_parts:
        folders = listings.matching_folders(folders, part)

    if last_part == "**":
        folders = listings.with_subfolders(folders)
    return list(dict.fromkeys(listings.matching(folders, last_part)))


class _FolderListings:
    """The listings that one glob needs. Each folder is listed once, and those of one depth in parallel."""

    def __init__(self, root: Url, children: Callable[[Url], list[Url]]) -> None:
        self._list = children
        self._children = {root: children(root)}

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
        self._children.update(zip(unlisted, parallel_map(self._list, unlisted), strict=True))
        return [child for folder in folders for child in self._children[folder]]


def _only_folders(urls: list[Url]) -> list[Url]:
    return [url for url in urls if url.info and url.info.is_folder]


def _with_name_like(urls: list[Url], pattern: str) -> list[Url]:
    """As in a shell, a name that starts with a dot matches only a pattern that does."""
    if not pattern.startswith("."):
        urls = [url for url in urls if not url.name.startswith(".")]
    return [url for url in urls if fnmatch.fnmatchcase(url.name, pattern)]
