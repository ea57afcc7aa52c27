"""Seeded orders and splits are those of the release, and its saved states resume."""

import json

import pytest
from released_orders import CASES, observe
from support import ROOT

RELEASED = json.loads((ROOT / "tests" / "fixtures" / "released-orders.json").read_text())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_the_order_is_the_released_one(tmp_path, case):
    assert observe(case, tmp_path, RELEASED[case]["state"]) == RELEASED[case]
