"""The errors of storage, and turning what stores and their libraries say into those: with the remedy, and no secret."""

import re
import ssl
from dataclasses import dataclass
from http import HTTPStatus

from batchloom.errors import StorageUnavailable
from batchloom.storage.protocol import Stat
from batchloom.storage.retries import TransientFailure, is_transient
from batchloom.storage.urls import Url, protocol_of, scheme_of

_MAX_DETAIL_LENGTH = 300  # how much of a store's or a library's message is quoted
_EXTRA_AND_PACKAGES = {
    "http": ("http", "aiohttp"),
    "s3": ("s3", "s3fs"),
    "gs": ("gcs", "gcsfs"),
    "az": ("azure", "adlfs"),
    "hf": ("hub", "aiohttp huggingface_hub"),
}

_TRANSIENT_STATUSES = {HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS, *range(500, 600)}
_TRANSIENT_STATUSES -= {HTTPStatus.NOT_IMPLEMENTED, HTTPStatus.HTTP_VERSION_NOT_SUPPORTED}
# Stores send these with status 400 or 403. They are parts of codes, in lower case.
_TRANSIENT_CODES = (
    "throttl", "slowdown", "limitexceeded", "throughputexceeded", "toomanyrequests", "requesttimeout",
    "priorrequestnotcomplete",
)  # fmt: skip
_EXPIRED_CODES = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "RequestExpired")  # with status 400
_NEVER_FOR_ABSENCE_CODES = (*_EXPIRED_CODES, "InvalidObjectState", "RequestTimeTooSkewed")
_NO_BUCKET_CODES = ("NoSuchBucket", "ContainerNotFound", "RepoNotFound", "RevisionNotFound", "NoSuchVersion")

_CHECK_LOGIN = "Check the credentials, in `storage_options` or the environment, and that none has expired"
_REMEDY_BY_CODE = {
    "InvalidObjectState": "Restore the object from the archive first",
    "BlobArchived": "Move the blob out of the archive tier first",
    "RequestTimeTooSkewed": "Set this machine's clock",
    "PermanentRedirect": "Give the bucket's region as `client_kwargs: {region_name: ...}` in `storage_options`",
    "UserProjectMissing": "Name the project that pays, as `requester_pays` in `storage_options`",
    "GatedRepo": "Accept its terms on the Hub, and set HF_TOKEN",
    "RepoNotFound": "Check the repository's name, and for a private one set HF_TOKEN",
    "RevisionNotFound": "Check the revision after `@`",
    "NoSuchBucket": "Check the bucket's name and the endpoint",
    "ContainerNotFound": "Check the container's name and the account",
}

# Exception classes are matched by name, since aiohttp and botocore may not be installed.
_TRANSIENT_TYPES = {
    "ClientConnectionError", "ClientPayloadError", "HTTPClientError", "IncompleteReadError", "IncompleteRead",
    "ConnectionError", "TimeoutError",
}  # fmt: skip
_NO_CONNECTION_TYPES = {
    "ClientConnectorError", "EndpointConnectionError", "ConnectionRefusedError", "ConnectionTimeoutError",
}  # fmt: skip
_NO_LOGIN_TYPES = {"PermissionError", "NoCredentialsError", "PartialCredentialsError", "ClientAuthenticationError"}


class Unreadable(Exception):
    """Some bytes cannot be read. A caller that knows the file and the field turns this into a `DataError`.

    The message continues "<file>: field 'x': ", so it starts in lower case, gives the cause and then the remedy, and
    has no full stop at its end: "it is truncated. Copy or write it again".
    """


class ObjectNotFound(StorageUnavailable):
    """The storage has no such file."""


class ObjectChanged(StorageUnavailable):
    """The object is no longer the version that was opened."""


class AccessDenied(StorageUnavailable):
    """The store refuses the login, as it may also do for an object that is absent."""


class NoListing(StorageUnavailable):
    """The store does not say what a folder holds."""


class PermanentFailure(Exception):
    """Raised by a client for a request that can never succeed. The message gives the cause and the remedy."""

    def __init__(self, message: str, becomes: type[StorageUnavailable] = StorageUnavailable) -> None:
        super().__init__(message)
        self.becomes = becomes


@dataclass(eq=False)
class Refusal(Exception):
    """Raised by a client for a reply with an error status. `code` and `message` are the store's own."""

    status: int
    code: str = ""
    message: str = ""
    retry_after: float = 0  # seconds
    region: str = ""  # where S3 says that the bucket is

    def __str__(self) -> str:
        words = ": ".join(filter(None, [self.code, self.message]))
        return f"HTTP status {self.status}, {words}".removesuffix(", ")

    @property
    def is_transient(self) -> bool:
        is_throttled = bool(self.retry_after) or any(part in self.code.lower() for part in _TRANSIENT_CODES)
        return is_throttled or self.status in _TRANSIENT_STATUSES

    @property
    def is_denial(self) -> bool:
        return self.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) or self.code in _EXPIRED_CODES

    @property
    def is_absence(self) -> bool:
        """Whether it is the object that is missing, and not all around it."""
        return self.status == HTTPStatus.NOT_FOUND and self.code not in _NO_BUCKET_CODES


