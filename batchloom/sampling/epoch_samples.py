"""Which samples an epoch holds and how often, before any shuffling."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from batchloom.kernel.order import permute
from batchloom.ranges import Ints, distinct, edges_of, ints, spread
from batchloom.sampling import frozen
from batchloom.sampling.hashing import key_of, keys_of
from batchloom.sampling.layout import Layout
from batchloom.sampling.runs import Runs
from batchloom.sizes import format_bytes

_LISTED_BLOCK_BYTES = 112  # at the peak, while a block shuffle sorts its table
_REPEATS_ALWAYS_ALLOWED = 2**19  # blocks, whatever the limit


class _Part(NamedTuple):
    firsts: Ints
    sizes: Ints
    counts: Ints
    repeats: int = 1


@dataclass(frozen=True, eq=False)
class EpochSamples:
    """Entry i gives `counts[i]` of the `sizes[i]` places from `firsts[i]`.

    The entries come in parts: `part_sizes[j]` of them, `repeats[j]` times over. A place is a sample, unless there is a
    `samples_at` to turn it into one.
    """

    firsts: Ints
    sizes: Ints
    counts: Ints
    part_sizes: Ints
    repeats: Ints
    samples_at: Callable[[Ints], Ints] | None = None

    @classmethod
    def of(cls, parts: list[_Part], samples_at: Callable[[Ints], Ints] | None = None) -> "EpochSamples":
        firsts, sizes, counts, repeats = zip(*parts, strict=True)
        part_sizes = ints([len(part.firsts) for part in parts])
        return cls(
            np.concatenate(firsts), np.concatenate(sizes), np.concatenate(counts), part_sizes, ints(repeats), samples_at
        )

    def with_repeats(self) -> Ints:
        """The entries in order, each as often as it comes."""
        part_starts = edges_of(self.part_sizes)[:-1]
        return spread(part_starts.repeat(self.repeats), self.part_sizes.repeat(self.repeats))


def epoch_length(layout: Layout) -> int:
    return sum(_source_quotas(layout)) if layout.sources else len(layout)


def check_repeats(layout: Layout, edges: Ints, limit: int) -> None:
    """A block shuffle lists each block as often as an epoch has it. Refuse repeats whose list would not fit."""
    if not layout.sources or layout.classes is not None:
        return
    block_counts = np.diff(np.searchsorted(edges, layout.source_edges)).tolist()
    sources = zip(layout.sources, _source_quotas(layout), block_counts, strict=True)
    repeated = sum(blocks * max(0, quota // samples - 1) for (samples, _), quota, blocks in sources if samples)
    if repeated <= max(_REPEATS_ALWAYS_ALLOWED, limit // _LISTED_BLOCK_BYTES):
        return
    option = "`epoch_samples`" if layout.by_share else "the sources' `weight`"
    raise ValueError(
        f"An epoch of {epoch_length(layout):,} samples repeats {repeated:,} blocks, and a block shuffle cannot list "
        f"them within memory_limit={format_bytes(limit)}. Lower {option} and train for more epochs, or set "
        f"memory_limit={format_bytes(repeated * _LISTED_BLOCK_BYTES)} or more."
    )


def _source_quotas(layout: Layout) -> list[int]:
    """The samples that each epoch takes from each source with a weight or a share."""
    if not layout.by_share:
        return [frozen.weighted_count(count, weight) for count, weight in layout.sources]
    total = layout.epoch_samples or len(layout)
    counts = whole_quotas(layout.weights, total)
    for index, (samples, share) in enumerate(layout.sources):
        source = f"Source {index + 1} of {len(counts)} has share={share:g}"
        if share and not samples:
            raise ValueError(f"{source} but no sample to train on. Check its files and the splits, or leave it out.")
        if share and not counts[index]:
            raise ValueError(f"{source}, which is no sample in an epoch of {total}. Raise it, or `epoch_samples`.")
    return counts


def list_epoch(layout: Layout, edges: Ints, seed: int, epoch: int) -> EpochSamples:
    """List the blocks between `edges`, none of which spans two sources."""
    if layout.classes is not None:
        return _by_class(layout.classes, edges, key_of(seed, epoch))
    if layout.by_share:
        return _by_share(layout, distinct(edges), seed, epoch)
    return _by_weight(layout, edges, key_of(seed, epoch))


def _by_weight(layout: Layout, edges: Ints, key: int) -> EpochSamples:
    """Each source whole as often as its weight says, then some of its blocks for the fraction that is left."""
    sizes = np.diff(edges)
    first_blocks = np.searchsorted(edges, layout.source_edges)
    parts = []
    for source, weight in enumerate(layout.weights):
        blocks = np.arange(first_blocks[source], first_blocks[source + 1])
        samples = int(sizes[blocks].sum())
        if not samples:
            continue
        repeats, rest = divmod(frozen.weighted_count(samples, weight), samples)
        parts.append(_Part(edges[blocks], sizes[blocks], sizes[blocks], repeats))
        if rest:
            taken = _partial_counts(blocks, sizes[blocks], rest, key_of(key, frozen.PARTIAL_WEIGHT, source))
            chosen = blocks[taken > 0]
            parts.append(_Part(edges[chosen], sizes[chosen], taken[taken > 0]))
    return EpochSamples.of(parts)


def _whole_blocks(edges: Ints, repeats: int = 1) -> _Part:
    sizes = np.diff(edges)
    return _Part(edges[:-1], sizes, sizes, repeats)


def _partial_counts(blocks: Ints, sizes: Ints, total: int, key: int) -> Ints:
    """How many of `total` samples each block gives: whole blocks in a hashed order, the last one cut."""
    order = np.argsort(keys_of(key, blocks), kind="stable")
    taken_before = edges_of(sizes[order])[:-1]
    counts = np.empty_like(sizes)
    counts[order] = np.clip(total - taken_before, 0, sizes[order])
    return counts


def _by_share(layout: Layout, edges: Ints, seed: int, epoch: int) -> EpochSamples:
    """Each source whole as often as fits its quota, then the samples whose turn it is, at places after all samples."""
    first_blocks = np.searchsorted(edges, layout.source_edges)
    places = [Runs([0], [len(layout)])]
    next_place = len(layout)
    parts = []
    for source, quota in enumerate(_source_quotas(layout)):
        if not quota:
            continue
        block_edges = edges[first_blocks[source] : first_blocks[source + 1] + 1]
        samples = int(block_edges[-1] - block_edges[0])
        parts.append(_whole_blocks(block_edges, repeats=quota // samples))

        turn_in_source = turn_of(samples, quota, epoch, key_of(seed, "shares", source))
        turn = Runs(block_edges[0] + turn_in_source.firsts, turn_in_source.counts)
        turn_edges = distinct(turn.below(block_edges))
        parts.append(_whole_blocks(next_place + turn_edges))
        places.append(turn)
        next_place += len(turn)
    return EpochSamples.of(parts, Runs.joined(places).at)


def _by_class(classes: Ints, edges: Ints, key: int) -> EpochSamples:
    drawn = _balanced(classes, key)
    place_edges = ints(np.searchsorted(drawn, edges))
    return EpochSamples.of([_whole_blocks(place_edges)], drawn.__getitem__)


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

    # The classes share the epoch equally, and a seeded few get one sample more.
    quotas = np.zeros_like(sizes)
    quotas[present] = total // len(present)
    class_order = np.argsort(keys_of(key_of(key, frozen.CLASS_QUOTAS), present), kind="stable")
    quotas[present[class_order[: total % len(present)]]] += 1

    # So do the samples of a class share its quota.
    sample_keys = keys_of(key_of(key, frozen.ROWS_IN_CLASS), np.arange(total))
    sample_order = np.lexsort((sample_keys, classes))
    rank_in_class = np.empty(total, np.int64)
    rank_in_class[sample_order] = spread(np.zeros_like(sizes), sizes)
    repeats, rest = np.divmod(quotas, np.maximum(1, sizes))
    counts = repeats[classes]
    counts[rank_in_class < rest[classes]] += 1
    return np.repeat(np.arange(total), counts)


def whole_quotas(shares: Sequence[float], total: int) -> list[int]:
    """Whole numbers that sum to `total`. The largest remainders are rounded up, and of equal ones the first."""
    exact = [Fraction(repr(share)) for share in shares]  # 0.3 as it was written, not as it is stored
    scale = total / sum(exact)
    counts = [math.floor(share * scale) for share in exact]
    by_remainder = sorted(range(len(exact)), key=lambda source: counts[source] - exact[source] * scale)
    for source in by_remainder[: total - sum(counts)]:
        counts[source] += 1
    return counts


def turn_of(samples: int, quota: int, epoch: int, key: int) -> Runs:
    """The samples of a source that this epoch uses once more than the others.

    They stand in a ring, in an order that follows from `key`, and each epoch goes on where the last one stopped. So
    none is used again before all have been. The ring is of short runs of neighbours, which share chunks.

        5 samples in the ring 3 0 4 1 2, quota 2:  epoch 0: 3 0   epoch 1: 4 1   epoch 2: 2 3
    """
    count = min(samples, frozen.RUNS_IN_A_RING)
    edges = ints([run * samples // count for run in range(count + 1)])
    order = permute(np.arange(count), count, key)
    ring_starts = np.empty(count, np.int64)
    ring_starts[order] = edges_of(np.diff(edges)[order])[:-1]
    start = epoch * quota % samples
    stop = start + quota % samples

    def below(place: int) -> Ints:
        """For each run, its first sample that is not before this place in the ring."""
        return np.clip(edges[:-1] + place - ring_starts, edges[:-1], edges[1:])

    # In each run: what the turn takes after it has wrapped around, then what it takes before.
    firsts = np.column_stack([edges[:-1], below(start)]).ravel()
    stops = np.column_stack([below(stop - samples), below(stop)]).ravel()
    return Runs(firsts, stops - firsts)
