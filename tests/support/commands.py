"""Runs the `batchloom` command in the test's own process, and reads what a training run leaves."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf

from batchloom.cli.main import main

QUIET = ["trainer=cpu", "trainer.enable_progress_bar=false", "trainer.enable_model_summary=false"]
TWO_RANKS = ["trainer=ddp", "trainer.accelerator=cpu", "trainer.devices=2"]


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


@pytest.fixture
def run(capsys, in_tmp_path):
    """A function that runs `batchloom ARGUMENTS` in the test's temporary folder, and returns its `Outcome`."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run


def suggested_datamodule(run, *arguments):
    """The DataModule of the config at the end of what `batchloom inspect ARGUMENTS` prints."""
    report = run("inspect", *arguments).out
    config = report[report.index("\n_target_:") :]
    return instantiate(OmegaConf.create(config))


def train(*overrides, folder="run"):
    """The exit status of a quiet `batchloom train` on the CPU."""
    return main(["train", *QUIET, f"hydra.run.dir={folder}", *overrides])


def logged(name, folder="run"):
    """Every value that a run logged under `name`, in order."""
    with open(Path(folder, "metrics.csv")) as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def last_metrics(folder="run"):
    """The last value that a run logged under each name."""
    with open(Path(folder, "metrics.csv")) as file:
        return {name: float(value) for row in csv.DictReader(file) for name, value in row.items() if value}


def last_checkpoint(folder="run"):
    return torch.load(Path(folder, "checkpoints", "last.ckpt"), weights_only=True)
