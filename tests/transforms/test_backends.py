"""Choosing a back end, the hand-over to CUDA, and training and resuming with augmentation."""

import csv
import importlib.util
import logging
import sys

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from support import joined, write_h5

from batchloom import HDF5DataModule, HDF5Dataset, Loader
from batchloom.cli.main import main
from batchloom.models.classifier import Classifier
from batchloom.transforms import Cast, Normalize, RandomCrop, RandomFlip, Scale
from batchloom.transforms.backends import choose_backend

HAS_DALI = bool(importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"))
needs_dali = pytest.mark.skipif(not HAS_DALI, reason="DALI is absent")
BACKENDS = ["torch", pytest.param("dali", marks=needs_dali)]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
CUDA = torch.device("cuda", 0)
X = np.random.default_rng(0).integers(0, 256, (43, 3, 10, 10), "u1")
CHAIN = [RandomCrop("x", 8, padding=1), RandomFlip("x"), Normalize("x", [120, 110, 100], 60)]


@pytest.fixture
def path(tmp_path):
    return write_h5(tmp_path / "a.h5", x=X, y=np.arange(len(X)))


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "lightning.pytorch.batchloom")
    return lambda: list(dict.fromkeys(record for record in caplog.records if "back end" in record.getMessage()))


def jitter(batch):
    return batch


@pytest.mark.parametrize(
    ("steps", "device", "backend", "reason"),
    [
        (CHAIN, None, "torch", "no Trainer"),
        (CHAIN, torch.device("cpu"), "torch", "cpu, not CUDA"),
        (CHAIN, torch.device("mps"), "torch", "mps, not CUDA"),
        ([], CUDA, "torch", "no transforms"),
        ([*CHAIN, jitter], CUDA, "torch", "the Python transform jitter"),
        ([Cast("x", "bfloat16")], CUDA, "torch", "Cast('x') to bfloat16"),
        pytest.param(CHAIN, CUDA, "dali", "accelerator is CUDA", marks=needs_dali),
    ],
)
def test_auto(steps, device, backend, reason):
    chosen, why = choose_backend("auto", steps, device)
    assert chosen == backend and reason in why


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


class Recorder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.batches, self.validated = torch.nn.Parameter(torch.ones(1)), [], []

    def training_step(self, batch):
        self.batches.append(batch)
        return (self.weight * batch["x"]).square().mean()

    def validation_step(self, batch):
        self.validated.append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(path, backend, accelerator="cpu", ckpt_path=None, max_steps=-1, **options):
    model = Recorder()
    data = HDF5DataModule(path, path, batch_size=8, transform=CHAIN, backend=backend, **options)
    trainer = pl.Trainer(accelerator=accelerator, devices=1, max_epochs=2, max_steps=max_steps, **QUIET)
    trainer.fit(model, data, ckpt_path=ckpt_path)
    return model, trainer


def assert_same(batches, expected, atol=0):
    torch.testing.assert_close(batches, expected, atol=atol, rtol=0, check_device=False)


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
    (line,) = lines()
    assert f"the {chosen} back end" in line.getMessage() and trainer.train_dataloader.stats()["backend"] == chosen
    assert [len(batch["y"]) for batch in whole.batches] == [8, 8, 8, 8, 8, 3] * 2
    on_torch, _ = fit(path, "torch")
    assert_same([whole.batches, whole.validated], [on_torch.batches, on_torch.validated], atol=1e-6)

    first, trainer = fit(path, backend, accelerator, max_steps=4)
    trainer.save_checkpoint(tmp_path / "middle.ckpt")
    rest, _ = fit(path, backend, accelerator, ckpt_path=tmp_path / "middle.ckpt")
    assert_same(first.batches + rest.batches, whole.batches)
    assert_same(rest.weight, whole.weight)


@pytest.mark.parametrize("backend", BACKENDS)
def test_overfit_and_ranks(path, backend):
    options = {"transform": CHAIN, "backend": backend, "global_batch_size": 9}
    loader = Loader(HDF5Dataset(path), overfit=2, **options)
    assert_same(list(loader), list(loader))
    alone = list(Loader(HDF5Dataset(path), **options))
    ranks = [list(Loader(HDF5Dataset(path), rank=rank, world_size=2, **options)) for rank in range(2)]
    for whole, *parts in zip(alone, *ranks, strict=True):
        x, y = joined(parts, "x"), joined(parts, "y")
        np.testing.assert_array_equal(x[y.argsort()], whole["x"][whole["y"].argsort()])


@needs_dali
def test_train_command_with_dali_learns_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step, seen = Classifier.training_step, []

    def training_step(self, batch, batch_idx):
        seen.append(batch)
        return step(self, batch, batch_idx)

    def train(*overrides):
        seen.clear()
        common = ["experiment=augmented_digits", "datamodule.backend=dali", "trainer=cpu", "trainer.max_epochs=3"]
        assert main(["train", *common, "trainer.enable_progress_bar=false", *overrides]) == 0
        return list(seen)

    monkeypatch.setattr(Classifier, "training_step", training_step)
    whole = train("hydra.run.dir=whole")
    with open("whole/metrics.csv") as file:
        (accuracy,) = [row["test/accuracy"] for row in csv.DictReader(file) if row["test/accuracy"]]
    assert float(accuracy) > 0.9 and len(whole) == 120
    first = train("hydra.run.dir=parts", "trainer.max_steps=53")
    assert len(first) == 53
    assert_same(first + train("hydra.run.dir=parts", "ckpt_path=last"), whole)
