"""Holding out fractions of the training data."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from batchloom.ranges import Ints, edges_of, ints
from batchloom.sampling.frozen import held_count, held_runs, permute
from batchloom.sampling.hashing import key_of, keys_of
from batchloom.sampling.layout import Layout
from batchloom.sampling.runs import Runs


class SplitUnits(NamedTuple):
    """Groups or files that stay together: the samples from `edges[i]` to `edges[i + 1]` belong to `owners[i]`."""

    edges: Ints
    owners: Ints  # numbered from 0 without gaps


def hold_out(
    layout: Layout, fractions: Mapping[str, float], seed: int, units: SplitUnits | None = None
) -> dict[str, Runs]:
    """Disjoint samples for each named fraction, and the rest under `"train"`."""
    rest, held, taken = Runs([0], [len(layout)]), {}, 0
    total = len(layout) if units is None else int(units.owners.max()) + 1
    # `test` first, so that it stays the same when `val` is changed.
    for name in sorted(fractions):
        count = held_count(fractions[name], total)
        if count >= (len(rest) if units is None else total - taken):
            raise _too_small(fractions, total, units is not None)
        if units is not None:
            turn = permute(units.owners, total, key_of(seed, "units"))
            chosen = (taken <= turn) & (turn < (taken := taken + count))
            held[name] = Runs(units.edges[:-1][chosen], np.diff(units.edges)[chosen])
        else:
            held[name] = rest.select(_spread_runs(layout, len(rest), count, key_of(seed, name)))
        rest = rest.without(*_reach(layout, held[name]))
    if not len(rest):
        raise _too_small(fractions, len(layout), False)
    return held | {"train": rest}


def _too_small(fractions: Mapping[str, float], count: int, grouped: bool) -> ValueError:
    asked = " and ".join(f"{name}={share}" for name, share in fractions.items())
    what, remedy = ("groups or files", "split_by='row'") if grouped else ("samples", "smaller fractions")
    return ValueError(f"{asked} leaves nothing to train on among {count} {what}. Use {remedy} or more data.")


def _spread_runs(layout: Layout, total: int, count: int, key: int) -> Runs:
    """`count` of `total` places: one run at a random spot in each of several equal stretches."""
    runs = held_runs(count, total, layout.span, layout.samples.stride)
    held, kept = (np.diff(ints([at * size // runs for at in range(runs + 1)])) for size in (count, total - count))
    offsets = (keys_of(key, np.arange(runs)) % (kept + 1).astype(np.uint64)).astype(np.int64)
    return Runs(edges_of(held + kept)[:-1] + offsets, held)


def _reach(layout: Layout, chosen: Runs) -> tuple[Ints, Ints]:
    """The ranges of samples that share a stored row with those chosen. Other runs of windows share none."""
    samples = layout.samples
    overlap = (layout.span - 1) // samples.stride
    pieces = chosen.split_at(samples.edges)
    run = np.searchsorted(samples.edges, pieces.firsts, side="right") - 1
    return (
        np.maximum(samples.edges[run], pieces.firsts - overlap),
        np.minimum(samples.edges[run + 1], pieces.stops + overlap),
    )
