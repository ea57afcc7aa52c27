"""The functions of `os.path` that the package needs, for both paths and URLs."""

import os

from batchloom.storage.failures import AccessDenied, ObjectNotFound
from batchloom.storage.listing import has_wildcard
from batchloom.storage.requests import cached_info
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


def is_file(path: str) -> bool:
    if not isinstance(path, Url):
        return os.path.isfile(path)
    try:
        return not cached_info(path).is_folder
    except (ObjectNotFound, AccessDenied):  # a login that may not list is refused access to an absent object
        return False


def is_folder(path: str) -> bool:
    if not isinstance(path, Url):
        return os.path.isdir(path)
    if has_wildcard(path):
        return False
    return path.endswith("/") or cached_info(path).is_folder


def size_of(path: str) -> int:
    return cached_info(path).size if isinstance(path, Url) else os.path.getsize(path)


def suffix_of(path: str) -> str:
    """The suffix with its dot, in lower case."""
    _, suffix = os.path.splitext(path.path if isinstance(path, Url) else path)
    return suffix.lower()


def with_suffix(path: str, suffix: str) -> str:
    """The file beside this one that differs only in its suffix."""
    if isinstance(path, Url):
        return path.with_suffix(suffix)
    stem, _ = os.path.splitext(path)
    return stem + suffix


def appended(path: str, text: str) -> str:
    """The path with `text` added to its end. A URL keeps its query behind that."""
    return path.appended(text) if isinstance(path, Url) else path + text
