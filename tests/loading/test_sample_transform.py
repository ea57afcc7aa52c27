"""Per-sample code gives the same batches in any process, and never the same draws twice."""

import os
import random

import numpy as np
import pytest
import torch
from PIL import Image
from support import joined, write_h5

from batchloom import HDF5Dataset, Loader
from batchloom.transforms import Scale

IMAGE = np.random.default_rng(0).integers(0, 256, (24, 24, 3), "u1")


def with_pillow():
    def augment(sample):
        angle = random.uniform(0, 90) + np.random.uniform(0, 90) + 90 * torch.rand(()).item()
        return {"x": np.array(Image.fromarray(sample["x"]).rotate(angle, Image.BILINEAR)), "pid": os.getpid()}

    return augment


def with_torchvision():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    pipeline = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(16), v2.ColorJitter(0.4, 0.4)])
    return lambda sample: {"x": pipeline(sample["x"]), "pid": os.getpid()}


def with_albumentations():
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the network for its latest version
    library = pytest.importorskip("albumentations")

    class Augment:
        def __init__(self):
            self.pipelines = [library.Compose([library.Rotate(p=1), library.OneOf([library.GaussNoise()], p=1)])]

        def __call__(self, sample):
            return {"x": self.pipelines[0](image=sample["x"])["image"], "pid": os.getpid()}

    return Augment()


@pytest.mark.parametrize("make", [with_pillow, with_torchvision, with_albumentations])
@pytest.mark.usefixtures("start_method")
def test_reproducible_on_any_number_of_workers(tmp_path, make):
    dataset = HDF5Dataset(write_h5(tmp_path / "a.h5", x=np.array([IMAGE] * 12)))
    options = {"transform": Scale("x", 2), "seed": 3}
    here = Loader(dataset, sample_transform=make(), batch_size=5, **options)
    in_workers = Loader(dataset, sample_transform=make(), batch_size=2, num_workers=2, **options)
    images = []
    for _ in range(2):
        batches = list(in_workers)
        assert len(set(joined(batches, "pid")) - {os.getpid()}) == 2
        np.testing.assert_array_equal(joined(batches, "x"), joined(here, "x"))
        images += [image.tobytes() for image in joined(batches, "x")]
    assert len(set(images)) == 24
