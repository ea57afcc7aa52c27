"""The numbering of steps through all files, their episodes, and the positions of samples among them."""

from functools import cached_property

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

    def cut_episodes(self, chosen_rows: Runs, array_edges: Ints, concatenated: Runs) -> None:
        """End an episode at each gap in the chosen rows, and with each array or trajectory.

        Inside a run of the rows `concatenated`, only gaps end an episode.
        """
        rows = chosen_rows.without_steps()
        ends = array_edges if self.row_edges is None else rows.values()

        self.concatenates = len(concatenated) > 0
        if self.concatenates:
            run = np.maximum(0, range_of(concatenated.firsts, ends))
            is_inside = (ends > concatenated.firsts[run]) & (ends < concatenated.stops[run])
            ends = ends[~is_inside]

        rows = rows.split_at(ends)
        starts = self.first_step(rows.firsts)
        stops = self.first_step(rows.stops)
        self.episodes = Runs(starts, stops - starts)

    def end_episodes_at(self, rows: Ints) -> None:
        """Also start an episode at each of these rows."""
        episodes = self.episodes.split_at(self.first_step(rows))
        self.has_further_ends = len(episodes.firsts) > len(self.episodes.firsts)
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

    @cached_property
    def episode_bounds(self) -> tuple[Ints, Ints]:
        return self.timeline.episode_bounds(self.steps)

    def in_episode(self, offsets: Ints) -> np.ndarray:
        """For each sample and each offset from its step, whether that lies in the sample's episode."""
        starts, stops = self.episode_bounds
        lowest = (starts - self.steps)[:, None]
        past_highest = (stops - self.steps)[:, None]
        return (offsets >= lowest) & (offsets < past_highest)
