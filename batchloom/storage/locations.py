"""What `os.path` and `glob` do, for both paths and URLs."""

import os
from collections.abc import Callable, Sequence

from batchloom.storage.files import is_file as is_file
from batchloom.storage.files import storage_of
from batchloom.storage.protocol import Kind
from batchloom.storage.urls import Url, is_url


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


def matches_of(pattern: str) -> list[str]:
    return storage_of(pattern).glob(pattern)
