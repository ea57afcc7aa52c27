"""Folders and globs in remote stores. fsspec's own `glob` passes over a folder that it fails to list."""

import fnmatch
import glob
from collections.abc import Callable, Iterable

from batchloom.io import requests
from batchloom.io.overlap import overlapped
from batchloom.io.urls import Url, is_web


def has_wildcard(url: Url) -> bool:
    return glob.has_magic(_below_host(url))


def _below_host(url: Url) -> str:
    """An IPv6 host has brackets. Other protocols may have no host, and there the first name is a file's."""
    return url.path.partition("/")[2] if is_web(url) else url.path


def listed_in(folder: Url) -> list[Url]:
    children = []
    for name, found in requests.children(folder).items():
        children.append(folder.child(name))
        children[-1].known = found
    return children


def matches_of(pattern: Url) -> list[Url]:
    """As `glob.glob` with `recursive=True`. Each folder is listed once, and those of one depth side by side."""
    parts = _below_host(pattern).rstrip("/").split("/")
    parts = parts[next(at for at, part in enumerate(parts) if glob.has_magic(part)) :]
    root = pattern
    for _ in parts:
        root = root.parent
    listings = {root: listed_in(root)}

    def inside(folders: list[Url]) -> list[Url]:
        unlisted = [folder for folder in folders if folder not in listings]
        listings.update(zip(unlisted, overlapped(listed_in, unlisted), strict=True))
        return [child for folder in folders for child in listings[folder]]

    level = [root]
    for depth, part in enumerate(parts, 1):
        if part == "**":
            level = _with_subfolders(level, inside)
            if depth < len(parts):
                continue
        children = inside(level)
        matched = [child for child in children if _fits(_name_of(child), part)]
        # Where brackets match nothing as a set of characters, they may be part of the names.
        matched = matched or [child for child in children if _fits(_name_of(child), part.replace("[", "[[]"))]
        level = matched if depth == len(parts) else _folders_among(matched)
    return list(dict.fromkeys(level))


def _with_subfolders(folders: list[Url], inside: Callable[[list[Url]], list[Url]]) -> list[Url]:
    found = []
    while folders:
        found += folders
        folders = _folders_among(child for child in inside(folders) if _fits(_name_of(child), "*"))
    return found


def _folders_among(urls: Iterable[Url]) -> list[Url]:
    return [url for url in urls if url.known is not None and url.known.is_folder]


def _name_of(url: Url) -> str:
    return url.path.rpartition("/")[2]


def _fits(name: str, pattern: str) -> bool:
    hidden = name.startswith(".") and not pattern.startswith(".")
    return not hidden and fnmatch.fnmatchcase(name, pattern)
