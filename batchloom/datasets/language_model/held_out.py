"""The fractions of a corpus that a DataModule holds out for validation and testing."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from batchloom.ranges import Ints
from batchloom.sampling.layout import Layout
from batchloom.sampling.runs import Runs
from batchloom.sampling.splits import SplitUnits, hold_out


class HeldOut(NamedTuple):
    """How to divide a training corpus."""

    fractions: Mapping[str, float]  # by split. It is empty if nothing is held out
    seed: int  # chooses the files, and which examples share a pack
    by_file: bool  # whether whole files are held out, rather than the tail


class SplitRanges(NamedTuple):
    """The ranges of tokens, or of examples, that belong to one split."""

    starts: Ints
    stops: Ints


def split_by_file(file_edges: Ints, held_out: HeldOut) -> dict[str, SplitRanges]:
    """Whole files for each fraction and for "train", in the unit of `file_edges`. Empty files do not count."""
    edges = np.unique(file_edges)
    file_count = len(edges) - 1
    # Divide a dataset that has one sample for each file.
    layout = Layout(Runs([0], [file_count]))
    units = SplitUnits(np.arange(file_count + 1), np.arange(file_count))
    files_by_split = hold_out(layout, held_out.fractions, held_out.seed, units)
    return {split: SplitRanges(edges[files.firsts], edges[files.stops]) for split, files in files_by_split.items()}
