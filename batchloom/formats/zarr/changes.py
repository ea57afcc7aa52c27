"""Noticing that a chunk has changed since it was read, without keeping a `File` for each."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchloom.ranges import Ints, ceil_div, ints
from batchloom.storage.files import File, Unreadable
from batchloom.storage.protocol import Count, count_nothing

# Of an array, at the start of a pass. Where there are more, the passes take turns.
_MOST_CHECKED = 4096
_MOST_CHECKED_AFAR = 256  # each takes a request
_LEAST_MERGED = 1024  # rows


class SeenObjects:
    """The versions of the numbered objects that were read from a folder. A `Store` watches it as it does a file."""

    distant = False  # it makes its own requests side by side

    def __init__(
        self, folder: File, files_now: Callable[[Ints, Count], list[File | None]], key: Callable[[int], str]
    ) -> None:
        self.path = folder.path
        self._most_checked = _MOST_CHECKED_AFAR if folder.distant else _MOST_CHECKED
        self._checks = 0
        self._files_now = files_now
        self._key = key
        self._lock = threading.Lock()
        self._tables = [np.zeros((0, 2), np.int64)]  # a row for each read, with the object and its stamp
        self._new_rows = 0  # in all but the first table

    def add(self, objects: Ints, files: Sequence[Any]) -> None:
        """`files` has the `File` that each was read from, or None if it was absent."""
        table = np.column_stack([objects, _stamps_of(files)])
        with self._lock:
            self._tables.append(table)
            self._new_rows += len(objects)
            if self._new_rows > len(self._tables[0]) + _LEAST_MERGED:
                self._merge()

    def check(self, count: Count = count_nothing) -> None:
        with self._lock:
            table = self._merge()
        turns = max(1, ceil_div(len(table), self._most_checked))
        objects, stamps = table[self._checks % turns :: turns].T
        self._refuse(objects[_stamps_of(self._files_now(objects, count)) != stamps])
        self._checks += 1

    def _merge(self) -> Ints:
        """Leave one table, with a row for each object."""
        table = np.concatenate(self._tables)
        table = table[table[:, 0].argsort()]
        repeats = np.flatnonzero(np.diff(table[:, 0]) == 0)
        self._refuse(table[repeats, 0][table[repeats, 1] != table[repeats + 1, 1]])
        self._tables = [np.delete(table, repeats, axis=0)]
        self._new_rows = 0
        return self._tables[0]

    def _refuse(self, changed: Ints) -> None:
        if len(changed):
            key = self._key(changed[0])
            raise Unreadable(f"{key!r} was changed after it was read. Leave stores alone during a run")


def _stamps_of(files: Sequence[File | None]) -> Ints:
    """A number for the version of each file, or for its absence."""
    return ints([0 if file is None else hash((file.size, file.mtime_ns, file.inode, file.version)) for file in files])
