"""Files as streams, for libraries that read metadata in many small steps."""

import io
import os
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from batchloom.io.fetching import Fetcher, fetch_piece, join, pieces_of
from batchloom.io.files import File, RemoteFile
from batchloom.io.retries import Count, is_transient, retried
from batchloom.ranges import ints
from batchloom.sizes import KIB, MIB

_BLOCK_BYTES = 4 * KIB
_MOST_KEPT_BYTES = 256 * MIB  # room for the index of two million chunks
_STREAM_KEEPS_BYTES = 2 * MIB
_MOST_AHEAD_AT_FIRST = 32 * KIB
_MOST_AHEAD = 1 * MIB
_FILE_SHARE = 32  # a small file's metadata should not cost a second copy of its data
_MISSES_TO_DOUBLE = 8  # metadata that is spread all over the file is better fetched in few, large steps
LARGE_READ_BYTES = 256 * KIB  # this is data, so it is not kept


class PatientFile(io.FileIO):
    """A local file whose reads are tried again after a transient error."""

    def __init__(self, file: File, count: Count) -> None:
        file.check()
        super().__init__(file.path)
        self._file = file
        self._count = count

    def readinto(self, buffer: Any) -> int | None:
        try:
            return super().readinto(buffer)
        except OSError as error:
            if not is_transient(error):
                raise
        self._count(retries=1)
        position = self.tell()

        def reopen_and_read() -> int | None:
            with self._file.open() as fresh:
                os.dup2(fresh.fileno(), self.fileno(), inheritable=False)
            self.seek(position)
            return io.FileIO.readinto(self, buffer)

        return retried(reopen_and_read, self._file.path, self._count)

    def readall(self) -> bytes:
        return io.RawIOBase.readall(self)

    def read(self, size: int | None = -1) -> bytes:
        return io.RawIOBase.read(self, -1 if size is None else size)


class Blocks:
    """The parts of a remote file that were fetched for its metadata. Safe from any thread."""

    def __init__(self, file: RemoteFile, most_bytes: int = _MOST_KEPT_BYTES) -> None:
        self.file = file
        self._most_blocks = most_bytes // _BLOCK_BYTES
        self._blocks: dict[int, bytes] = {}
        self._misses = 0
        self._last_fetched = range(0)

    def _numbers(self, offset: int, size: int) -> range:
        return range(offset // _BLOCK_BYTES, -(-min(self.file.size, offset + size) // _BLOCK_BYTES))

    def has(self, offset: int, size: int) -> bool:
        return all(number in self._blocks for number in self._numbers(offset, size))

    def read(self, offset: int, size: int, count: Count) -> bytes:
        """Up to `size` bytes. Any request is made by the calling thread, which may hold h5py's lock."""
        size = min(size, self.file.size - offset)
        if size <= 0:
            return b""
        if size >= LARGE_READ_BYTES and not self.has(offset, size):
            return self._fetch(offset, size, count)
        if len(self._blocks) > self._most_blocks:
            self._blocks = {}
            self._misses = 0
        blocks = self._blocks
        numbers = self._numbers(offset, size)
        absent = [number for number in numbers if number not in blocks]
        if absent:
            self._misses += 1
            start = absent[0] * _BLOCK_BYTES
            ahead = self.ahead
            if absent[0] == self._last_fetched.stop:  # a library that streams will go on
                ahead = max(ahead, min(_MOST_AHEAD, 2 * len(self._last_fetched) * _BLOCK_BYTES))
            wanted = self._numbers(start, max(offset + size - start, ahead))
            stop = next((number for number in wanted if number > absent[-1] and number in blocks), wanted.stop)
            self._last_fetched = range(absent[0], stop)
            _keep(blocks, start, self._fetch(start, min(self.file.size, stop * _BLOCK_BYTES) - start, count))
        return b"".join(blocks[number] for number in numbers)[offset % _BLOCK_BYTES :][:size]

    @property
    def ahead(self) -> int:
        """How much to fetch at a miss."""
        at_first = min(_MOST_AHEAD_AT_FIRST, self.file.size // _FILE_SHARE)
        if len(self._blocks) * _BLOCK_BYTES > self.file.size // 4:
            return at_first
        return min(_MOST_AHEAD, at_first << self._misses // _MISSES_TO_DOUBLE)

    def _fetch(self, offset: int, size: int, count: Count) -> bytes:
        data = np.empty(size, np.uint8)
        for piece in pieces_of(self.file, offset, data):
            fetch_piece(piece, count)
        return data.tobytes()

    def load(self, ranges: Iterable[tuple[int, int]], fetcher: Fetcher) -> None:
        """Fetch these offsets and sizes side by side."""
        wanted = {number for offset, size in ranges for number in self._numbers(offset, size)}
        offsets = ints(sorted(wanted - self._blocks.keys())) * _BLOCK_BYTES
        if not len(offsets):
            return
        joined = join(np.zeros_like(offsets), offsets, np.minimum(_BLOCK_BYTES, self.file.size - offsets))
        stretches = np.split(fetcher.fetch([self.file], joined), np.cumsum(joined.sizes)[:-1])
        for start, data in zip(joined.starts.tolist(), stretches, strict=True):
            _keep(self._blocks, start, data.tobytes())


def _keep(blocks: dict[int, bytes], start: int, data: bytes) -> None:
    for at in range(0, len(data), _BLOCK_BYTES):
        blocks[(start + at) // _BLOCK_BYTES] = data[at : at + _BLOCK_BYTES]


_shared: weakref.WeakValueDictionary[File, Blocks] = weakref.WeakValueDictionary()
_sharing = threading.Lock()


def shared_blocks(file: RemoteFile) -> Blocks:
    """The same for all who open a file at one time. They are freed when the last lets go."""
    with _sharing:
        return _shared.setdefault(file, Blocks(file))


def blocks_for_stream(file: RemoteFile) -> Blocks:
    """The shared ones while the file is being opened. Later a library streams its data, and little is worth keeping."""
    return _shared.get(file) or Blocks(file, _STREAM_KEEPS_BYTES)


class Stream(io.RawIOBase):
    """A read-only file of a known size. Subclasses give the bytes."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size
        self._position = 0

    def bytes_at(self, offset: int, size: int) -> bytes:
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("a seek to before the start of the file")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        data = self.bytes_at(self._position, len(out))
        out[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""


class RemoteStream(Stream):
    def __init__(self, blocks: Blocks, count: Count) -> None:
        super().__init__(blocks.file.size)
        self._blocks: Blocks | None = blocks
        self._count = count

    def bytes_at(self, offset: int, size: int) -> bytes:
        assert self._blocks is not None
        return self._blocks.read(offset, size, self._count)

    def close(self) -> None:
        self._blocks = None
        super().close()
