"""Steps: their numbering through all files, their episodes, and which of them a sample takes of a field."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from batchloom.ranges import Ints, edges_of, range_of
from batchloom.sampling.runs import Runs


class Timeline:
    """Numbers the steps of a dataset. Each row is one step, or with `steps_per_row` a trajectory of so many.

    An episode is a run of steps that no sample may leave.
    """

    def __init__(self, steps_per_row: Ints | None = None) -> None:
        self.row_edges = None if steps_per_row is None else edges_of(steps_per_row)
        self.episodes = Runs([], [])  # set by `cut_episodes`; samples that are single rows need none
        self.concatenates = False  # whether a source's `concatenate` had a say in the episodes
        self.has_further_ends = False  # whether `end_episodes_at` had

    def first_step(self, rows: Ints) -> Ints:
        return rows if self.row_edges is None else self.row_edges[rows]

    def row_of(self, steps: Ints) -> Ints:
        return steps if self.row_edges is None else range_of(self.row_edges, steps)

    def array_ends(self, array_edges: Ints, concatenated: Runs) -> Ints:
        """The rows at which arrays or trajectories start or stop, except inside a run of the rows `concatenated`."""
        ends = array_edges if self.row_edges is None else np.arange(len(self.row_edges))
        self.concatenates = len(concatenated) > 0
        if not self.concatenates:
            return ends
        run = np.maximum(0, range_of(concatenated.firsts, ends))
        is_inside = (ends > concatenated.firsts[run]) & (ends < concatenated.stops[run])
        return ends[~is_inside]

    def cut_episodes(self, chosen_rows: Runs, array_ends: Ints) -> None:
        """End an episode at each gap in the chosen rows, and at each of these rows."""
        rows = chosen_rows.without_steps().split_at(array_ends)
        starts = self.first_step(rows.firsts)
        stops = self.first_step(rows.stops)
        self.episodes = Runs(starts, stops - starts)

    def end_episodes_at(self, steps: Ints) -> None:
        """Also start an episode at each of these steps."""
        episodes = self.episodes.split_at(steps)
        self.has_further_ends |= len(episodes.firsts) > len(self.episodes.firsts)
        self.episodes = episodes

    def episode_bounds(self, steps: Ints) -> tuple[Ints, Ints]:
        """The start and the stop of each step's episode."""
        episode = range_of(self.episodes.firsts, steps)
        starts = self.episodes.firsts[episode]
        return starts, starts + self.episodes.counts[episode]


class SamplePositions:
    """Where some samples lie. All keys of a batch share it, so that each lookup is made once."""

    def __init__(self, timeline: Timeline, steps: Ints, origins: Ints | None = None) -> None:
        self.timeline = timeline
        self.steps = steps
        self.origins = origins  # of their patches
        self.rows = timeline.row_of(steps)

    def with_steps(self, steps: Ints) -> "SamplePositions":
        positions = copy.copy(self)
        positions.steps = steps
        return positions

    @cached_property
    def episode_bounds(self) -> tuple[Ints, Ints]:
        return self.timeline.episode_bounds(self.steps)

    def in_episode(self, offsets: Ints) -> np.ndarray:
        """For each sample and each offset from its step, whether that lies in the sample's episode."""
        starts, stops = self.episode_bounds
        lowest = (starts - self.steps)[:, None]
        past_highest = (stops - self.steps)[:, None]
        return (offsets >= lowest) & (offsets < past_highest)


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
    def length(self) -> int:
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
