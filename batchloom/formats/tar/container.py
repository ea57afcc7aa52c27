"""The arrays of a shard, one for each suffix. Nothing is unpacked or unpickled: members are read where they lie."""

import tarfile
from collections.abc import Sequence
from typing import Self

import h5py
import numpy as np

from batchloom.errors import DataError
from batchloom.formats.array import Array, Box
from batchloom.formats.chunks import ChunkIndex, ChunkStorage, strides_of
from batchloom.formats.composed import ComposedArray, InMemoryArray, Read
from batchloom.formats.container import Container
from batchloom.formats.members import BYTES, TEXT, MemberArray, Names, damaged_sample
from batchloom.formats.tar.index import MemberColumn, ShardIndex, index_of, kind_of
from batchloom.formats.texts import narrowed
from batchloom.kernel.tables import Bytes
from batchloom.ranges import Ints, grouped, ints
from batchloom.storage.files import File, Unreadable
from batchloom.storage.locations import suffix_of
from batchloom.storage.store import Store, peek

_KEY = "__key__"
_TEXT_KINDS = ("txt", "json")


def is_tar(path: str) -> bool:
    """By its first header. The oldest layout has no magic, and a tar without members is all zeros."""
    header = peek(path, 0, tarfile.BLOCKSIZE)
    return header[257:262] == b"ustar" or (suffix_of(path) == ".tar" and header[257:265] == bytes(8))


class TarContainer(Container):
    """As in WebDataset, the path `jpg;png` names whichever of those members a sample has."""

    format = "tar"

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._index = index_of(file)

    def children(self, group: str) -> list[str]:
        return [] if group else [_KEY, *self._index.columns]

    def kind(self, path: str) -> str | None:
        if not path:
            return "group"
        return "array" if path == _KEY or self._columns_of(path) else None

    def _columns_of(self, path: str) -> list[MemberColumn]:
        return [self._index.columns[suffix] for suffix in path.lower().split(";") if suffix in self._index.columns]

    def _array(self, path: str) -> Array:
        array = Names(self.file, _KEY, self._index.keys) if path == _KEY else self._members(path)
        array.row_names = self._index.keys
        for row, fault in _truncation_faults(self._index).items():
            array.truncation = f"sample {self._index.keys[row]!r} (row {row}) {fault}"
        return array

    def _members(self, path: str) -> Array:
        kinds = {kind_of(suffix) for suffix in path.lower().split(";")}
        if len(kinds) > 1 and kinds & {"cls", "npy"}:
            raise Unreadable("`cls` and `npy` cannot stand in for other suffixes. Name them alone")
        column = _for_all_rows(self._columns_of(path), self._index)
        if kinds == {"npy"} and (column.sizes >= 0).any():
            arrays = NPYMembers(self.file, path, column, self._index)
            return arrays if arrays.row_shape is None else StackedMembers(arrays, arrays.row_shape)
        members = Members(self.file, path, TEXT if kinds.issubset(_TEXT_KINDS) else BYTES, column, self._index)
        return Numbers(members, column.numbers) if kinds == {"cls"} else members


def _truncation_faults(index: ShardIndex) -> dict[int, str]:
    """Nobody can know whether the last sample that was found is whole."""
    if index.truncation is None:
        return {}
    row, cause = index.truncation
    return {row: f"is the last that can be found, since {cause}. Copy or write the shard again"}


def _for_all_rows(columns: Sequence[MemberColumn], index: ShardIndex) -> MemberColumn:
    """An entry for each sample, from the first of the columns that has one. A damaged sample has the size -1."""
    entries = np.zeros((3, len(index.keys)), np.int64)
    offsets, sizes, numbers = entries
    sizes[:] = -1
    faults: dict[int, str] = {}
    for column in reversed(columns):
        entries[:, column.rows] = column.offsets, column.sizes, column.numbers
        sizes[list(column.faults)] = -1
        faults |= column.faults
    truncation = _truncation_faults(index)
    sizes[list(truncation)] = -1
    return MemberColumn(np.arange(len(sizes)), offsets, sizes, numbers, faults | truncation)


