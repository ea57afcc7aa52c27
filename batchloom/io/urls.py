"""URLs as paths that can be shown: their text has no login and no query."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any, Self
from urllib.parse import parse_qsl, quote, unquote

from batchloom.io.settings import StorageSettings, current_settings

HIDDEN = "<hidden>"
_SCHEME = re.compile(r"(?:[a-z][a-z0-9+.-]*::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)[^/?#]*@")
_CONTAINER_AT_ACCOUNT = ("abfs", "abfss", "az", "wasb", "wasbs", "oci")  # there, `name@` is no login
_LEAST_SECRET_LENGTH = 4  # shorter values would blank out parts of ordinary words


def is_url(text: str) -> bool:
    return "://" in text and _SCHEME.match(text) is not None


def scheme_of(address: str) -> str:
    return address.partition(":")[0].lower()


def is_web(address: str) -> bool:
    return scheme_of(address) in ("http", "https")


def split_query(address: str) -> tuple[str, str]:
    """The query keeps its `?`. Outside HTTP, a `?` that starts no `name=` is a wildcard."""
    mark = re.search(r"\?" if "http://" in address or "https://" in address else r"\?[\w.-]+=", address)
    return (address, "") if mark is None else (address[: mark.start()], address[mark.start() :])


def without_secrets(address: str) -> str:
    bare = split_query(address)[0]
    return bare if scheme_of(bare) in _CONTAINER_AT_ACCOUNT else _LOGIN.sub("", bare)


def has_secrets(value: object) -> bool:
    return isinstance(value, str) and is_url(value) and without_secrets(value) != value


class Url(str):
    """As text it is safe for messages and logs. Requests go to `address`, with the options in `settings`.

    In a chain such as `zip://a.h5::s3://bucket/all.zip`, the path is that of the first link.
    """

    address: str
    settings: StorageSettings
    known: Any  # what the store last said about it, so that one opening asks once

    def __new__(cls, address: str, settings: StorageSettings | None = None) -> Self:
        url = super().__new__(cls, without_secrets(address))
        url.address = address
        url.settings = settings or current_settings()
        url.known = None
        return url

    def __reduce__(self) -> tuple[type, tuple[str, StorageSettings]]:
        return Url, (self.address, self.settings)

    def __eq__(self, other: object) -> bool:
        """A query may be all that tells two files apart."""
        return self.address == other.address if isinstance(other, Url) else str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def _parts(self) -> tuple[str, str, str]:
        """Up to `://`, the path from the host on, and what follows it."""
        bare, query = split_query(self.address)
        scheme, mark, rest = bare.partition("://")
        path, chain, links = rest.partition("::") if not is_web(bare) else (rest, "", "")
        return scheme + mark, path, chain + links + query

    @property
    def path(self) -> str:
        """From the host on, as a file system would spell it."""
        path = self._parts()[1]
        return unquote(path) if is_web(self) else path

    def _with_path(self, path: str) -> "Url":
        start, _, end = self._parts()
        return Url(start + path + end, self.settings)

    def with_suffix(self, suffix: str) -> "Url":
        return self._with_path(posixpath.splitext(self._parts()[1])[0] + suffix)

    def appended(self, text: str) -> "Url":
        return self._with_path(self._parts()[1] + text)

    @property
    def parent(self) -> "Url":
        return self._with_path(self._parts()[1].rstrip("/").rpartition("/")[0])

    def child(self, name: str) -> "Url":
        """`name` may have several parts, and `..` among them."""
        path = self._parts()[1].rstrip("/")
        for part in name.split("/"):
            if part == ".." and "/" in path:
                path = path.rpartition("/")[0]
            elif part not in ("", "."):
                spelled = quote(part, safe="*[]=,+@") if is_web(self) else part
                path = f"{path}/{spelled}" if path else spelled
        return self._with_path(path)

    @property
    def origin(self) -> str:
        start, _, rest = str(self).partition("://")
        return f"{start}://{rest.partition('/')[0]}"

    @property
    def options(self) -> dict[str, Any]:
        """Its `storage_options`. They may be given for each protocol, as in `{"s3": {...}, "https": {...}}`."""
        options = self.settings.storage_options
        if "::" in self and not is_web(self):  # fsspec shares them out among the links
            return dict(options)
        from fsspec import available_protocols  # slow to import

        protocols = available_protocols()
        by_protocol = all(key in protocols and isinstance(value, Mapping) for key, value in options.items())
        return dict(options.get(scheme_of(self), {}) if by_protocol else options)

    def scrubbed(self, text: str) -> str:
        """A library's message, without anything that it may have copied from the address or the options."""
        text = re.sub(r"[a-z][a-z0-9+.-]+://[^\s'\"]+", lambda url: without_secrets(url[0]), text)
        query = split_query(self.address)[1][1:]
        logins = [part for login in _LOGIN.findall(self.address) for part in login[:-1].split(":")]
        secrets = [query, *logins, *(value for _, value in parse_qsl(query)), *_texts_in(self.settings.storage_options)]
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= _LEAST_SECRET_LENGTH:
                text = text.replace(secret, HIDDEN)
        return text


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)
