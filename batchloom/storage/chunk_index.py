"""Where the chunks of an HDF5 array lie in its file."""

import array
import math
from dataclasses import dataclass

import h5py
import numpy as np

from batchloom.ranges import Ints
from batchloom.storage.chunk_tree import list_from_tree
from batchloom.storage.files import File, OpenFiles, Unreadable

_MANY_CHUNKS = 512  # h5py lists fewer than this as fast as the tree is found


class NotIndexable(Exception):
    """Why the index cannot be trusted, so that h5py must do the reading."""


@dataclass(frozen=True, slots=True)
class ChunkIndex:
    """Arrays shaped like the grid of chunks. An unwritten chunk has size 0."""

    offsets: Ints
    sizes: np.ndarray
    skipped: np.ndarray | None  # each chunk's mask of filters that were not applied, if any has one


def index_chunks(dataset: h5py.h5d.DatasetID, file: File, chunks: tuple[int, ...], user_block: int) -> ChunkIndex:
    space = dataset.get_space()
    shape, unlimited = space.shape, [n == h5py.h5s.UNLIMITED for n in space.get_simple_extent_dims(True)]
    if sum(unlimited) == 1 and not unlimited[0]:
        raise NotIndexable("HDF5 mislabels chunks when the only unlimited axis is not the first")
    if not hasattr(dataset, "chunk_iter"):
        raise NotIndexable("this h5py cannot list chunks")
    grid = tuple(-(-length // side) for length, side in zip(shape, chunks, strict=True))
    records = list_from_tree(dataset, file) if math.prod(grid) >= _MANY_CHUNKS else None
    if records is None:
        records = _list_chunks(dataset, len(shape))
    corners, (skipped, offsets, sizes) = records[:, :-3], records[:, -3:].T
    if math.prod(grid) > 4 * len(records) + 2**16:
        raise NotIndexable("most chunks are unwritten")
    if ((corners < 0) | (corners >= shape) | (corners % chunks != 0)).any():
        raise NotIndexable("its index lists chunks outside the array")
    if user_block and len(records):
        offsets = offsets + _base_address(dataset, file, records[0], user_block)
    if ((offsets < 0) | (sizes <= 0) | (sizes > file.size) | (offsets > file.size - sizes)).any():
        raise Unreadable("its chunks lie past the end of the file, which is truncated or damaged")

    cells = tuple((corners // chunks).T)

    def on_grid(values: Ints, dtype: type) -> np.ndarray:
        placed: np.ndarray = np.zeros(grid, dtype)
        placed[cells] = values
        return placed

    index = ChunkIndex(
        on_grid(offsets, np.int64),
        on_grid(sizes, np.int64),
        on_grid(skipped, np.uint32) if skipped.any() else None,
    )
    if np.count_nonzero(index.sizes) != len(records):
        raise NotIndexable("its index lists a chunk twice")
    return index


def _list_chunks(dataset: h5py.h5d.DatasetID, axes: int) -> Ints:
    """One row for each chunk: its corner, filter mask, address and stored size."""
    numbers = array.array("Q")  # as Python objects, the records would take ten times the memory
    extend = numbers.extend
    dataset.chunk_iter(lambda info: extend(info[0] + info[1:]))  # any result but None would end the walk
    return np.frombuffer(numbers, np.int64).reshape(-1, axes + 3)


def _base_address(dataset: h5py.h5d.DatasetID, file: File, record: Ints, user_block: int) -> int:
    """Some HDF5 releases count chunk addresses from the end of the user block: see which this is."""
    *corner, _, offset, size = record.tolist()
    if not 0 < size <= file.size:
        raise Unreadable("its index of chunks is damaged")
    expected = dataset.read_direct_chunk(tuple(corner))[1]
    with OpenFiles() as files:
        bases = [
            base
            for base in (0, user_block)
            if offset + base + size <= file.size and files.read(file, offset + base, size).data == expected
        ]
    if len(bases) != 1:
        raise NotIndexable("the user block leaves chunk addresses in doubt")
    return bases[0]
