"""URLs that are safe to show: as text they have no login and no query."""

import glob
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl, quote, unquote

from batchloom.storage.protocol import Stat
from batchloom.storage.settings import StorageSettings, current_settings

_HIDDEN = "<hidden>"
_SCHEME = re.compile(r"(?:[a-z][a-z0-9+.-]*::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)[^/?#]*@")
_USER = re.compile(r"(?<=://)[^/?#:\[]*:(?!:)")  # or a host, before its port
_LIKELY_HOST = re.compile(r"[\w-]+(\.[\w-]+)+(:\d+)?|localhost(:\d+)?|[\w-]+:\d+|\[.*")
_HOST_AND_PORT = re.compile(r"([\w-]+(\.[\w-]+)+|localhost):\d+[/?#]|[\w-]+:\d+/(?!.*@[^/@]*[.:][^/@]*/)")
_HOST_AFTER_LOGIN = re.compile(r"@([\w.-]+(?::\d+)?|\[[\w:]+\](?::\d+)?)(?=[/?]|$)")
_UNSAFE_IN_LOGIN = re.compile(r"""[/?#@\s'"\[\]\\]|\$(?=\{)""")
URL_IN_TEXT = re.compile(r"[a-z][a-z0-9+.-]+://[^\s'\"]+", re.IGNORECASE)
_SCHEMES_WITHOUT_LOGIN = ("abfs", "abfss", "az", "wasb", "wasbs", "oci")  # these write `container@account`
_OTHER_SPELLINGS = {
    "https": "http", "s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az", "ssh": "sftp", "arrow_hdfs": "hdfs",
}  # fmt: skip
_MIN_SECRET_LENGTH = 4  # hiding shorter values would blank out parts of ordinary words


def is_url(text: str) -> bool:
    return "://" in text and _SCHEME.match(text) is not None


def scheme_of(address: str) -> str:
    return address.partition(":")[0].lower()


def protocol_of(address: str) -> str:
    """The scheme, in one spelling for all that lead to the same file system."""
    scheme = scheme_of(address)
    return _OTHER_SPELLINGS.get(scheme, scheme)


def is_web(address: str) -> bool:
    return scheme_of(address) in ("http", "https")


def split_query(address: str) -> tuple[str, str]:
    """The address without its query, and the query with its `?`."""
    if "?" not in address:
        return address, ""
    if "http://" in address or "https://" in address:
        mark = re.search(r"\?", address)
    else:
        mark = re.search(r"\?[\w.-]+=", address)  # outside HTTP, a `?` that starts no `name=` is a wildcard
    if mark is None:
        return address, ""
    return address[: mark.start()], address[mark.start() :]


def without_secrets(address: str) -> str:
    """The address without its login and its query."""
    bare, _ = split_query(with_escaped_login(address))
    if "@" not in bare or scheme_of(bare) in _SCHEMES_WITHOUT_LOGIN:
        return bare
    return _LOGIN.sub("", bare)


def secrets_of(address: str) -> tuple[str, str]:
    """The login without its `@`, and the query with its `?`. Either may be empty."""
    bare, query = split_query(address)
    login = None if scheme_of(bare) in _SCHEMES_WITHOUT_LOGIN else _LOGIN.search(bare)
    return "" if login is None else login[0].removesuffix("@"), query


def with_escaped_login(address: str) -> str:
    """The address with `%` escapes in a password that was typed with `/`, `?`, `#` or the like."""
    user = _USER.search(address) if "@" in address else None
    if user is None or scheme_of(address) in _SCHEMES_WITHOUT_LOGIN:
        return address
    start = user.end()
    hosts = list(_HOST_AFTER_LOGIN.finditer(address, start))
    if not hosts or _HOST_AND_PORT.match(address, user.start()):  # then any `@` is in the path
        return address

    # The path may have an `@` too. So the login ends at the first that a likely host follows.
    end = next((host for host in hosts if _LIKELY_HOST.fullmatch(host[1])), hosts[-1]).start()
    password = _UNSAFE_IN_LOGIN.sub(lambda match: quote(match[0], safe=""), address[start:end])
    return address[:start] + password + address[end:]


def has_secrets(value: object) -> bool:
    """Whether a value is a URL with a login or a query."""
    return isinstance(value, str) and is_url(value) and without_secrets(value) != value


class _UrlParts(NamedTuple):
    """An address cut around its path. Joined, the parts give the address again."""

    prefix: str  # up to and with `://`
    path: str  # from the host on, still quoted
    suffix: str  # further links of a chain, and the query


