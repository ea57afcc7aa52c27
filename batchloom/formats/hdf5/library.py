"""Opening local and remote files with the HDF5 library, and small helpers around h5py."""

import contextlib
import errno
import functools
import gc
import os
import threading
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote, unquote

import h5py

from batchloom.sizes import MIB
from batchloom.storage.files import File, Unreadable
from batchloom.storage.metadata_cache import MetadataCache, cache_for_stream
from batchloom.storage.protocol import Count, count_nothing
from batchloom.storage.remote import wait_for_event_loop
from batchloom.storage.retries import retry
from batchloom.storage.streams import RemoteStream
from batchloom.storage.urls import Url

# What h5py raises for a file that is damaged or that it cannot handle.
H5PY_FAULTS = (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError)

_NO_CHUNK_CACHE = 0  # HDF5's own cache of chunks would lie outside `memory_limit`
_MAX_METADATA_CACHE_BYTES = 128 * MIB  # HDF5 allows no more
_OTHER_METADATA_BYTES = 8 * MIB  # room in that cache beside a large group's names

_NAME_PREFIX = "remote:"


class NeedsH5py(Exception):
    """The kernel is not sure to read an array correctly, so h5py must. The message is the reason for `inspect`."""


class _FlagClash(NamedTuple):
    """An error that HDF5 gives for a file which is already open with other flags, and the flag that cures it."""

    message: str
    flag: str
    value: bool


_FLAG_CLASHES = (
    _FlagClash("SWMR read access flag", flag="swmr", value=True),
    _FlagClash("locking flag", flag="locking", value=False),
    _FlagClash("'ignore disabled locks' flag", flag="locking", value=True),
)


def open_hdf5(path: str, count: Count = count_nothing) -> h5py.File:
    """Open a local or remote file for reading, or raise `Unreadable`."""
    try:
        if isinstance(path, Url):
            stream = _NamedStream(cache_for_stream(File.at(path)), count)
            return h5py.File(stream, "r", rdcc_nbytes=_NO_CHUNK_CACHE)
        file = retry(lambda: _open_with_matching_flags(path), path, count)
    except H5PY_FAULTS as error:
        raise _why_not_opened(error) from error

    if file.mode != "r":
        file.id.close()
        raise Unreadable("this process has it open for writing. Close it first")
    return file


def _open_with_matching_flags(path: str, **flags: bool) -> h5py.File:
    """HDF5 opens a file twice in one process only with the same flags, and the user may have chosen others."""
    try:
        if not flags:
            return h5py.File(h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY, _plain_access()))
        return h5py.File(path, "r", rdcc_nbytes=_NO_CHUNK_CACHE, **flags)
    except OSError as error:
        for clash in _FLAG_CLASHES:
            if clash.message in str(error) and clash.flag not in flags:
                flags[clash.flag] = clash.value
                return _open_with_matching_flags(path, **flags)
        raise


@functools.cache
def _plain_access() -> h5py.h5p.PropFAID:
    """h5py would make these properties for each file, which takes a fifth of the time to open it."""
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    elements, slots, _, preemption = access.get_cache()
    access.set_cache(elements, slots, _NO_CHUNK_CACHE, preemption)
    return access


def _why_not_opened(error: Exception) -> Unreadable:
    message = str(error)
    is_locked = getattr(error, "errno", None) == errno.EAGAIN
    if is_locked or "already open" in message or "SWMR" in message:
        return Unreadable(f"it is open for writing. Close the writer first ({message})")
    if "truncated" in message:
        return Unreadable(f"it is truncated. Copy or write it again ({message})")
    return Unreadable(f"HDF5 cannot open it: {message}")


def make_room_for_names(file: h5py.File, name_bytes: int) -> None:
    """Enlarge HDF5's metadata cache to hold a group with so many bytes of names.

    The names are one entry in that cache. If it does not fit, every look-up reads it anew.
    """
    entry_bytes = 2 * name_bytes  # the entry grows by doubling
    size = min(_MAX_METADATA_CACHE_BYTES, entry_bytes + _OTHER_METADATA_BYTES)
    config = file.id.get_mdc_config()
    if size > config.max_size:
        config.set_initial_size = 1
        config.min_size = size
        config.initial_size = size
        config.max_size = size
        file.id.set_mdc_config(config)


def encode_path(path: str) -> bytes:
    """A path inside a file, as h5py's low-level API takes it."""
    return (path or "/").encode("utf-8", "surrogateescape")


def decode_path(path: bytes) -> str:
    return path.decode("utf-8", "surrogateescape")


def file_path_of(h5_object: h5py.h5d.DatasetID | h5py.h5g.GroupID) -> str:
    """The path or URL of the file that holds an object. Behind an external link, it is not the file that was opened."""
    name = os.fsdecode(h5py.h5f.get_name(h5_object))
    url = _url_in_stream_name(name)
    return os.path.abspath(name) if url is None else url


def user_block_of(dataset: h5py.h5d.DatasetID) -> int:
    """How many bytes come before HDF5's own in the file that holds an array."""
    return h5py.h5i.get_file_id(dataset).get_create_plist().get_userblock()


def has_64_bit_addresses(dataset: h5py.h5d.DatasetID) -> bool:
    """Whether an array's file stores addresses and lengths in 8 bytes each, as is the default."""
    return h5py.h5i.get_file_id(dataset).get_create_plist().get_sizes() == (8, 8)


class _NamedStream(RemoteStream):
    """A stream whose `repr` holds its URL. h5py gives that to HDF5 as the name of the file."""

    def __init__(self, cache: MetadataCache, count: Count) -> None:
        super().__init__(cache, count)
        self._name = _NAME_PREFIX + quote(cache.file.path, safe="", errors="surrogateescape")

    def __repr__(self) -> str:
        return self._name


def _url_in_stream_name(name: str) -> str | None:
    """The URL of the file that HDF5 knows by this name, if that is a `_NamedStream`."""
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
