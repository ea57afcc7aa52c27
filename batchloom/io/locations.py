"""What `os.path` does, for a path or a URL."""

import os

from batchloom.io.files import info_at
from batchloom.io.listing import has_wildcard
from batchloom.io.requests import Denied, Missing
from batchloom.io.urls import Url, is_url


def located(text: str, folder: str = "") -> str:
    """What a user's text names: a `Url`, or an absolute path, which starts from `folder` if it is relative."""
    if isinstance(text, Url):
        return text
    if text.startswith("file://"):
        text = text.removeprefix("file://")
    elif is_url(text):
        return Url(text)
    return os.path.abspath(os.path.join(folder, os.path.expanduser(text)))


def is_file(path: str) -> bool:
    """For a file that need not exist. Stores refuse, rather than deny, one that a login may not list."""
    if not isinstance(path, Url):
        return os.path.isfile(path)
    try:
        return not info_at(path).is_folder
    except (Missing, Denied):
        return False


def is_folder(path: str) -> bool:
    if not isinstance(path, Url):
        return os.path.isdir(path)
    return not has_wildcard(path) and (path.endswith("/") or info_at(path).is_folder)


def size_of(path: str) -> int:
    return info_at(path).size if isinstance(path, Url) else os.path.getsize(path)


def suffix_of(path: str) -> str:
    return os.path.splitext(path.path if isinstance(path, Url) else path)[1].lower()


def with_suffix(path: str, suffix: str) -> str:
    """The file beside this one that differs only in its suffix."""
    return path.with_suffix(suffix) if isinstance(path, Url) else os.path.splitext(path)[0] + suffix


def appended(path: str, text: str) -> str:
    return path.appended(text) if isinstance(path, Url) else path + text
