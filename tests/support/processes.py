"""Runs Python in processes of its own. Each takes seconds to import torch, so most such tests are marked `slow`."""

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys

import pytest

TIMEOUT_SECONDS = 600  # it ends a hang, and is far above what any run takes on a busy machine
FIRST_PORT = 20_000  # below the ports that Linux hands out by itself, which start at 32768
PORTS_PER_WORKER = 100


def free_port():
    """A loopback port that neither another pytest worker nor an outgoing connection will take meanwhile."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    first = FIRST_PORT + worker * PORTS_PER_WORKER
    for port in range(first, first + PORTS_PER_WORKER):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError(f"None of the {PORTS_PER_WORKER} ports from {first} is free.")


@contextlib.contextmanager
def started_python(*arguments, cwd=None):
    """A running `python ARGUMENTS`. Ranks that it starts meet on the loopback address, and none outlives the block."""
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | rendezvous,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # a rank that hangs ignores SIGTERM


def finish(process, status=0):
    """Waits for a process, checks its exit status, and returns its output."""
    stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == status, stdout + stderr
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def run_python(*arguments, cwd=None, status=0):
    with started_python(*arguments, cwd=cwd) as process:
        return finish(process, status)


@pytest.fixture
def start_method(request):
    """Without a parameter it is fork, which closures need and which is not the default from Python 3.14 on."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(getattr(request, "param", "fork"), force=True)
    yield
    multiprocessing.set_start_method(before, force=True)
