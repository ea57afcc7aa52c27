"""Trying again when storage fails in a way that may pass."""

import errno
import logging
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from batchloom.errors import DataError, StorageUnavailable

Result = TypeVar("Result")
Count = Callable[..., None]  # takes amounts by name, as `Store.count` does

log = logging.getLogger("batchloom")

ATTEMPTS = 10
FIRST_PAUSE_SECONDS = 0.05  # it doubles, so all pauses together are up to 26 s
_MOST_SECONDS = 120  # attempts that hang must end well before a loader's default `timeout`
_PASSING_ERRNOS = frozenset(
    {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ECONNRESET, errno.ECONNABORTED, errno.ENOTCONN, errno.EHOSTDOWN}
)
_jitter = random.SystemRandom()  # the global generator belongs to the user's seed


class Transient(Exception):
    """A request failed, and another may succeed."""


class OutOfAttempts(StorageUnavailable):
    """A failure that seemed transient has not passed."""


def count_nothing(**amounts: float) -> None:
    """For work that belongs to no loader."""


def is_transient(error: BaseException) -> bool:
    if isinstance(error, Transient) or getattr(error, "errno", None) in _PASSING_ERRNOS:
        return True
    if isinstance(error, DataError):
        return isinstance(error.__cause__, OSError) and is_transient(error.__cause__)
    # h5py has several types for a failed read, and only HDF5's text gives the number.
    match = re.search(r"\berrno = (\d+), error message", str(error))
    return match is not None and int(match[1]) in _PASSING_ERRNOS


def retried(
    action: Callable[[], Result],
    path: str,
    count: Count = count_nothing,
    recover: Callable[[], object] | None = None,
) -> Result:
    """The result of `action`. After a transient failure comes a pause, then `recover`, then another attempt."""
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
            if attempt >= ATTEMPTS or time.monotonic() - started > _MOST_SECONDS:
                raise _given_up(error, path, attempt) from None
            log.debug("%s: %s. Trying again.", path, str(error))
        count(retries=1)
        # Ranks that failed together should not come back together.
        time.sleep(FIRST_PAUSE_SECONDS * 2 ** (attempt - 1) * _jitter.uniform(0.5, 1))
        attempt += 1


def _given_up(failure: Exception, path: str, attempts: int) -> OutOfAttempts:
    remedy = "Check the storage, then resume."
    if isinstance(failure, DataError):
        message = f"{failure} That lasted for {attempts} attempts. {remedy}"
        return OutOfAttempts(message, file=failure.file, field=failure.field, rows=failure.rows)
    return OutOfAttempts(f"{path}: it cannot be read, after {attempts} attempts ({failure}). {remedy}", file=str(path))
