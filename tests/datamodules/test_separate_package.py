"""The classes for the separate `pytorch_lightning` package."""

import pytest
import pytorch_lightning
import torch
from support import numbered_h5
from support.trainers import Recorder, quiet_trainer

import batchloom
import batchloom.pytorch_lightning as separate
from batchloom import HDF5DataModule

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec", "ignore:You defined a")


@pytest.fixture
def path(tmp_path):
    return numbered_h5(tmp_path / "a.h5", 60)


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
    quiet_trainer(max_epochs=2).fit(reference, HDF5DataModule(path, batch_size=9))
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
    data = HDF5DataModule(path)
    mistakes = [
        lambda: separate_trainer().fit(Separate(), data),
        lambda: separate_trainer().fit(Separate(), datamodule=data),
    ]
    for mistake in mistakes:
        with pytest.raises(TypeError, match=r"classes from batchloom\.pytorch_lightning"):
            mistake()
    with pytest.raises(TypeError, match="classes from batchloom,"):
        quiet_trainer().fit(Recorder(), separate.HDF5DataModule(path))
