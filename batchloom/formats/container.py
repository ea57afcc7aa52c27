"""What a format's reader provides: a container of named arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self

from batchloom.errors import MissingField, listed
from batchloom.formats.array import Array, field_error
from batchloom.formats.views import TableColumn
from batchloom.io.files import File, Unreadable
from batchloom.io.store import Store


class Container(ABC):
    """An open file of named arrays, for reading metadata. Paths are separated by `/`."""

    format: str

    def __init__(self, file: File) -> None:
        self.file = file
        self.store = Store()
        self.store.keep_metadata(file)
        self.stand_in: Callable[[Array], Array] = lambda array: array  # gives what is read in a stored array's place

    @abstractmethod
    def children(self, group: str) -> list[str]:
        """The names directly under `group`; none if it is no group."""

    @abstractmethod
    def kind(self, path: str) -> str | None:
        """`"array"`, `"group"`, or None where there is nothing."""

    @abstractmethod
    def _array(self, path: str) -> Array: ...

    def dangles(self, path: str) -> bool:
        """Whether `path` is a link that leads nowhere."""
        return False

    def attributes(self, path: str) -> Any:
        """A mapping of the attributes of a group or array."""
        return {}

    def array(self, path: str) -> Array:
        """The array at `path`, or the column of a table that `table.column` names."""
        try:
            if self.kind(path) == "array":
                return self.stand_in(self._array(path))
            table, dot, column = path.rpartition(".")
            while dot and self.kind(table) != "array":
                table, dot, outer = table.rpartition(".")
                column = f"{outer}.{column}"
            if dot:
                return self._column(self.stand_in(self._array(table)), column)
            cause = self._absence(path)
            if self.kind(path) is None and not self.dangles(path):
                raise MissingField.like(field_error(self.file.path, path, cause))
            raise Unreadable(cause)
        except Unreadable as error:
            raise field_error(self.file.path, path, error) from error

    def walk(self, group: str = "") -> Iterator[str]:
        """The path of every array under `group`. Links can form loops, so each group is entered once."""
        entered = {self._identity(group)}
        pending = self._paths_under(group)[::-1]
        while pending:
            kind = self.kind(path := pending.pop())
            if kind == "array":
                yield path
            elif kind == "group" and (identity := self._identity(path)) not in entered:
                entered.add(identity)
                pending += self._paths_under(path)[::-1]

    def _paths_under(self, group: str) -> list[str]:
        return [f"{group}/{child}" if group else child for child in self.children(group)]

    def _identity(self, group: str) -> Hashable:
        return group

    def _column(self, table: Array, column: str) -> Array:
        names = table.dtype.names or ()
        if column in names:
            return TableColumn(table, column)
        for name in names:
            if column.startswith(f"{name}."):
                return self._column(TableColumn(table, name), column[len(name) + 1 :])
        raise MissingField.like(table.error(f"it has no column {column!r}. Its columns: {listed(names)}"))

    def _absence(self, path: str) -> str:
        if self.kind(path) == "group":
            return f"it is a group, not an array. It holds {listed(self.walk(path.strip('/')))}"
        return f"there is no such array. Set `fields` from those that exist: {listed(self.walk())}"

    def close(self) -> None:
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
