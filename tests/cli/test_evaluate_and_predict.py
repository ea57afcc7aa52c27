"""From `batchloom train` to `evaluate` and `predict`, and the habits of a training script."""

import csv
import logging
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hydra.core.hydra_config import HydraConfig
from support import ROOT

from batchloom.cli.main import main
from batchloom.models.regressor import Regressor

QUIET = ["trainer=cpu", "trainer.enable_progress_bar=false", "trainer.enable_model_summary=false"]
CHECKPOINT = "ckpt_path=run/checkpoints/last.ckpt"
PREDICT = ["predict", CHECKPOINT, "datamodule.predict=new.npz", "output=out.h5"]
TABLE = ["model=regressor", "datamodule=npz", "datamodule.train=table.npz"]


def table(rows, seed):
    x = np.random.default_rng(seed).normal([100, 0, -5], [20, 0.01, 1], (rows, 3)).astype("f4")
    return x, np.stack([x @ np.float32([30, 4e4, 0]) + 5e4, x[:, 2] / 1000], 1)


NEW_X, NEW_Y = table(1001, seed=1)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Hydra sets up logging for the whole process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    root = logging.getLogger()
    monkeypatch.setattr(root, "handlers", [])
    level = root.level
    x, y = table(512, seed=0)
    np.savez("table.npz", x=x, y=y)
    np.savez("new.npz", x=NEW_X)
    np.savez("labelled.npz", x=NEW_X, y=NEW_Y)
    yield
    root.setLevel(level)


def run(command, *overrides):
    return main([command, *QUIET, *overrides])


def train(*overrides):
    assert run("train", "hydra.run.dir=run", *overrides) == 0


def metrics(folder):
    with open(f"{folder}/metrics.csv") as file:
        return {name: float(value) for row in csv.DictReader(file) for name, value in row.items() if value}


def saved():
    return torch.load("run/checkpoints/last.ckpt", weights_only=True)


def predictions():
    with h5py.File("out.h5") as file:
        return file["prediction"][:]


def assert_learnt(found):
    assert found.shape == NEW_Y.shape and (np.abs(found - NEW_Y).mean(0) < 0.1 * NEW_Y.std(0)).all()


