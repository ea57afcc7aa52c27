"""Describing an array without h5py, if its header says the same as that of one which h5py has described.

Such twins differ only in where their bytes lie. Anything but the common case is left to h5py.
"""

import math
import struct
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from batchloom.formats.array import Array, Place
from batchloom.formats.chunks import ChunkIndex
from batchloom.formats.hdf5.chunk_tree import NODE_ENTRIES, NODE_SIGNATURE
from batchloom.formats.hdf5.object_header import LAYOUT_MESSAGE, ReadBytes, header_messages
from batchloom.storage.files import File

_MOST_KNOWN = 2**14

# The types of messages.
_DESCRIBING = frozenset({0x01, 0x03, 0x04, 0x05, 0x0B})  # the shape, the type, two for the fill value, and the filters
_ATTRIBUTE = 0x0C
_ATTRIBUTE_INFO = 0x15
_IRRELEVANT = frozenset({0x00, 0x0D, 0x0E, 0x10, 0x12, 0x16})  # padding, comments, times, continuations, link counts
_SHARED_FLAG = 0x02  # the message lies elsewhere in the file

_ADDRESS = struct.Struct("<q")
# By the version and class that a layout starts with: where it has the address of the bytes, or of their B-tree.
_ADDRESS_STARTS = {b"\3\1": 2, b"\4\1": 2, b"\3\2": 3}
_ATTRIBUTE_HEAD = struct.Struct("<BxH")  # the version, and the size of the name with its terminator
_NAME_STARTS = {1: 8, 2: 8, 3: 9}  # by that version
_LEAF_HEAD = struct.Struct("<5sBH16x")  # the signature, the level and the number of entries


class Header(NamedTuple):
    """What an array's object header says."""

    description: Hashable  # all that twins share
    address: int  # its own
    data_address: int
    attribute_names: list[str] | None  # None if any are stored outside the header


def read_header(read: ReadBytes, address: int) -> Header | None:
    """None unless the header is plainly that of an array with bytes or a B-tree of its own."""
    description = []
    data_address = -1
    names: list[str | None] = []
    for kind, flags, body in header_messages(read, address):
        if kind in _IRRELEVANT:
            continue
        if kind == _ATTRIBUTE:
            names.append(None if flags & _SHARED_FLAG else _attribute_name(body))
            continue
        if kind == _ATTRIBUTE_INFO:
            [heap_address] = _ADDRESS.unpack_from(body, 4 if body[1:2] in (b"\1", b"\3") else 2)  # after any counter
            names += [] if heap_address == -1 else [None]
            continue
        if kind == LAYOUT_MESSAGE and body[:2] in _ADDRESS_STARTS:
            start = _ADDRESS_STARTS[body[:2]]
            [data_address] = _ADDRESS.unpack_from(body, start)
            body = body[:start] + body[start + _ADDRESS.size :]
        elif kind not in _DESCRIBING or flags & _SHARED_FLAG:
            return None
        description.append((kind, body))
    known_names = sorted(filter(None, names)) if all(names) else None
    return Header(tuple(description), address, data_address, known_names) if data_address > 0 else None


def _attribute_name(message: bytes) -> str | None:
    version, size = _ATTRIBUTE_HEAD.unpack_from(message)
    if version not in _NAME_STARTS:
        return None
    name, terminator, rest = message[_NAME_STARTS[version] :][:size].partition(b"\0")
    return name.decode() if terminator and not rest and name.isascii() else None


class _KnownArray:
    """An array that h5py has described. If it has chunks, all are written, and one node of a B-tree lists them."""

    def __init__(self, array: Array) -> None:
        self.array = array.at(array.place)  # a copy, since conventions add to the one that they are given
        storage = getattr(array, "references", array).storage
        assert storage is not None
        self._size = storage.size
        self._grid = None if storage.index is None else storage.index.grid
        if self._grid is None:
            return
        self._is_filtered = bool(storage.filters)
        self._tile_bytes = math.prod(storage.tile[: len(self._grid)]) * storage.record_bytes

        # An entry has a size, a mask of skipped filters, a corner with a last axis of 0, and an address.
        corners = [np.multiply((*cell, 0), (*storage.tile[: len(cell)], 0)) for cell in np.ndindex(self._grid)]
        self._keys = tuple(bytes(4) + corner.astype("<i8").tobytes() for corner in corners)
        self._leaf = struct.Struct(_LEAF_HEAD.format + f"I{len(self._keys[0])}sq" * len(corners))

    def place_of(self, header: Header, file: File, name: str, read: ReadBytes) -> Place | None:
        if self._grid is None:
            fits = header.data_address + self._size <= file.size
            return Place(file, name, header.address, header.data_address, self._size) if fits else None

        signature, level, count, *entries = self._leaf.unpack(read(header.data_address, self._leaf.size))
        sizes, keys, offsets = entries[0::3], entries[1::3], entries[2::3]
        if (signature, level, count) != (NODE_SIGNATURE, 0, len(self._keys)) or tuple(keys) != self._keys:
            return None
        # A filtered chunk of the full size may have been stored without its filters.
        if sizes.count(self._tile_bytes) != (0 if self._is_filtered else count):
            return None
        if min(sizes) <= 0 or min(offsets) <= 0 or max(map(int.__add__, offsets, sizes)) > file.size:
            return None
        table = np.array([offsets, sizes], np.int64).reshape(2, *self._grid)
        return Place(file, name, header.address, chunks=ChunkIndex(table[0], table[1], None))


class Twins:
    """The descriptions that one scan has met."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _KnownArray] = {}

    def __len__(self) -> int:
        return len(self._known)

    def knows(self, header: Header) -> bool:
        return header.description in self._known

    def learn(self, header: Header, array: Array, read: ReadBytes) -> None:
        """Take h5py's description of an array for its twins, if we would have found the same place for it."""
        if array.form is None or self.knows(header) or len(self._known) >= _MOST_KNOWN:
            return
        expected = array.place
        if expected.chunks is not None and expected.chunks.sizes.size > NODE_ENTRIES:
            return
        known = _KnownArray(array)
        found = known.place_of(header, array.file, array.name, read)
        if found is not None and _numbers_of(found) == _numbers_of(expected):
            self._known[header.description] = known

    def describe(self, header: Header, file: File, name: str, read: ReadBytes) -> Array | None:
        """An array whose header is known. None on any doubt about where its bytes lie."""
        known = self._known[header.description]
        place = known.place_of(header, file, name, read)
        return None if place is None else known.array.at(place)


def _numbers_of(place: Place) -> list[object]:
    chunks = () if place.chunks is None else (place.chunks.offsets.tolist(), place.chunks.sizes.tolist())
    return [place.address, place.offset, *chunks]
