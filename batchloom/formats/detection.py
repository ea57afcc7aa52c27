"""Telling formats apart by their first bytes, since names prove nothing."""

from collections.abc import Callable

from batchloom.errors import DataError
from batchloom.formats import npy
from batchloom.formats.array import field_error
from batchloom.formats.container import Container
from batchloom.formats.hdf5.container import HDF5Container
from batchloom.formats.hdf5.remote import RemoteHDF5Container
from batchloom.formats.npz import NPZContainer
from batchloom.io.files import File, Unreadable
from batchloom.io.locations import suffix_of
from batchloom.io.store import Store, peek
from batchloom.io.urls import Url

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_HEAD_BYTES = 32
_READERS: dict[str, Callable[[File], Container]] = {"HDF5": HDF5Container, "NPZ": NPZContainer, "NPY": npy.NPYContainer}
_LOOKALIKES = {
    (b"version https://git-lfs",): "a Git LFS pointer, not the data. Run `git lfs pull`",
    (b"MATLAB 5.0",): "a MATLAB file older than v7.3, which is not HDF5. Save it with `save(..., '-v7.3')`",
    (b"CDF\1", b"CDF\2", b"CDF\5"): "a netCDF-3 file, which is not HDF5. Convert it with `nccopy -k nc4`",
    (b"\x0e\x03\x13\x01",): "an HDF4 file, not HDF5. Convert it with `h4toh5`",
    (b"\x1f\x8b",): "compressed with gzip as a whole. Unpack it with `gunzip`",
    (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"): "a pickle, which is never loaded. Save it as HDF5 or NPZ",
}


def _head(path: str, offset: int = 0, size: int = _HEAD_BYTES) -> bytes:
    return peek(path, offset, size)


def format_of(path: str) -> str | None:
    """`"HDF5"`, `"NPZ"`, `"NPY"` or None."""
    if not isinstance(path, Url):
        return _format_by_magic(path)
    file = File.at(path)
    with Store() as store:
        store.keep_metadata(file)
        if not _head(path).startswith((npy.MAGIC, b"PK", _HDF5_MAGIC)):
            store.expect(file, [(1 << power, _HEAD_BYTES) for power in range(file.size.bit_length())])
        return _format_by_magic(path)


def _format_by_magic(path: str) -> str | None:
    head = _head(path)
    if head.startswith(npy.MAGIC):
        return "NPY"
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return "NPZ"
    offset = 256
    while head and not head.startswith(_HDF5_MAGIC):  # a user block is 512 bytes times a power of two
        head = _head(path, offset := 2 * offset)
    return "HDF5" if head else None


def holds_arrays(path: str) -> bool:
    """Unlike `format_of`, False for other ZIP archives, such as checkpoints, spreadsheets and downloads."""
    found = format_of(path)
    return found is not None and (found != "NPZ" or b".npy" in _head(path, size=1024))


def lookalike(path: str) -> str | None:
    """What a file is, with the remedy, if it is something often taken for a format that we read."""
    head = _head(path)
    if not head:
        return "empty. Copy or write it again"
    return next((what for magics, what in _LOOKALIKES.items() if head.startswith(magics)), None)


def open_container(path: str) -> Container:
    file = File.at(path)
    if not file.remote:
        return _open(path, file)
    with Store() as store:
        store.keep_metadata(file)  # so that the container finds the first bytes still there
        return _open(path, file)


def _open(path: str, file: File) -> Container:
    found = format_of(path)
    if found is None:
        what = lookalike(path) or "not an HDF5, NPZ or NPY file. Check the path"
        if suffix_of(path) == ".mat" and not lookalike(path):
            what = "not HDF5: a MATLAB file older than v7.3, perhaps. Save it with `save(..., '-v7.3')`"
        raise DataError(f"{path}: it is {what}.")
    try:
        return RemoteHDF5Container(file) if found == "HDF5" and file.remote else _READERS[found](file)
    except Unreadable as error:
        raise field_error(path, "", error) from error
