"""The client for HTTP and HTTPS, through aiohttp. The clients of cloud stores add only addresses, logins and listings.

fsspec's own calls would accept a whole file in reply to a range, and report a refused login as a missing file.
"""

import asyncio
import base64
import functools
import re
import time
from dataclasses import dataclass, field
from html.parser import HTMLParser
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import aiohttp
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from batchloom.lru import LRUCache
from batchloom.sizes import MIB
from batchloom.storage.clients.base import NO_RANGES, Client, append_reply, counting, require_full
from batchloom.storage.clients.replies import refusal_in
from batchloom.storage.failures import NoListing, PermanentFailure, Refusal, require_version
from batchloom.storage.protocol import FOLDER, UNKNOWN_FILE, Entry, Found, Stat
from batchloom.storage.retries import TransientFailure
from batchloom.storage.urls import Url, split_query

Reply = aiohttp.ClientResponse
Headers = dict[str, str]

_SESSION_OPTIONS: dict[str, Any] = {
    "timeout": aiohttp.ClientTimeout(sock_connect=10, sock_read=30),  # aiohttp's default is five minutes
    "read_bufsize": 1 * MIB,  # with less, aiohttp pauses and resumes the socket after each read
}
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10
_KEPT_REDIRECTS = 2**14
_MOST_FOR_ITS_END = 64 * MIB  # of an object that is fetched whole, where the server has no ranges
_SLOW_DOWN = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_NO_LISTING = (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)
_START_OF_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)
_WEB_PAGE = "it is a web page, such as a login or a preview. Use the file's own download link, or log in again"
_LOGIN_HEADERS = ("authorization", "cookie", "proxy-authorization", "x-amz-")


@dataclass
class Target:
    """Where a request for an object goes, and the headers that let it in."""

    address: URL
    headers: Headers
    version: str = ""  # if a redirect has named the version that it leads to


@dataclass
class Redirect(Target):
    renewing: asyncio.Lock = field(default_factory=asyncio.Lock)


