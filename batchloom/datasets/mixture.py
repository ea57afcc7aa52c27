"""How often training draws from each part of a source: by `weight`, or by `share`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from batchloom.datasets.sources import Source
from batchloom.ranges import Ints, edges_of, ints
from batchloom.sampling.layout import Layout


@dataclass(frozen=True, eq=False)
class SourceMixture:
    """A source divided into parts, each with a weight or each with a share."""

    leaf_edges: Ints  # part i has the source's leaves from `leaf_edges[i]` up to `leaf_edges[i + 1]`
    amounts: list[float]  # the weight or the share of each part
    by_share: bool

    @property
    def weighted(self) -> bool:
        """Whether an epoch may differ from one pass over every sample."""
        return self.by_share or any(amount != 1 for amount in self.amounts)

    def applied_to(self, layout: Layout, counts: Ints, epoch_samples: int | None = None) -> Layout:
        """The layout with this mixture. `counts` has the number of samples in each part."""
        if self.weighted:
            sources = tuple(zip(counts.tolist(), self.amounts, strict=True))
            layout = replace(layout, sources=sources, by_share=self.by_share)
        return layout.with_epoch_samples(epoch_samples)


class _SharedPart(NamedTuple):
    """A source that is drawn from as one, and its share of the whole."""

    source: Source
    share: float


def mixture_of(source: Source) -> SourceMixture:
    """Work out the parts from the `weight` or `share` at every level of the source."""
    leaves = list(source.leaves())
    if not _has_shares(source):
        return _mixture_by_weight(leaves)

    for leaf in leaves:
        if leaf.weight != 1:
            raise ValueError(f"{leaf}: it has a `weight`, but sources here have a `share`. Use one of the two for all.")
    parts = _shared_parts(source)
    leaf_counts = [len(list(part.source.leaves())) for part in parts]
    return SourceMixture(edges_of(leaf_counts), [part.share for part in parts], by_share=True)


def _mixture_by_weight(leaves: Sequence[Source]) -> SourceMixture:
    """Each leaf is a part, except that leaves with one fractional weight are one part together.

    A fractional weight is rounded, so it must count a list of paths as one. A whole one gives the same rows either
    way, and saved orders have each of its paths apart.
    """
    leaf_edges = [0]
    weights = []
    for stop, leaf in enumerate(leaves, start=1):
        next_has_same_weight = stop < len(leaves) and leaves[stop].weight_id == leaf.weight_id
        if leaf.weight.is_integer() or not next_has_same_weight:
            leaf_edges.append(stop)
            weights.append(leaf.weight)
    return SourceMixture(ints(leaf_edges), weights, by_share=False)


def _has_shares(source: Source) -> bool:
    return source.share is not None or any(map(_has_shares, source.children))


def _shared_parts(source: Source) -> list[_SharedPart]:
    """All the files under a share are one part, unless shares further down divide it."""
    if not any(map(_has_shares, source.children)):
        if source.share is None:
            raise ValueError(f"{source}: it has no `share`, but other sources have. Give one to all sources or none.")
        return [_SharedPart(source, source.share)]

    parts = [part for child in source.children for part in _shared_parts(child)]
    total = sum(part.share for part in parts)
    if total == 0 and source.share != 0:
        raise ValueError(f"{source}: every source here has share 0. Give at least one a positive `share`.")
    if source.share is None or total == 0:
        return parts

    scale = source.share / total
    return [_SharedPart(part.source, part.share * scale) for part in parts]
