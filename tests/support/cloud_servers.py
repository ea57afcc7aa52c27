"""Servers on the loopback address that serve a folder as the clouds' documentation says that they do."""

import base64
import json
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit
from xml.sax.saxutils import escape

from support.range_server import Handler, RangeServer, etag_of
from support.storage import SECRET

PAGE_KEYS = 3


class CloudServer(RangeServer):
    """`root` is the URL of the folder, and `options` are the `storage_options` for it."""

    def __init__(self, folder, store):
        super().__init__(folder, handler=STORES[store])
        self.root = STORES[store].root
        self.options = STORES[store].options(self.url)
        self.refusal = lambda request: None  # a status, the store's code and more headers
        self.signature = "1"  # of the redirects that are valid now
        self.asked = []


class _Cloud(Handler):
    def _answer(self, fault):
        self.server.asked.append(self.path)
        place = urlsplit(self.path)
        self.query = dict(parse_qsl(place.query))
        if refusal := self.server.refusal(self):
            self.refuse(*refusal)
        else:
            self.serve(unquote(place.path))

    def send_object(self, key, absent_code, **headers):
        path = self.server.folder / key
        if not path.is_file():
            self.refuse(404, absent_code)
        elif self.headers.get("If-Match", "").strip('"') not in ("", etag_of(path)):
            self.refuse(412, "PreconditionFailed")
        else:
            self._send_file(path, None, **headers)

    def page_by(self, token_name):
        return self.page(*(self.query.get(name, "") for name in ("prefix", "delimiter", token_name)))

    def page(self, prefix, delimiter, token):
        """Pairs of a key and its file, or None for a folder, and the next token."""
        entries = {}
        for path in self.server.folder.rglob("*"):
            key = str(path.relative_to(self.server.folder))
            if path.is_file() and key.startswith(prefix):
                folder, mark, _ = key[len(prefix) :].partition(delimiter or "\0")
                entries[prefix + folder + mark] = None if mark else path
        stop = int(token or 0) + PAGE_KEYS
        return sorted(entries.items())[stop - PAGE_KEYS : stop], str(stop) if stop < len(entries) else ""

    def refuse(self, status, code, headers=None):
        words = escape(f"Refused {self.headers['Authorization']} for {self.path}")
        self._reply(status, f"<Error><Code>{code}</Code><Message>{words}</Message></Error>".encode(), headers)


class _S3(_Cloud):
    root = "s3://bucket"

    @staticmethod
    def options(url):
        return {"endpoint_url": url, "key": "dummy", "secret": SECRET, "token": SECRET}

    def serve(self, path):
        if "list-type" not in self.query:
            return self.send_object(path.removeprefix("/bucket/"), "NoSuchKey")
        entries, token = self.page_by("continuation-token")
        body = f"<IsTruncated>{str(bool(token)).lower()}</IsTruncated><EncodingType>url</EncodingType>"
        body += f"<NextContinuationToken>{token}</NextContinuationToken>"
        for key, file in entries:
            if file is None:
                body += f"<CommonPrefixes><Prefix>{quote(key)}</Prefix></CommonPrefixes>"
            else:
                details = f'<Size>{file.stat().st_size}</Size><ETag>"{etag_of(file)}"</ETag>'
                body += f"<Contents><Key>{quote(key).replace('%20', '+')}</Key>{details}</Contents>"
        self._reply(200, f"<ListBucketResult>{body}</ListBucketResult>".encode())


