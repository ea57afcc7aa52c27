"""Which samples an epoch holds and how often, before any shuffling."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from batchloom.ranges import Ints, distinct, edges_of, ints
from batchloom.sampling import frozen, shares
from batchloom.sampling.hashing import key_of, keys_of
from batchloom.sampling.layout import Layout
from batchloom.sampling.runs import Runs


@dataclass(frozen=True, eq=False)
class EpochSamples:
    """Entry i gives `counts[i]` of the `sizes[i]` places from `firsts[i]`.

    A place is a sample, or where `drawn` is given, what that turns into one.
    """

    firsts: Ints
    sizes: Ints
    counts: Ints
    drawn: Callable[[Ints], Ints] | None = None


def epoch_length(layout: Layout) -> int:
    if layout.by_share:
        return sum(source_quotas(layout))
    return (
        sum(frozen.weighted_count(count, weight) for count, weight in layout.sources) if layout.sources else len(layout)
    )


def source_quotas(layout: Layout) -> list[int]:
    """The samples that each epoch takes from each source with a share."""
    total = layout.epoch_samples or len(layout)
    counts = shares.quotas(layout.weights, total)
    for number, ((samples, share), count) in enumerate(zip(layout.sources, counts, strict=True), 1):
        source = f"Source {number} of {len(counts)} has share={share:g}"
        if share and not samples:
            raise ValueError(f"{source} but no sample to train on. Check its files and the splits, or leave it out.")
        if share and not count:
            raise ValueError(f"{source}, which is no sample in an epoch of {total}. Raise it, or `epoch_samples`.")
    return counts


def list_epoch(layout: Layout, edges: Ints, seed: int, epoch: int) -> EpochSamples:
    """List the blocks between `edges`, none of which spans two sources."""
    key = key_of(seed, epoch)
    if layout.classes is not None:
        drawn = _balanced(layout.classes, key)
        edges = ints(np.searchsorted(drawn, edges))
        return EpochSamples(edges[:-1], np.diff(edges), np.diff(edges), drawn.__getitem__)
    if layout.by_share:
        return _by_share(layout, distinct(edges), seed, epoch)
    sizes, chosen, counts = np.diff(edges), [], []
    bounds = np.searchsorted(edges, layout.source_edges)
    for source, weight in enumerate(layout.weights):
        blocks = np.arange(bounds[source], bounds[source + 1])
        if not (samples := int(sizes[blocks].sum())):
            continue
        repeats, rest = divmod(frozen.weighted_count(samples, weight), samples)
        chosen.append(np.tile(blocks, repeats))
        counts.append(sizes[chosen[-1]])
        if rest:  # whole blocks in this epoch's hashed order, the last one cut
            blocks = blocks[np.argsort(keys_of(key_of(key, frozen.PARTIAL_WEIGHT, source), blocks), kind="stable")]
            taken = np.clip(rest - edges_of(sizes[blocks])[:-1], 0, sizes[blocks])
            back = np.argsort(blocks[taken > 0])
            chosen.append(blocks[taken > 0][back])
            counts.append(taken[taken > 0][back])
    listed = np.concatenate(chosen)
    return EpochSamples(edges[listed], sizes[listed], np.concatenate(counts))


def _by_share(layout: Layout, edges: Ints, seed: int, epoch: int) -> EpochSamples:
    """Each source whole as often as fits its quota, then the samples whose turn it is, at places after all samples."""
    places = [Runs([0], [len(layout)])]
    next_place = len(layout)
    firsts = []
    sizes = []
    bounds = np.searchsorted(edges, layout.source_edges)
    for source, quota in enumerate(source_quotas(layout)):
        if not quota:
            continue
        own = edges[bounds[source] : bounds[source + 1] + 1]
        samples = int(own[-1] - own[0])
        turn = shares.turn_of(samples, quota, epoch, key_of(seed, "shares", source))
        turn = Runs(own[0] + turn.firsts, turn.counts)
        turn_edges = distinct(turn.below(own))
        firsts += [np.tile(own[:-1], quota // samples), next_place + turn_edges[:-1]]
        sizes += [np.tile(np.diff(own), quota // samples), np.diff(turn_edges)]
        places.append(turn)
        next_place += len(turn)
    counts = np.concatenate(sizes)
    return EpochSamples(np.concatenate(firsts), counts, counts, Runs.joined(places).at)


def _balanced(classes: Ints, key: int) -> Ints:
    """As many samples as there are, in order, with every class and each sample in it drawn evenly.

    A sample of class -1 has none, and is not drawn.
    """
    total = len(classes)
    classless = classes < 0
    spare_class = int(classes.max()) + 1
    classes = np.where(classless, spare_class, classes)
    sizes = np.bincount(classes)
    present = np.flatnonzero(sizes if classless.all() else sizes[:spare_class])
    quotas = np.zeros_like(sizes)
    quotas[present] = total // len(present)
    turns = np.argsort(keys_of(key_of(key, frozen.CLASS_QUOTAS), present), kind="stable")
    quotas[present[turns[: total % len(present)]]] += 1
    order = np.lexsort((keys_of(key_of(key, frozen.ROWS_IN_CLASS), np.arange(total)), classes))
    place_in_class = np.empty(total, np.int64)
    place_in_class[order] = np.arange(total) - np.repeat(edges_of(sizes)[:-1], sizes)
    repeats, rest = np.divmod(quotas, np.maximum(1, sizes))
    return np.repeat(np.arange(total), repeats[classes] + (place_in_class < rest[classes]))
