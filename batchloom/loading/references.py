"""What users' code can see: the objects that it refers to, and a snapshot of them all."""

import contextlib
import dis
import functools
import gc
import logging
import mmap
import os
import random
import stat
import sys
import sysconfig
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import deflate
import numpy as np
import torch

from batchloom.loading.snapshot import ByIdentity
from batchloom.sizes import MIB

CONTAINERS = (dict, list, tuple, set, frozenset)

# Beyond these, a snapshot takes longer than forking new workers.
_MOST_OBJECTS = 20_000
_MOST_VALUES = 500_000  # numbers and strings included
_MOST_BYTES = 256 * MIB
_MOST_PATHS = 256

_PLAIN_TYPES = frozenset((type(None), bool, int, float, complex, str, bytes, range))
_LIBRARIES = ("batchloom", "numpy", "torch")  # their code is never the user's, wherever it is installed
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_CLASS_BOOKKEEPING = ("__doc__", "__module__", "__slotnames__", "_abc_impl")
_PICKLING_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__")

IsFollowed = Callable[[str], bool]  # whether to look into the functions and classes of the module with this name


def referents(value: Any, is_followed: IsFollowed) -> Iterable[Any]:
    """The objects that a value holds, and that its code names."""
    cls = type(value)  # not `isinstance`, which may run the value's own code
    if issubclass(cls, ModuleType):
        return ()
    if issubclass(cls, type):
        classes = [base for base in value.__mro__ if is_followed(base.__module__)]
        return [item for base in classes for name, item in vars(base).items() if name not in _CLASS_BOOKKEEPING]

    attributes = _attributes(value)
    held = [*attributes.values(), *attributes, cls]
    if cls is FunctionType:
        named = _named_by(value) if is_followed(value.__globals__.get("__name__", "")) else []
        enclosed = gc.get_referents(*value.__closure__ or ())  # unlike `cell_contents`, this passes over empty cells
        return [*named, *enclosed, value.__code__, value.__defaults__, value.__kwdefaults__, *held]
    if issubclass(cls, dict):
        return chain(dict.values(value), dict.keys(value), held)
    if issubclass(cls, CONTAINERS):
        return chain(value, held)
    if issubclass(cls, weakref.ref):
        return [weakref.ref.__call__(value)]
    return held + [item for item in gc.get_referents(value) if item is not attributes]


def _attributes(value: Any) -> dict[str, Any]:
    try:
        return vars(value)
    except TypeError:
        return {}


def _named_by(function: FunctionType) -> list[Any]:
    """The globals that a function names, the modules that it imports, and the members that it names of those."""
    names = _names_in(function.__code__)
    if "globals" in names.read or "eval" in names.read:
        return _members(function.__globals__)

    named = [function.__globals__[name] for name in names.read if name in function.__globals__]
    named += _imported_by(function, names.imported)
    seen_ids = set()
    for value in named:  # it grows, for `package.module.member`
        if issubclass(type(value), ModuleType) and id(value) not in seen_ids:
            seen_ids.add(id(value))
            named += [vars(value)[name] for name in names.members if name in vars(value)]
    return named


def _imported_by(function: FunctionType, names: list[str]) -> list[Any]:
    """The modules that the import statements in a function may mean, whether they are absolute or relative."""
    package = function.__globals__.get("__package__") or ""
    prefixes = ["", *accumulate(f"{part}." for part in package.split("."))]
    full_names = [f"{prefix}{name}".rstrip(".") for prefix in prefixes for name in names]
    return [sys.modules[name] for name in full_names if name in sys.modules]


