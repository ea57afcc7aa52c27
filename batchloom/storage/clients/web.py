"""The client for HTTP and HTTPS, through aiohttp."""

import contextlib
from collections.abc import AsyncIterator
from html.parser import HTMLParser
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import aiohttp
import yarl
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem

from batchloom.sizes import MIB
from batchloom.storage.clients.base import NO_RANGES, FsspecClient, append_reply, size_from_content_range
from batchloom.storage.failures import HTTPStatusError, PermanentFailure
from batchloom.storage.urls import FOLDER, ObjectInfo, Url, split_query

_SESSION_OPTIONS = {
    "timeout": aiohttp.ClientTimeout(sock_connect=10, sock_read=30),  # aiohttp's default is five minutes
    "read_bufsize": 1 * MIB,  # with less, aiohttp pauses and resumes the socket after each read
}
_NO_LISTING_STATUSES = (
    HTTPStatus.FORBIDDEN,
    HTTPStatus.NOT_FOUND,
    HTTPStatus.METHOD_NOT_ALLOWED,
    HTTPStatus.NOT_IMPLEMENTED,
)


class WebClient(FsspecClient):
    """Uses fsspec's session, but makes its own requests.

    fsspec's calls would accept a whole file in reply to a range, and report a refused login as a missing file.
    """

    def __init__(self, url: Url) -> None:
        options = url.options
        options["client_kwargs"] = _SESSION_OPTIONS | dict(options.get("client_kwargs") or {})
        options["skip_instance_cache"] = True
        self._fs = HTTPFileSystem(**options)

    def info(self, url: Url) -> ObjectInfo:
        return sync(self._fs.loop, self._info, url)

    def read(self, url: Url, start: int, out: memoryview, expected: ObjectInfo) -> tuple[int, ObjectInfo]:
        return sync(self._fs.loop, self._read, url, start, out, expected)

    def children(self, url: Url) -> dict[str, ObjectInfo | None]:
        folder = url if url.endswith("/") else url.appended("/")
        address, html = sync(self._fs.loop, self._index_page, folder)
        return _children_in_page(address, html)

    async def _info(self, url: Url) -> ObjectInfo:
        # Not HEAD: a signed URL allows only GET, and this shows at once whether ranges are served.
        async with self._get_range(url, 0, 1) as reply:
            if reply.ok and reply.content_type == "text/html" and reply.url.path.endswith("/"):
                return FOLDER
            info = _info_from_reply(reply, 0)
            await reply.read()  # so that the connection can be used again
            return info

    async def _read(self, url: Url, start: int, out: memoryview, expected: ObjectInfo) -> tuple[int, ObjectInfo]:
        stop = start + len(out)
        async with self._get_range(url, start, stop) as reply:
            asked_for_all = start == 0 and stop == reply.content_length
            if reply.status == HTTPStatus.OK and asked_for_all:
                actual = ObjectInfo(stop, _version_of(reply))
            else:
                actual = _info_from_reply(reply, start)
            if actual != expected:
                return 0, actual

            filled = 0
            async for data, _ in reply.content.iter_chunks():  # any other way of reading copies the bytes again
                filled = append_reply(data, out, filled)
            return filled, actual

    async def _index_page(self, folder: Url) -> tuple[str, str]:
        """The address of a folder's page after any redirects, and its HTML."""
        async with self._get(folder, {}) as reply:
            if reply.status in _NO_LISTING_STATUSES or (reply.ok and reply.content_type != "text/html"):
                raise PermanentFailure("the server does not list it. Name the files, or a list file that does")
            if not reply.ok:
                raise HTTPStatusError(reply.status)
            return str(reply.url), await reply.text(errors="replace")

    def _get_range(self, url: Url, start: int, stop: int) -> Any:
        return self._get(url, {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"})

    @contextlib.asynccontextmanager
    async def _get(self, url: Url, headers: dict[str, str]) -> AsyncIterator[Any]:
        options = dict(self._fs.kwargs)
        options["headers"] = dict(options.get("headers") or {}) | headers

        # A signed URL is valid only as it is spelled, so yarl must not quote it again.
        _, query = split_query(url.address)
        target = yarl.URL(url.address, encoded="%" in query or self._fs.encoded)

        session = await self._fs.set_session()
        async with session.get(target, **options) as reply:
            yield reply


def _info_from_reply(reply: Any, start: int) -> ObjectInfo:
    """The object's size and version, from the reply to a request for a range that begins at `start`."""
    is_empty = reply.status == HTTPStatus.OK and reply.content_length == 0
    if is_empty or reply.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
        return ObjectInfo(0, _version_of(reply))  # the object is empty, or shorter than it was
    if not reply.ok:
        raise HTTPStatusError(reply.status)
    if reply.status != HTTPStatus.PARTIAL_CONTENT:
        raise PermanentFailure(NO_RANGES)
    if reply.headers.get("Content-Encoding", "identity") != "identity":
        raise PermanentFailure(
            "the server compresses it, so that ranges mean nothing. Serve it without Content-Encoding"
        )
    size = size_from_content_range(reply.headers.get("Content-Range"), start)
    return ObjectInfo(size, _version_of(reply))


def _version_of(reply: Any) -> str:
    return reply.headers.get("ETag") or reply.headers.get("Last-Modified", "")


def _children_in_page(address: str, html: str) -> dict[str, ObjectInfo | None]:
    """The files and folders that an index page links to, if they lie directly in the page's own folder."""
    parser = _LinkParser()
    parser.feed(html)
    page = urlsplit(address)
    page_folder = unquote(page.path).rstrip("/")

    children: dict[str, ObjectInfo | None] = {}
    for target in parser.targets:
        link = urlsplit(urljoin(address, target))
        link_folder, _, name = unquote(link.path).rstrip("/").rpartition("/")
        if name and link.netloc == page.netloc and link_folder == page_folder:
            children[name] = FOLDER if link.path.endswith("/") else None
    return children


class _LinkParser(HTMLParser):
    """Collects the `href` of every link in a page."""

    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.targets += [value for name, value in attrs if name == "href" and value]
