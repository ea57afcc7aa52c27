"""What a thread keeps between loads, and how compiled code calls a library through it."""

import ctypes
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_int64, c_void_p

import deflate
import numpy as np

from batchloom.kernel import libraries
from batchloom.kernel.jit import helper, inlined
from batchloom.kernel.libraries import BLOSC, CLOCK, CRC32, FUNCTION_COUNT, LZ4, READ, ZSTD
from batchloom.kernel.memory import address, call, read, record, stack
from batchloom.kernel.tables import BAD_STREAM, PYTHON_FAILED, UNPREPARED, WRONG_SIZE, Bytes, DecodeStep, Source
from batchloom.sizes import MIB

_MOST_KEPT_ROOM = 10 * MIB  # a thread keeps buffers of this size between loads, since new pages are slow to touch
_MONOTONIC = getattr(time, "CLOCK_MONOTONIC", 0)
_INT_MAX = 2**31 - 1
_INFLATED_SHORT, _INFLATED_LONG = 2, 3  # libdeflate's results
STEP_COUNT = max(DecodeStep) + 1

_FIELDS = [
    *("window", "window_room"),  # a buffer for bytes as they are stored
    *("spare", "other_spare", "room"),  # two of `room` bytes, for the steps of decoding to take turns in
    *("block", "other_block"),  # and two for the steps that work block by block
    *("window_source", "window_offset", "window_size"),  # the bytes that the window holds
    "parameter",  # of the chunk that is being decoded
    *("python", "python_result"),  # the way into `Workspace._serve`, and back
    *("wanted_window_room", "wanted_room", "wanted_step"),
    *("entry", "bytes_read", "bytes_decoded", "read_nanoseconds", "decode_nanoseconds"),
]


class State(ctypes.Structure):
    """The part of a workspace that compiled code sees. An address is 0 until it is needed, or if it is not found."""

    _fields_ = (
        *((name, c_int64) for name in _FIELDS),
        ("steps", c_int64 * STEP_COUNT),
        ("functions", c_int64 * FUNCTION_COUNT),
        ("contexts", c_int64 * FUNCTION_COUNT),
    )


STATE = np.dtype(State)
_Callback = ctypes.CFUNCTYPE(None, *[c_int64] * 5)


def allocate(size: int) -> Bytes:
    return np.empty(size, np.uint8)


class Workspace:
    """Buffers and the libraries' contexts, for one load at a time."""

    def __init__(self) -> None:
        self.state = State()
        self.address = ctypes.addressof(self.state)
        self.sources: Sequence[Source] = ()
        self.error: BaseException | None = None
        self.needs_blocks = False
        self._buffers: list[Bytes] = []
        serve = weakref.WeakMethod(self._serve)  # without a cycle, the buffers go when the thread ends
        self._callback = _Callback(lambda *arguments: serve()(*arguments))  # type: ignore[misc]
        self.state.python = _address_of(self._callback)
        self.link(libraries.FOR_READING)

    def link(self, numbers: Sequence[int]) -> None:
        """Look for these functions in C."""
        for number in numbers:
            found = libraries.find(number)
            if found is None or self.state.functions[number]:
                continue
            function, *context_functions = found
            if context_functions:
                self.state.contexts[number] = self._new_context(*context_functions)
            self.state.functions[number] = _address_of(function)

    def _new_context(self, make: Callable[[], int], free: Callable[[c_void_p], None]) -> int:
        make.restype = c_void_p  # type: ignore[attr-defined]
        context = make()
        if not context:
            raise MemoryError
        weakref.finalize(self, free, c_void_p(context)).atexit = False  # at exit, a thread may still be using it
        return context

    def make_room(self) -> None:
        """Grow to what the kernel has asked for."""
        state = self.state
        window_room = max(state.wanted_window_room, state.window_room)
        room = max(state.wanted_room, state.room)
        self._drop_buffers()
        block_room = room if self.needs_blocks else 0
        self._buffers = [allocate(size) for size in (window_room, room, room, block_room, block_room)]
        state.window, state.spare, state.other_spare, state.block, state.other_block = map(address, self._buffers)
        state.window_room = window_room
        state.room = room

    def tidy(self) -> None:
        """Let go of what only one load needed."""
        self.sources = ()
        self.error = None
        if self.state.room > _MOST_KEPT_ROOM:
            self._drop_buffers()

    def _drop_buffers(self) -> None:
        self.state.room = self.state.window_room = 0
        self._buffers = []

    def _serve(self, number: int, source: int, size: int, target: int, room: int) -> None:
        try:
            self.state.python_result = self._in_python(number, source, size, target, room)
        except BaseException as error:  # it cannot pass through compiled code
            self.error = error

    def _in_python(self, number: int, source: int, size: int, target: int, room: int) -> int:
        if not self.state.functions[number]:
            libraries.called_in_python.add(libraries.FUNCTIONS[number].name)
        if number == CLOCK:
            return time.perf_counter_ns()
        if number == READ:
            offset = size
            self.sources[source].read_into(offset, _view(target, room))  # type: ignore[union-attr]
            return room
        if number == CRC32:
            return deflate.crc32(_view(source, size).data)
        return libraries.decompress_in_python(number, _view(source, size), _view(target, room))


