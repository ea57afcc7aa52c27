"""What the callback does alike for DataModules and bare Loaders, with the real Trainer."""

import random

import lightning.pytorch
import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule, seed_everything
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.loops import _PredictionLoop
from lightning.pytorch.strategies import DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from support import numbered_h5
from support.cases import slow
from support.trainers import Recorder, SaveEverywhere, flipping_data, quiet_trainer

from batchloom import HDF5DataModule, HDF5Dataset, Loader
from batchloom.transforms import Normalize, RandomFlip

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec", "ignore:You're resuming from a checkpoint that ended")


@pytest.fixture
def path(tmp_path):
    return numbered_h5(tmp_path / "a.h5", 28, chunk=2)


class Noisy(Recorder):
    """Its weights depend on all three global generators, and its validation draws from them too."""

    def noise(self):
        return torch.rand(()) + np.random.rand() + random.random()

    def on_train_epoch_start(self):
        self.noise()

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.noise()

    def validation_step(self, batch, batch_idx):
        self.validated.append((self.global_step, float(self.noise())))


def bare_loaders(path):
    training = Loader(HDF5Dataset(path), batch_size=6, transform=RandomFlip("x"))
    return training, Loader(HDF5Dataset(path), batch_size=14, training=False)


class Composite(LightningDataModule):
    """A user's own DataModule around one of batchloom's."""

    def __init__(self, path):
        super().__init__()
        self.inner = flipping_data(path)

    def train_dataloader(self):
        return self.inner.train_dataloader()

    def val_dataloader(self):
        return self.inner.val_dataloader()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


DATA = {
    "module": lambda path: [flipping_data(path)],
    "bare": bare_loaders,
    "composite": lambda path: [Composite(path)],
}
ACCUMULATION = {"accumulate_grad_batches": 2, "val_check_interval": 3}


def fitted(data, checkpoint=None, estimate_steps=False, **options):
    seed_everything(0, verbose=False)
    model = Noisy(estimate_steps)
    quiet_trainer(max_epochs=2, **options).fit(model, *data, ckpt_path=checkpoint)
    return model


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param("module", ACCUMULATION, id="module_with_accumulation"),
        pytest.param("bare", {}, id="bare"),
        slow("module", {"num_sanity_val_steps": 1}, id="module"),
        slow("bare", ACCUMULATION, id="bare_with_accumulation"),
        slow("bare", {"estimate_steps": True, "limit_train_batches": 3}, id="bare_made_early"),
        slow("composite", {"reload_dataloaders_every_n_epochs": 1}, id="composite"),
    ],
)
def test_a_model_that_draws_ends_with_the_same_weights_from_every_hook(path, tmp_path, kind, options):
    saver = SaveEverywhere(tmp_path)
    reference = fitted(DATA[kind](path), callbacks=saver, **options)
    for checkpoint, trained in saver.saved:
        model = fitted(DATA[kind](path), checkpoint, **options)
        again = trained - (len(reference.trained) - len(model.trained))
        assert 0 <= again < options.get("accumulate_grad_batches", 1), checkpoint
        assert model.trained == reference.trained[trained - again :], checkpoint
        assert torch.equal(model.weight, reference.weight), checkpoint

        resumed_at = torch.load(checkpoint, weights_only=True)["global_step"]
        later = [[entry for entry in run.validated if entry[0] > resumed_at] for run in (model, reference)]
        assert later[0] == later[1], checkpoint


def test_training_draws_the_same_however_often_it_is_validated(path):
    often = fitted(bare_loaders(path), val_check_interval=1)
    assert torch.equal(often.weight, fitted(bare_loaders(path), limit_val_batches=0).weight)
    draws = [draw for _, draw in often.validated]
    assert len(set(draws)) == len(draws) == 20


def test_a_module_inside_another_gets_its_statistics_back(path, tmp_path):
    def composite():
        data = Composite(path)
        data.inner.transform = Normalize("x")
        return data

    trainer = quiet_trainer(max_steps=1)
    trained = composite()
    trainer.fit(Recorder(), trained)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    numbered_h5(path, 28, 500, chunk=2)
    resumed = composite()
    quiet_trainer(max_steps=2).fit(Recorder(), resumed, ckpt_path=tmp_path / "a.ckpt")
    assert resumed.inner.transform.statistics == trained.inner.transform.statistics


@pytest.mark.parametrize("kind", ["module", "bare"])
def test_finding_a_learning_rate_leaves_the_batches_as_they_are(path, tmp_path, kind):
    finder = LearningRateFinder(num_training_steps=7, update_attr=False, early_stop_threshold=None)
    tuned = fitted(DATA[kind](path), callbacks=finder, default_root_dir=tmp_path)
    assert tuned.trained[7:] == fitted(DATA[kind](path)).trained


def test_a_bare_loader_resumes_after_the_tuner_has_tried_batch_sizes(path, tmp_path):
    class Sized(Recorder):
        batch_size = 2

        def train_dataloader(self):
            return Loader(HDF5Dataset(path), batch_size=self.batch_size)

        def val_dataloader(self):
            return []

    stopped = Sized()
    trainer = quiet_trainer(max_steps=3)
    trainer.fit(stopped)
    trainer.save_checkpoint(tmp_path / "a.ckpt")

    model = Sized()
    trainer = quiet_trainer(max_epochs=1, default_root_dir=tmp_path)
    Tuner(trainer).scale_batch_size(model, max_trials=1)
    model.trained.clear()
    trainer.fit(model, ckpt_path=tmp_path / "a.ckpt")
    assert sorted(stopped.rows(0) + model.rows(0)) == list(range(28))


def test_another_trainer_may_evaluate_the_module_from_within_a_fit(path):
    class Evaluates(Callback):
        def on_train_batch_end(self, trainer, *arguments):
            quiet_trainer().validate(Recorder(), trainer.datamodule, verbose=False)

    assert fitted([flipping_data(path)], callbacks=Evaluates()).trained == fitted([flipping_data(path)]).trained


def test_a_strategy_that_asks_for_training_data_tests_without_any(path):
    class AsksLikeDeepSpeed(SingleDeviceStrategy):
        def setup(self, trainer):
            DeepSpeedStrategy._auto_select_batch_size(self)
            super().setup(trainer)

    model = Recorder()
    data = HDF5DataModule(test=path, batch_size=28)
    quiet_trainer(strategy=AsksLikeDeepSpeed("cpu")).test(model, data, verbose=False)
    assert [rows for _, _, rows in model.validated] == [list(range(28))]
    with pytest.raises(ValueError, match="has no `train` data"):
        data.train_dataloader()


def test_validation_data_may_be_assigned_after_a_fit_without_any(path, tmp_path):
    data = HDF5DataModule(path)
    quiet_trainer(max_steps=1).fit(Recorder(), data)
    data.val = numbered_h5(tmp_path / "b.h5", 3, 100)
    assert [batch["y"].tolist() for batch in data.val_dataloader()] == [[100, 101, 102]]


@pytest.mark.parametrize("kind", ["module", "bare"])
def test_a_lightning_that_lacks_a_private_name_is_refused_before_the_first_batch(path, monkeypatch, kind):
    monkeypatch.delattr(_PredictionLoop, "_get_batch_indices")
    model = Recorder()
    with pytest.raises(
        RuntimeError, match=f"Lightning {lightning.pytorch.__version__}, which lacks .*_get_batch_indices"
    ):
        quiet_trainer(max_epochs=1).fit(model, *DATA[kind](path))
    assert not model.trained
