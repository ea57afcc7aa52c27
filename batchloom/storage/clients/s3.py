"""The client for S3. s3fs and botocore find the endpoint and sign, and no more: their requests take far more CPU."""

import os
import ssl
import time
from typing import Any
from urllib.parse import quote, unquote, unquote_plus, urlencode

from aiohttp import ClientTimeout
from botocore.awsrequest import AWSRequest
from botocore.httpsession import get_cert_path
from s3fs import S3FileSystem
from yarl import URL

from batchloom.lru import LRUCache
from batchloom.storage.clients.bucket import BucketClient, proxy_for
from batchloom.storage.clients.web import Headers, Reply, Target, bare_etag
from batchloom.storage.failures import PermanentFailure, Refusal
from batchloom.storage.protocol import FOLDER, Entry, Stat
from batchloom.storage.urls import Url, split_query

_ANY_KEY = "key"
_SIGNATURE_SECONDS = 30  # S3 accepts one for 15 minutes, but temporary credentials may end sooner
_KEPT_SIGNATURES = 4096


class _AboutToSign(Exception):
    """Stops a request of botocore's, and holds it and its signer."""


class S3Client(BucketClient):
    _region = ""  # once S3 has said that the bucket is elsewhere

    async def connect(self, url: Url) -> None:
        options = url.options
        client_options = dict(options.get("client_kwargs") or {})
        if self._region:
            client_options["region_name"] = self._region
        options.update(client_kwargs=client_options, skip_instance_cache=True, cache_regions=False)
        file_system = S3FileSystem(**options)
        client = await file_system.set_session()

        known = client.meta.service_model.operation_model("GetObject").input_shape.members
        extras = {name: value for name, value in file_system.s3_additional_kwargs.items() if name in known}
        self._bucket, _, _ = file_system.split_path(url.path)
        extras.update(file_system.req_kw, Bucket=self._bucket, Key=_ANY_KEY)
        model, self._signer = await _unsent_request(client, **extras)
        self._s3fs = file_system  # it closes the client when it goes
        self._signed_region = client.meta.region_name
        self._root = model.url.partition("?")[0].removesuffix(_ANY_KEY)
        self._context = model.context
        self._amz_headers = {name: value for name, value in model.headers.items() if _is_passed_on(name)}
        self._signatures: LRUCache[Target] = LRUCache(_KEPT_SIGNATURES)

        root = URL(self._root)
        config = client.meta.config
        verify = client_options.get("verify")
        if verify is None:
            bundle = file_system.session.get_config_variable("ca_bundle")
            verify = bundle or os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE") or True
        proxy = proxy_for(root) if config.proxies is None else config.proxies.get(root.scheme)
        tls = root.scheme != "https" or _tls(verify, config.client_cert)
        timeout = ClientTimeout(sock_connect=config.connect_timeout, sock_read=config.read_timeout)
        await self.open_session({"ssl": tls, "proxy": proxy, "client_kwargs": {"timeout": timeout}})

    def key_of(self, url: Url) -> str:
        return url.path[len(self._bucket) + 1 :]

    async def target(self, url: Url) -> Target:
        # A signature does not cover the range, so it serves many requests.
        key = url, time.monotonic() // _SIGNATURE_SECONDS
        (kept,) = self._signatures.get_many([key])
        if kept is not None:
            return kept
        name, mark, version = (self.key_of(url) + split_query(url.address)[1]).partition("?versionId=")
        address = self._root + quote(name) + mark + quote(unquote(version), safe="")
        return self._signatures.setdefault(key, await self._signed("GetObject", address, self._amz_headers))

    def is_redirect(self, reply: Reply) -> bool:
        return False  # a request is signed for one host

    def new_login_may_help(self, refusal: Refusal) -> bool:
        if refusal.region not in ("", self._signed_region) and refusal.status in (301, 302, 307, 400):
            self._region = refusal.region
            return True
        return bool(self._region and refusal.region) or super().new_login_may_help(refusal)

    async def keys(self, folder: Url, prefix: str, recursive: bool, token: str, most: int) -> tuple[list[Entry], str]:
        query = {"list-type": 2, "prefix": prefix, "encoding-type": "url", "max-keys": most if most == 1 else ""}
        query |= {"delimiter": "" if recursive else "/", "continuation-token": token}
        text = urlencode({name: value for name, value in query.items() if value}, quote_via=quote)
        headers = {name: value for name, value in self._amz_headers.items() if "encryption" not in name}
        bucket = self._root.rstrip("/") if URL(self._root).path != "/" else self._root
        page = await self.xml_answer(await self._signed("ListObjectsV2", f"{bucket}?{text}", headers), "ListBucket")

        decode = unquote_plus if page.findtext("EncodingType") == "url" else str
        entries = [(decode(item.findtext("Prefix", "")), FOLDER) for item in page.findall("CommonPrefixes")]
        for item in page.findall("Contents"):
            stat = Stat(int(item.findtext("Size", "-1")), version=bare_etag(item.findtext("ETag", "")))
            entries.append((decode(item.findtext("Key", "")), stat))
        if page.findtext("IsTruncated") != "true":
            return entries, ""
        if not (token := page.findtext("NextContinuationToken", "")) and most > 1:
            raise PermanentFailure("the store lists only a part of it, since it lacks ListObjectsV2. Name the files")
        return entries, token

    async def _signed(self, operation: str, address: str, headers: Headers) -> Target:
        request = AWSRequest("GET", address, headers)
        request.context = dict(self._context)
        await self._signer.sign(operation, request)  # it also renews credentials that say when they end
        return Target(URL(request.url, encoded=True), dict(request.headers.items()))


async def _unsent_request(client: Any, **arguments: Any) -> tuple[Any, Any]:
    """The request that botocore would make for an object, with all its settings applied, and its signer."""

    def stop(request: Any, request_signer: Any, **others: Any) -> None:
        raise _AboutToSign(request, request_signer)

    client.meta.events.register("before-sign.s3.GetObject", stop)
    try:
        await client.get_object(**arguments)
    except _AboutToSign as stopped:
        return stopped.args[0], stopped.args[1]
    finally:
        client.meta.events.unregister("before-sign.s3.GetObject", stop)
    raise AssertionError("botocore has sent a request without its event before signing")


def _is_passed_on(header: str) -> bool:
    """Such as who pays, and the key for an encrypted object."""
    return header.lower().startswith("x-amz-") and "checksum" not in header.lower()


def _tls(verify: bool | str, certificate: str | tuple[str, str] | None) -> ssl.SSLContext | bool:
    if not verify:
        return False
    context = ssl.create_default_context(cafile=get_cert_path(verify))
    if certificate:
        context.load_cert_chain(*([certificate] if isinstance(certificate, str) else certificate))
    return context
