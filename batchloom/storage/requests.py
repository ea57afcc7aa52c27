"""Requests to remote stores, with retries. Each function raises a `StorageUnavailable` if it fails for good.

Clients are reused, so that their connections stay open.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from batchloom.lru import LRUCache
from batchloom.storage.clients.base import FsspecClient
from batchloom.storage.failures import OBJECT_CHANGED, ObjectChanged, PermanentFailure, translate_error
from batchloom.storage.retries import Count, TransientFailure, count_nothing, retry
from batchloom.storage.urls import ObjectInfo, Url, is_web, scheme_of

Result = TypeVar("Result")

# A store that has never answered is more likely misspelled than down, so it gets fewer attempts and less time.
_FIRST_CONTACT_ATTEMPTS = 3
_FIRST_CONTACT_SECONDS = 5

_origins_reached: set[str] = set()

_MAX_CLIENTS = 16  # beyond this, the least recently used is dropped
_AWS_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE", "AWS_ENDPOINT_URL")


def info(url: Url, count: Count = count_nothing) -> ObjectInfo:
    """Ask the store for the current size and version of an object."""
    return _request(url, lambda client: client.info(url), count)


def cached_info(url: Url) -> ObjectInfo:
    """Like `info`, but the answer is remembered in `url`, so that opening a file asks only once."""
    if url.info is None:
        url.info = info(url)
    return url.info


def children(url: Url) -> dict[str, ObjectInfo | None]:
    """The entries of a folder, by name. None stands for a file whose size and version the listing lacks."""
    return _request(url, lambda client: client.children(url), count_nothing)


def read_into(url: Url, start: int, out: memoryview, expected: ObjectInfo, count: Count) -> None:
    """Fill all of `out` with the bytes from `start` on. It is an error if the object is not the `expected` version."""

    def read(client: FsspecClient) -> None:
        filled, actual = client.read(url, start, out, expected)
        count(bytes_fetched=filled)
        if actual != expected:
            raise PermanentFailure(OBJECT_CHANGED)
        if filled != len(out):
            raise TransientFailure(f"the reply has {filled} of {len(out)} bytes")

    _request(url, read, count)


def check_unchanged(url: Url, expected: ObjectInfo, count: Count = count_nothing) -> None:
    if info(url, count) != expected:
        raise ObjectChanged(f"{url}: {OBJECT_CHANGED}.", file=str(url))


def _request(url: Url, send: Callable[[FsspecClient], Result], count: Count) -> Result:
    """Call `send` with the client for `url`, and again after each transient failure."""
    started = time.monotonic()
    attempts = 0

    def is_connection_worth_retrying() -> bool:
        if url.origin in _origins_reached:
            return True
        return attempts < _FIRST_CONTACT_ATTEMPTS and time.monotonic() - started <= _FIRST_CONTACT_SECONDS

    def attempt() -> Result:
        nonlocal attempts
        attempts += 1
        count(requests=1)
        try:
            result = send(_clients.client_for(url))
        except Exception as error:
            failure = translate_error(error, url, is_connection_worth_retrying())
        else:
            _origins_reached.add(url.origin)
            return result
        raise failure  # outside the handler, so that no traceback shows the library's error and its secrets

    return retry(attempt, url, count)


class _ClientKey(NamedTuple):
    """Everything that a client is built from."""

    scheme: str
    storage_options: Mapping[str, Any]
    names_a_version: bool
    aws_environment: list[str | None]  # s3fs takes from the environment what the options leave out

    @classmethod
    def of(cls, url: Url) -> "_ClientKey":
        aws_environment = [os.environ.get(name) for name in _AWS_VARIABLES] if url.startswith("s3") else []
        return cls(scheme_of(url), url.settings.storage_options, "?versionId=" in url.address, aws_environment)

    def __hash__(self) -> int:
        return hash(self.scheme)  # the options are a dict


class _ClientPool:
    """One client for each protocol and set of options. Safe from any thread."""

    def __init__(self) -> None:
        self._clients: LRUCache[FsspecClient] = LRUCache(_MAX_CLIENTS)
        self._parents_clients: list[object] = []
        self._lock = threading.Lock()

    def client_for(self, url: Url) -> FsspecClient:
        with self._lock:  # or each thread would make a first client of its own
            return self._clients.get_or_create(_ClientKey.of(url), lambda: _new_client(url))

    def reset_after_fork(self) -> None:
        """A child must not use its parent's connections. Nor may it free them, which would close them."""
        self._parents_clients.append(self._clients)
        self._clients = LRUCache(_MAX_CLIENTS)
        self._lock = threading.Lock()

        # Up to 2025.3.0, fsspec would go on with the parent's event loop, whose thread a child does not have.
        asyn = sys.modules.get("fsspec.asyn")
        if asyn is not None:
            asyn.reset_lock()


def _new_client(url: Url) -> FsspecClient:
    # The clients are imported here because their libraries are optional, and slow to import.
    if is_web(url):
        from batchloom.storage.clients.web import WebClient

        return WebClient(url)
    if scheme_of(url) in ("s3", "s3a"):
        from batchloom.storage.clients.s3 import S3Client

        return S3Client(url)
    return FsspecClient(url)


def wait_for_event_loop() -> None:
    """Return once the thread of fsspec's event loop has finished whatever it was doing."""
    asyn = sys.modules.get("fsspec.asyn")
    if asyn is not None:
        asyn.sync(asyn.get_loop(), _do_nothing)


async def _do_nothing() -> None:
    pass


_clients = _ClientPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_clients.reset_after_fork)
