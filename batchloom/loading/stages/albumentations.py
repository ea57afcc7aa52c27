"""Seeding albumentations, whose pipelines keep RNGs of their own and ignore the global ones.

Left alone, every worker would start from a copy of the same RNG, and so repeat the others' draws.
"""

import random
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from batchloom.loading.references import CONTAINERS, may_be_users, referents

_SEARCH_DEPTH = 10  # the levels of references that are searched for pipelines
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
    seen: dict[int, Any] = {}
    level = list(roots)
    for _ in range(_SEARCH_DEPTH):
        next_level: list[Any] = []
        for value in level:
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if issubclass(type(value), classes):
                yield value
            else:
                held = referents(value, is_followed=may_be_users)
                next_level += islice(held, _ITEMS_SEARCHED) if issubclass(type(value), CONTAINERS) else held
        level = next_level
