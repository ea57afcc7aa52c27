"""What identifies a version of a file."""

import os
from dataclasses import dataclass
from typing import Self

from batchloom.errors import DataError


class Unreadable(Exception):
    """Why some bytes cannot be read. Whoever knows the file and field turns it into a `DataError`."""


@dataclass(frozen=True, slots=True)
class File:
    """A file as it was when its metadata was read. Offsets into any other version mean nothing."""

    path: str
    size: int
    mtime_ns: int
    inode: int

    @classmethod
    def at(cls, path: str) -> Self:
        try:
            stat = os.stat(path)
        except OSError as error:
            raise DataError(f"{path}: cannot be opened: {error.strerror}. Check the path.") from None
        return cls(os.path.abspath(path), stat.st_size, stat.st_mtime_ns, stat.st_ino)

    def check(self, descriptor: int | None = None) -> None:
        try:
            stat = os.stat(self.path if descriptor is None else descriptor)
        except FileNotFoundError:
            change = "deleted"
        else:
            if (stat.st_size, stat.st_mtime_ns, stat.st_ino) == (self.size, self.mtime_ns, self.inode):
                return
            change = "truncated" if stat.st_size < self.size else "changed or replaced"
        raise Unreadable(f"the file was {change} after it was opened. Leave files alone during a run")
