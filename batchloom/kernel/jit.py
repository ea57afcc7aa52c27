"""Compiling the kernel's functions with Numba, on first use and for this machine's CPU."""

from collections.abc import Callable
from typing import Any

import numba


def jit(function: Callable[..., Any]) -> Any:
    """A function that Python calls. It runs without the GIL, and is cached on disk. Always give it the same types."""
    return numba.njit(function, nogil=True, cache=True, error_model="numpy")


def helper(function: Callable[..., Any]) -> Any:
    """A function that only compiled code calls. It is cached as part of its callers."""
    return numba.njit(function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def address_of(function: Callable[..., None], *variant: object) -> int:
    """Compile a function of integers that returns nothing, for `memory.call`. It is cached on disk.

    `variant` tells apart the closures of one factory, such as by their dtypes.
    """
    function.__qualname__ = "_".join([function.__name__, *map(str, variant)])
    signature = numba.void(*[numba.intp] * function.__code__.co_argcount)
    compiled = numba.cfunc(signature, cache=True, error_model="numpy")(function)
    _callbacks.append(compiled)
    return compiled.address


_callbacks: list[Any] = []  # their code lives as long as they do
