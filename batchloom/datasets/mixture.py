"""How often training draws from each part of a source: by `weight`, or by `share`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from batchloom.datasets.sources import Source, weighted_ends
from batchloom.ranges import Ints, edges_of, ints
from batchloom.sampling.layout import Layout


@dataclass(frozen=True, eq=False)
class SourceMixture:
    """Part i has the source's leaves from `leaf_edges[i]` to `leaf_edges[i + 1]`."""

    leaf_edges: Ints
    amounts: list[float]  # weights, or shares
    by_share: bool

    @property
    def weighted(self) -> bool:
        return self.by_share or any(amount != 1 for amount in self.amounts)

    def applied_to(self, layout: Layout, counts: Ints, epoch_samples: int | None = None) -> Layout:
        """`counts` are the samples in each part."""
        if self.weighted:
            sources = tuple(zip(counts.tolist(), self.amounts, strict=True))
            layout = replace(layout, sources=sources, by_share=self.by_share)
        return layout.with_epoch_samples(epoch_samples)


def mixture_of(source: Source) -> SourceMixture:
    leaves = list(source.leaves())
    if not _has_shares(source):
        ends = weighted_ends(leaves)
        return SourceMixture(ints([-1, *ends]) + 1, [leaves[end].weight for end in ends], by_share=False)
    for leaf in leaves:
        if leaf.weight != 1:
            raise ValueError(f"{leaf}: it has a `weight`, but sources here have a `share`. Use one of the two for all.")
    parts = list(_parts(source))
    leaf_edges = edges_of([len(list(part.leaves())) for part, _ in parts])
    return SourceMixture(leaf_edges, [share for _, share in parts], by_share=True)


def _has_shares(source: Source) -> bool:
    return source.share is not None or any(map(_has_shares, source.children))


def _parts(source: Source) -> Iterator[tuple[Source, float]]:
    """All the files under a share are one part, unless shares further down divide it."""
    if not any(map(_has_shares, source.children)):
        if source.share is None:
            raise ValueError(f"{source}: it has no `share`, but other sources have. Give one to all sources or none.")
        yield source, source.share
        return
    inner = [part for child in source.children for part in _parts(child)]
    total = sum(share for _, share in inner)
    if not total and source.share != 0:
        raise ValueError(f"{source}: every source here has share 0. Give at least one a positive `share`.")
    scale = 1.0 if source.share is None else source.share / (total or 1)
    yield from ((part, share * scale) for part, share in inner)
