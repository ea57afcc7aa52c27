"""Chunked HDF5 arrays that are read without h5py."""

import math

import numpy as np

from batchloom.formats.array import Array
from batchloom.formats.hdf5.chunk_index import NotIndexable
from batchloom.formats.hdf5.filters import Filter
from batchloom.formats.storage import ChunkIndex, ChunkStorage, strides_of
from batchloom.io.files import File, Unreadable
from batchloom.kernel.tables import DecodeStep
from batchloom.sampling.frozen import plain_chunks


class ChunkedArray(Array):
    storage: ChunkStorage

    def __init__(
        self,
        file: File,
        name: str,
        shape: tuple[int, ...],
        stored: np.dtype,
        chunks: tuple[int, ...],
        index: ChunkIndex,
        filters: tuple[Filter, ...],
        fill: bytes,
    ) -> None:
        super().__init__(file, name, shape, stored, chunks)
        tile = self.chunks
        tile_bytes = math.prod(tile) * self.stored.itemsize
        self.index = index
        self.filters = filters
        self.encoded = bool(filters)
        self.method = f"threads: {', '.join(each.name for each in filters) or 'uncompressed'} chunks"
        self.storage = ChunkStorage(
            tile,
            strides_of(tile, self.stored.itemsize),
            (0,) * len(tile),
            stored.itemsize,
            index=index,
            filters=tuple(each.step for each in filters),
            decoded_bytes=tile_bytes if filters else 0,
            fill=fill,
        )
        if filters:
            self._check_filters(tile_bytes)
        elif ((index.sizes != 0) & (index.sizes != tile_bytes)).any():
            raise Unreadable("its uncompressed chunks have the wrong size: the file is damaged")
        else:
            self.chunks = plain_chunks(tile, self.shape, bool(index.sizes.all()))

    def _check_filters(self, tile_bytes: int) -> None:
        sizes = self.index.sizes
        skipped = np.broadcast_to(np.uint32(0), sizes.shape) if self.index.skipped is None else self.index.skipped
        for bit, each in enumerate(self.filters):
            if each.step == DecodeStep.SHUFFLE and not each.parameters and not (skipped[sizes > 0] >> bit & 1).all():
                raise NotIndexable("a shuffle without a width")
        # A writer may leave edge chunks unfiltered, and neither their mask nor h5py says so.
        for axis in range(sizes.ndim):
            if self.shape[axis] % self.chunks[axis]:
                edge = (slice(None),) * axis + (-1,)
                if ((sizes[edge] == tile_bytes) & (skipped[edge] == 0)).any():
                    raise NotIndexable("its edge chunks may be stored without their filters")
        if self.index.skipped is not None:
            all_filters = 2 ** len(self.filters) - 1
            unfiltered = skipped & all_filters == all_filters
            if (sizes[unfiltered] != tile_bytes).any():
                raise Unreadable("its unfiltered chunks have the wrong size: the file is damaged")
