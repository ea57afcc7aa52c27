"""S3, through s3fs. Its `cat_file` does not say which version of an object it read."""

from typing import Any

from fsspec.asyn import sync
from s3fs import S3FileSystem

from batchloom.io.clients.base import Client, Info, info_of, place, size_in
from batchloom.io.overlap import IN_FLIGHT
from batchloom.io.urls import Url

# botocore keeps ten connections. It and s3fs each make five attempts, which would multiply with ours and go uncounted.
_CONFIG = {"max_pool_connections": 2 * IN_FLIGHT, "retries": {"total_max_attempts": 1}}


class S3Client(Client):
    def __init__(self, url: Url) -> None:
        options = url.options
        options["config_kwargs"] = _CONFIG | dict(options.get("config_kwargs") or {})
        options.setdefault("version_aware", "?versionId=" in url.address)
        self._fs = S3FileSystem(**options | {"skip_instance_cache": True, "use_listings_cache": False})
        self._fs.retries = 1

    def _system(self, url: Url) -> tuple[Any, str]:
        return self._fs, url.address.partition("://")[2]

    def _listed_info(self, entry: dict[str, Any]) -> Info:
        return info_of(entry)

    def children(self, url: Url) -> dict[str, Info | None]:
        return super().children(Url(url.address.rstrip("/"), url.settings))

    def read(self, url: Url, start: int, out: memoryview, expected: Info) -> tuple[int, Info]:
        return sync(self._fs.loop, self._read, url, start, out, expected)

    async def _read(self, url: Url, start: int, out: memoryview, expected: Info) -> tuple[int, Info]:
        bucket, key, version = self._fs.split_path(self._system(url)[1])
        arguments = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{start + len(out) - 1}", **self._fs.req_kw}
        if version:
            arguments["VersionId"] = version
        reply = await self._fs._call_s3("get_object", **arguments)  # the coroutine behind `call_s3`
        try:
            found = Info(size_in(reply.get("ContentRange"), start), reply.get("ETag", ""))
            return (place(await reply["Body"].read(), out, 0) if found == expected else 0), found
        finally:
            reply["Body"].close()
