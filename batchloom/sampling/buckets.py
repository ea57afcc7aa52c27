"""The option `bucket`: steps of samples that are alike in length. Users' seeds and checkpoints rely on the result.

A bucket is a few steps of an order. Its positions that lie a period apart form a *pool*, whose samples are sorted among
themselves. The period is 1, or the number of braids, so that no sample leaves the rank that holds its block.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from batchloom.kernel.order import shuffled_places
from batchloom.ranges import Ints, ceil_div, distinct, edges_of, grouped, spread
from batchloom.sampling.hashing import key_of, keys_of
from batchloom.sampling.layout import Layout
from batchloom.sampling.orders import Order

_SORTED_AT_A_TIME = 2**15  # samples, which take about 3 MiB


@dataclass(frozen=True, eq=False)
class Buckets:
    """Each `steps` steps of an order are sorted by length and cut again, and come in a seeded order."""

    steps: int
    layout: Layout  # with `length_of`

    def __post_init__(self) -> None:
        if self.layout.length_of is None:
            raise ValueError(
                f"bucket={self.steps} sorts samples by a length that is known before they are read, and this dataset "
                "has none. It is for examples='pad', and for ragged='pad'. Unset it."
            )

    def order(self, plain: Order, length: int, step_size: int, period: int, seed: int, epoch: int) -> Order:
        """A short last step stays as it is. Sorted in, it would hold the longest samples, for `drop_last` to drop."""
        whole_steps = length // step_size
        bucket_steps = min(self.steps, max(1, whole_steps))
        key = key_of(seed, epoch, "buckets")
        pools = _Pools(self.layout, plain, whole_steps, bucket_steps, step_size, period, key)

        def bucketed(positions: Ints) -> Ints:
            is_sorted = positions < whole_steps * step_size
            samples = np.empty_like(positions)
            if is_sorted.any():
                samples[is_sorted] = pools.samples_at(positions[is_sorted])
            if not is_sorted.all():
                samples[~is_sorted] = plain(positions[~is_sorted])
            return samples

        return bucketed


@dataclass(frozen=True, eq=False)
class _Pools:
    """The pools of one epoch. Pool `bucket * period + remainder` has that bucket's positions with that remainder."""

    layout: Layout
    plain: Order
    whole_steps: int
    bucket_steps: int
    step_size: int
    period: int
    key: int

    def samples_at(self, positions: Ints) -> Ints:
        """A few pools at a time, so that memory does not grow with the ranks."""
        bucket_size = self.bucket_steps * self.step_size
        pools = positions // bucket_size * self.period + positions % self.period
        pools_at_a_time = max(1, _SORTED_AT_A_TIME * self.period // bucket_size)
        samples = np.empty_like(positions)
        for part in grouped(np.searchsorted(distinct(pools), pools) // pools_at_a_time):
            samples[part] = self._samples_in(pools[part], positions[part])
        return samples

    def _samples_in(self, pools: Ints, positions: Ints) -> Ints:
        touched = distinct(pools)
        buckets, remainders = np.divmod(touched, self.period)
        first_steps = buckets * self.bucket_steps
        step_counts = np.minimum(self.bucket_steps, self.whole_steps - first_steps)

        # The steps of each pool take its sorted samples in a seeded order. These tables have a row for each of both.
        steps = spread(first_steps, step_counts)
        keys = keys_of(self.key, buckets).view(np.int64)
        permutations = np.column_stack([first_steps, np.zeros_like(buckets), step_counts, keys])
        pool_rows = edges_of(step_counts)[:-1]
        turns = pool_rows.repeat(step_counts) + shuffled_places(permutations, self.whole_steps, 1, 0, steps)
        step_remainders = remainders.repeat(step_counts)
        taken = np.empty_like(turns)
        taken[turns] = self._before(steps + 1, step_remainders) - self._before(steps, step_remainders)
        taken_before = edges_of(taken)[turns]

        pool = np.searchsorted(touched, pools)
        step, within_step = np.divmod(positions, self.step_size)
        wanted = taken_before[pool_rows[pool] + step - first_steps[pool]] + within_step // self.period

        earlier = self._before(first_steps, remainders)
        firsts = remainders + earlier * self.period
        sizes = self._before(first_steps + step_counts, remainders) - earlier
        if len(touched) == 1 and sizes[0] > _SORTED_AT_A_TIME:
            return self._selected(int(firsts[0]), int(sizes[0]), wanted)
        samples = self.plain(spread(firsts, sizes, self.period))
        return samples[np.lexsort((self._lengths(samples), touched.repeat(sizes)))[wanted]]

    def _before(self, steps: Ints, remainders: Ints) -> Ints:
        """How many positions with these remainders come before these steps."""
        return ceil_div(steps * self.step_size - remainders, self.period)

    def _lengths(self, samples: Ints) -> Ints:
        assert self.layout.length_of is not None
        return self.layout.length_of(self.layout.samples.at(samples))

    def _selected(self, first: int, size: int, wanted: Ints) -> Ints:
        """What a stable sort of one large pool would have at `wanted`: a counting sort that keeps only those."""
        lengths = counts = np.zeros(0, np.int64)
        for samples in self._pieces(first, size):
            new_lengths, new_counts = np.unique(self._lengths(samples), return_counts=True)
            merged = distinct(np.concatenate([lengths, new_lengths]))
            merged_counts = np.zeros_like(merged)
            merged_counts[np.searchsorted(merged, lengths)] = counts
            merged_counts[np.searchsorted(merged, new_lengths)] += new_counts
            lengths, counts = merged, merged_counts

        first_places = edges_of(counts)[:-1]  # in the sorted pool, for each length
        wanted_lengths = np.searchsorted(first_places, wanted, side="right") - 1
        to_pass = wanted - first_places[wanted_lengths]  # samples of the same length
        selected = np.empty_like(wanted)
        for samples in self._pieces(first, size):
            piece_lengths = self._lengths(samples)
            # NumPy sorts small integers in linear time.
            by_length = piece_lengths.astype(np.min_scalar_type(lengths[-1])).argsort(kind="stable")
            edges = np.append(np.searchsorted(piece_lengths[by_length], lengths), len(samples))
            starts, stops = edges[wanted_lengths], edges[wanted_lengths + 1]
            is_here = (to_pass >= 0) & (starts + to_pass < stops)
            selected[is_here] = samples[by_length[(starts + to_pass)[is_here]]]
            to_pass -= stops - starts
        return selected

    def _pieces(self, first: int, size: int) -> Iterator[Ints]:
        for start in range(0, size, _SORTED_AT_A_TIME):
            yield self.plain(first + np.arange(start, min(size, start + _SORTED_AT_A_TIME)) * self.period)
