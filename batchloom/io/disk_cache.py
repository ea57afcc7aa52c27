"""The folder behind `cache_dir`: the names of its entries, its size, and what makes way.

    <cache_dir>/batchloom-1/usage                          the bytes in use, and the lock for changing that
    <cache_dir>/batchloom-1/<source>/<version>-<part>.<kind>

Any number of processes use it at once, and any may be killed. So every entry carries checksums, and one that fails
them counts as absent. Only names of this form are ever removed.
"""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import stat
import struct
import sys
import time
import uuid
import warnings
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import parse_qsl

from batchloom.io.files import File, RemoteFile
from batchloom.io.settings import StorageSettings
from batchloom.io.urls import split_query

if sys.platform != "win32":
    import fcntl

FORMAT_VERSION = 1

_SOURCE_NAME = re.compile(r"[0-9a-f]{32}")
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]+\.(pages|index|rows)(\.[0-9a-f]{32}\.part)?")
_USAGE = struct.Struct("<qq")  # the bytes, then their complement as a check
_ROOM_MADE = 0.1  # of the limit at a time, since finding the oldest entries takes a scan of all
_ABANDONED_SECONDS = 3600  # an unfinished entry that has not grown for so long has lost its writer
# A signature changes from run to run while the object stays. These are S3's, Google's, CloudFront's and Azure's.
_SIGNING = re.compile(
    r"x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id|sig|s[etpv]|sk.*",
    re.IGNORECASE,
)
_PLACE_OPTIONS = ("endpoint_url", "host", "port", "account_name")


class _Entry(NamedTuple):
    used_at: float
    size: int
    path: str


def cache_of(settings: StorageSettings) -> "DiskCache | None":
    return None if settings.cache_dir is None else _cache_at(settings.cache_dir, settings.cache_limit)


@functools.lru_cache(maxsize=16)
def _cache_at(folder: str, limit: int | None) -> "DiskCache":
    return DiskCache(folder, limit)


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def _names_of(file: File) -> tuple[str, str]:
    """Of the source, and of this version of it."""
    if not isinstance(file, RemoteFile):
        source = digest(file.path)
        return source, digest(source, file.size, file.mtime_ns, file.inode)
    query = parse_qsl(split_query(file.path.address)[1][1:], keep_blank_values=True)
    options = file.path.options
    options |= options.get("client_kwargs") or {}
    place = [options.get(name) for name in _PLACE_OPTIONS]
    source = digest(str(file.path), [pair for pair in query if not _SIGNING.fullmatch(pair[0])], place)
    return source, digest(source, file.size, file.version)


