"""Guesses for files with a group for each sample or episode."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from batchloom.cli.inspection.array_names import is_label, split_in
from batchloom.cli.inspection.guessing.by_shapes import guess_from_row_counts, rows_differ_in_shape, value_count
from batchloom.cli.inspection.guessing.fields_guess import FieldsGuess, GuessedField
from batchloom.cli.inspection.survey import ArraysByField
from batchloom.formats.array import Array
from batchloom.formats.container import Container
from batchloom.formats.conventions.metadata import Attributes

_MIN_GROUPS = 3
_IMAGE_CHANNELS = (1, 3, 4)

_SiblingGroups = dict[str, dict[str, Array]]  # by the name of each group, its arrays by their paths inside it


def guess_from_groups(container: Container, fields: ArraysByField) -> Iterator[FieldsGuess]:
    """First that each group of the file's largest series is one sample, and then that each holds many."""
    if not fields:
        return
    named_series = _series_of_named_groups(fields)
    series_by_pattern = _by_group_pattern(named_series or fields)
    if not series_by_pattern:
        return

    pattern = max(series_by_pattern, key=lambda pattern: _total_values(series_by_pattern[pattern]))
    members = series_by_pattern[pattern]
    is_minor_part = 2 * _total_values(members) < _total_values(fields)
    if is_minor_part and len(series_by_pattern) == 1:
        return

    yield from _guess_one_sample_per_group(container, pattern, members)
    for guess in guess_from_row_counts(named_series, row_axis=0):
        yield FieldsGuess(
            guess.fields,
            reason=f"Each group of {pattern!r} holds rows, which are joined.",
            doubt="if each group is one sample instead, set row_axis=null",
            options=guess.options,
        )


def _total_values(fields: ArraysByField) -> int:
    return sum(map(value_count, fields.values()))


def _series_of_named_groups(fields: ArraysByField) -> ArraysByField:
    """Find sibling groups with the same members, whatever their names: `cat/image` and `dog/image` give `*/image`.

    The survey finds only series whose names differ in numbers. This looks at the first file, and returns nothing
    unless the groups hold most of its arrays.
    """
    all_arrays = [array for arrays in fields.values() for array in arrays]
    first_file_arrays = [array for array in all_arrays if array.file == all_arrays[0].file]

    for parent, groups in sorted(_sibling_groups(first_file_arrays).items()):
        if not _are_a_series(groups, arrays_in_file=len(first_file_arrays)):
            continue

        member_names = tuple(next(iter(groups.values())))
        has_numbered_series = any(
            "*" in name and name.startswith(parent) and name.endswith(member_names) for name in fields
        )
        if has_numbered_series and len(fields) < len(groups) * len(member_names):
            return {}  # the survey has joined these groups already

        series = {}
        for name in member_names:
            pattern = f"{parent}/*/{name}".lstrip("/")
            series[pattern] = [members[name] for members in groups.values()]
        return series
    return {}


def _sibling_groups(arrays: list[Array]) -> dict[str, _SiblingGroups]:
    """For the path of each group that has groups in it, those groups."""
    by_parent: dict[str, _SiblingGroups] = defaultdict(lambda: defaultdict(dict))
    for array in arrays:
        names = array.name.split("/")
        for depth, group in enumerate(names[:-1]):
            parent = "/".join(names[:depth])
            member = "/".join(names[depth + 1 :])
            by_parent[parent][group][member] = array
    return by_parent


def _are_a_series(groups: _SiblingGroups, arrays_in_file: int) -> bool:
    if len(groups) < _MIN_GROUPS or any(map(split_in, groups)):
        return False
    first_members = next(iter(groups.values()))
    have_same_members = all(members.keys() == first_members.keys() for members in groups.values())
    hold_most_arrays = sum(map(len, groups.values())) > arrays_in_file / 2
    return have_same_members and hold_most_arrays


def _by_group_pattern(fields: ArraysByField) -> dict[str, ArraysByField]:
    """The fields that are series, by their path up to the last name with a `*`: `demo_*` for `demo_*/obs`."""
    by_pattern: dict[str, ArraysByField] = defaultdict(dict)
    for name, arrays in fields.items():
        if "*" in name:
            before_star, _, after_star = name.rpartition("*")
            rest_of_group_name, _, _ = after_star.partition("/")
            by_pattern[f"{before_star}*{rest_of_group_name}"][name] = arrays
    return by_pattern


def _guess_one_sample_per_group(container: Container, pattern: str, members: ArraysByField) -> Iterator[FieldsGuess]:
    group_count = max(map(len, members.values()))
    members = {name: arrays for name, arrays in members.items() if len(arrays) == group_count}
    first_arrays = next(iter(members.values()))
    label_attributes = _label_attributes(container, pattern, first_arrays[0])
    scalars = [name for name, arrays in members.items() if _are_scalars(arrays)]

    if single_values := scalars + label_attributes:
        reason = f"Each match of {pattern!r} is one sample, as each has a single {single_values[0]!r}."
        doubt = ""
    elif _no_two_line_up(members) or any(map(_are_images, members.values())):
        reason = f"Each match of {pattern!r} is one sample, as its arrays are pictures or do not line up."
        doubt = "if their rows are the samples instead, set row_axis=0"
    else:
        return

    guessed = [
        GuessedField(name, value_count(arrays), row_axis=None, array=arrays[0]) for name, arrays in members.items()
    ]
    guessed += [GuessedField(name, size=0, row_axis=None) for name in label_attributes]
    is_ragged = any(rows_differ_in_shape(arrays, row_axis=None) for arrays in members.values())
    yield FieldsGuess(guessed, reason, doubt, options={"ragged": "pad"} if is_ragged else {})


def _label_attributes(container: Container, pattern: str, member: Array) -> list[str]:
    """Paths such as `demo_*@label`, for the attributes of this member's group that seem to be labels."""
    depth = len(pattern.split("/"))
    group = "/".join(member.name.split("/")[:depth])
    attributes = Attributes(container, group)
    return [f"{pattern}@{name}" for name in attributes.names if is_label(name) and np.size(attributes.get(name)) == 1]


def _are_scalars(arrays: list[Array]) -> bool:
    return all(math.prod(array.shape) == 1 for array in arrays)


def _no_two_line_up(members: ArraysByField) -> bool:
    """Whether there are several members, and no two of them have the same number of rows in every group."""
    distinct_row_counts = set()
    for arrays in members.values():
        distinct_row_counts.add(tuple(array.shape[:1] for array in arrays))
    return len(members) > 1 and len(distinct_row_counts) == len(members)


def _are_images(arrays: list[Array]) -> bool:
    return all(_is_encoded_file(array) or _is_pixel_array(array) for array in arrays)


def _is_encoded_file(array: Array) -> bool:
    """Whether it is one run of opaque bytes, which is how a JPEG or PNG file is often stored."""
    return array.base.dtype.kind == "V" and not array.base.shape and not array.dtype.names


def _is_pixel_array(array: Array) -> bool:
    return array.dtype == np.uint8 and len(array.shape) == 3 and array.shape[-1] in _IMAGE_CHANNELS
