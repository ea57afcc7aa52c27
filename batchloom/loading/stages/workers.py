"""Worker processes that run per-sample code, and that stay from one pass to the next.

Batch n of a pass is always made by worker `n % workers`, as under torch's DataLoader. So even code that keeps state in
its worker gives the same batches however the jobs are cut. Each worker gets its batches of a job in one message.
"""

import contextlib
import math
import multiprocessing
import os
import signal
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from queue import Empty, SimpleQueue
from typing import Any, Protocol

import h5py
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data._utils import worker as torch_worker

from batchloom.buffers import Buffers
from batchloom.loading.references import reachable_snapshot
from batchloom.loading.stages.batch_maker import MadeBatch
from batchloom.loading.stages.mailbox import Mailbox
from batchloom.loading.stages.seeding import global_rngs

_REPORT_SECONDS = 0.04  # a worker sends what it has made at least so often, which keeps `timeout` about one batch
_FINISH_SECONDS = 1  # for a worker to finish what a pass has left it, or to exit, before it is killed
_WATCH_SECONDS = 1  # between the checks that a worker and its parent make that the other is alive

Task = Any  # one batch to make. It pickles, and its `str` names the batch


class Maker(Protocol):
    """Code that makes batches. Each worker has a copy of it."""

    def inputs(self) -> list[Any]:
        """All that the batches depend on, besides their tasks."""

    def make(self, task: Task) -> MadeBatch: ...


class WorkerSlot:
    """Where a split keeps its workers between passes. They end with it, and it pickles empty.

    A worker has a copy of the user's code and data as they were when it started. So it serves another pass only if
    nothing has changed that this code can see.
    """

    def __init__(self) -> None:
        self._idle: dict[type, _Pool] = {}  # by the kind of maker

    def run(
        self,
        maker: Maker,
        jobs: Iterator[list[Task]],
        *,
        workers: int,
        window: Callable[[], int],
        timeout: float | None,
    ) -> Generator[MadeBatch, None, None]:
        """The batch for each task of each job, in order. About `window()` of them are made ahead."""
        pool = self._take(maker, workers)
        try:
            for worker in pool.workers:
                worker.begin_pass()
            yield from _in_order(pool.workers, jobs, window, math.inf if timeout is None else timeout)
        finally:
            if pool.end_pass() and type(maker) not in self._idle:
                self._idle[type(maker)] = pool
            else:
                pool.stop()

    def _take(self, maker: Maker, workers: int) -> "_Pool":
        """The idle workers if they are up to date, or else new ones. A second pass at once finds none idle."""
        snapshot = _snapshot_for(maker, workers)
        pool = self._idle.get(type(maker))
        if pool is not None and pool.snapshot == snapshot and pool.is_alive():
            return self._idle.pop(type(maker))
        self.drop(type(maker))
        return _Pool(maker, workers, snapshot)

    def drop(self, kind: type | None = None) -> None:
        """End the idle workers of one kind of maker, or all."""
        for key in list(self._idle) if kind is None else [kind]:
            if pool := self._idle.pop(key, None):
                pool.stop()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WorkerSlot, ()


def _snapshot_for(maker: Maker, workers: int) -> Any:
    """A snapshot of all that new workers would start from. None if they should not outlive their pass."""
    open_files = h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE)
    if any(file.get_intent() != h5py.h5f.ACC_RDONLY for file in open_files):
        return None  # a forked worker would keep the file locked after the user has closed it

    torch_modes = [torch.get_default_dtype(), torch.is_grad_enabled(), torch.is_inference_mode_enabled()]
    process = [multiprocessing.get_start_method(), os.getcwd(), dict(os.environ), torch_modes]
    reachable = reachable_snapshot(maker.inputs(), ignored=global_rngs())  # those are seeded for each sample
    return None if reachable is None else (workers, process, reachable)


class _Pool:
    """The workers of one split. They end at `stop`, when this object is dropped, or when the interpreter exits."""

    def __init__(self, maker: Maker, count: int, snapshot: Any) -> None:
        self.snapshot = snapshot
        self.pid = os.getpid()
        self.workers: list[_Worker] = []
        self.stop = weakref.finalize(self, _stop, self.workers, self.pid)
        for number in range(count):
            self.workers.append(_Worker(maker, number, count))

    def is_alive(self) -> bool:
        return self.pid == os.getpid() and all(worker.process.is_alive() for worker in self.workers)

    def end_pass(self) -> bool:
        """Whether the workers can serve another pass. They must have nothing left of this one, which could reach it."""
        if self.pid != os.getpid():
            return False
        for worker in self.workers:
            worker.cancel()
        deadline = time.monotonic() + _FINISH_SECONDS
        for worker in self.workers:
            worker.finish(deadline)
        return self.snapshot is not None and all(worker.is_idle for worker in self.workers)


