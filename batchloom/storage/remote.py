"""The `Storage` behind URLs. Its requests run side by side on fsspec's event loop, and are retried here."""

import asyncio
import gc
import importlib
import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

from batchloom.errors import StorageUnavailable
from batchloom.lru import LRUCache
from batchloom.storage.clients.base import Client, FsspecClient, counting
from batchloom.storage.failures import AccessDenied, ObjectNotFound, Refusal, require_version, translate_error
from batchloom.storage.protocol import FOLDER, Count, Entry, Found, Kind, Range, Stat, count_nothing
from batchloom.storage.retries import TransientFailure, log, pause_after
from batchloom.storage.url_globs import glob_urls
from batchloom.storage.urls import Url, has_wildcard, protocol_of

Result = TypeVar("Result")
Request = tuple[Url, Callable[..., Awaitable[Result]], tuple[Any, ...]]  # called with a client, the URL and these

_REQUESTS_AT_A_TIME = 4096  # each takes a few KiB while it waits for its turn
# A store that has never answered is more likely misspelled than down, so it gets fewer attempts and less time.
_FIRST_CONTACT_ATTEMPTS = 3
_FIRST_CONTACT_SECONDS = 5
_LONGEST_THROTTLE_SECONDS = 600
_LOGGED_THROTTLE_SECONDS = 10

_OBJECTS_IN_FLIGHT = 100_000  # more than all requests hold at a time
_MAX_CLIENTS = 32  # beyond this, the least recently used is dropped
# By protocol. They are imported on first use, because their libraries are optional and slow to import.
_CLIENTS = {
    "http": "web.WebClient",
    "s3": "s3.S3Client",
    "gs": "gcs.GCSClient",
    "az": "azure.AzureClient",
    "hf": "hub.HubClient",
}
_VARIABLE_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_", "HF_")  # they fill in what options leave out


class RemoteStorage:
    def stat(self, path: Url, count: Count = count_nothing) -> Stat:
        """The answer is remembered in the `Url`, so that opening a file asks only once."""
        if path.info is None:
            (path.info,) = _run([(path, lambda client, url: client.stat(url), ())], count)
        return path.info

    def is_file(self, path: Url, count: Count = count_nothing) -> bool:
        try:
            return not self.stat(path, count).is_folder
        except (ObjectNotFound, AccessDenied):  # a login that may not list is refused access to an absent object
            return False

    def is_folder(self, path: Url) -> bool:
        return not has_wildcard(path) and self.stat(path).is_folder

    def kind_of(self, path: Url) -> Kind:
        return "folder" if path.info and path.info.is_folder else "file"

    def check(self, file: Any, count: Count) -> None:
        async def check(client: Client, url: Url) -> None:
            require_version(Stat(file.size, version=file.version), await client.stat(url))

        _run([(file.path, check, ())], count)

    def children(self, folder: Url) -> list[Url]:
        """Each has as much `info` as the listing gives."""
        children = []
        for name, stat in self.entries(folder, recursive=False):
            children.append(child := folder.child(name))
            child.info = stat if stat.size >= 0 else None
        return children

    def glob(self, pattern: Url) -> list[Url]:
        return glob_urls(pattern, self.children)

    def entries(self, folder: Url, recursive: bool) -> Iterator[Entry]:
        async def page_of(client: Client, url: Url, token: str) -> tuple[list[Entry], str, bool]:
            return *await client.page(url, recursive, token), recursive and not client.lists_recursively

        folders = set()
        pending = [("", "")]  # the pages to ask for: a subfolder, and where its last page ended
        while pending:
            requests = [(folder.child(prefix), page_of, (token,)) for prefix, token in pending]
            pages = zip(pending, _run(requests, count_nothing), strict=True)
            pending = []
            for (prefix, _), (entries, token, descends) in pages:
                pending += [(prefix, token)] if token else []
                for name, stat in entries:
                    name = prefix + name
                    if not stat.is_folder:
                        yield name, stat
                    elif descends:
                        pending.append((f"{name}/", ""))
                    parent = name if stat.is_folder else name.rpartition("/")[0]
                    while parent and parent not in folders:  # in a bucket, only the names below a folder show it
                        folders.add(parent)
                        yield parent, FOLDER
                        parent = parent.rpartition("/")[0]

    def read_ranges(self, ranges: Sequence[Range], count: Count) -> None:
        def read(client: Client, url: Url, part: Range) -> Awaitable[None]:
            return client.read(url, part.start, part.out, Stat(part.file.size, version=part.file.version))

        _run([(part.file.path, read, (part,)) for part in ranges], count)

    def read_objects(self, paths: Sequence[Url], last: int | None, count: Count) -> list[Found]:
        return _run([(path, lambda client, url: client.read_object(url, last), ()) for path in paths], count)


