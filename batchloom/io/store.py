"""The one door for bytes: a bounded set of open files, and totals of the work done on them."""

import contextlib
import io
import mmap
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, BinaryIO, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from batchloom.errors import DataError
from batchloom.io.fetching import Fetcher, pieces_of
from batchloom.io.files import File, RemoteFile, Unreadable
from batchloom.io.overlap import overlapped, overlapped_if_slow
from batchloom.io.retries import count_nothing, retried
from batchloom.io.streams import LARGE_READ_BYTES, Blocks, PatientFile, RemoteStream, blocks_for_stream, shared_blocks
from batchloom.io.urls import Url
from batchloom.lru import LRUCache
from batchloom.sizes import MIB

Bytes = NDArray[np.uint8]
Result = TypeVar("Result")

_MOST_HANDLES = 512
_HANDLES_SHARE = 16  # of the process's descriptors: a mapped file takes two, and several loaders run at once
_MOST_HELD = 64
_HELD_BYTES = 1 * MIB  # about what the HDF5 library spends on each open file
_PAGES_PROBED = 64


def maps_allowed() -> bool:
    return os.environ.get("BATCHLOOM_NO_MMAP", "") in ("", "0")


def open_file_limit() -> int | None:
    """How many files this process may open, if that is limited and known."""
    try:
        import resource
    except ImportError:  # Windows
        return None
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return allowed if allowed >= 0 else None


def peek(path: str, offset: int, size: int) -> bytes:
    """Up to `size` bytes of a file that is not yet known to hold data."""
    if isinstance(path, Url):
        return shared_blocks(RemoteFile.of(path)).read(offset, size, count_nothing)

    def read() -> bytes:
        with open(path, "rb", buffering=0) as stream:
            stream.seek(offset)
            return stream.read(size)

    try:
        return retried(read, path)
    except OSError as error:
        raise DataError(f"{path}: cannot be opened: {error.strerror}. Check the path.", file=path) from None


class Handle:
    """An open local file. It closes with its last reference, so eviction never takes it from a reading thread."""

    _stream: io.FileIO | None = None
    _map: mmap.mmap | None = None

    def __init__(self, file: File) -> None:
        self.file = file
        self.size = file.size
        self._seek_lock = threading.Lock()
        self._stream = file.open()

    def _opened(self) -> io.FileIO:
        if self._stream is None:
            raise Unreadable("the file was closed during the read")
        return self._stream

    def fileno(self) -> int:
        return self._opened().fileno()

    def check(self) -> None:
        self.file.check(self.fileno())

    def read_into(self, offset: int, out: Bytes) -> None:
        """Fill `out`, or raise `EOFError`."""
        done = 0
        while done < len(out):
            got = self._read_some(offset + done, out[done:].data)
            if not got:
                raise EOFError
            done += got

    def _read_some(self, offset: int, out: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.fileno(), [out], offset)
        with self._seek_lock:  # Windows
            self._opened().seek(offset)
            return self._opened().readinto(out) or 0

    def mapped(self) -> Bytes:
        """The whole file, read-only. Ask anew for each use: touching a map of a shrunk file is fatal."""
        self.check()
        if self._map is None:
            self._map = mmap.mmap(self.fileno(), self.size, access=mmap.ACCESS_READ)
        return np.frombuffer(self._map, np.uint8)

    def in_page_cache(self) -> bool:
        """Whether the file can be read without waiting for its storage, judged by a few of its pages."""
        if not (hasattr(os, "RWF_NOWAIT") and hasattr(os, "preadv")):
            return False
        if self.size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:  # holes and fast disks never make a read wait
            return False
        byte = bytearray(1)
        try:
            for offset in np.random.default_rng().integers(self.size, size=_PAGES_PROBED).tolist():
                os.preadv(self.fileno(), [byte], offset, os.RWF_NOWAIT)
        except OSError:  # it would wait, or this file system cannot tell
            return False
        return True

    def close(self) -> None:
        if self._map is not None:
            with contextlib.suppress(BufferError):  # a view is still alive, and the map goes with it
                self._map.close()
        if self._stream is not None:
            self._stream.close()
        self._map = self._stream = None

    __del__ = close


