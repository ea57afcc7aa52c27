"""`Container`, the base class of a file format's reader.

To add a format:

1. Subclass `Container`, whose docstring says what a subclass owes.
2. Describe each array with a `ContiguousArray` if its values are plain bytes in one run, or else with a subclass of
   `Array`.
3. Add the format to `FORMATS` in `detection.py`.

Datasets, URLs, `inspect` and `check` then work with it. `npy.py` is a small example.
"""

import copy
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from batchloom.errors import MissingField, listed
from batchloom.formats.array import Array, Box, field_error
from batchloom.formats.views import TableColumn
from batchloom.storage.files import File, Unreadable
from batchloom.storage.locations import join
from batchloom.storage.metadata_cache import shared_metadata_cache
from batchloom.storage.store import Store

_DEFAULT_NAME = "data"  # of an array that has none in its file
_MOST_TABLES = 256  # whose descriptions an open file keeps


@dataclass(frozen=True, slots=True, eq=False)
class Folder(File):
    """What a container has for its file if the data is a folder or a URL prefix. It has no bytes, and no version."""

    @classmethod
    def of(cls, path: str) -> "Folder":
        if not os.path.isdir(path):
            return cls(path, size=0, mtime_ns=0, inode=0, distant=True)
        local = File.at(path)
        return cls(local.path, size=0, mtime_ns=0, inode=local.inode, distant=local.distant, device=local.device)

    @property
    def identity(self) -> Hashable:
        return ((self.device, self.inode) if self.inode else self.path.rstrip("/")), 0, 0

    def child(self, name: str) -> str:
        return join(self.path, name)

    def check(self, *arguments: Any, **options: Any) -> None:
        """Each file in it is checked when it is read."""


