"""Files with a group for each sample or episode."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from batchloom.cli.guessing.guess import Choice, Guess, is_label
from batchloom.cli.guessing.lengths import Fields, by_lengths, differ_in_shape, size_of
from batchloom.cli.survey import split_in
from batchloom.datasets.conventions.metadata import Attributes
from batchloom.formats.array import Array
from batchloom.formats.container import Container

_LEAST_GROUPS = 3
_CHANNELS = (1, 3, 4)


def with_named_series(fields: Fields) -> dict[str, list[Array]]:
    """Sibling groups with the same members as one series, whatever their names: `*/image`."""
    members: dict[str, dict[str, dict[str, Array]]] = defaultdict(lambda: defaultdict(dict))
    first_file = next(iter(fields.values()))[0].file
    for arrays in fields.values():
        for array in arrays:
            parts = array.name.split("/")
            for depth in range(len(parts) - 1) if array.file == first_file else ():
                members["/".join(parts[:depth])][parts[depth]]["/".join(parts[depth + 1 :])] = array
    for parent, groups in sorted(members.items()):
        inner = next(iter(groups.values()))
        alike = all(group.keys() == inner.keys() for group in groups.values())
        numbered = any("*" in name and name.startswith(parent) for name in fields if name.endswith(tuple(inner)))
        whole = sum(map(len, groups.values())) * 2 > sum(a.file == first_file for f in fields.values() for a in f)
        if len(groups) >= _LEAST_GROUPS and alike and whole and not any(map(split_in, groups)):
            if numbered and len(fields) < len(groups) * len(inner):
                break
            return {f"{parent}/*/{name}".lstrip("/"): [group[name] for group in groups.values()] for name in inner}
    return {}


def series(container: Container, fields: Fields) -> Iterator[Guess]:
    if not fields:
        return
    named = with_named_series(fields)
    families: dict[str, dict[str, list[Array]]] = defaultdict(dict)
    for name, arrays in (named or fields).items():
        if "*" in name:
            families[name[: (name + "/").index("/", name.rindex("*"))]][name] = arrays
    if not families:
        return
    pattern, members = max(families.items(), key=lambda family: sum(map(size_of, family[1].values())))
    if 2 * sum(map(size_of, members.values())) < sum(map(size_of, fields.values())) and len(families) == 1:
        return
    yield from _one_sample_each(container, pattern, members)
    for guess in by_lengths(named, 0):
        doubt = "if each group is one sample instead, set row_axis=null"
        yield Guess(guess.choices, f"Each group of {pattern!r} holds rows, which are joined.", doubt, guess.options)


def _one_sample_each(container: Container, pattern: str, members: Fields) -> Iterator[Guess]:
    count = max(map(len, members.values()))
    members = {name: arrays for name, arrays in members.items() if len(arrays) == count}
    labels = _label_attributes(container, pattern, next(iter(members.values()))[0])
    scalars = [name for name, arrays in members.items() if all(math.prod(array.shape) == 1 for array in arrays)]
    lengths = {tuple(array.shape[:1] for array in arrays) for arrays in members.values()}
    doubt = ""
    if scalars or labels:
        reason = f"Each match of {pattern!r} is one sample, as each has a single {[*scalars, *labels][0]!r}."
    elif len(lengths) == len(members) > 1 or any(map(_are_pictures, members.values())):
        reason = f"Each match of {pattern!r} is one sample, as its arrays are pictures or do not line up."
        doubt = "if their rows are the samples instead, set row_axis=0"
    else:
        return
    choices = [Choice(name, size_of(arrays), None, arrays[0]) for name, arrays in members.items()]
    choices += [Choice(name, 0, None) for name in labels]
    ragged = any(differ_in_shape(arrays, None) for arrays in members.values())
    yield Guess(choices, reason, doubt, {"ragged": "pad"} if ragged else {})


def _label_attributes(container: Container, pattern: str, member: Array) -> list[str]:
    owner = "/".join(member.name.split("/")[: pattern.count("/") + 1])
    attributes = Attributes(container, owner)
    return [f"{pattern}@{name}" for name in attributes.names if is_label(name) and np.size(attributes.get(name)) == 1]


def _are_pictures(arrays: list[Array]) -> bool:
    def is_picture(array: Array) -> bool:
        encoded = array.base.dtype.kind == "V" and not array.base.shape and not array.dtype.names
        return encoded or (array.dtype == np.uint8 and len(array.shape) == 3 and array.shape[-1] in _CHANNELS)

    return all(map(is_picture, arrays))
