"""Random numbers that follow from the seed, the epoch and a sample's position, and from nothing else."""

import math
import random
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from batchloom.ranges import Ints, ints
from batchloom.sampling.frozen import Keys
from batchloom.sampling.hashing import key_of, keys_of

_FLOAT_BITS = 53  # the precision of a float64

T = TypeVar("T")

_DISTINCT_DRAWS = 2**53  # `random.random` has 53 random bits


class Draws:
    """Seeded random numbers for some samples: the `rng` that a `Dataset` is given.

    Each call gives the next draw for every sample, as an array of shape `(samples, *size)`. A sample's draws do not
    depend on its batch, rank or thread. In evaluation they are the same in every epoch.
    Not for sharing between threads.
    """

    def __init__(self, seed: int, epoch: int, positions: Ints, training: bool, names: tuple[int | str, ...] = ()):
        self.seed = seed
        self.positions = positions
        self.training = training
        self.epoch = epoch if training else 0
        self._names = names
        self._calls = 0

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, samples: slice) -> "Draws":
        """The draws of some samples, from their first call."""
        return Draws(self.seed, self.epoch, self.positions[samples], self.training, self._names)

    def child(self, name: int | str) -> "Draws":
        """Independent draws, so that one user's calls do not shift another's."""
        return Draws(self.seed, self.epoch, self.positions, self.training, (*self._names, name))

    def bits(self, size: tuple[int, ...] = ()) -> Keys:
        """64 random bits; also a seed for a sample's own generator."""
        self._calls += 1
        key = key_of(self.seed, self.epoch, "draws", self.training, *self._names, self._calls)
        sample_keys = keys_of(key, self.positions)
        if not size:
            return sample_keys
        element_keys = keys_of(sample_keys[:, None], np.arange(math.prod(size)))
        return element_keys.reshape(len(self), *size)

    def uniform(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: tuple[int, ...] = ()) -> np.ndarray:
        """Floats from `low` up to but not including `high`."""
        mantissas = self.bits(size) >> np.uint64(64 - _FLOAT_BITS)
        unit = mantissas * 2.0**-_FLOAT_BITS
        return np.asarray(low) + unit * (np.asarray(high) - np.asarray(low))

    def integers(self, low: ArrayLike, high: ArrayLike | None = None, size: tuple[int, ...] = ()) -> Ints:
        """From `low` up to but not including `high`, or from 0 to `low`."""
        start = ints(0 if high is None else low)
        stop = ints(low if high is None else high)
        if (stop <= start).any():
            raise ValueError(f"integers({low!r}, {high!r}) has nothing to draw from: `high` is excluded.")
        offsets = self.bits(size) % (stop - start).astype(np.uint64)
        return start + offsets.astype(np.int64)

    def normal(self, mean: ArrayLike = 0.0, std: ArrayLike = 1.0, size: tuple[int, ...] = ()) -> np.ndarray:
        """Normally distributed floats, by the Box-Muller transform."""
        radius = np.sqrt(-2 * np.log1p(-self.uniform(size=size)))
        angle = self.uniform(0, 2 * np.pi, size)
        return np.asarray(mean) + np.asarray(std) * radius * np.cos(angle)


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
