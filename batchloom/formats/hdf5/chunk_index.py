"""The `ChunkIndex` of an HDF5 array: listing where its chunks lie."""

import array
import math
from dataclasses import dataclass

import h5py
import numpy as np

from batchloom.formats.chunks import ChunkIndex, grid_shape
from batchloom.formats.hdf5.chunk_tree import NODE_ENTRIES, list_from_tree
from batchloom.formats.hdf5.library import NeedsH5py
from batchloom.ranges import Ints
from batchloom.storage.files import File, Unreadable
from batchloom.storage.store import Store

_CHUNKS_AT_A_TIME = 2**14  # the records of chunks take several times the memory of the index
_MANY_CHUNKS = 512  # h5py lists fewer than this as fast as we find the tree
# The index has a cell for every chunk, written or not. So that it cannot dwarf the data, a grid may have so many
# cells for each written chunk, and so many more.
_CELLS_PER_WRITTEN_CHUNK = 4
_FREE_CELLS = 2**16
_PAST_THE_END = "its chunks lie past the end of the file, which is truncated or damaged"


@dataclass
class UserBlock:
    """The bytes that come before HDF5's own in one open file, as a MATLAB header does."""

    size: int
    base_address: int | None = None  # see `_base_address`; it is the same for all arrays, so it is found once


def index_chunks(
    dataset: h5py.h5d.DatasetID, file: File, chunks: tuple[int, ...], user_block: UserBlock, store: Store
) -> ChunkIndex:
    """The checked index of an array. Raises `NeedsH5py` if it cannot be trusted."""
    space = dataset.get_space()
    is_unlimited = [length == h5py.h5s.UNLIMITED for length in space.get_simple_extent_dims(True)]
    if is_unlimited.count(True) == 1 and not is_unlimited[0]:
        raise NeedsH5py("HDF5 mislabels chunks when the only unlimited axis is not the first")
    if not hasattr(dataset, "chunk_iter"):
        raise NeedsH5py("this h5py cannot list chunks")

    index = _list_chunks(dataset, file, space.shape, chunks, store)
    if user_block.size and user_block.base_address is None and index.sizes.any():
        user_block.base_address = _base_address(dataset, file, index, chunks, user_block, store)
    if user_block.base_address:
        index.offsets[index.sizes != 0] += user_block.base_address
    _check_inside_file(index, file)
    return index


def _list_chunks(
    dataset: h5py.h5d.DatasetID, file: File, shape: tuple[int, ...], chunks: tuple[int, ...], store: Store
) -> ChunkIndex:
    cell_count = math.prod(grid_shape(shape, chunks))
    has_few_chunks = cell_count < _MANY_CHUNKS
    may_be_sparse = cell_count > _FREE_CELLS

    if file.distant and cell_count > NODE_ENTRIES and (has_few_chunks or may_be_sparse):
        # HDF5 is about to walk the tree, and would wait for each node in turn. This fetches a level at a time.
        list_from_tree(dataset, file, store, add=lambda *chunks: None)
    if may_be_sparse and cell_count > _CELLS_PER_WRITTEN_CHUNK * dataset.get_num_chunks() + _FREE_CELLS:
        raise NeedsH5py("most chunks are unwritten")

    if not has_few_chunks:
        builder = _IndexBuilder(shape, chunks)
        if list_from_tree(dataset, file, store, builder.add):
            return builder.finish()

    builder = _IndexBuilder(shape, chunks)
    _list_with_h5py(dataset, builder)
    return builder.finish()


