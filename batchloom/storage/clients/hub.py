"""The client for repositories on the Hugging Face Hub. Only listings use its API, whose calls are rationed."""

import os
import re
from urllib.parse import quote, unquote

from huggingface_hub import constants, get_token
from yarl import URL

from batchloom.storage.clients.bucket import BucketClient, proxy_for
from batchloom.storage.clients.web import Target
from batchloom.storage.failures import PermanentFailure
from batchloom.storage.protocol import FOLDER, Entry, Stat
from batchloom.storage.urls import Url

_PATH = re.compile(
    r"(?:(?P<kind>datasets|spaces|models)/)?+(?P<name>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/convert/[^/]+|refs/pr/\d+|[^/]+))?(?:/(?P<key>.*))?"
)


class HubClient(BucketClient):
    """A file's version is the hash of its contents, so a commit that changes other files does no harm."""

    async def connect(self, url: Url) -> None:
        if constants.HF_HUB_OFFLINE:
            raise PermanentFailure("HF_HUB_OFFLINE is set. Unset it, or name a copy on a disk")
        options = url.options
        self._endpoint = (options.get("endpoint") or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        token = options.get("token")
        if token is True or (token is None and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN):
            token = get_token()
        self._authorization = {"Authorization": f"Bearer {token}"} if token else {}
        await self.open_session({"proxy": proxy_for(URL(self._endpoint))})

    def key_of(self, url: Url) -> str:
        return _parts_of(url)[-1]

    async def target(self, url: Url) -> Target:
        kind, name, revision, key = _parts_of(url)
        repository = name if kind == "models" else f"{kind}/{name}"
        return self._authorized(f"{self._endpoint}/{repository}/resolve/{revision}/{quote(key)}")

    def pin(self, target: Target, version: str) -> Target:
        return target  # the servers behind its redirects have ETags of their own

    async def keys(self, folder: Url, prefix: str, recursive: bool, token: str, most: int) -> tuple[list[Entry], str]:
        kind, name, revision, _ = _parts_of(folder)
        tree = f"{self._endpoint}/api/{kind}/{name}/tree/{revision}/{quote(prefix.rstrip('/'), safe='')}".rstrip("/")
        reply = await self.answer(self._authorized(f"{tree}?{token or f'recursive={recursive}'}"))

        entries = []
        for item in await reply.json(content_type=None):
            version = (item.get("lfs") or item).get("oid", "")
            entries.append((item["path"], Stat(item["size"], version=version) if item["type"] == "file" else FOLDER))
        following = reply.links.get("next")
        return entries, URL(following["url"]).raw_query_string if following else ""

    def _authorized(self, address: str) -> Target:
        return Target(URL(address, encoded=True), self._authorization)


def _parts_of(url: Url) -> tuple[str, str, str, str]:
    """The kind and the name of the repository, the revision as it is spelled in a request, and the path within."""
    match = _PATH.fullmatch(url.path)
    if match is None:
        raise PermanentFailure("it names no repository. Write hf://datasets/OWNER/NAME/PATH")
    revision = quote(unquote(match["revision"] or "main"), safe="")
    return match["kind"] or "models", match["name"], revision, match["key"] or ""
