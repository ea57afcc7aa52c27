"""Guesses for files of no known format, from the names and shapes of their arrays."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from batchloom.cli.guessing.guess import Choice, Guess, is_label
from batchloom.cli.survey import split_in, with_split
from batchloom.formats.array import Array

Fields = Mapping[str, list[Array]]  # by path, with `*` for a series

_MOST_TRIES = 20
_EDGES = re.compile(r"(?i)(^|[/_.])(edges?|adj|adjacency|senders|receivers)([/_.]|$)")


def is_about_edges(path: str) -> bool:
    return bool(_EDGES.search(path))


def size_of(arrays: list[Array]) -> int:
    return sum(math.prod(array.shape) for array in arrays)


def by_lengths(fields: Fields, row_axis: Any) -> Iterator[Guess]:
    """Sets of fields whose rows line up, the likeliest first, and then each field alone."""
    alike: dict[Any, list[str]] = defaultdict(list)
    for name, arrays in fields.items():
        counts = tuple(_rows(array, row_axis) for array in arrays)
        if None not in counts and any(counts):
            alike[split_in(name), name.count("*"), counts].append(name)

    def merit(names: list[str]) -> tuple[bool, bool, int]:
        size = sum(array.nbytes for name in names for array in fields[name])
        return split_in(names[0]) in (None, "train"), _is_labelled(fields, names), size

    sets = sorted(alike.values(), key=merit, reverse=True)
    sets += sorted(([name] for names in sets if len(names) > 1 for name in names), key=merit, reverse=True)
    for names in sets[:_MOST_TRIES]:
        yield _guess(fields, names, row_axis)


def _is_labelled(fields: Fields, names: list[str]) -> bool:
    inputs = [name for name in names if not is_label(name) and len(fields[name][0].shape) > 1]
    return bool(inputs) and any(map(is_label, names))


def _guess(fields: Fields, names: list[str], row_axis: Any) -> Guess:
    paths = with_splits(fields, names)
    choices = [Choice(paths[name], size_of(fields[name]), row_axis, fields[name][0]) for name in names]
    reason = "The format is not a known one. These arrays have equally many rows."
    doubt = "only their lengths say that they belong together. If not, set --fields"
    if len(names) == 1:
        reason = "The format is not a known one. No other array lines up with this one."
        doubt = "nothing says which axis has the samples. If it is another, set row_axis"
    if _is_labelled(fields, names):
        reason = "The format is not a known one. These arrays have a row for each label."
        doubt = ""
    guess = Guess(choices, reason, doubt)
    if any(differ_in_shape(fields[name], row_axis) for name in names):
        guess.options["ragged"] = "pad"
        guess.doubt = "samples differ in shape, so batches are padded. If each array is one sample, set row_axis=null"
    return guess


def with_splits(fields: Mapping[str, object], names: list[str]) -> dict[str, str]:
    """`x_train` as `x_{split}`, if another split has all of these too."""
    complete = any(all(with_split(name, split) in fields for name in names) for split in ("val", "test"))
    by_split = complete and split_in(names[0]) == "train"
    return {name: with_split(name, "{split}") if by_split else name for name in names}


def _rows(array: Array, axis: Any) -> int | None:
    if not isinstance(axis, int):
        return 1
    return array.shape[axis] if -len(array.shape) <= axis < len(array.shape) else None


def differ_in_shape(arrays: list[Array], axis: Any) -> bool:
    shapes = [list(array.shape) for array in arrays if _rows(array, axis)]
    for shape in shapes if isinstance(axis, int) else ():
        del shape[axis]
    return any(shape != shapes[0] for shape in shapes)


def along_either_end(arrays: Mapping[str, Array], sizes: Mapping[str, int]) -> list[Choice]:
    """The largest array, and all that share the length of its first or its last axis: whichever more of them do."""
    training = [name for name in arrays if split_in(name) in (None, "train")] or list(arrays)
    main = max(training, key=sizes.__getitem__)
    shape = arrays[main].shape
    candidates = []
    for length in [length for length in (shape[0], shape[-1]) if length > 1] or [shape[0]]:
        ends = {name: _end_of_length(arrays[name].shape, length) for name in training}
        axes = {name: axis for name, axis in ends.items() if axis is not None}
        paths = with_splits(arrays, list(axes))
        candidates.append([Choice(paths[name], sizes[name], axis, arrays[name]) for name, axis in axes.items()])
    return max(candidates, key=lambda choices: (any(is_label(choice.path) for choice in choices), len(choices)))


def _end_of_length(shape: tuple[int, ...], length: int) -> int | None:
    return 0 if shape[0] == length else len(shape) - 1 if shape[-1] == length else None


def by_labels(fields: Fields) -> Iterator[Guess]:
    """For samples on the last axis, or labels in one row, where the first axes do not line up."""
    arrays = {name: found[0] for name, found in fields.items() if "*" not in name and found[0].shape}
    if not arrays:
        return
    choices = along_either_end(arrays, {name: size_of(fields[name]) for name in arrays})
    labels = [choice for choice in choices if is_label(choice.path)]
    main = max(choices, key=lambda choice: choice.size)
    lined_up = main.row_axis == 0 and any(choice.row_axis == 0 for choice in labels)
    if labels and main not in labels and not lined_up:
        yield Guess(
            choices,
            f"The format is not a known one. Axis {main.row_axis} of {main.path!r} is as long as {labels[0].path!r}.",
            "that may be chance, if the labels name something other than samples. Then set --fields and row_axis",
        )


def graph(fields: Fields) -> Iterator[Guess]:
    """The nodes are the samples. The edges are usually the larger part, so sizes would mislead."""
    edges = [name for name in fields if is_about_edges(name)]
    pairs = [name for name in edges if len(fields[name][0].shape) == 2 and fields[name][0].dtype.kind in "iub"]
    if not pairs and len(edges) < 2:
        return
    nodes = {name: arrays for name, arrays in fields.items() if name not in edges}
    for guess in by_lengths(nodes, 0):
        yield Guess(guess.choices, "It is a graph: a sample is a node, and the edges are left out.", "", guess.options)
