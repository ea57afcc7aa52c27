"""The order of one epoch: a function from positions to samples, with random access and no state."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from batchloom.kernel.order import permute, shuffled_places
from batchloom.ranges import Ints, ceil_div, distinct, edges_of, ints, range_of
from batchloom.sampling import frozen
from batchloom.sampling.blocks import Blocks, Shuffle
from batchloom.sampling.epoch_samples import EpochSamples, epoch_length, list_epoch
from batchloom.sampling.hashing import key_of, keys_of
from batchloom.sampling.layout import Layout

Order = Callable[[Ints], Ints]
_SortKeys = tuple[np.ndarray, np.ndarray]  # of the listed blocks: within a stratum, and of the stratum


def stored_order(positions: Ints) -> Ints:
    """The samples as the dataset numbers them."""
    return positions


def training_order(layout: Layout, blocks: Blocks, shuffle: Shuffle, seed: int, epoch: int) -> Order:
    """The order of one training epoch, with its weights and its shuffle."""
    if shuffle.kind == "blocks":
        return _block_order(layout, blocks, shuffle, seed, epoch)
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
    repeats = samples.repeats.repeat(samples.part_sizes)  # a source is one block, so its repeats follow each other
    edges = edges_of(samples.counts * repeats)
    is_partial = samples.counts < samples.sizes
    keys = keys_of(entry_key, edges_of(repeats)[:-1]).view(np.int64)
    partial_blocks = np.column_stack([edges[:-1], samples.firsts, samples.sizes, keys])[is_partial]

    def places_at(positions: Ints) -> Ints:
        entries = range_of(edges, positions)
        places = samples.firsts[entries] + (positions - edges[entries]) % samples.counts[entries]
        # The fractional part of a weight takes other samples each epoch.
        in_partial = np.flatnonzero(is_partial[entries])
        if len(in_partial):
            places[in_partial] = shuffled_places(partial_blocks, edges[-1], 1, 0, positions[in_partial])
        return places

    return _chained(places_at, samples.samples_at)


def _block_order(layout: Layout, blocks: Blocks, shuffle: Shuffle, seed: int, epoch: int) -> Order:
    """Shuffled blocks form a stream that is read in lanes, so that only a few are in memory at a time."""
    if blocks.samples_at is not None and layout.classes is not None:  # blocks of patches number the samples anew
        renumbered = blocks.samples_at(np.arange(len(layout)))
        layout = replace(layout, classes=layout.classes[renumbered])
    key = key_of(seed, epoch)
    length = epoch_length(layout)
    samples = list_epoch(layout, blocks.edges, seed, epoch)
    stream = _block_stream(samples, length, shuffle, key)
    shift = key_of(key, frozen.STREAM_SHIFT) % length  # so that `drop_last` drops all rows equally often
    if shuffle.sweeps:  # a lane stays in its stretch from epoch to epoch, since only there can its rank seek
        shift %= ceil_div(length, shuffle.lanes)
    places_at: Order = partial(shuffled_places, stream, length, shuffle.lanes, shift)
    # Sweeps are in file order, so neighbouring lanes would hold alike samples. Those of a braid stay far apart.
    if shuffle.braids and not shuffle.sweeps:
        places_at = _braided(stream, length, shuffle, shift)
    return _chained(_chained(places_at, samples.samples_at), blocks.samples_at)


def _braided(stream: Ints, length: int, shuffle: Shuffle, shift: int) -> Order:
    """The stream is cut into braids, and each of those into its lanes."""
    braid_starts = frozen.in_lanes(np.arange(shuffle.braids), length, shuffle.braids)
    stream = _split_blocks(stream, length, (braid_starts + shift) % length)
    in_braids = partial(frozen.in_braids, length=length, braids=shuffle.braids, lanes=shuffle.lanes)
    return _chained(in_braids, partial(shuffled_places, stream, length, shuffle.braids, shift))


def _split_blocks(stream: Ints, length: int, cuts: Ints) -> Ints:
    """Make two blocks of each that is cut, so that the ranks on its two sides need other chunks of it."""
    starts, firsts, sizes, keys = stream.T
    is_whole = np.diff(starts, append=length) == sizes  # unlike the block that ends a fraction of a weight
    new_starts = distinct(np.concatenate([starts, cuts[is_whole[range_of(starts, cuts)]]]))
    old = range_of(starts, new_starts)
    new_sizes = np.where(is_whole[old], np.diff(new_starts, append=length), sizes[old])
    return np.column_stack([new_starts, firsts[old] + new_starts - starts[old], new_sizes, keys[old]])


def _block_stream(samples: EpochSamples, length: int, shuffle: Shuffle, key: int) -> Ints:
    """The blocks in this epoch's order, as the table that `shuffled_places` takes."""
    listed = samples.with_repeats()
    sort_keys = _sweep_keys if shuffle.sweeps else _block_keys
    numbers = np.lexsort(sort_keys(samples, listed, length, shuffle, key))
    entries = listed[numbers]
    del listed  # there may be millions

    starts = edges_of(samples.counts[entries])[:-1]
    row_keys = keys_of(key_of(key, frozen.ROWS_IN_BLOCK), numbers).view(np.int64)
    return np.column_stack([starts, samples.firsts[entries], samples.sizes[entries], row_keys])


def _block_keys(samples: EpochSamples, listed: Ints, length: int, shuffle: Shuffle, key: int) -> _SortKeys:
    """Each lane draws from one stretch of the data, so that a batch spans it all even if it is sorted."""
    strata = edges_of(samples.counts[listed])[:-1] * shuffle.lanes // length
    block_keys = keys_of(key_of(key, frozen.BLOCK_ORDER), np.arange(len(listed)))
    return block_keys, keys_of(key_of(key, frozen.STRATUM_ORDER), strata)


def _sweep_keys(samples: EpochSamples, listed: Ints, length: int, shuffle: Shuffle, key: int) -> _SortKeys:
    """Likewise, but the stretches stay in file order, and so do the blocks of a sweep, which share a key."""
    # A block's repeats fall to one lane, or several lanes would read the same rows side by side.
    places = edges_of(samples.counts * samples.repeats.repeat(samples.part_sizes))[listed]
    strata = places * shuffle.lanes // length

    # Sweeps begin anywhere, or the lanes would keep in step through files that are each sorted.
    lane_length = ceil_div(length, shuffle.lanes)
    cut_lanes = np.arange(shuffle.lanes).repeat(ceil_div(shuffle.sweeps, shuffle.lanes) - 1)
    cut_keys = keys_of(key_of(key, frozen.STRATUM_ORDER), np.arange(len(cut_lanes)))
    cuts = cut_lanes * length // shuffle.lanes + ints(cut_keys % np.uint64(lane_length))
    sweeps = strata + np.searchsorted(np.sort(cuts), places)
    return keys_of(key_of(key, frozen.BLOCK_ORDER), sweeps), strata
