"""Variable-length rows and strings. The array holds references to values in HDF5's global heap."""

import struct
from collections.abc import Callable

import h5py
import numpy as np

from batchloom.formats.array import Array
from batchloom.formats.dtypes import element_of
from batchloom.io.files import Unreadable
from batchloom.ranges import Ints

REFERENCE = np.dtype([("length", "<u4"), ("collection", "<u8"), ("object", "<u4")])
COLLECTION_HEADER = np.dtype([("signature", "S5"), ("reserved", "V3"), ("size", "<i8")])
COLLECTION_SIGNATURE = b"GCOL\x01"
_OBJECT_HEADER = struct.Struct("<H6xQ")  # its number and size
_OBJECT_ALIGNMENT = 8


class VariableArray(Array):
    method = "threads: variable-length data"

    def __init__(self, references: Array, stored: np.dtype, chunks: tuple[int, ...] | None, heap_start: int) -> None:
        shape = references.shape
        super().__init__(references.file, references.name, shape, stored, chunks or (1,) * len(shape))
        self.references = references
        self.heap_start = heap_start  # references count from the end of the user block
        self.element = element_of(stored)  # None for strings

    @property
    def element_bytes(self) -> int:
        return 1 if self.element is None else self.element.itemsize

    def value_maker(self) -> Callable[[bytes], object]:
        """What turns the bytes of one value into what h5py would give."""
        element = self.element
        if element is None:
            return lambda data: data.partition(b"\0")[0]
        return lambda data: np.frombuffer(data, element)


def has_plain_values(dataset: h5py.h5d.DatasetID) -> bool:
    """Whether this is an array of strings, or of rows of numbers that are stored as NumPy holds them."""
    if h5py.h5i.get_file_id(dataset).get_create_plist().get_sizes() != (8, 8):
        return False
    element = h5py.check_vlen_dtype(dataset.dtype)
    if element is None or element in (str, bytes):
        return element is not None
    element = np.dtype(element)
    if element.kind not in "iuf" or not element.isnative:
        return False
    return dataset.get_type().get_super().equal(h5py.h5t.py_create(element, logical=True))


def objects_in(collection: memoryview) -> Ints:
    """The offset and size of each object of a heap collection, by its number. One that is absent has size -1."""
    found = {}
    at = COLLECTION_HEADER.itemsize
    while at + _OBJECT_HEADER.size <= len(collection):
        number, size = _OBJECT_HEADER.unpack_from(collection, at)
        if not number:  # the free space, which comes last
            break
        at += _OBJECT_HEADER.size
        if size > len(collection) - at:
            raise Unreadable("a value reaches past the end of its heap")
        found[number] = at, size
        at += size + -size % _OBJECT_ALIGNMENT
    objects = np.full((max(found, default=0) + 1, 2), -1)
    if found:
        objects[list(found)] = list(found.values())
    return objects