class DiskCache:
    """Safe from any thread. Its methods raise `OSError` when the disk fails them."""

    def __init__(self, folder: str, limit: int | None) -> None:
        self.folder = folder
        self._root = os.path.join(folder, f"batchloom-{FORMAT_VERSION}")
        self._limit = limit
        self._prefixes: dict[File, str] = {}
        self._warnings: set[str] = set()

    def __reduce__(self) -> tuple[object, tuple[str, int | None]]:
        return _cache_at, (self.folder, self._limit)

    @functools.cached_property
    def limit(self) -> int:
        if self._limit is not None:
            return self._limit
        with self._usage_file() as usage:
            # What the cache holds counts as free, or the limit would shrink from run to run.
            return (shutil.disk_usage(self._root).free + self._used(usage)) // 2

    def keeps(self, file: File) -> bool:
        if isinstance(file, RemoteFile) and not file.version:
            self.warn(f"{file.path.origin} gives no ETag or date to show a change, so its files are not cached.")
            return False
        return True

    def path_of(self, file: File, part: str, kind: str) -> str:
        """Where an entry for this version of a file belongs. Those for its other versions are dropped."""
        if file not in self._prefixes:
            source, version = _names_of(file)
            for entry in _entries_in(os.path.join(self._root, source)):
                if not os.path.basename(entry.path).startswith(version):
                    self.remove(entry.path)
            self._prefixes[file] = os.path.join(self._root, source, version)
        return f"{self._prefixes[file]}-{part}.{kind}"

    def open(self, path: str) -> int:
        """The descriptor of an entry, which is made if need be."""
        flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)
        try:
            return os.open(path, flags, 0o600)
        except FileNotFoundError:
            self._make_folder(os.path.dirname(path))
            return os.open(path, flags, 0o600)

    @contextlib.contextmanager
    def writing(self, path: str, size: int) -> Iterator[str]:
        """A temporary path, which becomes the entry if the block succeeds. `reserve` its size first."""
        temporary = f"{path}.{uuid.uuid4().hex}.part"
        try:
            os.close(self.open(temporary))
            yield temporary
            os.replace(temporary, path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
                self.reserve(-size)
            raise

    @contextlib.contextmanager
    def sole_writer(self, path: str) -> Iterator[None]:
        """For an entry that takes long to make. Other ranks wait, and then find it."""
        folder = os.path.dirname(path)
        self._make_folder(folder)
        if sys.platform == "win32":
            yield
            return
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with locked(descriptor):
                for entry in _entries_in(folder):
                    if entry.path.startswith(f"{path}."):  # its writer was killed
                        self.remove(entry.path)
                yield
        finally:
            os.close(descriptor)

    def _make_folder(self, folder: str) -> None:
        os.makedirs(self._root, 0o700, exist_ok=True)  # the data may be private
        os.makedirs(folder, exist_ok=True)

    def reserve(self, size: int) -> bool:
        """Make room for so many more bytes, if they can fit at all. A writer that dies leaves the count too high."""
        limit = self.limit
        if size > limit:
            return False
        with self._usage_file() as usage:
            used = self._used(usage)
            if used + size > limit:
                used = self._shrink_to(min(limit - size, int(limit * (1 - _ROOM_MADE))))
            used = max(0, used + size)
            os.lseek(usage, 0, os.SEEK_SET)
            os.write(usage, _USAGE.pack(used, ~used))
        return True

    def remove(self, path: str) -> None:
        with contextlib.suppress(OSError):
            size = _size_on_disk(os.stat(path))
            os.unlink(path)
            self.reserve(-size)

    def warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warnings.warn(message, stacklevel=2)

    def note_failure(self, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):  # another process made room just then
            self.warn(f"cache_dir {self.folder} cannot be written ({error.strerror}). Reading goes on without it.")

    @contextlib.contextmanager
    def _usage_file(self) -> Iterator[int]:
        descriptor = self.open(os.path.join(self._root, "usage"))
        try:
            with locked(descriptor):
                yield descriptor
        finally:
            os.close(descriptor)

    def _used(self, usage: int) -> int:
        record = os.read(usage, _USAGE.size)
        if len(record) == _USAGE.size:
            used, check = _USAGE.unpack(record)
            if used == ~check:
                return used
        return sum(entry.size for entry in self._entries())

    def _entries(self) -> list[_Entry]:
        sources = filter(_SOURCE_NAME.fullmatch, os.listdir(self._root))
        return [entry for source in sources for entry in _entries_in(os.path.join(self._root, source))]

    def _shrink_to(self, size: int) -> int:
        """Remove the least recently used entries, and return the bytes that are left."""
        entries = sorted(self._entries())
        used = sum(entry.size for entry in entries)
        for entry in entries:
            if used <= size:
                break
            if entry.path.endswith(".part") and time.time() - entry.used_at < _ABANDONED_SECONDS:
                continue
            with contextlib.suppress(OSError):
                os.unlink(entry.path)  # whoever has it open reads on
                used -= entry.size
                os.rmdir(os.path.dirname(entry.path))  # if that was its last
        return used


def _entries_in(folder: str) -> list[_Entry]:
    entries = []
    with contextlib.suppress(OSError):
        for name in filter(_ENTRY_NAME.fullmatch, [] if os.path.islink(folder) else os.listdir(folder)):
            path = os.path.join(folder, name)
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(path)
                if stat.S_ISREG(status.st_mode):
                    entries.append(_Entry(status.st_mtime, _size_on_disk(status), path))
    return entries


def _size_on_disk(status: os.stat_result) -> int:
    """Files of pages have holes."""
    return min(status.st_size, 512 * getattr(status, "st_blocks", status.st_size))


@contextlib.contextmanager
def locked(descriptor: int) -> Iterator[None]:
    """Have a file to ourselves, among threads and processes. The system lets go for a process that is killed."""
    if sys.platform == "win32":
        yield
        return
    with contextlib.suppress(OSError):  # without locks, work may be done twice and the count of bytes may drift
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough while a forked child has a copy
