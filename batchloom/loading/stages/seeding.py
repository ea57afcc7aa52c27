"""Seeding the global random number generators (RNGs) of Python, NumPy and torch, which users' code draws from."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_WORD_BITS = 32  # NumPy's global RNG takes a seed as words of this size
_WORD_MASK = 2**_WORD_BITS - 1


def seed_global_rngs(seed: int) -> None:
    """Seed all three with a number of up to 64 bits."""
    random.seed(seed)
    np.random.seed([seed & _WORD_MASK, seed >> _WORD_BITS])
    torch.default_generator.manual_seed(seed)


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

    def __init__(self) -> None:
        self._after_seeding: tuple[Any, ...] | None = None
        self._drew_earlier = False  # before the latest seeding

    def seed(self, seed: int) -> None:
        self._drew_earlier = self.saw_draws()
        seed_global_rngs(seed)
        self._after_seeding = _global_rng_snapshot()

    def saw_draws(self) -> bool:
        """Whether there has been a draw since the first call of `seed`."""
        if self._after_seeding is None:
            return False
        return self._drew_earlier or _global_rng_snapshot() != self._after_seeding


def _global_rng_snapshot() -> tuple[Any, ...]:
    """The states of the global RNGs, in a form that `==` can compare."""
    numpy_state: Any = np.random.get_state()
    _, numpy_keys, *numpy_counters = numpy_state
    return random.getstate(), numpy_keys.tobytes(), numpy_counters, torch.get_rng_state().numpy().tobytes()