def test_two_ranks_predict_once_the_table_is_gone():
    train(*TABLE, "datamodule.val=0.1", "trainer.max_epochs=8")
    os.remove("table.npz")
    command = [
        sys.executable,
        "-m",
        "batchloom",
        *PREDICT,
        "trainer=ddp",
        "trainer.accelerator=cpu",
        "trainer.devices=2",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    assert_learnt(predictions())
    model = Regressor.load_from_checkpoint("run/checkpoints/last.ckpt", map_location="cpu")
    np.testing.assert_allclose(predictions(), model(torch.from_numpy(NEW_X)).detach(), rtol=1e-5, atol=1e-8)

    assert run("evaluate", CHECKPOINT, "datamodule.test=labelled.npz", "hydra.run.dir=scores") == 0
    assert metrics("scores")["test/mae"] == pytest.approx(np.abs(predictions() - NEW_Y).mean(), rel=1e-3)


def test_a_normalized_target_is_predicted_in_the_units_of_the_file():
    transform = "datamodule.transform=[{_target_:batchloom.transforms.Normalize,field:[x,y]}]"
    train(*TABLE, transform, "trainer.max_epochs=8")
    os.remove("table.npz")
    for repeated in ([], ["datamodule=npz", "model=regressor"], ["datamodule=hdf5"]):
        assert run(*PREDICT, *repeated) == 0
        assert_learnt(predictions())
        os.remove("out.h5")


def test_evaluate_repeats_the_runs_own_figures_from_another_folder(monkeypatch):
    train(*TABLE, "datamodule.val=0.25", "datamodule.test=labelled.npz", "trainer.max_epochs=1")
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    assert run("evaluate", "ckpt_path=../run/checkpoints/last.ckpt", "hydra.run.dir=.", "datamodule.batch_size=7") == 0
    for name in ("val/loss", "val/mae", "test/loss", "test/mae"):
        assert metrics(".")[name] == pytest.approx(metrics("../run")[name], rel=1e-5)


def test_a_language_model_needs_no_training_tokens():
    np.save("tokens.npy", np.arange(2000) % 7)
    np.save("more.npy", np.arange(33) % 7)
    options = ["datamodule=language_model", "datamodule.train=tokens.npy", "datamodule.seq_len=8", "model=lstm"]
    train(*options, "model.hidden=32", "model.sample_length=0", "trainer.max_steps=40")
    os.remove("tokens.npy")
    assert run(*PREDICT, "datamodule.predict=more.npy") == 0
    np.testing.assert_equal(predictions().ravel(), np.arange(1, 33) % 7)


def test_mistakes_are_one_message_and_leave_no_file(capsys):
    train(*TABLE, "trainer.max_steps=1")
    torch.save({key: value for key, value in saved().items() if key != "batchloom_run"}, "bare.ckpt")
    np.savez("wide.npz", x=np.zeros((4, 5), "f4"))
    np.savez("renamed.npz", features=NEW_X)
    Path("taken.h5").write_text("mine")
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    for arguments, words in [
        (["predict"], "ckpt_path=FILE"),
        ([*PREDICT, "ckpt_path=bare.ckpt"], "has no config"),
        ([*PREDICT, "ckpt_path=new.npz"], "not a checkpoint"),
        ([*PREDICT, "ckpt_path=a,b"], "cannot be swept"),
        ([*PREDICT, "output=null"], "output=predictions.h5"),
        ([*PREDICT, "output=taken.h5"], "exists"),
        ([*PREDICT, "output=new.npz"], "one of the inputs"),
        ([*PREDICT, "datamodule.predict=null"], "datamodule.predict=FILE"),
        (
            [*PREDICT, "datamodule.predict=wide.npz"],
            "wide.npz does not fit the model: 'x' has shape (5,), but had (3,)",
        ),
        ([*PREDICT, "datamodule.predict=renamed.npz"], "it needs 'x', but batches have 'features'"),
        ([*PREDICT, "model=classifier"], "model=regressor"),
        ([*PREDICT, "model.hidden=3"], "weights do not fit"),
        (["evaluate", CHECKPOINT], "datamodule.test=FILE"),
        (["evaluate", CHECKPOINT, "datamodule.test=new.npz"], "it needs 'y'"),
    ]:
        capsys.readouterr()
        assert run(*arguments) == 2, arguments
        assert words in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == before


def test_a_class_that_training_lacked_is_named(capsys):
    np.savez("classes.npz", x=NEW_X[:8], y=np.arange(8) % 2 * 2)
    np.savez("others.npz", x=NEW_X[:8], y=np.arange(8) % 3)
    train("datamodule=npz", "datamodule.train=classes.npz", "trainer.max_steps=1")
    assert run("evaluate", CHECKPOINT, "datamodule.test=others.npz") == 2
    assert "has 1, but the model knows only 0, 2" in capsys.readouterr().err


def test_no_secret_reaches_the_checkpoint(monkeypatch):
    monkeypatch.setenv("TOKEN", "secret-one")
    extras = ["+token=${oc.env:TOKEN}", "+other={storage_options:{key:secret-two}}", "+link='s3://me:secret-3@b/a.h5'"]
    train(*TABLE, *extras, "trainer.max_steps=1")
    assert "secret" not in str(saved()["batchloom_run"]["config"])


@pytest.mark.parametrize("step", [0, 31])
def test_sigterm_ends_a_prediction_with_no_file_or_a_whole_one(monkeypatch, step):
    def stop(model, outputs, batch, batch_idx):
        if batch_idx == step:
            signal.raise_signal(signal.SIGTERM)

    train(*TABLE, "trainer.max_steps=1")
    monkeypatch.setattr(Regressor, "on_predict_batch_end", stop)
    with pytest.raises(SystemExit, match="143"):
        run(*PREDICT)
    assert [name for name in os.listdir() if "out.h5" in name] == (["out.h5"] if step else [])


def test_sigterm_ends_training_with_143(monkeypatch):
    monkeypatch.setattr(Regressor, "on_train_batch_end", lambda *arguments: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        train(*TABLE)
    assert saved()["global_step"] == 1


@pytest.mark.parametrize(("more", "steps"), [([], 25), (["trainer.max_epochs=20"], 20)])
def test_max_steps_alone_is_honoured(capsys, more, steps):
    train(*TABLE, "datamodule.batch_size=512", "trainer.max_steps=25", *more)
    assert saved()["global_step"] == steps
    assert ("ended at max_epochs=20" in capsys.readouterr().out) == bool(more)


def test_a_requeued_job_tests_its_final_weights(monkeypatch):
    for name in ("NTASKS", "JOB_ID"):
        monkeypatch.setenv(f"SLURM_{name}", "1")
    for name in ("PROCID", "LOCALID", "NODEID"):
        monkeypatch.setenv(f"SLURM_{name}", "0")
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)  # Lightning's for requeueing would outlive the test
    options = [*TABLE, "datamodule.val=table.npz", "datamodule.test=table.npz", "ckpt_path=last"]
    train(*options, "trainer.max_epochs=1")
    shutil.copy("run/checkpoints/last.ckpt", "run/hpc_ckpt_1.ckpt")
    train(*options, "trainer.max_epochs=2")
    assert metrics("run")["test/loss"] == pytest.approx(metrics("run")["val/loss"], rel=1e-5)


def test_a_users_model_in_the_working_folder():
    Path("my_doubler.py").write_text("""
import lightning.pytorch as pl
class Doubler(pl.LightningModule):
    def configure_optimizers(self): pass
    def training_step(self, batch): pass
    def predict_step(self, batch): return 2 * batch["x"]
""")
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/mine.yaml").write_text("_target_: my_doubler.Doubler\n")
    train(*TABLE[1:], "model=mine", "trainer.max_epochs=1", "--config-dir=conf")
    shutil.rmtree("conf")
    assert run(*PREDICT) == 0
    np.testing.assert_equal(predictions(), 2 * NEW_X)


@pytest.mark.parametrize(
    ("logger", "options", "pattern"),
    [
        ("csv", ["logger.name=mine"], "mine/metrics.csv"),
        ("tensorboard", [], "events.out.tfevents.*"),
    ],
)
def test_loggers(logger, options, pattern):
    if logger == "tensorboard":  # not in the `test` extra, since it changes every Trainer's default logger
        pytest.importorskip("tensorboardX")
    train(*TABLE, "trainer.max_epochs=1", f"logger={logger}", *options)
    assert list(Path("run").glob(pattern)) and not Path("run/metrics.csv").exists()


def test_categories_keep_their_codes_without_the_training_file():
    for name, codes in (("train.h5", {"ash": 0, "elm": 1, "oak": 2}), ("new.h5", {"oak": 0, "ash": 1})):
        with h5py.File(name, "w") as file:
            file["x"] = np.array(list(codes.values()), h5py.enum_dtype(codes, "i1"))
            file["y"] = np.arange(len(codes), dtype="f4")
    train("model=regressor", "datamodule=hdf5", "datamodule.train=train.h5", "trainer.max_epochs=1")
    os.remove("train.h5")
    assert run(*PREDICT, "datamodule.predict=new.h5") == 0
    model = Regressor.load_from_checkpoint("run/checkpoints/last.ckpt", map_location="cpu")
    np.testing.assert_allclose(predictions(), model(torch.tensor([2, 0])).detach(), rtol=1e-5)


def test_sigterm_to_both_ranks_saves_and_ends_with_143():
    Path("stop.py").write_text("""
import signal, lightning.pytorch as pl
class Stop(pl.Callback):
    def on_train_batch_end(self, trainer, *rest):
        signal.raise_signal(signal.SIGTERM)
""")
    command = [
        sys.executable,
        "-m",
        "batchloom",
        "train",
        *TABLE,
        "hydra.run.dir=run",
        "+callbacks.a._target_=stop.Stop",
    ]
    command += ["trainer=ddp", "trainer.accelerator=cpu", "trainer.devices=2"]
    process = subprocess.Popen(command, start_new_session=True)
    try:
        assert process.wait(timeout=90) == 143
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)  # a rank that hangs ignores SIGTERM
        raise
    assert saved()["global_step"] == 1


@pytest.mark.parametrize(
    "root", [[], [f"--config-path={ROOT / 'conf'}", "--config-name=config"]], ids=["ours", "copied"]
)
def test_a_logger_group_of_the_users_own_is_added_with_a_plus(capsys, root):
    Path("conf/logger").mkdir(parents=True)
    Path("conf/logger/mine.yaml").write_text("mine: 1\n")
    assert main(["train", *root, "--config-dir=conf", "--cfg=job", "+logger=mine"]) == 0
    assert "logger:\n  mine: 1" in capsys.readouterr().out
    assert not HydraConfig.initialized()
