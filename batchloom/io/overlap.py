"""Waiting for many files at once."""

import contextvars
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

IN_FLIGHT = 32  # at 30 ms each, a thousand a second, which is about what one Python process can ask for
_LEAST_WAIT_SECONDS = 0.0005  # far above a local disk's cache, and about a round trip to a file server
_SLOW_IN_A_ROW = 3  # a single wait may be a busy machine


def overlapped(
    function: Callable[[Item], Result], items: Iterable[Item], most: int = IN_FLIGHT
) -> Generator[Result, None, None]:
    """Like `map`, on threads, and at most `most` ahead of the caller."""
    waiting = iter(items)
    pool = ThreadPoolExecutor(most, "batchloom-io")
    started: deque[Future[Result]] = deque()
    try:
        while True:
            for item in islice(waiting, most - len(started)):
                started.append(pool.submit(contextvars.copy_context().run, function, item))
            if not started:
                break
            yield started.popleft().result()
    finally:
        pool.shutdown(wait=not started, cancel_futures=True)


class Pace:
    """Tells storage that makes us wait from storage that does not, for which threads would only cost."""

    def __init__(self) -> None:
        self._slow_turns = 0
        self._waited = _seconds_waited()

    def is_slow(self) -> bool:
        """Call it after each file."""
        before = self._waited
        self._waited = _seconds_waited()
        self._slow_turns = self._slow_turns + 1 if self._waited - before > _LEAST_WAIT_SECONDS else 0
        return self._slow_turns >= _SLOW_IN_A_ROW


def _seconds_waited() -> float:
    return time.perf_counter() - time.thread_time()


def overlapped_if_slow(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """The results in order. Threads take over once calls are seen to wait."""
    results = []
    pace = Pace()
    for item in items:
        results.append(function(item))
        if pace.is_slow():
            return [*results, *overlapped(function, items[len(results) :])]
    return results
