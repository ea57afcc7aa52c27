"""Episodes of steps, and the steps in them at which there are samples."""

import warnings
from typing import NamedTuple

import numpy as np

from batchloom.errors import DataError, listed
from batchloom.ranges import Ints, edges_of, range_of
from batchloom.sampling.runs import Runs


class Reach(NamedTuple):
    """The lowest and the highest offset from a sample's step."""

    first: int = 0
    last: int = 0

    @property
    def span(self) -> int:
        return self.last - self.first + 1

    def union(self, other: "Reach") -> "Reach":
        return Reach(min(self.first, other.first), max(self.last, other.last))


class Timeline:
    """Steps are numbered through all files. Each row is one step, or with `row_steps` a trajectory of so many."""

    def __init__(self, row_steps: Ints | None) -> None:
        self.row_edges = None if row_steps is None else edges_of(row_steps)
        self.episodes = Runs([], [])  # runs of steps that no sample may leave

    def first_step(self, rows: Ints) -> Ints:
        return rows if self.row_edges is None else self.row_edges[rows]

    def row_of(self, steps: Ints) -> Ints:
        return steps if self.row_edges is None else range_of(self.row_edges, steps)

    def cut_episodes(self, chosen: Runs, array_edges: Ints, concatenated: Runs) -> None:
        """An episode ends with its array or trajectory, unless that is inside `concatenated`, and at each gap."""
        rows = chosen.without_steps()
        ends = array_edges if self.row_edges is None else rows.values()
        if len(concatenated):
            source = np.maximum(0, range_of(concatenated.firsts, ends))
            inside = (ends > concatenated.firsts[source]) & (ends < concatenated.stops[source])
            ends = ends[~inside]
        rows = rows.split_at(ends)
        firsts = self.first_step(rows.firsts)
        self.episodes = Runs(firsts, self.first_step(rows.stops) - firsts)

    def samples(self, inside: Reach, stride: int, place: object, window: int | None, keys: list[str]) -> Runs:
        """Every `stride`-th step from which all of `inside` lies in the episode.

        Messages name the `window`, if it is that, or else the `keys` whose steps it is.
        """
        lengths = self.episodes.counts
        counts = (lengths - inside.span) // stride + 1
        short = int((counts <= 0).sum())
        needed = (
            f"window={window}" if window else f"the {inside.span} steps that the `steps` of {listed(keys)} reach over"
        )
        padding = "window_pad='edge'" if window else "`pad` in those fields"
        if short == len(lengths):
            too_long = f"{needed} is longer than" if window else f"{needed} are more than"
            raise DataError(
                f"{place}: {too_long} every episode; the longest has {lengths.max(initial=0)} steps. "
                f"Shorten {'it' if window else 'them'}, check `window_axis`, or set {padding}."
            )
        if short:
            warnings.warn(
                f"{place}: {short} of {len(lengths)} episodes are shorter than {needed} and are left out. "
                f"{padding} keeps them.",
                stacklevel=4,
            )
        return Runs(self.episodes.firsts - inside.first, counts, stride)

    def bounds(self, steps: Ints) -> tuple[Ints, Ints]:
        """The first and the end of each step's episode."""
        episode = range_of(self.episodes.firsts, steps)
        firsts = self.episodes.firsts[episode]
        return firsts, firsts + self.episodes.counts[episode]
