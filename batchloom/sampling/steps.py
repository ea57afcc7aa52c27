"""Which positions of an epoch's order each rank takes at each step."""

from dataclasses import dataclass

import numpy as np

from batchloom.ranges import Ints, ceil_div


@dataclass(frozen=True)
class SharedSteps:
    """The steps of training: each deals the next `size` positions among the ranks.

    Rank r takes those with `position % world_size == r`. Counting from the start of the epoch, not of
    the step, keeps a rank on the same lanes of a block shuffle.
    """

    start: int
    stop: int
    size: int
    rank: int
    world_size: int
    pad: bool = True  # whether a rank with nothing in the last step repeats another's row

    def __len__(self) -> int:
        steps = max(0, ceil_div(self.stop - self.start, self.size))
        if steps and not self.pad and self._last_is_empty(steps):
            return steps - 1
        return steps

    def positions(self, first: int, last: int) -> tuple[Ints, Ints]:
        """This rank's positions in steps `first` to `last`, and the edges of the steps among them."""
        bounds = np.minimum(self.stop, self.start + np.arange(first, last + 1) * self.size)
        taken = ceil_div(bounds - self.rank, self.world_size)  # by this rank, before each bound
        start, stop = self.rank + taken[[0, -1]] * self.world_size
        positions = np.arange(start, stop, self.world_size)
        if taken[-1] == taken[-2]:  # the last step has too few samples for all ranks
            last_step_size = bounds[-1] - bounds[-2]
            positions = np.append(positions, bounds[-2] + self.rank % last_step_size)
            taken[-1] += 1
        return positions, taken - taken[0]

    def _last_is_empty(self, steps: int) -> bool:
        start = self.start + (steps - 1) * self.size
        first_own = start + (self.rank - start) % self.world_size
        return first_own >= self.stop


@dataclass(frozen=True)
class RangeSteps:
    """The steps of evaluation: one contiguous range in `steps` batches. The last few shrink so that none is empty.

    5 rows, 2 ranks, batches of 2:  rank 0: [0] [1]   rank 1: [2 3] [4]
    """

    start: int
    stop: int
    size: int
    steps: int

    @classmethod
    def of_rank(cls, total: int, size: int, rank: int, world_size: int) -> "RangeSteps":
        """All ranks take equally many steps, as far as they have samples."""
        start = rank * total // world_size
        stop = (rank + 1) * total // world_size
        steps = ceil_div(total, world_size * size)
        return cls(start, stop, size, min(stop - start, steps))

    def __len__(self) -> int:
        return self.steps

    def positions(self, first: int, last: int) -> tuple[Ints, Ints]:
        """As `SharedSteps.positions`."""
        steps = np.arange(first, last + 1)
        steps_left = self.steps - steps
        bounds = np.minimum(self.start + steps * self.size, self.stop - steps_left)
        return np.arange(bounds[0], bounds[-1]), bounds - bounds[0]


Steps = SharedSteps | RangeSteps
