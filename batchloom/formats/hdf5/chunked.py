"""Chunked HDF5 arrays that the kernel reads, without h5py."""

import math

import numpy as np

from batchloom.formats.array import Array
from batchloom.formats.hdf5.filters import Filter, plan_parameter
from batchloom.formats.hdf5.library import NeedsH5py
from batchloom.formats.storage import ChunkIndex, ChunkStorage, strides_of
from batchloom.kernel.tables import DecodeStep
from batchloom.sampling.frozen import plain_chunks
from batchloom.storage.files import File, Unreadable


class ChunkedArray(Array):
    """An array whose chunks have been listed, and whose filters the kernel can undo.

    The constructor raises `NeedsH5py` if the index leaves doubt about how some chunk was stored. `fill` is the element
    that an unwritten chunk is full of.
    """

    storage: ChunkStorage

    def __init__(
        self,
        file: File,
        name: str,
        shape: tuple[int, ...],
        stored: np.dtype,
        chunks: tuple[int, ...],
        *,
        index: ChunkIndex,
        filters: tuple[Filter, ...],
        fill: bytes,
    ) -> None:
        super().__init__(file, name, shape, stored, chunks)
        self.index = index
        self.filters = filters
        self.encoded = bool(filters)
        filter_names = ", ".join(hdf5_filter.name for hdf5_filter in filters)
        self.method = f"threads: {filter_names or 'uncompressed'} chunks"

        tile = self.chunks
        tile_bytes = math.prod(tile) * self.stored.itemsize
        self.storage = ChunkStorage(
            tile=tile,
            strides=strides_of(tile, self.stored.itemsize),
            origin=(0,) * len(tile),
            record_bytes=stored.itemsize,
            index=index,
            filters=tuple(hdf5_filter.step for hdf5_filter in filters),
            decoded_bytes=tile_bytes if filters else 0,
            parameter=plan_parameter(filters),
            fill=fill,
        )

        if filters:
            self._check_filtered_chunks(tile_bytes)
        else:
            if ((index.sizes != 0) & (index.sizes != tile_bytes)).any():
                raise Unreadable("its uncompressed chunks have the wrong size: the file is damaged")
            all_written = bool(index.sizes.all())
            self.chunks = plain_chunks(tile, self.shape, all_written)  # parts of such chunks can be read alone

    def _check_filtered_chunks(self, tile_bytes: int) -> None:
        sizes = self.index.sizes
        skipped = self.index.skipped
        if skipped is None:
            skipped = np.broadcast_to(np.uint32(0), sizes.shape)

        # A shuffle without a width is harmless only if every written chunk has skipped it.
        for bit, hdf5_filter in enumerate(self.filters):
            if hdf5_filter.step == DecodeStep.SHUFFLE and not hdf5_filter.parameters:
                skips_shuffle = skipped[sizes > 0] & (1 << bit)
                if not skips_shuffle.all():
                    raise NeedsH5py("a shuffle without a width")

        # A writer may leave edge chunks unfiltered, and neither their mask nor h5py says so.
        for axis in range(sizes.ndim):
            if self.shape[axis] % self.chunks[axis]:
                last_along_axis = (slice(None),) * axis + (-1,)
                looks_unfiltered = (sizes[last_along_axis] == tile_bytes) & (skipped[last_along_axis] == 0)
                if looks_unfiltered.any():
                    raise NeedsH5py("its edge chunks may be stored without their filters")

        if self.index.skipped is not None:
            all_filters_mask = 2 ** len(self.filters) - 1
            is_unfiltered = (skipped & all_filters_mask) == all_filters_mask
            if (sizes[is_unfiltered] != tile_bytes).any():
                raise Unreadable("its unfiltered chunks have the wrong size: the file is damaged")
