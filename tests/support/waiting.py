"""Makes calls wait for each other or for the test, so that no result depends on the speed of the machine."""

import threading
import time

import pytest

LONE_SECONDS = 0.03  # long enough for batchloom to take the storage for a slow one
PATIENCE_SECONDS = 30  # only a failing test waits this long


class Rendezvous:
    """Shows that `size` calls can be under way at once.

    A lone call waits only for a moment, as on slow storage. Calls that overlap wait until there are `size` of them.
    If those do not come, they go on, and later calls wait twice as long. So a busy machine gets the time it needs.
    """

    def __init__(self, size=8):
        self.size = size
        self.calls = 0
        self.met = False
        self._waiting = 0
        self._patience = 4 * LONE_SECONDS
        self._lock = threading.Lock()
        self._released = threading.Event()

    def wait(self):
        with self._lock:
            self.calls += 1
            self._waiting += 1
            alone = self._waiting == 1
            if self._waiting >= self.size:
                self.met = True
                self._released.set()
            seconds = LONE_SECONDS if alone else self._patience

        self._released.wait(seconds)

        with self._lock:
            self._waiting -= 1
            self._patience = max(self._patience, 2 * seconds)
            if self._patience > 2 * PATIENCE_SECONDS:
                self._released.set()

    def before(self, function):
        """`function`, with a `wait` before each call."""

        def waiting(*arguments, **options):
            self.wait()
            return function(*arguments, **options)

        return waiting


class Stall:
    """Blocks a thread until the test releases it. `time.monotonic` stands still until the thread is blocked.

    So a Loader's `timeout` cannot end before its thread has got to the place that the test is about.
    """

    def __init__(self):
        self.has_ended = False
        self._has_begun = False
        self._released = threading.Event()
        self._real_clock = time.monotonic
        self._stopped_at = time.monotonic()

    def clock(self):
        return self._real_clock() if self._has_begun else self._stopped_at

    def block(self):
        self._has_begun = True
        self._released.wait(PATIENCE_SECONDS)
        self.has_ended = True

    def release(self):
        self._released.set()


@pytest.fixture
def stall(monkeypatch):
    stall = Stall()
    monkeypatch.setattr(time, "monotonic", stall.clock)
    yield stall
    stall.release()
