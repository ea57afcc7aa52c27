"""Which files a dataset reads, and where its rows are stored, so that no stored row gets into two splits."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from batchloom.datasets.arrays import ArrayDataset
from batchloom.datasets.base import Dataset, LaidOutDataset, StoredSteps
from batchloom.datasets.shared_objects import shared_object
from batchloom.datasets.wrappers import Subset, TorchDataset
from batchloom.formats.array import Array
from batchloom.formats.table import identity_code, repeated_among
from batchloom.ranges import Ints, Ranges, ints
from batchloom.reading.field import Field
from batchloom.released import old_defaults
from batchloom.sampling.layout import Layout
from batchloom.sampling.runs import Runs
from batchloom.storage.files import File

_COMPARED_AT_A_TIME = 2**20  # rows, of sources that take every nth
_FEW_PAIRS = 16


class _Stretch(NamedTuple):
    """A dataset's `length` rows from `first` are those from `stored_first` of a stored array, or of a view of it."""

    first: int
    length: int
    stored_first: int
    array: Array
    axes: tuple[int, ...]  # that number the rows


class _RepeatedRows(NamedTuple):
    """Stored rows that come twice: the `length` rows from `first` are also those from `copy_first`."""

    first: int
    copy_first: int
    length: int


def files_of(dataset: Any) -> list[File]:
    """Each file once, in the order of the rows and as it was when it was opened. Users' torch datasets have none."""
    lists = [field.arrays.files for field in _fields_of(dataset)]
    if lists and all(files == lists[0] for files in lists):
        return list(lists[0])
    return list(dict.fromkeys(itertools.chain(*lists)))


def watched_files_of(dataset: Any) -> list[File]:
    """Its files and its side tables. If one of them changes, it must be opened again."""
    whole = whole_of(dataset)
    return files_of(dataset) + (whole._lookup.table_files if isinstance(whole, ArrayDataset) else [])


def whole_of(dataset: Any) -> Any:
    """The dataset that this one adapts or is a fraction of, or else this one."""
    while isinstance(dataset, Subset | TorchDataset):
        dataset = dataset.dataset
    return dataset


def _fields_of(dataset: Any) -> list[Field]:
    whole = whole_of(dataset)
    return whole._fields() if isinstance(whole, Dataset) else []


def _codes_of(fields: list[Field]) -> Ints:
    """The `identity_code` of each stored array whose rows these fields have, as often as they have them."""
    forms = [form for field in fields for form in field.arrays.forms]  # an array that borrows rows is one of its own
    borrowed = ints([identity_code(rows.source) for form in forms for rows in form.base.borrowed_rows])
    return np.concatenate([borrowed, *(field.arrays.identity_codes() for field in fields)])


def _repeated_stretches(fields: list[Field]) -> dict[Hashable, list[_Stretch]]:
    codes = _codes_of(fields)
    return _stretches_of(fields, codes[repeated_among(codes)])


def _stretches_of(fields: list[Field], codes: Ints) -> dict[Hashable, list[_Stretch]]:
    """The rows of these fields, by the identity of the stored array that has them.

    Only arrays with one of the `codes` are sure to be among them, so that the others need no objects.
    """
    stretches = defaultdict(list)
    for field in fields:
        borrows = field.arrays.column(lambda array: bool(array.base.borrowed_rows), bool)
        for number in np.flatnonzero(borrows | np.isin(field.arrays.identity_codes(), codes)).tolist():
            array = field.arrays[number]
            first, stop = field.edges[number : number + 2].tolist()
            stretches[array.identity].append(_Stretch(first, stop - first, 0, array, field.axes))
            for rows in array.base.borrowed_rows if field.axes == (0,) else ():
                stretches[rows.source].append(_Stretch(first + rows.first, rows.length, rows.source_first, array, (0,)))
    return stretches


def _shared_rows(one: _Stretch, other: _Stretch) -> _RepeatedRows | None:
    start = max(one.stored_first, other.stored_first)
    stop = min(one.stored_first + one.length, other.stored_first + other.length)
    if start >= stop:
        return None
    return _RepeatedRows(one.first + start - one.stored_first, other.first + start - other.stored_first, stop - start)


def _pairs_that_may_meet(
    ones: list[_Stretch], own_steps: Runs, others: list[_Stretch], other_steps: Runs, margin: int = 0
) -> Iterator[tuple[_Stretch, _Stretch]]:
    """As `itertools.product`, less pairs whose steps lie apart, as those of many sources of one file usually do.

    `margin` is how far from a step rows may be read.
    """
    if len(ones) * len(others) <= _FEW_PAIRS or len({stretch.axes for stretch in (*ones, *others)}) > 1:
        yield from itertools.product(ones, others)
        return
    starts, stops = _stored_rows_used(others, other_steps, margin)
    for one, start, stop in zip(ones, *_stored_rows_used(ones, own_steps, margin), strict=True):
        for number in np.flatnonzero(np.maximum(starts, start) < np.minimum(stops, stop)).tolist():
            yield one, others[number]


