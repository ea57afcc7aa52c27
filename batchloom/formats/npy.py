"""NPY files, and the header that NPZ members share with them."""

import ast
import io
import struct
import threading
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from batchloom.formats.array import Array
from batchloom.formats.container import Container
from batchloom.formats.contiguous import ContiguousArray
from batchloom.io.files import Unreadable

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 2**18  # room for a table of several thousand columns

_filtering = threading.Lock()  # two threads in `catch_warnings` could leave all warnings ignored


class NPYHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    size: int  # of the header itself


def read_header(first_bytes: Callable[[int], bytes]) -> NPYHeader:
    """Parse a header, given a way to get up to n bytes from its start."""
    lead = first_bytes(12)
    if len(lead) < 12 or not lead.startswith(MAGIC) or lead[6:8] not in (b"\1\0", b"\2\0", b"\3\0"):
        raise Unreadable("it does not start with a known NPY header: it is damaged or no array")
    version = lead[6]
    size = 10 + struct.unpack_from("<H", lead, 8)[0] if version == 1 else 12 + struct.unpack_from("<I", lead, 8)[0]
    if size > MAX_HEADER_BYTES:
        raise Unreadable(f"its NPY header claims {size} bytes, and at most {MAX_HEADER_BYTES} are read")
    text = first_bytes(size)
    try:
        with _filtering, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy remarks on headers from Python 2
            shape, fortran, dtype = _parse(text, version)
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


def _parse(text: bytes, version: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    if version == 3:  # UTF-8, for which NumPy has no public reader
        header = ast.literal_eval(text[12:].decode())
        return header["shape"], header["fortran_order"], npy_format.descr_to_dtype(header["descr"])
    reader = npy_format.read_array_header_1_0 if version == 1 else npy_format.read_array_header_2_0
    return reader(io.BytesIO(text[8:]), max_header_size=MAX_HEADER_BYTES)


class NPYContainer(Container):
    """One array, which answers to any name."""

    format = "NPY"

    def children(self, group: str) -> list[str]:
        return [] if group else ["data"]

    def kind(self, path: str) -> str | None:
        return "array" if path else "group"

    def array(self, path: str) -> Array:
        table = super().array(path or "data")
        column = path.partition(".")[2]
        return self._column(table, column) if column and table.dtype.names else table

    def _array(self, path: str) -> Array:
        header = read_header(lambda size: self.store.read(self.file, 0, min(size, self.file.size)).tobytes())
        array = ContiguousArray(self.file, path, header.shape, header.dtype, header.size, header.fortran)
        extra = self.file.size - header.size - array.nbytes
        if extra:
            raise Unreadable(
                f"{extra} bytes follow the array of shape {array.shape}: its header is damaged, or several "
                "arrays were saved to one file. Save one array to each NPY file"
            )
        return array
