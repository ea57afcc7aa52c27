"""Variable-length rows and strings.

Such an array stores only references. The values are objects in HDF5's global heap, which is a set of collections.
`reading/heap.py` fetches them.
"""

import struct
from collections.abc import Callable, Hashable
from typing import Self

import h5py
import numpy as np

from batchloom.formats.array import Array, Place
from batchloom.formats.dtypes import element_of
from batchloom.formats.hdf5.library import has_64_bit_addresses
from batchloom.ranges import Ints
from batchloom.storage.files import Unreadable

# How many elements a value has, the address of its collection, and the number of its object there.
REFERENCE = np.dtype([("length", "<u4"), ("collection", "<u8"), ("object", "<u4")])
COLLECTION_HEADER = np.dtype([("signature", "S5"), ("reserved", "V3"), ("size", "<i8")])
COLLECTION_SIGNATURE = b"GCOL\x01"
_OBJECT_HEADER = struct.Struct("<H6xQ")  # the number and the size of the object
_OBJECT_ALIGNMENT = 8


class VariableArray(Array):
    """An array of variable-length rows or strings that is read without h5py.

    Attributes:
        references: The stored array, with a `REFERENCE` for each value.
        heap_start: What to add to the address of a collection. Addresses count from the end of the user block.
        element: The type of the numbers in a row, or None for strings.
    """

    method = "threads: variable-length data"

    def __init__(self, references: Array, stored: np.dtype, chunks: tuple[int, ...] | None, heap_start: int) -> None:
        shape = references.shape
        super().__init__(references.file, references.name, shape, stored, chunks or (1,) * len(shape))
        self.references = references
        self.heap_start = heap_start
        self.element = element_of(stored)

    @property
    def form(self) -> Hashable:
        references = self.references.form
        return references and self._form_with(references, self.heap_start)

    @property
    def place(self) -> Place:
        return self.references.place._replace(address=self.address if isinstance(self.address, int) else None)

    def at(self, place: Place) -> Self:
        array = super().at(place)
        array.references = self.references.at(place)
        array.references.address = place.address, "references"
        return array

    @property
    def element_bytes(self) -> int:
        return 1 if self.element is None else self.element.itemsize

    def value_maker(self) -> Callable[[bytes], object]:
        """A function that turns the bytes of one value into what h5py would give."""
        element = self.element
        if element is None:
            return lambda data: data.partition(b"\0")[0]
        return lambda data: np.frombuffer(data, element)


def has_plain_values(dataset: h5py.h5d.DatasetID) -> bool:
    """Whether this is an array of strings, or of rows of numbers that are stored as NumPy holds them."""
    if not has_64_bit_addresses(dataset):
        return False
    element = h5py.check_vlen_dtype(dataset.dtype)
    if element is None:
        return False
    if element in (str, bytes):
        return True

    element = np.dtype(element)
    if element.kind not in "iuf" or not element.isnative:
        return False
    stored_element = dataset.get_type().get_super()
    return stored_element.equal(h5py.h5t.py_create(element, logical=True))


def objects_in(collection: memoryview) -> Ints:
    """The offset and size of each object of a heap collection, by its number. One that is absent has size -1."""
    ranges_by_number = {}
    offset = COLLECTION_HEADER.itemsize
    while offset + _OBJECT_HEADER.size <= len(collection):
        number, size = _OBJECT_HEADER.unpack_from(collection, offset)
        if number == 0:  # the free space, which comes last
            break
        offset += _OBJECT_HEADER.size
        if size > len(collection) - offset:
            raise Unreadable("a value reaches past the end of its heap")
        ranges_by_number[number] = (offset, size)
        padding = -size % _OBJECT_ALIGNMENT
        offset += size + padding

    highest_number = max(ranges_by_number, default=0)
    objects = np.full((highest_number + 1, 2), -1)
    if ranges_by_number:
        objects[list(ranges_by_number)] = list(ranges_by_number.values())
    return objects
