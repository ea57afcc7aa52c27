"""The random number generators (RNGs) that users' code draws from: the global ones, and those that it keeps itself."""

import contextlib
import ctypes
import functools
import pickle
import random
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import CodeType
from typing import Any

import numpy as np
import torch

from batchloom.errors import listed
from batchloom.loading.references import CONTAINERS, may_be_users, referents
from batchloom.transforms.chain import name_of
from batchloom.transforms.per_sample import albumentations_classes

_WORD_BITS = 32  # NumPy's global RNG takes a seed as words of this size
_WORD_MASK = 2**_WORD_BITS - 1
_TWISTER_WORDS = 624  # of state, in the Mersenne Twister that both Python and NumPy use
_TwisterState = ctypes.c_uint32 * (_TWISTER_WORDS + 1)  # the words, and a position among them

_SEARCH_DEPTH = 10  # the levels of references that are searched for pipelines
_RANDOM_NAME = re.compile(
    r"rand|bernoulli|multinomial|poisson|dropout|distributions$|(uniform|normal)_$", re.IGNORECASE
)
_ITEMS_SEARCHED = 64  # of each container; a longer one holds data, not code

_python_rng: random.Random = random.random.__self__  # type: ignore[attr-defined]


def global_rngs() -> tuple[Any, ...]:
    """The objects that hold the states."""
    numpy_rng = np.random.random.__self__  # type: ignore[attr-defined]
    return _python_rng, numpy_rng, np.random.get_bit_generator(), torch.default_generator  # type: ignore[attr-defined]


def seed_global_rngs(seed: int) -> None:
    """Seed all three with a number of up to 64 bits."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)

    # From a seed of two words, NumPy arrives at the very state that Python just did, but takes three times as long.
    bit_generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    states = _twister_states(bit_generator)
    if states is None or seed <= _WORD_MASK:
        np.random.seed([seed & _WORD_MASK, seed >> _WORD_BITS])
        return
    python_words, numpy_words, numpy_state = states
    numpy_words[:] = python_words
    numpy_state[_TWISTER_WORDS] = _TWISTER_WORDS  # its position: the words are still to be twisted
    np.random.set_bit_generator(bit_generator)  # type: ignore[attr-defined]  # drops a normal number left over


def seed_apart(seed: int) -> None:
    """The same, but Python's numbers are not also NumPy's. Saved runs tie `sample_transform` to the other way."""
    seed_global_rngs(seed)
    random.seed(seed + 2**64)


@functools.lru_cache(maxsize=1)
def _twister_states(bit_generator: Any) -> tuple[memoryview, memoryview, memoryview] | None:
    """Views of Python's words of state, of NumPy's, and of NumPy's with the position that follows them.

    Neither library promises how its state lies in memory. So that is checked, and the result is None if it differs.
    """
    if type(bit_generator) is not np.random.MT19937 or sys.implementation.name != "cpython":
        return None
    if random.Random.__basicsize__ < object.__basicsize__ + ctypes.sizeof(_TwisterState):
        return None
    python_state = _words_at(id(_python_rng) + object.__basicsize__)
    numpy_state = _words_at(bit_generator.ctypes.state_address)

    *python_words, python_position = random.getstate()[1]
    expected = bit_generator.state["state"]
    python_matches = python_state.tolist() == [python_position, *python_words]
    numpy_matches = numpy_state.tolist() == [*expected["key"].tolist(), expected["pos"]]
    if not python_matches or not numpy_matches:
        return None
    return python_state[1:].toreadonly(), numpy_state[:_TWISTER_WORDS], numpy_state


def _words_at(address: int) -> memoryview:
    return memoryview(_TwisterState.from_address(address)).cast("B").cast("I")


@contextlib.contextmanager
def preserved_global_rngs() -> Iterator[None]:
    """Put the global RNGs back as they were when the block ends, so that the model's own draws are not disturbed."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


class DrawDetector:
    """Seeds the global RNGs, and finds out whether anything draws from them afterwards."""

    def __init__(self, seed_rngs: Callable[[int], None] = seed_global_rngs) -> None:
        self._seed_rngs = seed_rngs
        self._after_seeding: tuple[Any, ...] | None = None
        self._drew_earlier = False  # before the latest seeding

    def seed(self, seed: int) -> None:
        self._drew_earlier = self.saw_draws()
        self._seed_rngs(seed)
        self._after_seeding = global_rng_snapshot()

    def saw_draws(self) -> bool:
        """Whether there has been a draw since the first call of `seed`."""
        if self._after_seeding is None:
            return False
        return self._drew_earlier or global_rng_snapshot() != self._after_seeding


@contextlib.contextmanager
def watching_draws(seed: int, functions: list[Any], may_draw: bool) -> Iterator[DrawDetector]:
    """Seed the global RNGs for some functions of a whole batch. Unless they `may_draw`, refuse them if they do."""
    own_states = None if may_draw else list(map(own_generator_states, functions))
    detector = DrawDetector(seed_apart)
    detector.seed(seed)
    yield detector
    if own_states and (detector.saw_draws() or own_states != list(map(own_generator_states, functions))):
        raise ValueError(
            f"`transform` draws random numbers in {listed(map(name_of, functions))}, and so would augment the data "
            "of an evaluation. Set `eval_transform` to a list without that, or to the same one if that is meant."
        )


def global_rng_snapshot() -> tuple[Any, ...]:
    """The states of the global RNGs, in a form that `==` can compare."""
    numpy_state: Any = np.random.get_state()
    _, numpy_keys, *numpy_counters = numpy_state
    return random.getstate(), numpy_keys.tobytes(), numpy_counters, torch.get_rng_state().numpy().tobytes()


# The generators that users' code keeps for itself, as albumentations' pipelines do


def bind_to_global_rngs(*users_code: Any) -> None:
    """Make the pipelines that these functions and objects refer to draw from Python's and NumPy's global RNGs.

    Left alone, every worker would start from a copy of the same RNG, and so repeat the others' draws.
    """
    pipeline_classes = albumentations_classes()
    if not pipeline_classes or not hasattr(pipeline_classes[0], "set_random_state"):  # an old one uses the global RNGs
        return

    numpy_rng = np.random.Generator(np.random.get_bit_generator())  # type: ignore[attr-defined]
    for pipeline in find_instances(users_code, pipeline_classes):
        pipeline.set_random_state(numpy_rng, _python_rng)


def own_generator_states(function: Any) -> list[bytes]:
    """The state of each generator that a function refers to, apart from the global ones."""
    classes = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
    states = []
    for generator in find_instances([function], classes):
        if isinstance(generator, torch.Generator):
            state = generator.get_state().numpy().tobytes()
        else:
            state = b"" if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)
        if not any(generator is shared for shared in global_rngs()):
            states.append(state)
    return states


def names_random_functions(function: Any) -> bool:
    """Whether its code, or the user's code that it calls, names something that draws, whether or not it always does."""
    codes = find_instances([function], (CodeType,))
    return any(_RANDOM_NAME.match(name) for code in codes for name in code.co_names)


def find_instances(roots: Iterable[Any], classes: tuple[type, ...]) -> Iterator[Any]:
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
