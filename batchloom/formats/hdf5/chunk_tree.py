"""Listing chunks from HDF5's version 1 B-tree a level at a time, where h5py calls back for each chunk.

The structures are those of the HDF5 File Format Specification. Anything but the common case is left to h5py.
"""

import struct
from collections.abc import Callable, Iterator

import h5py
import numpy as np

from batchloom.io.files import File, Unreadable
from batchloom.io.store import Store
from batchloom.ranges import Ints

_LAYOUT, _CONTINUATION = 0x08, 0x10  # types of message in an object header
_TREE_LAYOUT = b"\x03\x02"  # version 3, chunked. Later versions have other indexes
_CHUNK_NODE = b"TREE\x01"
NODE_ENTRIES = 64  # HDF5's default
_MAX_HEADER_BLOCKS = 64
_NODES_AT_A_TIME = 256  # so that listing takes little memory beside the index


def list_from_tree(dataset: h5py.h5d.DatasetID, file: File, store: Store, add: Callable[..., None]) -> bool:
    """Give `add` the corners, filter masks, addresses and stored sizes of the chunks, some at a time.

    Returns False if there is any doubt, and then what `add` was given means nothing.
    """
    creation = h5py.h5i.get_file_id(dataset).get_create_plist()
    if creation.get_userblock() or creation.get_sizes() != (8, 8):
        return False
    total = 0
    try:
        low, high = h5py.h5g.get_objinfo(dataset).objno  # the header's address, in two C longs
        messages = _messages(file, low + (high << 32), store)
        layout = next((body for kind, body in messages if kind == _LAYOUT), b"")
        if not layout.startswith(_TREE_LAYOUT + bytes([dataset.rank + 1])):
            return False
        root = struct.unpack_from("<q", layout, 3)[0]
        for chunks in _leaf_entries(file, root, dataset.rank, store):
            add(chunks["corner"], chunks["skipped"], chunks["address"], chunks["size"])
            total += int(chunks["size"].sum(dtype=np.int64))
    except (Unreadable, EOFError, struct.error):
        return False
    # For this total HDF5 walks the tree itself, which is a second opinion.
    return total == dataset.get_storage_size()


def _messages(file: File, address: int, store: Store) -> Iterator[tuple[int, bytes]]:
    """The type and body of each message in an object header."""
    prefix = bytes(store.read(file, address, 34))  # the longest that it can be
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
        data, at = bytes(store.read(file, *block)), 0
        while at + head.size <= len(data):
            kind, size = head.unpack_from(data, at)
            body = data[at + head.size : (at := at + head.size + size)]
            if kind == _CONTINUATION:
                start, length = struct.unpack_from("<QQ", body)
                blocks.append((start + margin, length - 2 * margin))
            yield kind, body


def _leaf_entries(file: File, root: int, axes: int, store: Store) -> Iterator[np.ndarray]:
    entry = [("size", "<u4"), ("skipped", "<u4"), ("corner", "<i8", (axes,)), ("element", "<i8"), ("address", "<i8")]
    head = [("signature", "S5"), ("level", "u1"), ("used", "<u2"), ("siblings", "V16")]
    node = np.dtype([*head, ("entries", entry, (NODE_ENTRIES,))])
    addresses = np.array([root])
    level = int(_read_nodes(file, addresses, node, store)["level"][0])
    while level:
        addresses = np.concatenate([entries["address"] for entries in _entries(file, addresses, node, level, store)])
        level -= 1
    yield from _entries(file, addresses, node, level, store)


def _entries(file: File, addresses: Ints, node: np.dtype, level: int, store: Store) -> Iterator[np.ndarray]:
    if not 0 < len(addresses) * node.itemsize <= file.size:
        raise Unreadable("the tree does not fit in the file")
    for start in range(0, len(addresses), _NODES_AT_A_TIME):
        nodes = _read_nodes(file, addresses[start : start + _NODES_AT_A_TIME], node, store)
        used = nodes["used"]
        if ((nodes["signature"] != _CHUNK_NODE) | (nodes["level"] != level) | (used > NODE_ENTRIES) | (used < 1)).any():
            raise Unreadable("a node is not what its parent says")
        entries = nodes["entries"]
        as_bytes = entries.view(f"V{entries.itemsize}")  # NumPy copies records field by field, which is slow
        yield as_bytes[np.arange(NODE_ENTRIES) < used[:, None]].view(entries.dtype)


def _read_nodes(file: File, addresses: Ints, node: np.dtype, store: Store) -> np.ndarray:
    if ((addresses < 0) | (addresses > file.size - node.itemsize)).any():
        raise Unreadable("the tree does not fit in the file")
    nodes = np.empty((len(addresses), node.itemsize), np.uint8)
    places = list(zip(addresses.tolist(), nodes, strict=True))

    def read_locally() -> None:
        handle = store.handle(file)
        for address, out in places:
            handle.read_into(address, out)

    if file.remote:
        # HDF5 reads these nodes too, and with them the key that follows their last entry.
        size = node.itemsize + node["entries"].base.itemsize
        store.expect(file, [(address, size) for address, _ in places])
        for address, out in places:
            store.read_into(file, address, out)
    elif file.distant:
        store.fetcher.for_each(lambda place: store.read_into(file, *place), places)
    else:
        store.patiently(read_locally, file)
    return nodes.view(node)[:, 0]
