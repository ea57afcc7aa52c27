"""The client for Azure Blob Storage. adlfs finds the account and the credentials."""

import asyncio
import inspect
import time
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import quote, unquote, urlencode

from azure.storage.blob import generate_container_sas
from fsspec.core import url_to_fs
from yarl import URL

from batchloom.storage.clients.bucket import BucketClient, proxy_for
from batchloom.storage.clients.web import Headers, Reply, Target, bare_etag
from batchloom.storage.protocol import FOLDER, Entry, Stat
from batchloom.storage.urls import Url, split_query

_API_VERSION = "2021-08-06"
_SCOPE = "https://storage.azure.com/.default"
_SIGNATURE_LIFE = timedelta(hours=1)
_RENEWED_EARLY_SECONDS = 300


class AzureClient(BucketClient):
    serves_suffixes = False

    async def connect(self, url: Url) -> None:
        options = url.options | {"skip_instance_cache": True}
        self._adlfs, path = await asyncio.to_thread(url_to_fs, f"abfs://{url.path}", **options)
        self._container, _, _ = self._adlfs.split_path(path)
        account, _, self._given_signature = self._adlfs.service_client.url.partition("?")
        self._root = f"{account.rstrip('/')}/{self._container}"
        self._login_ends = 0.0
        self._renewing = asyncio.Lock()
        await self.open_session({"proxy": proxy_for(URL(account))})

    def key_of(self, url: Url) -> str:
        host, _, path = url.path.partition("/")
        return path.partition("/")[2] if "@" not in host and host.endswith(".core.windows.net") else path

    async def target(self, url: Url) -> Target:
        return await self._authorized(f"{self._root}/{quote(self.key_of(url))}", split_query(url.address)[1][1:])

    async def follow(self, target: Target, headers: Headers) -> tuple[Reply, Target]:
        own_range = {"x-ms-range": headers["Range"]} if "Range" in headers else {}
        return await super().follow(target, headers | own_range)

    async def keys(self, folder: Url, prefix: str, recursive: bool, token: str, most: int) -> tuple[list[Entry], str]:
        query = {"restype": "container", "comp": "list", "include": "metadata", "prefix": prefix, "maxresults": most}
        query |= {"delimiter": "" if recursive else "/", "marker": token}
        text = urlencode({name: value for name, value in query.items() if value}, quote_via=quote)
        page = await self.xml_answer(await self._authorized(self._root, text), "Enumeration")
        return [_entry_of(item) for item in page.findall("Blobs/*")], page.findtext("NextMarker", "")

    async def _authorized(self, address: str, query: str) -> Target:
        async with self._renewing:
            if time.time() > self._login_ends - _RENEWED_EARLY_SECONDS:
                self._signature, self._authorization, self._login_ends = await self._new_login()
        query = "&".join(filter(None, [query, self._signature]))
        headers = self._authorization | {"x-ms-version": _API_VERSION}
        return Target(URL(f"{address}?{query}".removesuffix("?"), encoded=True), headers)

    async def _new_login(self) -> tuple[str, Headers, float]:
        """What to add to the query and to the headers, and until when that holds."""
        credential = self._adlfs.service_client.credential
        if hasattr(credential, "get_token"):
            token = await asyncio.to_thread(credential.get_token, _SCOPE)
            token = await token if inspect.isawaitable(token) else token
            return "", {"Authorization": f"Bearer {token.token}"}, token.expires_on
        if hasattr(credential, "account_key"):  # one signature serves all requests
            end = datetime.now(UTC) + _SIGNATURE_LIFE
            login = credential.account_name, self._container, credential.account_key
            return generate_container_sas(*login, permission="rl", expiry=end), {}, end.timestamp()
        return getattr(credential, "signature", self._given_signature).removeprefix("?"), {}, 0


def _entry_of(item: Any) -> Entry:
    name = item.find("Name")
    key = unquote(name.text) if name.get("Encoded") == "true" else name.text
    if item.tag == "BlobPrefix" or item.findtext("Metadata/hdi_isfolder") == "true":
        return key, FOLDER
    size = int(item.findtext("Properties/Content-Length"))
    return key, Stat(size, version=bare_etag(item.findtext("Properties/Etag", "")))
