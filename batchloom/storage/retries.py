"""Retrying with exponential backoff when storage fails in a way that may pass."""

import errno
import logging
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from batchloom.errors import DataError, StorageUnavailable
from batchloom.storage.protocol import Count, count_nothing

Result = TypeVar("Result")

log = logging.getLogger("batchloom")

MAX_ATTEMPTS = 10
FIRST_PAUSE_SECONDS = 0.05  # it doubles, so all pauses together are up to 26 s
_MAX_TOTAL_SECONDS = 120  # attempts that hang must end well before a loader's default `timeout`
_TRANSIENT_ERRNOS = frozenset(
    {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ECONNRESET, errno.ECONNABORTED, errno.ENOTCONN, errno.EHOSTDOWN}
)
_jitter_rng = random.SystemRandom()  # the global generator belongs to the user's seed


class TransientFailure(Exception):
    """A request failed, and another attempt may succeed."""


class OutOfAttempts(StorageUnavailable):
    """A failure seemed transient, but outlasted all attempts."""


def is_transient(error: BaseException) -> bool:
    """Whether another attempt may succeed."""
    if isinstance(error, TransientFailure) or getattr(error, "errno", None) in _TRANSIENT_ERRNOS:
        return True
    if isinstance(error, DataError):
        return isinstance(error.__cause__, OSError) and is_transient(error.__cause__)

    # h5py raises several types for a failed read, and only HDF5's text gives the number.
    match = re.search(r"\berrno = (\d+), error message", str(error))
    return match is not None and int(match[1]) in _TRANSIENT_ERRNOS


def retry(
    action: Callable[[], Result],
    path: str,
    count: Count = count_nothing,
    recover: Callable[[], object] | None = None,
) -> Result:
    """Return the result of `action`. After a transient failure: pause, call `recover`, and try again.

    Other errors pass through. When the attempts or the time run out, it raises `OutOfAttempts`, which names `path`.
    """
    started = time.monotonic()
    attempt = 1
    while True:
        try:
            if attempt > 1 and recover is not None:
                recover()
            return action()
        except Exception as error:
            if isinstance(error, StorageUnavailable) or not is_transient(error):
                raise
            pause = pause_after(error, path, attempt, started)
        count(retries=1)
        time.sleep(pause)
        attempt += 1


def pause_after(failure: Exception, path: str, attempt: int, started: float) -> float:
    """The seconds to wait after a transient failure. Raises `OutOfAttempts` if it was the last."""
    if attempt >= MAX_ATTEMPTS or time.monotonic() - started > _MAX_TOTAL_SECONDS:
        raise _out_of_attempts(failure, path, attempt) from None
    log.debug("%s: %s. Trying again.", path, str(failure))
    longest = FIRST_PAUSE_SECONDS * 2 ** (attempt - 1)
    return _jitter_rng.uniform(longest / 2, longest)  # ranks that failed together should not come back together


def _out_of_attempts(failure: Exception, path: str, attempts: int) -> OutOfAttempts:
    remedy = "Check the storage, then resume."
    if isinstance(failure, DataError):
        message = f"{failure} That lasted for {attempts} attempts. {remedy}"
        return OutOfAttempts(message, file=failure.file, field=failure.field, rows=failure.rows)
    return OutOfAttempts(f"{path}: it cannot be read, after {attempts} attempts ({failure}). {remedy}", file=str(path))