class _FunctionNames(NamedTuple):
    """The names in a function. They are kept apart, so that `self.x` is not taken for a training loop's global `x`."""

    read: list[str]
    imported: list[str]
    members: list[str]


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> _FunctionNames:
    names = _FunctionNames([], [], [])
    codes = [code]
    for current in codes:  # it grows by the functions and comprehensions inside
        codes += [constant for constant in current.co_consts if isinstance(constant, CodeType)]
        names.members.extend(current.co_names)
        for instruction in dis.get_instructions(current):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                names.read.append(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                names.imported.append(instruction.argval)
    return names


def _members(namespace: dict[str, Any]) -> list[Any]:
    return [value for name, value in namespace.items() if not name.startswith("__")]


def reachable_snapshot(roots: Sequence[Any], ignored: Sequence[Any]) -> Any:
    """Something that equals an earlier snapshot only if nothing has changed that the roots' code can see.

    The state of the objects in `ignored` does not count. Returns None if there is too much to compare, or it cannot
    be read.
    """
    try:
        return _Walk(roots).snapshot(ignored)
    except Exception:  # a tensor on a GPU, say, or a dict that another thread is changing
        return None


class _Walk:
    """Goes once through all that can be reached from some functions and objects, and notes the facts of each."""

    def __init__(self, roots: Sequence[Any]) -> None:
        functions = [root.func if isinstance(root, functools.partial) else root for root in roots]
        packages = {_package_of(getattr(function, "__module__", None)) for function in functions}
        self._is_users = functools.cache(functools.partial(_is_users_module, packages))
        self._roots = roots
        self._hashed_bytes = 0

    def snapshot(self, ignored: Sequence[Any]) -> Any:
        met = list(ignored)  # holding these keeps a temporary from passing on its `id`
        numbers = {id(value): number for number, value in enumerate(met)}
        unvisited = deque([list(self._roots)])
        facts: list[Any] = []
        while unvisited:
            own_facts, held = self._inspect(unvisited.popleft())
            facts.append(own_facts)
            for value in held:
                if type(value) in _PLAIN_TYPES:
                    facts.append(value)
                else:
                    if id(value) not in numbers:
                        numbers[id(value)] = len(met)
                        met.append(value)
                        unvisited.append(value)
                    facts.append([numbers[id(value)]])
                if len(met) > _MOST_OBJECTS or len(facts) > _MOST_VALUES:
                    return None
        return facts, list(map(type, facts)), _file_versions(facts)  # the types tell 1 from 1.0 and True

    def _inspect(self, value: Any) -> tuple[Any, Iterable[Any]]:
        """What is to be compared of a value itself, and the values to go on to."""
        cls = type(value)
        if issubclass(cls, ModuleType):
            return ByIdentity(value), _members(vars(value)) if self._is_users(value.__name__) else ()
        if issubclass(cls, logging.Logger):  # it leads to all other loggers, and their caches
            return ByIdentity(value), [value.getEffectiveLevel()]
        if issubclass(cls, PurePath):
            return (), [str(value)]

        held = referents(value, self._is_users)
        if cls in CONTAINERS:
            return (), held
        if issubclass(cls, mmap.mmap) or (issubclass(cls, np.memmap) and value.mode in ("r", "r+", "w+")):
            return ByIdentity(value), held  # other processes see its contents change
        if issubclass(cls, torch.Tensor):
            plain = value.detach().as_subclass(torch.Tensor)
            self._count_bytes(plain.nbytes)
            contents = plain.contiguous().view(-1).view(torch.uint8).numpy()
            return (value.dtype, value.shape, deflate.crc32(contents)), _attributes(value).values()
        if issubclass(cls, np.ndarray) and value.dtype.hasobject:
            return value.shape, chain(np.asarray(value).flat, held)
        if issubclass(cls, np.ndarray | np.generic):
            return self._array_facts(np.asarray(value)), held
        with contextlib.suppress(TypeError):
            return self._array_facts(np.asarray(memoryview(value))), held

        state = _native_state(value)
        return (ByIdentity(value), held) if state is None else ((), chain([state], held))

    def _array_facts(self, array: np.ndarray) -> tuple[Any, ...]:
        self._count_bytes(array.nbytes)
        return array.dtype, array.shape, deflate.crc32(array.ravel().view(np.uint8))

    def _count_bytes(self, size: int) -> None:
        self._hashed_bytes += size
        if self._hashed_bytes > _MOST_BYTES:
            raise OverflowError("Too much to compare.")


def _native_state(value: Any) -> Any:
    """What an object that is written in C or the like keeps out of sight, as it would pickle it. None if unknown.

    Hooks that are written in Python are not called, since they may close files.
    """
    cls = type(value)
    hooks = [getattr(cls, name) for name in _PICKLING_HOOKS if getattr(cls, name) is not getattr(object, name)]
    with contextlib.suppress(Exception):
        if issubclass(cls, random.Random):
            return value.getstate()
        if hooks and not issubclass(cls, type) and not any(isinstance(hook, FunctionType) for hook in hooks):
            return value.__reduce_ex__(5)
    return None


def _package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _file_of(module_name: str) -> str:
    return _attributes(sys.modules.get(module_name)).get("__file__") or ""


def may_be_users(module_name: str) -> bool:
    """False for the standard library, and for the libraries that batchloom itself is made of."""
    package = _package_of(module_name)
    file = _file_of(module_name)
    is_standard = package in sys.stdlib_module_names and (not file or file.startswith(_STANDARD_LIBRARY))
    return not is_standard and package not in _LIBRARIES


def _is_users_module(users_packages: set[str], name: str) -> bool:
    is_installed = "site-packages" in _file_of(name) or "dist-packages" in _file_of(name)
    return may_be_users(name) and (_package_of(name) in users_packages or not is_installed)


def _file_versions(facts: list[Any]) -> list[tuple[int, ...]]:
    """The inode, size and time of the files that the first strings name, which the code may have read and kept."""
    paths = [fact for fact in facts if type(fact) is str and len(fact) < 4096 and ("." in fact or os.sep in fact)]
    versions: list[tuple[int, ...]] = []
    for path in list(dict.fromkeys(paths))[:_MOST_PATHS]:
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode):
                versions.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return versions
