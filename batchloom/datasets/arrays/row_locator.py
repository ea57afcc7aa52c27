"""Where the rows of a dataset lie: in which file, group and trajectory."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from batchloom.datasets.arrays.catalog import Axes, Catalog
from batchloom.datasets.arrays.sample_field import SampleField
from batchloom.datasets.arrays.timeline import Timeline
from batchloom.datasets.base import Location
from batchloom.formats.array import field_error
from batchloom.ranges import Ints, ints, range_of
from batchloom.reading.field import check_trajectories


class TrajectoryLocation(Location):
    """It unpacks as any `Location` does."""

    step: int

    def at_step(self, step: int) -> Self:
        self.step = step
        return self


class RowLocator:
    """By the field that is cut into the most arrays."""

    def __init__(self, catalog: Catalog, keys: Sequence[str], axes: Axes, timeline: Timeline) -> None:
        main = max(keys, key=lambda key: len(catalog.fields[key]))
        self._names = [(found.file, found.group) for found in catalog.fields[main]]
        self._edges = catalog.edges(main)
        self._axes = axes
        self._timeline = timeline

    def locate(self, step: Ints) -> Location:
        """Of one step."""
        row = self._timeline.row_of(step)
        place = int(range_of(self._edges, row)[0])
        in_trajectory = int((step - self._timeline.first_step(row))[0])
        if self._axes.row is None:
            return Location(*self._names[place], in_trajectory)
        located = int(row[0] - self._edges[place])
        if self._axes.step is None:
            return Location(*self._names[place], located)
        return TrajectoryLocation(*self._names[place], located).at_step(in_trajectory)

    def owners(self, split_by: str) -> tuple[Ints, Ints]:
        """The edges of runs of rows, and the number of the file or group that each belongs to."""
        if split_by == "group" and not any(group for _, group in self._names):
            if self._timeline.row_edges is None:
                raise ValueError("split_by='group' needs a `*` in `fields`, or windows along trajectories.")
            edges = np.arange(len(self._timeline.row_edges))
            return edges, edges[:-1]
        names = self._names if split_by == "group" else [(file, None) for file, _ in self._names]
        numbers: dict[tuple[str | None, ...], int] = {}
        return self._edges, ints([numbers.setdefault(name, len(numbers)) for name in names])


def steps_of_trajectories(catalog: Catalog, readers: Sequence[SampleField]) -> Ints:
    """For each row. All these fields must agree."""
    check_trajectories(readers[0].first_array, catalog.rows)
    counted = []
    for reader in readers:
        for key in reader.spec.array_keys(reader.key):
            found = catalog.fields[key]
            lengths = ints([item.value.shape[reader.named_axes[-1]] for item in found])
            counted.append(lengths.repeat(catalog.counts[key]))
            differing = np.flatnonzero(counted[-1] != counted[0])
            if len(differing):
                row = differing[0]
                item = found[range_of(catalog.edges(key), row)]
                raise field_error(
                    item.file,
                    item.name,
                    f"it has {counted[-1][row]} steps along window_axis but {readers[0].key!r} has "
                    f"{counted[0][row]}. Set `fields` to arrays with equal numbers of steps",
                )
    return counted[0]