def _stored_rows_used(stretches: list[_Stretch], steps: Runs, margin: int) -> Ranges:
    """For each stretch, a range of its stored array that has all rows within `margin` of the steps."""
    firsts, lengths, stored_firsts = ints([stretch[:3] for stretch in stretches]).T
    lowest = steps.below(np.maximum(0, firsts - margin))
    highest = steps.below(firsts + lengths + margin) - 1
    has_steps = lowest <= highest
    starts = steps.at(np.where(has_steps, lowest, 0)) - margin
    stops = np.where(has_steps, steps.at(np.where(has_steps, highest, 0)) + margin + 1, starts)
    return Ranges(*(stored_firsts + (rows - firsts).clip(0, lengths) for rows in (starts, stops)))


def _largest(fields: list[Field]) -> list[Field]:
    """The fields that are the samples. Others may be shared by different samples, as one mask or time axis is."""

    def size(field: Field) -> int:
        packing = field.arrays[0].meaning.packing
        return 0 if packing is not None and packing.time is not None else field.nbytes

    most = max(map(size, fields), default=0)
    return [field for field in fields if size(field) == most]


# Fractions of one dataset


def without_held_out_copies(dataset: Dataset, parts: dict[str, Runs], reach_first: int = 0) -> dict[str, Runs]:
    """The samples of each split, less those that have a row of another by way of an array that is listed twice.

    `test` keeps all of its own, and `train` gives way to both others. `reach_first` is the lowest offset that a sample
    takes from its own step.
    """
    repeats = _repeats_in(dataset, reach_first)
    if not repeats:
        return parts

    layout = dataset.layout
    first = 0 if old_defaults() else reach_first
    kept = dict(parts)
    splits = [*sorted(parts.keys() - {"train"}), "train"]
    for number, split in enumerate(splits):
        if number == 0 or (old_defaults() and split != "train"):
            continue
        held_starts, held_stops = _rows_read(layout, [kept[earlier] for earlier in splits[:number]])
        starts, stops = _copies_of(held_starts + first, held_stops + first, repeats)
        starts -= first + layout.reach - 1  # a window that starts so much earlier still reaches the copy

        order = np.argsort(starts)
        first_samples = layout.samples.below(starts[order])
        stop_samples = np.maximum.accumulate(layout.samples.below(stops[order] - first))
        samples = parts[split].without(first_samples, stop_samples)
        if not len(samples):
            raise ValueError(
                f"Every row of `{split}` is held out through another source of the same file. "
                "Change the fractions, or list the file once with a `weight`."
            )
        if len(samples) < len(parts[split]):
            kept[split] = samples
    return kept


def _rows_read(layout: Layout, parts: list[Runs]) -> tuple[Ints, Ints]:
    """The starts and the stops of the ranges of rows that some samples read, if each starts at its own step."""
    held = [layout.samples.select(chosen) for chosen in parts]
    if layout.reach == 1:
        held = [runs.without_steps() for runs in held]
    starts = np.concatenate([runs.firsts for runs in held])
    stops = np.concatenate([runs.stops + layout.reach - 1 for runs in held])
    return starts, stops


def _copies_of(starts: Ints, stops: Ints, repeats: list[_RepeatedRows]) -> tuple[Ints, Ints]:
    """The starts and the stops of the ranges in which these ranges of rows come again."""
    copy_starts = []
    copy_stops = []
    for first, copy_first, length in repeats:
        overlaps = (stops > first) & (starts < first + length)
        copy_starts.append(copy_first + np.maximum(starts[overlaps] - first, 0))
        copy_stops.append(copy_first + np.minimum(stops[overlaps] - first, length))
    return np.concatenate(copy_starts), np.concatenate(copy_stops)


def _repeats_in(dataset: Dataset, reach_first: int) -> list[_RepeatedRows]:
    """Every pair of ranges of rows that are the same stored rows, in both directions, where samples may read them."""
    if not (isinstance(dataset, LaidOutDataset) and dataset.layout.fields):
        return []
    row_count = dataset.layout.fields[0].edges[-1]
    fields = [field for field in _fields_of(dataset) if field.edges[-1] == row_count]
    if all(len(field.arrays) == 1 for field in fields):
        return []

    # A smaller array counts where it is listed twice, but not where it is joined to other files or has several names.
    largest = _largest(fields)
    main_files = set(largest[0].arrays.files)
    groups = [] if old_defaults() else list(_repeated_stretches(largest).values())
    for field in fields:
        for stretches in _repeated_stretches([field]).values():
            by_name = defaultdict(list)
            for stretch in stretches if len(stretches) > 1 else ():
                if stretch.array.file in main_files:
                    by_name[stretch.array.name].append(stretch)
            groups += by_name.values()

    samples = dataset.layout.samples
    margin = dataset.layout.reach + abs(reach_first) + int(samples.stride)
    repeats = set()
    for stretches in groups:
        for one, other in _pairs_that_may_meet(stretches, samples, stretches, samples, margin):
            if one.first != other.first and not _take_other_values(one, other):
                repeats.add(_shared_rows(one, other))
    return sorted(filter(None, repeats))


