"""`File`, which names one version of a local or remote file, and the checks that it has not changed."""

import contextlib
import io
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

from batchloom.errors import DataError
from batchloom.storage.cached import cached_storage
from batchloom.storage.failures import ObjectChanged, ObjectNotFound
from batchloom.storage.failures import Unreadable as Unreadable
from batchloom.storage.local import LOCAL, stat_from
from batchloom.storage.parallel import parallel_map, parallel_map_if_slow
from batchloom.storage.protocol import Count, Stat, Storage, count_nothing
from batchloom.storage.remote import REMOTE
from batchloom.storage.urls import Url

if sys.platform != "win32":
    import fcntl

Result = TypeVar("Result")


def storage_of(path: str) -> Storage:
    """The storage that holds a path or a `Url`."""
    if not isinstance(path, Url):
        return LOCAL
    return REMOTE if path.settings.cache_dir is None else cached_storage(path.settings)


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
    version: str = field(default="", kw_only=True)  # a store's ETag or the like, if it gives one

    remote: ClassVar[bool] = False  # whether it has a URL, and so no descriptor

    def __hash__(self) -> int:
        return hash(self.path)

    @staticmethod
    def at(path: str) -> "File":
        """The current version of the file at a path or `Url`. Raises `DataError` if there is none."""
        return _noted(file_of(path, storage_of(path).stat(path)))

    @property
    def identity(self) -> Hashable:
        """The same for all links to a file, where its file system has inode numbers."""
        return (self.device, self.inode) if self.inode else self.path, self.size, self.mtime_ns

    def open(self) -> io.FileIO:
        self.check()
        return io.FileIO(self.path)

    def check(self, descriptor: int | None = None, count: Count = count_nothing) -> None:
        """Raise `Unreadable` if the file at the path, or the one open as `descriptor`, is another version."""
        if descriptor is None:
            storage_of(self.path).check(self, count)
        else:
            LOCAL.check(self, count, descriptor)

    def confirm_reads(self) -> None:
        """As `check`, after a library has read the file."""
        self.check()


@dataclass(frozen=True, slots=True)
class RemoteFile(File):
    """One version of an object behind a URL."""

    remote: ClassVar[bool] = True

    def confirm_reads(self) -> None:
        """Each reply has shown its version."""


def file_of(path: str, stat: Stat) -> File:
    if not isinstance(path, Url):
        return File(os.path.abspath(path), *stat[:6])
    if stat.is_folder:
        raise DataError(f"{path}: it is a folder. Name a file.", file=str(path))
    return RemoteFile(path, *stat[:6], version=stat.version)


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
        return file_of(path, stat_from(os.fstat(descriptor)))
    else:
        return file_of(path, stat_from(os.fstat(descriptor)))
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


def is_file(path: str, count: Count = count_nothing) -> bool:
    return storage_of(path).is_file(path, count)


def optional_file(path: str, count: Count = count_nothing) -> File | None:
    """As `File.at`, but None if there is no such file."""
    if is_file(path, count):
        return File.at(path)
    note_files(SeenFiles(absent={path}))
    return None


def _noted(file: File) -> File:
    seen = _seen.get()
    if seen is not None:
        seen.add(file)
    return file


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
