"""Doing jobs ahead on threads, and handing their results over in order."""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from batchloom.storage.cache import Lease
from batchloom.storage.slab import Load

Job = TypeVar("Job")
Result = TypeVar("Result")

_JOIN_SECONDS = 30


@dataclass(eq=False)
class _Task:
    job: Any
    lease: Lease
    number: int
    loads_left: int
    done: bool = False
    result: Any = None
    error: BaseException | None = None


class Prefetcher(Generic[Job, Result]):
    """Runs `build` on each job, at most `window` ahead of the caller.

    `reserve` holds the blocks that a job needs. Their loads run up to `horizon` jobs ahead, so that threads
    decode large blocks side by side. A build starts once the loads of all jobs up to its own are done, so no
    thread ever waits for another. One instance serves one pass.
    """

    def __init__(
        self,
        build: Callable[[Job], Result],
        threads: int,
        window: int,
        timeout: float | None,
        reserve: Callable[[Job], Lease | None] = lambda job: Lease(),
        horizon: int = 0,
    ) -> None:
        self.window = window  # may be changed during the pass
        self._build, self._reserve, self._horizon = build, reserve, horizon
        self._count, self._timeout, self._pid = threads, timeout, os.getpid()
        lock = threading.Lock()
        self._work, self._finished = threading.Condition(lock), threading.Condition(lock)
        self._threads: list[threading.Thread] = []
        self._planned: deque[_Task] = deque()  # the caller's alone
        self._unbuilt: deque[_Task] = deque()
        self._loads: deque[tuple[_Task, Load]] = deque()
        self._running: dict[int, object] = {}
        self._next: list[Job] = []  # a job that found no room yet
        self._taken, self._alone, self._closed = 0, False, False
        self._progress_at = 0.0

    def run(self, jobs: Iterator[Job]) -> Generator[Result, None, None]:
        if not self._count:
            yield from map(self._build, jobs)
            return
        _open.add(self)
        try:
            self._plan(jobs)
            while self._planned:
                task = self._wait()
                if task.error is not None:
                    raise task.error
                self._plan(jobs)
                yield task.result
        finally:
            self.close()

    def _plan(self, jobs: Iterator[Job]) -> None:
        self._alone = self._alone and bool(self._planned)
        while not self._alone and (
            len(self._planned) < self.window or (len(self._planned) < self._horizon and len(self._loads) < self._count)
        ):
            if not self._next:
                try:
                    self._next.append(next(jobs))
                except StopIteration:
                    return
            lease = self._reserve(self._next[0])
            if lease is None:
                if self._planned:
                    return
                # It needs more than the whole cache, so it works through its blocks with no job beside it.
                lease, self._alone = Lease(), True
            task = _Task(self._next.pop(), lease, self._taken + len(self._planned), len(lease.loads))
            self._planned.append(task)
            with self._work:
                self._unbuilt.append(task)
                self._loads.extend((task, load) for load in lease.loads)
                self._work.notify(1 + len(lease.loads))
            while len(self._threads) < min(self._count, len(self._planned) + len(self._loads)):
                self._threads.append(threading.Thread(target=self._serve, name="batchloom-reader", daemon=True))
                self._threads[-1].start()

    def _wait(self) -> _Task:
        task, asked_at = self._planned[0], time.monotonic()
        with self._finished:
            while not task.done:
                idle = time.monotonic() - max(asked_at, self._progress_at)
                if self._timeout is not None and idle >= self._timeout:
                    waited_for = "; ".join(sorted(set(map(str, self._running.values())))) or task.job
                    self._closed = True  # so that `close` does not wait for the stuck thread
                    raise TimeoutError(
                        f"No progress for {self._timeout:g} s while waiting for {waited_for}. "
                        "Check the storage and any transform, or raise `timeout`."
                    )
                self._finished.wait(None if self._timeout is None else min(3600, self._timeout - idle))
            self._planned.popleft()
            self._taken += 1
            if self._can_build():
                self._work.notify()
        return task

    def _can_build(self) -> bool:
        first = self._unbuilt[0] if self._unbuilt else None
        return first is not None and not first.loads_left and first.number < self._taken + self.window

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        with self._work:
            self._work.wait_for(lambda: self._closed or self._can_build() or self._loads)
            if self._closed:
                return False
            task, load = (self._unbuilt.popleft(), None) if self._can_build() else self._loads.popleft()
            self._running[threading.get_ident()] = load or task.job
            if self._can_build():
                self._work.notify()
        try:
            if load is not None:
                load()
            elif task.error is None:
                task.result = self._build(task.job)
        except BaseException as error:  # raised in the caller, when it gets to this job
            task.error = error
        if load is None:
            task.lease.release()
        with self._work:
            del self._running[threading.get_ident()]
            self._progress_at = time.monotonic()
            if load is None:
                task.done = True
                self._finished.notify()
            else:
                task.loads_left -= 1
        return True

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked child has none of the threads, and maybe a held lock
            return
        with self._work:
            patience, self._closed = 0.2 if self._closed else _JOIN_SECONDS, True
            self._work.notify_all()
        deadline = time.monotonic() + patience
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
        # A thread that is stuck may yet write to the blocks it holds, so those stay held.
        if not self._running:
            for task in self._planned:
                task.lease.release()
        for queue in (self._planned, self._unbuilt, self._loads):
            queue.clear()


_open: weakref.WeakSet[Prefetcher[Any, Any]] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """A daemon thread that is killed inside torch aborts the process."""
    for prefetcher in list(_open):
        prefetcher.close()
