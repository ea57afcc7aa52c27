"""`File`, which names one version of a local or remote file, and the checks that it has not changed."""

import contextlib
import functools
import io
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

from batchloom.errors import DataError
from batchloom.storage import requests
from batchloom.storage.failures import ObjectChanged, ObjectNotFound
from batchloom.storage.locations import is_file
from batchloom.storage.parallel import parallel_map, parallel_map_if_slow
from batchloom.storage.retries import Count, count_nothing, is_transient, retry
from batchloom.storage.urls import ObjectInfo, Url

if sys.platform != "win32":
    import fcntl

Result = TypeVar("Result")

_NETWORK_TYPES = ("nfs", "lustre", "gpfs", "cifs", "smb", "ceph", "beegfs", "wekafs", "panfs", "afs", "9p", "fuse.")
_DEVICE_COLUMN = 2  # in a line of mountinfo, as `major:minor`


class Unreadable(Exception):
    """Some bytes cannot be read. A caller that knows the file and the field turns this into a `DataError`.

    The message continues "<file>: field 'x': ", so it starts in lower case, gives the cause and then the remedy, and
    has no full stop at its end: "it is truncated. Copy or write it again".
    """


@dataclass(frozen=True, slots=True)
class File:
    """A file as it was when its metadata was read. Offsets into any other version of it mean nothing.

    It holds no descriptor, so it pickles and survives a fork. A `Store` reads its bytes.
    """

    path: str
    size: int
    mtime_ns: int
    inode: int
    # Whether its bytes cross a network, from a URL or a network mount. Reads then wait, and may fail.
    distant: bool = field(default=False, compare=False)
    device: int = field(default=0, compare=False, repr=False)  # it differs from node to node
    # Unlike `mtime_ns`, no program can set it back. But a new link changes it too, which is harmless during a run.
    ctime_ns: int = field(default=0, compare=False, repr=False)

    remote: ClassVar[bool] = False  # whether it has a URL, and so no descriptor

    def __hash__(self) -> int:
        return hash(self.path)

    @staticmethod
    def at(path: str) -> "File":
        """The current version of the file at a path or `Url`. Raises `DataError` if there is none."""
        if isinstance(path, Url):
            return _noted(RemoteFile.of(path))
        try:
            stat = stat_of(path)
        except OSError as error:
            raise cannot_open(path, error) from None
        return _noted(_local_file(os.path.abspath(path), stat))

    @property
    def identity(self) -> Hashable:
        """The same for all links to a file, where its file system has inode numbers."""
        return (self.device, self.inode) if self.inode else self.path, self.size, self.mtime_ns

    def open(self) -> io.FileIO:
        self.check()
        return io.FileIO(self.path)

    def check(self, descriptor: int | None = None, count: Count = count_nothing) -> None:
        """Raise `Unreadable` if the file at the path, or the one open as `descriptor`, is another version."""
        try:
            # A stale descriptor stays stale, so that case is not retried: its owner has to open the file again.
            stat = stat_of(self.path, count) if descriptor is None else os.stat(descriptor)
        except FileNotFoundError:
            change = "deleted"
        else:
            if (stat.st_size, stat.st_mtime_ns, stat.st_ino) == (self.size, self.mtime_ns, self.inode):
                return
            change = "truncated" if stat.st_size < self.size else "changed or replaced"
        raise Unreadable(f"the file was {change} after it was opened. Leave files alone during a run")


@dataclass(frozen=True, slots=True)
class RemoteFile(File):
    """One version of an object behind a URL."""

    path: Url
    version: str = ""

    remote: ClassVar[bool] = True

    @classmethod
    def of(cls, url: Url) -> "RemoteFile":
        info = requests.cached_info(url)
        if info.is_folder:
            raise DataError(f"{url}: it is a folder. Name a file.", file=str(url))
        return cls(url, info.size, mtime_ns=0, inode=0, distant=True, version=info.version)

    @property
    def info(self) -> ObjectInfo:
        return ObjectInfo(self.size, self.version)

    def check(self, descriptor: int | None = None, count: Count = count_nothing) -> None:
        requests.check_unchanged(self.path, self.info, count)


