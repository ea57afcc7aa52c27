"""HDF5 over a Python stream, as remote files need it."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator
from urllib.parse import quote, unquote

from batchloom.io.requests import wait_for_event_loop
from batchloom.io.retries import Count
from batchloom.io.streams import Blocks, RemoteStream

_NAME_PREFIX = "remote:"


class NamedStream(RemoteStream):
    """h5py gives HDF5 the `repr` of a stream as the file's name."""

    def __init__(self, blocks: Blocks, count: Count) -> None:
        super().__init__(blocks, count)
        self._name = _NAME_PREFIX + quote(blocks.file.path, safe="", errors="surrogateescape")

    def __repr__(self) -> str:
        return self._name


def url_named(name: str) -> str | None:
    """The URL that HDF5 knows by this name, if it is one."""
    if not name.startswith(_NAME_PREFIX):
        return None
    return unquote(name.removeprefix(_NAME_PREFIX), errors="surrogateescape")


class _Collector:
    """h5py holds its lock while a stream waits for fsspec's thread. If Python collected garbage on that thread
    meanwhile, and found an h5py object, the two would wait for each other."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pauses = 0
        self._was_enabled = False
        self._turn = threading.Lock()

    @contextlib.contextmanager
    def paused_in_turn(self) -> Iterator[None]:
        """For reads that go on all through a run. Pauses that overlapped might never let the collector work."""
        with self._turn, self.paused():
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with self._lock:
            if not self._pauses:
                self._was_enabled = gc.isenabled()
                gc.disable()
            self._pauses += 1
        try:
            wait_for_event_loop()  # which may be collecting already
            yield
        finally:
            with self._lock:
                self._pauses = max(0, self._pauses - 1)
                if not self._pauses and self._was_enabled:
                    gc.enable()

    def start_afresh(self) -> None:
        if self._pauses and self._was_enabled:
            gc.enable()
        self._lock = threading.Lock()
        self._turn = threading.Lock()
        self._pauses = 0


collector = _Collector()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=collector.start_afresh)
