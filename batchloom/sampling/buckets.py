"""Batches of samples that are alike in length, so that little of them is padding."""

from dataclasses import dataclass

import numpy as np

from batchloom.ranges import Ints, distinct, spread
from batchloom.sampling import frozen
from batchloom.sampling.hashing import key_of, keys_of
from batchloom.sampling.layout import Layout
from batchloom.sampling.orders import Order


@dataclass(frozen=True, eq=False)
class Buckets:
    """Each `steps` steps of an order are sorted by length and cut again, and come in a seeded order."""

    steps: int
    layout: Layout  # with `length_of`

    def __post_init__(self) -> None:
        if self.layout.length_of is None:
            raise ValueError(
                f"bucket={self.steps} sorts samples that differ in length, and these do not. It is for "
                "examples='pad' and ragged='pad'. Unset it."
            )

    def _lengths(self, samples: Ints) -> Ints:
        assert self.layout.length_of is not None
        return self.layout.length_of(self.layout.samples.at(samples))

    def order(self, plain: Order, length: int, step_size: int, seed: int, epoch: int) -> Order:
        """A short last step stays as it is. Sorted in, it would hold the longest samples, for `drop_last` to drop."""
        whole = length - length % step_size
        size = min(self.steps * step_size, max(1, whole))
        key = key_of(seed, epoch, "buckets")

        def bucketed(positions: Ints) -> Ints:
            sorted_in = positions < whole
            samples = np.empty_like(positions)
            if not sorted_in.all():
                samples[~sorted_in] = plain(positions[~sorted_in])
            if not sorted_in.any():
                return samples
            buckets, offsets = np.divmod(positions[sorted_in], size)
            touched = distinct(buckets)
            sizes = np.minimum(size, whole - touched * size)
            pool = plain(spread(touched * size, sizes))
            pool = pool[np.lexsort((self._lengths(pool), touched.repeat(sizes)))]
            found = np.searchsorted(touched, buckets)
            steps, within = np.divmod(offsets, step_size)
            steps = frozen.permute(steps, sizes[found] // step_size, keys_of(key, buckets))
            samples[sorted_in] = pool[found * size + steps * step_size + within]
            return samples

        return bucketed