def _local_file(path: str, stat: os.stat_result) -> File:
    distant = is_network_device(stat.st_dev)
    return File(path, stat.st_size, stat.st_mtime_ns, stat.st_ino, distant, stat.st_dev, stat.st_ctime_ns)


def unless_being_written(path: str) -> File:
    """As `File.at` for an absolute path. Raises `OSError` if the file cannot be read, or a writer has locked it."""
    if isinstance(path, Url) or sys.platform == "win32":
        return File.at(path)
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)  # as HDF5 does to read
    except BlockingIOError:
        raise
    except OSError:  # the file system has no locks
        return _local_file(path, os.fstat(descriptor))
    else:
        return _local_file(path, os.fstat(descriptor))
    finally:
        os.close(descriptor)


@dataclass
class SeenFiles:
    """The files that some work has looked at, by path. With `are_all`, it would do the same while none changes."""

    files: dict[str, File] = field(default_factory=dict)
    absent: set[str] = field(default_factory=set)  # the paths at which it has found no file
    are_all: bool = True

    def add(self, file: File) -> None:
        if self.files.setdefault(file.path, file) != file:
            self.are_all = False


_seen: ContextVar[SeenFiles | None] = ContextVar("seen files", default=None)


@contextlib.contextmanager
def noting_files() -> Iterator[SeenFiles]:
    """Collect what `File.at` gives inside the block."""
    seen = SeenFiles()
    token = _seen.set(seen)
    try:
        yield seen
    finally:
        _seen.reset(token)


def note_files(others: SeenFiles) -> None:
    """Add to what `noting_files` collects."""
    seen = _seen.get()
    if seen is not None:
        seen.are_all &= others.are_all
        seen.absent |= others.absent
        for file in others.files.values():
            seen.add(file)


def note_unknown_files() -> None:
    """Say that the work depends on more than the files that are noted, such as on a search, or must be repeated."""
    note_files(SeenFiles(are_all=False))


def optional_file(path: str) -> File | None:
    """As `File.at`, but None if there is no such file."""
    if is_file(path):
        return File.at(path)
    note_files(SeenFiles(absent={path}))
    return None


def _noted(file: File) -> File:
    seen = _seen.get()
    if seen is not None:
        seen.add(file)
    return file


def cannot_open(path: str, error: OSError) -> DataError:
    return DataError(f"{path}: cannot be opened: {error.strerror}. Check the path.", file=path)


def stat_of(path: str, count: Count = count_nothing) -> os.stat_result:
    """`os.stat` with retries."""
    try:
        return os.stat(path)
    except OSError as error:
        if not is_transient(error):
            raise
    count(retries=1)
    return retry(lambda: os.stat(path), path, count)


def check_each(check: Callable[[File], Result], files: Sequence[File]) -> list[Result]:
    """Call `check` on each file, on threads where the files make it wait, and return the results in order."""
    if any(file.distant for file in files):
        return list(parallel_map(check, files))
    return parallel_map_if_slow(check, files)


def changed_among(files: Sequence[File]) -> list[File]:
    """Those of the files that have changed or vanished since they were opened."""
    changed = check_each(_has_changed, files)
    return [file for file, has_changed in zip(files, changed, strict=True) if has_changed]


def _has_changed(file: File) -> bool:
    try:
        file.check()
    except (Unreadable, OSError, ObjectNotFound, ObjectChanged):
        return True
    return False


@functools.cache
def is_network_device(device: int, table: str = "/proc/self/mountinfo") -> bool:
    """Whether a file's `st_dev` belongs to a network file system. False where the system does not say."""
    try:
        with open(table, encoding="utf-8", errors="replace") as lines:
            mounts = [line.split() for line in lines]
    except OSError:
        return False

    device_number = f"{os.major(device)}:{os.minor(device)}"
    for columns in mounts:
        if columns[_DEVICE_COLUMN] == device_number:
            file_system_type = columns[columns.index("-") + 1]  # a dash ends the optional columns
            if _is_network_type(file_system_type):
                return True
    return False


def _is_network_type(file_system_type: str) -> bool:
    if "overlay" in file_system_type:  # such as fuse.fuse-overlayfs, which is local
        return False
    return file_system_type == "fuse" or file_system_type.startswith(_NETWORK_TYPES)
