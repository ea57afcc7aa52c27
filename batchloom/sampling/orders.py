"""The order of one epoch: a function from positions to samples, with random access and no state."""

from collections.abc import Callable

import numpy as np

from batchloom.ranges import Ints, edges_of, range_of
from batchloom.sampling.blocks import Blocks, Shuffle
from batchloom.sampling.hashing import key_of, keys_of, permute
from batchloom.sampling.layout import Layout
from batchloom.sampling.listing import epoch_length, list_epoch

Order = Callable[[Ints], Ints]


def training_order(layout: Layout, blocks: Blocks, shuffle: Shuffle, seed: int, epoch: int) -> Order:
    key = key_of(seed, epoch)
    if shuffle.kind == "blocks":
        return _block_order(layout, blocks.edges, shuffle.lanes, key)
    listed, length = _listed_order(layout, key), epoch_length(layout)
    return listed if shuffle.kind == "none" else lambda positions: listed(permute(positions, length, key))


def lane_order(length: int, lanes: int) -> Order:
    """Cut a stream into equal lanes and take one from each in turn.

    10 in 3 lanes: 0 1 2 3 | 4 5 6 | 7 8 9  ->  0 4 7  1 5 8  2 6 9  3
    """
    shortest, longer = divmod(length, lanes)

    def order(positions: Ints) -> Ints:
        step, lane = np.divmod(positions, lanes)
        return lane * shortest + np.minimum(lane, longer) + step

    return order


def _listed_order(layout: Layout, key: int) -> Order:
    if not layout.sources and layout.classes is None:
        return lambda positions: positions
    listing = list_epoch(layout, layout.source_edges, key)
    edges = edges_of(listing.counts)

    def order(positions: Ints) -> Ints:
        entry = range_of(edges, positions)
        offsets = positions - edges[entry]
        # The fractional part of a weight takes other samples each epoch.
        partial = np.flatnonzero((listing.counts < listing.sizes)[entry])
        if len(partial):
            some = entry[partial]
            offsets[partial] = permute(offsets[partial], listing.sizes[some], keys_of(key_of(key, 4), some))
        places = listing.firsts[entry] + offsets
        return places if listing.drawn is None else listing.drawn[places]

    return order


def _block_order(layout: Layout, block_edges: Ints, lanes: int, key: int) -> Order:
    """Shuffled blocks form a stream that is read in lanes, so that only a few are in memory at a time."""
    listing, length = list_epoch(layout, block_edges, key), epoch_length(layout)
    entries = np.arange(len(listing.counts))
    # Each lane draws from one stretch of the data, so that a batch spans it all even if it is sorted.
    strata = edges_of(listing.counts)[:-1] * lanes // length
    entries = entries[np.lexsort((keys_of(key_of(key, 2), entries), keys_of(key_of(key, 1), strata)))]
    edges, firsts, sizes = edges_of(listing.counts[entries]), listing.firsts[entries], listing.sizes[entries]
    keys = keys_of(key_of(key, 4), entries)
    in_lanes = lane_order(length, lanes)
    shift = key_of(key, 3) % length  # so that `drop_last` drops all rows equally often

    def order(positions: Ints) -> Ints:
        offsets = (in_lanes(positions) + shift) % length
        block = range_of(edges, offsets)
        places = firsts[block] + permute(offsets - edges[block], sizes[block], keys[block])
        return places if listing.drawn is None else listing.drawn[places]

    return order
