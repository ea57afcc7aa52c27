"""What h5py needs to read a remote file through a Python stream."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator
from urllib.parse import quote, unquote

from batchloom.storage.clients.pool import wait_for_event_loop
from batchloom.storage.metadata_cache import MetadataCache
from batchloom.storage.retries import Count
from batchloom.storage.streams import RemoteStream

_NAME_PREFIX = "remote:"


class NamedStream(RemoteStream):
    """A stream whose `repr` holds its URL. h5py gives that to HDF5 as the name of the file."""

    def __init__(self, cache: MetadataCache, count: Count) -> None:
        super().__init__(cache, count)
        self._name = _NAME_PREFIX + quote(cache.file.path, safe="", errors="surrogateescape")

    def __repr__(self) -> str:
        return self._name


def url_in_stream_name(name: str) -> str | None:
    """The URL of the file that HDF5 knows by this name, if that is a `NamedStream`."""
    if not name.startswith(_NAME_PREFIX):
        return None
    return unquote(name.removeprefix(_NAME_PREFIX), errors="surrogateescape")


class _GarbageCollectionGuard:
    """Pauses Python's garbage collector while h5py reads a remote file, to avoid a deadlock.

    h5py holds its lock while a stream waits for fsspec's thread. If Python collected garbage on that thread meanwhile,
    and found an h5py object, the two threads would wait for each other.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards the next two
        self._pause_count = 0
        self._was_enabled = False
        self._turn_lock = threading.Lock()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """No garbage is collected inside the block. Pauses may overlap, and the last to end resumes collection."""
        with self._lock:
            if self._pause_count == 0:
                self._was_enabled = gc.isenabled()
                gc.disable()
            self._pause_count += 1
        try:
            wait_for_event_loop()  # its thread may be collecting already
            yield
        finally:
            with self._lock:
                self._pause_count = max(0, self._pause_count - 1)  # a fork may have reset the count
                if self._pause_count == 0 and self._was_enabled:
                    gc.enable()

    @contextlib.contextmanager
    def paused_in_turn(self) -> Iterator[None]:
        """Like `paused`, one thread at a time. Reads that overlapped all through a run would never let it resume."""
        with self._turn_lock, self.paused():
            yield

    def reset_after_fork(self) -> None:
        """The threads that held pauses and locks do not exist in a child."""
        if self._pause_count and self._was_enabled:
            gc.enable()
        self._lock = threading.Lock()
        self._turn_lock = threading.Lock()
        self._pause_count = 0


gc_guard = _GarbageCollectionGuard()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=gc_guard.reset_after_fork)
