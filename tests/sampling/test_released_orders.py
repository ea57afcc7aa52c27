"""Seeded orders and splits are those of the release, and its saved states resume."""

import json

import natsort
import numpy as np
import pytest
from support import FIXTURES
from support.released_orders import CASES, observe

from batchloom.sampling.frozen import naturally_sorted
from batchloom.sampling.hashing import digest
from batchloom.sampling.runs import Runs

RELEASED = json.loads((FIXTURES / "released-orders.json").read_text())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_the_order_is_the_released_one(tmp_path, engine, case):
    assert observe(case, tmp_path, RELEASED[case]["state"]) == RELEASED[case]


def test_names_are_sorted_as_natsort_did_in_the_release():
    rng = np.random.default_rng(0)
    for letters in ("ab01 9._-/", "aé\u0301e01²①٣½Z\0"):
        names = ["".join(letters[at] for at in rng.integers(len(letters), size=rng.integers(6))) for _ in range(3000)]
        assert naturally_sorted(names) == natsort.natsorted(sorted(names))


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
