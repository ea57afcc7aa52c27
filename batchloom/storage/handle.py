"""`Handle`, an open local file that many threads read at once, and the limits on such files."""

import contextlib
import io
import mmap
import os
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from batchloom.kernel.tables import Bytes
from batchloom.ranges import Ints
from batchloom.storage.files import File, Unreadable

if TYPE_CHECKING:
    from batchloom.storage.store import Store

_PAGES_PROBED = 64  # how many random pages stand for a whole file in `in_page_cache`


def maps_allowed() -> bool:
    """Whether files may be memory-mapped. Users turn that off with BATCHLOOM_NO_MMAP."""
    return os.environ.get("BATCHLOOM_NO_MMAP", "") in ("", "0")


def open_file_limit() -> int | None:
    """How many files this process may open, if that is limited and known."""
    try:
        import resource
    except ImportError:  # Windows
        return None
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft_limit if soft_limit >= 0 else None


@dataclass(frozen=True, slots=True)
class MadeFile(File):
    """A file whose bytes are made when they are first needed, by the `provide` of its own kind of handle."""

    @property
    def is_partial(self) -> bool:
        """Whether some bytes may still be missing, as far as this process knows."""
        raise NotImplementedError

    def handle(self) -> "Handle":
        raise NotImplementedError


def handle_of(file: File) -> "Handle":
    return file.handle() if isinstance(file, MadeFile) else Handle(file)


class Handle:
    """An open local file. It closes with its last reference, so eviction never takes it from a reading thread."""

    # Defaults on the class, so that `__del__` also works after a failed `__init__`.
    _stream: io.FileIO | None = None
    _map: mmap.mmap | None = None

    def __init__(self, file: File) -> None:
        self.file = file
        self.size = file.size
        self._seek_lock = threading.Lock()
        self._stream = file.open()

    def fileno(self) -> int:
        return self._open_stream().fileno()

    def check(self) -> None:
        """Raise `Unreadable` if the file has changed."""
        self.file.check(self.fileno())

    def lacks_bytes(self) -> bool:
        """Whether `provide` may have anything to do."""
        return False

    def provide(self, offsets: Ints | int, sizes: Ints | int, store: "Store") -> None:
        """Call it before these ranges of bytes are read or touched in the map. Only a `MadeFile` may lack them."""

    def read_into(self, offset: int, out: Bytes) -> None:
        """Fill `out`, or raise `EOFError`."""
        filled = 0
        while filled < len(out):
            size = self._read_some(offset + filled, out[filled:].data)
            if size == 0:
                raise EOFError
            filled += size

    def write(self, offset: int, data: bytes | memoryview) -> None:
        """Only a `MadeFile` is open for this."""
        rest = memoryview(data)
        while len(rest):
            written = self._write_some(offset, rest)
            offset += written
            rest = rest[written:]

    def mapped(self) -> Bytes:
        """The whole file, read-only. Ask anew for each use: touching the map of a file that has shrunk is fatal."""
        self.check()
        if self._map is None:
            self._map = mmap.mmap(self.fileno(), self.size, access=mmap.ACCESS_READ)
        return np.frombuffer(self._map, np.uint8)

    def in_page_cache(self) -> bool:
        """Whether the file can be read without waiting for its storage, judged by a few of its pages."""
        if not (hasattr(os, "RWF_NOWAIT") and hasattr(os, "preadv")):
            return False
        # A file larger than memory could pass the probe too, since holes and fast disks never make a read wait.
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        if self.size > memory_bytes:
            return False
        if self.lacks_bytes():  # making or checking them brings them there, and a probe would leave small pages
            return True

        byte = bytearray(1)
        offsets = np.random.default_rng().integers(self.size, size=_PAGES_PROBED)
        try:
            for offset in offsets.tolist():
                os.preadv(self.fileno(), [byte], offset, os.RWF_NOWAIT)
        except OSError:  # the read would wait, or this file system cannot tell
            return False
        return True

    def close(self) -> None:
        if self._map is not None:
            with contextlib.suppress(BufferError):  # a view is still alive, and the map will close with it
                self._map.close()
        if self._stream is not None:
            self._stream.close()
        self._map = None
        self._stream = None

    __del__ = close

    def _open_stream(self) -> io.FileIO:
        if self._stream is None:
            raise Unreadable("the file was closed during the read")
        return self._stream

    def _read_some(self, offset: int, out: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.fileno(), [out], offset)
        with self._seek_lock:  # Windows
            stream = self._open_stream()
            stream.seek(offset)
            return stream.readinto(out) or 0

    def _write_some(self, offset: int, data: memoryview) -> int:
        if hasattr(os, "pwrite"):
            return os.pwrite(self.fileno(), data, offset)
        with self._seek_lock:
            stream = self._open_stream()
            stream.seek(offset)
            return stream.write(data) or 0
