"""Turning the errors of remote stores' libraries into ours, which give the remedy and no secret."""

from http import HTTPStatus

from batchloom.errors import StorageUnavailable
from batchloom.storage.retries import TransientFailure, is_transient
from batchloom.storage.urls import Url, scheme_of

OBJECT_CHANGED = "the object was changed or replaced after it was opened. Leave objects alone during a run"

_MAX_DETAIL_LENGTH = 300  # how much of a library's message is quoted
_EXTRA_BY_SCHEME = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}
_PACKAGE_BY_EXTRA = {"s3": "s3fs", "gcs": "gcsfs", "http": "aiohttp"}

_CLIENT_ERROR_STATUSES = range(400, 500)
_SERVER_ERROR_STATUSES = range(500, 600)
_TRANSIENT_STATUSES = {HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS, *_SERVER_ERROR_STATUSES}
_TRANSIENT_STATUSES -= {HTTPStatus.NOT_IMPLEMENTED, HTTPStatus.HTTP_VERSION_NOT_SUPPORTED}

# Exception classes are matched by name, since aiohttp and botocore may not be installed.
_TRANSIENT_TYPES = {
    "ClientConnectionError", "ClientPayloadError", "HTTPClientError", "IncompleteReadError", "IncompleteRead",
    "ResponseParserError", "ConnectionError", "TimeoutError",
}  # fmt: skip
_NO_CONNECTION_TYPES = {
    "ClientConnectorError", "EndpointConnectionError", "ConnectionRefusedError", "ConnectionTimeoutError",
    "ConnectTimeoutError",
}  # fmt: skip
_NO_LOGIN_TYPES = {"PermissionError", "NoCredentialsError", "PartialCredentialsError"}


class PermanentFailure(Exception):
    """Raised by a client for a request that can never succeed. The message gives the cause and the remedy."""


class HTTPStatusError(Exception):
    """Raised by a client for a reply that has an error status."""

    def __init__(self, code: int) -> None:
        super().__init__(f"HTTP status {code}")
        self.code = code


class ObjectNotFound(StorageUnavailable):
    """The store has no such object."""


class ObjectChanged(StorageUnavailable):
    """The object is no longer the version that was opened."""


class AccessDenied(StorageUnavailable):
    """The store refuses the login."""


def translate_error(error: Exception, url: Url, retry_connection: bool) -> Exception:
    """What to raise for a failed request: a `TransientFailure` if it is worth another attempt, else a `DataError`.

    `retry_connection` says whether a failure to connect is worth another attempt.
    """
    type_names = {base.__name__ for base in type(error).__mro__}
    status = _http_status(error)
    if status is None:
        detail = url.scrub(f"{type(error).__name__}: {error}")[:_MAX_DETAIL_LENGTH]
    else:
        detail = f"HTTP status {status}"

    def permanent(cause: str, error_type: type[StorageUnavailable] = StorageUnavailable) -> StorageUnavailable:
        return error_type(f"{url}: {cause}.", file=str(url))

    if isinstance(error, TransientFailure):
        return TransientFailure(str(error))
    if isinstance(error, PermanentFailure):
        return permanent(str(error))
    if isinstance(error, ImportError):
        return permanent(_how_to_install(url, detail))
    if isinstance(error, NotImplementedError):
        return permanent("this store cannot list folders or read ranges. Name the files, or copy them to a disk")
    if status == HTTPStatus.NOT_FOUND or isinstance(error, FileNotFoundError):
        return permanent("there is no such object. Check the URL", ObjectNotFound)
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) or type_names & _NO_LOGIN_TYPES:
        remedy = "Check the credentials, in `storage_options` or the environment, and that none has expired"
        return permanent(f"access is refused ({detail}). {remedy}", AccessDenied)
    if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
        return permanent(OBJECT_CHANGED)

    tls_failed = any("SSL" in name or "Certificate" in name for name in type_names)
    if tls_failed or (type_names & _NO_CONNECTION_TYPES and not retry_connection):
        return permanent(f"the store cannot be reached ({detail}). Check the URL, the endpoint and the network")
    if _may_pass(error, status, type_names):
        return TransientFailure(detail)
    return permanent(f"it cannot be read ({detail}). Check the URL and `storage_options`")


def _may_pass(error: Exception, status: int | None, type_names: set[str]) -> bool:
    if "RequestTimeout" in str(error.__cause__):  # botocore reports a timeout on the store's side as status 400
        return True
    if status is not None:
        return status in _TRANSIENT_STATUSES
    return bool(type_names & _TRANSIENT_TYPES) or is_transient(error)


def _http_status(error: BaseException | None) -> int | None:
    """The HTTP status that an error carries, or else the first of its causes that carries one."""
    while error is not None:
        status = _own_http_status(error)
        if status:
            return status
        error = error.__cause__
    return None


def _own_http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")

    candidates = (
        getattr(error, "status", None),
        getattr(error, "status_code", None),
        vars(error).get("code"),
        getattr(response, "status_code", None),
    )
    for code in candidates:
        if isinstance(code, int) and (code in _CLIENT_ERROR_STATUSES or code in _SERVER_ERROR_STATUSES):
            return code
    return None


def _how_to_install(url: Url, detail: str) -> str:
    scheme = scheme_of(url)
    if scheme not in _EXTRA_BY_SCHEME:
        return f"fsspec lacks a package for it ({detail})"
    extra = _EXTRA_BY_SCHEME[scheme]
    return f"reading {scheme}:// needs batchloom's `{extra}` extra. Run `pip install {_PACKAGE_BY_EXTRA[extra]}`"
