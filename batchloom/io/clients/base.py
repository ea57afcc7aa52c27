"""What a client does, and a client for any fsspec file system."""

import posixpath
from typing import Any, NamedTuple

from batchloom.io.retries import Transient
from batchloom.io.urls import Url

# What fsspec's file systems call a version, the surest first.
_VERSION_KEYS = ("generation", "etag", "ETag", "md5Hash", "blob_id", "sha", "mtime", "last_modified", "LastModified")
_VERSION_KEYS_OF_LAST_RESORT = ("modify", "modificationTime", "CRC", "created")


class Info(NamedTuple):
    size: int
    version: str  # empty where the store gives none
    is_folder: bool = False


FOLDER = Info(0, "", is_folder=True)


class Refused(Exception):
    """Why a request can never succeed, and the remedy."""


class Status(Exception):
    """The HTTP status of a request that failed."""

    def __init__(self, code: int) -> None:
        super().__init__(f"HTTP status {code}")
        self.code = code


class Client:
    """Each method makes one attempt, and is safe from any thread."""

    def __init__(self, url: Url) -> None:
        """It serves all URLs with this one's protocol and options."""

    def info(self, url: Url) -> Info:
        system, path = self._system(url)
        system.invalidate_cache()
        return info_of(system.info(path))

    def read(self, url: Url, start: int, out: memoryview, expected: Info) -> tuple[int, Info]:
        """Fill `out`. Gives how many bytes came, and of which version. If not `expected`, they mean nothing."""
        system, path = self._system(url)
        data = system.cat_file(path, start=start, end=start + len(out))
        found = self.info(url)
        return (place(data, out, 0) if found == expected else 0), found

    def children(self, url: Url) -> dict[str, Info | None]:
        """What a folder holds, by name. None stands for a file of which no more is known."""
        system, path = self._system(url)
        system.invalidate_cache()
        found: dict[str, Info | None] = {}
        for entry in system.ls(path, detail=True):  # it follows a paged listing to its end
            name = entry["name"].rstrip("/")
            if name.lstrip("/") != path.strip("/"):  # some stores keep an empty object for the folder itself
                found[posixpath.basename(name)] = self._listed_info(entry)
        return found

    def _listed_info(self, entry: dict[str, Any]) -> Info | None:
        """A listing may spell versions otherwise than `info` does."""
        return FOLDER if entry["type"] == "directory" else None

    def _system(self, url: Url) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        # fsspec keeps one for each process, and for each thread unless it can be shared.
        return url_to_fs(url.address, **url.options)


NO_RANGES = "the server does not serve byte ranges. Use one that does, or copy the file to a disk"


def place(data: bytes, out: memoryview, filled: int) -> int:
    """Copy the next part of a reply, and return how much is filled now."""
    if filled + len(data) > len(out):
        raise Refused(NO_RANGES)
    out[filled : filled + len(data)] = data
    return filled + len(data)


def info_of(details: dict[str, Any]) -> Info:
    if details["type"] == "directory":
        return FOLDER
    if details.get("size") is None:
        raise Refused("the store does not give its size. Copy the file to a disk")
    keys = (*_VERSION_KEYS, *_VERSION_KEYS_OF_LAST_RESORT)
    return Info(int(details["size"]), next((str(details[key]) for key in keys if details.get(key)), ""))


def size_in(content_range: str | None, start: int) -> int:
    """The object's size, from the `Content-Range` of a reply that should begin at `start`."""
    span, _, size = (content_range or "").partition("/")
    if not size.isdigit():
        raise Refused(NO_RANGES)
    if not span.startswith(f"bytes {start}-"):
        raise Transient("the reply holds other bytes than were asked for")
    return int(size)
