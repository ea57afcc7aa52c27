"""One sample's open-ended stream of random draws."""

import random
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")


class RandomStream:
    """Built on `random.random`, whose sequence for a seed Python promises never to change."""

    def __init__(self, seed: int) -> None:
        self._next = random.Random(seed).random

    def hits(self, probability: float) -> bool:
        return self._next() < probability

    def uniform(self, low: float, high: float) -> float:
        return low + (high - low) * self._next()

    def below(self, count: int) -> int:
        return int(self._next() * count)

    def between(self, low: int, high: int) -> int:
        """Both ends included."""
        return low + self.below(high - low + 1)

    def choice(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]

    def normals(self, count: int) -> np.ndarray:
        return np.random.default_rng(self.below(2**53)).standard_normal(count, np.float32)
