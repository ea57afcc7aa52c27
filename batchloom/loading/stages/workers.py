"""Worker processes that run per-sample code, and that stay from one pass to the next.

Batch n of a pass is always made by worker `n % workers`, as under torch's DataLoader. So even code that keeps state in
its worker gives the same batches however the jobs are cut. Each worker gets its batches of a job in one message.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from queue import Empty, SimpleQueue
from typing import Any

import h5py
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data._utils import worker as torch_worker

from batchloom.buffers import Buffers
from batchloom.loading.references import reachable_snapshot
from batchloom.loading.stages.batch_maker import BatchMaker, MadeBatch, SampleTask
from batchloom.loading.stages.mailbox import Mailbox
from batchloom.loading.stages.seeding import global_rngs

_REPORT_SECONDS = 0.04  # a worker sends what it has made at least so often, which keeps `timeout` about one batch
_FINISH_SECONDS = 1  # for a worker to finish what a pass has left it, or to exit, before it is killed
_WATCH_SECONDS = 1  # between a worker's checks that its parent is alive
_LONGEST_WAIT_SECONDS = 10**6  # a lock refuses a timeout far beyond this


class WorkerSlot:
    """Where a split keeps its workers between passes. They end with it, and it pickles empty.

    A worker has a copy of the user's code and data as they were when it started. So it serves another pass only if
    nothing has changed that this code can see.
    """

    def __init__(self) -> None:
        self._idle: _Pool | None = None

    def run(
        self,
        maker: BatchMaker,
        jobs: Iterator[list[SampleTask]],
        *,
        workers: int,
        window: Callable[[], int],
        timeout: float | None,
    ) -> Generator[MadeBatch, None, None]:
        """The batch for each task of each job, in order. About `window()` of them are made ahead."""
        pool = self._take(maker, workers)
        couriers = [_Courier(worker) for worker in pool.workers]
        try:
            yield from _in_order(couriers, jobs, window, timeout)
        finally:
            if pool.pid == os.getpid():
                self._end_pass(pool, couriers)

    def _take(self, maker: BatchMaker, workers: int) -> "_Pool":
        """The idle workers if they are up to date, or else new ones. A second pass at once finds none idle."""
        snapshot = _snapshot_for(maker, workers)
        pool = self._idle
        if pool is not None and pool.snapshot == snapshot and pool.is_alive():
            self._idle = None
            return pool
        self.drop()
        return _Pool(maker, workers, snapshot)

    def _end_pass(self, pool: "_Pool", couriers: list["_Courier"]) -> None:
        """Keep the workers only if they have nothing left of this pass, which could reach the next."""
        for courier in couriers:
            courier.cancel()
        deadline = time.monotonic() + _FINISH_SECONDS
        finished = [courier.finish(deadline) for courier in couriers]
        if all(finished) and pool.snapshot is not None and self._idle is None:
            self._idle = pool
        else:
            pool.stop()

    def drop(self) -> None:
        """End the idle workers."""
        if self._idle is not None:
            self._idle.stop()
            self._idle = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WorkerSlot, ()


def _snapshot_for(maker: BatchMaker, workers: int) -> Any:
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

    def __init__(self, maker: BatchMaker, count: int, snapshot: Any) -> None:
        self.snapshot = snapshot
        self.pid = os.getpid()
        self.workers: list[_Worker] = []
        self.stop = weakref.finalize(self, _stop, self.workers, self.pid)
        for number in range(count):
            self.workers.append(_Worker(maker, number, count))

    def is_alive(self) -> bool:
        return self.pid == os.getpid() and all(worker.process.is_alive() for worker in self.workers)


class _Worker:
    """A process, and the parent's ends of its channels."""

    def __init__(self, maker: BatchMaker, number: int, count: int) -> None:
        self.number = number
        self.is_idle = True
        self.tasks, its_tasks = Mailbox.pair()
        self.results, its_results = Mailbox.pair()
        arguments = (maker, number, count, its_tasks, its_results)
        self.process = multiprocessing.Process(target=_serve, args=arguments, name="batchloom-worker", daemon=True)
        with contextlib.closing(its_tasks), contextlib.closing(its_results):
            self.process.start()

    def cause_of_death(self) -> str:
        self.process.join(_FINISH_SECONDS)
        code = self.process.exitcode
        if code is not None and code < 0:
            return f"on signal {-code} ({signal.strsignal(-code)})"
        return f"with status {code}"


