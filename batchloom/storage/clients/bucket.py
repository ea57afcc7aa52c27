"""What the clients of S3, GCS, Azure and the Hugging Face Hub share."""

import contextlib
from abc import abstractmethod
from http import HTTPStatus
from urllib.request import getproxies, proxy_bypass
from xml.etree import ElementTree

from yarl import URL

from batchloom.storage.clients.replies import refusal_in
from batchloom.storage.clients.web import Reply, Target, WebClient
from batchloom.storage.failures import NoListing, PermanentFailure, Refusal
from batchloom.storage.protocol import FOLDER, Entry, Stat
from batchloom.storage.urls import Url


class BucketClient(WebClient):
    """A store with a login, in which a folder is the start that the keys of some objects share."""

    lists_recursively = True

    @abstractmethod
    def key_of(self, url: Url) -> str: ...

    @abstractmethod
    async def keys(self, folder: Url, prefix: str, recursive: bool, token: str, most: int) -> tuple[list[Entry], str]:
        """As `page`, with whole keys for names. The key of a folder may end in a slash."""

    def pin(self, target: Target, version: str) -> Target:
        return Target(target.address, target.headers | {"If-Match": f'"{version}"'})

    def new_login_may_help(self, refusal: Refusal) -> bool:
        return refusal.is_denial and (bool(refusal.code) or refusal.status == HTTPStatus.UNAUTHORIZED)

    async def stat(self, url: Url) -> Stat:
        if url.endswith("/") or not self.key_of(url):
            return FOLDER
        try:
            stat = await self.stat_object(url)
        except Refusal as refusal:
            if refusal.is_absence and await self._holds_keys(url):
                return FOLDER
            raise
        return FOLDER if stat.size == 0 and await self._holds_keys(url) else stat  # tools mark folders so

    async def page(self, folder: Url, recursive: bool, token: str) -> tuple[list[Entry], str]:
        prefix = self._prefix_of(folder)
        entries, token = await self.keys(folder, prefix, recursive, token, most=1000)
        entries = [(key.removeprefix(prefix), stat) for key, stat in entries]
        return [(name.rstrip("/"), FOLDER if name.endswith("/") else stat) for name, stat in entries if name], token

    async def _holds_keys(self, folder: Url) -> bool:
        try:
            entries, token = await self.keys(folder, self._prefix_of(folder), recursive=False, token="", most=1)
        except PermanentFailure:
            return False
        except Refusal as refusal:
            if refusal.is_transient:
                raise
            return False
        return bool(entries or token)

    def _prefix_of(self, folder: Url) -> str:
        key = self.key_of(folder).rstrip("/")
        return f"{key}/" if key else ""

    async def answer(self, target: Target) -> Reply:
        """A reply of the store's API, with its body read."""
        reply, _ = await self.follow(target, {})
        async with reply:
            if reply.status != HTTPStatus.OK:
                raise await refusal_in(reply)
            await reply.text(errors="replace")
        return reply

    async def xml_answer(self, target: Target, tag: str) -> ElementTree.Element:
        """The listing that a target gives, with no namespace in its tags."""
        text = await (await self.answer(target)).text("utf-8")
        with contextlib.suppress(ElementTree.ParseError):
            listing = ElementTree.fromstring(text.replace(" xmlns=", " namespace=", 1))
            if listing.tag.startswith(tag):
                return listing
        raise PermanentFailure("the endpoint does not answer with a listing. Check `storage_options`", NoListing)


def proxy_for(address: URL) -> str | None:
    """As the environment says. aiohttp's `trust_env` would ask it on a thread for each request."""
    return None if proxy_bypass(address.host_port_subcomponent or "") else getproxies().get(address.scheme)
