"""Locks on files, between threads and processes. A kill ends them.

They only save work: their holder may be stopped, so nobody waits for one for long, and nothing is wrong without them.
"""

import contextlib
import os
import struct
import sys
import time
from collections.abc import Iterator

import filelock

if sys.platform != "win32":
    import fcntl

PATIENCE_SECONDS = 10
HAS_RANGES = sys.platform == "linux"  # elsewhere, locks on ranges do not keep threads apart, so whole files are locked

_POLL_SECONDS = 0.001
_FLOCK = struct.Struct("hhqqi4x")  # Linux's `struct flock`: type, whence, start, length and process id


def try_lock(descriptor: int, first: int, stop: int) -> bool:
    """Lock a range against all who have opened the file themselves. False if one of them holds any of it."""
    try:
        if sys.platform != "linux":
            return filelock.lock_descriptor(descriptor, blocking=False)
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, first, stop - first, 0))
    except BlockingIOError:
        return False
    except OSError:  # this file system has no locks
        pass
    return True


def unlock(descriptor: int) -> None:
    """End all locks of a descriptor. Closing it is not enough while a forked child has a copy."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0))
        else:
            filelock.unlock_descriptor(descriptor)


@contextlib.contextmanager
def locked(descriptor: int, first: int = 0, stop: int = 1) -> Iterator[None]:
    """Hold a lock, or go on without it once patience runs out."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    try:
        while not try_lock(descriptor, first, stop) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        yield
    finally:
        unlock(descriptor)