REMOTE = RemoteStorage()


def _run(requests: Sequence[Request[Result]], count: Count) -> list[Result]:
    """Wait for the results. The first error ends all requests."""
    results = []
    for first in range(0, len(requests), _REQUESTS_AT_A_TIME):
        results += _wait_for(_side_by_side(requests[first : first + _REQUESTS_AT_A_TIME], count))
    return results


def _wait_for(work: Any) -> Any:
    """Run a coroutine on the event loop. Ctrl-C cancels it, and leaves no lock held: see threads.py."""
    from fsspec.asyn import get_loop

    loop = get_loop()
    tasks: list[asyncio.Task[Any]] = []
    done: SimpleQueue[asyncio.Task[Any]] = SimpleQueue()

    def start() -> None:
        tasks.append(loop.create_task(work))
        tasks[0].add_done_callback(done.put)

    loop.call_soon_threadsafe(start)
    try:
        task = done.get()
    except BaseException:
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        raise
    tasks.clear()
    return task.result()


def wait_for_event_loop() -> None:
    """Return once the thread of the event loop has finished whatever it was doing."""
    if "fsspec.asyn" in sys.modules:
        _wait_for(asyncio.sleep(0))


async def _side_by_side(requests: Sequence[Request[Result]], count: Count) -> list[Result]:
    counting.set(count)
    if len(requests) == 1:
        return [await _with_retries(*requests[0])]
    with _fewer_collections:
        tasks = [asyncio.create_task(_with_retries(*request)) for request in requests]
        try:
            return await asyncio.gather(*tasks)
        except BaseException:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)  # so that none writes to a buffer after this
            raise


class _FewerCollections:
    """Raises the garbage collector's first threshold while requests are in flight. Used on the event loop.

    A request's objects go with it. But while it waits they would age into the oldest generation, and so set off
    collections of the whole process, which cost nearly as much as the requests.
    """

    def __init__(self) -> None:
        self._users = 0
        self._usual = 0

    def __enter__(self) -> None:
        self._users += 1
        if 0 < (threshold := gc.get_threshold()[0]) < _OBJECTS_IN_FLIGHT:
            self._usual = threshold
            gc.set_threshold(_OBJECTS_IN_FLIGHT)

    def __exit__(self, *exception: object) -> None:
        self._users -= 1
        if not self._users:
            self.reset()

    def reset(self) -> None:
        if self._usual and gc.get_threshold()[0] == _OBJECTS_IN_FLIGHT:
            gc.set_threshold(self._usual)
        self._users = self._usual = 0


