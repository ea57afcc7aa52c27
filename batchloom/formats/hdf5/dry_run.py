"""Prefetching the metadata of an HDF5 file without waiting for storage under h5py's global lock.

h5py makes a dry run of the opening, on a stream that has only the bytes fetched so far and fails on any others. Those
are fetched once the lock is free, and h5py tries again. So many threads can wait for many files at once.
"""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable
from itertools import islice

import h5py

from batchloom.formats.chunks import grid_shape
from batchloom.formats.hdf5.chunk_tree import NODE_ENTRIES, ArrayHeader, array_header, prefetch_tree
from batchloom.formats.hdf5.library import encode_path
from batchloom.sizes import KIB
from batchloom.storage.files import File
from batchloom.storage.metadata_cache import ByteRange, MetadataCache
from batchloom.storage.protocol import count_nothing
from batchloom.storage.settings import current_settings
from batchloom.storage.store import Store, peek
from batchloom.storage.streams import RandomAccessStream

_Lookup = Callable[[int, int], bytes | None]  # the bytes at an offset and of a size, or None if they are not fetched

_MAX_DRY_RUNS = 12  # the real opening fetches whatever is still missing after these
_MAX_OBJECTS = 64  # a file with more spends its time in h5py, whatever is fetched
# The indexes of many files wait in memory together, and one of so many chunks takes a few MiB. A larger one keeps the
# network busy by itself.
_MAX_PREFETCHED_CHUNKS = 2**14
_MOUNTED_READ_BYTES = 64 * KIB  # the least that is read from a mounted file at a time


def prefetch_remote(cache: MetadataCache, fields: Collection[str]) -> None:
    """Fill the cache with what opening these fields needs. Without any fields, it is those at the top level."""

    def lookup(offset: int, size: int) -> bytes | None:
        if not cache.has(offset, size):
            return None
        return cache.read(offset, size, count_nothing)

    with Store() as store:

        def fetch(misses: list[ByteRange]) -> None:
            read_ahead = cache.read_ahead_bytes
            widened = [(offset, max(size, read_ahead)) for offset, size in misses]
            cache.prefetch(widened, store.fetcher)

        headers = _run_until_nothing_is_missing(cache.file.size, fields, lookup, fetch)

        store.cache_metadata(cache.file)
        for header in headers:
            prefetch_tree(header, cache.file, store)


def prefetch_mounted(file: File, fields: Collection[str]) -> None:
    """Like `prefetch_remote`, for a file on slow mounted storage. The page cache keeps what is read."""
    data_by_offset: dict[int, bytes] = {}

    def lookup(offset: int, size: int) -> bytes | None:
        stop = min(file.size, offset + size)
        for start, data in data_by_offset.items():
            if start <= offset and stop <= start + len(data):
                return data[offset - start : offset - start + size]
        return None

    def fetch(misses: list[ByteRange]) -> None:
        for offset, size in misses:
            if lookup(offset, size) is None:
                widened_size = min(file.size, max(size, _MOUNTED_READ_BYTES))
                data_by_offset[offset] = peek(file.path, offset, widened_size)

    fetch([(0, 1)])  # every opening starts there
    headers = _run_until_nothing_is_missing(file.size, fields, lookup, fetch)

    # On a mount, an index in `cache_dir` spares reading the tree at all.
    if file.distant and current_settings().cache_dir is None:
        with Store() as store:
            for header in headers:
                prefetch_tree(header, file, store)


class _NotFetched(Exception):
    """Makes h5py give up a read whose bytes have not been fetched yet."""


class _DryRunStream(RandomAccessStream):
    """A file object that never waits. It notes each read that it cannot serve in `misses`, and fails it."""

    def __init__(self, size: int, lookup: _Lookup) -> None:
        super().__init__(size)
        self._lookup = lookup
        self.misses: list[ByteRange] = []

    def bytes_at(self, offset: int, size: int) -> bytes:
        data = self._lookup(offset, size)
        if data is None:
            self.misses.append((offset, size))
            raise _NotFetched
        return data


def _run_until_nothing_is_missing(
    file_size: int, fields: Collection[str], lookup: _Lookup, fetch: Callable[[list[ByteRange]], None]
) -> list[ArrayHeader]:
    """Returns the arrays whose trees of chunks are still to be fetched."""
    headers: list[ArrayHeader] = []
    for _ in range(_MAX_DRY_RUNS):
        stream = _DryRunStream(file_size, lookup)
        # The real opening reports whatever is wrong with the file.
        with contextlib.suppress(Exception), h5py.File(stream, "r") as file:
            headers = _visit_fields(file.id, fields)
        if not stream.misses:
            break
        fetch(stream.misses)
    return headers


def _visit_fields(root: h5py.h5f.FileID, fields: Collection[str]) -> list[ArrayHeader]:
    """Open each object on the way to the fields, breadth first. Returns what `_visit_array` leaves to be fetched."""
    headers = []
    # Each item is the path of an object, and the parts of a field's path that lie below it.
    queue = deque((b"", _path_parts(field)) for field in fields or ["*"])
    for _ in range(_MAX_OBJECTS):
        if not queue:
            break
        path, parts_below = queue.popleft()
        with contextlib.suppress(Exception):  # a miss here need not keep us from finding the others in this run
            h5_object = h5py.h5o.open(root, path or b"/")
            if isinstance(h5_object, h5py.h5d.DatasetID):
                header = _visit_array(h5_object)
                if header is not None:
                    headers.append(header)
            elif parts_below:
                names = _candidate_names(h5_object, parts_below[0])
                queue += [(path + b"/" + name, parts_below[1:]) for name in names]
    return headers


def _path_parts(field: str) -> list[bytes]:
    path, _, _attribute = field.partition("@")
    return encode_path(path.strip("/")).split(b"/")


def _candidate_names(group: h5py.h5g.GroupID, part: bytes) -> Iterable[bytes]:
    """The names in a group that one part of a field's path may stand for."""
    if b"*" in part:
        return islice(group, _MAX_OBJECTS)
    table, _, _column = part.partition(b".")
    return {part, table}


def _visit_array(dataset: h5py.h5d.DatasetID) -> ArrayHeader | None:
    """Read an index of one node. For a larger one, which h5py would miss a node at a time, return the header."""
    creation = dataset.get_create_plist()
    if creation.get_layout() != h5py.h5d.CHUNKED:
        return None

    chunk_count = math.prod(grid_shape(dataset.shape, creation.get_chunk()))
    if chunk_count <= NODE_ENTRIES:
        dataset.get_storage_size()  # which reads the index
        return None
    return array_header(dataset) if chunk_count <= _MAX_PREFETCHED_CHUNKS else None
