"""`Store`, through which the rest of the package reads the bytes of local and remote files."""

import contextlib
import io
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby
from typing import Any, BinaryIO, NamedTuple, Self, TypeVar

import numpy as np

from batchloom.errors import DataError
from batchloom.kernel.tables import Bytes
from batchloom.lru import LRUCache
from batchloom.ranges import Ints, ints
from batchloom.sizes import MIB
from batchloom.storage.fetching import Fetcher, coalesce_ranges, read_coalesced, read_ranges
from batchloom.storage.files import File, Unreadable, check_each, file_of, storage_of
from batchloom.storage.handle import Handle, handle_of, open_file_limit
from batchloom.storage.local import cannot_open
from batchloom.storage.metadata_cache import (
    LARGE_READ_BYTES,
    ByteRange,
    MetadataCache,
    cache_for_stream,
    shared_metadata_cache,
)
from batchloom.storage.protocol import Range, count_nothing
from batchloom.storage.retries import retry
from batchloom.storage.seek_points import SeekPoints
from batchloom.storage.streams import RemoteStream, RetryingFile
from batchloom.storage.urls import Url

Result = TypeVar("Result")

_DEFAULT_SCRATCH_BYTES = 256 * MIB
_MIN_HANDLES = 4
_MAX_HANDLES = 512
_DESCRIPTORS_PER_HANDLE = 16  # of the process's limit: a mapped file takes two, and several loaders run at once
_MAX_LIBRARY_OBJECTS = 64
_LIBRARY_OBJECT_BYTES = 1 * MIB  # about what the HDF5 library spends on each open file


class Contents(NamedTuple):
    data: Bytes
    file: File  # the version that the bytes came from, with its whole size


def peek(path: str, offset: int, size: int) -> bytes:
    """Read up to `size` bytes without a `Store`, from a file that is not yet known to hold data."""
    if isinstance(path, Url):
        return cache_for_stream(File.at(path)).read(offset, size, count_nothing)

    def read() -> bytes:
        with open(path, "rb", buffering=0) as stream:
            stream.seek(offset)
            return stream.read(size)

    try:
        return retry(read, path)
    except OSError as error:
        raise cannot_open(path, error) from None


