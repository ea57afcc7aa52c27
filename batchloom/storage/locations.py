"""What `os.path` and `glob` do, for both paths and URLs.

fsspec's own `glob` is not used: it skips a folder that it fails to list.
"""

import fnmatch
import glob
import os
from collections.abc import Callable, Sequence

from batchloom.storage.files import is_file as is_file
from batchloom.storage.files import storage_of
from batchloom.storage.parallel import parallel_map
from batchloom.storage.protocol import Kind
from batchloom.storage.remote import REMOTE
from batchloom.storage.urls import Url, is_url, path_below_host
from batchloom.storage.urls import has_wildcard as has_wildcard


def located(text: str, folder: str = "") -> str:
    """Turn a user's text into a `Url` or an absolute path. A relative path starts from `folder`."""
    if isinstance(text, Url):
        return text
    if text.startswith("file://"):
        text = text.removeprefix("file://")
    elif is_url(text):
        return Url(text)
    return os.path.abspath(os.path.join(folder, os.path.expanduser(text)))


def is_folder(path: str) -> bool:
    return storage_of(path).is_folder(path)


def size_of(path: str) -> int:
    return storage_of(path).stat(path).size


def kind_of(path: str) -> Kind:
    return storage_of(path).kind_of(path)


def as_on_disk(path: str) -> str:
    """A path, or the part of a URL that is one, without quoting."""
    return path.path if isinstance(path, Url) else path


def suffix_of(path: str) -> str:
    """The suffix with its dot, in lower case."""
    _, suffix = os.path.splitext(as_on_disk(path))
    return suffix.lower()


def edited(path: str, edit: Callable[[str], str]) -> str:
    """A URL keeps its login, query and settings, and only its path is edited."""
    return path.edited(edit) if isinstance(path, Url) else edit(path)


def with_suffix(path: str, suffix: str) -> str:
    """The file beside this one that differs only in its suffix."""
    return edited(path, lambda text: os.path.splitext(text)[0] + suffix)


def appended(path: str, text: str) -> str:
    return edited(path, lambda start: start + text)


def join(folder: str, name: str) -> str:
    """The path or URL of `name`, which may have several parts, inside a folder."""
    return folder.child(name) if isinstance(folder, Url) else os.path.join(folder, name)


def list_folder(folder: str) -> Sequence[str]:
    """The paths or URLs of a folder's entries, in no order."""
    return storage_of(folder).children(folder)


def glob_local(pattern: str) -> list[str]:
    """The paths that an absolute pattern matches, in no order. `**` matches any depth of folders."""
    # The folders at the start that exist are meant literally, even with brackets in their names.
    root = pattern
    rest = ""
    while not os.path.isdir(root):
        root, name = os.path.split(root)
        rest = os.path.join(name, rest) if rest else name

    matches = glob.glob(rest, root_dir=root, recursive=True)
    if not matches:  # where brackets match nothing as a set of characters, they may be part of the names
        matches = glob.glob(rest.replace("[", "[[]"), root_dir=root, recursive=True)
    return [os.path.join(root, match) for match in set(matches)]


def glob_remote(pattern: Url) -> list[Url]:
    """Like `glob.glob` with `recursive=True`, for a pattern that has a wildcard."""
    parts = path_below_host(pattern).rstrip("/").split("/")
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
        self._children = {root: REMOTE.children(root)}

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
        self._children.update(zip(unlisted, parallel_map(REMOTE.children, unlisted), strict=True))
        return [child for folder in folders for child in self._children[folder]]


def _only_folders(urls: list[Url]) -> list[Url]:
    return [url for url in urls if kind_of(url) == "folder"]


def _with_name_like(urls: list[Url], pattern: str) -> list[Url]:
    """As in a shell, a name that starts with a dot matches only a pattern that does."""
    if not pattern.startswith("."):
        urls = [url for url in urls if not url.name.startswith(".")]
    return [url for url in urls if fnmatch.fnmatchcase(url.name, pattern)]
