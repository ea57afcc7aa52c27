"""Compiling the kernel's functions with Numba, on first use and for this machine's CPU.

Numba is imported only then, so a module that uses these decorators costs nothing to import.
"""

import functools
import hashlib
import inspect
import logging  # noqa: F401 - its hook must run after ours before a fork, as a compiling thread may log
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Function = Callable[..., Any]

# A function's code depends on the helpers and constants of other files. They are read now, as Python imports them.
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).digest()

_lock = threading.RLock()
_depth = 0  # of the calls under that lock
_finished_at = 0.0
_callbacks: dict[str, Any] = {}  # their code lives as long as they do

if hasattr(os, "register_at_fork"):  # a child would wait for ever for the locks of a thread that it lacks
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def jit(function: Function) -> Any:
    """A function that Python calls. It runs without the GIL, and is cached on disk. Always give it the same types."""
    return _Entry(function, lambda: _dispatcher(function, cached=True, nogil=True))


def helper(function: Function) -> Any:
    """A function that only compiled code calls. It is cached as part of its callers."""
    return _Deferred(function, lambda: _dispatcher(function, cached=False, no_cpython_wrapper=True))


def inlined(function: Function) -> Any:
    """A `helper` that becomes part of each caller, where constant arguments can simplify it."""
    return _Deferred(function, lambda: _dispatcher(function, cached=False, no_cpython_wrapper=True, forceinline=True))


def intrinsic(function: Function) -> Any:
    """`numba.extending.intrinsic`."""

    def build() -> Any:
        from numba import extending

        return extending.intrinsic(function)

    return _Deferred(function, build)


def _compiling(function: Function) -> Function:
    """Run a function under the lock. It is no context manager, since Ctrl-C could leave one of those holding it."""

    @functools.wraps(function)
    def locked(*arguments: Any) -> Any:
        global _depth, _finished_at
        with _lock:
            _depth += 1
            try:
                return function(*arguments)
            finally:
                _depth -= 1
                _finished_at = time.monotonic()

    return locked


def compiled_at() -> float:
    """The `time.monotonic` at which any thread was last compiling. For a timeout, that counts as progress."""
    return time.monotonic() if _depth else _finished_at


@_compiling
def address_of(function: Function, *variant: object) -> int:
    """Compile a function of integers for `memory.call`. It returns one if annotated so, and is cached on disk.

    `variant` tells apart the closures of one factory, such as by their dtypes.
    """
    from batchloom.kernel import compiler

    name = _rename(function, variant)
    if name not in _callbacks:
        _callbacks[name] = compiler.callback(function, _SOURCES)
    return _callbacks[name].address


def _rename(function: Function, variant: tuple[object, ...] = ()) -> str:
    """Give each closure a name of its own: the cache and the linker both tell functions apart by name."""
    values = [*variant, *(cell.cell_contents for cell in function.__closure__ or ())]
    if values:
        function.__qualname__ = f"{function.__name__}_{hashlib.sha256(repr(values).encode()).hexdigest()[:16]}"
    return f"{function.__module__}.{function.__qualname__}"


def _dispatcher(function: Function, cached: bool, **options: bool) -> Any:
    from batchloom.kernel import compiler

    _rename(function)
    dispatcher = compiler.dispatcher(function, _SOURCES if cached else None, **options)
    dispatcher.compile = _compiling(dispatcher.compile)
    return dispatcher


class _Deferred:
    """Stands for the object that Numba makes of a function, which is built when compiled code first names it."""

    def __init__(self, function: Function, build: Callable[[], Any]) -> None:
        self._function = function
        self._build = build
        self._built: Any = None

    def __repr__(self) -> str:
        return _rename(inspect.unwrap(self._function))

    @_compiling
    def _compiled(self) -> Any:
        if self._built is None:
            self._built = self._build()
        return self._built

    @property
    def _numba_type_(self) -> Any:
        from batchloom.kernel import compiler

        return compiler.type_of(self._compiled())


class _Entry(_Deferred):
    _dispatch: Any = None

    def __call__(self, *arguments: Any) -> Any:
        if self._dispatch is None:
            self._compile_for(arguments)
        return self._dispatch(*arguments)

    @_compiling
    def _compile_for(self, arguments: tuple[Any, ...]) -> None:
        from numba import typeof

        self._compiled().compile(tuple(map(typeof, arguments)))
        self._dispatch = self._built
