"""Choosing the fastest reader that is sure to be right for an HDF5 array: the kernel, or else h5py."""

import math
from collections.abc import Hashable

import h5py
import numpy as np
from h5py import h5d, h5p, h5t

from batchloom.formats.array import Array, ContiguousArray
from batchloom.formats.chunks import ChunkIndex, ChunkStorage, strides_of
from batchloom.formats.hdf5.chunk_index import UserBlock, index_chunks
from batchloom.formats.hdf5.filters import (
    Filter,
    check_decodable_by_kernel,
    check_installed,
    filters_of,
    plan_parameter,
)
from batchloom.formats.hdf5.h5py_array import H5pyArray
from batchloom.formats.hdf5.library import NeedsH5py
from batchloom.formats.hdf5.variable import REFERENCE, VariableArray, has_plain_values
from batchloom.formats.hdf5.virtual import describe_external_array
from batchloom.kernel.tables import DecodeStep
from batchloom.sampling.frozen import plain_chunks
from batchloom.storage.files import File, Unreadable
from batchloom.storage.store import Store

_MOST_SHARED_CHUNKS = 2**12  # a longer index outweighs the rest of a description, and is not worth a copy


def describe_array(
    file: File, name: str, dataset: h5d.DatasetID, creation: h5p.PropDCID, user_block: UserBlock, store: Store
) -> Array:
    """Describe an array that is not virtual. `creation` are its creation properties."""
    if creation.get_external_count():
        return describe_external_array(file, name, dataset)

    chunks = creation.get_chunk() if creation.get_layout() == h5d.CHUNKED else None
    dtype = dataset.dtype
    try:
        if not dtype.hasobject:
            _check_stored_as(dataset, dtype)
            return _locate_bytes(file, name, dataset, creation, dtype, user_block, store)
        if not has_plain_values(dataset):
            raise NeedsH5py("variable-length data that HDF5 converts")
        references = _locate_bytes(file, name, dataset, creation, REFERENCE, user_block, store)
        return VariableArray(references, dtype, chunks, heap_start=user_block.size)
    except NeedsH5py as reason:
        filters = filters_of(creation)
        check_installed(filters)
        filter_ids = tuple(hdf5_filter.id for hdf5_filter in filters)
        return H5pyArray(file, name, dataset, reason=str(reason), chunks=chunks, filters=filter_ids)


def _check_stored_as(dataset: h5d.DatasetID, dtype: np.dtype) -> None:
    """h5py's dtype can differ from what is stored: 12-bit integers, bfloat16, padded strings."""
    stored_type = dataset.get_type()
    if stored_type.get_class() != h5t.OPAQUE and not stored_type.equal(h5t.py_create(dtype, logical=True)):
        raise NeedsH5py("a type that HDF5 converts")


def _locate_bytes(
    file: File,
    name: str,
    dataset: h5d.DatasetID,
    creation: h5p.PropDCID,
    stored: np.dtype,
    user_block: UserBlock,
    store: Store,
) -> Array:
    """An array whose `storage` says where its bytes lie. Raises `NeedsH5py` unless that is certain."""
    layout = creation.get_layout()
    if layout == h5d.COMPACT:
        raise NeedsH5py("compact storage")
    if layout == h5d.CONTIGUOUS:
        size = math.prod(dataset.shape) * stored.itemsize
        if size == 0 or dataset.get_storage_size() != size:
            raise NeedsH5py("unwritten data")
        return ContiguousArray(file, name, dataset.shape, stored, dataset.get_offset())

    filters = filters_of(creation)
    check_decodable_by_kernel(filters, stored.itemsize)
    chunks = creation.get_chunk()
    index = index_chunks(dataset, file, chunks, user_block, store)
    fill = b"" if index.sizes.all() else _fill_value(dataset)
    return ChunkedArray(file, name, dataset.shape, stored, chunks, index=index, filters=filters, fill=fill)


def _fill_value(dataset: h5d.DatasetID) -> bytes:
    """The bytes of an element of a chunk that was never written."""
    creation = dataset.get_create_plist()
    is_undefined = creation.fill_value_defined() == h5d.FILL_VALUE_UNDEFINED
    is_never_filled = creation.get_fill_time() == h5d.FILL_TIME_NEVER
    if is_undefined or is_never_filled or dataset.dtype.kind not in "biufc":
        raise NeedsH5py("unwritten chunks without a plain fill value")
    return np.array(h5py.Dataset(dataset).fillvalue, dataset.dtype).tobytes()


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

    @property
    def index(self) -> ChunkIndex:
        assert isinstance(self.storage.index, ChunkIndex)
        return self.storage.index

    @property
    def form(self) -> Hashable:
        storage = self.storage
        index = self.index
        if index.skipped is not None or not 0 < index.sizes.size <= _MOST_SHARED_CHUNKS:
            return None
        return self._form_with(storage.tile, storage.record_bytes, self.filters, storage.fill)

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
