"""All access to bytes, so that another kind of store needs only another `OpenFiles`."""

import contextlib
import io
import mmap
import os
import resource
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from batchloom.errors import DataError
from batchloom.sizes import MIB

Bytes = NDArray[np.uint8]


class Unreadable(Exception):
    """Why some bytes cannot be read. Whoever knows the file and field turns it into a `DataError`."""


def maps_allowed() -> bool:
    return os.environ.get("BATCHLOOM_NO_MMAP", "") in ("", "0")


@dataclass(frozen=True, slots=True)
class File:
    """A file as it was when its metadata was read. Offsets into any other version mean nothing."""

    path: str
    size: int
    mtime_ns: int
    inode: int

    @classmethod
    def at(cls, path: str) -> Self:
        try:
            stat = os.stat(path)
        except OSError as error:
            raise DataError(f"{path}: cannot be opened: {error.strerror}. Check the path.") from None
        return cls(os.path.abspath(path), stat.st_size, stat.st_mtime_ns, stat.st_ino)

    def check(self, descriptor: int | None = None) -> None:
        try:
            stat = os.stat(self.path if descriptor is None else descriptor)
        except FileNotFoundError:
            change = "deleted"
        else:
            if (stat.st_size, stat.st_mtime_ns, stat.st_ino) == (self.size, self.mtime_ns, self.inode):
                return
            change = "truncated" if stat.st_size < self.size else "changed or replaced"
        raise Unreadable(f"the file was {change} after it was opened. Leave files alone during a run")


class _Handle:
    """Closes with its last reference, so that eviction never pulls it from under a reading thread."""

    def __init__(self, file: File) -> None:
        self.map: mmap.mmap | None = None
        self.stream: io.FileIO | None = None
        file.check()
        self.stream = io.FileIO(file.path)

    def fileno(self) -> int:
        if self.stream is None:
            raise Unreadable("the file was closed during the read")
        return self.stream.fileno()

    def close(self) -> None:
        if self.map is not None:
            with contextlib.suppress(BufferError):  # a view is still alive, and the map goes with it
                self.map.close()
        if self.stream is not None:
            self.stream.close()
        self.map = self.stream = None

    __del__ = close


class OpenFiles:
    """A bounded set of open files, and totals of the work done on them. Safe from any thread."""

    def __init__(self, scratch: int = 256 * MIB) -> None:
        self.scratch = scratch  # what one decode may allocate beside its output
        self._lock = threading.Lock()
        self._open: OrderedDict[Hashable, Any] = OrderedDict()
        self._local = threading.local()
        self._seen: set[File] = set()
        self._totals: Counter[str] = Counter()
        # A mapped file takes two descriptors, and several loaders run at once.
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = 512 if allowed < 0 else min(512, max(4, allowed // 16))

    def read(self, file: File, offset: int, size: int) -> Bytes:
        self._check_bounds(file, offset, size)
        out = np.empty(size, np.uint8)
        self.read_into(file, offset, out)
        return out

    def read_into(self, file: File, offset: int, out: Bytes) -> None:
        self._check_bounds(file, offset, len(out))
        self.read_each(file, [offset], [out])

    def read_each(self, file: File, offsets: Sequence[int], targets: Sequence[Bytes]) -> None:
        """Fill each target from its offset. The loop is lean, since threads take turns at the GIL for each read."""
        started, handle = time.perf_counter(), self._handle(file)
        for offset, out in zip(offsets, targets, strict=True):
            done = os.preadv(handle.fileno(), [out], offset)  # type: ignore[list-item]
            while done < len(out):
                if not (got := os.preadv(handle.fileno(), [out[done:].data], offset + done)):
                    file.check(handle.fileno())
                    raise Unreadable(f"the file ends before byte {offset + len(out)}: it is truncated")
                done += got
        file.check(handle.fileno())
        self.count(bytes_read=sum(map(len, targets)), read_seconds=time.perf_counter() - started)

    def mapped(self, file: File) -> Bytes:
        """The whole file, read-only. Ask anew for each use: touching a map of a shrunk file is fatal."""
        checked = getattr(self._local, "maps", None)
        if checked is not None and (data := checked.get(file)) is not None:
            return data
        handle = self._handle(file)
        file.check(handle.fileno())
        if handle.map is None:
            handle.map = mmap.mmap(handle.fileno(), file.size, access=mmap.ACCESS_READ)
        data = np.frombuffer(handle.map, np.uint8)
        if checked is not None and len(checked) < self._most:
            checked[file] = data
        return data

    @contextlib.contextmanager
    def one_use(self) -> Iterator[None]:
        """In this block and thread a mapped file is checked once, however many of its fields are read."""
        self._local.maps = {}
        try:
            yield
        finally:
            self._local.maps = None

    def held(self, file: File, key: Hashable, opener: Callable[[], Any]) -> Any:
        """What `opener` returned for this file and key. It must close on `close()` and when dropped."""
        key = (file, key)
        with self._lock:
            if key in self._open:
                self._open.move_to_end(key)
                return self._open[key]
        opened = opener()
        with self._lock:
            self._seen.add(file)
            opened = self._open.setdefault(key, opened)
            evicted = self._open.popitem(last=False) if len(self._open) > self._most else None
        del evicted  # closes outside the lock
        return opened

    def watch(self, *files: File) -> None:
        """Have `recheck` cover files that were read by other means."""
        with self._lock:
            self._seen.update(files)

    def recheck(self) -> None:
        """Raise if any file read so far has changed, even one whose contents are all in the cache."""
        with self._lock:
            seen = list(self._seen)
        for file in seen:
            try:
                file.check()
            except (Unreadable, OSError) as error:
                raise DataError(f"{file.path}: {error}.") from None

    def count(self, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._totals[name] += amount  # type: ignore[assignment]

    def totals(self) -> Counter[str]:
        with self._lock:
            return self._totals.copy()

    def close(self) -> None:
        """Close everything. Files open again on their next use."""
        with self._lock:
            opened, self._open = self._open, OrderedDict()
        for item in opened.values():
            item.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _handle(self, file: File) -> _Handle:
        return self.held(file, None, lambda: _Handle(file))

    @staticmethod
    def _check_bounds(file: File, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > file.size:
            raise Unreadable(f"it needs bytes up to {offset + size} of {file.size}: the file is truncated")
