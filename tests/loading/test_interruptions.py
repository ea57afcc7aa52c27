"""Ctrl-C at any point, a fork in mid-pass and a worker's death leave no hang, and spoil no later pass."""

import faulthandler
import gc
import inspect
import multiprocessing
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
import torch
from support import numbered_h5, reader_threads, write_h5
from support.cases import slow
from support.processes import run_python
from support.storage import noisy_h5
from support.waiting import PATIENCE_SECONDS

from batchloom import HDF5Dataset, Loader
from batchloom.kernel import jit
from batchloom.storage.parallel import parallel_map
from batchloom.transforms import RandomFlip, Scale

# Python drops a KeyboardInterrupt that strikes a finalizer, and reports that.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


class CtrlC:
    """Presses Ctrl-C at a new place in each `with` block, until there is none left.

    Python runs signal handlers as a function begins, and after one that is written in C returns.
    """

    def __init__(self, files):
        self.files = files
        self.places = set()
        self.is_done = False
        self.error = None  # which keeps the frames and all that they hold, as a notebook does

    def __enter__(self):
        self.is_done = True
        self.handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        sys.setprofile(self._press)

    def __exit__(self, kind, error, traceback):
        sys.setprofile(None)
        assert signal.signal(signal.SIGINT, self.handler) is signal.default_int_handler
        self.error = error
        return kind is KeyboardInterrupt

    def _press(self, frame, event, argument):
        code = frame.f_code
        begins = event == "call" and not code.co_flags & inspect.CO_GENERATOR  # raising there would skip `finally`
        if not (begins or event == "c_return") or frame.f_back is None:
            return
        if getattr(argument, "__name__", "") == "__enter__":  # in Python 3.14, no `with` is safe from a signal here
            return
        place = code, frame.f_lasti, frame.f_back.f_code, frame.f_back.f_lasti
        if place not in self.places and self._is_watched(frame):
            self.places.add(place)
            self.is_done = False
            signal.raise_signal(signal.SIGINT)

    def _is_watched(self, frame):
        """In one of the files, or in what those call of the standard library. `Thread.start` has a gap of its own."""
        while frame is not None and frame.f_code is not threading.Thread.start.__code__:
            if "batchloom" in frame.f_globals.get("__name__", ""):
                return any(name in frame.f_code.co_filename for name in self.files)
            if frame.f_globals.get("__name__", "").partition(".")[0] not in sys.stdlib_module_names:
                return False
            frame = frame.f_back
        return False


