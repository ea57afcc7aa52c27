"""Holding out fractions of the training data."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from batchloom.kernel.order import permute
from batchloom.ranges import Ints, edges_of, ints, range_of
from batchloom.sampling.frozen import held_count, held_runs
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
    held = {}
    rest = Runs([0], [len(layout)])
    total = len(layout) if units is None else int(units.owners.max()) + 1
    units_taken = 0
    # `test` first, so that it stays the same when `val` is changed.
    for name in sorted(fractions):
        count = held_count(fractions[name], total)
        available = len(rest) if units is None else total - units_taken
        if count >= available:
            raise _too_small(fractions, total, by_units=units is not None)
        if units is None:
            held[name] = rest.select(_spread_runs(layout, len(rest), count, key_of(seed, name)))
        else:
            held[name] = _samples_of_units(units, range(units_taken, units_taken + count), seed)
            units_taken += count
        rest = rest.without(*_overlapping(layout, held[name]))
    if not len(rest):
        raise _too_small(fractions, len(layout), by_units=False)
    return held | {"train": rest}


def _samples_of_units(units: SplitUnits, turns: range, seed: int) -> Runs:
    """The samples of the units that have these turns in a seeded order of them all."""
    total = int(units.owners.max()) + 1
    turn = permute(units.owners, total, key_of(seed, "units"))
    chosen = (turns.start <= turn) & (turn < turns.stop)
    return Runs(units.edges[:-1][chosen], np.diff(units.edges)[chosen])


def _too_small(fractions: Mapping[str, float], count: int, by_units: bool) -> ValueError:
    asked = " and ".join(f"{name}={share}" for name, share in fractions.items())
    counted = "groups, files or episodes" if by_units else "samples"
    remedy = "smaller fractions, a source of its own for each split," if by_units else "smaller fractions"
    return ValueError(f"{asked} leaves nothing to train on among {count} {counted}. Use {remedy} or more data.")


def _spread_runs(layout: Layout, total: int, count: int, key: int) -> Runs:
    """`count` of `total` indices: one run at a random spot in each of several equal stretches."""
    runs = held_runs(count, total, layout.reach, layout.samples.stride)
    held = _equal_parts(count, runs)
    left = _equal_parts(total - count, runs)
    stretch_starts = edges_of(held + left)[:-1]
    offsets = keys_of(key, np.arange(runs)) % (left + 1).astype(np.uint64)
    return Runs(stretch_starts + offsets.astype(np.int64), held)


def _equal_parts(total: int, parts: int) -> Ints:
    # In Python's integers, since the products may not fit 64 bits.
    return np.diff(ints([part * total // parts for part in range(parts + 1)]))


def _overlapping(layout: Layout, chosen: Runs) -> tuple[Ints, Ints]:
    """The ranges of samples that share a stored row with those chosen. Other runs of windows share none."""
    samples = layout.samples
    overlap = (layout.reach - 1) // samples.stride
    pieces = chosen.split_at(samples.edges)
    run = range_of(samples.edges, pieces.firsts)
    starts = np.maximum(samples.edges[run], pieces.firsts - overlap)
    stops = np.minimum(samples.edges[run + 1], pieces.stops + overlap)
    return starts, stops
