"""Fetching variable-length values: the files of a folder or a shard, and the objects of HDF5's global heap.

An array of such values stores a reference for each. In HDF5 that is the address of a collection, a number in it, and a
length, which are followed here without the library and its lock.
"""

import sys
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import cast

import numpy as np

from batchloom.errors import DataError
from batchloom.formats.array import Array
from batchloom.formats.dtypes import cast_rows
from batchloom.formats.hdf5.variable import COLLECTION_HEADER, COLLECTION_SIGNATURE, VariableArray, objects_in
from batchloom.formats.members import MemberArray, Names
from batchloom.kernel.tables import Bytes, PlanColumn
from batchloom.lru import LRUCache
from batchloom.ranges import Ints, edges_of, grouped, ints, spread, stretches
from batchloom.reading.loads import Load
from batchloom.sizes import MIB
from batchloom.storage.files import Unreadable
from batchloom.storage.store import Store

_READ_AT_A_TIME = 2 * MIB  # bounds the memory that a job needs beside its values
_ENTRY_BYTES = 256  # what Python spends on each entry of a cache
_TABLES_SHARE = 4  # one part in so many of the room is for tables, which are far smaller than their collections
_MISPLACED = "a variable-length value is not where its reference says"


class Heap:
    """The values of references, with a cache. Safe from any thread.

    HDF5's values lie in collections, uncompressed, and only a walk through a collection shows where. A collection is
    read whole for that walk, and kept while there is room. After that, its values are read one by one. Members of
    folders and shards are kept only if they came across a network.
    """

    def __init__(self, store: Store, room: int) -> None:
        table_room = room // _TABLES_SHARE
        self.store = store
        # Both are keyed by file and address. A table has the start and the size of each object of a collection.
        self.tables: LRUCache[Ints] = LRUCache(table_room, _cached_bytes)
        self.collections: LRUCache[list[bytes]] = LRUCache(room - table_room, _cached_bytes)

    def values(self, array: VariableArray, references: np.ndarray, rows: Ints, length: int) -> np.ndarray:
        """The value of each reference, as objects. An error blames the `length` rows from its entry in `rows`."""
        if isinstance(array, MemberArray):
            return self._members([array], np.zeros(len(references), np.int64), references)
        stored = _HeapLookup(self, array, references, rows, length).run()
        return np.fromiter(map(array.value_maker(), stored), object, len(stored))

    def values_across(
        self, arrays: Sequence[Array], parts: Ints, references: np.ndarray, rows: Ints, dtype: np.dtype
    ) -> np.ndarray:
        """As `values`, where reference i is of `arrays[parts[i]]`. Rows of numbers get the element of `dtype`."""
        values = np.empty(len(references), dtype)
        numbers, owners = np.unique(parts, return_inverse=True)
        touched = [cast(VariableArray, arrays[number]) for number in numbers.tolist()]
        together = isinstance(touched[0], MemberArray) and len(set(map(type, touched))) == 1
        if together:  # so that the waits for all shards overlap
            values[:] = self._members(cast(list[MemberArray], touched), owners, references)
        for array, own in zip(touched, grouped(owners), strict=True):
            found = values[own] if together else self.values(array, references[own], rows[own], 1)
            cast_rows(found, array.dtype, dtype)
            values[own] = found
        return values

    def _members(self, arrays: Sequence[MemberArray], owners: Ints, references: np.ndarray) -> np.ndarray:
        """The arrays are of one class."""
        rows = ints(references["object"])
        crosses_network = any(array.file.distant for array in arrays) and not isinstance(arrays[0], Names)
        fetched = self._kept_or_fetched(arrays, owners, rows) if crosses_network else self._fetch(arrays, owners, rows)
        wanted = zip(owners.tolist(), rows.tolist(), fetched, strict=True)
        return np.fromiter((arrays[owner].value(row, data) for owner, row, data in wanted), object, len(rows))

    def _fetch(self, arrays: Sequence[MemberArray], owners: Ints, rows: Ints) -> list[Bytes]:
        return type(arrays[0]).fetch(arrays, owners, rows, self.store)

    def _kept_or_fetched(self, arrays: Sequence[MemberArray], owners: Ints, rows: Ints) -> list[Bytes]:
        """Each member is kept as a collection of one."""
        keys = [(arrays[owner].key, row) for owner, row in zip(owners.tolist(), rows.tolist(), strict=True)]
        kept = {key: objects for key, objects in zip(keys, self.collections.get_many(keys), strict=True) if objects}
        absent = [number for number, key in enumerate(keys) if key not in kept]
        if absent:
            for number, data in zip(absent, self._fetch(arrays, owners[absent], rows[absent]), strict=True):
                kept[keys[number]] = self.collections.setdefault(keys[number], [data.tobytes()])
        return [np.frombuffer(kept[key][0], np.uint8) for key in keys]


def _cached_bytes(value: object) -> int:
    items = sum(map(sys.getsizeof, value)) if isinstance(value, list) else 0
    return sys.getsizeof(value) + items + _ENTRY_BYTES


