"""The folder behind `cache_dir`: the names of its entries, its size, and LRU eviction.

    <cache_dir>/batchloom-1/usage                          the bytes in use, and the lock for changing that
    <cache_dir>/batchloom-1/<source>/<version>-<part>.<kind>

An entry's kind is `pages` or `object` (storage/cached.py), `index` (formats/saved_scans.py) or
`rows` (reading/decoded_file.py).

Any number of processes use the folder at once, and any may be killed. So every entry carries checksums, and one that
fails them counts as absent. Only names of the form above are ever removed.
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
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import parse_qsl

from batchloom.storage import locks
from batchloom.storage.settings import StorageSettings
from batchloom.storage.urls import Url, split_query
from batchloom.storage.writing import atomically

if TYPE_CHECKING:
    from batchloom.storage.files import File

FORMAT_VERSION = 1

_SOURCE_NAME = re.compile(r"[0-9a-f]{32}")
_ENTRY_NAME = re.compile(r"\.?[0-9a-f]{32}-[0-9a-f]+\.(pages|object|index|rows)(\.[0-9a-f]{32}\.part)?")
_USAGE_RECORD = struct.Struct("<qq")  # the bytes in use, then their complement as a check
_STAT_BLOCK_BYTES = 512  # the unit of `st_blocks`

_REMEMBERED_FILES = 2**16
_FOLDER_ATTEMPTS = 3  # an eviction removes a folder that is empty
_EVICTED_SHARE = 0.1  # so much of the limit is freed at a time, since finding the oldest entries takes a scan of all
_ABANDONED_SECONDS = 3600  # an unfinished entry that has not grown for so long has lost its writer

# The parameters of a URL that sign it, for S3, Google, CloudFront and Azure. They change while the object stays.
_SIGNING_PARAMETER = re.compile(
    r"x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id|sig|s[etpv]|sk.*",
    re.IGNORECASE,
)
# These decide which store a URL leads to.
_ENDPOINT_OPTIONS = ("endpoint_url", "endpoint", "host", "port", "account_name", "account_host")


class _DiskCacheEntry(NamedTuple):
    """One file in the cache. Entries sort with the least recently used first."""

    used_at: float
    size: int
    path: str


def cache_of(settings: StorageSettings) -> "DiskCache | None":
    """The disk cache that these settings ask for, if any."""
    if settings.cache_dir is None:
        return None
    return _cache_at(settings.cache_dir, settings.cache_limit)


@functools.lru_cache(maxsize=16)
def _cache_at(folder: str, limit: int | None) -> "DiskCache":
    return DiskCache(folder, limit)


def digest(*parts: object) -> str:
    """32 hexadecimal digits that stand for the `repr` of the parts in the name of an entry."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


