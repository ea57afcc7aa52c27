"""HDF5 arrays that only the HDF5 library is known to read correctly."""

import contextlib
import errno
import time

import h5py
import numpy as np

from batchloom.storage.array import Array, Box
from batchloom.storage.dtypes import content_bytes
from batchloom.storage.files import File, OpenFiles, Unreadable

H5PY_FAULTS = (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError)


def open_hdf5(path: str) -> h5py.File:
    try:
        # Without HDF5's own cache of chunks, which would sit outside `memory_limit`.
        opened = h5py.File(path, "r", rdcc_nbytes=0)
    except H5PY_FAULTS as error:
        text = str(error)
        if getattr(error, "errno", None) == errno.EAGAIN or "already open" in text or "SWMR" in text:
            raise Unreadable(f"it is open for writing. Close the writer first ({text})") from error
        if "truncated" in text:
            raise Unreadable(f"it is truncated. Copy or write it again ({text})") from error
        raise Unreadable(f"HDF5 cannot open it: {text}") from error
    if opened.mode != "r":
        opened.id.close()
        raise Unreadable("this process has it open for writing. Close it first")
    return opened


def filter_available(code: int) -> bool:
    if not h5py.h5z.filter_avail(code):
        with contextlib.suppress(ImportError):
            import hdf5plugin  # noqa: F401 - importing registers its filters
    return bool(h5py.h5z.filter_avail(code))


class _OpenDataset:
    def __init__(self, array: "H5pyArray") -> None:
        for code in array.filters:
            filter_available(code)  # a spawned worker has no plugins yet
        self.file = open_hdf5(array.file.path)
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        if array.external_folder:
            access.set_efile_prefix(array.external_folder)
        self.dataset = h5py.Dataset(h5py.h5d.open(self.file.id, array.address, access), readonly=True)

    def close(self) -> None:
        self.file.close()


class H5pyArray(Array):
    def __init__(
        self,
        file: File,
        name: str,
        dataset: h5py.h5d.DatasetID,
        chunks: tuple[int, ...] | None,
        reason: str,
        filters: tuple[int, ...] = (),
        sources: tuple[File, ...] = (),
        external_folder: bytes = b"",
    ) -> None:
        super().__init__(file, name, dataset.shape, dataset.dtype, chunks or (1,) * len(dataset.shape))
        self.method = f"h5py: {reason}"
        self.address, self.axes = h5py.h5i.get_name(dataset), len(dataset.shape)
        self.filters, self.sources, self.external_folder = filters, sources, external_folder
        self.stored_share = dataset.get_storage_size() / self.nbytes if filters and self.nbytes else 1.0

    def _read(self, box: Box, files: OpenFiles, out: np.ndarray) -> None:
        started = time.perf_counter()
        self._check_unchanged()
        try:
            dataset = files.held(self.file, self.address, lambda: _OpenDataset(self)).dataset
            values = dataset[box[: self.axes]] if self.axes else dataset[...]
        except (*H5PY_FAULTS, MemoryError) as error:
            self._check_unchanged()
            row = f" at or after row {box[0].start}" if box else ""
            raise Unreadable(f"it is damaged{row} ({error}). Restore the file from a good copy") from error
        self._check_unchanged()
        if out.dtype.kind == "O" and values.shape != out.shape and values.dtype.kind != "O":
            out[(0,) * out.ndim] = values  # h5py unwraps a lone variable-length row
        else:
            out[...] = values[(..., *box[self.axes :])]
        size = content_bytes(out) + out.size * self.stored.itemsize
        files.count(
            bytes_read=round(size * self.stored_share),
            bytes_decoded=size,
            decode_seconds=time.perf_counter() - started,
        )

    def _check_unchanged(self) -> None:
        self.file.check()
        for source in self.sources:  # HDF5 reads a vanished source as fill values
            try:
                source.check()
            except Unreadable as error:
                raise Unreadable(f"its source {source.path}: {error}") from None