def _stop(workers: list["_Worker"], owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # a forked child has only a copy
        return
    for worker in workers:
        worker.cancel()
        if worker.is_idle:  # it exits by itself, so that what the user's code has printed is flushed
            worker.close_channels()
        else:  # a thread may still be using its channels, which close when that is done
            worker.process.kill()

    deadline = time.monotonic() + _FINISH_SECONDS
    for worker in workers:
        worker.process.join(max(0, deadline - time.monotonic()))
        worker.process.kill()
        worker.process.join(_FINISH_SECONDS)


class _Worker:
    """A process, which exits once the parent's ends of its channels are closed or dropped.

    During a pass, one thread carries tasks to it and another its batches back, so that neither side waits.
    """

    def __init__(self, maker: Maker, number: int, count: int) -> None:
        self._number = number
        self._couriers: list[threading.Thread] = []
        self._failed = False
        self._reset_queues()
        self._tasks, its_tasks = Mailbox.pair()
        self._results, its_results = Mailbox.pair()
        arguments = (maker, number, count, its_tasks, its_results)
        self.process = multiprocessing.Process(target=_serve, args=arguments, name="batchloom-worker", daemon=True)
        _all_workers.add(self)
        with contextlib.closing(its_tasks), contextlib.closing(its_results):
            _start(self.process)

    def _reset_queues(self) -> None:
        self._unsent: SimpleQueue[list[Task] | None] = SimpleQueue()
        self._awaited: SimpleQueue[int | Exception | None] = SimpleQueue()  # the number of tasks in each message
        self._received: SimpleQueue[MadeBatch | ExceptionWrapper | Exception] = SimpleQueue()
        self._cancelled = False

    @property
    def is_idle(self) -> bool:
        return not self._failed and not any(thread.is_alive() for thread in self._couriers)

    def begin_pass(self) -> None:
        self._couriers = [
            threading.Thread(target=target, name="batchloom-courier", daemon=True)
            for target in (self._send, self._receive)
        ]
        for thread in self._couriers:
            thread.start()

    def submit(self, tasks: list[Task]) -> None:
        self._unsent.put(tasks)

    def take(self, task: Task, timeout: float) -> MadeBatch:
        """The batch for the oldest task."""
        result = self._next_result(timeout)
        if isinstance(result, MadeBatch):
            return result
        if isinstance(result, ExceptionWrapper):
            result.reraise()

        self._failed = True
        if result is None:
            raise TimeoutError(
                f"No progress for {timeout:g} s while waiting for a worker to make {task}. "
                "Check the per-sample code, or raise `timeout`."
            )
        if isinstance(result, EOFError | ConnectionError):
            raise RuntimeError(
                f"DataLoader worker {self._number} (pid {self.process.pid}) exited unexpectedly "
                f"{self._cause_of_death()}, before it had delivered {task}. "
                "If memory ran out, lower `num_workers`. Otherwise set num_workers=0 to see why."
            )
        raise result

    def _next_result(self, seconds_left: float) -> Any:
        """What comes next from the worker, or None if the time is over first."""
        while seconds_left > 0:
            try:
                return self._received.get(timeout=min(seconds_left, _WATCH_SECONDS))
            except Empty:
                if not self.process.is_alive():  # a process that it has forked may keep its channel open
                    return EOFError()
            seconds_left -= _WATCH_SECONDS
        return None

    def _cause_of_death(self) -> str:
        self.process.join(_FINISH_SECONDS)
        code = self.process.exitcode
        if code is not None and code < 0:
            return f"on signal {-code} ({signal.strsignal(-code)})"
        return f"with status {code}"

    def cancel(self) -> None:
        """Send no more tasks in this pass."""
        self._cancelled = True
        self._unsent.put(None)

    def finish(self, deadline: float) -> None:
        """After `cancel`, wait for the batches of the tasks that have been sent, and drop them."""
        for thread in self._couriers:
            # The collector may end a pass on any thread.
            if not self._failed and thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
        if self.is_idle:
            self._reset_queues()

    def close_channels(self) -> None:
        self._tasks.close()
        self._results.close()

    def _send(self) -> None:
        try:
            while (tasks := self._unsent.get()) is not None and not self._cancelled:
                self._tasks.send(tasks)
                self._awaited.put(len(tasks))
        except Exception as error:
            self._awaited.put(error)  # behind the batches that were sent before
        self._awaited.put(None)

    def _receive(self) -> None:
        buffers = Buffers()
        try:
            for awaited in iter(self._awaited.get, None):
                if isinstance(awaited, Exception):
                    raise awaited
                while awaited:
                    results = self._results.receive(buffers)
                    awaited -= len(results)
                    while results:  # so that a batch is freed as soon as its receiver is done with it
                        self._received.put(results.pop(0))
        except Exception as error:
            self._failed = True
            self._received.put(error)


def _start(process: multiprocessing.Process) -> None:
    """Ctrl-C waits for the end of a fork. In a fork's hook it would be lost, and leave the lock of `logging` held."""
    handler = signal.getsignal(signal.SIGINT)
    may_strike = callable(handler) and threading.current_thread() is threading.main_thread()
    if not may_strike or multiprocessing.get_start_method() != "fork":
        process.start()
        return
    presses: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: presses.append(number))
    try:
        process.start()
    finally:
        signal.signal(signal.SIGINT, handler)
        if presses:
            signal.raise_signal(signal.SIGINT)


