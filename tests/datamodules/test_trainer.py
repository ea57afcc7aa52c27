"""The DataModules under a Trainer, with its options."""

import pickle
import warnings

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from omegaconf import OmegaConf
from support import joined, numbered_h5, open_files, reader_threads, values_of
from support.trainers import Recorder, fit, flipping_data, quiet_trainer
from torch.utils.data import TensorDataset

from batchloom import DataError, DataModule, HDF5DataModule, HDF5Dataset, Loader, NPZDataModule
from batchloom.transforms import RandomFlip

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec")


@pytest.fixture
def path(tmp_path):
    return numbered_h5(tmp_path / "a.h5", 60, chunk=4)  # 48 training rows, in 8 batches


def test_all_four_splits(tmp_path):
    for first, split in enumerate(["train", "val", "test", "predict"]):
        np.savez(tmp_path / f"{split}.npz", x=np.ones((10, 6), "f4"), y=np.arange(10) + 10 * first)
    source = tmp_path / "{split}.npz"
    data = NPZDataModule(source, source, source, source, batch_size=4, eval_batch_size=8)
    model = Recorder()
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(model, data)
    trainer.test(model, data, verbose=False)
    assert sorted(model.rows(0)) == list(range(10))
    assert [rows for *_, rows in model.validated] == [[*range(10, 18)], [18, 19], [*range(20, 28)], [28, 29]]
    assert torch.cat(trainer.predict(model, data)).tolist() == list(range(30, 40))
    assert not reader_threads() + open_files(tmp_path)


def test_a_split_that_is_assigned_is_read_anew(path, tmp_path):
    data = HDF5DataModule(predict=path)
    trainer = quiet_trainer()
    trainer.predict(Recorder(), data)
    data.predict = numbered_h5(tmp_path / "b.h5", 3, 100)
    assert torch.cat(trainer.predict(Recorder(), data)).tolist() == [100, 101, 102]


def test_fractions_are_disjoint_and_follow_only_split_seed(path):
    def splits(**options):
        data = HDF5DataModule(train=path, val=0.2, test=0.1, return_index=True, **options)
        return [set(joined(getattr(data, f"{s}_dataloader")(), "index")) for s in ("train", "val", "test")]

    train, val, test = splits()
    assert (len(train), len(val), len(test), train | val | test) == (42, 12, 6, set(range(60)))
    assert splits(seed=4, memory_limit="1MiB") == [train, val, test] != splits(split_seed=1)


def test_a_fraction_of_a_users_dataset():
    data = DataModule(TensorDataset(torch.arange(50)), val=0.2)
    assert sorted([*joined(data.train_dataloader(), 0), *joined(data.val_dataloader(), 0)]) == list(range(50))


def test_printing_shows_splits_fields_and_choices(path):
    shown = str(HDF5DataModule(train=path, val=0.2, test="absent.h5", num_threads=3)).splitlines()
    assert shown[1:3] == [
        "  train has 48 samples of 'x' float32 (6,), 'y' int64 ()",
        "    2 batches of 32, shuffle=global, backend=torch, num_threads=3, memory_limit=1GiB, seed=0",
    ]
    assert "val has 12" in shown[3]
    assert "not shuffled" in shown[4]
    assert "absent.h5" in shown[5]


def test_setup_reports_what_metadata_shows(path, tmp_path):
    with pytest.raises(DataError, match=r"missing\.h5"):
        HDF5DataModule(train=path, val=tmp_path / "missing.h5").setup("fit")
    with pytest.raises(ValueError, match="drop_last"):
        HDF5DataModule(train=path, batch_size=100, drop_last=True).setup("fit")
    with pytest.raises(ValueError, match="no `test` data"):
        quiet_trainer().test(Recorder(), HDF5DataModule(train=path))


def test_overfit_validates_on_the_training_batches(path):
    data = flipping_data(path, overfit=2, val=None)
    assert values_of(data.val_dataloader(), "x") == values_of(data.test_dataloader(), "x")
    model = fit(data, max_epochs=3)
    assert [step[2:] for step in model.trained] == [step[2:] for step in model.trained[:2]] * 3
    assert [rows for *_, rows in model.validated] == [step[2] for step in model.trained]


def test_the_trainers_overfit_batches_freezes_order_and_draws(path):
    steps = [step[2:] for step in fit(flipping_data(path), overfit_batches=2, max_epochs=3).trained]
    assert steps == steps[:2] * 3


@pytest.mark.parametrize(
    ("options", "steps", "validations"),
    [
        pytest.param({"limit_train_batches": 3, "limit_val_batches": 1}, 3, [3, 6], id="counts"),
        pytest.param({"limit_train_batches": 0.5, "limit_val_batches": 0.5}, 4, [4, 8], id="fractions"),
        pytest.param(
            {"val_check_interval": 0.5, "limit_val_batches": 1}, 8, [4, 8, 12, 16], id="validation_in_mid_epoch"
        ),
        pytest.param(
            {"reload_dataloaders_every_n_epochs": 1, "num_sanity_val_steps": 1},
            8,
            [0, 8, 8, 16, 16],
            id="reloading_and_sanity_check",
        ),
    ],
)
def test_trainer_limits_cut_the_same_epochs(path, options, steps, validations):
    full = fit(flipping_data(path), max_epochs=2)
    model = fit(flipping_data(path), max_epochs=2, **options)
    assert model.trained == [step for step in full.trained if step[1] < steps]
    assert [step for step, *_ in model.validated] == validations
    assert not reader_threads() + open_files(path)


