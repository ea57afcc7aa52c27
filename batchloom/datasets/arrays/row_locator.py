"""Where the rows of a dataset lie: in which file, group and trajectory."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from batchloom.datasets.arrays.catalog import Axes, Catalog
from batchloom.datasets.arrays.steps import Timeline
from batchloom.datasets.base import Location
from batchloom.formats.array import Array
from batchloom.formats.table import in_order_of_appearance, repeated_among
from batchloom.formats.texts import Texts
from batchloom.ranges import Ints, ints, range_of
from batchloom.released import old_defaults


class TrajectoryLocation(Location):
    """The location of a step in a row that is a trajectory. It still unpacks to three values, without `step`."""

    step: int


class NamedLocation(Location):
    """The location of a row that has a name, such as an image's. It still unpacks to three values."""

    name: str


class NamedCodes(NamedTuple):
    """A text for each sample: `names[code]`."""

    names: Sequence[str] | Texts
    codes: Ints


Locations = dict[str, Ints | NamedCodes]  # by the parts of a `Location`


class RowLocator:
    """Finds the file and group of rows. Of the fields in `keys`, it goes by the one with the most arrays."""

    def __init__(self, catalog: Catalog, keys: Sequence[str], axes: Axes, timeline: Timeline) -> None:
        key = max(keys, key=lambda key: len(catalog.fields[key]))
        self._column = catalog.fields[key]
        self._arrays = catalog.arrays(key)
        peers = [catalog.arrays(other) for other in keys if np.array_equal(catalog.edges(other), catalog.edges(key))]
        self._largest = max(peers, key=lambda arrays: arrays.total(lambda array: array.nbytes))
        self._follows_links = not old_defaults()
        self._array_edges = catalog.edges(key)
        self._axes = axes
        self._timeline = timeline

    def locate(self, step: Ints) -> Location:
        """The location of a step, which is given as an array of one."""
        parts, rows, steps = self._places(step)
        part, row = int(parts[0]), int(rows[0])
        place = self._column.file(part), self._column.groups[part] or None, row
        if steps is not None:
            location = TrajectoryLocation(*place)
            location.step = int(steps[0])
            return location
        names = self._row_names(self._arrays[part])
        if names is None:
            return Location(*place)
        named = NamedLocation(*place)
        named.name = names[row]
        return named

    def locate_all(self, steps: Ints) -> Locations:
        """The same for many steps, as columns."""
        parts, rows, steps_in_rows = self._places(steps)
        locations: Locations = {
            "file": NamedCodes(self._column.paths, self._column.path_of[parts]),
            "group": NamedCodes(self._column.groups, parts),
            "row": rows,
        }
        if steps_in_rows is not None:
            locations["step"] = steps_in_rows
        elif all(self._row_names(form) is not None for form in self._arrays.forms):
            names = [name for array in self._arrays for name in self._row_names(array) or ()]
            locations["name"] = NamedCodes(names, self._array_edges[parts] + rows)
        return locations

    def _places(self, steps: Ints) -> tuple[Ints, Ints, Ints | None]:
        """The array of each step and its row there, and where rows are trajectories its step in that."""
        rows = self._timeline.row_of(steps)
        parts = range_of(self._array_edges, rows)
        steps_in_rows = steps - self._timeline.first_step(rows)
        if self._axes.row is None:  # the array is one row, so only the step says anything
            return parts, steps_in_rows, None
        return parts, rows - self._array_edges[parts], None if self._axes.step is None else steps_in_rows

    def _row_names(self, array: Array) -> Texts | None:
        return array.base.row_names if self._axes.row == 0 else None

    @property
    def has_groups(self) -> bool:
        return bool(self._column.groups.data)

    def owners(self, split_by: str) -> tuple[Ints, Ints]:
        """The edges of runs of rows, and the number of the "file" or "group" that each run belongs to."""
        if split_by != "group":
            return self._array_edges, self._units(self._files())
        if self.has_groups:
            return self._array_edges, self._units(self._files() * len(self._column) + _numbered(self._column.groups))

        # Without a `*`, each trajectory is a group.
        if self._timeline.row_edges is None:
            raise ValueError("split_by='group' needs a `*` in `fields`, `episodes`, or windows along trajectories.")
        edges = np.arange(len(self._timeline.row_edges))
        return edges, edges[:-1]

    def _files(self) -> Ints:
        """A number for the file of each part, the same for all links to a file."""
        column = self._column
        if not self._follows_links:
            return ints(column.path_of)
        arrays = self._arrays
        pairs, pair_of = in_order_of_appearance(ints(column.path_of) * len(arrays.files) + arrays.file_of)
        names = []
        for pair in pairs.tolist():
            path, holder = column.paths[pair // len(arrays.files)], arrays.files[pair % len(arrays.files)]
            names.append(holder.identity if holder.path == path else path)
        return _numbered(names)[pair_of]

    def _units(self, numbers: Ints) -> Ints:
        """These numbers of the parts from 0 on. Parts that link to one array of the largest field have the first's."""
        first_parts: dict[Hashable, int] = {}
        for part in repeated_among(self._largest.identity_codes()).tolist() if self._follows_links else ():
            array = self._largest[part]
            if array.nbytes:
                numbers[part] = numbers[first_parts.setdefault(array.identity, part)]
        return in_order_of_appearance(numbers)[1]


def _numbered(names: Iterable[Hashable]) -> Ints:
    """A number for each name, the same for equal names, in order of first appearance."""
    numbers: dict[Hashable, int] = {}
    return ints([numbers.setdefault(name, len(numbers)) for name in names])
