"""Crop, flip and normalize to 224 pixels on the CPU, against torchvision per sample under torch's DataLoader.

torchvision is no dependency of batchloom, so this runs in an environment of its own:

    python -m venv ../torchvision-env
    ../torchvision-env/bin/pip install torch==2.14.1 torchvision==0.29.1 -e .
    ../torchvision-env/bin/python -m benchmarks.transforms
"""

import importlib.util
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader

from batchloom import HDF5Dataset, Loader
from batchloom.transforms import Normalize, RandomCrop, RandomFlip
from batchloom.transforms.backends import dali_absence
from benchmarks.measuring import core_count, medians_in_turn, print_header, print_row

IMAGES = 2048
BATCH_SIZE = 64
ROUNDS = 3

# The usual values for ImageNet.
SIDE = 256
CROP = 224
MEAN = [123.7, 116.3, 103.5]
STD = [58.4, 57.1, 57.4]


class TorchvisionDataset(torch.utils.data.Dataset):
    """The baseline at its best: tensors that are already in memory, and no conversion to PIL."""

    def __init__(self, images: np.ndarray) -> None:
        from torchvision.transforms import v2

        self.images = torch.from_numpy(images)
        self.transform = v2.Compose(
            [
                v2.RandomCrop(CROP),
                v2.RandomHorizontalFlip(),
                v2.ToDtype(torch.float32),
                v2.Normalize(MEAN, STD, inplace=True),
            ]
        )

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {"x": self.transform(self.images[index])}


def torchvision_loaders(images: np.ndarray) -> dict[str, DataLoader]:
    cores = core_count()
    loaders = {}
    for workers in sorted({0, cores // 2, cores, cores + 1, 2 * cores}):
        loaders[f"torchvision, {workers} workers"] = DataLoader(
            TorchvisionDataset(images), BATCH_SIZE, shuffle=True, num_workers=workers, persistent_workers=workers > 0
        )
    return loaders


def batchloom_loaders(path: Path) -> dict[str, Loader]:
    transform = [RandomCrop("x", CROP), RandomFlip("x"), Normalize("x", MEAN, STD)]
    backends = ["torch"] if dali_absence() else ["torch", "dali"]
    return {
        f"batchloom, {backend}": Loader(HDF5Dataset(path), batch_size=BATCH_SIZE, transform=transform, backend=backend)
        for backend in backends
    }


def images_per_second(loader: Iterable[Any]) -> float:
    images = 0
    started = time.perf_counter()
    for batch in loader:
        assert batch["x"].shape == (BATCH_SIZE, 3, CROP, CROP)
        assert batch["x"].dtype == torch.float32
        images += len(batch["x"])
    return images / (time.perf_counter() - started)


def main() -> None:
    if importlib.util.find_spec("torchvision") is None:
        raise SystemExit(__doc__)
    images = np.random.default_rng(0).integers(0, 256, (IMAGES, 3, SIDE, SIDE), np.uint8)
    rivals = torchvision_loaders(images)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "images.h5")
        with h5py.File(path, "w") as file:
            file["x"] = images
        loaders = rivals | batchloom_loaders(path)
        measurements = {name: partial(images_per_second, loader) for name, loader in loaders.items()}
        medians_in_turn(measurements, rounds=1)  # a warm-up, which starts the workers
        rates = medians_in_turn(measurements, ROUNDS)

    print(
        f"{IMAGES} images of {SIDE} x {SIDE} pixels, batches of {BATCH_SIZE}, {core_count()} cores, "
        f"torch {torch.__version__}"
    )
    print_header(["Loader", "Images a second", "Times torchvision's best"])
    best_rival = max(rates[name] for name in rivals)
    for name, rate in rates.items():
        print_row(name, f"{rate:,.0f}", f"{rate / best_rival:.2f}")


if __name__ == "__main__":
    main()