class _Spare(threading.local):
    """A list, since a signal handler or a finalizer may start a load while its thread is in one."""

    def __init__(self) -> None:
        self.workspaces: list[Workspace] = []


spare = _Spare()


def _address_of(function: object) -> int:
    return ctypes.cast(function, c_void_p).value or 0  # type: ignore[arg-type]


def _view(start: int, size: int) -> Bytes:
    return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(start)), np.uint8)


@helper
def in_python(workspace: int, number: int, source: int, size: int, target: int, room: int) -> int:
    state = record(workspace, 0, STATE)
    state.python_result = PYTHON_FAILED
    call(state.python, (number, source, size, target, room))
    return state.python_result


@inlined
def undo(workspace: int, step: int, source: int, size: int, target: int, room: int, width: int) -> int:
    """Run a `DecodeStep` by its address, so that it is compiled once, and only if some file needs it."""
    state = record(workspace, 0, STATE)
    function = state.steps[step]
    if function == 0:
        state.wanted_step = step
        return UNPREPARED
    return call(function, (workspace, source, size, target, room, width))


@helper
def now(workspace: int) -> int:
    """In nanoseconds."""
    clock = record(workspace, 0, STATE).functions[CLOCK]
    if clock == 0:
        return in_python(workspace, CLOCK, 0, 0, 0, 0)
    timespec = stack(16)
    call(clock, (_MONOTONIC, timespec))
    return read(timespec, 0, np.int64) * 1_000_000_000 + read(timespec, 1, np.int64)


@helper
def decompress(workspace: int, number: int, source: int, size: int, target: int, room: int) -> int:
    """Fill all `room` bytes of the target from a stream, with the library function of this number."""
    state = record(workspace, 0, STATE)
    function = state.functions[number]
    context = state.contexts[number]
    if number == LZ4 and (size > _INT_MAX or room > _INT_MAX):
        return BAD_STREAM
    if function == 0:
        written = in_python(workspace, number, source, size, target, room)
        return WRONG_SIZE if 0 <= written < room else written
    if number == ZSTD:
        written = call(function, (context, target, room, source, size))
        if written < 0:
            return BAD_STREAM
        return room if written == room else WRONG_SIZE
    if number == LZ4:
        return room if np.int32(call(function, (source, target, size, room))) == room else BAD_STREAM
    if number == BLOSC:
        return room if np.int32(call(function, (source, target, room, 1))) == room else BAD_STREAM
    result = np.int32(call(function, (context, source, size, target, room, 0)))
    if result == 0:
        return room
    return WRONG_SIZE if _INFLATED_SHORT <= result <= _INFLATED_LONG else BAD_STREAM