class _HeapLookup:
    """The references of one call, grouped by their collections.

    Collection i lies at `addresses[i]`, and has the references `by_collection[edges[i] : edges[i + 1]]`.
    """

    def __init__(self, heap: Heap, array: VariableArray, references: np.ndarray, rows: Ints, length: int) -> None:
        self.heap = heap
        self.array = array
        self.rows = rows
        self.length = length
        self.file = array.file
        self.stored = [b""] * len(references)
        self.sizes = ints(references["length"]) * array.element_bytes
        self.object_numbers = ints(references["object"])

        addresses = references["collection"].astype(np.int64)
        filled = np.flatnonzero((self.sizes > 0) & (addresses != 0))
        self.by_collection = filled[addresses[filled].argsort(kind="stable")]
        distinct_addresses, starts = np.unique(addresses[self.by_collection], return_index=True)
        self.addresses = distinct_addresses + array.heap_start
        self.edges = np.append(starts, len(filled))
        self.cache_keys = [(self.file.path, address) for address in self.addresses.tolist()]

    def run(self) -> list[bytes]:
        """The stored bytes of each reference."""
        kept = self.heap.collections.get_many(self.cache_keys)
        self._take_values(np.arange(len(kept)), kept)
        absent = [number for number, objects in enumerate(kept) if objects is None]
        known = self.heap.tables.get_many([self.cache_keys[number] for number in absent])
        tables = dict(zip(absent, known, strict=True))
        self._read_values({number: table for number, table in tables.items() if table is not None})
        self._walk_collections(ints([number for number, table in tables.items() if table is None]))
        return self.stored

    def _walk_collections(self, collections: Ints) -> None:
        """Read these collections whole, cache them with their tables, and take their values."""
        if not len(collections):
            return
        addresses = self.addresses[collections]
        blamed = self.by_collection[self.edges[collections]]
        sizes = self._collection_sizes(addresses, blamed)
        for start, stop in stretches(sizes, _READ_AT_A_TIME):
            numbers = collections[start:stop]
            contents = self._read(addresses[start:stop], sizes[start:stop], blamed[start:stop])
            objects = map(self._cache_collection, numbers.tolist(), contents, blamed[start:stop])
            self._take_values(numbers, list(objects))

    def _collection_sizes(self, addresses: Ints, blamed: Ints) -> Ints:
        header_sizes = np.full(len(addresses), COLLECTION_HEADER.itemsize)
        header_bytes = b"".join(self._read(addresses, header_sizes, blamed))
        headers = np.frombuffer(header_bytes, COLLECTION_HEADER)
        sizes = headers["size"]
        self._require((headers["signature"] == COLLECTION_SIGNATURE) & (sizes >= COLLECTION_HEADER.itemsize), blamed)
        self._require(sizes <= self.file.size, blamed)
        return sizes

    def _cache_collection(self, number: int, content: bytes, blamed: int) -> list[bytes]:
        """Returns its objects."""
        try:
            table = objects_in(memoryview(content))
        except Unreadable as error:
            raise self._damage(ints([blamed]), 0, error) from None
        objects = [content[start : start + size] if size > 0 else b"" for start, size in table.tolist()]
        self.heap.tables.setdefault(self.cache_keys[number], table)
        self.heap.collections.setdefault(self.cache_keys[number], objects)
        return objects

    def _references_in(self, collections: Ints) -> tuple[Ints, Ints]:
        """Those that point into these collections, and for each the index of its own among them."""
        counts = np.diff(self.edges)[collections]
        return self.by_collection[spread(self.edges[collections], counts)], np.arange(len(collections)).repeat(counts)

    def _take_values(self, collections: Ints, contents: Sequence[list[bytes] | None]) -> None:
        """Get the values in those of the collections whose objects are in memory."""
        references, owners = self._references_in(collections)
        columns = references, owners, self.object_numbers[references], self.sizes[references]
        for reference, owner, number, size in zip(*(column.tolist() for column in columns), strict=True):
            objects = contents[owner]
            if objects is not None:
                if number >= len(objects) or len(objects[number]) != size:
                    raise self._damage(ints([reference]), 0, _MISPLACED)
                self.stored[reference] = objects[number]

    def _read_values(self, tables: dict[int, Ints]) -> None:
        """Get the values in some collections from the file, by the table of each."""
        if not tables:
            return
        collections = ints(list(tables))
        references, owners = self._references_in(collections)
        table_edges = edges_of([len(table) for table in tables.values()])
        object_numbers = self.object_numbers[references]
        self._require(object_numbers < np.diff(table_edges)[owners], references)
        starts, sizes = np.concatenate(list(tables.values()))[table_edges[owners] + object_numbers].T
        self._require(sizes == self.sizes[references], references)
        values = self._read(self.addresses[collections][owners] + starts, sizes, references)
        for reference, value in zip(references.tolist(), values, strict=True):
            self.stored[reference] = value

    def _read(self, offsets: Ints, sizes: Ints, blamed: Ints) -> list[bytes]:
        """Ranges of the file. `blamed` has the reference that an error in each would name."""
        self._require((offsets >= 0) & (offsets <= self.file.size - sizes), blamed)
        pieces = []
        for first, stop in stretches(sizes, _READ_AT_A_TIME):
            edges = edges_of(sizes[first:stop])
            entries = np.zeros((stop - first, PlanColumn.AXES), np.int64)
            entries[:, PlanColumn.OFFSET] = offsets[first:stop]
            entries[:, PlanColumn.SIZE] = sizes[first:stop]
            entries[:, PlanColumn.RUN] = sizes[first:stop]
            entries[:, PlanColumn.TARGET_START] = edges[:-1]
            data = np.empty(edges[-1], np.uint8)
            load = Load(entries, [self.file], [data], self.heap.store, partial(self._locate, blamed[first:stop]))
            load.select(offsets[first:stop].argsort()).run()
            view = data.data
            pieces += [view[start:end].tobytes() for start, end in pairwise(edges.tolist())]
        return pieces

    def _locate(self, references: Ints, number: int) -> tuple[Array, range]:
        first_row = self.rows[references[number]]
        return self.array, range(first_row, first_row + self.length)

    def _damage(self, references: Ints, number: int, cause: object) -> DataError:
        array, rows = self._locate(references, number)
        return array.damage(cause, rows)

    def _require(self, sound: np.ndarray, references: Ints) -> None:
        if not sound.all():
            raise self._damage(references, int(sound.argmin()), _MISPLACED)
