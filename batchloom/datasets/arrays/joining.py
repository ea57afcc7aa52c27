"""Joining files by what they say: their coordinates, dimensions, genes and times, and the numbers in their names."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np

from batchloom.datasets.arrays.catalog import Axes, Catalog, FoundField
from batchloom.errors import DataError, listed
from batchloom.formats.array import Array
from batchloom.formats.container import Container
from batchloom.formats.conventions.labels import AxisLabels, labels_of
from batchloom.formats.views import reordered

_AS_STORED = "or set align=False to read them as stored"
_MOST_LABELS = 2**20  # along an axis. Every checkpoint holds them
_ROUNDING = 1e-6  # of a coordinate that one file stores as float32, relative to the largest
_LONGEST_SEAM = 1.5  # in steps. Months differ in length, and a missing step makes it 2
_HORIZONTAL = re.compile(r"[xy]c?|r?(lat|lon|latitude|longitude)", re.IGNORECASE)
_WORD = re.compile(r"\d+|[^\W\d_]+")


class _Times(NamedTuple):
    """The times of one array's steps."""

    array: Array
    units: str
    first: float
    last: float
    longest_step: float  # 0 if it has only one


NotedTimes = dict[tuple[int, str], list[_Times]]  # by episode and field


class FileAligner:
    """Makes each array of a field agree with the first that has labels, whose labels it keeps in `catalog.labels`.

    Those may be there already, from the training split. Held-out data may then lie in another region.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._labels = catalog.labels
        self._from_training = set(catalog.labels)
        self._expected: dict[tuple[str, int], np.ndarray] = {}  # the same values as arrays, by field and axis
        self._agreeing: dict[tuple[str, int], np.ndarray] = {}  # stored labels that have been found to be those
        self._container: Container | None = None
        self._coordinates: dict[str, AxisLabels] = {}  # of that container
        self._times: NotedTimes = defaultdict(list)
        self._joined_rows: dict[str, list[tuple[Array, str, str, np.ndarray]]] = defaultdict(list)

    def align(
        self, container: Container, name: str, parts: list[FoundField], axes: Axes, episode: int | None, joined: bool
    ) -> None:
        """Put the arrays of one field in one file in the order of the first. `parts` is changed in place.

        Args:
            episode: The same number for all files that are concatenated, or None.
            joined: Whether the other fields of its samples are in other files.
        """
        if container is not self._container:
            self._container = container
            self._coordinates = {}
        for number, part in enumerate(parts):
            array = part.value
            if not isinstance(array, Array) or not array.nbytes:
                continue
            labels = labels_of(container, array, self._coordinates)
            if len(labels) != len(array.shape) or not labels:
                return  # the other groups of a file are much the same

            row, step = axes.of(array)
            parts[number] = part._replace(value=self._aligned(name, array, labels, (row, step), joined))
            along_steps = row if step is None else step
            if along_steps is not None and labels[along_steps] is not None:
                self._note_steps(name, array, labels[along_steps], episode, joined)

    def _aligned(
        self, name: str, array: Array, labels: list[AxisLabels | None], free_axes: tuple[Any, ...], joined: bool
    ) -> Array:
        values: list[np.ndarray | None] = [None] * len(labels)
        for axis, label in enumerate(labels):
            if label is None or axis in free_axes or array.shape[axis] > _MOST_LABELS:
                continue
            if not np.array_equal(label.stored, self._agreeing.get((name, axis), ())) and not label.time_units:
                values[axis] = label.values()
        dimensions = [label.name if label else None for label in labels]

        if name not in self._labels:
            own = [None if found is None else found.tolist() for found in values]
            if joined:
                own = list(map(self._of_another_field, dimensions, own))
            self._labels[name] = {"dimensions": dimensions, "values": own}
        _check_dimensions(array, dimensions, self._labels[name]["dimensions"], self._reference(name))

        for axis, (found, listed_values) in enumerate(zip(values, self._labels[name]["values"], strict=False)):
            if found is None or listed_values is None or not len(found) == len(listed_values) == array.shape[axis]:
                continue  # other lengths are an error, unless they are asked for
            if (name, axis) not in self._expected:
                self._expected[name, axis] = np.array(listed_values)
            label = cast(AxisLabels, labels[axis])
            if _are_same(found, self._expected[name, axis]):
                self._agreeing[name, axis] = label.stored
            else:
                array = self._along_axis(name, array, axis, label.name, found)
        self._from_training.discard(name)
        return array

    def _of_another_field(self, dimension: str | None, own: list[Any] | None) -> list[Any] | None:
        """The labels that an earlier field has for this dimension, or else its own."""
        for labels in self._labels.values():
            for other_dimension, values in zip(labels["dimensions"], labels["values"], strict=True):
                if own and values and other_dimension == dimension != "genes" and len(values) == len(own):
                    return values
        return own

    def _along_axis(self, name: str, array: Array, axis: int, dimension: str, found: np.ndarray) -> Array:
        expected = self._expected[name, axis]
        order = np.empty(len(found), np.int64)
        order[expected.argsort(kind="stable")] = found.argsort(kind="stable")
        if _are_same(found[order], expected) and len(np.unique(found)) == len(found):
            return reordered(array, axis, order)

        if name in self._from_training and _HORIZONTAL.fullmatch(dimension):
            is_reversed = (found[-1] > found[0]) != (expected[-1] > expected[0])
            self._expected[name, axis] = found[::-1] if is_reversed else found
            return reordered(array, axis, np.arange(len(found))[::-1]) if is_reversed else array
        raise array.error(
            f"along {dimension!r} it has {_difference(found, expected)} in {self._reference(name)}, so their values do "
            f"not mean the same. Give files that agree, {_AS_STORED}"
        )

    def _reference(self, name: str) -> str:
        return "the training data" if name in self._from_training else "the source's first file"

    def _note_steps(self, name: str, array: Array, label: Any, episode: int | None, joined: bool) -> None:
        is_concatenated = episode is not None and bool(label.time_units)
        values = label.values() if is_concatenated or joined else None
        if values is None or not len(values):
            return
        if joined:
            self._joined_rows[name].append((array, label.name, label.time_units, values))
        if is_concatenated and episode is not None:
            longest_step = np.diff(values.astype(float)).max(initial=0)
            self._times[episode, name].append(_Times(array, label.time_units, values[0], values[-1], longest_step))

    @property
    def settled(self) -> tuple[int, int]:
        """It changes whenever a file sets what later files must agree with."""
        return len(self._labels), len(self._from_training)

    def take_times(self) -> NotedTimes:
        """What has been noted for `check_times`, which this aligner then forgets."""
        times, self._times = self._times, defaultdict(list)
        return times

    def add_times(self, noted: NotedTimes) -> None:
        for key, times in noted.items():
            self._times[key] += times

    def check_joined_rows(self) -> None:
        """Call it after the last file of a `join`. Raises unless its fields have the same times or cells."""
        for first, second in pairwise(self._joined_rows.values()):
            array, dimension, _, _ = second[0]
            kinds = {time_units or name for _, name, time_units, _ in (*first, *second)}
            expected, found = (np.concatenate([values for *_, values in parts]) for parts in (first, second))
            if len(kinds) == 1 and len(found) == len(expected) and not _are_same(found, expected, rounding=1e-15):
                raise array.error(
                    f"it is joined to {first[0][0].file.path}, but along {dimension!r} their rows are not the same. "
                    f"Give files that agree, {_AS_STORED}"
                )
        self._joined_rows.clear()

    def check_times(self) -> None:
        """Call it after the last file. Raises unless the times of concatenated files follow on."""
        for times in self._times.values():
            seams = [(one, other) for one, other in pairwise(times) if one.units == other.units]
            gaps = [float(other.first) - float(one.last) for one, other in seams]
            step = max(one.longest_step for one in times) or min((gap for gap in gaps if gap > 0), default=0)
            for (one, other), gap in zip(seams, gaps, strict=True):
                if not 0 < gap <= _LONGEST_SEAM * step:
                    problem = "start before the end of" if gap <= 0 else "leave a gap after"
                    raise other.array.error(
                        f"with `concatenate`, its times {problem} those of {one.array.file.path}. List the files in "
                        f"order of time, with a source for each unbroken stretch, {_AS_STORED}"
                    )


def _check_dimensions(array: Array, found: list[str | None], expected: list[str | None], reference: str) -> None:
    """A dimension may have another name, but not another place."""
    if len(found) != len(expected):
        return
    for dimension, other in zip(found, expected, strict=True):
        if dimension is not None and dimension != other and dimension in expected:
            raise array.error(
                f"its dimensions are {listed(found)}, but {listed(expected)} in {reference}. "
                f"Store them in one order, {_AS_STORED}"
            )


def _agree(found: np.ndarray, expected: np.ndarray, rounding: float = _ROUNDING) -> np.ndarray:
    kinds = {found.dtype.kind, expected.dtype.kind}
    if "f" in kinds and "U" not in kinds:
        tolerance = rounding * np.abs(expected[np.isfinite(expected)]).max(initial=0)
        return np.isclose(found, expected, rtol=0, atol=tolerance, equal_nan=True)
    return found.astype(str) == expected.astype(str) if "U" in kinds else found == expected


def _are_same(found: np.ndarray, expected: np.ndarray, rounding: float = _ROUNDING) -> bool:
    return np.array_equal(found, expected) or bool(_agree(found, expected, rounding).all())


def _difference(found: np.ndarray, expected: np.ndarray) -> str:
    place = int(_agree(found, expected).argmin())
    return f"{found[place].item()!r} in place {place}, which is {expected[place].item()!r}"


def paired_by_name(join: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """The files of each key, in one order where their names plainly number them alike."""
    first_files = max(join.values(), key=len)
    first_cases = _cases(first_files)
    paired = dict(join)
    for key, files in join.items():
        cases = _cases(files)
        reuses_files = not set(files).isdisjoint(first_files)  # as for pairs of frames, which are meant to differ
        if len(files) != len(first_files) or cases.keys().isdisjoint(first_cases) or reuses_files:
            continue
        if cases.keys() != first_cases.keys():
            lonely = [file for case, file in (first_cases | cases).items() if (case in cases) != (case in first_cases)]
            raise DataError(
                f"`join` pairs files by their names, and finds no partner for {listed(lonely, most=6)}. "
                "Add those or leave these out, or set align=False to pair the files in their order."
            )
        paired[key] = [cases[case] for case in first_cases]
    return paired


def _cases(files: Sequence[str]) -> dict[tuple[str, ...], str]:
    """The files by the words and numbers in which their paths differ. Empty unless those tell them all apart."""
    words = [[word.lower().lstrip("0") for word in _WORD.findall(file)] for file in files]
    shared = set(words[0]).intersection(*words)
    if len(set(map(len, words))) == 1:
        varying = [column for column in zip(*words, strict=True) if len(set(column)) > 1]
        names = list(zip(*dict.fromkeys(varying), strict=True))  # a folder may repeat its file's number
    else:
        names = [tuple(word for word in own if word not in shared) for own in words]
    cases = dict(zip(names, files, strict=False))
    return cases if len(cases) == len(files) > 1 else {}
