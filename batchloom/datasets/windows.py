"""Cutting episodes into windows."""

import warnings
from dataclasses import dataclass

import numpy as np

from batchloom.errors import DataError
from batchloom.ranges import Ints, range_of
from batchloom.sampling.runs import Runs


@dataclass(frozen=True, eq=False)
class Windows:
    """Windows of `length` steps. An episode is a run of steps that none may leave."""

    episodes: Runs
    length: int
    stride: int
    pad: bool

    def starts(self, place: object) -> Runs:
        steps = self.episodes.counts
        counts = (steps - (1 if self.pad else self.length)) // self.stride + 1
        short = int((counts <= 0).sum())
        if short == len(steps):
            raise DataError(
                f"{place}: window={self.length} is longer than every episode; the longest has "
                f"{steps.max(initial=0)} steps. Shorten it, check `window_axis`, or set window_pad='edge'."
            )
        if short:
            warnings.warn(
                f"{place}: {short} of {len(steps)} episodes are shorter than window={self.length} and are "
                "left out. window_pad='edge' keeps them.",
                stacklevel=4,
            )
        return Runs(self.episodes.firsts, counts, self.stride)

    def valid(self, starts: Ints) -> Ints | None:
        """How many steps of each window are real, if any can be padding."""
        if not self.pad:
            return None
        episode = range_of(self.episodes.firsts, starts)
        return np.minimum(self.length, self.episodes.firsts[episode] + self.episodes.counts[episode] - starts)
