"""The client for S3, through s3fs."""

from typing import Any

from fsspec.asyn import sync
from s3fs import S3FileSystem

from batchloom.storage.clients.base import FsspecClient, append_reply, info_from_details, size_from_content_range
from batchloom.storage.parallel import IN_FLIGHT
from batchloom.storage.urls import ObjectInfo, Url

_BOTOCORE_CONFIG = {
    "max_pool_connections": 2 * IN_FLIGHT,  # the default is ten
    # botocore and s3fs each make five attempts, which would multiply with ours and go uncounted.
    "retries": {"total_max_attempts": 1},
}


class S3Client(FsspecClient):
    """Reads with `get_object`, because s3fs's `cat_file` does not say which version of an object it read."""

    def __init__(self, url: Url) -> None:
        options = url.options
        options["config_kwargs"] = _BOTOCORE_CONFIG | dict(options.get("config_kwargs") or {})
        options.setdefault("version_aware", "?versionId=" in url.address)
        options.update(skip_instance_cache=True, use_listings_cache=False)
        self._fs = S3FileSystem(**options)
        self._fs.retries = 1

    def children(self, url: Url) -> dict[str, ObjectInfo | None]:
        return super().children(Url(url.address.rstrip("/"), url.settings))

    def read(self, url: Url, start: int, out: memoryview, expected: ObjectInfo) -> tuple[int, ObjectInfo]:
        return sync(self._fs.loop, self._read, url, start, out, expected)

    async def _read(self, url: Url, start: int, out: memoryview, expected: ObjectInfo) -> tuple[int, ObjectInfo]:
        _, path = self._file_system_and_path(url)
        bucket, key, version_id = self._fs.split_path(path)
        arguments = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{start + len(out) - 1}", **self._fs.req_kw}
        if version_id:
            arguments["VersionId"] = version_id

        reply = await self._fs._call_s3("get_object", **arguments)  # the coroutine behind `call_s3`
        try:
            size = size_from_content_range(reply.get("ContentRange"), start)
            actual = ObjectInfo(size, reply.get("ETag", ""))
            if actual != expected:
                return 0, actual
            data = await reply["Body"].read()
            return append_reply(data, out, filled=0), actual
        finally:
            reply["Body"].close()

    def _listed_info(self, entry: dict[str, Any]) -> ObjectInfo:
        return info_from_details(entry)

    def _file_system_and_path(self, url: Url) -> tuple[Any, str]:
        return self._fs, url.address.partition("://")[2]
