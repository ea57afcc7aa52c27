"""Listing chunks from HDF5's version 1 B-tree a level at a time, where h5py calls back for each chunk.

The structures are those of the HDF5 File Format Specification. Anything but the common case is left to h5py.
"""

import struct
from collections.abc import Iterator

import h5py
import numpy as np

from batchloom.ranges import Ints
from batchloom.storage.files import File, OpenFiles, Unreadable

_LAYOUT, _CONTINUATION = 0x08, 0x10  # types of message in an object header
_TREE_LAYOUT = b"\x03\x02"  # version 3, chunked. Later versions have other indexes
_CHUNK_NODE = b"TREE\x01"
_NODE_ENTRIES = 64  # HDF5's default
_MAX_HEADER_BLOCKS = 64


def list_from_tree(dataset: h5py.h5d.DatasetID, file: File) -> Ints | None:
    """One row for each chunk: its corner, filter mask, address and stored size. None if in any doubt."""
    creation = h5py.h5i.get_file_id(dataset).get_create_plist()
    if creation.get_userblock() or creation.get_sizes() != (8, 8):
        return None
    try:
        with OpenFiles() as files:
            low, high = h5py.h5g.get_objinfo(dataset).objno  # the header's address, in two C longs
            messages = _messages(file, low + (high << 32), files)
            layout = next((body for kind, body in messages if kind == _LAYOUT), b"")
            if not layout.startswith(_TREE_LAYOUT + bytes([dataset.rank + 1])):
                return None
            chunks = _leaf_entries(file, struct.unpack_from("<q", layout, 3)[0], dataset.rank, files)
    except (Unreadable, struct.error):
        return None
    # For this total HDF5 walks the tree itself, which is a second opinion.
    if chunks["size"].sum(dtype=np.int64) != dataset.get_storage_size():
        return None
    return np.column_stack([chunks[name] for name in ("corner", "skipped", "address", "size")])


def _messages(file: File, address: int, files: OpenFiles) -> Iterator[tuple[int, bytes]]:
    """The type and body of each message in an object header."""
    prefix = bytes(files.read(file, address, 34))  # the longest that it can be
    if prefix.startswith(b"OHDR\x02"):
        flags = prefix[5]
        at, width = 6 + 16 * bool(flags & 0x20) + 4 * bool(flags & 0x10), 1 << (flags & 3)
        blocks = [(address + at + width, int.from_bytes(prefix[at : at + width], "little"))]
        head, margin = struct.Struct("<BH3x" if flags & 4 else "<BHx"), 4  # a signature before, a checksum after
    elif prefix[0] == 1:
        blocks = [(address + 16, int.from_bytes(prefix[8:12], "little"))]
        head, margin = struct.Struct("<HH4x"), 0
    else:
        return
    for _, block in zip(range(_MAX_HEADER_BLOCKS), blocks, strict=False):  # `blocks` grows on the way
        data, at = bytes(files.read(file, *block)), 0
        while at + head.size <= len(data):
            kind, size = head.unpack_from(data, at)
            body = data[at + head.size : (at := at + head.size + size)]
            if kind == _CONTINUATION:
                start, length = struct.unpack_from("<QQ", body)
                blocks.append((start + margin, length - 2 * margin))
            yield kind, body


def _leaf_entries(file: File, root: int, axes: int, files: OpenFiles) -> np.ndarray:
    entry = [("size", "<u4"), ("skipped", "<u4"), ("corner", "<i8", (axes,)), ("element", "<i8"), ("address", "<i8")]
    head = [("signature", "S5"), ("level", "u1"), ("used", "<u2"), ("siblings", "V16")]
    node = np.dtype([*head, ("entries", entry, (_NODE_ENTRIES,))])
    addresses, level = np.array([root]), None
    while True:
        outside = (addresses < 0) | (addresses > file.size - node.itemsize)
        if outside.any() or not 0 < len(addresses) * node.itemsize <= file.size:
            raise Unreadable("the tree does not fit in the file")
        nodes = np.empty(len(addresses), node)
        files.read_each(file, addresses.tolist(), list(nodes.view(np.uint8).reshape(len(nodes), -1)))
        level = int(nodes["level"][0]) if level is None else level - 1
        if ((nodes["signature"] != _CHUNK_NODE) | (nodes["level"] != level) | (nodes["used"] > _NODE_ENTRIES)).any():
            raise Unreadable("a node is not what its parent says")
        entries = nodes["entries"][np.arange(_NODE_ENTRIES) < nodes["used"][:, None]]
        if not level:
            return entries
        addresses = entries["address"]