@pytest.fixture(autouse=True)
def ending_a_hang():
    faulthandler.dump_traceback_later(20 * PATIENCE_SECONDS, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def child_processes():
    """Ctrl-C just after `waitpid` makes multiprocessing list a dead child for good, which later tests would see."""
    for child in multiprocessing.active_children():
        if not os.path.exists(f"/proc/{child.pid}"):
            child._popen.returncode = 0
    return set(multiprocessing.active_children())


def wait_until_all_have_ended(other_processes):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while left := reader_threads() or child_processes() - other_processes:
        assert time.monotonic() < deadline, left
        gc.collect()
        time.sleep(0.01)


def assert_survives_ctrl_c(loader, files):
    def epoch():
        loader.set_epoch(0)
        return list(loader)

    others = child_processes()
    expected = epoch()
    ctrl_c = CtrlC(files)
    while not ctrl_c.is_done:
        loader.close()
        with ctrl_c:
            epoch()
            loader.close()
        torch.testing.assert_close(epoch(), expected, rtol=0, atol=0)
    assert len(ctrl_c.places) > 10
    loader.close()
    wait_until_all_have_ended(others)


@pytest.mark.parametrize(
    ("options", "files"),
    [
        pytest.param({"num_threads": 2}, ["prefetch.py"], id="prefetcher"),
        pytest.param({"num_threads": 2}, ["slabs"], id="cache"),
        slow({"num_threads": 2}, [".py"]),
        slow({"num_threads": 0, "transform": Scale("x", 2)}, [".py"]),
    ],
)
def test_ctrl_c_while_reading(tmp_path, options, files):
    dataset = HDF5Dataset(numbered_h5(tmp_path / "a.h5", 200, chunk=10))
    with pytest.warns(UserWarning, match="shuffle is poor"):
        loader = Loader(dataset, batch_size=25, memory_limit=4000, block_size=10, prefetch=4, timeout=30, **options)
    assert_survives_ctrl_c(loader, files)


@pytest.mark.parametrize("threads", [0, 2])
def test_ctrl_c_while_fetching(server, served, threads):
    noisy_h5(served / "a.h5", rows=80, chunk=10)
    loader = Loader(HDF5Dataset(f"{server.url}/a.h5"), batch_size=20, num_threads=threads, timeout=30)
    assert_survives_ctrl_c(loader, ["fetching.py", "threads.py", "store.py"])


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork"], indirect=True)
def test_ctrl_c_with_workers(start_method):
    loader = Loader(list(range(8)), batch_size=2, num_workers=2, timeout=30)
    assert_survives_ctrl_c(loader, ["workers.py", "mailbox.py", "sample_stage.py"])


INTERRUPTED_FORK = """
import ctypes, functools, multiprocessing, os, signal, threading

signal.signal(signal.SIGINT, signal.default_int_handler)
# Unlike Python's, C's function leaves the handler for later, as when the signal comes during the system call.
os.register_at_fork(after_in_parent=functools.partial(ctypes.CDLL(None)["raise"], signal.SIGINT))
import logging
from batchloom import Loader

multiprocessing.set_start_method("fork")
try:
    list(Loader([1, 2], num_workers=1))
except KeyboardInterrupt:
    thread = threading.Thread(target=logging.getLogger, args=["a"], daemon=True)
    thread.start()
    thread.join(30)
    print("stuck" if thread.is_alive() else "all well")
"""


def test_ctrl_c_while_a_worker_is_forked_is_not_lost_and_leaves_no_lock_held():
    assert run_python("-c", INTERRUPTED_FORK).stdout == "all well\n"


def unchanged(batch):
    return batch


def test_ctrl_c_while_threads_share_a_transform(tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (2, 1, 1500, 1500), "u1")
    dataset = HDF5Dataset(write_h5(tmp_path / "a.h5", x=x))
    loader = Loader(dataset, sample_transform=unchanged, transform=RandomFlip("x"), num_threads=2, timeout=30)
    assert_survives_ctrl_c(loader, ["threads.py"])


def test_ctrl_c_while_files_are_opened_on_threads():
    ctrl_c = CtrlC(["threads.py", "parallel.py"])
    while not ctrl_c.is_done:
        with ctrl_c:
            assert list(parallel_map(abs, range(-5, 0), most=2)) == [5, 4, 3, 2, 1]
    assert len(ctrl_c.places) > 10
    wait_until_all_have_ended(child_processes())


def test_ctrl_c_while_compiling_leaves_the_compiler_to_other_threads():
    def double(number):
        return 2 * number

    ctrl_c = CtrlC(["jit.py"])
    while not ctrl_c.is_done:
        compiled = jit.jit(double)
        with ctrl_c:
            compiled(1)
        assert list(parallel_map(compiled, [21], most=1)) == [42]
        assert jit.compiled_at() == jit.compiled_at(), "no timeout would ever end"
    assert len(ctrl_c.places) > 10


EARLY_EXIT = """
import threading, time
from batchloom.storage.parallel import parallel_map

second_has_begun = threading.Event()

def work(number):
    if number == 0:
        return second_has_begun.wait()
    second_has_begun.set()
    threading.main_thread().join()
    time.sleep(0.5)
    print("finished")

next(parallel_map(work, [0, 1]))
"""


def test_a_call_that_was_left_running_ends_before_the_interpreter():
    assert run_python("-c", EARLY_EXIT).stdout == "finished\n"


FORKING = """
import os, sys
import numpy as np
from batchloom import HDF5Dataset, Loader

class Lines:
    def __iter__(self):
        with open("lines.txt", "rb", buffering=0) as file:
            yield from ({"y": int(line)} for line in file)

def rows(batches):
    return [row for batch in batches for row in batch["y"].tolist()]

with open("lines.txt", "w") as file:
    file.writelines(f"{row}\\n" for row in range(400))
for dataset, options in [
    (HDF5Dataset("a.h5"), {"num_threads": 2}),
    (HDF5Dataset("a.h5"), {"num_threads": 0}),
    (HDF5Dataset("a.h5"), {"num_workers": 2, "sample_transform": dict}),
    (Lines(), {}),
    (Lines(), {"num_workers": 1}),
]:
    loader = Loader(dataset, batch_size=4, shuffle=False, prefetch=2, timeout=30, **options)
    batches = iter(loader)
    first = next(batches)
    if not (child := os.fork()):
        try:
            rows(batches)
        except RuntimeError as error:
            assert "in a fork" in str(error), error
            assert rows(loader) == list(range(400))
            sys.exit(0)  # with all that Python does at exit
        sys.exit("It went on.")
    assert os.waitpid(child, 0)[1] == 0, options
    assert rows([first, *batches]) == rows(loader) == list(range(400)), options
print("all well")
"""


def test_a_forked_child_must_begin_its_own_pass_and_leaves_the_parents_alone(tmp_path):
    numbered_h5(tmp_path / "a.h5", 400, chunk=10)
    script = "import multiprocessing; multiprocessing.set_start_method('fork')" + FORKING
    result = run_python("-W", "ignore::DeprecationWarning", "-c", script, cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("all well\n", "")


@pytest.mark.parametrize("start_method", ["fork", slow("spawn"), slow("forkserver")], indirect=True)
def test_a_workers_death_is_noticed_without_a_timeout(start_method):
    loader = Loader([3] * 4, num_workers=1, sample_transform=os._exit, timeout=None)
    with pytest.raises(RuntimeError, match="exited unexpectedly with status 3"):
        list(loader)


@pytest.mark.parametrize("start_method", ["fork"], indirect=True)
def test_a_workers_death_is_noticed_while_a_child_of_its_own_lives_on(start_method, tmp_path):
    def fork_and_die(sample):
        if child := os.fork():
            (tmp_path / "pid").write_text(str(child))
            os._exit(3)
        time.sleep(10 * PATIENCE_SECONDS)
        os._exit(0)

    try:
        with pytest.raises(RuntimeError, match="exited unexpectedly with status 3"):
            list(Loader([0], num_workers=1, sample_transform=fork_and_die, timeout=PATIENCE_SECONDS))
    finally:
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
