"""`ArrayTable`: many arrays as columns of numbers, with one description for all that have the same form."""

import hashlib
import operator
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, Generic, TypeVar

import numpy as np

from batchloom.formats.array import Array, Place
from batchloom.formats.chunks import ChunkIndex
from batchloom.formats.texts import Texts, narrowed
from batchloom.ranges import Ints, edges_of, ints
from batchloom.storage.files import File

T = TypeVar("T")

_NONE = -1  # in a column
_MOST_KEPT = 1024  # of the arrays that a table has made
_NUMBER = struct.Struct("q")
_ROW = struct.Struct("4q")


@dataclass(frozen=True, eq=False)
class ChunkTable:
    """A row for each chunk. An array's chunks follow each other in C order, and an array in one piece has one."""

    files: np.ndarray  # its number among the `files` of the `ArrayTable`
    offsets: np.ndarray
    sizes: np.ndarray  # as stored; 0 for a chunk that was never written


@dataclass(frozen=True, eq=False)
class ArrayTable(Sequence[Array]):
    """A sequence of arrays, which makes an item when it is asked for one. Safe from any thread.

    Work on all arrays goes through `forms`, `column` and `with_forms`, and then takes a step for each form alone.

    Attributes:
        forms: The first array of each `Array.form`, in order. So a check of these fails at the first array that fails
            it. An array that has no form is one of its own, and keeps its chunks in its `ChunkIndex`.
        form_of: For each array, the number of its form.
        files: Each file that has an array or a chunk, once and in order.
        file_of: For each array, the number of its file.
        names: For each array, the name of its `base`.
        addresses: For each array, the address of its `base`, or -1.
        first_chunks: For each array, its first row in `chunks`, or -1 if it keeps its chunks itself.
    """

    forms: list[Array]
    form_of: np.ndarray
    files: list[File]
    file_of: np.ndarray
    names: Texts
    addresses: np.ndarray
    first_chunks: np.ndarray
    chunks: ChunkTable

    @classmethod
    def of(cls, arrays: Iterable[Array]) -> "ArrayTable":
        if isinstance(arrays, ArrayTable):
            return arrays
        arrays = list(arrays)
        if len(arrays) == 1 and not chunk_files(arrays[0]):  # each read of a box would feel the general way
            return cls(arrays, _ZERO, [arrays[0].file], _ZERO, _NO_NAME, _ABSENT, _ABSENT, _NO_CHUNKS)
        builder = TableBuilder()
        for array in arrays:
            builder.add(array)
        return builder.finish()

    def __len__(self) -> int:
        return len(self.form_of)

    def __getitem__(self, number: Any) -> Array:  # type: ignore[override]
        if len(self.forms) == len(self.form_of):
            return self.forms[operator.index(number)]
        number = range(len(self))[operator.index(number)]
        array = self._kept.get(number)
        if array is None:
            if len(self._kept) >= _MOST_KEPT:
                self._kept.clear()
            array = self._kept[number] = self._made(number)
        return array

    def __iter__(self) -> Iterator[Array]:
        return iter(self.forms) if len(self.forms) == len(self) else map(self._made, range(len(self)))

    def column(self, function: Callable[[Array], Any], dtype: Any = np.int64) -> np.ndarray:
        """What a function gives for each array. That may not depend on its file, name or offsets."""
        return np.array([function(form) for form in self.forms], dtype).take(self.form_of, axis=0)

    def total(self, function: Callable[[Array], int]) -> int:
        """The sum of that column, which cannot overflow."""
        counts = np.bincount(self.form_of).tolist()
        return sum(function(form) * count for form, count in zip(self.forms, counts, strict=True))

    def with_forms(self, forms: Iterable[Array]) -> "ArrayTable":
        """The same view of all arrays of a form. `forms` has that view of each of `self.forms`."""
        return replace(self, forms=list(forms))

    def only(self, is_kept: np.ndarray) -> "ArrayTable":
        """The arrays of the forms that a mask chooses."""
        if is_kept.all():
            return self
        kept = np.flatnonzero(is_kept[self.form_of])
        forms = [form for form, keep in zip(self.forms, is_kept, strict=True) if keep]
        file_numbers, file_of = in_order_of_appearance(self.file_of[kept])
        files = [self.files[number] for number in file_numbers.tolist()]
        new_numbers = np.zeros(len(self.files), np.int64)
        new_numbers[file_numbers] = np.arange(len(file_numbers))
        return ArrayTable(
            forms=forms,
            form_of=narrowed((is_kept.cumsum() - 1)[self.form_of[kept]]),
            files=list(dict.fromkeys(chain(files, *map(chunk_files, forms)))),
            file_of=narrowed(file_of),
            names=self.names.take(kept),
            addresses=self.addresses[kept],
            first_chunks=self.first_chunks[kept],
            chunks=replace(self.chunks, files=narrowed(new_numbers[self.chunks.files])),
        )

    @cached_property
    def places_key(self) -> Hashable:
        """With the `key` of each form, this tells a table from others."""
        if len(self.forms) == len(self):
            return None
        state = hashlib.blake2b(digest_size=16)
        for column in (self.form_of, self.file_of, self.addresses, self.first_chunks, self.chunks.offsets):
            state.update(column.dtype.str.encode())
            state.update(column.data)
        state.update(ascii([getattr(file.path, "address", file.path) for file in self.files]).encode())
        return state.digest()

    def identity_codes(self) -> Ints:
        """For each array, the `identity_code` of its identity."""
        codes = self.column(lambda form: identity_code(form.identity))
        is_shared = self.first_chunks >= 0
        by_offset = self.column(lambda form: isinstance(form.base.location, tuple), bool)[is_shared]
        locations = np.where(by_offset, self.chunks.offsets[self.first_chunks[is_shared]], self.addresses[is_shared])
        file_codes = ints([hash(file.identity) for file in self.files])
        codes[is_shared] = file_codes[self.file_of[is_shared]] ^ locations
        return codes

    @cached_property
    def _kept(self) -> dict[int, Array]:
        return {}

    def _made(self, number: int) -> Array:
        form = self.forms[self.form_of[number]]
        first = int(self.first_chunks[number])
        if first == _NONE:
            return form
        address = None if self.addresses[number] == _NONE else int(self.addresses[number])
        file = self.files[self.file_of[number]]
        name = self.names[number]

        like = form.place.chunks
        if like is None:
            return form.at(Place(file, name, address, int(self.chunks.offsets[first]), int(self.chunks.sizes[first])))
        rows = slice(first, first + like.sizes.size)
        offsets, sizes = (
            ints(column[rows]).reshape(like.sizes.shape) for column in (self.chunks.offsets, self.chunks.sizes)
        )
        return form.at(Place(file, name, address, chunks=ChunkIndex(offsets, sizes, None)))


