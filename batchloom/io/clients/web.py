"""HTTP. fsspec's own calls would take a whole file for a range, and a refused login for a missing file."""

import contextlib
from collections.abc import AsyncIterator
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import aiohttp
import yarl
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem

from batchloom.io.clients.base import FOLDER, NO_RANGES, Client, Info, Refused, Status, place, size_in
from batchloom.io.urls import Url, split_query
from batchloom.sizes import MIB

_CLIENT_OPTIONS = {
    "timeout": aiohttp.ClientTimeout(sock_connect=10, sock_read=30),  # aiohttp's own is five minutes
    "read_bufsize": 1 * MIB,  # with less, it pauses and resumes the socket after each read
}
_PARTIAL_CONTENT = 206
_OUT_OF_RANGE = 416
_CANNOT_LIST = "the server does not list it. Name the files, or a list file that does"


class WebClient(Client):
    def __init__(self, url: Url) -> None:
        options = url.options
        options["client_kwargs"] = _CLIENT_OPTIONS | dict(options.get("client_kwargs") or {})
        self._fs = HTTPFileSystem(**options | {"skip_instance_cache": True})

    def info(self, url: Url) -> Info:
        return sync(self._fs.loop, self._info, url)

    def read(self, url: Url, start: int, out: memoryview, expected: Info) -> tuple[int, Info]:
        return sync(self._fs.loop, self._read, url, start, out, expected)

    def children(self, url: Url) -> dict[str, Info | None]:
        folder = url if url.endswith("/") else url.appended("/")
        address, page = sync(self._fs.loop, self._page, folder)
        links = _Links()
        links.feed(page)
        here = urlsplit(address)
        found: dict[str, Info | None] = {}
        for link in (urlsplit(urljoin(address, target)) for target in links.targets):
            folder_path, _, name = unquote(link.path).rstrip("/").rpartition("/")
            if link.netloc == here.netloc and name and folder_path == unquote(here.path).rstrip("/"):
                found[name] = FOLDER if link.path.endswith("/") else None
        return found

    @contextlib.asynccontextmanager
    async def _get(self, url: Url, headers: dict[str, str]) -> AsyncIterator[Any]:
        options = dict(self._fs.kwargs)
        options["headers"] = dict(options.get("headers") or {}) | headers
        session = await self._fs.set_session()
        # A signed URL is good only as it is spelled.
        signed = "%" in split_query(url.address)[1]
        target = yarl.URL(url.address, encoded=signed or self._fs.encoded)
        async with session.get(target, **options) as reply:
            yield reply

    def _get_range(self, url: Url, start: int, stop: int) -> Any:
        return self._get(url, {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"})

    async def _info(self, url: Url) -> Info:
        # Not HEAD: a signed URL allows only GET, and this shows at once whether ranges are served.
        async with self._get_range(url, 0, 1) as reply:
            if reply.ok and reply.content_type == "text/html" and reply.url.path.endswith("/"):
                return FOLDER
            found = _info_of(reply, 0)
            await reply.read()  # so that the connection can be used again
            return found

    async def _read(self, url: Url, start: int, out: memoryview, expected: Info) -> tuple[int, Info]:
        stop = start + len(out)
        async with self._get_range(url, start, stop) as reply:
            if reply.status == 200 and (start, stop) == (0, reply.content_length):  # all of it was asked for
                found = Info(stop, _version_of(reply))
            else:
                found = _info_of(reply, start)
            filled = 0
            if found == expected:
                async for data, _ in reply.content.iter_chunks():  # as they came: any other way copies them again
                    filled = place(data, out, filled)
            return filled, found

    async def _page(self, url: Url) -> tuple[str, str]:
        async with self._get(url, {}) as reply:
            if reply.status in (403, 404, 405, 501) or (reply.ok and reply.content_type != "text/html"):
                raise Refused(_CANNOT_LIST)
            if not reply.ok:
                raise Status(reply.status)
            return str(reply.url), await reply.text(errors="replace")


def _info_of(reply: Any, start: int) -> Info:
    if reply.status == _OUT_OF_RANGE or (reply.status == 200 and reply.content_length == 0):
        return Info(0, _version_of(reply))  # it is empty, or shorter than it was
    if not reply.ok:
        raise Status(reply.status)
    if reply.status != _PARTIAL_CONTENT:
        raise Refused(NO_RANGES)
    if reply.headers.get("Content-Encoding", "identity") != "identity":
        raise Refused("the server compresses it, so that ranges mean nothing. Serve it without Content-Encoding")
    return Info(size_in(reply.headers.get("Content-Range"), start), _version_of(reply))


def _version_of(reply: Any) -> str:
    return reply.headers.get("ETag") or reply.headers.get("Last-Modified") or ""


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.targets += [value for name, value in attrs if name == "href" and value]
