"""What a format's reader provides: a `Container` of named `Array`s."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import Any, Self

import numpy as np

from batchloom.errors import DataError, listed
from batchloom.sizes import GIB, MIB, format_bytes
from batchloom.storage.dtypes import native
from batchloom.storage.files import File, OpenFiles, Unreadable

Box = tuple[slice, ...]  # one slice for each axis, with start and stop given and in range

# Bounds on what a header may claim, far above real data.
MAX_ARRAY_BYTES = 2**56
MAX_BLOCK_BYTES = 256 * GIB
MAX_AXES = 30  # NumPy 1 allows 32, and batches of windows add two

_TABLE_PIECE_BYTES = 4 * MIB


class Array(ABC):
    """The description of a stored array. It holds no open file, so it pickles and survives a fork."""

    method: str  # how it is read and why, in words for people
    encoded = True  # whether reading takes more than copying bytes
    mappable = False

    def __init__(
        self, file: File, name: str, shape: tuple[int, ...], stored: np.dtype, chunks: tuple[int, ...]
    ) -> None:
        self.file, self.name = file, name
        self.shape = shape + stored.shape  # an element that is itself an array adds axes
        self.chunks = chunks + stored.shape  # the least that can be read at a time
        self.stored = stored.base
        self.dtype = native(self.stored)
        if len(self.shape) > MAX_AXES:
            raise Unreadable(f"it has {len(self.shape)} axes, and at most {MAX_AXES} are supported")
        if not self.stored.itemsize:
            raise Unreadable(f"its type {self.stored} takes no bytes: the file is damaged")
        claimed = math.prod(filter(None, self.shape)) * self.stored.itemsize
        if min(self.shape, default=0) < 0 or claimed > MAX_ARRAY_BYTES:
            raise Unreadable(f"its header claims the shape {self.shape}: the file is damaged")
        if (size := math.prod(self.chunks) * self.stored.itemsize) > MAX_BLOCK_BYTES:
            raise Unreadable(
                f"it is compressed in one piece of {format_bytes(size)}, and at most "
                f"{format_bytes(MAX_BLOCK_BYTES)} is supported. Store it in smaller pieces"
            )

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.stored.itemsize

    @property
    def whole(self) -> Box:
        return tuple(slice(0, length) for length in self.shape)

    def read(self, box: Box, files: OpenFiles, out: np.ndarray | None = None) -> np.ndarray:
        """The values in `box`, in `out` if given, which may be strided or wider. Safe from any thread."""
        if out is None:
            out = np.empty([side.stop - side.start for side in box], self.dtype)
        if out.size:
            try:
                self._read(box, files, out)
            except (Unreadable, OSError) as error:
                raise self.error(error) from error
        return out

    def view(self, files: OpenFiles) -> np.ndarray:
        """The stored values, mapped read-only. Only where `mappable`; copy from it and let it go."""
        raise TypeError(f"{type(self).__name__} cannot be mapped")

    def verify(self, files: OpenFiles) -> None:  # noqa: B027 - most formats check as they read
        """Check any checksum that plain reads pass over."""

    def error(self, cause: object) -> DataError:
        return field_error(self.file.path, self.name, cause)

    @abstractmethod
    def _read(self, box: Box, files: OpenFiles, out: np.ndarray) -> None: ...


class Member(Array):
    """One column of a compound table."""

    def __init__(self, table: Array, column: str) -> None:
        super().__init__(table.file, f"{table.name}.{column}", table.shape, table.dtype[column], table.chunks)
        self.table, self.column = table, column
        self.method, self.encoded = table.method, table.encoded

    def _read(self, box: Box, files: OpenFiles, out: np.ndarray) -> None:
        axes = len(self.table.shape)
        chosen = (slice(None),) * axes + box[axes:]
        if not axes:
            out[...] = self.table.read((), files)[self.column][box]
            return
        # Whole records are read, and they may be far wider than the column: so a few chunks at a time.
        chunk, rows = self.table.chunks[0], box[0]
        chunk_bytes = chunk * math.prod(out.shape[1:axes]) * self.table.dtype.itemsize
        step = chunk * max(1, _TABLE_PIECE_BYTES // chunk_bytes)
        for edge in range(rows.start - rows.start % chunk, rows.stop, step):
            start, stop = max(edge, rows.start), min(edge + step, rows.stop)
            records = self.table.read((slice(start, stop), *box[1:axes]), files)
            out[start - rows.start : stop - rows.start] = records[self.column][chosen]

    def verify(self, files: OpenFiles) -> None:
        self.table.verify(files)


def field_error(path: str, name: str, cause: object) -> DataError:
    place = f"{path}: field {name!r}" if name else path
    return DataError(f"{place}: {str(cause).rstrip('.')}.")


class Container(ABC):
    """An open file of named arrays, for reading metadata. Paths are separated by `/`."""

    format: str

    def __init__(self, file: File) -> None:
        self.file = file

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
                return self._array(path)
            table, dot, column = path.rpartition(".")
            while dot and self.kind(table) != "array":
                table, dot, outer = table.rpartition(".")
                column = f"{outer}.{column}"
            if dot:
                return self._column(self._array(table), column)
            raise Unreadable(self._absence(path))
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
            return Member(table, column)
        for name in names:
            if column.startswith(f"{name}."):
                return self._column(Member(table, name), column[len(name) + 1 :])
        raise table.error(f"it has no column {column!r}. Its columns: {listed(names)}")

    def _absence(self, path: str) -> str:
        if self.kind(path) == "group":
            return f"it is a group, not an array. It holds {listed(self.walk(path.strip('/')))}"
        return f"there is no such array. Set `fields` from those that exist: {listed(self.walk())}"

    def close(self) -> None:  # noqa: B027 - not every format holds a file open
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
