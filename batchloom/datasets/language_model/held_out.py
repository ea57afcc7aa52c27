"""The fractions of a corpus that a DataModule holds out."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from batchloom.ranges import Ints
from batchloom.sampling.layout import Layout
from batchloom.sampling.runs import Runs
from batchloom.sampling.splits import SplitUnits, hold_out

Stretches = tuple[Ints, Ints]  # starts and stops


class HeldOut(NamedTuple):
    fractions: Mapping[str, float]
    seed: int  # chooses the files, and which examples share a pack
    by_file: bool


def held_files(file_edges: Ints, held_out: HeldOut) -> dict[str, Stretches]:
    """Whole files for each fraction and for "train", in the unit of `file_edges`."""
    edges = np.unique(file_edges)
    files = np.arange(len(edges))
    parts = hold_out(Layout(Runs([0], [files[-1]])), held_out.fractions, held_out.seed, SplitUnits(files, files[:-1]))
    return {split: (edges[runs.firsts], edges[runs.stops]) for split, runs in parts.items()}
