"""Requests to remote stores, with retries. Each function raises a `StorageUnavailable` if it fails for good."""

import time
from collections.abc import Callable
from typing import TypeVar

from batchloom.storage.clients.base import FsspecClient
from batchloom.storage.clients.pool import clients
from batchloom.storage.failures import OBJECT_CHANGED, ObjectChanged, PermanentFailure, translate_error
from batchloom.storage.retries import Count, TransientFailure, count_nothing, retry
from batchloom.storage.urls import ObjectInfo, Url

Result = TypeVar("Result")

# A store that has never answered is more likely misspelled than down, so it gets fewer attempts and less time.
_FIRST_CONTACT_ATTEMPTS = 3
_FIRST_CONTACT_SECONDS = 5

_origins_reached: set[str] = set()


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
            result = send(clients.client_for(url))
        except Exception as error:
            failure = translate_error(error, url, is_connection_worth_retrying())
        else:
            _origins_reached.add(url.origin)
            return result
        raise failure  # outside the handler, so that no traceback shows the library's error and its secrets

    return retry(attempt, url, count)
