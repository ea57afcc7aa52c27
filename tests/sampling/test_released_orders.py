"""Seeded orders and splits are those of the release, and its saved states resume."""

import json

import natsort
import numpy as np
import pytest
from support import FIXTURES
from support.released_orders import CASES, observe

from batchloom.sampling.frozen import naturally_sorted

RELEASED = json.loads((FIXTURES / "released-orders.json").read_text())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_the_order_is_the_released_one(tmp_path, case):
    assert observe(case, tmp_path, RELEASED[case]["state"]) == RELEASED[case]


def test_names_are_sorted_as_natsort_did_in_the_release():
    rng = np.random.default_rng(0)
    for letters in ("ab01 9._-/", "aé\u0301e01²①٣½Z\0"):
        names = ["".join(letters[at] for at in rng.integers(len(letters), size=rng.integers(6))) for _ in range(3000)]
        assert naturally_sorted(names) == natsort.natsorted(sorted(names))
