"""Choosing a back end, and training and resuming with augmentation."""

import logging
import sys

import numpy as np
import pytest
import torch
from support import joined, write_h5
from support.augmentation import CHAIN, CUDA, assert_same_on_any_device, images_h5
from support.commands import last_metrics, train
from support.trainers import BatchRecorder, quiet_trainer
from support.transforms import needs_dali

from batchloom import HDF5DataModule, HDF5Dataset, Loader
from batchloom.models.classifier import Classifier
from batchloom.transforms import Cast, Scale
from batchloom.transforms.backends import choose_backend

BACKENDS = ["torch", pytest.param("dali", marks=needs_dali)]


@pytest.fixture
def path(tmp_path):
    return images_h5(tmp_path / "a.h5")


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "lightning.pytorch.batchloom")
    return lambda: list(dict.fromkeys(record for record in caplog.records if "back end" in record.getMessage()))


def jitter(batch):
    return batch


@pytest.mark.parametrize(
    ("steps", "device", "backend", "reason"),
    [
        pytest.param(CHAIN, None, "torch", "no Trainer", id="no_trainer"),
        pytest.param(CHAIN, torch.device("cpu"), "torch", "cpu, not CUDA", id="cpu"),
        pytest.param(CHAIN, torch.device("mps"), "torch", "mps, not CUDA", id="mps"),
        pytest.param([], CUDA, "torch", "no transforms", id="no_transforms"),
        pytest.param([*CHAIN, jitter], CUDA, "torch", "the Python transform jitter", id="python_transform"),
        pytest.param([Cast("x", "bfloat16")], CUDA, "torch", "Cast('x') to bfloat16", id="type_that_dali_lacks"),
        pytest.param(CHAIN, CUDA, "dali", "accelerator is CUDA", marks=needs_dali, id="cuda"),
    ],
)
def test_auto(steps, device, backend, reason):
    chosen, why = choose_backend("auto", steps, device)
    assert chosen == backend
    assert reason in why


def test_without_dali(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    assert choose_backend("auto", CHAIN, CUDA) == ("torch", "DALI is not installed")
    with pytest.raises(ImportError, match="pip install nvidia-dali-cuda120"):
        HDF5DataModule(path, backend="dali").setup()


@needs_dali
def test_dali_names_what_it_cannot_run(path, tmp_path):
    with pytest.raises(ValueError, match="DALI cannot run the Python transform jitter"):
        Loader(HDF5Dataset(path), transform=[*CHAIN, jitter], backend="dali")
    spectra = HDF5Dataset(write_h5(tmp_path / "b.h5", x=np.ones((4, 2), "c8")))
    with pytest.raises(ValueError, match=r"DALI cannot run Scale\('x'\) on complex64"):
        list(Loader(spectra, transform=Scale("x", 2), backend="dali"))


def fit(path, backend, accelerator="cpu", ckpt_path=None, max_steps=-1, **options):
    model = BatchRecorder()
    data = HDF5DataModule(path, path, batch_size=8, transform=CHAIN, backend=backend, **options)
    trainer = quiet_trainer(accelerator=accelerator, devices=1, max_epochs=2, max_steps=max_steps)
    trainer.fit(model, data, ckpt_path=ckpt_path)
    return model, trainer


@pytest.mark.parametrize(
    ("backend", "accelerator"),
    [
        ("auto", "cpu"),
        pytest.param("dali", "cpu", marks=needs_dali),
        pytest.param("torch", "cuda", marks=pytest.mark.gpu),
        pytest.param("auto", "cuda", marks=[pytest.mark.gpu, needs_dali]),
    ],
)
def test_fit_and_resume_in_mid_epoch(path, tmp_path, lines, backend, accelerator):
    whole, trainer = fit(path, backend, accelerator)
    chosen = {"cpu": "torch", "cuda": "dali"}[accelerator] if backend == "auto" else backend
    had_choice = chosen == "dali" or accelerator == "cuda"
    assert [f"the {chosen} back end" in line.getMessage() for line in lines()] == [True] * had_choice
    assert trainer.train_dataloader.stats()["backend"] == chosen
    assert [len(batch["y"]) for batch in whole.batches] == [8, 8, 8, 8, 8, 3] * 2
    on_torch, _ = fit(path, "torch")
    assert_same_on_any_device([whole.batches, whole.validated], [on_torch.batches, on_torch.validated], atol=1e-6)

    first, trainer = fit(path, backend, accelerator, max_steps=4)
    trainer.save_checkpoint(tmp_path / "middle.ckpt")
    rest, _ = fit(path, backend, accelerator, ckpt_path=tmp_path / "middle.ckpt")
    assert_same_on_any_device(first.batches + rest.batches, whole.batches)
    assert_same_on_any_device(rest.weight, whole.weight)


@pytest.mark.parametrize("backend", BACKENDS)
def test_overfit_and_ranks(path, backend):
    options = {"transform": CHAIN, "backend": backend, "global_batch_size": 9}
    loader = Loader(HDF5Dataset(path), overfit=2, **options)
    assert_same_on_any_device(list(loader), list(loader))
    alone = list(Loader(HDF5Dataset(path), **options))
    ranks = [list(Loader(HDF5Dataset(path), rank=rank, world_size=2, **options)) for rank in range(2)]
    for whole, *parts in zip(alone, *ranks, strict=True):
        x = joined(parts, "x")
        y = joined(parts, "y")
        np.testing.assert_array_equal(x[y.argsort()], whole["x"][whole["y"].argsort()])


@pytest.mark.slow
@needs_dali
def test_train_command_with_dali_learns_and_resumes(in_tmp_path, monkeypatch):
    real_step = Classifier.training_step
    seen = []

    def training_step(self, batch, batch_idx):
        seen.append(batch)
        return real_step(self, batch, batch_idx)

    def batches_of_run(folder, *overrides):
        seen.clear()
        common = ["experiment=augmented_digits", "datamodule.backend=dali", "trainer.max_epochs=3"]
        assert train(*common, *overrides, folder=folder) == 0
        return list(seen)

    monkeypatch.setattr(Classifier, "training_step", training_step)
    whole = batches_of_run("whole")
    assert len(whole) == 120
    assert last_metrics("whole")["test/accuracy"] > 0.9

    first = batches_of_run("parts", "trainer.max_steps=53")
    rest = batches_of_run("parts", "ckpt_path=last")
    assert len(first) == 53
    assert_same_on_any_device(first + rest, whole)
