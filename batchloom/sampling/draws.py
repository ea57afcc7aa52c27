"""Random numbers that follow from the seed, the epoch and a sample's position, and from nothing else."""

import math

import numpy as np
from numpy.typing import ArrayLike

from batchloom.ranges import Ints, ints
from batchloom.sampling.frozen import Keys
from batchloom.sampling.hashing import key_of, keys_of


class Draws:
    """Each call gives the next draw for every sample, of shape `(samples, *size)`. Not for sharing between threads."""

    def __init__(self, seed: int, epoch: int, positions: Ints, training: bool, names: tuple[int | str, ...] = ()):
        self.seed, self.positions, self.training = seed, positions, training
        self.epoch = epoch if training else 0
        self._names, self._calls = names, 0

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
        samples = keys_of(key, self.positions)
        if not size:
            return samples
        return keys_of(samples[:, None], np.arange(math.prod(size))).reshape(len(self), *size)

    def uniform(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: tuple[int, ...] = ()) -> np.ndarray:
        unit = (self.bits(size) >> np.uint64(11)) * 2.0**-53
        return np.asarray(low) + unit * (np.asarray(high) - np.asarray(low))

    def integers(self, low: ArrayLike, high: ArrayLike | None = None, size: tuple[int, ...] = ()) -> Ints:
        """From `low` up to but not including `high`, or from 0 to `low`."""
        start, stop = (ints(0), ints(low)) if high is None else (ints(low), ints(high))
        if (stop <= start).any():
            raise ValueError(f"integers({low!r}, {high!r}) has nothing to draw from: `high` is excluded.")
        return start + (self.bits(size) % (stop - start).astype(np.uint64)).astype(np.int64)

    def normal(self, mean: ArrayLike = 0.0, std: ArrayLike = 1.0, size: tuple[int, ...] = ()) -> np.ndarray:
        radius = np.sqrt(-2 * np.log1p(-self.uniform(size=size)))
        return np.asarray(mean) + np.asarray(std) * radius * np.cos(self.uniform(0, 2 * np.pi, size))
