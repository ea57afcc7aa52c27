"""The Makefile's installs, with a stand-in for Python that only notes its calls."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

STAND_IN = """#!/bin/sh
case "$1 $2" in
  "-m venv") mkdir -p .venv/bin; cp "$0" .venv/bin/python; echo "venv NAME" >> calls ;;
  "-m pip") echo "$*" >> calls; case "$*" in *absent*) exit 1 ;; esac ;;
  -c*) echo NAME ;;
esac
"""

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


@pytest.fixture
def make(tmp_path):
    """A function that runs `make train`, and returns its output and the calls that it made."""
    shutil.copy(Path(__file__).parents[2] / "Makefile", tmp_path)
    (tmp_path / "pyproject.toml").touch()
    for name, version in {"python3": "old", "same": "old", "newer": "new"}.items():
        (tmp_path / name).write_text(STAND_IN.replace("NAME", version))
        (tmp_path / name).chmod(0o755)

    def make(*variables):
        (tmp_path / "calls").write_text("")
        path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        done = subprocess.run(["make", "train", *variables], cwd=tmp_path, env=path, capture_output=True, text=True)
        return done.stdout, (tmp_path / "calls").read_text()

    return make


def test_it_says_that_it_installs_and_does_so_once(make):
    output, calls = make()
    assert "Installing torch" in output
    assert "venv old" in calls
    assert calls.count("--progress-bar=off") == calls.count("pip install") == 2
    assert make()[1] == ""


def test_another_torch_is_installed_and_kept(make):
    make()
    _, calls = make("TORCH=torch==9")
    assert "torch==9" in calls
    assert "venv" not in calls
    assert make("TORCH=torch==9")[1] == make()[1] == ""

    make("TORCH=absent")
    assert "torch==9" in make()[1]


def test_only_another_python_that_exists_replaces_the_environment(make):
    make("TORCH=torch==9")
    assert "venv" not in make("PYTHON=same")[1]
    assert make("PYTHON=absent")[1] == make()[1] == ""

    _, calls = make("PYTHON=newer")
    assert "venv new" in calls
    assert "torch==9" in calls


def test_an_environment_of_the_users_own_keeps_its_torch_and_is_never_replaced(make, tmp_path):
    (tmp_path / ".venv/lib/python3.12/site-packages/torch").mkdir(parents=True)
    (tmp_path / ".venv/bin").mkdir()
    shutil.copy(tmp_path / "python3", tmp_path / ".venv/bin/python")
    _, calls = make()
    assert "--progress-bar=off torch\n" in calls
    assert "venv" not in calls
    assert make("PYTHON=newer")[1] == ""
    assert (tmp_path / ".venv/lib").exists()
