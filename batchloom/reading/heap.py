"""Reading variable-length values from HDF5's global heap, without the library and its lock."""

import sys
import threading
from collections import OrderedDict
from itertools import pairwise
from typing import Generic, TypeVar

import numpy as np

from batchloom.formats.hdf5.variable import COLLECTION_HEADER, COLLECTION_SIGNATURE, VariableArray, objects_in
from batchloom.io.files import File, Unreadable
from batchloom.io.store import Store
from batchloom.kernel.choice import kernel
from batchloom.kernel.tables import Bytes, LoadError, PlanColumn
from batchloom.ranges import Ints, edges_of, ints, range_of
from batchloom.reading.remote import load_remote
from batchloom.sizes import MIB

_READ_AT_A_TIME = 2 * MIB
_ENTRY_BYTES = 256  # what Python spends on each entry of a cache

Value = TypeVar("Value", Ints, bytes)


class _LRU(Generic[Value]):
    """By file and address, within a number of bytes. Safe from any thread."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._lock = threading.Lock()
        self._values: OrderedDict[tuple[str, int], Value] = OrderedDict()

    def get(self, file: File, addresses: list[int]) -> list[Value | None]:
        keys = [(file.path, address) for address in addresses]
        with self._lock:
            for key in filter(self._values.__contains__, keys):
                self._values.move_to_end(key)
            return list(map(self._values.get, keys))

    def put(self, file: File, address: int, value: Value) -> None:
        with self._lock:
            if (file.path, address) not in self._values:
                self._values[file.path, address] = value
                self._room -= sys.getsizeof(value) + _ENTRY_BYTES
            while self._room < 0:
                _, evicted = self._values.popitem(last=False)
                self._room += sys.getsizeof(evicted) + _ENTRY_BYTES


class Heap:
    """Values lie in collections, uncompressed, and only a walk through a collection shows where.

    A collection is read whole for that walk, and kept while there is room. After that, its values are read alone.
    """

    def __init__(self, store: Store, room: int) -> None:
        self._store = store
        self._objects: _LRU[Ints] = _LRU(room // 4)
        self._collections: _LRU[bytes] = _LRU(room - room // 4)

    def values(self, array: VariableArray, references: np.ndarray, rows: Ints, length: int) -> np.ndarray:
        """The value of each reference, as objects. Each is from one of the `length` rows from its entry in `rows`."""
        reading = _Reading(self, array, references)
        try:
            with array.blamed():
                stored = reading.run()
        except _BadReference as fault:
            raise array.damage(fault.cause, range(rows[fault.number], rows[fault.number] + length)) from None
        return np.fromiter(map(array.value_maker(), stored), object, len(stored))


class _BadReference(Exception):
    def __init__(self, number: int, cause: object) -> None:
        self.number = int(number)
        self.cause = cause


class _Reading:
    """The references of one call, grouped by their collections."""

    def __init__(self, heap: Heap, array: VariableArray, references: np.ndarray) -> None:
        self.heap = heap
        self.file = array.file
        self.stored = [b""] * len(references)
        self.sizes = ints(references["length"]) * array.element_bytes
        self.numbers = ints(references["object"])
        addresses = references["collection"].astype(np.int64)
        filled = np.flatnonzero((self.sizes > 0) & (addresses != 0))
        self.by_collection = filled[addresses[filled].argsort(kind="stable")]
        distinct, starts = np.unique(addresses[self.by_collection], return_index=True)
        self.addresses = distinct + array.heap_start
        self.edges = np.append(starts, len(filled))

    def run(self) -> list[bytes]:
        addresses = self.addresses.tolist()
        tables = self.heap._objects.get(self.file, addresses)
        kept = self.heap._collections.get(self.file, addresses)
        known = [at for at, table in enumerate(tables) if table is not None]
        self._take(known, [table for table in tables if table is not None], [kept[at] for at in known])
        self._walk(ints([at for at, table in enumerate(tables) if table is None]))
        return self.stored

    def _walk(self, collections: Ints) -> None:
        if not len(collections):
            return
        addresses = self.addresses[collections]
        blamed = self.by_collection[self.edges[collections]]
        header_sizes = np.full(len(addresses), COLLECTION_HEADER.itemsize)
        headers = np.frombuffer(b"".join(self._read(addresses, header_sizes, blamed)), COLLECTION_HEADER)
        sizes = headers["size"]
        _require((headers["signature"] == COLLECTION_SIGNATURE) & (sizes >= COLLECTION_HEADER.itemsize), blamed)
        _require(sizes <= self.file.size, blamed)
        for start, stop in _stretches(sizes):
            contents = self._read(addresses[start:stop], sizes[start:stop], blamed[start:stop])
            tables = []
            for at, data in enumerate(contents, start):
                try:
                    tables.append(objects_in(memoryview(data)))
                except Unreadable as error:
                    raise _BadReference(blamed[at], error) from None
                self.heap._objects.put(self.file, int(addresses[at]), tables[-1])
                self.heap._collections.put(self.file, int(addresses[at]), data)
            self._take(collections[start:stop].tolist(), tables, [*contents])

    def _take(self, collections: list[int], tables: list[Ints], contents: list[bytes | None]) -> None:
        """Get the values that lie in these collections: from their contents, or else from the file."""
        if not collections:
            return
        counts = np.diff(self.edges)[collections]
        owners = np.arange(len(collections)).repeat(counts)
        chosen = self.by_collection[np.arange(len(owners)) + (self.edges[collections] - edges_of(counts)[:-1])[owners]]
        table_edges = edges_of([len(table) for table in tables])
        _require(self.numbers[chosen] < np.diff(table_edges)[owners], chosen)
        starts, sizes = np.concatenate(tables)[table_edges[owners] + self.numbers[chosen]].T
        _require(sizes == self.sizes[chosen], chosen)
        at_hand = np.array([data is not None for data in contents])[owners]
        places = np.column_stack([chosen, owners, starts, starts + sizes])
        for number, owner, start, stop in places[at_hand].tolist():
            self.stored[number] = (contents[owner] or b"")[start:stop]
        offsets = (self.addresses[collections][owners] + starts)[~at_hand]
        chosen = chosen[~at_hand]
        for number, data in zip(chosen.tolist(), self._read(offsets, sizes[~at_hand], chosen), strict=True):
            self.stored[number] = data

    def _read(self, offsets: Ints, sizes: Ints, blamed: Ints) -> list[bytes]:
        _require((offsets >= 0) & (offsets <= self.file.size - sizes), blamed)
        pieces = []
        for first, stop in _stretches(sizes):
            edges = edges_of(sizes[first:stop])
            plan = np.zeros((stop - first, PlanColumn.AXES), np.int64)
            plan[:, PlanColumn.OFFSET] = offsets[first:stop]
            plan[:, PlanColumn.SIZE] = plan[:, PlanColumn.RUN] = sizes[first:stop]
            plan[:, PlanColumn.TARGET_START] = edges[:-1]
            data = np.empty(edges[-1], np.uint8)
            try:
                self._load(plan, data)
            except LoadError as failure:
                raise _BadReference(blamed[first + failure.entry], "the file ends inside its heap") from None
            view = data.data
            pieces += [view[start:end].tobytes() for start, end in pairwise(edges.tolist())]
        return pieces

    def _load(self, plan: Ints, data: Bytes) -> None:
        store = self.heap._store

        def attempt() -> None:
            handle = store.handle(self.file)
            try:
                store.count(**kernel().load(plan, [handle], [data])._asdict())
            except LoadError as failure:
                raise failure.cause if isinstance(failure.cause, OSError) else failure from None
            finally:
                handle.check()

        if self.file.remote:
            load_remote(plan[plan[:, PlanColumn.OFFSET].argsort()], [self.file], [data], store)
        else:
            store.patiently(attempt, self.file)


def _stretches(sizes: Ints) -> list[tuple[int, int]]:
    """Ranges of consecutive sizes that add up to little more than is read at a time."""
    if not len(sizes):
        return []
    edges = edges_of(sizes)
    starts = np.unique(range_of(edges, np.arange(0, edges[-1], _READ_AT_A_TIME)))
    return list(pairwise([*starts.tolist(), len(sizes)]))


def _require(sound: np.ndarray, numbers: Ints) -> None:
    if not sound.all():
        raise _BadReference(numbers[sound.argmin()], "a variable-length value is not where its reference says")
