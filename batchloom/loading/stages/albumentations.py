"""Seeding albumentations, whose pipelines keep RNGs of their own and ignore the global ones.

Left alone, every worker would start from a copy of the same RNG, and so repeat the others' draws.
"""

import functools
import gc
import random
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_SEARCH_DEPTH = 8  # the levels of references that are searched for pipelines
_ITEMS_SEARCHED = 64  # of each container; a longer one holds data, not code


def bind_to_global_rngs(*users_code: Any) -> None:
    """Make the pipelines that these functions and objects refer to draw from Python's and NumPy's global RNGs."""
    albumentations: Any = sys.modules.get("albumentations")
    compose_class = getattr(albumentations, "BaseCompose", None)
    if not hasattr(compose_class, "set_random_state"):  # not imported, or so old that it uses the global RNGs
        return

    numpy_rng = np.random.Generator(np.random.get_bit_generator())  # type: ignore[attr-defined]
    python_rng = random.random.__self__  # type: ignore[attr-defined]
    pipeline_classes = (albumentations.BaseCompose, albumentations.BasicTransform)
    for pipeline in _find_instances(users_code, pipeline_classes):
        pipeline.set_random_state(numpy_rng, python_rng)


def _find_instances(roots: Iterable[Any], classes: tuple[type, ...]) -> Iterator[Any]:
    """The instances of these classes that the roots refer to, directly or not, in a breadth-first search."""
    seen_ids: set[int] = set()
    level = list(roots)
    for _ in range(_SEARCH_DEPTH):
        next_level: list[Any] = []
        for value in level:
            if id(value) in seen_ids:
                continue
            seen_ids.add(id(value))
            if isinstance(value, classes):
                yield value
            else:
                next_level += _referents(value)
        level = next_level


def _referents(value: Any) -> Iterable[Any]:
    """The objects that a value refers to and that its code might call."""
    if isinstance(value, FunctionType):
        return _referents_of_function(value)
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, dict):
        return islice(value.values(), _ITEMS_SEARCHED)
    if isinstance(value, list | tuple):
        return islice(value, _ITEMS_SEARCHED)
    if isinstance(value, ModuleType | type) or not hasattr(value, "__dict__"):
        return ()

    attributes = list(vars(value).values())
    for cls in type(value).__mro__:
        attributes += vars(cls).values()
    return attributes


def _referents_of_function(function: FunctionType) -> list[Any]:
    """The globals and the members of modules that a function names, what it encloses, and its defaults."""
    names = function.__code__.co_names
    named_globals = [function.__globals__[name] for name in names if name in function.__globals__]

    referents = list(named_globals)
    for value in named_globals:
        if isinstance(value, ModuleType):
            referents += [vars(value).get(name) for name in names]
    if function.__closure__:
        referents += gc.get_referents(*function.__closure__)  # unlike `cell_contents`, this passes over empty cells
    if function.__defaults__:
        referents += function.__defaults__
    if function.__kwdefaults__:
        referents += function.__kwdefaults__.values()
    return referents
