"""Finding an array's chunks as they are read: each in an object of its own, or many in a shard with an index."""

import math
import weakref
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np

from batchloom.formats.chunks import ChunkCount, DamagedChunk, FoundChunks, KeyedChunks, grid_shape
from batchloom.formats.zarr.changes import SeenObjects
from batchloom.formats.zarr.codecs import Steps, without_crc32c
from batchloom.formats.zarr.keys import DamagedObject, FolderKeys, Keys, Stored
from batchloom.formats.zarr.metadata import ChunkLayout
from batchloom.kernel.tables import CHECKSUM_BYTES, Bytes, Source
from batchloom.lru import LRUCache
from batchloom.ranges import Ints, grouped, ints, run_starts
from batchloom.sizes import KIB, MIB
from batchloom.storage.files import File, Unreadable, optional_file
from batchloom.storage.handle import Handle
from batchloom.storage.locations import join
from batchloom.storage.parallel import parallel_map_if_slow
from batchloom.storage.protocol import Count, count_nothing
from batchloom.storage.store import Store

_MOST_WHOLE_BYTES = 8 * MIB  # a larger chunk is read in ranges, which takes a request for its size first
_MOST_WHOLE_PLAIN_BYTES = 1 * MIB  # rows of a larger uncompressed chunk are worth reading alone
_BYTES_AT_A_TIME = 16 * MIB
_MOST_AT_A_TIME = 256  # objects
_LEAST_OPENED_BYTES = 256 * KIB  # the kernel reads a local chunk of this size itself, while it decodes
_MOST_OPEN = 16
_LEAST_INDEX_ROOM = 32 * MIB
_INDEX_ENTRY_BYTES = 16
_ABSENT = -1  # both numbers of an entry, whose bits are all set
_NO_BYTES = np.zeros(0, np.uint8)


class _OpenObject(NamedTuple):
    """An object, with the offset in `source` and the size of each of its chunks. An absent one has none."""

    source: File | Bytes
    places: Ints

    def places_of(self, inner: Ints) -> Ints:
        return self.places.take(inner, axis=0) if len(self.places) else np.zeros((len(inner), 2), np.int64)

    @property
    def nbytes(self) -> int:
        return KIB + self.places.nbytes + getattr(self.source, "nbytes", 0)


