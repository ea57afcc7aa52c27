"""The units of an array dataset: the samples that `split_by` keeps together in one split."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from batchloom.datasets.arrays.lookup import FieldLookup
from batchloom.datasets.arrays.row_locator import RowLocator
from batchloom.datasets.arrays.steps import Reach, Timeline
from batchloom.errors import MissingField
from batchloom.ranges import Ints, distinct
from batchloom.sampling.runs import Runs
from batchloom.sampling.splits import SplitUnits


class ValueRuns(NamedTuple):
    """The runs of rows in which a field has one value."""

    row_edges: Ints
    owners: Ints  # for each run, the index of its value in `values`
    values: list[Any]


class UnitFields:
    """Reads each field that `split_by` names once."""

    def __init__(self, lookup: FieldLookup, chosen_rows: Runs) -> None:
        self._lookup = lookup
        self._chosen_rows = chosen_rows
        self._runs: dict[str, ValueRuns] = {}

    def runs(self, name: str) -> ValueRuns:
        if name not in self._runs:
            (field,) = self._lookup.values(self._lookup.catalog.source, [name])
            values, classes = field.classes(self._chosen_rows)
            run_starts = np.flatnonzero(np.diff(classes, prepend=-1))
            row_edges = np.append(self._chosen_rows.at(run_starts), self._chosen_rows.stops[-1])
            self._runs[name] = ValueRuns(row_edges, classes[run_starts], values)
        return self._runs[name]

    def runs_if_present(self, name: str | None) -> ValueRuns | None:
        """None where the files lack the field, as new data may."""
        try:
            return None if name is None else self.runs(name)
        except MissingField:
            return None


class Units(NamedTuple):
    """What dividing a dataset takes to know of it."""

    fields: UnitFields
    locator: RowLocator
    timeline: Timeline
    sample_steps: Runs
    reach: Reach
    episode_edges: Ints | None  # in steps, if a source has `episodes`

    def of(self, split_by: Any) -> SplitUnits:
        step_edges, owners = self._runs(split_by)
        sample_edges = self.sample_steps.below(step_edges)
        has_samples = np.diff(sample_edges) > 0
        _, unit_numbers = np.unique(owners[has_samples], return_inverse=True)
        return SplitUnits(distinct(sample_edges), unit_numbers)

    def kept_apart(self, parts: dict[str, Runs], split_by: Any) -> dict[str, Runs]:
        """The samples of each split, less those whose steps reach into a unit that is not that split's."""
        if self.reach.length == 1:
            return parts
        step_edges, owners = self._runs(split_by)
        sample_edges = self.sample_steps.below(step_edges)

        is_own = {}
        for split in parts.keys() - {"train"}:
            has_samples = np.diff(parts[split].below(sample_edges)) > 0
            is_own[split] = np.isin(owners, owners[has_samples])
        is_own["train"] = ~np.logical_or.reduce(list(is_own.values()))

        kept = {}
        for split, samples in parts.items():
            foreign = ~is_own[split]
            inside = samples.without(*self._samples_reading(step_edges[:-1][foreign], step_edges[1:][foreign]))
            if not len(inside):
                raise ValueError(
                    f"Every sample of `{split}` reaches into another split. Change `split_by`, or shorten them."
                )
            kept[split] = inside if len(inside) < len(samples) else samples
        return kept

    def _runs(self, split_by: Any) -> tuple[Ints, Ints]:
        """The edges of runs of steps, and the number of the unit that each run belongs to."""
        by_episode = split_by == "row" or (split_by == "group" and not self.locator.has_groups)
        if by_episode and self.episode_edges is not None:
            return self.episode_edges, np.arange(len(self.episode_edges) - 1)
        if isinstance(split_by, Mapping):
            row_edges, owners, _ = self.fields.runs(split_by["field"])
        else:
            row_edges, owners = self.locator.owners(split_by)
        return self.timeline.first_step(row_edges), owners

    def _samples_reading(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        """The ranges of the samples that may take a step from these ranges of steps, which are in order."""
        episodes = self.timeline.episodes
        firsts = episodes.below(starts)
        pieces = episodes.select(Runs(firsts, episodes.below(stops) - firsts))
        episode_starts, episode_stops = self.timeline.episode_bounds(pieces.firsts)
        earliest = np.maximum(episode_starts, pieces.firsts - self.reach.last)
        past_latest = np.minimum(episode_stops, pieces.stops - self.reach.first)
        return self.sample_steps.below(earliest), self.sample_steps.below(past_latest)
