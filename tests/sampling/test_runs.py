"""`Runs` against the rows that they stand for."""

import numpy as np
import pytest

from batchloom.sampling.hashing import digest
from batchloom.sampling.runs import Runs


@pytest.mark.parametrize("seed", range(40))
def test_stepped_runs_stand_for_their_rows_one_by_one(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 9, 5)
    steps = rng.integers(1, 4, 5)
    firsts = np.cumsum([0, *((counts - 1) * steps + rng.integers(1, 3, 5))[:-1]])
    rows = np.concatenate(
        [first + step * np.arange(count) for first, count, step in zip(firsts, counts, steps, strict=True)]
    )
    stepped = Runs(firsts, counts, steps=steps).merged()
    spelt_out = Runs.of(rows)
    places = Runs.of(np.flatnonzero(rng.random(len(rows)) < 0.7))
    for ours, theirs in [(stepped, spelt_out), (stepped.select(places), spelt_out.select(places))]:
        assert ours.values().tolist() == theirs.values().tolist()
        assert ours.below(np.arange(-1, 130)).tolist() == theirs.below(np.arange(-1, 130)).tolist()
        assert digest(*ours.for_digest()) == digest(theirs.firsts, theirs.counts)
        assert ours.without_steps().counts.tolist() == theirs.counts.tolist()
