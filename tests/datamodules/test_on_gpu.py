"""Whole runs on a CUDA device, against the same runs on the CPU."""

import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything
from support.augmentation import CHAIN, IMAGES, assert_same_on_any_device, images_h5
from support.commands import last_metrics
from support.trainers import BatchRecorder, SaveEverywhere, quiet_trainer

from batchloom import DataMonitor, HDF5DataModule, HDF5Dataset, Loader, PredictionWriter
from batchloom.demos import digits
from batchloom.transforms import Normalize, PerSample, RandomCrop

pytestmark = pytest.mark.gpu
GPU = {"accelerator": "cuda", "devices": 1}


class WithDropout(BatchRecorder):
    def __init__(self):
        super().__init__()
        self.trained = []

    def training_step(self, batch):
        kept = torch.nn.functional.dropout(batch["x"])
        self.trained.append(kept.cpu())
        return (self.weight * kept).square().mean()


class Doubler(BatchRecorder):
    def predict_step(self, batch):
        assert batch["x"].is_cuda
        return 2 * batch["x"].float()


@pytest.fixture
def path(tmp_path):
    return images_h5(tmp_path / "a.h5")


def augmented(path, **options):
    return HDF5DataModule(path, val=0.25, batch_size=4, transform=CHAIN, **options)


@pytest.mark.parametrize("strategy", ["auto", "ddp", "fsdp"])
def test_training_and_validation_get_the_batches_of_the_cpu(path, strategy):
    on_cpu, on_gpu = BatchRecorder(), BatchRecorder()
    quiet_trainer(max_epochs=2).fit(on_cpu, augmented(path))
    quiet_trainer(max_epochs=2, strategy=strategy, callbacks=[DataMonitor()], **GPU).fit(on_gpu, augmented(path))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    assert all(batch["x"].is_cuda for batch in on_gpu.batches + on_gpu.validated)
    assert_same_on_any_device(on_gpu.batches, on_cpu.batches, atol=1e-6)
    assert_same_on_any_device(on_gpu.validated, on_cpu.validated, atol=1e-6)


def test_a_resumed_run_goes_on_with_the_same_batches_and_dropout(path, tmp_path):
    seed_everything(0)
    whole = WithDropout()
    saver = SaveEverywhere(tmp_path, ["on_train_batch_end"])
    quiet_trainer(max_epochs=2, callbacks=[saver], **GPU).fit(whole, augmented(path))
    for checkpoint, steps in saver.saved[2::5]:
        resumed = WithDropout()
        quiet_trainer(max_epochs=2, **GPU).fit(resumed, augmented(path), ckpt_path=checkpoint)
        assert_same_on_any_device(resumed.trained, whole.trained[steps:])
        assert_same_on_any_device(resumed.weight, whole.weight)


def test_a_run_of_the_gpu_resumes_on_the_cpu(path, tmp_path):
    whole, resumed = WithDropout(), BatchRecorder()
    saver = SaveEverywhere(tmp_path, ["on_train_batch_end"])
    quiet_trainer(max_epochs=1, callbacks=[saver], **GPU).fit(whole, augmented(path))
    checkpoint, steps = saver.saved[2]
    quiet_trainer(max_epochs=1).fit(resumed, augmented(path), ckpt_path=checkpoint)
    unbroken = BatchRecorder()
    quiet_trainer(max_epochs=1).fit(unbroken, augmented(path))
    assert_same_on_any_device(resumed.batches, unbroken.batches[steps:])


@pytest.mark.parametrize("patches", [{}, {"patch": [4, 4], "eval_patch_stride": 3}])
def test_predictions_are_written_in_the_order_of_the_file(path, tmp_path, patches):
    data = HDF5DataModule(predict=path, fields=["x"], batch_size=8, **patches)
    trainer = quiet_trainer(callbacks=[PredictionWriter(tmp_path / "out.h5")], **GPU)
    trainer.predict(Doubler(), data, return_predictions=False)
    with h5py.File(tmp_path / "out.h5") as file:
        written = [file[f"prediction/{row}"][:] for row in range(len(IMAGES))] if patches else file["prediction"][:]
    np.testing.assert_allclose(written, 2.0 * IMAGES, atol=1e-3)


def halved(sample):
    return sample | {"x": sample["x"] // 2}


@pytest.mark.parametrize("workers", [0, 2])
def test_workers_start_after_cuda_has(path, workers):
    torch.zeros(1, device="cuda")
    options = {"batch_size": 4, "sample_transform": halved, "transform": CHAIN}
    on_gpu = list(Loader(HDF5Dataset(path), device="cuda", num_workers=workers, **options))
    assert all(batch["x"].is_cuda for batch in on_gpu)
    assert_same_on_any_device(on_gpu, list(Loader(HDF5Dataset(path), **options)), atol=1e-6)


def darkened(image):
    return (image * torch.rand(())).byte()


def assert_trains_as_on_the_cpu(path, steps, last_steps, workers):
    torch.zeros(1, device=GPU["accelerator"])  # before the workers start
    options = {"val": 0.25, "batch_size": 4, "transform": steps + last_steps, "eval_transform": steps}
    on_cpu, on_gpu = BatchRecorder(), BatchRecorder()
    quiet_trainer(max_epochs=2).fit(on_cpu, HDF5DataModule(path, **options))
    quiet_trainer(max_epochs=2, **GPU).fit(on_gpu, HDF5DataModule(path, num_workers=workers, **options))
    assert {batch["x"].device.type for batch in on_gpu.batches + on_gpu.validated} == {GPU["accelerator"]}
    assert_same_on_any_device(on_gpu.batches, on_cpu.batches, atol=1e-5)
    assert_same_on_any_device(on_gpu.validated, on_cpu.validated, atol=1e-5)
    return on_gpu.batches


@pytest.mark.parametrize("workers", [0, 2])
def test_per_sample_runs_between_a_crop_and_normalize(path, workers):
    steps = [RandomCrop("x", 8, padding=1), PerSample(darkened, "x"), Normalize("x")]
    assert_trains_as_on_the_cpu(path, steps, [], workers)


def test_torchvisions_jitter_and_mixup(path):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    mixup = v2.MixUp(num_classes=len(IMAGES))

    def mix(batch):
        return dict(zip("xy", mixup(batch["x"], batch["y"]), strict=True))

    steps = [RandomCrop("x", 8), PerSample(v2.ColorJitter(0.4, 0.4), "x"), Normalize("x", 128, 64)]
    batches = assert_trains_as_on_the_cpu(path, steps, [mix], workers=2)
    assert all((batch["y"] > 0).sum(dim=1).tolist() == [2] * 4 for batch in batches)


def batchloom(*arguments):
    done = subprocess.run([sys.executable, "-m", "batchloom", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_commands_train_evaluate_and_predict(in_tmp_path):
    batchloom("train", "experiment=augmented_digits", "trainer=gpu", "trainer.max_epochs=5", "hydra.run.dir=run")
    assert last_metrics()["val/accuracy"] > 0.8
    checkpoint = "ckpt_path=run/checkpoints/last.ckpt"
    batchloom("evaluate", checkpoint, "trainer=gpu")
    for trainer in ("gpu", "cpu"):
        source = f"datamodule.predict={digits.path()}"
        batchloom("predict", checkpoint, f"trainer={trainer}", source, f"output={trainer}.h5")
    with h5py.File("gpu.h5") as on_gpu, h5py.File("cpu.h5") as on_cpu:
        same_class = on_gpu["prediction"][:].argmax(axis=1) == on_cpu["prediction"][:].argmax(axis=1)
    assert same_class.mean() > 0.99  # a resized integer may be rounded the other way
