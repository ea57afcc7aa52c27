"""Small images and a usual chain of transforms, for the tests of back ends and devices."""

import numpy as np
import torch

from batchloom.transforms import Normalize, RandomCrop, RandomFlip
from support import write_h5

CUDA = torch.device("cuda", 0)
IMAGES = np.random.default_rng(0).integers(0, 256, (43, 3, 10, 10), "u1")
CHAIN = [RandomCrop("x", 8, padding=1), RandomFlip("x"), Normalize("x", [120, 110, 100], 60)]


def images_h5(path):
    """`x` is `IMAGES`, and `y` numbers them."""
    return write_h5(path, x=IMAGES, y=np.arange(len(IMAGES)))


def assert_same_on_any_device(batches, expected, atol=0):
    torch.testing.assert_close(batches, expected, atol=atol, rtol=0, check_device=False)