class ZarrChunks(KeyedChunks):
    """The chunks of the array at `path` in a store. They lie in *objects*, which are counted in C order too.

    `steps` are None unless the kernel decodes the chunks.

    Attributes:
        metadata: The version of the file that describes the array.
    """

    def __init__(self, keys: Keys, path: str, layout: ChunkLayout, metadata: File, steps: Steps | None) -> None:
        by_kernel, is_plain = steps is not None, steps == ()
        self.keys = keys
        self.metadata = metadata
        self.grid = grid_shape(layout.shape, layout.chunk)
        self._prefix = path and f"{path}/"
        self._layout = layout
        self._doubts_separator = not layout.key_start and len(layout.shape) > 1  # until a chunk is found
        self._plain_bytes = layout.chunk_bytes if is_plain else None
        sharding = layout.sharding
        self._object_shape = layout.chunk if sharding is None else sharding.shape
        self._object_grid = grid_shape(layout.shape, self._object_shape)
        self._inner_grid = grid_shape(self._object_shape, layout.chunk)
        most_bytes = _MOST_WHOLE_PLAIN_BYTES if is_plain else _MOST_WHOLE_BYTES
        self.are_read_whole = sharding is None and layout.chunk_bytes <= most_bytes
        is_local_folder = isinstance(keys, FolderKeys) and not keys.file.distant
        self._are_left_open = is_local_folder and by_kernel and layout.chunk_bytes >= _LEAST_OPENED_BYTES
        self._at_a_time = _MOST_AT_A_TIME
        if self.are_read_whole:
            most = _MOST_OPEN if self._are_left_open else _MOST_AT_A_TIME
            self._at_a_time = min(most, _BYTES_AT_A_TIME // layout.chunk_bytes)

    def name(self, number: int) -> str:
        objects, inner = self._objects_of(ints([number]))
        [key] = self._keys_of(objects)
        return f"chunk {key!r}" if self._layout.sharding is None else f"chunk {inner[0]} of the shard {key!r}"

    def find(self, numbers: Ints, store: Store) -> Iterator[FoundChunks]:
        objects, inner = self._objects_of(numbers)
        order = objects.argsort(kind="stable")
        edges = [*run_starts(objects[order]).tolist(), len(order)]  # of the objects, in that order
        for first in range(0, len(edges) - 1, self._at_a_time):
            starts = edges[first : first + self._at_a_time + 1]
            chosen = order[starts[0] : starts[-1]]
            own_edges = ints(starts) - starts[0]
            firsts = chosen[own_edges[:-1]]
            source_of = np.arange(len(firsts)).repeat(own_edges[1:] - own_edges[:-1])
            if self.are_read_whole:
                sources = self._whole(numbers[firsts], store)
                sizes = ints([source.size for source in sources])[source_of]
                yield FoundChunks(chosen, sources, source_of, np.zeros_like(sizes), sizes)
            else:
                opened = self._opened(objects[firsts], numbers[firsts], store)
                yield from _found_in(opened, chosen, source_of, inner[chosen], own_edges.tolist())

    def count(self, store: Store, most: int | None = None) -> ChunkCount:
        """Look at all objects, or at so many that are evenly spread."""
        looked_at = absent = stored_bytes = 0
        inner = np.arange(math.prod(self._inner_grid))
        for objects in self._all_objects(most):
            corners = _cells(objects, self._object_grid) * self._inner_grid
            opened = self._open(_numbers(corners, self.grid), store, watched=False)
            for corner, one in zip(corners.tolist(), opened, strict=True):
                inside = tuple(slice(length - start) for start, length in zip(corner, self.grid, strict=True))
                sizes = one.places_of(inner)[:, 1].reshape(self._inner_grid)[inside]
                looked_at += sizes.size
                absent += sizes.size - int(np.count_nonzero(sizes))
                stored_bytes += int(sizes.sum())
        return ChunkCount(math.prod(self.grid), looked_at, absent, stored_bytes)

    def all_files(self) -> Iterator[File]:
        """Those that have a say in the array's values."""
        yield self.metadata
        for objects in self._all_objects() if isinstance(self.keys, FolderKeys) else ():
            yield from filter(None, self.files_now(objects))

    def files_now(self, objects: Ints, count: Count = count_nothing) -> list[File | None]:
        """In a folder, the version that each object has now. No cache answers this."""
        paths = [join(self.keys.file.path, key) for key in self._keys_of(objects)]
        return parallel_map_if_slow(lambda path: optional_file(path, count), paths)

    def key(self, object_number: int) -> str:
        return self._keys_of(ints([object_number]))[0]

    def _all_objects(self, most: int | None = None) -> Iterator[Ints]:
        total = math.prod(self._object_grid)
        count = total if most is None else min(total, most)
        for first in range(0, count, _MOST_AT_A_TIME):
            yield ints([index * total // count for index in range(first, min(count, first + _MOST_AT_A_TIME))])

    def _objects_of(self, numbers: Ints) -> tuple[Ints, Ints]:
        """The object of each chunk, and the chunk's number in it."""
        if self._layout.sharding is None:
            return numbers, np.zeros_like(numbers)
        objects = inner = np.zeros_like(numbers)
        stride = math.prod(self.grid)
        for length, outer_length, inner_length in zip(self.grid, self._object_grid, self._inner_grid, strict=True):
            stride //= length
            if length * inner_length > 1:
                outer_cell, inner_cell = np.divmod(numbers // stride % length, inner_length)
                objects = objects * outer_length + outer_cell
                inner = inner * inner_length + inner_cell
        return objects, inner

    def _keys_of(self, objects: Ints, separator: str | None = None) -> list[str]:
        layout = self._layout
        template = (separator or layout.separator).join([*layout.key_start, *["%d"] * len(self.grid)]) or "0"
        return [self._prefix + template % tuple(cell) for cell in _cells(objects, self._object_grid).tolist()]

    def _get(self, numbers: Ints, store: Store, last: int | None, watched: bool = True) -> list[Stored | None]:
        """The objects that hold these chunks."""
        objects, _ = self._objects_of(numbers)
        keys = self._keys_of(objects)
        try:
            stored = self.keys.get(keys, store, last)
        except DamagedObject as damage:
            raise DamagedChunk(numbers[keys.index(damage.key)], damage.cause) from None
        if watched and isinstance(self.keys, FolderKeys):  # a zip is watched as a whole
            _known_to(store).seen(self, store).add(objects, [one and one.source for one in stored])
        if any(one is None for one in stored):
            self.metadata.check()  # if the whole array has gone, that is no fill value
        if any(stored):
            self._doubts_separator = False
        elif self._doubts_separator:
            self._check_separator(objects, store)

        exact_size = self._plain_bytes if self._layout.sharding is None else None
        for number, one in zip(numbers.tolist(), stored, strict=True):
            if one is not None and not one.size:
                raise DamagedChunk(number, "it is empty")
            if one is not None and exact_size not in (None, one.size):
                raise DamagedChunk(number, f"it has {one.size} bytes, and a chunk has {exact_size}")
        return stored

    def _check_separator(self, objects: Ints, store: Store) -> None:
        """Older writers nested chunks in folders without saying so. All of them would seem to be absent."""
        other = "/" if self._layout.separator == "." else "."
        if any(self.keys.get(self._keys_of(objects, other), store, last=1)):
            raise Unreadable(
                f"its chunks' keys are separated by {other!r}, which its metadata does not say. "
                f'Set "dimension_separator": "{other}" in its .zarray'
            )

    def _whole(self, numbers: Ints, store: Store) -> list[Source]:
        """The bytes of these chunks, or their open files."""
        if not self._are_left_open:
            return [_NO_BYTES if one is None else one.data for one in self._get(numbers, store, last=None)]
        stored = self._get(numbers, store, last=1)
        store.count(bytes_read=sum(one.size for one in stored if one is not None))
        return [_NO_BYTES if one is None else Handle(cast(File, one.source)) for one in stored]

    def _opened(self, objects: Ints, numbers: Ints, store: Store) -> list[Any]:
        """As `_open`, from the store's memory where it has them. `numbers` has a chunk of each object."""
        known = _known_to(store).opened
        keys = [(self, number) for number in objects.tolist()]
        opened = known.get_many(keys)
        if missing := [index for index, one in enumerate(opened) if one is None]:
            for index, one in zip(missing, self._open(numbers[missing], store), strict=True):
                opened[index] = known.setdefault(keys[index], one)
        return opened

    def _open(self, numbers: Ints, store: Store, watched: bool = True) -> list[_OpenObject]:
        """The objects that hold these chunks."""
        sharding = self._layout.sharding
        index_bytes = 0
        if sharding is not None:
            index_bytes = _INDEX_ENTRY_BYTES * math.prod(self._inner_grid) + CHECKSUM_BYTES * sharding.has_checksum
        last = index_bytes if sharding is not None and not sharding.index_is_first else 1

        opened = []
        for number, one in zip(numbers.tolist(), self._get(numbers, store, last, watched), strict=True):
            if one is None:
                opened.append(_OpenObject(_NO_BYTES, ints([])))
            elif sharding is None:
                opened.append(_OpenObject(one.source, ints([[one.offset, one.size]])))
            else:
                try:
                    opened.append(_OpenObject(one.source, self._places_in(one, index_bytes, store)))
                except ValueError as error:
                    raise DamagedChunk(number, f"the shard's index is broken: {error}") from None
        return opened

    def _places_in(self, shard: Stored, index_bytes: int, store: Store) -> Ints:
        sharding = self._layout.sharding
        assert sharding is not None
        if shard.size < index_bytes:
            raise ValueError(f"the shard has only {shard.size} bytes")
        data = bytes_at(shard.source, shard.offset, index_bytes, store) if sharding.index_is_first else shard.data
        if sharding.has_checksum:
            data = without_crc32c(data)
        order = sharding.index_order
        index = data.view(sharding.index_type).reshape(*(self._inner_grid[axis] for axis in order), 2)
        offsets, sizes = ints(index).transpose(*np.argsort(order), len(order)).reshape(-1, 2).T

        is_absent = (offsets == _ABSENT) & (sizes == _ABSENT)
        start = index_bytes * sharding.index_is_first
        stop = start + shard.size - index_bytes
        if not (is_absent | ((offsets >= start) & (sizes > 0) & (sizes <= stop) & (offsets <= stop - sizes))).all():
            raise ValueError("it names bytes that are no chunk's")
        if self._plain_bytes is not None and not (is_absent | (sizes == self._plain_bytes)).all():
            raise ValueError(f"a chunk has another size than {self._plain_bytes} bytes")
        return np.where(is_absent[:, None], 0, np.column_stack([shard.offset + offsets, sizes]))


def bytes_at(source: File | Source, offset: int, size: int, store: Store) -> Bytes:
    if isinstance(source, np.ndarray):
        return source[offset : offset + size]
    return store.read(cast(File, source), offset, size)


def _cells(numbers: Ints, grid: tuple[int, ...]) -> Ints:
    return np.column_stack(np.unravel_index(numbers, grid)) if grid else np.zeros((len(numbers), 0), np.int64)


def _numbers(cells: Ints, grid: tuple[int, ...]) -> Ints:
    return ints(cells) @ ints([math.prod(grid[axis + 1 :]) for axis in range(len(grid))])


def _found_in(
    opened: list[_OpenObject], chosen: Ints, source_of: Ints, inner: Ints, edges: list[int]
) -> Iterator[FoundChunks]:
    """The chunks from `edges[i]` to `edges[i + 1]` are in `opened[i]`. Files and bytes are handed out apart."""
    places = [one.places_of(inner[start:stop]) for one, (start, stop) in zip(opened, pairwise(edges), strict=True)]
    offsets, sizes = np.concatenate(places).T
    are_files = [isinstance(one.source, File) for one in opened]
    if len(set(are_files)) == 1:
        yield FoundChunks(chosen, [one.source for one in opened], source_of, offsets, sizes)  # type: ignore[arg-type]
        return
    for same_kind in grouped(ints(are_files)):
        mine = np.isin(source_of, same_kind)
        sources: list[Any] = [opened[index].source for index in same_kind]
        yield FoundChunks(chosen[mine], sources, same_kind.searchsorted(source_of[mine]), offsets[mine], sizes[mine])


class _ArraysSeen:
    """What one `Store` has learnt of the arrays that it reads."""

    def __init__(self, store: Store) -> None:
        self.opened: LRUCache[_OpenObject] = LRUCache(max(_LEAST_INDEX_ROOM, store.scratch), lambda one: one.nbytes)
        self._seen: dict[ZarrChunks, SeenObjects] = {}

    def seen(self, chunks: ZarrChunks, store: Store) -> SeenObjects:
        if chunks not in self._seen:
            chunks.metadata.check()
            seen = SeenObjects(chunks.keys.file, chunks.files_now, chunks.key)
            store.watch(chunks.metadata, self._seen.setdefault(chunks, seen))  # type: ignore[arg-type]
        return self._seen[chunks]


_known: weakref.WeakKeyDictionary[Store, _ArraysSeen] = weakref.WeakKeyDictionary()


def _known_to(store: Store) -> _ArraysSeen:
    return _known.get(store) or _known.setdefault(store, _ArraysSeen(store))