class Store:
    """Reads files, with retries. It keeps a bounded number of them open, and counts its work. Safe from any thread.

    Attributes:
        scratch: The bytes that one decode may allocate beside its output. It also bounds the fetched bytes that wait
            to be decoded.
        count: Adds to the `totals`, as in `store.count(bytes_read=n)`.
        fetcher: The threads that wait for network mounts.
        seek_points: Where decoding can go on in long deflated streams. They outlast `close`.
        decoders: A context to enter while decoding fetched bytes. See `limit_decoders`.
    """

    def __init__(self, scratch: int = _DEFAULT_SCRATCH_BYTES) -> None:
        self._counters = _Counters()
        self.scratch = scratch
        self.count = self._counters.add
        self.fetcher = Fetcher(scratch, self.count)
        self.seek_points = SeekPoints(scratch)
        self.decoders: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()

        max_handles = _max_handles()
        objects_that_fit = max(1, scratch // _LIBRARY_OBJECT_BYTES)
        self._handles: LRUCache[Handle] = LRUCache(max_handles)
        self._library_objects: LRUCache[Any] = LRUCache(min(max_handles, _MAX_LIBRARY_OBJECTS, objects_that_fit))
        self._metadata_caches: dict[File, MetadataCache] = {}

        self._watched_files: set[File] = set()
        self._watched_files_lock = threading.Lock()

    # Reading

    def read(self, file: File, offset: int, size: int) -> Bytes:
        """Exactly `size` bytes, as a new array. Raises `Unreadable` if the file is too short or has changed."""
        _check_bounds(file, offset, size)  # before allocating: the size may come from a damaged header
        out = np.empty(size, np.uint8)
        self.read_into(file, offset, out)
        return out

    def read_into(self, file: File, offset: int, out: Bytes) -> None:
        """Like `read`, to fill an existing array."""
        _check_bounds(file, offset, len(out))
        if file.remote:
            self._read_remote(file, offset, out)
        else:
            self.with_retries(lambda: self._read_local(file, offset, out), file)

    def read_ranges(self, files: Sequence[File], numbers: Ints, offsets: Ints, sizes: Ints) -> tuple[Bytes, Ints]:
        """Read ranges of `files[numbers]`, neighbours together. Returns a buffer, and where each range is in it."""
        if not len(sizes):
            return np.empty(0, np.uint8), sizes
        used, numbers = np.unique(numbers, return_inverse=True)
        files = [files[number] for number in used.tolist()]
        is_outside = (offsets < 0) | (sizes < 0) | (offsets + sizes > ints([file.size for file in files])[numbers])
        for index in np.flatnonzero(is_outside)[:1]:
            _check_bounds(files[numbers[index]], offsets[index], sizes[index])

        order = np.lexsort((offsets, numbers))
        coalesced = coalesce_ranges(numbers[order], offsets[order], sizes[order])
        buffer = read_coalesced(files, coalesced, self.count)
        self.count(bytes_read=int(sizes.sum()))
        return buffer, coalesced.buffer_offsets[order.argsort()]

    def read_objects(self, paths: Sequence[str], last: int | None = None) -> list[Contents | None]:
        """Whole files or their `last` bytes, side by side and in one request each. None only for "not found"."""
        started = time.perf_counter()
        contents: list[Contents | None] = []
        for storage, run in groupby(paths, storage_of):
            together = list(run)
            for path, found in zip(together, storage.read_objects(together, last, self.count), strict=True):
                contents.append(found and Contents(np.frombuffer(found[0], np.uint8), file_of(path, found[1])))
        read_bytes = sum(len(found.data) for found in contents if found)
        self.count(bytes_read=read_bytes, read_seconds=time.perf_counter() - started)
        return contents

    def stream(self, file: File) -> BinaryIO:
        """A file object, for a library such as `zipfile`. The caller closes it."""
        self.watch(file)
        if file.remote:
            return RemoteStream(cache_for_stream(file), self.count)  # type: ignore[return-value]
        raw = retry(lambda: RetryingFile(file, self.count), file.path, self.count)
        return io.BufferedReader(raw)

    def _read_remote(self, file: File, offset: int, out: Bytes) -> None:
        self.watch(file)
        if file in self._metadata_caches and len(out) < LARGE_READ_BYTES:
            out.data[:] = self._metadata_caches[file].read(offset, len(out), self.count)
        else:
            read_ranges([Range(file, offset, out.data)], self.count)
        self.count(bytes_read=len(out))

    def _read_local(self, file: File, offset: int, out: Bytes) -> None:
        started = time.perf_counter()
        handle = self.handle(file)
        handle.provide(offset, len(out), self)
        try:
            handle.read_into(offset, out)
        except EOFError:
            raise Unreadable(f"the file ends before byte {offset + len(out)}: it is truncated") from None
        finally:
            handle.check()  # a change explains a failure, and spoils a success
        self.count(bytes_read=len(out), read_seconds=time.perf_counter() - started)

    # Open local files, and what libraries have opened

    def handle(self, file: File) -> Handle:
        """The open handle of a local file. Use it inside `with_retries`."""

        def open_handle() -> Handle:
            self.watch(file)
            return handle_of(file)

        return self._handles.get_or_create(file, open_handle)

    def with_retries(self, action: Callable[[], Result], *files: File) -> Result:
        """Run an action that uses the handles of these files. After a transient error it runs again, with new ones."""

        def drop_handles() -> None:
            for file in files:
                self._handles.pop(file)

        return retry(action, files[0].path, self.count, recover=drop_handles)

    def in_page_cache(self, file: File) -> bool:
        """Whether a local file can be read without waiting for its storage."""
        handle = self.with_retries(lambda: self.handle(file), file)
        return handle.in_page_cache()

    def library_object(self, file: File, key: Hashable, opener: Callable[[], Any]) -> Any:
        """What `opener` opened for this file and key, from an LRU cache.

        The object must have a `close` method, and must also close when its last reference goes.
        """
        self.watch(file)
        return self._library_objects.get_or_create((file, key), opener)

    def forget_library_object(self, file: File, key: Hashable) -> None:
        """Make the next `library_object` open the object again."""
        self._library_objects.pop((file, key))

    # Distant files

    def cache_metadata(self, file: File) -> None:
        """Until `close`, serve small reads of a remote file from a `MetadataCache`. It does nothing for others."""
        if (cache := shared_metadata_cache(file)) is not None:
            self._metadata_caches[file] = cache

    def prefetch_metadata(self, file: File, ranges: Iterable[ByteRange]) -> None:
        """After `cache_metadata`, fetch in parallel some ranges that are about to be read one after another."""
        if file in self._metadata_caches:
            self._metadata_caches[file].prefetch(ranges, self.fetcher)

    def limit_decoders(self, thread_count: int) -> None:
        """Let only so many threads decode fetched bytes at a time, however many wait for distant files."""
        self.decoders = threading.Semaphore(thread_count)

    # Noticing changes

    def watch(self, *files: File) -> None:
        """Have `recheck` cover these files. The store watches those that it reads itself."""
        with self._watched_files_lock:
            self._watched_files.update(files)

    def recheck(self) -> None:
        """Raise `DataError` if any file read so far has changed, even one whose contents are all in memory."""
        with self._watched_files_lock:
            files = list(self._watched_files)
        check_each(self._check_unchanged, files)

    def _check_unchanged(self, file: File) -> None:
        try:
            file.check(count=self.count)
        except (Unreadable, OSError) as error:
            raise DataError(f"{file.path}: {error}.", file=file.path) from None

    def totals(self) -> Counter[str]:
        """A copy of everything that has been counted."""
        return self._counters.copy()

    def close(self) -> None:
        """Close everything. Files open again on their next use."""
        for opened in [*self._handles.pop_all(), *self._library_objects.pop_all()]:
            opened.close()
        self.fetcher.close()
        self._metadata_caches.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Counters:
    """Sums by name. Safe from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sums: Counter[str] = Counter()

    def add(self, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._sums[name] += amount  # type: ignore[assignment]

    def copy(self) -> Counter[str]:
        with self._lock:
            return self._sums.copy()


def _max_handles() -> int:
    limit = open_file_limit()
    if limit is None:
        return _MAX_HANDLES
    return min(_MAX_HANDLES, max(_MIN_HANDLES, limit // _DESCRIPTORS_PER_HANDLE))


def _check_bounds(file: File, offset: int, size: int) -> None:
    if offset < 0 or size < 0 or offset + size > file.size:
        raise Unreadable(f"it needs bytes up to {offset + size} of {file.size}: the file is truncated")
