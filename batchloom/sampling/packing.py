"""Packing examples into rows of a fixed size, from their lengths alone.

This is first-fit decreasing on the histogram of the lengths, so its work grows with their variety and not with their
number. The seed chooses among examples of one length. Saved runs depend on the result, as on `frozen`.
"""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from batchloom.ranges import Ints, ceil_div, distinct, edges_of, ints, range_of, spread
from batchloom.sampling import frozen
from batchloom.sampling.hashing import key_of, keys_of


@dataclass(frozen=True, eq=False)
class Packs:
    """Pack i holds the examples `members[edges[i] : edges[i + 1]]`, in increasing order.

    Neighbouring examples are packed together, a pool at a time, so that a stretch of packs needs a stretch of the
    data. Pool j has the packs from `pool_edges[j]`. Its first example is in its first pack, and its last example in
    the first or the last, so those two packs show a cache all that the pool reads.
    """

    members: Ints
    edges: Ints
    pool_edges: Ints

    def __len__(self) -> int:
        return len(self.edges) - 1

    def examples_of(self, packs: Ints) -> tuple[Ints, Ints]:
        """Their examples end to end, and how many each has."""
        counts = self.edges[packs + 1] - self.edges[packs]
        return self.members[spread(self.edges[packs], counts)], counts


def pack(lengths: np.ndarray, capacity: int, seed: int, cuts: Ints) -> Packs:
    """Each length is from 1 to `capacity`. No pack has examples from both sides of a cut."""
    members = np.empty(len(lengths), np.int64)
    sizes = []
    key = key_of(seed, "packs")
    for first, stop in pairwise(_pool_edges(lengths, capacity, cuts).tolist()):
        shuffled = keys_of(key, np.arange(first, stop)).argsort()
        packs = _pack_numbers(lengths[first:stop], capacity, shuffled)
        members[first:stop] = first + _stable_order(packs)
        sizes.append(np.bincount(packs))
    pack_edges = edges_of(np.concatenate(sizes))
    pool_edges = edges_of([len(pool) for pool in sizes])
    return Packs(members, pack_edges, pool_edges)


def _pool_edges(lengths: np.ndarray, capacity: int, cuts: Ints) -> Ints:
    """Between two cuts, the pools have about equally many tokens."""
    token_edges = edges_of(lengths)
    bounds = distinct(np.concatenate([[0], cuts, [len(lengths)]]))
    totals = np.diff(token_edges[bounds])
    pool_counts = ceil_div(totals, frozen.pool_tokens(capacity))
    first_tokens = spread(token_edges[bounds[:-1]], pool_counts, totals // pool_counts)
    firsts = range_of(token_edges, first_tokens)
    return distinct(np.append(firsts, len(lengths)))


def _pack_numbers(lengths: np.ndarray, capacity: int, shuffled: Ints) -> Ints:
    """The pack of each example of a pool. Those of one length fill its share of the packs in the order `shuffled`."""
    member_lengths, pack_sizes = _patterns(lengths, capacity)
    member_packs = np.arange(len(pack_sizes)).repeat(pack_sizes)
    packs = np.empty(len(lengths), np.int64)
    by_length = shuffled[_stable_order(lengths[shuffled])]
    packs[by_length] = member_packs[_stable_order(member_lengths)]

    # Number the packs by their first examples, but end with the one that has the last.
    firsts = _stable_order(packs)[edges_of(pack_sizes)[:-1]]
    if packs[-1] != packs[0]:
        firsts[packs[-1]] = len(lengths)
    new_numbers = firsts.argsort().argsort()
    return new_numbers[packs]


def _patterns(lengths: np.ndarray, capacity: int) -> tuple[Ints, Ints]:
    """The lengths in all packs end to end, and how many are in each."""
    values, counts = np.unique(lengths, return_counts=True)
    available = values.tolist()
    left = dict(zip(available, counts.tolist(), strict=True))
    in_packs: list[int] = []
    sizes: list[int] = []
    while available:
        pattern = _fill(available, left, capacity)
        uses = Counter(pattern)
        repeats = min(left[length] // count for length, count in uses.items())
        in_packs += pattern * repeats
        sizes += [len(pattern)] * repeats
        for length, count in uses.items():
            left[length] -= count * repeats
            if not left[length]:
                del available[bisect_right(available, length) - 1]
    return ints(in_packs), ints(sizes)


def _fill(available: list[int], left: dict[int, int], room: int) -> list[int]:
    """The lengths in one pack: again and again the longest that fits."""
    pattern: list[int] = []
    fitting = len(available)
    while fitting:
        length = available[fitting - 1]
        count = min(left[length], room // length)
        pattern += [length] * count
        room -= length * count
        fitting = bisect_right(available, room, hi=fitting - 1)
    return pattern


def _stable_order(values: np.ndarray) -> Ints:
    # NumPy sorts 16-bit integers by radix, several times faster.
    return values.astype(np.min_scalar_type(values.max())).argsort(kind="stable")