# Datasets with sources of their own


def shared_array(one: Any, other: Any) -> Array | None:
    """An array of `other` that has rows of `one`. None if there is none, or either does not say what it reads."""
    own, others = _stored_steps(one), _stored_steps(other)
    if own is None or others is None:
        return None

    for own_fields, other_fields in ((_largest(own.fields), others.fields), (own.fields, _largest(others.fields))):
        own_codes = _codes_of(own_fields)
        shared_codes = own_codes[np.isin(own_codes, _codes_of(other_fields))]
        own_stretches = _stretches_of(own_fields, shared_codes)
        for identity, stretches in _stretches_of(other_fields, shared_codes).items():
            pairs = _pairs_that_may_meet(own_stretches.get(identity, []), own.steps, stretches, others.steps)
            for own_stretch, stretch in pairs:
                if _overlap(own_stretch, own.steps, stretch, others.steps):
                    return stretch.array
    return shared_object(*(stored._replace(fields=_largest(stored.fields)) for stored in (own, others)))


def read_the_same(one: Any, other: Any) -> bool:
    """Whether two datasets read the same rows of the same arrays, in files of the same paths."""

    def description(stored: StoredSteps | None) -> Any:
        if stored is None:
            return None
        arrays = list(map(_as_named, _largest(stored.fields)[0].arrays))
        return arrays, [runs.tolist() for runs in (stored.steps.firsts, stored.steps.counts, stored.steps.steps)]

    return description(_stored_steps(one)) == description(_stored_steps(other))


def _as_named(array: Array) -> Hashable:
    """Unlike its identity, this differs between two links to an array."""
    return array.file.path, array.identity, None if array.base.address is None else array.name


def _stored_steps(dataset: Any) -> StoredSteps | None:
    whole = whole_of(dataset)
    return whole._stored_steps() if isinstance(whole, Dataset) else None


def _overlap(one: _Stretch, own_steps: Runs, other: _Stretch, other_steps: Runs) -> bool:
    if _take_other_values(one, other):
        return False
    if one.axes[:1] != other.axes[:1]:
        return True  # their rows cross
    if len(one.axes) != len(other.axes):  # one counts trajectories, and the other their steps
        (one, own_steps), (other, other_steps) = _by_trajectory(one, own_steps), _by_trajectory(other, other_steps)
    shared = _shared_rows(one, other)
    if shared is None:
        return False
    shift = shared.copy_first - shared.first
    for starts, stops in _ranges_within(own_steps, shared.first, shared.first + shared.length):
        if (other_steps.below(stops + shift) > other_steps.below(starts + shift)).any():
            return True
    return False


def _by_trajectory(stretch: _Stretch, steps: Runs) -> tuple[_Stretch, Runs]:
    """The same stretch in rows of its first axis alone, and those of them that have any of the steps."""
    if len(stretch.axes) < 2:
        return stretch, steps
    count, length = (stretch.array.shape[axis] for axis in stretch.axes)
    has_steps = np.diff(steps.below(stretch.first + np.arange(count + 1) * length))
    return stretch._replace(first=0, length=count), Runs.of(np.flatnonzero(has_steps))


def _are_borrowed(one: _Stretch, other: _Stretch) -> bool:
    return one.array.identity != other.array.identity


def _take_other_values(one: _Stretch, other: _Stretch) -> bool:
    """Whether `select` gives each another part of the array's rows."""
    if _are_borrowed(one, other) or len(one.array.shape) != len(other.array.shape):
        return False
    boxes = (array.base_box(array.whole) for array in (one.array, other.array))
    return any(max(own.start, side.start) >= min(own.stop, side.stop) for own, side in zip(*boxes, strict=False))


def _ranges_within(steps: Runs, start: int, stop: int) -> Iterator[tuple[Ints, Ints]]:
    """The starts and the stops of the unbroken runs of steps in a range, some at a time."""
    first, end = steps.below([start, stop]).tolist()
    at_a_time = _COMPARED_AT_A_TIME if (steps.steps > 1).any() else max(1, end - first)
    for index in range(first, end, at_a_time):
        runs = steps.select(Runs([index], [min(at_a_time, end - index)])).without_steps()
        yield runs.firsts, runs.stops
