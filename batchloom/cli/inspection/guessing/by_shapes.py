"""Guesses for files of no known format, from the names and shapes of their arrays."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

from batchloom.cli.inspection.array_names import is_about_edges, is_label, split_in, with_split
from batchloom.cli.inspection.guessing.fields_guess import FieldsGuess, GuessedField
from batchloom.cli.inspection.survey import ArraysByField, axis_in, row_shape
from batchloom.formats.array import Array

_MAX_GUESSES = 20  # trying a guess opens a dataset
_VOLUME_AXES = 3


def value_count(arrays: list[Array]) -> int:
    return sum(math.prod(array.shape) for array in arrays)


def guess_from_row_counts(fields: ArraysByField, row_axis: Any) -> Iterator[FieldsGuess]:
    """Sets of fields whose rows line up, the likeliest first, and then each field alone."""
    lined_up: dict[Hashable, list[str]] = defaultdict(list)
    for name, arrays in fields.items():
        row_counts = tuple(_row_count(array, row_axis) for array in arrays)
        if None not in row_counts and any(row_counts):
            lined_up[split_in(name), name.count("*"), row_counts].append(name)

    def likelihood(names: list[str]) -> tuple[bool, bool, int]:
        nbytes = sum(array.nbytes for name in names for array in fields[name])
        return _may_be_training_data(names[0]), _has_input_and_label(fields, names), nbytes

    field_sets = sorted(lined_up.values(), key=likelihood, reverse=True)
    single_fields = [[name] for names in field_sets if len(names) > 1 for name in names]
    field_sets += sorted(single_fields, key=likelihood, reverse=True)
    for names in field_sets[:_MAX_GUESSES]:
        yield _guess_of_lined_up(fields, names, row_axis)


def guess_from_label_length(fields: ArraysByField) -> Iterator[FieldsGuess]:
    """For samples on the last axis, or labels in one row, where the first axes do not line up."""
    first_arrays = {name: arrays[0] for name, arrays in fields.items() if "*" not in name and arrays[0].shape}
    if not first_arrays:
        return

    sizes = {name: value_count(fields[name]) for name in first_arrays}
    guessed = line_up_at_either_end(first_arrays, sizes)
    labels = [field for field in guessed if is_label(field.path)]
    largest = max(guessed, key=lambda field: field.size)
    first_axes_line_up = largest.row_axis == 0 and any(label.row_axis == 0 for label in labels)
    if not labels or largest in labels or first_axes_line_up:
        return

    evidence = f"Axis {largest.row_axis} of {largest.path!r} is as long as {labels[0].path!r}."
    yield FieldsGuess(
        guessed,
        reason=f"Its arrays follow no known layout. {evidence}",
        doubt="that may be chance, if the labels name something other than samples. Then set --fields and row_axis",
    )


def guess_graph(fields: ArraysByField) -> Iterator[FieldsGuess]:
    """The nodes are the samples. The edges are usually the larger part, so sizes would mislead."""
    edge_arrays = [arrays[0] for name, arrays in fields.items() if is_about_edges(name)]
    has_edge_matrix = any(len(array.shape) == 2 and array.dtype.kind in "iub" for array in edge_arrays)
    if not has_edge_matrix and len(edge_arrays) < 2:  # two may be senders and receivers
        return

    node_fields = {name: arrays for name, arrays in fields.items() if not is_about_edges(name)}
    reason = "It is a graph: a sample is a node, and the edges are left out."
    for guess in guess_from_row_counts(node_fields, row_axis=0):
        yield FieldsGuess(guess.fields, reason, options=guess.options)


def other_axes(guess: FieldsGuess) -> Iterator[FieldsGuess]:
    """The same fields with each array as one sample, with the samples on the last axis, and on the first."""
    axis_counts = {len(field.array.shape) if field.array else 0 for field in guess.fields}
    if min(axis_counts) > 1:
        yield guess.along(None)
        yield guess.along(-1)
    yield guess.along(0)


def line_up_at_either_end(arrays: Mapping[str, Array], sizes: Mapping[str, int]) -> list[GuessedField]:
    """The largest array, with the others that share the length of its first axis, or else of its last.

    It takes the end at which a label lines up, and failing that the end at which more arrays do.
    """
    names = [name for name in arrays if _may_be_training_data(name)]
    if not names:
        names = list(arrays)

    shape = arrays[max(names, key=lambda name: sizes[name])].shape
    lengths = [length for length in (shape[0], shape[-1]) if length > 1]
    if not lengths:
        lengths = [shape[0]]

    alternatives = []
    for length in lengths:
        row_axes = {name: _end_with_length(arrays[name].shape, length) for name in names}
        matching = [name for name in names if row_axes[name] is not None]
        paths = paths_for_all_splits(matching, all_names=arrays)
        alternatives.append([GuessedField(paths[name], sizes[name], row_axes[name], arrays[name]) for name in matching])

    def likelihood(guessed: list[GuessedField]) -> tuple[bool, int]:
        return any(is_label(field.path) for field in guessed), len(guessed)

    return max(alternatives, key=likelihood)


def rows_differ_in_shape(arrays: list[Array], row_axis: Any) -> bool:
    """Whether the rows of these arrays have several shapes. Arrays without rows do not count."""
    return len({row_shape(array, row_axis) for array in arrays if _row_count(array, row_axis)}) > 1


def _guess_of_lined_up(fields: ArraysByField, names: list[str], row_axis: Any) -> FieldsGuess:
    paths = paths_for_all_splits(names, all_names=fields)
    guessed = [GuessedField(paths[name], value_count(fields[name]), row_axis, fields[name][0]) for name in names]

    if _has_input_and_label(fields, names):
        evidence = "These arrays have a row for each label."
        doubt = ""
        labels = [fields[name][0].shape for name in names if is_label(name)]
        if row_axis is not None and all(len(shape) == _VOLUME_AXES for shape in labels):
            doubt = "the labels may be those of one volume. Then set row_axis=null, and `patch`"
    elif len(names) == 1:
        evidence = "No other array lines up with this one."
        doubt = "nothing says which axis has the samples. If it is another, set row_axis"
    else:
        evidence = "These arrays have equally many rows."
        doubt = "only their lengths say that they belong together. If not, set --fields"

    options = {}
    if any(rows_differ_in_shape(fields[name], row_axis) for name in names):
        options["ragged"] = "pad"
        doubt = "samples differ in shape, so batches are padded. If each array is one sample, set row_axis=null"
    return FieldsGuess(guessed, f"Its arrays follow no known layout. {evidence}", doubt, options)


def _may_be_training_data(name: str) -> bool:
    return split_in(name) in (None, "train")


def _has_input_and_label(fields: ArraysByField, names: list[str]) -> bool:
    has_input = any(not is_label(name) and _has_long_rows(fields[name][0]) for name in names)
    return has_input and any(map(is_label, names))


def _has_long_rows(array: Array) -> bool:
    return len(array.shape) > 1 or array.dtype.hasobject


def paths_for_all_splits(names: list[str], all_names: Collection[str]) -> dict[str, str]:
    """The path for the config of each name: `x_train` becomes `x_{split}`, if another split has all of these too."""

    def has_all_in(split: str) -> bool:
        return all(with_split(name, split) in all_names for name in names)

    if split_in(names[0]) == "train" and (has_all_in("val") or has_all_in("test")):
        return {name: with_split(name, "{split}") for name in names}
    return {name: name for name in names}


def _row_count(array: Array, row_axis: Any) -> int | None:
    """The array's length along `row_axis`, or None if it has no such axis. Without a row axis, it is one row."""
    if not isinstance(row_axis, int):
        return 1
    axis = axis_in(array.shape, row_axis)
    return None if axis is None else array.shape[axis]


def _end_with_length(shape: tuple[int, ...], length: int) -> int | None:
    """The first axis if it has this length, or else the last if that has."""
    if shape[0] == length:
        return 0
    if shape[-1] == length:
        return len(shape) - 1
    return None