class WebClient(Client):
    serves_suffixes = True  # ranges that count from the end

    def __init__(self) -> None:
        super().__init__()
        self._redirects: LRUCache[Redirect] = LRUCache(_KEPT_REDIRECTS)
        self._session: aiohttp.ClientSession | None = None

    # What differs between stores

    async def connect(self, url: Url) -> None:
        await self.open_session(url.options)

    async def target(self, url: Url) -> Target:
        address = _parsed(url.address, self._file_system.encoded)
        if address.raw_user is not None:
            login = base64.b64encode(f"{address.user}:{address.password or ''}".encode()).decode()
            return Target(address.with_user(None), self._headers | {"Authorization": f"Basic {login}"})
        return Target(address, self._headers)

    def pin(self, target: Target, version: str) -> Target:
        """A target that the store refuses if the object has another version. Web servers compare too strictly."""
        return target

    def version_in(self, reply: Reply) -> str:
        return bare_etag(reply.headers.get("ETag", "")) or reply.headers.get("Last-Modified", "")

    def is_redirect(self, reply: Reply) -> bool:
        return reply.status in _REDIRECTS and "Location" in reply.headers

    async def stat(self, url: Url) -> Stat:
        # A folder's URL ends in a slash, but so do some download links.
        has_slash = url.endswith("/")
        try:
            return await self.stat_object(url)
        except (Refusal, PermanentFailure) as error:
            if has_slash and not (isinstance(error, Refusal) and error.is_transient):
                return FOLDER
            raise

    async def page(self, folder: Url, recursive: bool, token: str) -> tuple[list[Entry], str]:
        reply, _ = await self.follow(await self.target(folder.edited(lambda path: path.rstrip("/") + "/")), {})
        async with reply:
            if reply.status in _NO_LISTING or (reply.ok and reply.content_type != "text/html"):
                cause = f"the server answers with HTTP status {reply.status}, and does not list it"
                raise PermanentFailure(f"{cause}. Name the files, or a list file that does", NoListing)
            if reply.status != HTTPStatus.OK:
                raise await refusal_in(reply)
            return list(_children_in_page(str(reply.url), await reply.text(errors="replace")).items()), ""

    # Objects

    async def stat_object(self, url: Url) -> Stat:
        # Not HEAD: a signed URL allows only GET, a refusal has no words, and this shows whether ranges are served.
        self._redirects.pop(url)  # it may lead to an older version
        reply, version = await self._get(url, {"Range": "bytes=0-0"})
        async with reply:
            is_page = reply.content_type == "text/html"
            if reply.ok and (is_page or _is_whole(reply)) and (url.endswith("/") or reply.url.path.endswith("/")):
                return FOLDER
            is_plain = not (is_page or _is_compressed(reply))
            if _is_whole(reply) and is_plain and reply.content_length is not None:  # whole objects need no ranges
                return Stat(reply.content_length, version=version)
            size = await _size_in(reply, start=0)
            await reply.content.read(2)  # to its end, so that the connection can be used again
            return Stat(size, version=version)

    async def read(self, url: Url, start: int, out: memoryview, expected: Stat) -> None:
        while len(out):  # a server may send less than it is asked for, if it says so
            asked = {"Range": f"bytes={start}-{start + len(out) - 1}"}
            reply, version = await self._get(url, asked, expected.version)
            async with reply:
                if reply.status == HTTPStatus.PRECONDITION_FAILED:
                    require_version(expected, None)
                is_all = _is_whole(reply) and start == 0 and len(out) == reply.content_length
                require_version(expected, Stat(len(out) if is_all else await _size_in(reply, start), version=version))
                filled = 0
                async for data, _ in reply.content.iter_chunks():  # any other way of reading copies the bytes again
                    filled = append_reply(data, out, filled)
            is_as_said = reply.headers.get("Content-Range", "").startswith(f"bytes {start}-{start + filled - 1}/")
            require_full(out[:filled] if filled and is_as_said else out, filled)
            start += filled
            out = out[filled:]

    async def read_object(self, url: Url, last: int | None) -> Found:
        try:
            if last is None or self.serves_suffixes:
                found = await self._read_end(url, last)
                if found is not None:
                    return found
            return await self.read_after_stat(url, last)
        except Refusal as refusal:
            if refusal.is_absence:
                return None
            raise
        except PermanentFailure as failure:
            if last is None or str(failure) != NO_RANGES or (await self.stat(url)).size > _MOST_FOR_ITS_END:
                raise
            found = await self.read_object(url, None)
            return found and (found[0][-last:], found[1])

    async def _read_end(self, url: Url, last: int | None) -> Found:
        """None if the server does not know what to make of `last`, or sends only a part."""
        reply, version = await self._get(url, {} if last is None else {"Range": f"bytes=-{last}"})
        async with reply:
            is_all = _is_whole(reply)
            if last is not None and is_all and not 0 <= int(reply.headers.get("Content-Length", -1)) <= last:
                self.serves_suffixes = False
                return None
            if last is not None and reply.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return None
            size = 0 if is_all else await _size_in(reply, start=-(last or 0))
            data = await reply.read()
            counting.get()(bytes_fetched=len(data))
            if not is_all and len(data) != min(size, last or size):
                return None
            if reply.content_type == "text/html" and _START_OF_PAGE.match(data):
                raise PermanentFailure(_WEB_PAGE)
            if _is_compressed(reply):
                version = ""  # it is not that of these bytes
            return data, Stat(len(data) if is_all else size, version=version)

    # Requests

    async def open_session(self, options: dict[str, Any]) -> None:
        """`options` are those of fsspec's `HTTPFileSystem`. The session outlasts logins."""
        if self._session is not None:
            return
        client_options = _SESSION_OPTIONS | dict(options.get("client_kwargs") or {})
        if "get_client" not in options and "connector" not in client_options:
            client_options["connector"] = aiohttp.TCPConnector(limit=0)  # `slots` is the limit

        # The login is kept out of the session, which would send it wherever a redirect leads.
        self._headers = dict(client_options.pop("headers", None) or {}) | dict(options.pop("headers", None) or {})
        auth = options.pop("auth", None) or client_options.pop("auth", None)
        if auth is not None:
            self._headers["Authorization"] = auth.encode()
        self._query = options.pop("params", None)

        self._file_system = HTTPFileSystem(**options | {"client_kwargs": client_options, "skip_instance_cache": True})
        middlewares = (*client_options.get("middlewares", ()), _counted)
        self._request_options = self._file_system.kwargs | {"middlewares": middlewares}
        self._request_options.update(allow_redirects=False, raise_for_status=False)
        self._session = await self._file_system.set_session()

    async def _get(self, url: Url, headers: Headers, pinned: str = "") -> tuple[Reply, str]:
        """A reply for an object, and the version that it is of. A redirect is kept until its end refuses."""
        kept = self._kept_redirect(url)
        if kept is not None:
            if found := await self._get_through(kept, url, headers, pinned):
                return found
            async with kept.renewing:  # all requests in flight are refused together, and one asks for them all
                newer = self._kept_redirect(url)
                if newer is kept:
                    return await self._get_anew(url, headers, pinned)
            if newer is not None and (found := await self._get_through(newer, url, headers, pinned)):
                return found
        return await self._get_anew(url, headers, pinned)

    def _kept_redirect(self, url: Url) -> Redirect | None:
        return self._redirects.get_many([url])[0]

    async def _get_through(self, kept: Redirect, url: Url, headers: Headers, pinned: str) -> tuple[Reply, str] | None:
        try:
            reply = await self._send(kept, headers)
        except Exception:
            self._redirects.pop(url)
            raise
        version = kept.version or self.version_in(reply)
        is_other_version = pinned and version and version != pinned
        if reply.status in _SLOW_DOWN or (reply.status < HTTPStatus.MULTIPLE_CHOICES and not is_other_version):
            return reply, version
        reply.release()
        return None

    async def _get_anew(self, url: Url, headers: Headers, pinned: str) -> tuple[Reply, str]:
        first = await self.target(url)
        reply, last = await self.follow(self.pin(first, pinned) if pinned else first, headers)
        self._redirects.pop(url)
        if isinstance(last, Redirect) and reply.ok and "Range" in headers:
            self._redirects.setdefault(url, last)
        return reply, last.version or self.version_in(reply)

    async def follow(self, target: Target, headers: Headers) -> tuple[Reply, Target]:
        """The reply at the end of any redirects, and where that is."""
        if self._query:
            target = Target(target.address.extend_query(self._query), target.headers)
        for _ in range(_MAX_REDIRECTS):
            reply = await self._send(target, headers)
            if not self.is_redirect(reply):
                return reply, target
            reply.release()
            target = _redirected(target, reply)
        raise PermanentFailure("it redirects in a loop. Check the URL, and that it needs no login in a browser")

    async def _send(self, target: Target, headers: Headers) -> Reply:
        assert self._session is not None
        while (pause := self.not_before - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        all_headers = {**target.headers, "Accept-Encoding": "identity", **headers}
        return await self._session.get(target.address, headers=all_headers, **self._request_options)


def _counted(request: Any, send: Any) -> Any:
    """As a middleware it also sees the attempt that aiohttp adds when a kept connection was closed."""
    counting.get()(requests=1)
    return send(request)


@functools.lru_cache(maxsize=1024)
def _parsed(address: str, is_encoded: bool = False) -> URL:
    """A signed URL is valid only as it is spelled, so yarl must not quote it again."""
    _, query = split_query(address)
    return URL(address, encoded=is_encoded or "%" in query)


def _redirected(target: Target, reply: Reply) -> Redirect:
    old = target.address
    location = reply.headers["Location"]
    new = old.join(URL(location, encoded=location.isascii() and " " not in location))
    is_upgrade = (old.host, old.port, new.port, new.scheme) == (new.host, 80, 443, "https")
    headers = target.headers
    if new.origin() != old.origin() and not is_upgrade:
        headers = {name: value for name, value in headers.items() if not name.lower().startswith(_LOGIN_HEADERS)}
    version = target.version or bare_etag(reply.headers.get("X-Linked-ETag", ""))  # as the Hugging Face Hub names it
    return Redirect(new, headers, version)


def bare_etag(etag: str) -> str:
    """Caches mark a tag as weak at will, and listings leave out its quotes."""
    return etag.removeprefix("W/").strip('"')


def _is_whole(reply: Reply) -> bool:
    return reply.status == HTTPStatus.OK and "Content-Range" not in reply.headers  # rclone sends ranges with status 200


def _is_compressed(reply: Reply) -> bool:
    return reply.headers.get("Content-Encoding", "identity") != "identity"


async def _size_in(reply: Reply, start: int) -> int:
    """The object's size, from the reply to a request for a range from `start` on, which may count from the end."""
    is_empty = _is_whole(reply) and reply.content_length == 0
    byte_range, _, size = reply.headers.get("Content-Range", "").partition("/")
    if is_empty or reply.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
        return int(size) if size.isdigit() else 0  # the object is empty, or shorter than it was
    if reply.status >= HTTPStatus.MULTIPLE_CHOICES:
        raise await refusal_in(reply)
    if _is_compressed(reply):
        raise PermanentFailure("the server compresses it, so ranges mean nothing. Serve it without Content-Encoding")
    if _is_whole(reply) and reply.content_type == "text/html":
        raise PermanentFailure(_WEB_PAGE)
    if not size.isdigit():
        raise PermanentFailure(NO_RANGES)
    if not byte_range.startswith(f"bytes {start if start >= 0 else max(0, int(size) + start)}-"):
        raise TransientFailure("the reply holds other bytes than were asked for")
    return int(size)


def _children_in_page(address: str, html: str) -> dict[str, Stat]:
    """The files and folders that an index page links to, if they lie directly in the page's own folder."""
    parser = _LinkParser()
    parser.feed(html)
    page = urlsplit(address)
    page_folder = unquote(page.path).rstrip("/")

    children: dict[str, Stat] = {}
    for target in parser.targets:
        link = urlsplit(urljoin(address, target))
        link_folder, _, name = unquote(link.path).rstrip("/").rpartition("/")
        if name and link.netloc == page.netloc and link_folder == page_folder:
            children[name] = FOLDER if link.path.endswith("/") else UNKNOWN_FILE
    return children


class _LinkParser(HTMLParser):
    """Collects the `href` of every link in a page."""

    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.targets += [value for name, value in attrs if name == "href" and value]
