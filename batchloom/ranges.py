"""Arithmetic on many integer ranges at once."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]


def ints(values: ArrayLike) -> Ints:
    return np.asarray(values, dtype=np.int64)


def edges_of(counts: ArrayLike) -> Ints:
    """Where ranges of these lengths start when laid end to end, then where the last one stops."""
    return np.concatenate([[0], np.cumsum(ints(counts))])


def range_of(starts: Ints, values: ArrayLike) -> Ints:
    """For each value, the last range that starts at or before it, which passes over empty ranges."""
    return ints(np.searchsorted(starts, ints(values), side="right") - 1)


def spread(starts: Ints, counts: Ints, steps: Ints | int = 1) -> Ints:
    """`counts[i]` integers from `starts[i]`, `steps[i]` apart, for every i in turn."""
    edges = edges_of(counts)
    within = np.arange(edges[-1]) - np.repeat(edges[:-1], counts)
    return np.repeat(starts, counts) + within * (steps if isinstance(steps, int) else np.repeat(steps, counts))


def cut(edges: Ints, grain: Ints, target: int) -> Ints:
    """Edges that split range i into pieces of as many whole `grain[i]` as fit `target`, at least one."""
    steps = grain * np.maximum(1, target // grain)
    return np.append(spread(edges[:-1], -(-np.diff(edges) // steps), steps), edges[-1])


def distinct(values: Ints) -> Ints:
    """`np.unique`, which is several times slower on short arrays since it began to hash."""
    ordered = np.sort(values, axis=None)
    return ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])] if len(ordered) else ordered


def grouped(keys: Ints) -> list[Ints]:
    """The indices of each distinct key, in order of key."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
