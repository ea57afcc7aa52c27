"""Doing jobs ahead on threads, and handing their results over in order."""

import atexit
import contextlib
import math
import os
import threading
import time
import weakref
from bisect import insort
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence, Sized
from concurrent.futures import CancelledError
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

from batchloom.kernel.jit import compiled_at
from batchloom.threads import JOIN_SECONDS

Input = TypeVar("Input", bound=Sized)  # a job, whose length is its number of batches
Result = TypeVar("Result")
Load = Callable[[], None]  # decodes some chunks into the cache

_STUCK_JOIN_SECONDS = 0.2  # after a timeout, when one is known to hang
_LONGEST_WAIT_SECONDS = 3600  # a lock refuses a timeout far beyond this
_PLANNED_AHEAD_AT_A_TIME = 2  # more than the one that is handed over, so that planning gains on the caller


class Reservations(Protocol):
    """Room in a cache for the jobs to come."""

    def horizon(self) -> int:
        """The most batches to reserve for."""

    def reserve(self, job: Any, urgent: bool) -> Sequence[Load] | None:
        """The loads to run before this job, or None if there is no room for it yet."""

    def release(self) -> None:
        """The oldest job that was reserved for is done."""


@dataclass(eq=False)
class _Task:
    """A job on its way through the prefetcher."""

    job: Any
    start: int  # the numbers of its batches, counted from the start of the pass
    stop: int
    loads_left: int
    done: bool = False
    result: Any = None
    error: BaseException | None = None


