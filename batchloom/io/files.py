"""What identifies a version of a file."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from batchloom.errors import DataError
from batchloom.io import requests
from batchloom.io.clients.base import Info
from batchloom.io.mounts import is_network_device
from batchloom.io.overlap import overlapped, overlapped_if_slow
from batchloom.io.retries import Count, count_nothing, is_transient, retried
from batchloom.io.urls import Url


class Unreadable(Exception):
    """Why some bytes cannot be read. Whoever knows the file and field turns it into a `DataError`."""


@dataclass(frozen=True, slots=True)
class File:
    """A file as it was when its metadata was read. Offsets into any other version mean nothing."""

    path: str
    size: int
    mtime_ns: int
    inode: int
    distant: bool = field(default=False, compare=False)  # its bytes cross a network, so reads wait and may fail

    remote: ClassVar[bool] = False  # it has a URL, and no descriptor

    @staticmethod
    def at(path: str) -> "File":
        if isinstance(path, Url):
            return RemoteFile.of(path)
        try:
            stat = stat_of(path)
        except OSError as error:
            raise DataError(f"{path}: cannot be opened: {error.strerror}. Check the path.", file=path) from None
        return File(os.path.abspath(path), stat.st_size, stat.st_mtime_ns, stat.st_ino, is_network_device(stat.st_dev))

    def open(self) -> io.FileIO:
        self.check()
        return io.FileIO(self.path)

    def check(self, descriptor: int | None = None, count: Count = count_nothing) -> None:
        try:
            # A stale descriptor stays stale, so its owner has to open the file again.
            stat = stat_of(self.path, count) if descriptor is None else os.stat(descriptor)
        except FileNotFoundError:
            change = "deleted"
        else:
            if (stat.st_size, stat.st_mtime_ns, stat.st_ino) == (self.size, self.mtime_ns, self.inode):
                return
            change = "truncated" if stat.st_size < self.size else "changed or replaced"
        raise Unreadable(f"the file was {change} after it was opened. Leave files alone during a run")


def stat_of(path: str, count: Count = count_nothing) -> os.stat_result:
    try:
        return os.stat(path)
    except OSError as error:
        if not is_transient(error):
            raise
    count(retries=1)
    return retried(lambda: os.stat(path), path, count)


@dataclass(frozen=True, slots=True)
class RemoteFile(File):
    path: Url
    version: str = ""

    remote: ClassVar[bool] = True

    @classmethod
    def of(cls, url: Url) -> "RemoteFile":
        found = info_at(url)
        if found.is_folder:
            raise DataError(f"{url}: it is a folder. Name a file.", file=str(url))
        return cls(url, found.size, mtime_ns=0, inode=0, distant=True, version=found.version)

    @property
    def info(self) -> Info:
        return Info(self.size, self.version)

    def check(self, descriptor: int | None = None, count: Count = count_nothing) -> None:
        requests.check_unchanged(self.path, self.info, count)


def info_at(url: Url) -> Info:
    if url.known is None:
        url.known = requests.info(url)
    return url.known


def changed_among(files: Sequence[File]) -> list[File]:
    def has_changed(file: File) -> bool:
        try:
            file.check()
        except (Unreadable, OSError, requests.Missing, requests.Changed):
            return True
        return False

    distant = any(file.distant for file in files)
    verdicts = overlapped(has_changed, files) if distant else overlapped_if_slow(has_changed, files)
    return [file for file, changed in zip(files, verdicts, strict=True) if changed]
