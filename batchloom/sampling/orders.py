"""The order of one epoch: a function from positions to samples, with random access and no state."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from batchloom.kernel.order import permute, shuffled_places
from batchloom.ranges import Ints, distinct, edges_of, range_of, spread
from batchloom.sampling import frozen
from batchloom.sampling.blocks import Blocks, Shuffle
from batchloom.sampling.epoch_samples import EpochSamples, epoch_length, list_epoch
from batchloom.sampling.hashing import key_of, keys_of
from batchloom.sampling.layout import Layout

Order = Callable[[Ints], Ints]


def stored_order(positions: Ints) -> Ints:
    """The samples as the dataset numbers them."""
    return positions


def training_order(layout: Layout, blocks: Blocks, shuffle: Shuffle, seed: int, epoch: int) -> Order:
    """The order of one training epoch, with its weights and its shuffle."""
    if shuffle.kind == "blocks":
        return _block_order(layout, blocks, shuffle.lanes, seed, epoch)
    unshuffled = _unshuffled_order(layout, seed, epoch)
    if shuffle.kind == "none":
        return unshuffled
    return _chained(partial(permute, size=epoch_length(layout), key=key_of(seed, epoch)), unshuffled)


def _chained(first: Order, then: Order | None) -> Order:
    if then is None:
        return first
    return lambda positions: then(first(positions))


def _unshuffled_order(layout: Layout, seed: int, epoch: int) -> Order:
    """Source after source, each as often as its weight says."""
    if not layout.sources and layout.classes is None:
        return stored_order
    entry_key = key_of(key_of(seed, epoch), frozen.ROWS_IN_BLOCK)
    samples = list_epoch(layout, layout.source_edges, seed, epoch)
    edges = edges_of(samples.counts)
    is_partial = samples.counts < samples.sizes
    keys = keys_of(entry_key, np.arange(len(is_partial))).view(np.int64)
    partial_blocks = np.column_stack([edges[:-1], samples.firsts, samples.sizes, keys])[is_partial]

    def places_at(positions: Ints) -> Ints:
        entries = range_of(edges, positions)
        places = samples.firsts[entries] + positions - edges[entries]
        # The fractional part of a weight takes other samples each epoch.
        in_partial = np.flatnonzero(is_partial[entries])
        if len(in_partial):
            places[in_partial] = shuffled_places(partial_blocks, edges[-1], 1, 0, positions[in_partial])
        return places

    return _chained(places_at, samples.samples_at)


def _block_order(layout: Layout, blocks: Blocks, lanes: int, seed: int, epoch: int) -> Order:
    """Shuffled blocks form a stream that is read in lanes, so that only a few are in memory at a time."""
    if blocks.samples_at is not None and layout.classes is not None:  # blocks of patches number the samples anew
        renumbered = blocks.samples_at(np.arange(len(layout)))
        layout = replace(layout, classes=layout.classes[renumbered])
    key = key_of(seed, epoch)
    length = epoch_length(layout)
    samples = list_epoch(layout, blocks.edges, seed, epoch)
    stream = _block_stream(samples, length, lanes, key)
    shift = key_of(key, frozen.STREAM_SHIFT) % length  # so that `drop_last` drops all rows equally often
    places_at = partial(shuffled_places, stream, length, lanes, shift)
    return _chained(_chained(places_at, samples.samples_at), blocks.samples_at)


def _block_stream(samples: EpochSamples, length: int, lanes: int, key: int) -> Ints:
    """The blocks in this epoch's order, as the table that `shuffled_places` takes."""
    # Each lane draws from one stretch of the data, so that a batch spans it all even if it is sorted.
    strata = edges_of(samples.counts)[:-1] * lanes // length
    stratum_keys = keys_of(key_of(key, frozen.STRATUM_ORDER), strata)
    block_keys = keys_of(key_of(key, frozen.BLOCK_ORDER), np.arange(len(samples.counts)))
    entries = np.lexsort((block_keys, stratum_keys))

    starts = edges_of(samples.counts[entries])[:-1]
    row_keys = keys_of(key_of(key, frozen.ROWS_IN_BLOCK), entries).view(np.int64)
    return np.column_stack([starts, samples.firsts[entries], samples.sizes[entries], row_keys])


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
