"""Local and remote files as Python file objects, for libraries such as h5py and `zipfile`."""

import io
import os
from typing import Any

from batchloom.storage.files import File
from batchloom.storage.metadata_cache import MetadataCache
from batchloom.storage.protocol import Count
from batchloom.storage.retries import is_transient, retry


class RetryingFile(io.FileIO):
    """A local file that is opened and read again after a transient error."""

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
            with self._file.open() as reopened:
                os.dup2(reopened.fileno(), self.fileno(), inheritable=False)
            self.seek(position)
            return io.FileIO.readinto(self, buffer)

        return retry(reopen_and_read, self._file.path, self._count)

    # FileIO's own `read` and `readall` would bypass `readinto`.

    def read(self, size: int | None = -1) -> bytes:
        return io.RawIOBase.read(self, -1 if size is None else size)

    def readall(self) -> bytes:
        return io.RawIOBase.readall(self)


class RandomAccessStream(io.RawIOBase):
    """A read-only, seekable file object of a known size. A subclass implements `bytes_at`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size
        self._position = 0

    def bytes_at(self, offset: int, size: int) -> bytes:
        """`size` bytes from `offset` on, or fewer at the end of the file."""
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        position = origins[whence] + offset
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
        remaining = max(0, self._size - self._position)
        return self.read(remaining) or b""


class RemoteStream(RandomAccessStream):
    """A remote file, read through a `MetadataCache`."""

    def __init__(self, cache: MetadataCache, count: Count) -> None:
        super().__init__(cache.file.size)
        self._cache: MetadataCache | None = cache
        self._count = count

    def bytes_at(self, offset: int, size: int) -> bytes:
        assert self._cache is not None
        return self._cache.read(offset, size, self._count)

    def close(self) -> None:
        self._cache = None  # a library may keep the closed stream, and must not keep the cache alive with it
        super().close()
