"""Listing chunks from HDF5's version 1 B-tree a level at a time, where h5py would call back for each chunk.

The structures are those of the HDF5 File Format Specification. Anything but the common case is left to h5py.
"""

import contextlib
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import h5py
import numpy as np

from batchloom.formats.hdf5.library import has_64_bit_addresses, user_block_of
from batchloom.formats.hdf5.object_header import LAYOUT_MESSAGE, header_messages
from batchloom.ranges import Ints
from batchloom.storage.fetching import read_ranges
from batchloom.storage.files import File, Unreadable
from batchloom.storage.protocol import Range
from batchloom.storage.store import Store

# Takes, for some chunks: their first elements, their masks of skipped filters, their addresses and their stored sizes.
AddChunks = Callable[[Ints, np.ndarray, Ints, np.ndarray], None]

NODE_ENTRIES = 64  # the most children that a node has, by HDF5's default
NODE_SIGNATURE = b"TREE\x01"  # the last byte says that the tree indexes chunks
_NODES_AT_A_TIME = 256  # so that listing takes little memory beside the index
_TREE_FAULTS = (Unreadable, EOFError, struct.error)

_TREE_LAYOUT = struct.Struct("<BBBq")  # version, class, number of axes plus one, and the address of the tree's root
_TREE_LAYOUT_VERSION = 3  # later versions have other indexes
_CHUNKED_CLASS = 2


class ArrayHeader(NamedTuple):
    """What it takes to find an array's tree without h5py."""

    address: int  # of its object header
    axes: int


def list_from_tree(dataset: h5py.h5d.DatasetID, file: File, store: Store, add: AddChunks) -> bool:
    """Pass all chunks of an array to `add`, some at a time.

    Returns False if the array has another kind of index, or on any doubt. What `add` was given then means nothing.
    """
    header = array_header(dataset)
    if header is None:
        return False

    total_bytes = 0
    try:
        for chunks in _chunks_in_tree(header, file, store):
            add(chunks["corner"], chunks["skipped"], chunks["address"], chunks["size"])
            total_bytes += int(chunks["size"].sum(dtype=np.int64))
    except _TREE_FAULTS:
        return False

    # For this total HDF5 walks the tree itself, which is a second opinion.
    return total_bytes == dataset.get_storage_size()


def prefetch_tree(header: ArrayHeader, file: File, store: Store) -> None:
    """Read an array's tree only so that it is cached. It calls no h5py, so many files can wait at once."""
    with contextlib.suppress(*_TREE_FAULTS):  # the real listing leaves such an array to h5py
        for _ in _chunks_in_tree(header, file, store):
            pass


def array_header(dataset: h5py.h5d.DatasetID) -> ArrayHeader | None:
    """None if the array's file counts its addresses in a way that this module does not know."""
    if user_block_of(dataset) or not has_64_bit_addresses(dataset):
        return None
    low, high = h5py.h5g.get_objinfo(dataset).objno  # the address, in two C longs
    return ArrayHeader(address=low + (high << 32), axes=dataset.rank)


def _chunks_in_tree(header: ArrayHeader, file: File, store: Store) -> Iterator[np.ndarray]:
    """The entries of all leaves, some at a time. Raises one of `_TREE_FAULTS` if there is no sound tree."""
    messages = header_messages(lambda offset, size: store.read(file, offset, size).tobytes(), header.address)
    for message_type, _, body in messages:
        if message_type == LAYOUT_MESSAGE:
            version, layout_class, axes_plus_one, root = _TREE_LAYOUT.unpack_from(body)
            has_tree = version == _TREE_LAYOUT_VERSION and layout_class == _CHUNKED_CLASS
            if has_tree and axes_plus_one == header.axes + 1:
                return _ChunkTree(file, store, header.axes).chunks(root)
            break
    raise Unreadable("its chunks are not indexed by a version 1 B-tree")


class _ChunkTree:
    """Reads the B-tree of an array with so many axes. An entry of a leaf is a chunk, and any other is a node."""

    def __init__(self, file: File, store: Store, axes: int) -> None:
        self._file = file
        self._store = store
        self._entry_dtype = np.dtype(
            [("size", "<u4"), ("skipped", "<u4"), ("corner", "<i8", (axes,)), ("element", "<i8"), ("address", "<i8")]
        )
        node_head = [("signature", "S5"), ("level", "u1"), ("used", "<u2"), ("siblings", "V16")]
        self._node_dtype = np.dtype([*node_head, ("entries", self._entry_dtype, (NODE_ENTRIES,))])

    def chunks(self, root: int) -> Iterator[np.ndarray]:
        """The entries of all leaves, some at a time."""
        addresses = np.array([root])
        root_level = int(self._read_nodes(addresses)["level"][0])
        for level in range(root_level, 0, -1):
            addresses = np.concatenate([entries["address"] for entries in self._entries_of(addresses, level)])
        yield from self._entries_of(addresses, level=0)

    def _entries_of(self, addresses: Ints, level: int) -> Iterator[np.ndarray]:
        """The used entries of the nodes at these addresses, some at a time."""
        if not 0 < len(addresses) * self._node_dtype.itemsize <= self._file.size:
            raise Unreadable("the tree does not fit in the file")

        for start in range(0, len(addresses), _NODES_AT_A_TIME):
            nodes = self._read_nodes(addresses[start : start + _NODES_AT_A_TIME])
            used_counts = nodes["used"]
            is_expected_node = (nodes["signature"] == NODE_SIGNATURE) & (nodes["level"] == level)
            has_valid_count = (used_counts >= 1) & (used_counts <= NODE_ENTRIES)
            if not (is_expected_node & has_valid_count).all():
                raise Unreadable("a node is not what its parent says")

            is_used = np.arange(NODE_ENTRIES) < used_counts[:, None]
            # As opaque bytes, because NumPy copies records field by field, which is slow.
            opaque_entries = nodes["entries"].view(f"V{self._entry_dtype.itemsize}")
            yield opaque_entries[is_used].view(self._entry_dtype)

    def _read_nodes(self, addresses: Ints) -> np.ndarray:
        file = self._file
        store = self._store
        node_bytes = self._node_dtype.itemsize
        if ((addresses < 0) | (addresses > file.size - node_bytes)).any():
            raise Unreadable("the tree does not fit in the file")

        nodes = np.empty((len(addresses), node_bytes), np.uint8)
        reads = list(zip(addresses.tolist(), nodes, strict=True))

        if file.remote:
            # HDF5 reads these nodes too, and with them the key that follows their last entry.
            size_with_key = node_bytes + self._entry_dtype.itemsize
            store.prefetch_metadata(file, [(address, size_with_key) for address, _ in reads])
            for address, out in reads:
                store.read_into(file, address, out)
        else:
            read_ranges([Range(file, address, out.data) for address, out in reads], store.count)
        return nodes.view(self._node_dtype)[:, 0]