def _stop(workers: list[_Worker], owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # a forked child has only a copy
        return
    for worker in workers:
        if worker.is_idle:  # it exits by itself, so that what the user's code has printed is flushed
            with contextlib.suppress(OSError, EOFError):
                worker.tasks.send(None)
        else:
            worker.process.kill()

    deadline = time.monotonic() + _FINISH_SECONDS
    for worker in workers:
        worker.process.join(max(0, deadline - time.monotonic()))
        worker.process.kill()
        worker.process.join(_FINISH_SECONDS)
        if worker.is_idle:  # else a courier's thread may still be using them, and they close when it is done
            worker.tasks.close()
            worker.results.close()


class _Courier:
    """Carries one pass's tasks to a worker, and its batches back, on two threads, so that neither side waits."""

    def __init__(self, worker: _Worker) -> None:
        self._worker = worker
        self._unsent: SimpleQueue[list[SampleTask] | None] = SimpleQueue()
        self._awaited: SimpleQueue[int | Exception | None] = SimpleQueue()  # the number of tasks in each message
        self._received: SimpleQueue[MadeBatch | ExceptionWrapper | Exception] = SimpleQueue()
        self._cancelled = False
        self._failed = False
        worker.is_idle = False
        self._threads = [
            threading.Thread(target=target, name="batchloom-courier", daemon=True)
            for target in (self._send, self._receive)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, tasks: list[SampleTask]) -> None:
        self._unsent.put(tasks)

    def take(self, task: SampleTask, timeout: float | None) -> MadeBatch:
        """The batch for the oldest task."""
        try:
            result = self._received.get(timeout=None if timeout is None else min(timeout, _LONGEST_WAIT_SECONDS))
        except Empty:
            self._failed = True
            raise TimeoutError(
                f"No progress for {timeout:g} s while waiting for a worker to make {task}. "
                "Check the per-sample code, or raise `timeout`."
            ) from None

        if isinstance(result, ExceptionWrapper):
            result.reraise()
        if isinstance(result, EOFError | ConnectionError):
            worker = self._worker
            raise RuntimeError(
                f"DataLoader worker {worker.number} (pid {worker.process.pid}) exited unexpectedly "
                f"{worker.cause_of_death()}, before it had delivered {task}. "
                "If memory ran out, lower `num_workers`. Otherwise set num_workers=0 to see why."
            )
        if not isinstance(result, MadeBatch):
            raise result  # type: ignore[misc]
        return result

    def cancel(self) -> None:
        self._cancelled = True
        self._unsent.put(None)

    def finish(self, deadline: float) -> bool:
        """After `cancel`, wait for what has been sent. Returns whether the worker is ready for another pass."""
        for thread in self._threads:
            if not self._failed and thread is not threading.current_thread():  # the collector runs on any thread
                thread.join(max(0, deadline - time.monotonic()))
        self._worker.is_idle = not self._failed and not any(thread.is_alive() for thread in self._threads)
        return self._worker.is_idle

    def _send(self) -> None:
        try:
            while (tasks := self._unsent.get()) is not None and not self._cancelled:
                self._worker.tasks.send(tasks)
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
                    results = self._worker.results.receive(buffers)
                    awaited -= len(results)
                    while results:  # so that a batch is freed as soon as its receiver is done with it
                        self._received.put(results.pop(0))
        except Exception as error:
            self._failed = True
            self._received.put(error)


def _in_order(
    couriers: list[_Courier], jobs: Iterator[list[SampleTask]], window: Callable[[], int], timeout: float | None
) -> Iterator[MadeBatch]:
    count = len(couriers)
    pending: deque[SampleTask] = deque()
    taken = 0
    while True:
        while len(pending) < window() and (tasks := next(jobs, None)):
            first_batch = taken + len(pending)
            for offset in range(min(count, len(tasks))):
                couriers[(first_batch + offset) % count].submit(tasks[offset::count])
            pending += tasks
        if not pending:
            return
        yield couriers[taken % count].take(pending.popleft(), timeout)
        taken += 1


# In the worker process


def _serve(maker: BatchMaker, number: int, count: int, tasks: Mailbox, results: Mailbox) -> None:
    _become_worker(maker, number, count)
    buffers = Buffers()
    with contextlib.suppress(EOFError, ConnectionError):  # the parent is gone
        while (message := tasks.receive(buffers)) is not None:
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


def _become_worker(maker: BatchMaker, number: int, count: int) -> None:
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