class Members(MemberArray):
    """The bytes or the text of each sample's member."""

    method = "threads: a member for each row"

    def __init__(self, file: File, name: str, stored: np.dtype, column: MemberColumn, index: ShardIndex) -> None:
        super().__init__(file, name, stored, index.keys, column.sizes)
        self.offsets = narrowed(column.offsets)
        self.sizes = narrowed(column.sizes)
        self.faults = column.faults

    def check(self, rows: Ints) -> None:
        """Raise the error of the first damaged one among these samples."""
        for row in rows[self.sizes[rows] < 0][:1].tolist():
            raise self._damage(row)

    def _damage(self, row: int) -> DataError:
        lacking = (
            f"has no member {self.name!r}. In `fields`, name only suffixes that all samples have, or a choice such as "
            "'jpg;png'. Or leave the sample out with the source's `rows`"
        )
        return damaged_sample(self, self.row_names, row, self.faults.get(row, lacking))

    @classmethod
    def fetch(cls, arrays: Sequence[Self], owners: Ints, rows: Ints, store: Store) -> list[Bytes]:
        offsets, sizes = np.empty((2, len(rows)), np.int64)
        for same in grouped(owners):
            array = arrays[owners[same[0]]]
            array.check(rows[same])
            offsets[same] = array.offsets[rows[same]]
            sizes[same] = array.sizes[rows[same]]
        try:
            buffer, starts = store.read_ranges([array.file for array in arrays], owners, offsets, sizes)
        except (Unreadable, OSError) as error:
            for array in arrays:  # which names the one that has changed
                with array.naming_errors():
                    array.file.check()
            raise arrays[0].error(error) from error
        return [buffer[start:stop] for start, stop in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)]


class Numbers(ComposedArray):
    """The number in each sample's `cls`."""

    method = InMemoryArray.method
    encoded = False

    def __init__(self, members: Members, values: Ints) -> None:
        super().__init__(members.file, members.name, values.shape, values.dtype, chunks=(1,))
        self.values = values.copy()
        self.members = members if (members.sizes < 0).any() else None  # which knows what is wrong with them

    def compose(self, box: Box, read: Read, out: np.ndarray) -> None:
        if self.members is not None:
            self.members.check(np.arange(box[0].start, box[0].stop))
        out[...] = self.values[box]


class NPYMembers(Members):
    """NPY members as variable-length rows, each in its own shape.

    Attributes:
        row_shape: The shape of all of them, if they have one.
    """

    def __init__(self, file: File, name: str, column: MemberColumn, index: ShardIndex) -> None:
        sound = np.flatnonzero(column.sizes >= 0)
        numbers, firsts = np.unique(column.numbers[sound], return_index=True)
        self.headers = {number: index.headers[number] for number in numbers.tolist()}
        first = self.headers[numbers[0]]
        for header, row in zip(self.headers.values(), sound[firsts].tolist(), strict=True):
            if header.dtype != first.dtype or len(header.shape) != len(first.shape):
                raise Unreadable(
                    f"sample {index.keys[row]!r} has {header.dtype} of shape {header.shape}, but "
                    f"{index.keys[sound[firsts[0]]]!r} has {first.dtype} of shape {first.shape}. "
                    "Store them with one type and as many axes"
                )
        super().__init__(file, name, h5py.vlen_dtype(first.dtype), column, index)
        self.header_of = narrowed(column.numbers)
        self.row_shape = first.shape if all(header.shape == first.shape for header in self.headers.values()) else None

    def value(self, row: int, data: Bytes) -> object:
        header = self.headers[self.header_of[row]]
        values = data.view(header.dtype).reshape(header.shape, order="F" if header.fortran else "C")
        return values.astype(self.element, order="C")


class StackedMembers(Array):
    """NPY members of one shape. Each is a chunk for the kernel, unless some are damaged or in Fortran's order."""

    method = Members.method
    encoded = False

    def __init__(self, members: NPYMembers, row_shape: tuple[int, ...]) -> None:
        headers = list(members.headers.values())
        stored = headers[0].dtype
        tile = (1, *(max(1, length) for length in row_shape))
        super().__init__(members.file, members.name, (*members.shape, *row_shape), stored, tile)
        self.members = members
        if (members.sizes > 0).all() and not any(header.fortran for header in headers):
            grid = (-1, *[1] * len(row_shape))
            offsets, sizes = (ints(column).reshape(grid) for column in (members.offsets, members.sizes))
            strides = strides_of(tile, stored.itemsize)
            index = ChunkIndex(offsets, sizes, None)
            self.storage = ChunkStorage(tile, strides, (0,) * len(tile), stored.itemsize, index=index)

    def as_variable(self) -> Array:
        """For a field whose members differ in shape in other shards."""
        self.members.truncation = self.truncation
        return self.members

    def read_with_library(self, box: Box, store: Store, out: np.ndarray) -> None:
        rows = np.arange(box[0].start, box[0].stop)
        for number, data in enumerate(NPYMembers.fetch([self.members], np.zeros_like(rows), rows, store)):
            out[number] = np.asarray(self.members.value(rows[number], data))[box[1:]]
