"""A pool of threads that Ctrl-C cannot leave in a deadlock.

Python raises `KeyboardInterrupt` between any two calls. `with lock:` and `SimpleQueue` are safe from that, being
written in C. `Condition`, `Semaphore`, `Event` and `Future` are not, and may stay locked. So the thread that iterates
must enter none of those, which rules out `ThreadPoolExecutor`.
"""

import atexit
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")

JOIN_SECONDS = 30  # for a thread to finish what it has begun


class Call(Generic[Result]):
    """A function that a `ThreadPool` is to call."""

    def __init__(self, function: Callable[[], Result]) -> None:
        self._function: Callable[[], Result] | None = function
        self._outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def result(self) -> Result:
        """Wait for it to return, or raise what it raised. Ask only once, and not after `cancel`."""
        value, error = self._outcome.get()
        if error is None:
            return value
        try:
            raise error
        finally:
            del error  # its traceback holds this frame

    def cancel(self) -> None:
        """Leave it out, unless it has begun."""
        self._function = None

    def _run(self) -> None:
        function, self._function = self._function, None
        if function is not None:
            try:
                self._outcome.put((function(), None))
            except BaseException as error:
                self._outcome.put((None, error))


class ThreadPool:
    """Up to `most` threads, which end at `shutdown` or when the pool is dropped. One thread at a time may submit."""

    def __init__(self, most: int, name: str) -> None:
        self._most = most
        self._name = name
        self._threads: list[threading.Thread] = []
        self._calls: SimpleQueue[Call[Any] | None] = SimpleQueue()
        weakref.finalize(self, self._calls.put, None)

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Call[Result]:
        call = Call(partial(function, *arguments))
        self._calls.put(call)
        if len(self._threads) < self._most:
            thread = _PoolThread(self._calls, self._name)
            thread.start()
            self._threads.append(thread)
        return call

    def shutdown(self, wait: bool = True) -> None:
        """End the threads once they have made the calls that were not cancelled."""
        self._calls.put(None)
        for thread in self._threads if wait else ():
            thread.join()


class _PoolThread(threading.Thread):
    def __init__(self, calls: SimpleQueue[Call[Any] | None], name: str) -> None:
        super().__init__(name=name, daemon=True)
        self.calls = calls

    def run(self) -> None:
        while (call := self.calls.get()) is not None:
            call._run()
            del call  # so that its result is not kept while this thread idles
        self.calls.put(None)  # for the next thread


@atexit.register
def _finish_calls() -> None:
    """A daemon thread that is killed inside h5py keeps its lock, and one inside torch aborts the process."""
    deadline = time.monotonic() + JOIN_SECONDS
    for thread in threading.enumerate():
        if isinstance(thread, _PoolThread) and thread.is_alive():
            thread.calls.put(None)
            thread.join(max(0, deadline - time.monotonic()))
