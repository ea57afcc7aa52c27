"""Where the rows of a dataset lie: in which file, group and trajectory."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import cast

import numpy as np

from batchloom.datasets.arrays.catalog import Axes, Catalog, FoundField
from batchloom.datasets.arrays.steps import Timeline
from batchloom.datasets.base import Location
from batchloom.formats.array import Array
from batchloom.old_defaults import old_defaults
from batchloom.ranges import Ints, ints, range_of


class TrajectoryLocation(Location):
    """The location of a step in a row that is a trajectory. It still unpacks to three values, without `step`."""

    step: int


class RowLocator:
    """Finds the file and group of rows. Of the fields in `keys`, it goes by the one with the most arrays."""

    def __init__(self, catalog: Catalog, keys: Sequence[str], axes: Axes, timeline: Timeline) -> None:
        key = max(keys, key=lambda key: len(catalog.fields[key]))
        self._files = [found.file for found in catalog.fields[key]]
        peers = [other for other in keys if catalog.counts[other] == catalog.counts[key]]
        largest = max(peers, key=partial(_size_of, catalog))
        self._units = _units_of(catalog.fields[key], catalog.arrays(largest))
        self._groups = [found.group for found in catalog.fields[key]]
        self._array_edges = catalog.edges(key)
        self._axes = axes
        self._timeline = timeline

    def locate(self, step: Ints) -> Location:
        """The location of a step, which is given as an array of one."""
        row = self._timeline.row_of(step)
        array = int(range_of(self._array_edges, row)[0])
        file = self._files[array]
        group = self._groups[array]
        row_in_array = int(row[0] - self._array_edges[array])
        step_in_row = int(step[0] - self._timeline.first_step(row)[0])

        if self._axes.row is None:  # the array is one row, so only the step says anything
            return Location(file, group, step_in_row)
        if self._axes.step is None:
            return Location(file, group, row_in_array)
        location = TrajectoryLocation(file, group, row_in_array)
        location.step = step_in_row
        return location

    def owners(self, split_by: str) -> tuple[Ints, Ints]:
        """The edges of runs of rows, and the number of the "file" or "group" that each run belongs to."""
        if split_by != "group":
            return self._array_edges, _numbered([file for file, _ in self._units])
        if any(self._groups):
            return self._array_edges, _numbered(self._units)

        # Without a `*`, each trajectory is a group.
        if self._timeline.row_edges is None:
            raise ValueError("split_by='group' needs a `*` in `fields`, or windows along trajectories.")
        edges = np.arange(len(self._timeline.row_edges))
        return edges, edges[:-1]


def _units_of(parts: list[FoundField], largest: list[Array]) -> list[tuple[Hashable, str | None]]:
    """The file and the group of each part. Parts that link to one array of the `largest` field have the first's."""
    if old_defaults():
        return [(part.file, part.group) for part in parts]
    first_units: dict[Hashable, tuple[Hashable, str | None]] = {}
    units = []
    for part, main in zip(parts, largest, strict=True):
        array = cast(Array, part.value)
        unit = (array.file.identity if array.file.path == part.file else part.file, part.group)
        units.append(first_units.setdefault(main.identity, unit) if main.nbytes else unit)
    return units


def _size_of(catalog: Catalog, key: str) -> int:
    return sum(array.nbytes for array in catalog.arrays(key))


def _numbered(names: Sequence[Hashable]) -> Ints:
    """A number for each name, the same for equal names, in order of first appearance."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    return ints([numbers[name] for name in names])
