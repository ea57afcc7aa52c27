"""Finding the random number generators that users' code keeps for itself, as albumentations' pipelines do."""

import pickle
import random
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from types import CodeType
from typing import Any

import numpy as np
import torch

from batchloom.loading.references import CONTAINERS, may_be_users, referents
from batchloom.loading.stages.seeding import global_rngs

_SEARCH_DEPTH = 10  # the levels of references that are searched for pipelines
_RANDOM_NAME = re.compile(r"rand|bernoulli|multinomial|poisson|dropout|(uniform|normal)_$", re.IGNORECASE)
_ITEMS_SEARCHED = 64  # of each container; a longer one holds data, not code


def bind_to_global_rngs(*users_code: Any) -> None:
    """Make the pipelines that these functions and objects refer to draw from Python's and NumPy's global RNGs.

    Left alone, every worker would start from a copy of the same RNG, and so repeat the others' draws.
    """
    albumentations: Any = sys.modules.get("albumentations")
    compose_class = getattr(albumentations, "BaseCompose", None)
    if not hasattr(compose_class, "set_random_state"):  # not imported, or so old that it uses the global RNGs
        return

    numpy_rng = np.random.Generator(np.random.get_bit_generator())  # type: ignore[attr-defined]
    python_rng = random.random.__self__  # type: ignore[attr-defined]
    pipeline_classes = (albumentations.BaseCompose, albumentations.BasicTransform)
    for pipeline in _find_instances(users_code, pipeline_classes):
        pipeline.set_random_state(numpy_rng, python_rng)


def own_generator_states(function: Any) -> list[bytes]:
    """The state of each generator that a function refers to, apart from the global ones."""
    classes = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
    states = []
    for generator in _find_instances([function], classes):
        if isinstance(generator, torch.Generator):
            state = generator.get_state().numpy().tobytes()
        else:
            state = b"" if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)
        if not any(generator is shared for shared in global_rngs()):
            states.append(state)
    return states


def names_random_functions(function: Any) -> bool:
    """Whether its code, or the user's code that it calls, names something that draws, whether or not it always does."""
    codes = _find_instances([function], (CodeType,))
    return any(_RANDOM_NAME.match(name) for code in codes for name in code.co_names)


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