_ZERO = np.zeros(1, np.int32)
_ABSENT = ints([_NONE])
_NO_NAME = Texts.of([""])
_NO_CHUNKS = ChunkTable(ints([]), ints([]), ints([]))


class TableBuilder:
    """Makes an `ArrayTable` from one array after another. It keeps only the first of each form."""

    def __init__(self) -> None:
        self._forms: list[Array] = []
        self._form_numbers: dict[Hashable, int] = {}
        self._file_numbers: dict[File, int] = {}
        self._names: list[str] = []
        self._rows = bytearray()  # the form, file, address and number of chunks of each array
        self._offsets = bytearray()
        self._sizes = bytearray()

    def add(self, array: Array) -> None:
        form = array.form
        form_number = len(self._forms) if form is None else self._form_numbers.setdefault(form, len(self._forms))
        if form_number == len(self._forms):
            self._forms.append(array)
        file_number = self._file_numbers.setdefault(array.file, len(self._file_numbers))
        if form is None:
            self._names.append("")
            for file in chunk_files(array):
                self._file_numbers.setdefault(file, len(self._file_numbers))
            self._rows += _ROW.pack(form_number, file_number, _NONE, 0)
            return

        _, name, address, offset, size, index = array.place
        self._names.append(name)
        if index is None:
            self._offsets += _NUMBER.pack(offset)
            self._sizes += _NUMBER.pack(size)
        else:
            self._offsets += index.offsets.tobytes()
            self._sizes += index.sizes.tobytes()
        chunk_count = 1 if index is None else index.sizes.size
        self._rows += _ROW.pack(form_number, file_number, _NONE if address is None else address, chunk_count)

    def finish(self) -> ArrayTable:
        form_of, file_of, addresses, chunk_counts = np.frombuffer(self._rows, np.int64).reshape(-1, 4).T
        offsets, sizes = (narrowed(np.frombuffer(column, np.int64)) for column in (self._offsets, self._sizes))
        return ArrayTable(
            forms=self._forms,
            form_of=narrowed(form_of),
            files=list(self._file_numbers),
            file_of=narrowed(file_of),
            names=Texts.of(self._names),
            addresses=narrowed(addresses),
            first_chunks=narrowed(np.where(chunk_counts > 0, edges_of(chunk_counts)[:-1], _NONE)),
            chunks=ChunkTable(narrowed(file_of.repeat(chunk_counts)), offsets, sizes),
        )


def chunk_files(array: Array) -> Sequence[File]:
    """The files of an array's chunks, if they have files of their own."""
    index = array.storage and array.storage.index
    return index.files if isinstance(index, ChunkIndex) else ()


class ByForm(Generic[T]):
    """A value for each array of a table, from one for each form."""

    def __init__(self, values: Sequence[T], table: ArrayTable) -> None:
        self.values = values
        self._form_of = table.form_of

    def __getitem__(self, number: int) -> T:
        return self.values[self._form_of[number]]

    def __iter__(self) -> Iterator[T]:
        return map(self.values.__getitem__, self._form_of.tolist())


def identity_code(identity: Any) -> int:
    """A number that is equal for equal identities of arrays, and seldom for others. It holds in this process only."""
    file, location = identity
    number = location[0] if isinstance(location, tuple) else location
    return hash(file) ^ (number if isinstance(number, int) else hash(number))


def repeated_among(codes: Ints) -> Ints:
    """The indices of the codes that come more than once."""
    ordered = np.sort(codes)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    return np.flatnonzero(np.isin(codes, repeated)) if len(repeated) else repeated


def in_order_of_appearance(numbers: np.ndarray) -> tuple[np.ndarray, Ints]:
    """The distinct numbers in that order, and the index among those of each number.

    >>> [found.tolist() for found in in_order_of_appearance(ints([7, 3, 7]))]
    [[7, 3], [0, 1, 0]]
    """
    values, firsts, inverse = np.unique(numbers, return_index=True, return_inverse=True)
    order = firsts.argsort()
    return values[order], order.argsort()[inverse]
