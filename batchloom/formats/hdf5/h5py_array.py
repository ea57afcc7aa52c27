"""HDF5 arrays that only the HDF5 library is known to read correctly."""

import contextlib
import time
from typing import Any

import h5py
import numpy as np

from batchloom.formats.array import Array, Box
from batchloom.formats.dtypes import assign_by_name, content_bytes, element_of
from batchloom.formats.hdf5.filters import load_filter
from batchloom.formats.hdf5.library import (
    H5PY_FAULTS,
    encode_path,
    file_path_of,
    gc_guard,
    make_room_for_names,
    open_hdf5,
)
from batchloom.storage.files import File, Unreadable
from batchloom.storage.protocol import Count
from batchloom.storage.retries import retry
from batchloom.storage.store import Store


class H5pyArray(Array):
    """An array that h5py reads, under its global lock. `reason` says why the kernel does not.

    Attributes:
        filters: The ids of the HDF5 filters that reading it needs.
        sources: The other files that hold its data, if it has virtual or external storage.
        dataset_axes: How many of its axes h5py can slice. An element that is itself an array adds further ones.
        external_folder: Where the names of its external raw files start.
        root_file: The file in which `name` is looked up. Behind an external link that is not `file`, and the name
            that HDF5 reports for the array in `file` may belong to another array.
        name_bytes: The size of the names in the largest group on the way to the array, if that group is large.
        stored_share: Its size in the file as a share of `nbytes`, to estimate the bytes that a read takes.
    """

    def __init__(
        self,
        file: File,
        name: str,
        dataset: h5py.h5d.DatasetID,
        *,
        reason: str,
        chunks: tuple[int, ...] | None = None,
        filters: tuple[int, ...] = (),
        sources: tuple[File, ...] = (),
        external_folder: bytes = b"",
    ) -> None:
        self.dataset_axes = len(dataset.shape)
        super().__init__(file, name, dataset.shape, dataset.dtype, chunks or (1,) * self.dataset_axes)
        self.method = f"h5py: {reason}"
        self.filters = filters
        self.sources = sources
        self.external_folder = external_folder
        self.root_file = file
        self.name_bytes = 0
        self.stored_share = 1.0
        if filters and self.nbytes and not sources:
            self.stored_share = dataset.get_storage_size() / self.nbytes

    def read_with_library(self, box: Box, store: Store, out: np.ndarray) -> None:
        started = time.perf_counter()
        self._check_unchanged()
        store.watch(self.file, *self.sources)
        try:
            values = retry(
                lambda: self._read_elements(box, store),
                self.file.path,
                store.count,
                recover=lambda: store.forget_library_object(self.root_file, self.name),
            )
        except (*H5PY_FAULTS, MemoryError) as error:
            self._check_unchanged()  # a changed file is the better explanation
            rows = range(box[0].start, box[0].stop) if box else range(1)
            raise self.damage(error, rows) from error
        self._check_unchanged()

        is_scalar_row = self.dataset_axes == 0 and element_of(self.stored) is not None
        if is_scalar_row and values.dtype.kind != "O":  # h5py unwraps a scalar's variable-length row
            out[()] = values
        else:
            box_in_element = box[self.dataset_axes :]
            assign_by_name(out, values[(..., *box_in_element)])

        decoded_bytes = content_bytes(out) + out.size * self.stored.itemsize
        store.count(
            bytes_read=round(decoded_bytes * self.stored_share),
            bytes_decoded=decoded_bytes,
            decode_seconds=time.perf_counter() - started,
        )

    def _read_elements(self, box: Box, store: Store) -> Any:
        """The whole elements that a box touches, as h5py gives them."""
        guard = gc_guard.paused_in_turn() if self.file.remote else contextlib.nullcontext()
        with guard:
            dataset = store.library_object(self.root_file, self.name, lambda: _H5pyHandle(self, store.count)).dataset
            if self.dataset_axes == 0:
                return dataset[...]
            return dataset[box[: self.dataset_axes]]

    def _check_unchanged(self) -> None:
        self.file.confirm_reads()
        other_files = {self.root_file, *self.sources} - {self.file}
        for source in other_files:  # HDF5 reads a vanished source as fill values
            try:
                source.confirm_reads()
            except Unreadable as error:
                raise Unreadable(f"its source {source.path}: {error}") from None


class _H5pyHandle:
    """The open h5py file and dataset of an `H5pyArray`, which a `Store` keeps between reads."""

    def __init__(self, array: H5pyArray, count: Count) -> None:
        for filter_id in array.filters:
            load_filter(filter_id)  # a spawned worker has no plugins yet
        self.file = open_hdf5(array.root_file.path, count)
        make_room_for_names(self.file, array.name_bytes)

        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        if array.external_folder:
            access.set_efile_prefix(array.external_folder)
        dataset_id = h5py.h5d.open(self.file.id, encode_path(array.name), access)
        self.dataset = h5py.Dataset(dataset_id, readonly=True)
        if file_path_of(dataset_id) != array.file.path:
            raise Unreadable("its link now leads to another file. Leave files and the working folder alone")

    def close(self) -> None:
        self.file.close()