class DiskCache:
    """One `cache_dir`. Safe from any thread. Its methods raise `OSError` when the disk fails them."""

    def __init__(self, folder: str, limit: int | None) -> None:
        self.folder = folder
        self._root = os.path.join(folder, f"batchloom-{FORMAT_VERSION}")
        self._limit = limit
        self._path_prefixes: dict[tuple[File, int], str] = {}
        self._warnings_given: set[str] = set()

    def __reduce__(self) -> tuple[object, tuple[str, int | None]]:
        return _cache_at, (self.folder, self._limit)

    @functools.cached_property
    def limit(self) -> int:
        """The most bytes that the cache may take: `cache_limit`, or else half the free space."""
        return self.disk_bytes() // 2 if self._limit is None else self._limit

    def disk_bytes(self) -> int:
        """The free space. What the cache holds counts as free, or it would shrink from run to run."""
        with self._locked_usage_file() as usage_file:
            return shutil.disk_usage(self._root).free + self._used_bytes(usage_file)

    def can_cache(self, file: "File") -> bool:
        """Whether a change of this file could be noticed, so that it is safe to cache. Warns once if not."""
        return not file.remote or self.can_keep(file.path, file.version)

    def can_keep(self, url: Any, version: str) -> bool:
        if not version:
            self.warn(f"{url.origin} gives no ETag or date to show a change, so its files are not cached.")
        return bool(version)

    def path_of(self, file: "File", part: str, kind: str) -> str:
        """The path of an entry for this version of a file. The first call removes the entries of other versions."""
        prefix = self._path_prefixes.get((file, file.ctime_ns))
        if prefix is None:
            source = source_name(file.path)
            version = digest(source, file.size, file.mtime_ns, file.ctime_ns, file.inode, file.version)
            source_folder = os.path.join(self._root, source)
            for entry in _entries_in(source_folder):
                if version not in os.path.basename(entry.path):
                    self.remove(entry.path)
            if len(self._path_prefixes) >= _REMEMBERED_FILES:
                self._path_prefixes.clear()
            prefix = self._path_prefixes[file, file.ctime_ns] = os.path.join(source_folder, version)
        return f"{prefix}-{part}.{kind}"

    def object_path(self, url: Url, part: str) -> str:
        """The path of an entry that names its own version. There may be millions, so they share 256 folders."""
        source = source_name(url)
        return os.path.join(self._root, source[:2] * 16, f"{source}-{part}.object")

    def open(self, path: str) -> int:
        """Open an entry for reading and writing, creating it if need be. The caller closes the descriptor."""
        flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)
        for _ in range(_FOLDER_ATTEMPTS):
            with contextlib.suppress(FileNotFoundError):
                return os.open(path, flags, 0o600)
            self._make_folder(os.path.dirname(path))
        return os.open(path, flags, 0o600)

    def open_for_locks(self, path: str) -> int:
        """A descriptor that stands for an entry in `locks`. On Windows, a lock on the entry would keep readers out."""
        return self.open(os.path.join(self._root, "lock") if sys.platform == "win32" else path)

    def open_fetch_locks(self) -> int:
        """A descriptor whose ranges stand for what is being fetched."""
        return self.open(os.path.join(self._root, "fetching"))

    @contextlib.contextmanager
    def writing(self, path: str, size: int) -> Iterator[str]:
        """Yield a temporary path, which becomes the entry if the block succeeds. `reserve` its size first."""
        try:
            with atomically(Path(path)) as temporary:
                os.close(self.open(str(temporary)))
                yield str(temporary)
        except BaseException:
            with contextlib.suppress(OSError):
                self.reserve(-size)
            raise

    def reserve(self, size: int) -> bool:
        """Count `size` more bytes as used, and evict entries to make room. False if they can never fit.

        A negative size gives bytes back. A writer that dies leaves the count too high, until the next eviction.
        """
        limit = self.limit
        if size > limit:
            return False

        with self._locked_usage_file() as usage_file:
            used = self._used_bytes(usage_file)
            if used + size > limit:
                target = min(limit - size, int(limit * (1 - _EVICTED_SHARE)))
                used = self._evict_down_to(target)
            used = max(0, used + size)
            os.lseek(usage_file, 0, os.SEEK_SET)
            os.write(usage_file, _USAGE_RECORD.pack(used, ~used))
        return True

    def remove(self, path: str) -> None:
        """Remove an entry, if it is there, and give its bytes back."""
        with contextlib.suppress(OSError):
            size = _size_on_disk(os.stat(path))
            os.unlink(path)
            self.reserve(-size)

    def warn(self, message: str) -> None:
        """Give a warning, unless this cache has given it before."""
        if message not in self._warnings_given:
            self._warnings_given.add(message)
            warnings.warn(message, stacklevel=2)

    def note_failure(self, error: OSError) -> None:
        """Warn that a write to the cache failed. The caller goes on without it."""
        if not isinstance(error, FileNotFoundError):  # which only means that another process has just evicted
            self.warn(f"cache_dir {self.folder} cannot be written ({error.strerror}). Reading goes on without it.")

    def _make_folder(self, folder: str) -> None:
        os.makedirs(self._root, 0o700, exist_ok=True)  # the data may be private
        os.makedirs(folder, exist_ok=True)

    @contextlib.contextmanager
    def _locked_usage_file(self) -> Iterator[int]:
        descriptor = self.open(os.path.join(self._root, "usage"))
        try:
            with locks.locked(descriptor):
                yield descriptor
        finally:
            os.close(descriptor)

    def _used_bytes(self, usage_file: int) -> int:
        """What the usage file says. If it is new or damaged, the entries are counted."""
        record = os.read(usage_file, _USAGE_RECORD.size)
        if len(record) == _USAGE_RECORD.size:
            used, complement = _USAGE_RECORD.unpack(record)
            if used == ~complement:
                return used
        return sum(entry.size for entry in self._all_entries())

    def _all_entries(self) -> list[_DiskCacheEntry]:
        entries = []
        for name in os.listdir(self._root):
            if _SOURCE_NAME.fullmatch(name):
                entries += _entries_in(os.path.join(self._root, name))
        return entries

    def _evict_down_to(self, target_bytes: int) -> int:
        """Remove the least recently used entries, and return the bytes that are left."""
        entries = sorted(self._all_entries())
        used = sum(entry.size for entry in entries)
        for entry in entries:
            if used <= target_bytes:
                break
            is_being_written = entry.path.endswith(".part") and time.time() - entry.used_at < _ABANDONED_SECONDS
            if is_being_written:
                continue
            with contextlib.suppress(OSError):
                os.unlink(entry.path)  # whoever has it open reads on
                used -= entry.size
                os.rmdir(os.path.dirname(entry.path))  # this fails unless it was the source's last entry
        return used


def source_name(path: str) -> str:
    """The name that all versions of a file share in the cache."""
    if not isinstance(path, Url):
        return digest(path)
    query = split_query(path.address)[1].removeprefix("?")
    parameters = parse_qsl(query, keep_blank_values=True)
    lasting_parameters = [(name, value) for name, value in parameters if not _SIGNING_PARAMETER.fullmatch(name)]

    options = path.options
    options |= options.get("client_kwargs") or {}
    endpoint = [options.get(name) for name in _ENDPOINT_OPTIONS]
    return digest(str(path), lasting_parameters, endpoint)


def _entries_in(folder: str) -> list[_DiskCacheEntry]:
    """The regular files in a source's folder that are named like entries. Links are never followed."""
    if os.path.islink(folder):
        return []

    entries = []
    with contextlib.suppress(OSError):
        for name in filter(_ENTRY_NAME.fullmatch, os.listdir(folder)):
            path = os.path.join(folder, name)
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(path)
                if stat.S_ISREG(status.st_mode):
                    used_at = max(status.st_mtime, status.st_atime)
                    entries.append(_DiskCacheEntry(used_at, _size_on_disk(status), path))
    return entries


def _size_on_disk(status: os.stat_result) -> int:
    """The size of a file without its holes, which entries of pages and rows have."""
    if not hasattr(status, "st_blocks"):  # Windows
        return status.st_size
    return min(status.st_size, status.st_blocks * _STAT_BLOCK_BYTES)