async def _with_retries(url: Url, send: Callable[..., Awaitable[Result]], arguments: tuple[Any, ...]) -> Result:
    client = _clients.client_for(url)
    attempt = 0
    throttled_seconds = 0.0
    has_renewed = False
    async with client.slots:
        started = time.monotonic()
        while True:
            attempt += 1
            login = client.login
            try:
                login = login or await client.log_in(url)
                result = await send(client, url, *arguments)
            except Exception as error:
                refusal = error if isinstance(error, Refusal) else None
                is_early = attempt < _FIRST_CONTACT_ATTEMPTS and time.monotonic() - started <= _FIRST_CONTACT_SECONDS
                failure = translate_error(error, url, retry_connection=client.has_answered or is_early)
            else:
                client.has_answered = True
                return result

            # Outside the handler, no traceback shows the library's error and its secrets.
            if refusal and not has_renewed and client.new_login_may_help(refusal):
                has_renewed = True
                if client.login is login:  # or another request has renewed it already
                    client.login = None
            elif isinstance(failure, TransientFailure):
                if refusal and refusal.retry_after:
                    throttled_seconds += refusal.retry_after
                    _throttle(client, url, refusal.retry_after, throttled_seconds, failure)
                started = max(started, client.not_before)  # a pause that the store has asked for is no hanging
                await asyncio.sleep(pause_after(failure, url, attempt, started))
            else:
                raise failure
            counting.get()(retries=1)


def _throttle(client: Client, url: Url, seconds: float, in_all: float, failure: Exception) -> None:
    """Hold back all requests to a store for as long as it asks."""
    if in_all > _LONGEST_THROTTLE_SECONDS:
        cause = f"the store asks for a pause of {seconds:.0f} s ({failure})"
        raise StorageUnavailable(f"{url}: {cause}. Resume after that, and set `cache_dir`.", file=str(url))
    if seconds > _LOGGED_THROTTLE_SECONDS and client.not_before < time.monotonic():
        log.warning("%s asks for a pause of %.0f s (%s).", url.origin, seconds, failure)
    client.not_before = max(client.not_before, time.monotonic() + seconds)


class _ClientPool:
    """A client for each host or bucket and set of options, so that connections stay open. Used on the event loop."""

    def __init__(self) -> None:
        self._clients: LRUCache[Client] = LRUCache(_MAX_CLIENTS)
        self._by_settings: LRUCache[Client] = LRUCache(_MAX_CLIENTS)  # a short cut, for the files of one dataset
        self._parents: list[object] = []

    def client_for(self, url: Url) -> Client:
        return self._by_settings.get_or_create((_store_of(url), url.settings), lambda: self._shared_client(url))

    def _shared_client(self, url: Url) -> Client:
        variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLE_PREFIXES)}
        key = _Key([_store_of(url), url.settings.storage_options, variables])
        return self._clients.get_or_create(key, lambda: _new_client(url))

    def reset_after_fork(self) -> None:
        """A child must not use its parent's connections. Nor may it free them, which would close them."""
        self._parents += [self._clients, self._by_settings]
        self._clients = LRUCache(_MAX_CLIENTS)
        self._by_settings = LRUCache(_MAX_CLIENTS)

        # Up to 2025.3.0, fsspec would go on with the parent's event loop, whose thread a child does not have.
        asyn = sys.modules.get("fsspec.asyn")
        if asyn is not None:
            asyn.reset_lock()


def _store_of(url: Url) -> str:
    """The host or bucket. The name of an S3 access point goes on after a slash."""
    return url.origin if "://arn:" not in url else "/".join(url.split("/")[:4])


class _Key(list[Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self[0])  # the rest are dicts


def _new_client(url: Url) -> Client:
    if protocol_of(url) not in _CLIENTS or url.origin == "hf://buckets":
        return FsspecClient()
    if url.origin.endswith("://"):  # the libraries would take the first folder for the bucket
        raise StorageUnavailable(f"{url}: it names no bucket or host. Write one after `://`.", file=str(url))
    module, name = _CLIENTS[protocol_of(url)].split(".")
    try:
        return getattr(importlib.import_module(f"batchloom.storage.clients.{module}"), name)()
    except ImportError as error:
        raise translate_error(error, url, retry_connection=False) from None


_clients = _ClientPool()
_fewer_collections = _FewerCollections()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_clients.reset_after_fork)
    os.register_at_fork(after_in_child=_fewer_collections.reset)
