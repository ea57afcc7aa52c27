"""HDF5 arrays that only the HDF5 library is known to read correctly."""

import contextlib
import errno
import os
import time
from typing import Any

import h5py
import numpy as np

from batchloom.formats.array import Array, Box
from batchloom.formats.dtypes import assign_by_name, content_bytes, element_of
from batchloom.formats.hdf5.streamed import NamedStream, collector, url_named
from batchloom.io.files import File, RemoteFile, Unreadable
from batchloom.io.retries import Count, count_nothing, retried
from batchloom.io.store import Store
from batchloom.io.streams import blocks_for_stream
from batchloom.io.urls import Url
from batchloom.sizes import MIB

H5PY_FAULTS = (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError)
_MOST_METADATA = 128 * MIB  # HDF5 allows no more
_FLAG_CLASHES = (
    ("SWMR read access flag", "swmr", True),
    ("locking flag", "locking", False),
    ("'ignore disabled locks' flag", "locking", True),
)


def _open_like_this_process(path: str, **flags: bool) -> h5py.File:
    """HDF5 opens a file twice in one process only with the same flags, and the user may have chosen others."""
    try:
        # Without HDF5's own cache of chunks, which would sit outside `memory_limit`.
        return h5py.File(path, "r", rdcc_nbytes=0, **flags)
    except OSError as error:
        for clash, flag, value in _FLAG_CLASHES:
            if clash in str(error) and flag not in flags:
                return _open_like_this_process(path, **flags, **{flag: value})
        raise


def open_hdf5(path: str, count: Count = count_nothing) -> h5py.File:
    try:
        if isinstance(path, Url):
            return h5py.File(NamedStream(blocks_for_stream(RemoteFile.of(path)), count), "r", rdcc_nbytes=0)
        opened = retried(lambda: _open_like_this_process(path), path, count)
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


def make_room_for_names(file: h5py.File, size: int) -> None:
    """A group's names are one entry in HDF5's cache of metadata. If it does not fit, every look-up reads it anew."""
    config = file.id.get_mdc_config()
    size = min(_MOST_METADATA, 2 * size + 8 * MIB)  # the entry grows by doubling
    if size > config.max_size:
        config.set_initial_size = 1
        config.min_size = config.initial_size = config.max_size = size
        file.id.set_mdc_config(config)


def encode_path(path: str) -> bytes:
    return (path or "/").encode("utf-8", "surrogateescape")


def home_of(dataset: h5py.h5d.DatasetID) -> str:
    """The file that holds an array. Behind an external link, even a parent group's, it is another."""
    name = os.fsdecode(h5py.h5f.get_name(dataset))
    return url_named(name) or os.path.abspath(name)


def filter_available(code: int) -> bool:
    if not h5py.h5z.filter_avail(code):
        with contextlib.suppress(ImportError):
            import hdf5plugin  # noqa: F401 - importing registers its filters
    return bool(h5py.h5z.filter_avail(code))


class _OpenDataset:
    def __init__(self, array: "H5pyArray", count: Count) -> None:
        for code in array.filters:
            filter_available(code)  # a spawned worker has no plugins yet
        self.file = open_hdf5(array.entry.path, count)
        make_room_for_names(self.file, array.name_bytes)
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        if array.external_folder:
            access.set_efile_prefix(array.external_folder)
        self.dataset = h5py.Dataset(h5py.h5d.open(self.file.id, encode_path(array.name), access), readonly=True)
        if home_of(self.dataset.id) != array.file.path:
            raise Unreadable("its link now leads to another file. Leave files and the working folder alone")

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
        # Where `name` starts. After a link, the name that HDF5 reports may belong to another array.
        self.entry, self.axes = file, len(dataset.shape)
        self.name_bytes = 0  # of the largest group on the way there
        self.filters, self.sources, self.external_folder = filters, sources, external_folder
        self.stored_share = dataset.get_storage_size() / self.nbytes if filters and self.nbytes and not sources else 1.0

    def read_with_library(self, box: Box, store: Store, out: np.ndarray) -> None:
        started = time.perf_counter()
        self._check_unchanged()
        store.watch(self.file, *self.sources)
        try:
            values = retried(
                lambda: self._values(box, store),
                self.file.path,
                store.count,
                recover=lambda: store.forget_held(self.entry, self.name),
            )
        except (*H5PY_FAULTS, MemoryError) as error:
            self._check_unchanged()
            raise self.damage(error, range(box[0].start, box[0].stop) if box else range(1)) from error
        self._check_unchanged()
        if not self.axes and element_of(self.stored) is not None and values.dtype.kind != "O":
            out[()] = values  # h5py unwraps a scalar's variable-length row
        else:
            assign_by_name(out, values[(..., *box[self.axes :])])
        size = content_bytes(out) + out.size * self.stored.itemsize
        store.count(
            bytes_read=round(size * self.stored_share),
            bytes_decoded=size,
            decode_seconds=time.perf_counter() - started,
        )

    def _values(self, box: Box, store: Store) -> Any:
        with collector.paused_in_turn() if self.file.remote else contextlib.nullcontext():
            dataset = store.held(self.entry, self.name, lambda: _OpenDataset(self, store.count)).dataset
            return dataset[box[: self.axes]] if self.axes else dataset[...]

    def _check_unchanged(self) -> None:
        if self.file.remote:  # each reply was checked
            return
        self.file.check()
        for source in {self.entry, *self.sources} - {self.file}:  # HDF5 reads a vanished source as fill values
            try:
                source.check()
            except Unreadable as error:
                raise Unreadable(f"its source {source.path}: {error}") from None