class _GCS(_Cloud):
    root = "gs://bucket"

    @staticmethod
    def options(url):
        return {"endpoint_url": url, "token": "anon", "project": "dummy"}

    def serve(self, path):
        key = path.partition("/b/bucket/o")[2][1:]
        file = self.server.folder / key
        if not key:
            entries, token = self.page_by("pageToken")
            items = [self.item(key, file) for key, file in entries if file]
            page = {"items": items, "prefixes": [key for key, file in entries if not file]}
            self._reply(200, json.dumps(page | ({"nextPageToken": token} if token else {})).encode())
        elif not file.is_file():
            self.refuse(404, "notFound")
        elif self.query.get("alt") != "media":
            self._reply(200, json.dumps(self.item(key, file)).encode())
        elif self.query.get("ifGenerationMatch") not in (None, generation := str(file.stat().st_mtime_ns)):
            self.refuse(412, "conditionNotMet")
        else:
            self._send_file(file, None, **{"x-goog-generation": generation})

    def item(self, key, file):
        return {"name": key, "size": str(file.stat().st_size), "generation": str(file.stat().st_mtime_ns)}

    def refuse(self, status, code, headers=None):
        error = {"code": status, "message": "Refused", "errors": [{"reason": code}]}
        self._reply(status, json.dumps({"error": error}).encode(), headers)


class _Azure(_Cloud):
    root = "az://bucket"

    @staticmethod
    def options(url):
        key = base64.b64encode(SECRET.encode()).decode()
        return {"connection_string": f"AccountName=dummy;AccountKey={key};BlobEndpoint={url}/dummy"}

    def serve(self, path):
        if self.headers.get("Range", "").startswith("bytes=-"):
            return self.refuse(400, "InvalidHeaderValue")
        if "comp" not in self.query:
            return self.send_object(path.removeprefix("/dummy/bucket/"), "BlobNotFound")
        entries, token = self.page_by("marker")
        body = ""
        for key, file in entries:
            if file is None:
                body += f"<BlobPrefix><Name>{escape(key)}</Name></BlobPrefix>"
            else:
                details = f"<Content-Length>{file.stat().st_size}</Content-Length><Etag>{etag_of(file)}</Etag>"
                body += f"<Blob><Name>{escape(key)}</Name><Properties>{details}</Properties></Blob>"
        body = f"<EnumerationResults><Blobs>{body}</Blobs><NextMarker>{token}</NextMarker></EnumerationResults>"
        self._reply(200, body.encode("utf-8-sig"))


class _Hub(_Cloud):
    """It redirects to a signed URL under another name of this host, whose ETags are not the Hub's."""

    root = "hf://datasets/me/rows"

    @staticmethod
    def options(url):
        return {"endpoint": url, "token": SECRET}

    def serve(self, path):
        if path == "/cdn":
            is_valid = self.query["signature"] == self.server.signature and "Authorization" not in self.headers
            return self.send_object(self.query["key"], "NoSuchKey") if is_valid else self._reply(403)
        if path.startswith("/api/"):
            return self.send_tree(path.partition("/tree/main")[2].strip("/"))
        key = path.partition("/resolve/main/")[2]
        if not (self.server.folder / key).is_file():
            return self.refuse(404, "EntryNotFound")
        query = urlencode({"key": key, "signature": self.server.signature})
        location = f"http://localhost:{self.server.server_port}/cdn?{query}"
        self._reply(302, headers={"Location": location, "X-Linked-ETag": f'"oid{etag_of(self.server.folder / key)}"'})

    def send_tree(self, folder):
        delimiter = "" if self.query["recursive"] == "True" else "/"
        entries, token = self.page(folder and f"{folder}/", delimiter, self.query.get("cursor"))
        if not entries:
            return self.refuse(404, "EntryNotFound")
        items = [{"type": "directory", "path": key.rstrip("/")} for key, file in entries if not file]
        for key, file in entries:
            if file:
                size = file.stat().st_size
                items.append({"type": "file", "path": key, "size": size, "lfs": {"oid": f"oid{etag_of(file)}"}})
        following = f"{self.server.url}{urlsplit(self.path).path}?{urlencode(self.query | {'cursor': token})}"
        self._reply(200, json.dumps(items).encode(), {"Link": f'<{following}>; rel="next"'} if token else {})

    def refuse(self, status, code, headers=None):
        self._reply(status, headers={"X-Error-Code": code, "X-Error-Message": "Refused", **(headers or {})})


STORES = {"s3": _S3, "gs": _GCS, "az": _Azure, "hf": _Hub}
