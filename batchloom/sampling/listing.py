"""Which samples an epoch holds and how often, before any shuffling."""

from dataclasses import dataclass

import numpy as np

from batchloom.ranges import Ints, edges_of, ints
from batchloom.sampling import frozen
from batchloom.sampling.hashing import key_of, keys_of
from batchloom.sampling.layout import Layout


@dataclass(frozen=True, eq=False)
class Listing:
    """Entry i gives `counts[i]` of the `sizes[i]` places from `firsts[i]`.

    A place is a sample, or where `drawn` is given, an index into it.
    """

    firsts: Ints
    sizes: Ints
    counts: Ints
    drawn: Ints | None = None


def epoch_length(layout: Layout) -> int:
    return (
        sum(frozen.weighted_count(count, weight) for count, weight in layout.sources) if layout.sources else len(layout)
    )


def list_epoch(layout: Layout, edges: Ints, key: int) -> Listing:
    """List the blocks between `edges`, none of which spans two sources."""
    if layout.classes is not None:
        drawn = _balanced(layout.classes, key)
        edges = ints(np.searchsorted(drawn, edges))
        return Listing(edges[:-1], np.diff(edges), np.diff(edges), drawn)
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
    return Listing(edges[listed], sizes[listed], np.concatenate(counts))


def _balanced(classes: Ints, key: int) -> Ints:
    """As many samples as there are, in order, with every class and each sample in it drawn evenly."""
    total, sizes = len(classes), np.bincount(classes)
    present = np.flatnonzero(sizes)
    quotas = np.zeros_like(sizes)
    quotas[present] = total // len(present)
    turns = np.argsort(keys_of(key_of(key, frozen.CLASS_QUOTAS), present), kind="stable")
    quotas[present[turns[: total % len(present)]]] += 1
    order = np.lexsort((keys_of(key_of(key, frozen.ROWS_IN_CLASS), np.arange(total)), classes))
    place_in_class = np.empty(total, np.int64)
    place_in_class[order] = np.arange(total) - np.repeat(edges_of(sizes)[:-1], sizes)
    repeats, rest = np.divmod(quotas, np.maximum(1, sizes))
    return np.repeat(np.arange(total), repeats[classes] + (place_in_class < rest[classes]))
