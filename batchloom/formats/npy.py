"""NPY files, and the header that NPZ members share with them."""

import ast
import io
import os
import struct
import threading
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from batchloom.formats.array import Array, ContiguousArray
from batchloom.formats.container import OneArrayContainer
from batchloom.storage.files import Unreadable

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 2**18  # room for a table of several thousand columns

# A header is the magic, two bytes of version, the length of its text, and the text: a Python dict.
_VERSION_STOP = len(MAGIC) + 2
_LENGTH_FIELD_BY_VERSION = {b"\1\0": struct.Struct("<H"), b"\2\0": struct.Struct("<I"), b"\3\0": struct.Struct("<I")}
_MAX_PREFIX_BYTES = _VERSION_STOP + 4  # all before the text, from version 2 on

_warnings_lock = threading.Lock()  # two threads in `catch_warnings` could leave all warnings ignored
if hasattr(os, "register_at_fork"):  # a child would wait for ever for a thread that it lacks
    os.register_at_fork(
        before=_warnings_lock.acquire, after_in_parent=_warnings_lock.release, after_in_child=_warnings_lock.release
    )


class NPYHeader(NamedTuple):
    """What the header of an NPY file says about the array that follows it."""

    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    size: int  # of the header itself, in bytes


def read_header(first_bytes: Callable[[int], bytes]) -> NPYHeader:
    """Parse and check a header. `first_bytes(n)` gives up to n bytes from its start."""
    prefix = first_bytes(_MAX_PREFIX_BYTES)
    version = prefix[len(MAGIC) : _VERSION_STOP]
    if len(prefix) < _MAX_PREFIX_BYTES or not prefix.startswith(MAGIC) or version not in _LENGTH_FIELD_BY_VERSION:
        raise Unreadable("it does not start with a known NPY header: it is damaged or no array")

    length_field = _LENGTH_FIELD_BY_VERSION[version]
    [text_length] = length_field.unpack_from(prefix, _VERSION_STOP)
    size = _VERSION_STOP + length_field.size + text_length
    if size > MAX_HEADER_BYTES:
        raise Unreadable(f"its NPY header claims {size} bytes, and at most {MAX_HEADER_BYTES} are read")

    header = first_bytes(size)
    try:
        with _warnings_lock, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy remarks on headers from Python 2
            shape, fortran, dtype = _parse_header(header, major_version=version[0])
        if not (isinstance(fortran, bool) and all(type(length) is int for length in shape)):
            raise ValueError(f"shape {shape!r}, fortran_order {fortran!r}")
    except Exception as error:  # parsing a Python literal can fail in nearly any way
        raise Unreadable(f"its NPY header is damaged ({error!r:.200})") from error

    if dtype.hasobject:
        raise Unreadable(
            "it is an object array, stored as a pickle, which is never loaded. "
            "Save it with a numeric or string dtype, or leave it out of `fields`"
        )
    return NPYHeader(tuple(shape), fortran, dtype, size)


def _parse_header(header: bytes, major_version: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether the order is Fortran's, and the type."""
    if major_version == 3:  # its text is UTF-8, for which NumPy has no public reader
        values = ast.literal_eval(header[_MAX_PREFIX_BYTES:].decode())
        return values["shape"], values["fortran_order"], npy_format.descr_to_dtype(values["descr"])
    reader = npy_format.read_array_header_1_0 if major_version == 1 else npy_format.read_array_header_2_0
    return reader(io.BytesIO(header[_VERSION_STOP:]), max_header_size=MAX_HEADER_BYTES)


class NPYContainer(OneArrayContainer):
    """An NPY file."""

    format = "NPY"

    def _only_array(self) -> Array:
        header = read_header(self._first_bytes)
        array = ContiguousArray(self.file, "", header.shape, header.dtype, offset=header.size, fortran=header.fortran)

        extra_bytes = self.file.size - header.size - array.nbytes
        if extra_bytes:
            raise Unreadable(
                f"{extra_bytes} bytes follow the array of shape {array.shape}: its header is damaged, or several "
                "arrays were saved to one file. Save one array to each NPY file"
            )
        return array

    def _first_bytes(self, size: int) -> bytes:
        return self.store.read(self.file, 0, min(size, self.file.size)).tobytes()
