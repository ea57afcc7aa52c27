"""The package as others get it: a wheel installed outside the checkout, and a project that uses it."""

import csv
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from support import ROOT


def run(command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def last(name, folder):
    (path,) = folder.rglob("metrics.csv")
    with open(path) as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]][-1]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A new environment with the wheel. It borrows this one's libraries, but not its link to the checkout."""
    folder = tmp_path_factory.mktemp("installed")
    run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], ROOT)
    venv.create(folder, symlinks=True)
    (wheel,) = folder.glob("*.whl")
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    run([*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel], folder)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    found = run([folder / "bin" / "python", "-c", "import batchloom; print(batchloom.__file__)"], folder)
    assert Path(found.strip()).is_relative_to(folder)
    return folder


def test_the_wheel_has_the_data_files_and_nothing_stray(installed):
    (site,) = installed.glob("lib/*/site-packages")
    configs = [path.relative_to(ROOT) for path in (ROOT / "batchloom").rglob("*.yaml")]
    others = ["batchloom/py.typed", "batchloom/demos/digits.h5", "batchloom/demos/digits.LICENSE"]
    assert configs and [name for name in configs + others if not (site / name).is_file()] == []
    assert list(site.glob("batchloom-*.dist-info/licenses/LICENSE"))
    assert {path.name for path in site.iterdir() if "." not in path.name} == {"batchloom", "hydra_plugins"}
    assert not (site / "hydra_plugins" / "__init__.py").exists()


def test_batchloom_train_runs_from_the_wheel(installed, tmp_path):
    run([installed / "bin" / "batchloom", "train", "trainer=cpu", "trainer.max_epochs=3"], tmp_path)
    assert last("val/accuracy", tmp_path) > 0.9


@pytest.mark.parametrize(
    "command",
    ["plain.py", "with_hydra.py datamodule.batch_size=128", "with_cli.py fit --config cli.yaml --data.batch_size 128"],
    ids=["plain", "hydra", "lightning_cli"],
)
def test_the_example_project(installed, tmp_path, command):
    project = shutil.copytree(ROOT / "examples" / "digits_project", tmp_path / "project")
    assert f"`python {command}`" in (project / "README.md").read_text()
    run([installed / "bin" / "python", "make_data.py"], project)
    run([installed / "bin" / "python", *command.split()], project)
    assert last("val/accuracy", project) > 0.85
