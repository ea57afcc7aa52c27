"""Mapping a function over files on threads, so that their waits for storage overlap."""

import contextvars
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from batchloom.storage.urls import Url
from batchloom.threads import Call, ThreadPool

Item = TypeVar("Item")
Result = TypeVar("Result")

IN_FLIGHT = 32  # how many threads wait for storage at once
_SLOW_WAIT_SECONDS = 0.0005  # far above a local disk's cache, and about a round trip to a file server
_SLOW_FILES_IN_A_ROW = 3  # a single wait may only be a busy machine
_ITEMS_BETWEEN_LOOKS = 16


def parallel_map(
    function: Callable[[Item], Result], items: Iterable[Item], most: int = IN_FLIGHT
) -> Generator[Result, None, None]:
    """Like `map`, on threads that run at most `most` items ahead of the caller and see its context variables."""
    remaining = iter(items)
    pool = ThreadPool(most, "batchloom-io")
    pending: deque[Call[Result]] = deque()
    try:
        while True:
            for item in islice(remaining, most - len(pending)):
                context = contextvars.copy_context()
                pending.append(pool.submit(context.run, function, item))
            if not pending:
                break
            yield pending.popleft().result()
    finally:
        # After an error or an early stop, the caller does not wait for the calls that are still running.
        for call in pending:
            call.cancel()
        pool.shutdown(wait=not pending)


def parallel_map_if_slow(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Like `list(map(...))`, on threads where storage makes the calls wait."""
    return list(map_until_slow(function, function, items))


def map_until_slow(
    function: Callable[[Item], Result], on_threads: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Result]:
    """Like `map`, in the calling thread. From the first URL, or once that thread is seen to wait, `on_threads` goes on.

    Where storage does not make it wait, threads would only add cost.
    """
    slow_items = 0
    watch = WaitWatch()
    stride = 1  # items between two looks at the clocks, which cost as much as a quick call
    last_look = -1
    for index, item in enumerate(items):
        if index - last_look >= stride:
            has_waited = watch.has_waited()
            slow_items = slow_items + 1 if has_waited else 0
            stride = 1 if has_waited or index < _ITEMS_BETWEEN_LOOKS else _ITEMS_BETWEEN_LOOKS
            last_look = index
        if isinstance(item, Url) or slow_items >= _SLOW_FILES_IN_A_ROW:
            yield from parallel_map(on_threads, items[index:])
            return
        yield function(item)


class WaitWatch:
    """Tells whether the thread that made it waits for storage."""

    def __init__(self) -> None:
        self._idle = _idle_clock()
        self._waits = _wait_count()

    def has_waited(self) -> bool:
        """Since the last call. Having made way for another process does not count."""
        idle, self._idle = self._idle, _idle_clock()
        if self._idle - idle <= _SLOW_WAIT_SECONDS:
            return False
        waits, self._waits = self._waits, _wait_count()
        return waits is None or waits != self._waits


def _wait_count() -> int | None:
    """How often this thread has had to wait, where the system says."""
    try:
        from resource import RUSAGE_THREAD, getrusage
    except ImportError:  # only Linux has it
        return None
    return getrusage(RUSAGE_THREAD).ru_nvcsw or None  # some sandboxes always give 0


def _idle_clock() -> float:
    """A clock, in seconds, that advances only while this thread is not running."""
    return time.perf_counter() - time.thread_time()
