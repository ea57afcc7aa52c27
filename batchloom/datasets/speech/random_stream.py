"""Random draws for one sample, which needs an unknown number of them."""

import random
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")

_DISTINCT_DRAWS = 2**53  # `random.random` has 53 random bits


class RandomStream:
    """A seeded sequence of draws. Each method takes one, so the order of the calls decides the results.

    It uses only `random.random`, whose sequence for a seed Python promises never to change.
    """

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed).random

    def bernoulli(self, probability: float) -> bool:
        """True with this probability."""
        return self._random() < probability

    def uniform(self, low: float, high: float) -> float:
        return low + (high - low) * self._random()

    def below(self, count: int) -> int:
        """An integer from 0 to `count - 1`."""
        return int(self._random() * count)

    def between(self, low: int, high: int) -> int:
        """An integer from `low` to `high`, both included."""
        return low + self.below(high - low + 1)

    def choice(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]

    def normals(self, count: int) -> np.ndarray:
        """Standard normal float32 numbers, from a NumPy generator that one draw seeds."""
        seed = self.below(_DISTINCT_DRAWS)
        return np.random.default_rng(seed).standard_normal(count, np.float32)
