"""The interface of a client, and the client that serves any fsspec file system."""

import posixpath
from typing import Any

from batchloom.storage.failures import PermanentFailure
from batchloom.storage.retries import TransientFailure
from batchloom.storage.urls import FOLDER, ObjectInfo, Url

NO_RANGES = "the server does not serve byte ranges. Use one that does, or copy the file to a disk"

# The keys under which fsspec's file systems report the version of an object, the most reliable first.
_VERSION_KEYS = (
    "generation", "etag", "ETag", "md5Hash", "blob_id", "sha", "mtime", "last_modified", "LastModified",
    "modify", "modificationTime", "CRC", "created",
)  # fmt: skip


class FsspecClient:
    """Makes requests to one store. HTTP and S3 have subclasses, which need fewer requests.

    Each method makes one attempt and is safe from any thread. `storage.requests` adds the retries.
    """

    def __init__(self, url: Url) -> None:
        """The client serves every URL that has the protocol and the options of `url`."""

    def info(self, url: Url) -> ObjectInfo:
        """Ask the store for the current size and version of an object."""
        file_system, path = self._file_system_and_path(url)
        file_system.invalidate_cache()
        return info_from_details(file_system.info(path))

    def read(self, url: Url, start: int, out: memoryview, expected: ObjectInfo) -> tuple[int, ObjectInfo]:
        """Fill `out` with the bytes from `start` on.

        Returns how many bytes were filled, and the version that they came from. If that is not `expected`, none are.
        """
        file_system, path = self._file_system_and_path(url)
        data = file_system.cat_file(path, start=start, end=start + len(out))

        # fsspec does not say which version it read, so that takes a second request.
        actual = self.info(url)
        if actual != expected:
            return 0, actual
        return append_reply(data, out, filled=0), actual

    def children(self, url: Url) -> dict[str, ObjectInfo | None]:
        """The entries of a folder, by name. None stands for a file whose size and version the listing lacks."""
        file_system, path = self._file_system_and_path(url)
        file_system.invalidate_cache()

        children: dict[str, ObjectInfo | None] = {}
        for entry in file_system.ls(path, detail=True):  # `ls` follows a paged listing to its end
            name = entry["name"].rstrip("/")
            if name.lstrip("/") != path.strip("/"):  # some stores keep an empty object for the folder itself
                children[posixpath.basename(name)] = self._listed_info(entry)
        return children

    def _listed_info(self, entry: dict[str, Any]) -> ObjectInfo | None:
        # A listing may spell a version differently than `info` does, so its versions are not used.
        return FOLDER if entry["type"] == "directory" else None

    def _file_system_and_path(self, url: Url) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        # fsspec caches file systems: one for each process, or for each thread if it cannot be shared.
        return url_to_fs(url.address, **url.options)


def append_reply(data: bytes, out: memoryview, filled: int) -> int:
    """Copy the next part of a reply behind the `filled` bytes of `out`, and return how many are filled now."""
    stop = filled + len(data)
    if stop > len(out):
        raise PermanentFailure(NO_RANGES)
    out[filled:stop] = data
    return stop


def info_from_details(details: dict[str, Any]) -> ObjectInfo:
    """Convert what fsspec's `info` or `ls` says about one object."""
    if details["type"] == "directory":
        return FOLDER
    if details.get("size") is None:
        raise PermanentFailure("the store does not give its size. Copy the file to a disk")
    versions = (str(details[key]) for key in _VERSION_KEYS if details.get(key))
    return ObjectInfo(int(details["size"]), next(versions, ""))


def size_from_content_range(content_range: str | None, start: int) -> int:
    """The size of the whole object, from the `Content-Range` of a reply that should begin at `start`."""
    byte_range, _, size = (content_range or "").partition("/")
    if not size.isdigit():
        raise PermanentFailure(NO_RANGES)
    if not byte_range.startswith(f"bytes {start}-"):
        raise TransientFailure("the reply holds other bytes than were asked for")
    return int(size)