class Prefetcher(Generic[Input, Result]):
    """Builds jobs on threads, ahead of the caller. One instance serves one pass.

    The caller plans, and threads take loads and builds from its lists. Loads run further ahead than builds, so that
    large blocks are decoded side by side. A build starts once the loads of all jobs up to its own are done, so no
    thread ever waits for another.

    The allocator keeps freed memory for each thread apart. So only the first few threads build, as many as the window
    has jobs, and the last ones are the first to be given loads.

    Ctrl-C may strike the caller anywhere, so it only takes the plain lock and waits on a queue: see `threads.py`.
    """

    def __init__(self, threads: int, timeout: float | None) -> None:
        self._build: Callable[[Input], Result] | None = None
        self._reservations: Reservations | None = None
        self._most_threads = threads
        self._timeout = math.inf if timeout is None else timeout
        self._pid = os.getpid()

        # These are shared with the threads, under one lock.
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._wakers: list[SimpleQueue[None]] = []  # each thread waits on its own
        self._idle: list[int] = []  # the numbers of those that do, in order
        self._unbuilt: deque[_Task] = deque()
        self._loads: deque[tuple[_Task, Load]] = deque()
        self._running: dict[int, object] = {}  # by thread
        self._taken = 0  # batches, by the caller
        self._window = 1  # the most batches that are built beyond those
        self._closed = False
        self._progress_at = 0.0  # when a thread last finished anything

        self._finished: SimpleQueue[None] = SimpleQueue()  # wakes the caller when the oldest job may be done

        # These are the caller's alone.
        self._planned: deque[_Task] = deque()
        self._planned_batches = 0
        self._waiting: list[Input] = []  # a job that found no room yet
        self._alone = False  # whether the one planned job has the whole cache to itself

    def run(
        self,
        jobs: Iterator[Input],
        build: Callable[[Input], Result],
        window: Callable[[], int],
        reservations: Reservations | None = None,
    ) -> Generator[Result, None, None]:
        """The result of each job, in order. The threads end with the generator.

        `window` gives the most batches to build ahead, and is asked anew after each job.
        """
        if not self._most_threads:
            for job in jobs:
                yield build(job)
                refuse_if_forked(self._pid)
            return
        self._build = build
        self._reservations = reservations
        _open_prefetchers.add(self)
        try:
            self._plan(jobs, window())
            while self._planned:
                result = self._take()
                self._plan(jobs, window())
                yield result
                del result  # so that its memory can serve the next job
                refuse_if_forked(self._pid)
        finally:
            try:
                self.close()
            except KeyboardInterrupt:  # the threads may not have been told yet
                self.close()
                raise

    def note_progress(self) -> None:
        """Start the timeout anew. A build of many batches calls this after each."""
        self._progress_at = time.monotonic()

    def check_in(self) -> None:
        """For a load that may take minutes: note its progress, and end it if nobody waits for it any more."""
        self.note_progress()
        if self._closed:
            raise CancelledError

    def _plan(self, jobs: Iterator[Input], window: int) -> None:
        with self._lock:
            self._window = window
            self._wake()
        while self._planned_batches < window and self._plan_one(jobs, urgent=True):
            pass
        horizon = 0 if self._reservations is None else self._reservations.horizon()
        planned_now = 0
        while 0 < self._planned_batches < horizon:
            # The caller plans a little further with each job, and far ahead only while it and the threads would wait.
            idle = len(self._loads) < self._most_threads and not self._planned[0].done
            if planned_now >= _PLANNED_AHEAD_AT_A_TIME and not idle:
                return
            if not self._plan_one(jobs, urgent=False):
                return
            planned_now += 1

    def _plan_one(self, jobs: Iterator[Input], urgent: bool) -> bool:
        """Queue the next job with its loads. False if there is none, or no room for it yet."""
        if self._alone:
            return False
        if not self._waiting:
            try:
                self._waiting.append(next(jobs))
            except StopIteration:
                return False
        loads = () if self._reservations is None else self._reservations.reserve(self._waiting[0], urgent)
        if loads is None and self._planned:
            return False
        if loads is None:  # it needs more than the whole cache, so it works through its blocks with no job beside it
            self._alone = True
            loads = ()
        job = self._waiting.pop()
        start = self._taken + self._planned_batches
        task = _Task(job, start, start + len(job), len(loads))
        self._planned_batches += len(job)
        self._planned.append(task)
        with self._lock:
            self._unbuilt.append(task)
            self._loads.extend((task, load) for load in loads)
            self._wake(len(loads))
        self._start_threads()
        return True

    def _start_threads(self) -> None:
        """Only as many as there is work for, since a short pass would not repay the others."""
        while len(self._threads) < min(self._most_threads, len(self._planned) + len(self._loads)):
            thread = threading.Thread(
                target=self._serve, args=[len(self._threads)], name="batchloom-reader", daemon=True
            )
            self._wakers.append(SimpleQueue())
            self._threads.append(thread)
            thread.start()

    def _take(self) -> Result:
        """Wait for the oldest job, and release its room in the cache."""
        task = self._planned[0]
        self._wait_for(task)
        self._planned.popleft()
        self._planned_batches -= len(task.job)
        with self._lock:
            self._taken = task.stop
        if task.error is not None:
            raise task.error
        if self._reservations is not None and not self._alone:
            self._reservations.release()
        self._alone = False
        return task.result

    def _wait_for(self, task: _Task) -> None:
        asked_at = time.monotonic()
        while not task.done:
            idle = time.monotonic() - max(asked_at, self._progress_at, compiled_at())
            if idle >= self._timeout:
                under_way = sorted(set(map(str, self._running.copy().values())))
                waited_for = "; ".join(under_way) if under_way else task.job
                self._closed = True  # so that `close` does not wait for the stuck thread
                raise TimeoutError(
                    f"No progress for {self._timeout:g} s while waiting for {waited_for}. "
                    "Check the storage and any transform, or raise `timeout`."
                )
            with contextlib.suppress(Empty):
                self._finished.get(timeout=min(_LONGEST_WAIT_SECONDS, self._timeout - idle))

    def _wake(self, loads: int = 0) -> None:
        """Under the lock: wake a thread for the next build, and one for each of so many new loads."""
        if self._idle and self._can_build(self._idle[0]):
            self._wakers[self._idle.pop(0)].put(None)
        for _ in range(min(loads, len(self._idle))):
            self._wakers[self._idle.pop()].put(None)

    def _can_build(self, thread: int) -> bool:
        if not self._unbuilt:
            return False
        first = self._unbuilt[0]
        is_due = first.start == self._taken or first.stop <= self._taken + self._window
        return is_due and not first.loads_left and thread * len(first.job) < self._window

    def _serve(self, thread: int) -> None:
        while not self._closed:
            if not self._serve_one(thread):
                self._wakers[thread].get()

    def _serve_one(self, thread: int) -> bool:
        """Do one build, or else one load. False if there is none for this thread."""
        with self._lock:
            build = self._build
            if self._closed or build is None:
                return False
            task, load = None, None
            if self._can_build(thread):
                task = self._unbuilt.popleft()
            elif self._loads:
                task, load = self._loads.popleft()
            self._wake()
            if task is None:
                insort(self._idle, thread)
                return False
            self._running[threading.get_ident()] = load or task.job
        try:
            if load is not None:
                load()
            elif task.error is None:
                task.result = build(task.job)
        except BaseException as error:  # raised in the caller, when it gets to this job
            task.error = error
        with self._lock:
            del self._running[threading.get_ident()]
            self.note_progress()
            if load is not None:
                task.loads_left -= 1
            else:
                task.done = True
                if task.start == self._taken:
                    self._finished.put(None)
        return True

    @property
    def stuck(self) -> bool:
        """After `close`, whether a thread is still at work."""
        return bool(self._running)

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked child has none of the threads, and maybe a held lock
            return
        with self._lock:
            patience = _STUCK_JOIN_SECONDS if self._closed else JOIN_SECONDS
            self._closed = True
        for waker in self._wakers:
            waker.put(None)
        deadline = time.monotonic() + patience
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
        for queue in (self._planned, self._waiting, self._unbuilt, self._loads):
            queue.clear()
        # They may refer back to this object, and such a cycle would keep the cache until the collector runs.
        self._build = None
        self._reservations = None


def refuse_if_forked(pid: int) -> None:
    """Raise unless this is the process that began a pass. A child lacks its threads, and shares its files."""
    if os.getpid() != pid:
        raise RuntimeError(
            f"This pass over the loader began in process {pid}, and cannot go on in a fork of it. "
            "Call iter(loader) again in the child, or fork before the first batch."
        )


_open_prefetchers: weakref.WeakSet[Prefetcher[Any, Any]] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """A daemon thread that is killed inside torch aborts the process."""
    for prefetcher in list(_open_prefetchers):
        prefetcher.close()