class Url(str):
    """A URL that stands wherever a path does. As a string it is safe for messages and logs.

    In a chain such as `zip://a.h5::s3://bucket/all.zip`, the path is that of the first link.

    Attributes:
        address: The whole URL, with its secrets. Requests go there.
        settings: The storage settings that were current when the URL was made.
        info: What the store last said about the object, if it has been asked or has listed it.
    """

    address: str
    settings: StorageSettings
    info: Stat | None

    def __new__(cls, address: str, settings: StorageSettings | None = None) -> Self:
        url = super().__new__(cls, without_secrets(address))
        url.address = with_escaped_login(address)
        url.settings = settings or current_settings()
        url.info = None
        return url

    def __reduce__(self) -> tuple[type, tuple[str, StorageSettings]]:
        return Url, (self.address, self.settings)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Url):
            return self.address == other.address  # the query may be all that tells two files apart
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    @property
    def path(self) -> str:
        """The part from the host on, as a file system would spell it."""
        path = self._parts().path
        return unquote(path) if is_web(self) else path

    @property
    def name(self) -> str:
        """The last part of the path."""
        return self.path.rpartition("/")[2]

    @property
    def origin(self) -> str:
        """The scheme and the host, as in `s3://bucket`."""
        scheme, _, rest = str(self).partition("://")
        host = rest.partition("/")[0]
        return f"{scheme}://{host}"

    @property
    def parent(self) -> "Url":
        path = self._parts().path.rstrip("/")
        return self._with_path(path.rpartition("/")[0])

    def child(self, name: str) -> "Url":
        """The URL of `name` inside this folder. `name` may have several parts, and `..` among them."""
        path = self._parts().path.rstrip("/")
        for part in name.split("/"):
            if part == ".." and "/" in path:
                path = path.rpartition("/")[0]
            elif part not in ("", "."):
                quoted = quote(part, safe="*[]=,+@") if is_web(self) else part
                path = f"{path}/{quoted}" if path else quoted
        return self._with_path(path)

    def edited(self, edit: Callable[[str], str]) -> "Url":
        """The URL with another path, before any query."""
        return self._with_path(edit(self._parts().path))

    @property
    def options(self) -> dict[str, Any]:
        """A copy of the `storage_options` for this URL: those under its protocol, and those under none."""
        options = self.settings.storage_options
        by_protocol = dict(filter(_is_for_a_protocol, options.items()))
        shared = {key: value for key, value in options.items() if key not in by_protocol}

        def options_for(link: str) -> dict[str, Any]:
            spellings = [key for key in by_protocol if protocol_of(key) == protocol_of(link)]
            return dict(by_protocol.get(scheme_of(link), by_protocol[spellings[0]]) if spellings else {})

        if by_protocol and "::" in self and not is_web(self):  # fsspec shares them out among the links of a chain
            return shared | {scheme_of(link): options_for(link) for link in self.split("::")}
        return shared | options_for(self)

    def scrub(self, message: str) -> str:
        """A library's message, without any secret that it may have copied from the address or the options."""
        message = URL_IN_TEXT.sub(lambda match: without_secrets(match[0]), message)
        for secret in sorted(self._secrets(), key=len, reverse=True):  # the longest first: one may contain another
            if len(secret) >= _MIN_SECRET_LENGTH:
                message = message.replace(secret, _HIDDEN)
        return message

    def _secrets(self) -> Iterator[str]:
        query = split_query(self.address)[1].removeprefix("?")
        yield query
        for login in _LOGIN.findall(self.address):
            for part in login.removesuffix("@").split(":"):
                yield from (part, unquote(part))
        for _, value in parse_qsl(query):
            yield value
        for _, text in texts_in(self.settings.storage_options):
            yield text

    def _parts(self) -> _UrlParts:
        bare, query = split_query(self.address)
        scheme, separator, rest = bare.partition("://")
        if is_web(bare):
            return _UrlParts(scheme + separator, rest, query)
        path, chain_mark, links = rest.partition("::")
        return _UrlParts(scheme + separator, path, chain_mark + links + query)

    def _with_path(self, path: str) -> "Url":
        parts = self._parts()
        return Url(parts.prefix + path + parts.suffix, self.settings)


def has_wildcard(url: Url) -> bool:
    return glob.has_magic(path_below_host(url))


def path_below_host(url: Url) -> str:
    # The host of a web URL is left out, since an IPv6 host has brackets. Other protocols may have no host at all.
    return url.path.partition("/")[2] if is_web(url) else url.path


def _is_for_a_protocol(option: tuple[str, Any]) -> bool:
    import fsspec  # slow to import

    key, value = option
    return isinstance(value, Mapping) and (protocol_of(key) in fsspec.available_protocols() or key in fsspec.registry)


def texts_in(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Every string among the values of nested containers, after its dotted key."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from texts_in(item, f"{path}.{key}".lstrip("."))
