"""`batchloom train` as a job: signals, requeueing, limits on its length, and what it records."""

import shutil
import signal
from pathlib import Path

import pytest
import torch
from hydra.core.hydra_config import HydraConfig
from support import ROOT
from support.cases import slow
from support.commands import TWO_RANKS, last_checkpoint, last_metrics, train
from support.processes import run_python
from support.tables import TABLE

from batchloom.cli.main import main

pytestmark = pytest.mark.usefixtures("tables")


@pytest.mark.slow
def test_sigterm_to_both_ranks_saves_and_ends_with_143():
    Path("stop.py").write_text("""
import signal, lightning.pytorch as pl
class Stop(pl.Callback):
    def on_train_batch_end(self, trainer, *rest):
        signal.raise_signal(signal.SIGTERM)
""")
    overrides = [*TABLE, *TWO_RANKS, "hydra.run.dir=run", "+callbacks.a._target_=stop.Stop"]
    run_python("-m", "batchloom", "train", *overrides, status=143)
    assert last_checkpoint()["global_step"] == 1


SIGNAL_ONE_RANK = """
import signal
from pathlib import Path
import lightning.pytorch as pl

class InBackward(pl.Callback):
    def on_before_backward(self, trainer, *rest):
        if trainer.global_rank == 1 and trainer.global_step == 2:
            signal.raise_signal(signal.SIGTERM)

class InValidation(pl.Callback):
    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        Path(f"rank{trainer.global_rank}.txt").write_text(str(batch_idx))
        if trainer.global_rank == 0 and batch_idx == 3 and not trainer.sanity_checking:
            signal.raise_signal(signal.SIGTERM)

class AtTheEnd(pl.Callback):
    def on_train_end(self, trainer, *rest):
        if trainer.global_rank == 1:
            signal.raise_signal(signal.SIGTERM)
"""


def train_and_signal_one_rank(callback, *overrides):
    Path("stop.py").write_text(SIGNAL_ONE_RANK)
    overrides = [*TABLE, *TWO_RANKS, "hydra.run.dir=run", f"+callbacks.a._target_=stop.{callback}", *overrides]
    run_python("-m", "batchloom", "train", *overrides, status=143)


@pytest.mark.slow
def test_sigterm_while_the_other_rank_reduces_gradients_stops_both_after_that_step():
    train_and_signal_one_rank("InBackward", "trainer.max_epochs=1")
    assert last_checkpoint()["global_step"] == 3

    for folder in ("run", "whole"):
        overrides = [*TABLE, *TWO_RANKS, "trainer.max_epochs=1", "ckpt_path=last", f"hydra.run.dir={folder}"]
        run_python("-m", "batchloom", "train", *overrides)
    torch.testing.assert_close(last_checkpoint()["state_dict"], last_checkpoint("whole")["state_dict"], rtol=0, atol=0)


@pytest.mark.slow
def test_sigterm_to_one_rank_stops_both_at_the_same_batch_of_a_long_validation():
    validation = ["datamodule.val=table.npz", "datamodule.eval_batch_size=1", "trainer.val_check_interval=2"]
    train_and_signal_one_rank("InValidation", *validation)
    assert Path("rank0.txt").read_text() == Path("rank1.txt").read_text() == "15"
    assert last_checkpoint()["global_step"] == 2


@pytest.mark.slow
def test_sigterm_to_one_rank_after_the_last_step_keeps_both_from_testing():
    train_and_signal_one_rank("AtTheEnd", "datamodule.test=table.npz", "trainer.max_steps=2")
    assert last_checkpoint()["global_step"] == 2
    assert "test/loss" not in Path("run/metrics.csv").read_text()


def test_a_requeued_job_tests_its_final_weights(monkeypatch):
    for name in ("NTASKS", "JOB_ID"):
        monkeypatch.setenv(f"SLURM_{name}", "1")
    for name in ("PROCID", "LOCALID", "NODEID"):
        monkeypatch.setenv(f"SLURM_{name}", "0")
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)  # Lightning's for requeueing would outlive the test
    options = [*TABLE, "datamodule.val=table.npz", "datamodule.test=table.npz", "ckpt_path=last"]
    assert train(*options, "trainer.max_epochs=1") == 0
    shutil.copy("run/checkpoints/last.ckpt", "run/hpc_ckpt_1.ckpt")
    assert train(*options, "trainer.max_epochs=2") == 0
    assert last_metrics("run")["test/loss"] == pytest.approx(last_metrics("run")["val/loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("more", "steps"),
    [
        pytest.param([], 25, id="max_steps_alone"),
        pytest.param(["trainer.max_epochs=20"], 20, id="with_max_epochs"),
    ],
)
def test_max_steps_alone_is_honoured(capsys, more, steps):
    assert train(*TABLE, "datamodule.batch_size=512", "trainer.max_steps=25", *more) == 0
    assert last_checkpoint()["global_step"] == steps
    assert ("ended at max_epochs=20" in capsys.readouterr().out) == bool(more)


def test_no_secret_reaches_the_checkpoint(monkeypatch):
    monkeypatch.setenv("TOKEN", "secret-one")
    extras = ["+token=${oc.env:TOKEN}", "+other={storage_options:{key:secret-two}}", "+link='s3://me:secret-3@b/a.h5'"]
    assert train(*TABLE, *extras, "trainer.max_steps=1") == 0
    assert "secret" not in str(last_checkpoint()["batchloom_run"]["config"])


@pytest.mark.parametrize(
    ("logger", "options", "pattern"),
    [
        pytest.param("csv", ["logger.name=mine"], "mine/metrics.csv", id="csv"),
        slow("tensorboard", [], "events.out.tfevents.*", id="tensorboard"),
    ],
)
def test_loggers(logger, options, pattern):
    if logger == "tensorboard":  # not in the `test` extra, since it changes every Trainer's default logger
        pytest.importorskip("tensorboardX")
    assert train(*TABLE, "trainer.max_epochs=1", f"logger={logger}", *options) == 0
    assert list(Path("run").glob(pattern))
    assert not Path("run/metrics.csv").exists()


@pytest.mark.parametrize(
    "root", [[], [f"--config-path={ROOT / 'conf'}", "--config-name=config"]], ids=["ours", "copied"]
)
def test_a_logger_group_of_the_users_own_is_found(capsys, root):
    Path("conf/logger").mkdir(parents=True)
    Path("conf/logger/mine.yaml").write_text("mine: 1\n")
    assert main(["train", *root, "--config-dir=conf", "--cfg=job", "logger=mine"]) == 0
    assert "logger:\n  mine: 1" in capsys.readouterr().out
    assert not HydraConfig.initialized()
