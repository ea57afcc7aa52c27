"""Mapping a function over items in forked processes, for work that holds the GIL or h5py's lock."""

import contextlib
import gc
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_PROCESSES = 8  # the caller takes in their results, and cannot keep up with more
_PATIENCE_SECONDS = 30  # for one item. A child may wait for a lock that another thread held at the fork


@dataclass
class _Child:
    pid: int
    pipe: Connection
    heard_at: float = field(default_factory=time.monotonic)  # so that the waits for hung children overlap


def process_count() -> int:
    """How many children are worth forking. 1 means none: only on Linux do the system's libraries survive a fork."""
    return min(_MOST_PROCESSES, len(os.sched_getaffinity(0))) if sys.platform == "linux" else 1


def forked_map(function: Callable[[Item], Result], items: Sequence[Item]) -> Generator[Result | None, None, None]:
    """Like `map`. It gives None where a child has raised, died or hung, and the caller then does that work itself."""
    count = min(process_count(), len(items))
    children: dict[int, _Child] = {}
    try:
        with contextlib.suppress(OSError):  # out of memory, processes or descriptors
            for number in range(count):
                children[number] = _start(function, items[number::count], [child.pipe for child in children.values()])
        for index in range(len(items)):
            yield _next_result(children, index % count)
    finally:
        for child in children.values():
            _end(child)


def _start(function: Callable[[Item], object], items: Sequence[Item], others: list[Connection]) -> _Child:
    receiver, sender = Pipe(duplex=False)
    # Against warnings about threads, for which there is the time limit. `catch_warnings` is not safe among threads.
    warnings.filterwarnings("ignore", module=__name__)
    with sender:
        pid = os.fork()
        if pid == 0:
            _serve(function, items, sender, [receiver, *others])
    return _Child(pid, receiver)


def _serve(
    function: Callable[[Item], object], items: Sequence[Item], sender: Connection, others: list[Connection]
) -> NoReturn:
    try:
        gc.freeze()  # a collection would copy the parent's pages, and might finalise its objects
        for number in signal.valid_signals():  # the parent's handlers might save a checkpoint, or requeue its job
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        warnings.simplefilter("error", UserWarning)  # the parent then does the work, and gives the warning
        for other in others:  # so that sending fails once the parent is gone
            other.close()
        for item in items:
            sender.send(function(item))
    finally:
        os._exit(0)


def _next_result(children: dict[int, _Child], number: int) -> Result | None:
    if number not in children:
        return None
    child = children[number]
    with contextlib.suppress(EOFError, OSError):
        if child.pipe.poll(max(0, child.heard_at + _PATIENCE_SECONDS - time.monotonic())):
            result = child.pipe.recv()
            child.heard_at = time.monotonic()
            return result
    _end(children.pop(number))
    return None


def _end(child: _Child) -> None:
    child.pipe.close()
    with contextlib.suppress(ChildProcessError, ProcessLookupError):
        if os.waitpid(child.pid, os.WNOHANG)[0] == 0:  # it still runs, so the number is still its own
            os.kill(child.pid, signal.SIGKILL)
            os.waitpid(child.pid, 0)
