"""The Tuner, DeepSpeed's strategy, the separate package, and several ranks under a Trainer and Fabric."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import pytorch_lightning
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.tuner import Tuner
from support import ROOT, numbered_h5
from support.trainers import Recorder, quiet_trainer

import batchloom
import batchloom.pytorch_lightning as separate

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec", "ignore:You defined a")


@pytest.fixture
def path(tmp_path):
    return numbered_h5(tmp_path / "a.h5", 60)


def test_the_tuner_tries_and_sets_the_global_batch_size(path, tmp_path):
    trainer = quiet_trainer(max_epochs=1, default_root_dir=tmp_path)
    model = Recorder()
    data = batchloom.HDF5DataModule(path, val=0.2, global_batch_size=5)
    found = Tuner(trainer).scale_batch_size(model, datamodule=data, max_trials=3, steps_per_trial=1)
    assert [len(step[2]) for step in model.trained] == [2, 4, 8]
    model.trained.clear()
    trainer.fit(model, data)
    assert found == len(model.trained[0][2]) == 8


@pytest.mark.parametrize("options", [{"batch_size": 4}, {"global_batch_size": 8}])
def test_deepspeed_reads_the_batch_size_of_one_rank(path, options):
    loader = batchloom.Loader(batchloom.HDF5Dataset(path), rank=1, world_size=2, **options)
    source = SimpleNamespace(is_defined=lambda: True, dataloader=lambda: loader)
    module = SimpleNamespace(trainer=SimpleNamespace(fit_loop=SimpleNamespace(_data_source=source)))
    assert DeepSpeedStrategy._auto_select_batch_size(SimpleNamespace(lightning_module=module)) == 4


class Separate(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.rows = []

    def on_after_batch_transfer(self, batch, dataloader_idx):  # a DataModule's own would replace it
        return batch["y"]

    def training_step(self, batch):
        self.rows.append(batch.tolist())
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def separate_trainer(**options):
    return pytorch_lightning.Trainer(accelerator="cpu", barebones=True, **options)


def test_the_separate_package_trains_and_resumes(path, tmp_path):
    reference = Recorder()
    quiet_trainer(max_epochs=2).fit(reference, batchloom.HDF5DataModule(path, batch_size=9))
    model = Separate()
    trainer = separate_trainer(max_steps=3, callbacks=separate.DataMonitor())
    trainer.fit(model, separate.HDF5DataModule(path, batch_size=9))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    data = separate.HDF5DataModule.load_from_checkpoint(tmp_path / "a.ckpt")
    separate_trainer(max_epochs=2).fit(model, data, ckpt_path=tmp_path / "a.ckpt")
    assert model.rows == [step[2] for step in reference.trained]
    for_a_trainer = {name for name in batchloom.__all__ if name.endswith(("DataModule", "Monitor", "Writer"))}
    assert set(separate.__all__) == for_a_trainer


def test_mixing_the_packages_names_the_import(path):
    data = batchloom.HDF5DataModule(path)
    mistakes = [
        lambda: separate_trainer().fit(Separate(), data),
        lambda: separate_trainer().fit(Separate(), datamodule=data),
        lambda: separate_trainer(callbacks=[batchloom.DataMonitor()]),
    ]
    for mistake in mistakes:
        with pytest.raises(TypeError, match=r"classes from batchloom\.pytorch_lightning"):
            mistake()
    with pytest.raises(TypeError, match="classes from batchloom,"):
        quiet_trainer().fit(Recorder(), separate.HDF5DataModule(path))


TWO_RANKS = """
import json, warnings
import torch
from lightning import Fabric
from lightning.pytorch import LightningModule, Trainer
from batchloom import HDF5DataModule, HDF5Dataset, Loader

class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
    def training_step(self, batch):
        self.log("train", batch["y"].float().mean(), on_step=False, on_epoch=True, sync_dist=True)
        return self.weight.sum()
    def validation_step(self, batch):
        self.log("plain", batch["y"].float().mean(), sync_dist=True)
        self.log("counted", batch["y"].float().mean(), batch_size=len(batch["y"]), sync_dist=True)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def trainer():
    quiet = dict(logger=False, enable_progress_bar=False, enable_checkpointing=False)
    return Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)

fitted = trainer()
fitted.fit(Model(), HDF5DataModule("a.h5", "a.h5", batch_size=2))
report = {name: float(value) for name, value in fitted.callback_metrics.items()}
with warnings.catch_warnings(record=True) as said:
    trainer().validate(Model(), Loader(HDF5Dataset("a.h5"), training=False), verbose=False)
report["warned"] = sum("batch_size=float" in str(warning.message) for warning in said)
fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2)
fabric.launch()
loader = fabric.setup_dataloaders(Loader(HDF5Dataset("a.h5"), batch_size=2))
report["rows"] = [row for batch in loader for row in batch["y"].tolist()]
with open(f"{fabric.global_rank}.json", "w") as file:
    json.dump(report, file)
fabric.barrier()
"""


def test_means_are_exact_and_fabric_shards_on_two_ranks(tmp_path):
    numbered_h5(tmp_path / "a.h5", 7)
    (tmp_path / "run.py").write_text(TWO_RANKS)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([sys.executable, "run.py"], cwd=tmp_path, env=environment, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert sorted(first.pop("rows") + second.pop("rows")) == list(range(7))
    assert first == second == pytest.approx({"train": 3, "plain": 3, "counted": 3, "warned": 1})
