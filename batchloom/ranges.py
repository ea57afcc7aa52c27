"""Arithmetic on many integer ranges at once."""

from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
IntOrInts = TypeVar("IntOrInts", int, Ints)


class Ranges(NamedTuple):
    """The integers from `starts[i]` up to `stops[i]`, for every i."""

    starts: Ints
    stops: Ints

    @property
    def lengths(self) -> Ints:
        return self.stops - self.starts

    @property
    def total(self) -> int:
        return int(self.lengths.sum())

    def union(self) -> "Ranges":
        """The same integers in ranges that are in order and apart. There must be at least one."""
        order = self.starts.argsort(kind="stable")
        starts = self.starts[order]
        stops = np.maximum.accumulate(self.stops[order])
        apart = starts[1:] > stops[:-1]
        return Ranges(starts[np.append(True, apart)], stops[np.append(apart, True)])


def ints(values: ArrayLike) -> Ints:
    return np.asarray(values, dtype=np.int64)


def ceil_div(dividend: IntOrInts, divisor: IntOrInts | int) -> IntOrInts:
    """Division that rounds up. Unlike `math.ceil`, it is exact for large integers."""
    return -(-dividend // divisor)


def edges_of(counts: ArrayLike) -> Ints:
    """Where ranges of these lengths start when laid end to end, then where the last one stops.

    >>> edges_of([2, 0, 3]).tolist()
    [0, 2, 2, 5]
    """
    return np.concatenate([[0], np.cumsum(ints(counts))])


def range_of(starts: Ints, values: ArrayLike) -> Ints:
    """For each value, the last range that starts at or before it, which passes over empty ranges.

    >>> range_of(ints([0, 2, 2, 5]), [1, 2, 4]).tolist()
    [0, 2, 2]
    """
    return ints(np.searchsorted(starts, ints(values), side="right") - 1)


def spread(starts: Ints, counts: Ints, steps: Ints | int = 1) -> Ints:
    """`counts[i]` integers from `starts[i]`, `steps[i]` apart, for every i in turn.

    >>> spread(ints([10, 20]), ints([2, 3])).tolist()
    [10, 11, 20, 21, 22]
    """
    edges = edges_of(counts)
    within = np.arange(edges[-1]) - np.repeat(edges[:-1], counts)
    if not isinstance(steps, int):
        steps = np.repeat(steps, counts)
    return np.repeat(starts, counts) + within * steps


def cut(edges: Ints, grain: Ints, target: int) -> Ints:
    """Edges that split range i into pieces of as many whole `grain[i]` as fit `target`, at least one.

    >>> cut(ints([0, 10]), grain=ints([2]), target=5).tolist()
    [0, 4, 8, 10]
    """
    piece_lengths = grain * np.maximum(1, target // grain)
    piece_counts = ceil_div(np.diff(edges), piece_lengths)
    piece_starts = spread(edges[:-1], piece_counts, piece_lengths)
    return np.append(piece_starts, edges[-1])


def c_strides(shapes: Ints, itemsize: int = 1) -> Ints:
    """The strides of C-contiguous arrays. Each row of `shapes` is one array's shape.

    >>> c_strides(ints([[2, 3, 4]]), itemsize=8).tolist()
    [[96, 32, 8]]
    """
    inner_lengths_reversed = shapes[:, :0:-1]
    strides = np.full_like(shapes, itemsize)
    strides[:, :-1] *= inner_lengths_reversed.cumprod(axis=1)[:, ::-1]
    return strides


def unravelled(numbers: Ints, shapes: Ints) -> Ints:
    """`np.unravel_index`, with a shape for each number.

    >>> unravelled(ints([5, 5]), ints([[2, 3], [3, 2]])).tolist()
    [[1, 2], [2, 1]]
    """
    cells = np.empty_like(shapes)
    for axis in reversed(range(shapes.shape[1])):
        numbers, cells[:, axis] = np.divmod(numbers, shapes[:, axis])
    return cells


def distinct(values: Ints) -> Ints:
    """`np.unique`, which is several times slower on short arrays since it began to hash."""
    ordered = np.sort(values, axis=None)
    if not len(ordered):
        return ordered
    is_first = np.concatenate([[True], ordered[1:] != ordered[:-1]])
    return ordered[is_first]


def stretches(sizes: Ints, most: int) -> list[tuple[int, int]]:
    """The start and the stop of each stretch of consecutive sizes that add up to little more than `most`.

    >>> stretches(ints([3, 3, 3, 9, 1]), most=6)
    [(0, 2), (2, 3), (3, 4), (4, 5)]
    """
    edges = edges_of(sizes)
    starts = distinct(range_of(edges, np.arange(0, edges[-1], most)))
    return list(pairwise([*starts.tolist(), len(sizes)]))


def run_starts(numbers: Ints) -> Ints:
    """The index at which each run of equal numbers starts.

    >>> run_starts(ints([4, 4, 0, 7, 7])).tolist()
    [0, 2, 3]
    """
    is_first = np.ones(len(numbers), bool)
    is_first[1:] = numbers[1:] != numbers[:-1]
    return is_first.nonzero()[0]


def grouped(keys: Ints) -> list[Ints]:
    """The indices of each distinct key, in order of key.

    >>> [indices.tolist() for indices in grouped(ints([7, 3, 7]))]
    [[1], [0, 2]]
    """
    order = np.argsort(keys, kind="stable")
    group_starts = np.flatnonzero(np.diff(keys[order])) + 1
    return np.split(order, group_starts)
