"""Increasing integers stored as runs, so that ten billion rows need no table."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from batchloom.ranges import Ints, ceil_div, distinct, edges_of, ints, range_of, spread
from batchloom.sampling.hashing import ArrayPieces

_DIGESTED_AT_A_TIME = 2**16  # runs, which take a few MiB


class Runs:
    """Run r holds `counts[r]` integers from `firsts[r]`, `stride` apart.

    A run may have its own distance in `steps`, as `rows="::2"` does. That only saves memory: it stands for as many
    runs of one integer each.
    """

    def __init__(self, firsts: ArrayLike, counts: ArrayLike, stride: int = 1, steps: ArrayLike | None = None) -> None:
        filled = ints(counts) > 0
        self.firsts = ints(firsts)[filled]
        self.counts = ints(counts)[filled]
        self.stride = stride
        self.edges = edges_of(self.counts)  # of the runs, among the indices of the integers

        self._stepped = False
        self.steps: Ints = np.broadcast_to(np.int64(stride), self.firsts.shape)
        if steps is not None and (ints(steps)[filled] != stride).any():
            self._stepped = True
            self.steps = ints(steps)[filled]
        self._is_range = stride == 1 and not self._stepped and np.array_equal(self.firsts, self.edges[:-1])

    @classmethod
    def of(cls, values: Ints) -> Self:
        """From distinct integers in increasing order."""
        breaks = np.flatnonzero(np.diff(values, prepend=-2) != 1)
        return cls(values[breaks], np.diff(breaks, append=len(values)))

    @classmethod
    def joined(cls, parts: Sequence["Runs"]) -> Self:
        """One part after the other. Each has a stride of one."""
        firsts = np.concatenate([part.firsts for part in parts])
        counts = np.concatenate([part.counts for part in parts])
        return cls(firsts, counts, steps=np.concatenate([part.steps for part in parts]))

    def __len__(self) -> int:
        return int(self.edges[-1])

    @property
    def stops(self) -> Ints:
        return self.firsts + (self.counts - 1) * self.steps + 1

    def values(self) -> Ints:
        return spread(self.firsts, self.counts, self.steps)

    def at(self, indices: Ints) -> Ints:
        """`values()[indices]`, without the table."""
        if self._is_range:
            return indices
        if len(self.firsts) == 1:
            return self.firsts[0] + indices * self.steps[0]
        run = range_of(self.edges, indices)
        step = self.steps[run] if self._stepped else self.stride
        return self.firsts[run] + (indices - self.edges[run]) * step

    def below(self, values: ArrayLike) -> Ints:
        """How many of the integers are less than each value."""
        if not len(self):
            return np.zeros_like(ints(values))
        run = np.maximum(0, range_of(self.firsts, values))
        within = ceil_div(ints(values) - self.firsts[run], self.steps[run])
        return self.edges[run] + np.clip(within, 0, self.counts[run])

    def split_at(self, values: Ints) -> "Runs":
        """The same integers, with no run reaching across any of the values."""
        edges = distinct(np.concatenate([self.edges, self.below(values)]))
        return Runs(self.at(edges[:-1]), np.diff(edges), self.stride, self._steps_at(edges[:-1]))

    def _steps_at(self, indices: Ints) -> Ints:
        return self.steps[range_of(self.edges, indices)]

    def merged(self) -> "Runs":
        """The same integers, with all neighbours in one run. The stride must be one."""
        runs = self
        if self._stepped:  # only the ends of a stepped run can have neighbours
            stepped = self.steps > 1
            runs = self.split_at(np.concatenate([self.firsts[stepped] + 1, self.stops[stepped] - 1]))
        previous_stops = np.append(-1, runs.stops)[:-1]
        leading = np.flatnonzero(runs.firsts != previous_stops)
        counts = np.diff(runs.edges[leading], append=len(runs))
        steps = np.where(runs.counts > 1, runs.steps, 1)
        return Runs(runs.firsts[leading], counts, steps=steps[leading])

    def without_steps(self) -> "Runs":
        """The same integers, with each stepped run spelt out."""
        if not self._stepped:
            return self
        in_stepped_run = np.repeat(self.steps != self.stride, self.counts)
        return self.split_at(self.values()[in_stepped_run])

    def select(self, indices: "Runs") -> "Runs":
        """The integers at `indices`, which have a stride of one."""
        pieces = indices.split_at(self.edges)
        steps = self._steps_at(pieces.firsts) * pieces.steps
        return Runs(self.at(pieces.firsts), pieces.counts, self.stride, steps)

    def without(self, starts: Ints, stops: Ints) -> "Runs":
        """The integers outside the given ranges, which are in order and may overlap."""
        firsts = np.append(0, self.below(stops))
        ends = np.append(self.below(starts), len(self))
        return self.select(Runs(firsts, ends - firsts))

    def for_digest(self) -> tuple[Ints | ArrayPieces, Ints | ArrayPieces]:
        """The `firsts` and `counts` of `without_steps()`, in little memory."""
        if not self._stepped:
            return self.firsts, self.counts
        stepped = self.steps != self.stride
        edges = edges_of(np.where(stepped, self.counts, 1))
        total = int(edges[-1])

        def pieces() -> Iterator[tuple[Ints, Ints]]:
            for start in range(0, total, _DIGESTED_AT_A_TIME):
                numbers = np.arange(start, min(total, start + _DIGESTED_AT_A_TIME))
                run = range_of(edges, numbers)
                firsts = self.firsts[run] + (numbers - edges[run]) * self.steps[run]
                yield firsts, np.where(stepped[run], 1, self.counts[run])

        all_firsts = ArrayPieces(total, (firsts for firsts, _ in pieces()))
        all_counts = ArrayPieces(total, (counts for _, counts in pieces()))
        return all_firsts, all_counts
