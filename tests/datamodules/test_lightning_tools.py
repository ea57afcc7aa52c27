"""The DataModules with the Tuner, LightningCLI and DeepSpeed's strategy."""

import sys
from types import SimpleNamespace

import pytest
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.tuner import Tuner
from support import numbered_h5
from support.trainers import Recorder, fit, flipping_data, quiet_trainer

from batchloom import HDF5DataModule, HDF5Dataset, Loader

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec")


@pytest.fixture
def path(tmp_path):
    return numbered_h5(tmp_path / "a.h5", 60, chunk=4)  # 48 training rows, in 8 batches


def test_the_tuner_leaves_a_whole_first_epoch(path, tmp_path):
    trainer = quiet_trainer(max_epochs=2, default_root_dir=tmp_path)
    model = Recorder()
    data = flipping_data(path)
    found = Tuner(trainer).scale_batch_size(model, datamodule=data, max_trials=2, steps_per_trial=2)
    model.trained.clear()
    trainer.fit(model, data)
    assert found == data.batch_size != 6
    assert model.trained == fit(flipping_data(path, batch_size=found), max_epochs=2).trained


@pytest.mark.parametrize("subclass_mode", [False, True])
def test_lightning_cli(path, tmp_path, monkeypatch, subclass_mode):
    monkeypatch.setattr(sys, "argv", ["main.py"])
    flip = '{"class_path": "batchloom.transforms.RandomFlip", "init_args": {"field": "x"}}'
    arguments = [
        f"--data.train={path}", "--data.val=0.2", "--data.batch_size=6", "--data.fields=[x,y]",
        f"--data.transform={flip}", "--data.shuffle=global", "--data.memory_limit=1MiB", "--seed_everything=3",
        "--trainer.max_epochs=1", "--trainer.enable_progress_bar=false", f"--trainer.default_root_dir={tmp_path}",
        "--trainer.log_every_n_steps=1",
    ]  # fmt: skip
    if subclass_mode:
        cli = LightningCLI(Recorder, args=["fit", "--data=batchloom.HDF5DataModule", *arguments])
    else:
        cli = LightningCLI(Recorder, HDF5DataModule, args=["fit", *arguments])
    assert cli.model.trained == fit(flipping_data(path, seed=3), max_epochs=1).trained


@pytest.mark.filterwarnings("error:.*still counts on")
def test_the_tuner_tries_and_sets_the_global_batch_size(path, tmp_path):
    trainer = quiet_trainer(max_epochs=1, default_root_dir=tmp_path)
    model = Recorder()
    data = HDF5DataModule(path, val=0.2, global_batch_size=5)
    found = Tuner(trainer).scale_batch_size(model, datamodule=data, max_trials=3, steps_per_trial=1)
    assert [len(step[2]) for step in model.trained] == [2, 4, 8]
    model.trained.clear()
    trainer.fit(model, data)
    assert found == len(model.trained[0][2]) == 8


@pytest.mark.parametrize("options", [{"batch_size": 4}, {"global_batch_size": 8}])
def test_deepspeed_reads_the_batch_size_of_one_rank(path, options):
    loader = Loader(HDF5Dataset(path), rank=1, world_size=2, **options)
    source = SimpleNamespace(is_defined=lambda: True, dataloader=lambda: loader)
    module = SimpleNamespace(trainer=SimpleNamespace(fit_loop=SimpleNamespace(_data_source=source)))
    assert DeepSpeedStrategy._auto_select_batch_size(SimpleNamespace(lightning_module=module)) == 4