class _IndexBuilder:
    """Fills a `ChunkIndex` from a listing of chunks, and checks that listing."""

    def __init__(self, shape: tuple[int, ...], chunks: tuple[int, ...]) -> None:
        self.shape = shape
        self._chunks = chunks
        self._grid = grid_shape(shape, chunks)
        self._offsets = np.zeros(self._grid, np.int64)
        self._sizes = np.zeros(self._grid, np.int64)
        self._skipped: np.ndarray | None = None
        self._listed_count = 0
        self._error: Exception | None = None

    def add(self, corners: Ints, skipped: np.ndarray, offsets: Ints, sizes: np.ndarray) -> None:
        """Add some chunks. Any error waits for `finish`, since the listing may yet be discarded and made again."""
        cells = self._flat_cells(corners)
        if cells is None:
            self._error = NeedsH5py("its index lists chunks outside the array")
            return
        if self._error is None and not sizes.all():
            self._error = Unreadable(_PAST_THE_END)

        self._listed_count += len(cells)
        self._offsets.reshape(-1)[cells] = offsets
        self._sizes.reshape(-1)[cells] = sizes
        if self._skipped is None and skipped.any():
            self._skipped = np.zeros(self._grid, np.uint32)
        if self._skipped is not None:
            self._skipped.reshape(-1)[cells] = skipped

    def finish(self) -> ChunkIndex:
        if self._error is not None:
            raise self._error
        if np.count_nonzero(self._sizes) != self._listed_count:
            raise NeedsH5py("its index lists a chunk twice")
        return ChunkIndex(self._offsets, self._sizes, self._skipped)

    def _flat_cells(self, corners: Ints) -> Ints | None:
        """The number in the flattened grid of each chunk, by its first element. None if any lies off the grid."""
        cells = np.zeros(len(corners), np.int64)
        for axis, starts in enumerate(corners.T):
            positions = starts // self._chunks[axis]
            is_outside = starts.min() < 0 or starts.max() >= self.shape[axis]
            if is_outside or (positions * self._chunks[axis] != starts).any():
                return None
            cells = cells * self._grid[axis] + positions
        return cells


def _list_with_h5py(dataset: h5py.h5d.DatasetID, builder: _IndexBuilder) -> None:
    axes = len(builder.shape)
    record_length = axes + 3  # a corner, then a filter mask, an address and a stored size
    numbers = array.array("Q")  # as Python objects, the records would take ten times the memory

    def flush() -> None:
        records = np.array(numbers).view(np.int64).reshape(-1, record_length)
        del numbers[:]
        skipped, offsets, sizes = records[:, axes:].T
        builder.add(records[:, :axes], skipped, offsets, sizes)

    def on_chunk(info: h5py.h5d.StoreInfo) -> None:  # any result but None would end the walk
        numbers.extend(info.chunk_offset + info[1:])
        if len(numbers) >= _CHUNKS_AT_A_TIME * record_length:
            flush()

    dataset.chunk_iter(on_chunk)
    if numbers:
        flush()


def _base_address(
    dataset: h5py.h5d.DatasetID,
    file: File,
    index: ChunkIndex,
    chunks: tuple[int, ...],
    user_block: UserBlock,
    store: Store,
) -> int:
    """What to add to the listed addresses. Some HDF5 releases count them from the end of the user block.

    The first written chunk is looked for at both places, and compared with what HDF5 itself reads.
    """
    cell = np.unravel_index((index.sizes != 0).argmax(), index.sizes.shape)
    offset = int(index.offsets[cell])
    size = int(index.sizes[cell])
    if not 0 < size <= file.size or offset < 0:
        raise Unreadable("its index of chunks is damaged")

    corner = tuple(int(position) * length for position, length in zip(cell, chunks, strict=True))
    _, expected = dataset.read_direct_chunk(corner)

    def chunk_lies_at(start: int) -> bool:
        return start + size <= file.size and store.read(file, start, size).data == expected

    bases = [base for base in (0, user_block.size) if chunk_lies_at(base + offset)]
    if len(bases) != 1:
        raise NeedsH5py("the user block leaves chunk addresses in doubt")
    return bases[0]


def _check_inside_file(index: ChunkIndex, file: File) -> None:
    for start in range(0, index.sizes.size, _CHUNKS_AT_A_TIME):
        offsets = index.offsets.reshape(-1)[start : start + _CHUNKS_AT_A_TIME]
        sizes = index.sizes.reshape(-1)[start : start + _CHUNKS_AT_A_TIME]
        is_negative = (offsets < 0) | (sizes < 0)
        is_past_the_end = (sizes > file.size) | (offsets > file.size - sizes)  # their sum could overflow
        if (is_negative | is_past_the_end).any():
            raise Unreadable(_PAST_THE_END)
