"""What Parquet and Arrow files share: groups of rows, in each of which a column is decoded as a whole."""

import contextlib
import io
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batchloom.ranges import Ints
from batchloom.storage.files import File, Unreadable
from batchloom.storage.store import Store


class Leaf(NamedTuple):
    """A column, or a member of a nested one that has no members itself."""

    names: tuple[str, ...]  # of the column, and then of the members of structs that lead to it
    column: int  # its column's number
    number: int  # among the leaves of all columns, depth first


class LeafSizes(NamedTuple):
    """What the metadata says of a leaf."""

    values: Ints  # in each group, with all its lists laid end to end
    are_exact: np.ndarray  # for each group; if not, its nulls and empty lists may have been counted too
    encoded_bytes: int  # in all groups, without their compression


class Undecodable(Exception):
    """pyarrow refuses some bytes."""


@dataclass(frozen=True, eq=False)
class RowGroups(ABC):
    """Parquet's row groups, or Arrow's record batches. It holds nothing open, and is safe from any thread."""

    file: File
    edges: Ints  # the first row of each group, then the number of rows

    @abstractmethod
    def decoded(self, group: int, leaf: Leaf, store: Store) -> Any:
        """The leaf's column in a group, as a `pyarrow.Array` that may lack its other leaves."""

    @abstractmethod
    def sizes(self, leaf: Leaf, store: Store) -> LeafSizes:
        """It decodes nothing."""

    def least(self, leaf: Leaf, store: Store) -> Any:
        """The leaf's least value, or None if only decoding would tell."""
        return None

    def list_counts(self, leaf: Leaf) -> list[Ints]:
        """For each depth of lists but the outermost, how many there are in each group, if the metadata says."""
        return []

    def first_rows(self, count: int, leaf: Leaf, store: Store) -> Iterator[Any]:
        """As `decoded`, for at least so many rows from the start, in pieces."""
        for group in range(int(self.edges[:-1].searchsorted(count))):
            yield self.decoded(group, leaf, store)


class StoreReader(io.RawIOBase):
    """A file object for pyarrow, whose reads are those of a store. Use it inside `decoding`."""

    def __init__(self, file: File, store: Store) -> None:
        self._file = file
        self._store = store
        self._position = 0
        self.failure: BaseException | None = None  # pyarrow would turn it into an error of its own

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        size = max(0, min(size, self._file.size - self._position))
        try:
            data = self._store.read(self._file, self._position, size)
        except BaseException as error:
            self.failure = error
            raise
        self._position += size
        return data.data


@contextlib.contextmanager
def decoding(reader: StoreReader | None = None) -> Iterator[None]:
    """Turn pyarrow's errors inside the block into `Undecodable`, unless it is the reader that has failed."""
    import pyarrow

    try:
        yield
    except Exception as error:
        if reader is not None and reader.failure is not None:
            raise reader.failure from None
        if isinstance(error, pyarrow.ArrowNotImplementedError):
            raise Unreadable(f"pyarrow cannot decode it ({error}). Update pyarrow, or write it otherwise") from error
        if isinstance(error, pyarrow.ArrowException | OSError | ValueError | LookupError | struct.error):
            raise Undecodable(" ".join(str(error).split())) from error
        raise