_all_workers: weakref.WeakSet[_Worker] = weakref.WeakSet()


def _disown_workers() -> None:
    """In a forked child. Its copies of the channels would keep the parent's workers alive, and its exit kill them."""
    for worker in list(_all_workers):
        worker.close_channels()
        multiprocessing.process._children.discard(worker.process)  # type: ignore[attr-defined]  # those killed at exit


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_workers)


def _in_order(
    workers: list[_Worker], jobs: Iterator[list[Task]], window: Callable[[], int], timeout: float
) -> Iterator[MadeBatch]:
    count = len(workers)
    pending: deque[Task] = deque()
    taken = 0
    while True:
        while len(pending) < window() and (tasks := next(jobs, None)):
            first_batch = taken + len(pending)
            for offset in range(min(count, len(tasks))):
                workers[(first_batch + offset) % count].submit(tasks[offset::count])
            pending += tasks
        if not pending:
            return
        yield workers[taken % count].take(pending.popleft(), timeout)
        taken += 1


# In the worker process


def _serve(maker: Maker, number: int, count: int, tasks: Mailbox, results: Mailbox) -> None:
    _become_worker(maker, number, count)
    buffers = Buffers()
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has closed the channels, or is gone
        while True:
            message = tasks.receive(buffers)
            made: list[MadeBatch | ExceptionWrapper] = []
            reported_at = time.monotonic()
            for task in message:
                try:
                    made.append(maker.make(task))
                except Exception:
                    made.append(ExceptionWrapper(where=f"in DataLoader worker process {number}"))
                if task is message[-1] or time.monotonic() - reported_at > _REPORT_SECONDS:
                    _report(made, results, number)
                    made = []
                    reported_at = time.monotonic()


def _report(made: list[MadeBatch | ExceptionWrapper], results: Mailbox, number: int) -> None:
    """Send the batches. One that does not pickle is replaced by that error."""
    try:
        results.send(made)
    except (EOFError, ConnectionError):
        raise
    except Exception:
        if len(made) > 1:
            for result in made:
                _report([result], results, number)
        elif isinstance(made[0], ExceptionWrapper):
            made[0].exc_type = RuntimeError  # its own class is local to a function
            results.send(made)
        else:
            results.send([ExceptionWrapper(where=f"while DataLoader worker process {number} pickled a batch")])


def _become_worker(maker: Maker, number: int, count: int) -> None:
    """Set the process up as torch sets up a DataLoader's worker."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent decides
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # not a handler that the Trainer has installed
    torch.set_num_threads(1)
    base_seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=torch.Generator()))
    info = torch_worker.WorkerInfo(id=number, num_workers=count, seed=base_seed + number, dataset=maker)  # type: ignore[arg-type]
    torch_worker._worker_info = info  # what `get_worker_info` returns; torch has no public way to set it
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Each check covers the other: a forked sibling can hold the parent's pipe open, and a fork server outlives it."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    first_parent_pid = os.getppid()
    while parent.is_alive() and os.getppid() == first_parent_pid:
        parent.join(_WATCH_SECONDS)
    os._exit(1)