def test_fast_dev_run_then_a_full_fit(path):
    data = flipping_data(path)
    assert len(fit(data, fast_dev_run=True).trained) == 1
    assert fit(data, max_epochs=2).trained == fit(flipping_data(path), max_epochs=2).trained


def test_a_second_fit_goes_on_with_the_next_epoch(path):
    trainer = quiet_trainer(max_epochs=1)
    model = Recorder()
    data = flipping_data(path)
    trainer.fit(model, data)
    assert len(list(data.train_dataloader())) == 8
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, data)
    assert model.trained == fit(flipping_data(path), max_epochs=2).trained


def test_batch_size_may_change_between_epochs(path):
    class Doubling(Callback):
        def on_train_epoch_end(self, trainer, model):
            trainer.datamodule.batch_size *= 2

    model = fit(flipping_data(path), callbacks=Doubling(), max_epochs=2, reload_dataloaders_every_n_epochs=1)
    assert [len(step[2]) for step in model.trained] == [6] * 8 + [12] * 4
    with pytest.warns(UserWarning, match="reload_dataloaders_every_n_epochs=1"):
        fit(flipping_data(path), callbacks=Doubling(), max_epochs=2)


def test_several_validation_loaders(path, tmp_path):
    other = numbered_h5(tmp_path / "b.h5", 3, 100)
    model = fit(flipping_data(path, val={"near": [other, other], "far": {"path": other, "rows": "0:2"}}), max_epochs=1)
    assert [entry[1:] for entry in model.validated] == [(0, [100, 101, 102] * 2), (1, [100, 101])]


def test_load_from_checkpoint_rebuilds_the_module_or_asks_for_what_it_lacks(path, tmp_path):
    def saved(**options):
        trainer = quiet_trainer(max_epochs=1)
        data = HDF5DataModule(val=np.float64(0.2), batch_size=np.int64(5), **options)
        trainer.fit(Recorder(), data)
        trainer.save_checkpoint(tmp_path / "a.ckpt")
        return data

    fields = OmegaConf.create({"x": "x", "y": "y"})
    data = saved(
        train={"path": tmp_path / "a.h5", "rows": slice(5, 50)}, fields=fields, transform=[RandomFlip("x", 0.3)]
    )
    loaded = HDF5DataModule.load_from_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    assert values_of(loaded.train_dataloader(), "x") == values_of(data.train_dataloader(), "x")
    saved(train=path, transform=lambda batch: batch)
    with pytest.raises(ValueError, match=r"load_from_checkpoint\(path, transform=...\)"):
        HDF5DataModule.load_from_checkpoint(tmp_path / "a.ckpt")


def test_a_set_up_module_pickles_without_its_data(path):
    data = flipping_data(path)
    list(data.train_dataloader())
    assert values_of(pickle.loads(pickle.dumps(data)).train_dataloader()) == values_of(data.train_dataloader())


class Bare(LightningModule):
    def __init__(self, seed: int = 5):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(6, 1)

    def training_step(self, batch):
        return self.layer(batch["x"]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


@pytest.mark.parametrize(("model", "val"), [(Recorder, 0.2), (Bare, None)])
@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_a_default_run_and_its_resume_warn_of_nothing_and_show_the_total(path, tmp_path, model, val, bar):
    class Bar(bar):
        def on_train_batch_end(self, trainer, *args):
            if bar is TQDMProgressBar:
                totals.add(self.train_progress_bar.total)
            else:
                totals.add(self.progress._tasks[self.train_progress_bar_id].total)
            trainer.should_stop = trainer.global_step == 3

    totals = set()
    checkpoint = None
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", ResourceWarning)  # of files that other tests left open
        warnings.filterwarnings("ignore", ".*LeafSpec")
        warnings.filterwarnings("ignore", "Experiment logs directory")
        for stop in (True, False):
            options = {"logger": CSVLogger(tmp_path), "log_every_n_steps": 1, "num_sanity_val_steps": 2}
            trainer = quiet_trainer(max_epochs=2, enable_progress_bar=True, callbacks=Bar(), **options)
            trainer.fit(model(), HDF5DataModule(train=path, val=val, batch_size=6), ckpt_path=checkpoint)
            checkpoint = tmp_path / f"{stop}.ckpt"
            trainer.save_checkpoint(checkpoint)
    assert totals == {8 if val else 10}


def test_a_plain_loader_follows_the_trainers_epochs(path, tmp_path):
    reference = Loader(HDF5Dataset(path), batch_size=6)
    model = Recorder()
    quiet_trainer(max_epochs=2, limit_train_batches=3).fit(model, Loader(HDF5Dataset(path), batch_size=6))
    assert [step[2] for step in model.trained] == values_of(reference)[:3] + values_of(reference)[:3]
