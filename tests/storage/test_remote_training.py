"""Training from remote stores through Hydra and LightningCLI, and what such runs save."""

import json
import shutil

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI
from support.storage import SECRET, assert_same_batches, noisy_h5
from support.stores import assert_killed_run_resumes, files_with_the_secret

from batchloom import HDF5DataModule, LanguageModelDataModule
from batchloom.storage.secrets import redact


@pytest.mark.slow
@pytest.mark.skipif(bool(shutil.which("rclone")), reason="test_real_servers.py does this with rclone")
def test_two_ranks_train_from_s3_are_killed_and_reach_the_weights_of_a_local_run(bucket, served, tmp_path, monkeypatch):
    login = f"{{key:dummy,secret:{SECRET},endpoint_url:'{bucket.options['endpoint_url']}'"
    login += ",client_kwargs:{region_name:eu-west-1}}"
    assert_killed_run_resumes(lambda: bucket.upload(served, "training"), login, served, tmp_path, monkeypatch)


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