def require_version(expected: Stat, actual: Stat | None) -> None:
    """`actual` is None where the store says only that it has another."""
    if actual is None:
        change = f"it is no longer {expected.version!r}"
    elif actual.size != expected.size:
        change = f"from {expected.size} to {actual.size} bytes"
    elif actual.size and actual.version and expected.version and actual.version != expected.version:
        change = f"from version {expected.version!r} to {actual.version!r}, unless servers disagree on its ETag"
    else:
        return
    cause = f"the object was changed or replaced after it was opened ({change})"
    raise PermanentFailure(f"{cause}. Leave objects alone during a run, and read them from one server", ObjectChanged)


def translate_error(error: Exception, url: Url, retry_connection: bool) -> Exception:
    """What to raise for a failed request: a `TransientFailure` if it is worth another attempt, else a `DataError`.

    `retry_connection` says whether a failure to connect is worth another attempt.
    """

    def permanent(cause: str, error_type: type[StorageUnavailable] = StorageUnavailable) -> StorageUnavailable:
        return error_type(f"{url}: {cause}.", file=str(url))

    if isinstance(error, TransientFailure):
        return TransientFailure(str(error))
    if isinstance(error, PermanentFailure):
        return permanent(str(error), error.becomes)

    detail = _quoted(str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}", url)
    if isinstance(error, ImportError):
        return permanent(_how_to_install(url, detail))
    if isinstance(error, NotImplementedError):
        return permanent("this store cannot list folders or read ranges. Name the files, or copy them", NoListing)
    if isinstance(error, TypeError) and (option := re.search(r"unexpected keyword argument ('\w+')", str(error))):
        return permanent(f"`storage_options` has the unknown option {option[1]}. {_how_to_give_options(url)}")

    type_names = {base.__name__ for base in type(error).__mro__}
    if isinstance(error, ssl.SSLError):
        remedy = "Check the URL. For a certificate of your own, set SSL_CERT_FILE, or for S3 AWS_CA_BUNDLE"
        if type_names & _NO_CONNECTION_TYPES:
            return permanent(f"there is no secure connection to the store ({detail}). {remedy}")
        return TransientFailure(detail)
    if type_names & _NO_CONNECTION_TYPES and not retry_connection:
        return permanent(f"the store cannot be reached ({detail}). Check the URL, the endpoint and the network")

    refusal = error if isinstance(error, Refusal) else Refusal(_http_status(error))
    remedy = _REMEDY_BY_CODE.get(refusal.code, "")
    if refusal.is_transient or (not refusal.status and (type_names & _TRANSIENT_TYPES or is_transient(error))):
        return TransientFailure(detail)
    if refusal.status == HTTPStatus.NOT_FOUND or isinstance(error, FileNotFoundError):
        said = f" ({detail})" if refusal.code else ""
        return permanent(f"there is no such object{said}. {remedy or 'Check the URL'}", ObjectNotFound)
    if "NoCredentialsError" in type_names:
        remedy = "Give credentials in `storage_options` or the environment, or for a public bucket `anon: true`"
    if refusal.is_denial or type_names & _NO_LOGIN_TYPES:
        error_type = StorageUnavailable if refusal.code in _NEVER_FOR_ABSENCE_CODES else AccessDenied
        return permanent(f"access is refused ({detail}). {remedy or _CHECK_LOGIN}", error_type)
    return permanent(f"it cannot be read ({detail}). {remedy or 'Check the URL and `storage_options`'}")


def _quoted(message: str, url: Url) -> str:
    printable = "".join(character if character.isprintable() else " " for character in url.scrub(message))
    return " ".join(printable.split())[:_MAX_DETAIL_LENGTH]


def _http_status(error: BaseException | None) -> int:
    """The error status that a library's exception or the first of its causes carries, or else 0."""
    while error is not None:
        own = vars(error)
        reply = getattr(error, "response", None)
        if isinstance(reply, dict):  # botocore
            return reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        for status in own.get("status"), own.get("status_code"), own.get("code"), getattr(reply, "status_code", None):
            if isinstance(status, int) and status in range(400, 600):
                return status
        error = error.__cause__
    return 0


def _how_to_give_options(url: Url) -> str:
    if protocol_of(url) == "s3":
        return "Give s3fs's, such as `key`, `secret` and `endpoint_url`, and boto3's under `client_kwargs`"
    return f"Give those of fsspec's file system for {scheme_of(url)}://, and others under their own protocol"


def _how_to_install(url: Url, detail: str) -> str:
    if protocol_of(url) not in _EXTRA_AND_PACKAGES:
        return f"fsspec lacks a package for it ({detail})"
    extra, packages = _EXTRA_AND_PACKAGES[protocol_of(url)]
    return f"reading {scheme_of(url)}:// needs batchloom's `{extra}` extra. Run `pip install {packages}`"
