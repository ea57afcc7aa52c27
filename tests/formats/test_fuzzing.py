"""Damaged input ends in right data or a `DataError`: never another exception, a crash, a hang or a huge allocation."""

import json
import subprocess
import sys

from support import ROOT


def test_parsers_survive_seeded_damage(tmp_path):
    command = [sys.executable, ROOT / "tests" / "support" / "file_fuzzing.py", tmp_path, "600"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    parsers = ("zip", "npy_header", "chunk", "list")
    assert set(json.loads(done.stdout)) == {f"fuzz_{name} {end}" for name in parsers for end in ("read", "refused")}
