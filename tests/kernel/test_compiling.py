"""Compiling and its cache, in real processes."""

import contextlib
import os
import shutil
import time

import numpy as np
import pytest
from support import ROOT, write_h5
from support.processes import finish, run_python, started_python

from batchloom import HDF5Dataset, Loader
from batchloom.kernel import jit

LOCATE = """
import numpy as np
from batchloom.kernel.gather import locate

def rows_found():
    values = np.arange(10)
    found = locate(np.array([[0, 10, 0, 0]]), [values], np.array([3, 7]), None, None, 1, 8)
    return ((found - values.ctypes.data) // 8).tolist()
"""
PROGRAM = LOCATE + "print(rows_found())"
FOUND = "[3, 7]\n"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The kernel's folder in a copy of the package, which the processes import, with a home of its own."""
    shutil.copytree(ROOT / "batchloom", tmp_path / "batchloom", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    return tmp_path / "batchloom" / "kernel"


def said(program=PROGRAM):
    """The lines that a process says beside the right answer."""
    done = run_python("-c", program)
    assert done.stdout == FOUND
    return done.stderr.splitlines()


def test_only_the_first_run_compiles_and_says_so_once(cache):
    program = PROGRAM + "\nfrom batchloom.kernel.order import permute; permute(np.arange(3), 3, 0)"
    [line] = said(program)
    assert "is compiling" in line
    assert said(program) == []


@pytest.mark.slow
@pytest.mark.parametrize("harm", [lambda code: b"", lambda code: code[:999] + bytes(99) + code[1098:]])
def test_a_damaged_cache_is_compiled_again(cache, harm):
    said()
    [saved] = cache.rglob("*.nbc")
    saved.write_bytes(harm(saved.read_bytes()))
    assert len(said()) == 1
    assert said() == []


@pytest.mark.slow
def test_an_edit_to_a_helper_in_another_file_takes_effect(installed):
    said()
    with open(installed / "memory.py", "a") as memory:
        memory.write("\nsmaller = inlined(lambda left, right: 0)\n")
    assert run_python("-c", PROGRAM).stdout != FOUND


@pytest.mark.slow
def test_a_read_only_install_caches_in_the_home_folder(installed):
    (installed / "__pycache__").touch()  # unlike permissions, a file in its place also stops root
    assert len(said()) == 1
    assert said() == []


@pytest.mark.slow
def test_without_any_writable_folder_it_works_and_names_the_remedy(installed):
    (installed / "__pycache__").touch()
    (installed.parents[1] / "home").touch()
    [line] = said()
    assert "Set NUMBA_CACHE_DIR" in line


@pytest.mark.slow
def test_eight_ranks_start_at_once_with_signatures_of_their_own(cache):
    program = """
import sys, numpy as np
from batchloom.kernel.jit import jit
@jit
def doubled(value):
    return value + value
print(*(doubled(np.dtype(name).type(21)) for name in sys.argv[1:]))
"""
    names = ["i1", "i2", "i4", "i8", "u1", "u2", "f4", "f8"]
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(started_python("-c", PROGRAM + program, name)) for name in names]
        assert [finish(rank).stdout.removeprefix(FOUND).strip() for rank in ranks] == ["42"] * 6 + ["42.0"] * 2
    later = run_python("-c", PROGRAM + program, *names)
    assert (later.stdout, later.stderr) == (FOUND + "42 " * 6 + "42.0 42.0\n", "")


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_fork_while_another_thread_compiles(cache):
    program = """
import logging, os, signal, threading
compiling = threading.Event()
logging.getLogger("lightning.pytorch.batchloom.kernel").addFilter(lambda record: compiling.set())
threading.Thread(target=rows_found).start()
compiling.wait()
if os.fork():
    raise SystemExit(os.wait()[1] != 0)
signal.alarm(300)
from batchloom.kernel.order import permute
permute(np.arange(3), 3, 0)
print(rows_found())
"""
    said(LOCATE + program)


def test_help_and_inspect_do_without_numba(tmp_path):
    write_h5(tmp_path / "a.h5", {"compression": "gzip"}, x=np.zeros((9, 4), "f4"))
    program = """
import contextlib, sys
from batchloom.cli.main import main
for arguments in ["--help"], ["inspect", "a.h5"]:
    with contextlib.suppress(SystemExit):
        main(arguments)
sys.exit("numba" in sys.modules)
"""
    assert "threads: gzip chunks" in run_python("-c", program, cwd=tmp_path).stdout


def test_compiling_counts_as_progress_for_the_timeout(tmp_path):
    def slow_to_compile(batch):
        jit._compiling(time.sleep)(2.5)
        return batch

    dataset = HDF5Dataset(write_h5(tmp_path / "a.h5", x=np.arange(4)))
    [batch] = Loader(dataset, batch_size=4, shuffle=False, transform=slow_to_compile, timeout=1)
    assert batch["x"].tolist() == [0, 1, 2, 3]


def test_closures_of_one_factory_are_told_apart():
    def adder(amount):
        @jit.helper
        def added(value):
            return value + amount

        @jit.jit
        def add(value):
            return added(value)

        return add

    assert [adder(amount)(1) for amount in (2, 3, 2)] == [3, 4, 3]
