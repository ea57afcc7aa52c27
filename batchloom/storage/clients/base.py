"""The interface of a client, and the client that serves any fsspec file system."""

import asyncio
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

from batchloom.storage.failures import PermanentFailure, Refusal, require_version
from batchloom.storage.protocol import FOLDER, UNKNOWN_FILE, Count, Entry, Found, Stat, count_nothing
from batchloom.storage.retries import TransientFailure
from batchloom.storage.urls import Url

NO_RANGES = "the server does not serve byte ranges. Use one that does, or copy the file to a disk"

counting: ContextVar[Count] = ContextVar("counting", default=count_nothing)

# The keys under which fsspec's file systems report the version of an object, the most reliable first.
_VERSION_KEYS = (
    "generation", "etag", "ETag", "md5Hash", "blob_id", "xet_hash", "sha", "mtime", "last_modified", "LastModified",
    "modify", "modificationTime", "CRC", "created",
)  # fmt: skip


class Client(ABC):
    """Makes requests to one host or bucket, on the event loop. Each method makes one attempt: remote.py retries."""

    in_flight = 128  # each takes a descriptor, and macOS gives a process 256
    lists_recursively = False

    def __init__(self) -> None:
        self.slots = asyncio.Semaphore(self.in_flight)
        self.not_before = 0.0  # on `time.monotonic`: the end of a pause that the store has asked for
        self.has_answered = False
        self.login: object | None = None  # stands for the current credentials
        self._logging_in = asyncio.Lock()

    async def log_in(self, url: Url) -> object:
        """Connect, unless another request has done so meanwhile."""
        async with self._logging_in:
            if self.login is None:
                await self.connect(url)
                self.login = object()
            return self.login

    @abstractmethod
    async def connect(self, url: Url) -> None:
        """Find the endpoint and the credentials, from the options and the environment as they are now."""

    def new_login_may_help(self, refusal: Refusal) -> bool:
        return False

    @abstractmethod
    async def stat(self, url: Url) -> Stat: ...

    @abstractmethod
    async def page(self, folder: Url, recursive: bool, token: str) -> tuple[list[Entry], str]:
        """Some entries of a folder, and the token for the next ones, which is empty at the start and the end."""

    @abstractmethod
    async def read(self, url: Url, start: int, out: memoryview, expected: Stat) -> None:
        """Fill `out` with the bytes from `start` on, which must be those of the `expected` version."""

    @abstractmethod
    async def read_object(self, url: Url, last: int | None) -> Found: ...

    async def read_after_stat(self, url: Url, last: int | None) -> Found:
        """`read_object` for a store that must be asked for the size first."""
        stat = await self.stat(url)
        out = memoryview(bytearray(stat.size if last is None else min(last, stat.size)))
        if len(out):
            await self.read(url, stat.size - len(out), out, stat)
        return out, stat


class FsspecClient(Client):
    """fsspec does not say which version of an object it has read, so each read takes a second request."""

    in_flight = 32

    async def connect(self, url: Url) -> None:
        self._threads = ThreadPoolExecutor(self.in_flight, "fsspec")

    async def stat(self, url: Url) -> Stat:
        details = await self._call(url, lambda file_system, path: file_system.info(path))
        if details["type"] == "directory":
            return FOLDER
        if details.get("size") is None:
            raise PermanentFailure("the store does not give its size. Copy the file to a disk")
        versions = (str(details[key]) for key in _VERSION_KEYS if details.get(key))
        return Stat(int(details["size"]), version=next(versions, ""))

    async def page(self, folder: Url, recursive: bool, token: str) -> tuple[list[Entry], str]:
        def children(file_system: Any, path: str) -> list[Entry]:
            # A listing may spell a version differently than `info` does, so its versions are not used.
            listed = {entry["name"].strip("/"): entry["type"] for entry in file_system.ls(path, detail=True)}
            listed.pop(path.strip("/"), None)  # some stores keep an empty object for the folder itself
            stats = {"directory": FOLDER}
            return [(posixpath.basename(name), stats.get(kind, UNKNOWN_FILE)) for name, kind in listed.items()]

        return await self._call(folder, children), ""

    async def read(self, url: Url, start: int, out: memoryview, expected: Stat) -> None:
        stop = start + len(out)
        data = await self._call(url, lambda file_system, path: file_system.cat_file(path, start=start, end=stop))
        require_version(expected, await self.stat(url))
        require_full(out, append_reply(data, out, filled=0))

    async def read_object(self, url: Url, last: int | None) -> Found:
        try:
            return await self.read_after_stat(url, last)
        except FileNotFoundError:
            return None

    async def _call(self, url: Url, function: Callable[[Any, str], Any]) -> Any:
        def call() -> Any:
            from fsspec.core import url_to_fs

            # fsspec caches file systems: one for each process, or for each thread if it cannot be shared.
            file_system, path = url_to_fs(url.address, **url.options)
            file_system.invalidate_cache()
            return function(file_system, path)

        counting.get()(requests=1)
        return await asyncio.get_running_loop().run_in_executor(self._threads, call)


def append_reply(data: bytes, out: memoryview, filled: int) -> int:
    """Copy the next part of a reply behind the `filled` bytes of `out`, and return how many are filled now."""
    stop = filled + len(data)
    if stop > len(out):
        raise PermanentFailure(NO_RANGES)
    out[filled:stop] = data
    return stop


def require_full(out: memoryview, filled: int) -> None:
    counting.get()(bytes_fetched=filled)
    if filled != len(out):
        raise TransientFailure(f"the reply has {filled} of {len(out)} bytes")
