"""Asking a remote store: the right client, retries, and errors that give the remedy and no secret."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from batchloom.errors import StorageUnavailable
from batchloom.io.clients.base import Client, Info, Refused
from batchloom.io.retries import Count, Transient, count_nothing, is_transient, retried
from batchloom.io.urls import Url, is_web, scheme_of

Result = TypeVar("Result")

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}
_PASSING_STATUSES = frozenset({408, 429, *range(500, 600)}) - {501, 505}
# By name, since each of these libraries may be absent: aiohttp, botocore, fsspec and the built-in ones.
_PASSING_TYPES = frozenset(
    {"ClientConnectionError", "ClientPayloadError", "HTTPClientError", "IncompleteReadError", "IncompleteRead"}
    | {"ResponseParserError", "ConnectionError", "TimeoutError"}
)
_NO_CONNECTION_TYPES = frozenset({"ClientConnectorError", "EndpointConnectionError", "ConnectionRefusedError"})
_NO_CONNECTION_TYPES |= {"ConnectionTimeoutError", "ConnectTimeoutError"}
_NO_LOGIN_TYPES = frozenset({"PermissionError", "NoCredentialsError", "PartialCredentialsError"})
_FIRST_CONTACT_ATTEMPTS = 3  # a store that has never answered is more likely misspelled than down
_FIRST_CONTACT_SECONDS = 5
_MOST_CLIENTS = 16
_CHANGED = "the object was changed or replaced after it was opened. Leave objects alone during a run"


class Missing(StorageUnavailable):
    """There is no such object."""


class Changed(StorageUnavailable):
    """The object is no longer the one that was opened."""


class Denied(StorageUnavailable):
    """The store refuses the login."""


def info(url: Url, count: Count = count_nothing) -> Info:
    return _ask(url, lambda client: client.info(url), count)


def children(url: Url) -> dict[str, Info | None]:
    return _ask(url, lambda client: client.children(url), count_nothing)


def read_into(url: Url, start: int, out: memoryview, expected: Info, count: Count) -> None:
    """Exactly these bytes of exactly this version."""

    def attempt(client: Client) -> None:
        filled, found = client.read(url, start, out, expected)
        count(bytes_fetched=filled)
        if found != expected:
            raise Refused(_CHANGED)
        if filled != len(out):
            raise Transient(f"the reply has {filled} of {len(out)} bytes")

    _ask(url, attempt, count)


def check_unchanged(url: Url, expected: Info, count: Count = count_nothing) -> None:
    if info(url, count) != expected:
        raise Changed(f"{url}: {_CHANGED}.", file=str(url))


def _ask(url: Url, question: Callable[[Client], Result], count: Count) -> Result:
    started = time.monotonic()
    attempts = 0

    def attempt() -> Result:
        nonlocal attempts
        attempts += 1
        count(requests=1)
        try:
            result = question(_clients.for_url(url))
        except Exception as error:
            tried_enough = attempts >= _FIRST_CONTACT_ATTEMPTS or time.monotonic() - started > _FIRST_CONTACT_SECONDS
            failure = _explained(error, url, patient=url.origin in _clients.reached or not tried_enough)
        else:
            _clients.reached.add(url.origin)
            return result
        raise failure  # outside the handler, so that no traceback shows the library's error and its secrets

    return retried(attempt, url, count)


def _explained(error: Exception, url: Url, patient: bool) -> Exception:
    types = {kind.__name__ for kind in type(error).__mro__}
    status = next(filter(None, map(_status_of, _with_causes(error))), None)
    detail = f"HTTP status {status}" if status else url.scrubbed(f"{type(error).__name__}: {error}")[:300]

    def final(cause: str, kind: type[StorageUnavailable] = StorageUnavailable) -> StorageUnavailable:
        return kind(f"{url}: {cause}.", file=str(url))

    if isinstance(error, Transient):
        return Transient(str(error))
    if isinstance(error, Refused):
        return final(str(error))
    if isinstance(error, ImportError):
        return final(_how_to_install(url, detail))
    if isinstance(error, NotImplementedError):
        return final("this store cannot list folders or read ranges. Name the files, or copy them to a disk")
    if status == 404 or isinstance(error, FileNotFoundError):
        return final("there is no such object. Check the URL", Missing)
    if status in (401, 403) or types & _NO_LOGIN_TYPES:
        remedy = "Check the credentials, in `storage_options` or the environment, and that none has expired"
        return final(f"access is refused ({detail}). {remedy}", Denied)
    if status == 416:
        return final(_CHANGED)
    if any("SSL" in name or "Certificate" in name for name in types) or (types & _NO_CONNECTION_TYPES and not patient):
        return final(f"the store cannot be reached ({detail}). Check the URL, the endpoint and the network")
    # botocore has a timeout on the store's side as status 400.
    passing = status in _PASSING_STATUSES or "RequestTimeout" in str(error.__cause__)
    if passing or (status is None and (types & _PASSING_TYPES or is_transient(error))):
        return Transient(detail)
    return final(f"it cannot be read ({detail}). Check the URL and `storage_options`")


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status_of(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    codes = [getattr(error, name, None) for name in ("status", "status_code")] + [vars(error).get("code")]
    codes.append(getattr(response, "status_code", None))
    return next((code for code in codes if isinstance(code, int) and 400 <= code < 600), None)


def _how_to_install(url: Url, detail: str) -> str:
    scheme = scheme_of(url)
    if scheme not in _EXTRAS:
        return f"fsspec lacks a package for it ({detail})"
    extra = _EXTRAS[scheme]
    package = {"s3": "s3fs", "gcs": "gcsfs", "http": "aiohttp"}[extra]
    return f"reading {scheme}:// needs batchloom's `{extra}` extra. Run `pip install {package}`"


class _Clients:
    """The clients of this process. They keep their connections open, which a forked child must not use."""

    def __init__(self) -> None:
        self.reached: set[str] = set()
        self._inherited: list[object] = []
        self._kept: list[tuple[object, Client]] = []
        self._lock = threading.Lock()

    def start_afresh(self) -> None:
        self._inherited.append(self._kept)  # to drop them would close the parent's connections
        self._kept = []
        self._lock = threading.Lock()

    def for_url(self, url: Url) -> Client:
        # s3fs takes what the options leave out from the environment.
        key = scheme_of(url), url.settings.storage_options, "?versionId=" in url.address, _aws_environment(url)
        with self._lock:
            for known, client in self._kept:
                if known == key:
                    return client
            client = _client_class(url)(url)
            self._kept = [(key, client), *self._kept[: _MOST_CLIENTS - 1]]
            return client


def _aws_environment(url: Url) -> list[str | None]:
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE", "AWS_ENDPOINT_URL")
    return [os.environ.get(name) for name in names] if url.startswith("s3") else []


def _client_class(url: Url) -> type[Client]:
    """They are imported here because their libraries are optional, and slow to import."""
    if is_web(url):
        from batchloom.io.clients.web import WebClient

        return WebClient
    if scheme_of(url) in ("s3", "s3a"):
        from batchloom.io.clients.s3 import S3Client

        return S3Client
    return Client


def wait_for_event_loop() -> None:
    """Return once fsspec's thread has finished whatever it was doing."""
    asyn = sys.modules.get("fsspec.asyn")
    if asyn is not None:
        asyn.sync(asyn.get_loop(), _nothing)


async def _nothing() -> None:
    pass


_clients = _Clients()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_clients.start_afresh)
