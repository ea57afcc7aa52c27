"""The order of one epoch: a function from positions to samples, with random access and no state."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from batchloom.kernel.choice import native_kernel
from batchloom.ranges import Ints, edges_of, range_of
from batchloom.sampling import frozen
from batchloom.sampling.blocks import Blocks, Shuffle
from batchloom.sampling.epoch_samples import EpochSamples, epoch_length, list_epoch
from batchloom.sampling.hashing import key_of, keys_of
from batchloom.sampling.layout import Layout

Order = Callable[[Ints], Ints]


def training_order(layout: Layout, blocks: Blocks, shuffle: Shuffle, seed: int, epoch: int) -> Order:
    key = key_of(seed, epoch)
    samples_at = blocks.samples_at
    if shuffle.kind == "blocks" and samples_at is not None:
        if layout.classes is not None:
            layout = replace(layout, classes=layout.classes[samples_at(np.arange(len(layout)))])
        places = training_order(layout, replace(blocks, samples_at=None), shuffle, seed, epoch)
        return lambda positions: samples_at(places(positions))
    if shuffle.kind == "blocks":
        return _block_order(layout, list_epoch(layout, blocks.edges, seed, epoch), shuffle.lanes, key)
    listed = _listed_order(layout, seed, epoch)
    if shuffle.kind == "none":
        return listed
    length = epoch_length(layout)
    one_block = np.array([[0, 0, length, key]], np.uint64).view(np.int64)
    permuted = _shuffled(one_block, length, lanes=1, shift=0)
    return lambda positions: listed(permuted(positions))


def _shuffled(blocks: Ints, length: int, lanes: int, shift: int) -> Order:
    kernel = native_kernel()
    return partial(frozen.shuffled_places if kernel is None else kernel.order, blocks, length, lanes, shift)


def _listed_order(layout: Layout, seed: int, epoch: int) -> Order:
    if not layout.sources and layout.classes is None:
        return lambda positions: positions
    key = key_of(seed, epoch)
    listing = list_epoch(layout, layout.source_edges, seed, epoch)
    edges = edges_of(listing.counts)

    def order(positions: Ints) -> Ints:
        entry = range_of(edges, positions)
        offsets = positions - edges[entry]
        # The fractional part of a weight takes other samples each epoch.
        cut_short = np.flatnonzero((listing.counts < listing.sizes)[entry])
        if len(cut_short):
            some = entry[cut_short]
            keys = keys_of(key_of(key, frozen.ROWS_IN_BLOCK), some)
            offsets[cut_short] = frozen.permute(offsets[cut_short], listing.sizes[some], keys)
        places = listing.firsts[entry] + offsets
        return places if listing.drawn is None else listing.drawn(places)

    return order


def _block_order(layout: Layout, listing: EpochSamples, lanes: int, key: int) -> Order:
    """Shuffled blocks form a stream that is read in lanes, so that only a few are in memory at a time."""
    length = epoch_length(layout)
    entries = np.arange(len(listing.counts))
    # Each lane draws from one stretch of the data, so that a batch spans it all even if it is sorted.
    strata = edges_of(listing.counts)[:-1] * lanes // length
    stratum_keys = keys_of(key_of(key, frozen.STRATUM_ORDER), strata)
    entries = np.lexsort((keys_of(key_of(key, frozen.BLOCK_ORDER), entries), stratum_keys))
    starts = edges_of(listing.counts[entries])[:-1]
    keys = keys_of(key_of(key, frozen.ROWS_IN_BLOCK), entries).view(np.int64)
    stream = np.column_stack([starts, listing.firsts[entries], listing.sizes[entries], keys])
    shift = key_of(key, frozen.STREAM_SHIFT) % length  # so that `drop_last` drops all rows equally often
    places = _shuffled(stream, length, lanes, shift)
    drawn = listing.drawn
    return places if drawn is None else lambda positions: drawn(places(positions))
