"""Keeping the result of a long scan on disk, for the other ranks of a node and for later runs.

An entry has two records: the versions of all files that the scan looked at, and its result. Its name stands for the
files and options that were asked for, and for the code that read them.
"""

import contextlib
import functools
import hashlib
import importlib.util
import io
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import h5py
import numpy as np

from batchloom.errors import DataError
from batchloom.formats.records import (
    NO_STAND_INS,
    StandIns,
    Unrecordable,
    pieces_of,
    read_pieces,
    value_of,
    write_pieces,
)
from batchloom.released import old_defaults
from batchloom.sizes import GIB, MIB
from batchloom.storage.disk_cache import DiskCache, cache_of
from batchloom.storage.files import File, SeenFiles, noting_files, unless_being_written
from batchloom.storage.handle import open_file_limit
from batchloom.storage.locations import is_folder
from batchloom.storage.locks import try_lock, unlock
from batchloom.storage.parallel import parallel_map_if_slow
from batchloom.storage.retries import OutOfAttempts
from batchloom.storage.settings import StorageSettings, current_settings
from batchloom.storage.urls import Url

Result = TypeVar("Result")

_LONG_SECONDS = 0.25
_USER_CACHE_BYTES = 2 * GIB  # about thirty million arrays
# So few files of so few bytes are scanned without a look at the cache.
_FEW_FILES = 16
_FEW_BYTES = 1 * MIB

_SECOND_NS = 10**9
_COARSEST_TICK_NS = 2 * _SECOND_NS  # of file systems whose times are whole seconds

_HEARTBEAT_SECONDS = 1
_STALLED_SECONDS = 20  # a process that scans and gives no sign of life for so long has been stopped
_HDF5_VARIABLES = ("HDF5_EXT_PREFIX", "HDF5_VDS_PREFIX", "HDF5_EXTFILE_PREFIX", "HDF5_PLUGIN_PATH")


def scanned_once(
    scan: Callable[[], Result],
    paths: Sequence[str],
    options: Any,
    stand_ins: StandIns = NO_STAND_INS,
    even_if_quick: bool = False,
) -> Result:
    """What `scan` gives, from the cache if it has that for these versions of the files.

    `options` are plain values, and must have all but the `paths` that shapes the result.
    """
    entry = _entry_for(paths, options)
    if entry is None:
        return scan()
    with contextlib.suppress(_Absent):
        return entry.load(stand_ins)
    with entry.turn_to_scan():
        with contextlib.suppress(_Absent):
            return entry.load(stand_ins)
        started = time.perf_counter()
        started_ns = time.time_ns()
        with noting_files() as seen:
            result = scan()
        is_long = even_if_quick or time.perf_counter() - started >= _LONG_SECONDS
        if is_long and seen.are_all and all(_shows_changes(file, started_ns) for file in seen.files.values()):
            entry.save(result, seen, stand_ins)
        return result


def _shows_changes(file: File, since_ns: int) -> bool:
    """Whether any change after that time gives the file another version."""
    if file.version:
        return True
    changed_ns = file.mtime_ns if sys.platform == "win32" else file.ctime_ns
    if changed_ns % _SECOND_NS:
        return True
    # A second change within one tick would leave the same time. And some mounts and images give 0 or 1 for any time.
    return _SECOND_NS < changed_ns < since_ns - _COARSEST_TICK_NS


def _user_cache_folder() -> str:
    home = os.path.expanduser("~")
    usual = {"darwin": os.path.join(home, "Library", "Caches"), "win32": os.environ.get("LOCALAPPDATA", "")}
    folders = (os.environ.get("XDG_CACHE_HOME", ""), usual.get(sys.platform, os.path.join(home, ".cache")))
    return next((os.path.join(folder, "batchloom") for folder in folders if os.path.isabs(folder)), "")


def _entry_for(paths: Sequence[str], options: Any) -> "_SavedScan | None":
    settings = current_settings()
    cache = cache_of(settings) or cache_of(StorageSettings({}, _user_cache_folder() or None, _USER_CACHE_BYTES))
    try:
        if cache is None or _are_few(paths):
            return None
        first = File.at(paths[0])
        return _SavedScan(cache, cache.path_of(first, _digest(paths, options), "index"), paths)
    except OutOfAttempts:  # the scan would only wait as long again
        raise
    except (Unrecordable, DataError, OSError):  # the scan reports what is wrong with a file
        return None


def _are_few(paths: Sequence[str]) -> bool:
    if len(paths) >= _FEW_FILES or any(parallel_map_if_slow(is_folder, paths)):
        return False
    return sum(File.at(path).size for path in paths) < _FEW_BYTES


