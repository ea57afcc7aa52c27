"""The client for Google Cloud Storage. gcsfs finds the endpoint and the credentials."""

import asyncio
from typing import Any
from urllib.parse import quote

from gcsfs.core import GCSFileSystem
from google.auth.credentials import Credentials
from yarl import URL

from batchloom.storage.clients.bucket import BucketClient
from batchloom.storage.clients.web import Reply, Target
from batchloom.storage.protocol import FOLDER, Entry, Stat
from batchloom.storage.urls import Url, split_query

_LISTED_FIELDS = "items(name,size,generation),prefixes,nextPageToken"


class GCSClient(BucketClient):
    async def connect(self, url: Url) -> None:
        options = {"version_aware": True} | url.options | {"skip_instance_cache": True}
        given = url.options.get("token")
        if self._session is not None and isinstance(given, Credentials):
            given.token = None  # the store has refused it, so google-auth is to get another
        self._gcsfs = await asyncio.to_thread(GCSFileSystem, **options)
        await self.open_session({"client_kwargs": self._gcsfs.session_kwargs})

    def key_of(self, url: Url) -> str:
        return self._gcsfs.split_path(url.path)[1]

    async def target(self, url: Url) -> Target:
        return self._authorized(self._gcsfs.url(url.path + split_query(url.address)[1]))

    def pin(self, target: Target, version: str) -> Target:
        return Target(target.address.extend_query(ifGenerationMatch=version), target.headers)

    def version_in(self, reply: Reply) -> str:
        return reply.headers.get("x-goog-generation", "")

    async def stat_object(self, url: Url) -> Stat:
        bucket, key, generation = self._gcsfs.split_path(url.path + split_query(url.address)[1])
        address = f"{self._gcsfs.base}b/{bucket}/o/{quote(key, safe='')}"
        reply = await self.answer(self._authorized(address, generation=generation))
        return _stat_of(await reply.json(content_type=None))

    async def keys(self, folder: Url, prefix: str, recursive: bool, token: str, most: int) -> tuple[list[Entry], str]:
        address = f"{self._gcsfs.base}b/{self._gcsfs.split_path(folder.path)[0]}/o"
        query = {"prefix": prefix, "delimiter": "" if recursive else "/", "pageToken": token, "maxResults": most}
        reply = await self.answer(self._authorized(address, fields=_LISTED_FIELDS, **query))
        page = await reply.json(content_type=None)
        entries = [(item["name"], _stat_of(item)) for item in page.get("items", ())]
        return entries + [(name, FOLDER) for name in page.get("prefixes", ())], page.get("nextPageToken", "")

    def _authorized(self, address: str, **query: Any) -> Target:
        payer = self._gcsfs.requester_pays
        query["userProject"] = self._gcsfs.project if payer is True else payer
        headers = dict(self._headers)
        self._gcsfs.credentials.apply(headers)  # it also renews a token that is about to end
        given = {name: value for name, value in query.items() if value}
        return Target(URL(address, encoded=True).extend_query(given), headers)


def _stat_of(item: dict[str, Any]) -> Stat:
    return Stat(int(item["size"]), version=str(item.get("generation", "")))
