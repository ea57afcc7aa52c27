"""Seeding albumentations, whose pipelines keep generators of their own and ignore the global ones.

Left alone, every worker would start from a copy of the same generator, and so repeat the others' draws.
"""

import functools
import gc
import random
import sys
from collections.abc import Iterable
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_DEPTH = 8
_WIDTH = 64  # a longer container holds data, not code


def use_global_generators(*code: Any) -> None:
    """Make the pipelines that these functions and objects refer to draw from Python's and NumPy's generators."""
    library = sys.modules.get("albumentations")
    if not hasattr(getattr(library, "BaseCompose", None), "set_random_state"):  # older ones use the global ones
        return
    kinds = (library.BaseCompose, library.BasicTransform)  # type: ignore[union-attr]
    generators = np.random.Generator(np.random.get_bit_generator()), random.random.__self__  # type: ignore[attr-defined]
    level = list(code)
    seen: set[int] = set()
    for _ in range(_DEPTH):
        new = {id(value): value for value in level if id(value) not in seen}
        seen |= new.keys()
        level = []
        for value in new.values():
            if isinstance(value, kinds):
                value.set_random_state(*generators)
            else:
                level += _referred_to(value)


def _referred_to(value: Any) -> Iterable[Any]:
    if isinstance(value, FunctionType):
        names = value.__code__.co_names
        named = [value.__globals__[name] for name in names if name in value.__globals__]
        members = [vars(module).get(name) for module in named if isinstance(module, ModuleType) for name in names]
        enclosed = gc.get_referents(*value.__closure__ or ())
        return [*named, *members, *enclosed, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, dict | list | tuple):
        return islice(value.values() if isinstance(value, dict) else value, _WIDTH)
    if isinstance(value, ModuleType | type) or not hasattr(value, "__dict__"):
        return ()
    return [*vars(value).values(), *(item for kind in type(value).__mro__ for item in vars(kind).values())]
