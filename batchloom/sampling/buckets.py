"""Batches of samples that are alike in length, so that little of them is padding."""

from dataclasses import dataclass

import numpy as np

from batchloom.kernel.order import shuffled_places
from batchloom.ranges import Ints, distinct, spread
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
        sorted_length = length - length % step_size
        bucket_size = min(self.steps * step_size, max(1, sorted_length))
        key = key_of(seed, epoch, "buckets")

        def sorted_samples(positions: Ints) -> Ints:
            buckets = positions // bucket_size
            touched = distinct(buckets)
            sizes = np.minimum(bucket_size, sorted_length - touched * bucket_size)

            # All samples of the touched buckets, bucket after bucket, each sorted by length.
            pool = plain(spread(touched * bucket_size, sizes))
            pool = pool[np.lexsort((self._lengths(pool), touched.repeat(sizes)))]

            in_pool = np.searchsorted(touched, buckets)
            steps, within_step = np.divmod(positions, step_size)
            first_steps = touched * bucket_size // step_size
            keys = keys_of(key, touched).view(np.int64)
            blocks = np.column_stack([first_steps, np.zeros_like(touched), sizes // step_size, keys])
            steps = shuffled_places(blocks, sorted_length // step_size, 1, 0, steps)
            return pool[in_pool * bucket_size + steps * step_size + within_step]

        def bucketed(positions: Ints) -> Ints:
            is_sorted = positions < sorted_length
            samples = np.empty_like(positions)
            if is_sorted.any():
                samples[is_sorted] = sorted_samples(positions[is_sorted])
            if not is_sorted.all():
                samples[~is_sorted] = plain(positions[~is_sorted])
            return samples

        return bucketed
