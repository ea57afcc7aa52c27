"""Where the chunks of an HDF5 array lie in its file."""

import array
import math

import h5py
import numpy as np

from batchloom.formats.hdf5.chunk_tree import NODE_ENTRIES, list_from_tree
from batchloom.formats.kept_index import kept_index
from batchloom.formats.storage import ChunkIndex
from batchloom.io.files import File, Unreadable
from batchloom.io.settings import current_settings
from batchloom.io.store import Store
from batchloom.ranges import Ints

_LISTED_AT_A_TIME = 2**14  # their records take several times the memory of the index
_SPARSE_GRID = 2**16  # a larger grid must be a quarter full, or its index would dwarf the data
_MANY_CHUNKS = 512  # h5py lists fewer than this as fast as the tree is found
_PAST_THE_END = "its chunks lie past the end of the file, which is truncated or damaged"


class NotIndexable(Exception):
    """Why the index cannot be trusted, so that h5py must do the reading."""


def index_chunks(
    dataset: h5py.h5d.DatasetID, file: File, chunks: tuple[int, ...], user_block: int, store: Store
) -> ChunkIndex:
    def make() -> ChunkIndex:
        return _new_index(dataset, file, chunks, user_block, store)

    if current_settings().cache_dir is None or math.prod(_grid_of(dataset.shape, chunks)) < _MANY_CHUNKS:
        return make()
    return kept_index(file, h5py.h5g.get_objinfo(dataset).objno, make)  # by the address of the array's header


def _new_index(
    dataset: h5py.h5d.DatasetID, file: File, chunks: tuple[int, ...], user_block: int, store: Store
) -> ChunkIndex:
    space = dataset.get_space()
    unlimited = [length == h5py.h5s.UNLIMITED for length in space.get_simple_extent_dims(True)]
    if sum(unlimited) == 1 and not unlimited[0]:
        raise NotIndexable("HDF5 mislabels chunks when the only unlimited axis is not the first")
    if not hasattr(dataset, "chunk_iter"):
        raise NotIndexable("this h5py cannot list chunks")
    cells = math.prod(_grid_of(space.shape, chunks))
    if file.distant and not _MANY_CHUNKS <= cells <= _SPARSE_GRID and cells > NODE_ENTRIES:
        # HDF5 is about to walk the tree, and would wait for each node in turn. This fetches a level at a time.
        list_from_tree(dataset, file, store, lambda *chunks: None)
    if cells > _SPARSE_GRID and cells > 4 * dataset.get_num_chunks() + _SPARSE_GRID:
        raise NotIndexable("most chunks are unwritten")
    builder = _IndexBuilder(space.shape, chunks)
    if cells < _MANY_CHUNKS or not list_from_tree(dataset, file, store, builder.add):
        builder = _IndexBuilder(space.shape, chunks)
        _list_with_h5py(dataset, builder)
    index = builder.finished()
    if user_block and builder.count:
        index.offsets[index.sizes != 0] += _base_address(dataset, file, index, chunks, user_block, store)
    for start in range(0, cells, _LISTED_AT_A_TIME):
        offsets = index.offsets.reshape(-1)[start : start + _LISTED_AT_A_TIME]
        sizes = index.sizes.reshape(-1)[start : start + _LISTED_AT_A_TIME]
        if ((offsets < 0) | (sizes < 0) | (sizes > file.size) | (offsets > file.size - sizes)).any():
            raise Unreadable(_PAST_THE_END)
    return index


def _grid_of(shape: tuple[int, ...], chunks: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-length // side) for length, side in zip(shape, chunks, strict=True))


class _IndexBuilder:
    def __init__(self, shape: tuple[int, ...], chunks: tuple[int, ...]) -> None:
        self.shape = shape
        self.count = 0
        self._chunks = chunks
        self._offsets = np.zeros(_grid_of(shape, chunks), np.int64)
        self._sizes = np.zeros_like(self._offsets)
        self._skipped: np.ndarray | None = None
        self._fault: Exception | None = None

    def add(self, corners: Ints, skipped: np.ndarray, offsets: Ints, sizes: np.ndarray) -> None:
        """Faults wait for `finished`, since the listing may yet be found wrong and made again."""
        cells = np.zeros(len(corners), np.int64)
        for starts, length, side, count in zip(corners.T, self.shape, self._chunks, self._sizes.shape, strict=True):
            along = starts // side
            if starts.min() < 0 or starts.max() >= length or (along * side != starts).any():
                self._fault = NotIndexable("its index lists chunks outside the array")
                return
            cells = cells * count + along
        if not sizes.all():
            self._fault = self._fault or Unreadable(_PAST_THE_END)
        self.count += len(cells)
        self._offsets.reshape(-1)[cells] = offsets
        self._sizes.reshape(-1)[cells] = sizes
        if self._skipped is None and skipped.any():
            self._skipped = np.zeros(self._sizes.shape, np.uint32)
        if self._skipped is not None:
            self._skipped.reshape(-1)[cells] = skipped

    def finished(self) -> ChunkIndex:
        if self._fault is not None:
            raise self._fault
        if np.count_nonzero(self._sizes) != self.count:
            raise NotIndexable("its index lists a chunk twice")
        return ChunkIndex(self._offsets, self._sizes, self._skipped)


def _list_with_h5py(dataset: h5py.h5d.DatasetID, builder: _IndexBuilder) -> None:
    width = len(builder.shape) + 3  # a corner, a filter mask, an address and a stored size
    numbers = array.array("Q")  # as Python objects, the records would take ten times the memory

    def flush() -> None:
        records = np.array(numbers).view(np.int64).reshape(-1, width)
        del numbers[:]
        builder.add(records[:, :-3], *records[:, -3:].T)

    def note(info: h5py.h5d.StoreInfo) -> None:  # any result but None would end the walk
        numbers.extend(info[0] + info[1:])
        if len(numbers) >= _LISTED_AT_A_TIME * width:
            flush()

    dataset.chunk_iter(note)
    if numbers:
        flush()


def _base_address(
    dataset: h5py.h5d.DatasetID, file: File, index: ChunkIndex, chunks: tuple[int, ...], user_block: int, store: Store
) -> int:
    """Some HDF5 releases count chunk addresses from the end of the user block: see which this is."""
    cell = np.unravel_index((index.sizes != 0).argmax(), index.sizes.shape)
    offset = int(index.offsets[cell])
    size = int(index.sizes[cell])
    if not 0 < size <= file.size or offset < 0:
        raise Unreadable("its index of chunks is damaged")
    corner = tuple(int(at) * side for at, side in zip(cell, chunks, strict=True))
    expected = dataset.read_direct_chunk(corner)[1]
    bases = [
        base
        for base in (0, user_block)
        if offset + base + size <= file.size and store.read(file, offset + base, size).data == expected
    ]
    if len(bases) != 1:
        raise NotIndexable("the user block leaves chunk addresses in doubt")
    return bases[0]