def _digest(paths: Sequence[str], options: Any) -> str:
    places = [f"{path.address} {path.options}" if isinstance(path, Url) else path for path in paths]
    environment = [os.environ.get(name) for name in _HDF5_VARIABLES]
    settings = [old_defaults(), current_settings().cache_decoded, open_file_limit()]  # virtual arrays need descriptors
    record = io.BytesIO()
    write_pieces(record, pieces_of([_code_digest(), places, options, environment, settings]))
    return hashlib.blake2b(record.getbuffer(), digest_size=16).hexdigest()


@functools.cache
def _code_digest() -> bytes:
    """Any change to the package may change what a scan finds, also without a new version."""
    has_filters = importlib.util.find_spec("hdf5plugin") is not None
    state = hashlib.blake2b(repr([h5py.__version__, h5py.version.hdf5_version, np.__version__, has_filters]).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        state.update(path.read_bytes())
    return state.digest()


class _Absent(Exception):
    """There is no entry, or it is damaged or outdated."""


class _SavedScan:
    def __init__(self, cache: DiskCache, path: str, source_paths: Sequence[str]) -> None:
        self._cache = cache
        self._path = path
        self._source_paths = source_paths
        self._refused: tuple[int, int] | None = None  # the inode and time of an entry that was of no use

    def load(self, stand_ins: StandIns) -> Any:
        try:
            with open(self._path, "rb") as stream:
                status = os.fstat(stream.fileno())
                if self._refused == (status.st_ino, status.st_mtime_ns):
                    raise _Absent
                self._refused = status.st_ino, status.st_mtime_ns
                files = self._unchanged_files(*value_of(read_pieces(stream, status.st_size)))
                result = value_of(read_pieces(stream, status.st_size), files, stand_ins)
        except OutOfAttempts:
            raise
        except Exception as error:  # a damaged entry can fail in nearly any way
            raise _Absent from error
        with contextlib.suppress(OSError):
            os.utime(self._path)  # marks it as recently used
        return result

    def _unchanged_files(self, name: str, paths: list[str | int], versions: str, absent: list[str]) -> list[File]:
        places = [self._source_paths[path] if isinstance(path, int) else path for path in paths]
        files = parallel_map_if_slow(unless_being_written, places)
        if name != os.path.basename(self._path) or _versions_of(files) != versions:
            raise _Absent
        if any(parallel_map_if_slow(os.path.exists, absent)):
            raise _Absent
        return files

    def save(self, result: Any, seen: SeenFiles, stand_ins: StandIns) -> None:
        files = list(seen.files.values())
        numbers = {path: number for number, path in enumerate(self._source_paths)}  # a URL may hold secrets
        paths = [numbers.get(file.path, file.path) for file in files]
        try:
            versions = [os.path.basename(self._path), paths, _versions_of(files), sorted(seen.absent)]
            records = [pieces_of(versions), pieces_of(result, files, stand_ins)]
            size = sum(piece.nbytes for pieces in records for piece in pieces)
            self._cache.remove(self._path)
            if self._cache.reserve(size):
                with self._cache.writing(self._path, size) as temporary, open(temporary, "wb") as stream:
                    for pieces in records:
                        write_pieces(stream, pieces)
        except Unrecordable:
            pass
        except OSError as error:
            if current_settings().cache_dir is not None:  # nobody has asked for the user's folder
                self._cache.note_failure(error)

    @contextlib.contextmanager
    def turn_to_scan(self) -> Iterator[None]:
        """Keep others waiting, or else wait for the one that scans. If it saves nothing, all others go on at once."""
        path = f"{self._path}.lock"
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # without a lock, the work is only done twice
                descriptor = self._cache.open(path)
                stack.callback(os.close, descriptor)
                if try_lock(descriptor, 0, 1):
                    stack.enter_context(_holding(descriptor, path))
                else:
                    _wait_for_holder(descriptor)
            yield


def _versions_of(files: Sequence[File]) -> str:
    state = hashlib.blake2b()
    for file in files:
        state.update(f"{file.size} {file.mtime_ns} {file.ctime_ns} {file.inode} {file.version!a}".encode())
    return state.hexdigest()


@contextlib.contextmanager
def _holding(descriptor: int, path: str) -> Iterator[None]:
    """Give signs of life while a lock is held, and remove its file afterwards."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(path)

    thread = threading.Thread(target=beat, name="batchloom-scan", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with contextlib.suppress(OSError):
            os.unlink(path)
            os.rmdir(os.path.dirname(path))  # this fails unless nothing is saved there
        unlock(descriptor)


def _wait_for_holder(descriptor: int) -> None:
    last_sign = None
    deadline = 0.0
    while not try_lock(descriptor, 0, 1):
        sign = os.fstat(descriptor).st_mtime_ns
        if sign != last_sign:
            last_sign = sign
            deadline = time.monotonic() + _STALLED_SECONDS
        if time.monotonic() > deadline:
            return
        time.sleep(0.02)
    unlock(descriptor)