class Container(ABC):
    """An open file of named arrays, for reading its metadata.

    Arrays lie in groups, as files do in folders. A path is separated by `/`, and the root group is `""`. A format
    without groups has all its arrays in the root.

    A subclass sets `format`, and implements `children`, `kind` and `_array`. It also owes this:

    - Its constructor takes only the `File`, and calls this one first.
    - It reads with `self.store.read(self.file, offset, size)` or `self.store.stream(self.file)`, and never with
      `open`. The store serves URLs too, retries, and notices a file that has changed.
    - It reads metadata only. Values are read later, by other threads, when the container is long closed. So an `Array`
      must not refer to the container.
    - It trusts nothing in the file. For a damaged or unsupported one, the constructor or `_array` raises `Unreadable`
      with the cause and the remedy, and the caller adds the names of the file and the field. No other exception, such
      as a `struct.error`, may escape.
    - If it opens something, it closes that in `close`, and also when its constructor fails.

    One thread uses a container at a time, but several containers may be open on different threads.

    Attributes:
        format: The name of the format, as `inspect` shows it.
        has_one_array: Whether it is one array that has no name, and so answers to any.
        file: The file, with its `path` and `size`.
        store: Reads the file's bytes.
        stand_in: Gives the array to read in place of a stored one. `cache_decoded` sets it to give a decoded copy.
        read: Gives the values in a box of an array. `reading.engine.open_container` sets it, for the conventions.
    """

    format: str
    has_one_array = False
    read: Callable[[Array, Box, Store], np.ndarray]

    def __init__(self, file: File) -> None:
        self.file = file
        self._metadata = shared_metadata_cache(file)  # which keeps it alive
        self.stand_in: Callable[[Array], Array] = lambda array: array
        self._tables: dict[str, Array] = {}

    @cached_property
    def store(self) -> Store:
        store = Store()
        store.cache_metadata(self.file)
        return store

    @abstractmethod
    def children(self, group: str) -> list[str]:
        """The names, not the paths, of what lies directly in `group`. Empty if there is no such group."""

    @abstractmethod
    def kind(self, path: str) -> str | None:
        """`"array"`, `"group"`, or None where there is nothing. `path` may be any text that a user typed."""

    @abstractmethod
    def _array(self, path: str) -> Array:
        """Describe the array at `path`, with `path` as its name. It is called only where `kind` gives `"array"`."""

    def attributes(self, path: str) -> Any:
        """A mapping of the attributes of a group or an array. Override it if the format has any."""
        return {}

    def share(self, memo: dict[Hashable, Any]) -> None:
        """Keep in `memo` what speeds up the next file of a scan. Override it if the format has any such thing."""
        return

    def dangles(self, path: str) -> bool:
        """Whether `path` is a link that cannot be followed. Override it if the format has links."""
        return False

    def array(self, path: str) -> Array:
        """The array at `path`, or the column of a table that `table.column` names. Raises `DataError` for any other."""
        try:
            if self.kind(path) == "array":
                return self._described(path)

            table_path = self._table_named_in(path)
            if table_path is not None:
                table = self._described(table_path)
                return column_of(table, path.removeprefix(f"{table_path}."))

            cause = self._why_no_array(path)
            if self.kind(path) is None and not self.dangles(path):
                raise field_error(self.file.path, path, cause, kind=MissingField)
            raise Unreadable(cause)
        except Unreadable as error:
            raise field_error(self.file.path, path, error) from error

    def walk(self, group: str = "", with_dangling: bool = False) -> Iterator[str]:
        """The path of every array under `group`, depth first. Links can form loops, so each group is entered once.

        `with_dangling` adds the links that cannot be followed. For each of those, `array` raises the reason.
        """
        entered = {self._group_identity(group)}
        stack = self._child_paths(group)[::-1]
        while stack:
            path = stack.pop()
            if with_dangling and self.dangles(path):
                yield path
                continue

            kind = self.kind(path)
            if kind == "array":
                yield path
            elif kind == "group":
                identity = self._group_identity(path)
                if identity not in entered:
                    entered.add(identity)
                    stack += self._child_paths(path)[::-1]

    def close(self) -> None:
        self._metadata = None
        if "store" in vars(self):
            self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _described(self, path: str) -> Array:
        """A table is described once, since that takes a step for each column, and each column may ask for it."""
        array = self._tables.get(path) or self.stand_in(self._array(path))
        if array.dtype.names:
            if len(self._tables) >= _MOST_TABLES:
                self._tables.clear()
            self._tables[path] = array
        return array

    def _child_paths(self, group: str) -> list[str]:
        prefix = f"{group}/" if group else ""
        return [prefix + name for name in self.children(group)]

    def _group_identity(self, group: str) -> Hashable:
        """A value that is equal for all paths to one group. Override it if the format has links."""
        return group

    def _table_named_in(self, path: str) -> str | None:
        """The longest part of `path` before a dot that names an array, if there is one."""
        while "." in path:
            path = path.rpartition(".")[0]
            if self.kind(path) == "array":
                return path
        return None

    def _why_no_array(self, path: str) -> str:
        """The cause and the remedy, for a path where there is no array."""
        if self.kind(path) == "group":
            return f"it is a group, not an array. It holds {listed(self.walk(path.strip('/')))}"
        return f"there is no such array. Set `fields` from those that exist: {listed(self.walk())}"


class OneArrayContainer(Container):
    """A file of one array, which has no name there, and so answers to any. A subclass implements `_only_array`."""

    has_one_array = True

    @abstractmethod
    def _only_array(self) -> Array:
        """Describe the array."""

    def children(self, group: str) -> list[str]:
        return [] if group else [_DEFAULT_NAME]

    def kind(self, path: str) -> str | None:
        return "array" if path else "group"

    def array(self, path: str) -> Array:
        array = super().array(path or _DEFAULT_NAME)
        _, _, column = path.partition(".")
        if column and array.dtype.names:
            return column_of(array, column)
        return array

    def _array(self, path: str) -> Array:
        array = copy.copy(self._description)
        array.name = path
        return array

    @cached_property
    def _description(self) -> Array:
        """Only once, since a table's header is long, and each of its columns asks for it."""
        return self._only_array()


def column_of(table: Array, column: str) -> Array:
    """A column of a table. The columns of a nested table are named as in `outer.inner`."""
    names = table.dtype.names or ()
    columns = table.dtype.fields or ()
    if column in columns:
        return TableColumn(table, column)
    for dot in re.finditer(r"\.", column):
        if column[: dot.start()] in columns:
            return column_of(TableColumn(table, column[: dot.start()]), column[dot.end() :])
    cause = f"it has no column {column!r}. Its columns: {listed(names)}"
    raise field_error(table.file.path, table.name, cause, kind=MissingField)
