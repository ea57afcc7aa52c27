"""Training from remote stores through Hydra and LightningCLI, and what such runs save."""

import json
import os
import signal

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI
from support import ROOT, write_h5
from support.commands import TWO_RANKS, last_checkpoint
from support.processes import run_python
from support.storage import SECRET, assert_same_batches, noisy_h5

from batchloom import HDF5DataModule, LanguageModelDataModule
from batchloom.storage.secrets import redact

KILLER = """
import os, signal
from lightning.pytorch import Callback

class Killer(Callback):
    def on_train_batch_start(self, trainer, *arguments):
        if trainer.global_step == 13 and trainer.is_global_zero:
            os.killpg(0, signal.SIGKILL)  # the run has a process group of its own
"""


def files_with_the_secret(folder):
    return [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.slow
def test_two_ranks_train_from_s3_are_killed_and_reach_the_weights_of_a_local_run(bucket, served, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    for number in range(2):
        x = rng.integers(0, 255, (200, 8, 8), "u1")
        write_h5(served / f"{number}.h5", {"compression": "gzip"}, x=x, y=rng.integers(0, 4, 200))
    (tmp_path / "killer.py").write_text(KILLER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    common = [*TWO_RANKS, "trainer.max_epochs=2", "datamodule=hdf5"]
    common += ["datamodule.batch_size=20", "datamodule.val=0.1", "callbacks.checkpoint.every_n_steps=4"]

    def train(folder, *overrides, status=0):
        arguments = [*common, f"hydra.run.dir={folder}", *overrides]
        done = run_python(ROOT / "train.py", *arguments, cwd=tmp_path, status=status)
        assert SECRET not in done.stdout + done.stderr
        return last_checkpoint(tmp_path / folder)

    login = f"{{key:dummy,secret:{SECRET},endpoint_url:'{bucket.options['endpoint_url']}'"
    login += ",client_kwargs:{region_name:eu-west-1}}"
    remote = [f"datamodule.train={bucket.upload(served, 'training')}", f"datamodule.storage_options={login}"]
    remote += ["datamodule.cache_dir=cache", "ckpt_path=last"]
    killed = train("remote", *remote, "+callbacks.killer._target_=killer.Killer", status=-signal.SIGKILL)
    assert killed["global_step"] == 12
    resumed = train("remote", *remote)
    unbroken = train("local", f"datamodule.train={served}")
    assert resumed["global_step"] == unbroken["global_step"] == 18
    torch.testing.assert_close(resumed["state_dict"], unbroken["state_dict"], rtol=0, atol=0)
    assert list((tmp_path / "cache").rglob("*.pages"))
    assert (tmp_path / "remote/.hydra/overrides.yaml").exists()
    assert not files_with_the_secret(tmp_path)


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(256, 1)

    def training_step(self, batch):
        return self.layer(batch["x"].float()).mean() + 0 * batch["replaced"].sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


@pytest.mark.filterwarnings("ignore")
def test_lightning_cli_takes_the_options_and_saves_no_secret(server, served, tmp_path):
    noisy_h5(served / "a.h5", rows=100)
    server.password = SECRET
    url = f"{server.url}/a.h5?sig={SECRET}"
    login = {"headers": {"key": SECRET}}
    arguments = [f"--data.train={url}", f"--data.storage_options={json.dumps(login)}", "--data.max_damaged=1"]
    arguments += [f"--data.cache_dir={tmp_path / 'cache'}", "--data.cache_limit=1GiB", "--data.cache_decoded=true"]
    defaults = {"max_epochs": 1, "default_root_dir": str(tmp_path), "accelerator": "cpu", "enable_progress_bar": False}
    LightningCLI(Model, HDF5DataModule, trainer_defaults=defaults, args=["fit", *arguments])
    assert list(tmp_path.rglob("config.yaml"))
    assert list(tmp_path.rglob("*.rows"))
    assert not files_with_the_secret(tmp_path)
    (checkpoint,) = tmp_path.rglob("*.ckpt")
    with pytest.raises(ValueError, match=r"Pass it again: load_from_checkpoint\(path, train=...\)"):
        HDF5DataModule.load_from_checkpoint(checkpoint)
    module = HDF5DataModule.load_from_checkpoint(checkpoint, train=url, storage_options=login)
    assert SECRET not in f"{module} {module!r} {module.hparams} {module.train_dataloader()!r}"


def test_a_language_model_reads_a_bucket(bucket, served):
    for split in ("train", "val"):
        np.save(served / f"{split}.npy", np.arange(999, dtype="u2") % 77)
    url = bucket.upload(served, "tokens") + "/{split}.npy"
    remote = LanguageModelDataModule(url, url, seq_len=8, storage_options=bucket.options)
    local = LanguageModelDataModule(served / "train.npy", served / "val.npy", seq_len=8)
    assert remote.vocab_size == 77
    assert_same_batches(remote.train_dataloader(), local.train_dataloader())


def test_configs_keep_all_but_their_secrets():
    config = {
        "train": ["s3://bucket/shard-?.h5", "https://me:pw@host/a.h5?sig=1"],
        "storage_options": {"anon": False, "key": "${oc.env:KEY}", "nested": {"secret": "abc"}},
        "overrides": ["+datamodule.storage_options.secret=abc", "seed=1"],
    }
    assert redact(config) == {
        "train": ["s3://bucket/shard-?.h5", "https://host/a.h5???"],
        "storage_options": {"anon": False, "key": "${oc.env:KEY}", "nested": {"secret": "???"}},
        "overrides": ["+datamodule.storage_options.secret=???", "seed=1"],
    }
