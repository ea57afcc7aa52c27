"""No command replaces earlier work, or shows or saves a secret."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import write_h5
from support.commands import QUIET, last_checkpoint, suggested_datamodule, train

from batchloom import HDF5DataModule

pytestmark = pytest.mark.usefixtures("in_tmp_path")
TABLE = ["model=regressor", "datamodule=npz", "datamodule.train=a.npz", "datamodule.val=0.2", "trainer.max_epochs=1"]
GIVEN = []  # the options that `Noting` was made with


class Noting(HDF5DataModule):
    def __post_init__(self):
        GIVEN.append((self.storage_options, self.predict))
        super().__post_init__()


@pytest.fixture(autouse=True)
def table(in_tmp_path):
    np.savez("a.npz", x=np.zeros((40, 3), "f4"), y=np.arange(40, dtype="f4"))


def test_a_folder_with_a_checkpoint(run):
    assert train(*TABLE) == 0
    config = Path("run/.hydra/config.yaml").read_text()
    refused = run("train", *TABLE, "seed=1", "hydra.run.dir=run")
    assert refused.status == 2
    assert "ckpt_path=last" in refused.err
    assert run("evaluate", "ckpt_path=run/checkpoints/last.ckpt", "hydra.run.dir=run", *QUIET).status == 0
    assert Path("run/.hydra/config.yaml").read_text() == config

    assert train(*TABLE, "trainer.max_epochs=2", "ckpt_path=run/checkpoints/last.ckpt", folder="other") == 0
    assert train(*TABLE, "trainer.max_epochs=3", "ckpt_path=other/checkpoints/last.ckpt") == 0
    assert (torch.load("run/checkpoints/last.1.ckpt")["global_step"], last_checkpoint()["global_step"]) == (1, 3)
    assert config in [path.read_text() for path in Path("run").glob(".hydra.*/config.yaml")]


def test_default_folders_differ_in_more_than_their_time(run):
    for _ in range(2):
        assert run("train", *TABLE, *QUIET).status == 0
    assert len({path.name[len("00-00-00") :] for path in Path("outputs").glob("*/*")}) == 2


def test_preview_replaces_only_its_own_pictures(run):
    write_h5("a.h5", x=np.zeros((4, 8, 8), "u1"))
    Image.new("RGB", (3, 3)).save("preview.png")
    assert "--force" in run("preview", "a.h5").err
    assert Image.open("preview.png").size == (3, 3)
    assert run("preview", "a.h5", "--force").status == run("preview", "a.h5").status == 0


def assert_secret_is_nowhere(outcome):
    assert "HUSH" not in outcome.out + outcome.err
    files = [path for path in Path().rglob("*") if path.is_file() and path.parts[0] != "conf"]
    assert not [path for path in files if b"HUSH" in path.read_bytes() or "HUSH" in str(path)]


@pytest.mark.parametrize("password", ["HUSH", "a/HUSH+=,b", "HUSH${x", "${a}HUSH", "HU'SH\\ (HUSH", "#?HUSH@[1]"])
def test_any_password_arrives_and_stays_hidden(run, password):
    overrides = [f"datamodule._target_={__name__}.Noting", f"+datamodule.storage_options.secret={password}"]
    url = f"datamodule.predict=http://user:{password.replace('${a}', '')}@127.0.0.1:9/a.h5?sig=HUSH&b=1"
    for further, status in (([], 0), (["datamodule.train=typo.npz"], 2)):
        outcome = run("train", *TABLE, *QUIET, *overrides, url, *further)
        assert outcome.status == status, outcome.err
        assert GIVEN[-1][0] == {"secret": password}
        assert GIVEN[-1][1].endswith("@127.0.0.1:9/a.h5?sig=HUSH&b=1")
        assert_secret_is_nowhere(outcome)
    assert not [name for name in os.environ if "SECRET_" in name and "HUSH" in os.environ[name]]


def test_secrets_in_sweeps_and_behind_interpolations(run):
    Path("conf/datamodule").mkdir(parents=True)
    options = "storage_options: {key: HUSH0, secret: '${aws.secret}', anon: false}"
    Path("conf/datamodule/own.yaml").write_text(f"defaults: [npz, _self_]\n_target_: {__name__}.Noting\n{options}")
    overrides = [*TABLE, "datamodule=own", "+aws={secret:HUSH1}", "+datamodule.storage_options.size=5,6"]
    folders = "hydra.sweep.subdir=${hydra.job.num}-${hydra.job.override_dirname}"
    outcome = run("train", "--multirun", "--config-dir", "conf", *overrides, folders, *QUIET)
    assert outcome.status == 0, outcome.err
    assert [given for given, _ in GIVEN[-2:]] == [
        {"key": "HUSH0", "secret": "HUSH1", "anon": False, "size": size} for size in (5, 6)
    ]
    assert_secret_is_nowhere(outcome)


def test_names_from_files_stay_text(run):
    np.savez("labels.npz", x=np.zeros((40, 3), "f4"), y=np.array([r"${\rm H}$", "${oc.env:HOME}"] * 20))
    assert train("datamodule=npz", "datamodule.train=labels.npz", "trainer.max_epochs=1") == 0
    assert last_checkpoint()["hyper_parameters"]["classes"] == [r"${\rm H}$", "${oc.env:HOME}"]

    write_h5("a.h5", **{"{split}/x": np.zeros((10, 4), "f4"), "{split}/y": np.arange(10)})
    assert len(suggested_datamodule(run, "a.h5").train_dataloader().dataset) == 10
