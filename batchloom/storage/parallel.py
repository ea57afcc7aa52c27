"""Mapping a function over files on threads, so that their waits for storage overlap."""

import contextvars
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# How many requests wait at once. At 30 ms each that is a thousand a second, about what one Python process can make.
IN_FLIGHT = 32
_SLOW_WAIT_SECONDS = 0.0005  # far above a local disk's cache, and about a round trip to a file server
_SLOW_FILES_IN_A_ROW = 3  # a single wait may only be a busy machine


def parallel_map(
    function: Callable[[Item], Result], items: Iterable[Item], most: int = IN_FLIGHT
) -> Generator[Result, None, None]:
    """Like `map`, on threads that run at most `most` items ahead of the caller and see its context variables."""
    remaining = iter(items)
    pool = ThreadPoolExecutor(most, "batchloom-io")
    pending: deque[Future[Result]] = deque()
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
        pool.shutdown(wait=not pending, cancel_futures=True)


def parallel_map_if_slow(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Like `list(map(...))`. It starts in the calling thread, and moves to threads once calls are seen to wait."""
    results = []
    detector = SlowStorageDetector()
    for item in items:
        results.append(function(item))
        if detector.is_slow():
            remaining = items[len(results) :]
            results.extend(parallel_map(function, remaining))
            break
    return results


class SlowStorageDetector:
    """Notices when storage makes the calling thread wait. Where it does not, threads would only add cost."""

    def __init__(self) -> None:
        self._slow_files = 0
        self._idle_clock = _idle_clock()

    def is_slow(self) -> bool:
        """Whether each of the last few files made the thread wait. Call it once after each file."""
        previous = self._idle_clock
        self._idle_clock = _idle_clock()
        if self._idle_clock - previous > _SLOW_WAIT_SECONDS:
            self._slow_files += 1
        else:
            self._slow_files = 0
        return self._slow_files >= _SLOW_FILES_IN_A_ROW


def _idle_clock() -> float:
    """A clock, in seconds, that advances only while this thread is not running."""
    return time.perf_counter() - time.thread_time()
