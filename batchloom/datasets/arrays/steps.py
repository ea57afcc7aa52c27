"""Which steps a sample takes of a field, by the dataset's `window` or by the field's own `steps`."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from batchloom.datasets.arrays.timeline import SamplePositions
from batchloom.ranges import Ints


class WindowOptions(NamedTuple):
    """A dataset's `window`, `stride` and `window_pad`."""

    length: int | None = None
    stride: int = 1
    pad: str | None = None
    has_steps: bool = False  # whether any field has `steps` of its own

    @property
    def takes_steps(self) -> bool:
        """Whether samples take steps of episodes, as opposed to being single rows."""
        return self.length is not None or self.has_steps


class Reach(NamedTuple):
    """The lowest and the highest offset that a sample takes from its own step."""

    first: int = 0
    last: int = 0

    @property
    def span(self) -> int:
        return self.last - self.first + 1


def overall_reach(reaches: Iterable[Reach]) -> Reach:
    """The reach that covers all of these, and the sample's own step."""
    first = 0
    last = 0
    for reach in reaches:
        first = min(first, reach.first)
        last = max(last, reach.last)
    return Reach(first, last)


class WantedRows(NamedTuple):
    """The stored rows that some samples need, in the terms of a `Request`."""

    starts: Ints
    length: int | None = None
    valid: Ints | None = None


@dataclass(frozen=True, eq=False)
class FieldSteps:
    """The steps that each sample takes of one field."""

    offsets: Ints  # from the sample's own step
    axis: int | None  # the axis of the steps in a sample; None if `steps` is one number, which adds no axis
    pad: str | float | None  # what stands for steps outside the episode; None if no sample may reach outside

    @property
    def reach(self) -> Reach:
        return Reach(int(self.offsets.min()), int(self.offsets.max()))

    @cached_property
    def _is_run(self) -> bool:
        return bool((np.diff(self.offsets) == 1).all())

    def wanted_rows(self, positions: SamplePositions, allow_runs: bool) -> WantedRows:
        """One run of rows for each sample where that is possible, and else each row by its number.

        A step outside the episode gets the nearest row inside it.
        """
        count = len(self.offsets)
        if allow_runs and self._is_run:
            if self.pad is None:
                return WantedRows(positions.steps + self.offsets[0], count)
            if self.offsets[0] == 0:  # a run can be padded at its end only
                _, episode_stops = positions.episode_bounds
                return WantedRows(positions.steps, count, valid=np.minimum(count, episode_stops - positions.steps))

        rows = positions.steps[:, None] + self.offsets
        if self.pad is not None:
            episode_starts, episode_stops = positions.episode_bounds
            np.clip(rows, episode_starts[:, None], episode_stops[:, None] - 1, out=rows)
        return WantedRows(rows)
