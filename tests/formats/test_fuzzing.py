"""Damaged input ends in right data or a `DataError`: never another exception, a crash, a hang or a huge allocation."""

import json

import pytest
from support import ROOT
from support.processes import run_python

PARSERS = ("zip", "npy_header", "chunk", "list")
READ = {f"fuzz_{parser} read" for parser in PARSERS}
REFUSED = {f"fuzz_{parser} refused" for parser in PARSERS}


def outcomes_of(folder, rounds):
    done = run_python(ROOT / "tests" / "support" / "file_fuzzing.py", folder, rounds)
    return set(json.loads(done.stdout))


def test_parsers_survive_seeded_damage(tmp_path):
    assert outcomes_of(tmp_path, rounds=80) - READ == REFUSED


@pytest.mark.slow
def test_more_rounds_also_find_damage_that_does_no_harm(tmp_path):
    assert outcomes_of(tmp_path, rounds=600) == READ | REFUSED
