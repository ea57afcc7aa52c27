"""Increasing integers stored as runs, so that ten billion rows need no table."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from batchloom.ranges import Ints, distinct, edges_of, ints, range_of


class Runs:
    """Run r holds `counts[r]` integers from `firsts[r]`, `stride` apart."""

    def __init__(self, firsts: ArrayLike, counts: ArrayLike, stride: int = 1) -> None:
        kept = ints(counts) > 0
        self.firsts, self.counts, self.stride = ints(firsts)[kept], ints(counts)[kept], stride
        self.edges = edges_of(self.counts)
        self._unbroken = stride == 1 and np.array_equal(self.firsts, self.edges[:-1])

    @classmethod
    def of(cls, values: Ints) -> Self:
        """From distinct integers in increasing order."""
        breaks = np.flatnonzero(np.diff(values, prepend=-2) != 1)
        return cls(values[breaks], np.diff(breaks, append=len(values)))

    def __len__(self) -> int:
        return int(self.edges[-1])

    @property
    def stops(self) -> Ints:
        return self.firsts + (self.counts - 1) * self.stride + 1

    def at(self, places: Ints) -> Ints:
        if self._unbroken:
            return places
        if len(self.firsts) == 1:
            return self.firsts[0] + places * self.stride
        run = range_of(self.edges, places)
        return self.firsts[run] + (places - self.edges[run]) * self.stride

    def below(self, values: ArrayLike) -> Ints:
        """How many of the integers are less than each value."""
        if not len(self):
            return np.zeros_like(ints(values))
        run = np.maximum(0, range_of(self.firsts, values))
        within = -((self.firsts[run] - ints(values)) // self.stride)
        return self.edges[run] + np.clip(within, 0, self.counts[run])

    def split_at(self, values: Ints) -> "Runs":
        """The same integers, with no run reaching across any of the values."""
        edges = distinct(np.concatenate([self.edges, self.below(values)]))
        return Runs(self.at(edges[:-1]), np.diff(edges), self.stride)

    def merged(self) -> "Runs":
        """The same integers, in as few runs as can be. The stride must be one."""
        kept = np.flatnonzero(self.firsts != np.append(-1, self.stops)[:-1])
        return Runs(self.firsts[kept], np.diff(self.edges[kept], append=len(self)))

    def select(self, places: "Runs") -> "Runs":
        """The integers at `places`, which have a stride of one."""
        pieces = places.split_at(self.edges)
        return Runs(self.at(pieces.firsts), pieces.counts, self.stride)

    def without(self, starts: Ints, stops: Ints) -> "Runs":
        """The integers outside the given ranges, which are in order and may overlap."""
        firsts, ends = np.append(0, self.below(stops)), np.append(self.below(starts), len(self))
        return self.select(Runs(firsts, ends - firsts))