class _Totals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._amounts: Counter[str] = Counter()

    def count(self, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._amounts[name] += amount  # type: ignore[assignment]

    def copy(self) -> Counter[str]:
        with self._lock:
            return self._amounts.copy()


class Store:
    """Safe from any thread. `scratch` is what one decode may allocate beside its output."""

    def __init__(self, scratch: int = 256 * MIB) -> None:
        self.scratch = scratch
        allowed = open_file_limit()
        handles = _MOST_HANDLES if allowed is None else min(_MOST_HANDLES, max(4, allowed // _HANDLES_SHARE))
        self._handles: LRUCache[Handle] = LRUCache(handles)
        self._held: LRUCache[Any] = LRUCache(min(handles, _MOST_HELD, max(1, scratch // _HELD_BYTES)))
        self._lock = threading.Lock()
        self._seen: set[File] = set()
        self._totals = _Totals()
        self.count = self._totals.count
        self.fetcher = Fetcher(scratch, self.count)
        self.decoders: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()  # see `limit_decoders`
        self._metadata: dict[File, Blocks] = {}

    def limit_decoders(self, most: int) -> None:
        """Many threads may wait for distant files. Only so many of them decode fetched bytes at a time."""
        self.decoders = threading.Semaphore(most)

    def handle(self, file: File) -> Handle:
        return self._handles.get_or_create(file, lambda: Handle(self._watched(file)))

    def patiently(self, action: Callable[[], Result], file: File, *others: File) -> Result:
        """Run something that uses the handles of these files. After a transient error it gets new ones."""

        def forget_handles() -> None:
            for each in (file, *others):
                self._handles.pop(each)

        return retried(action, file.path, self.count, forget_handles)

    def in_page_cache(self, file: File) -> bool:
        return self.patiently(lambda: self.handle(file), file).in_page_cache()

    def stream(self, file: File) -> BinaryIO:
        """The file for a library such as `zipfile`. The caller closes it."""
        self.watch(file)
        if isinstance(file, RemoteFile):
            return RemoteStream(blocks_for_stream(file), self.count)  # type: ignore[return-value]
        return io.BufferedReader(retried(lambda: PatientFile(file, self.count), file.path, self.count))

    def keep_metadata(self, file: File) -> None:
        """Until `close`, small reads of a remote file fetch a little more, and nothing twice."""
        if isinstance(file, RemoteFile):
            self._metadata[file] = shared_blocks(file)

    def expect(self, file: File, ranges: Iterable[tuple[int, int]]) -> None:
        """Offsets and sizes of metadata that is about to be read one piece after another."""
        if file in self._metadata:
            self._metadata[file].load(ranges, self.fetcher)

    def forget_held(self, file: File, key: Hashable) -> None:
        self._held.pop((file, key))

    def held(self, file: File, key: Hashable, opener: Callable[[], Any]) -> Any:
        """What a library has opened for this file and key. It must close on `close()` and when dropped."""
        return self._held.get_or_create((self._watched(file), key), opener)

    def read(self, file: File, offset: int, size: int) -> Bytes:
        _check_bounds(file, offset, size)
        out = np.empty(size, np.uint8)
        self.read_into(file, offset, out)
        return out

    def read_into(self, file: File, offset: int, out: Bytes) -> None:
        _check_bounds(file, offset, len(out))
        if isinstance(file, RemoteFile):
            self._fetch_into(file, offset, out)
        else:
            self.patiently(lambda: self._read_once(file, offset, out), file)

    def _fetch_into(self, file: RemoteFile, offset: int, out: Bytes) -> None:
        self.watch(file)
        if file in self._metadata and len(out) < LARGE_READ_BYTES:
            out.data[:] = self._metadata[file].read(offset, len(out), self.count)
        elif len(out):
            self.fetcher.fetch_pieces(list(pieces_of(file, offset, out)))
        self.count(bytes_read=len(out))

    def _read_once(self, file: File, offset: int, out: Bytes) -> None:
        started = time.perf_counter()
        handle = self.handle(file)
        try:
            handle.read_into(offset, out)
        except EOFError:
            raise Unreadable(f"the file ends before byte {offset + len(out)}: it is truncated") from None
        finally:
            handle.check()
        self.count(bytes_read=len(out), read_seconds=time.perf_counter() - started)

    def watch(self, *files: File) -> None:
        """Have `recheck` cover files that were read by other means."""
        with self._lock:
            self._seen.update(files)

    def _watched(self, file: File) -> File:
        self.watch(file)
        return file

    def recheck(self) -> None:
        """Raise if any file read so far has changed, even one whose contents are all in the cache."""
        with self._lock:
            seen = list(self._seen)
        if any(file.distant for file in seen):
            list(overlapped(self._recheck, seen))
        else:
            overlapped_if_slow(self._recheck, seen)

    def _recheck(self, file: File) -> None:
        try:
            file.check(count=self.count)
        except (Unreadable, OSError) as error:
            raise DataError(f"{file.path}: {error}.", file=file.path) from None

    def totals(self) -> Counter[str]:
        return self._totals.copy()

    def close(self) -> None:
        """Close everything. Files open again on their next use."""
        for opened in [*self._handles.pop_all(), *self._held.pop_all()]:
            opened.close()
        self.fetcher.close()
        self._metadata.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _check_bounds(file: File, offset: int, size: int) -> None:
    if offset < 0 or size < 0 or offset + size > file.size:
        raise Unreadable(f"it needs bytes up to {offset + size} of {file.size}: the file is truncated")
