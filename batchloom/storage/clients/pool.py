"""The clients of this process, which are reused so that their connections stay open."""

import os
import sys
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from batchloom.storage.clients.base import FsspecClient
from batchloom.storage.urls import Url, is_web, scheme_of

_MAX_CLIENTS = 16  # beyond this, the oldest client is dropped
_AWS_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE", "AWS_ENDPOINT_URL")


class _ClientKey(NamedTuple):
    """Everything that a client is built from. It cannot be hashed, since the options are a dict."""

    scheme: str
    storage_options: Mapping[str, Any]
    names_a_version: bool
    aws_environment: list[str | None]  # s3fs takes from the environment what the options leave out

    @classmethod
    def of(cls, url: Url) -> "_ClientKey":
        aws_environment = [os.environ.get(name) for name in _AWS_VARIABLES] if url.startswith("s3") else []
        return cls(scheme_of(url), url.settings.storage_options, "?versionId=" in url.address, aws_environment)


class _ClientPool:
    """One client for each protocol and set of options. Safe from any thread."""

    def __init__(self) -> None:
        self._clients: list[tuple[_ClientKey, FsspecClient]] = []  # the newest first
        self._parents_clients: list[object] = []
        self._lock = threading.Lock()

    def client_for(self, url: Url) -> FsspecClient:
        wanted = _ClientKey.of(url)
        with self._lock:
            for key, client in self._clients:
                if key == wanted:
                    return client
            client = _new_client(url)
            self._clients.insert(0, (wanted, client))
            del self._clients[_MAX_CLIENTS:]
            return client

    def reset_after_fork(self) -> None:
        """A child must not use its parent's connections. Nor may it free them, which would close them."""
        self._parents_clients.append(self._clients)
        self._clients = []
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


clients = _ClientPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=clients.reset_after_fork)
