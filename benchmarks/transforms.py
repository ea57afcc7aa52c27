"""Crop, flip and normalize to 224 pixels on the CPU, against torchvision per sample under torch's DataLoader.

torchvision is no dependency of batchloom, so this runs in an environment of its own:

    python -m venv ../torchvision-env
    ../torchvision-env/bin/pip install torch==2.14.1 torchvision==0.29.1 -e .
    ../torchvision-env/bin/python -m benchmarks.transforms
"""

import importlib.util
import os
import statistics
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader

from batchloom import HDF5Dataset, Loader
from batchloom.transforms import Normalize, RandomCrop, RandomFlip
from batchloom.transforms.backends import dali_absence

IMAGES, BATCH, ROUNDS = 2048, 64, 3
MEAN, STD = [123.7, 116.3, 103.5], [58.4, 57.1, 57.4]


class PerSample(torch.utils.data.Dataset):
    """The baseline at its best: tensors that are already in memory, and no conversion to PIL."""

    def __init__(self, images: np.ndarray) -> None:
        from torchvision.transforms import v2

        self.images = torch.from_numpy(images)
        self.transform = v2.Compose(
            [v2.RandomCrop(224), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32), v2.Normalize(MEAN, STD, True)]
        )

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {"x": self.transform(self.images[index])}


def speed(loader) -> float:
    started, images = time.perf_counter(), 0
    for batch in loader:
        assert batch["x"].shape == (BATCH, 3, 224, 224) and batch["x"].dtype == torch.float32
        images += len(batch["x"])
    return images / (time.perf_counter() - started)


def main() -> None:
    if importlib.util.find_spec("torchvision") is None:
        raise SystemExit(__doc__)
    images = np.random.default_rng(0).integers(0, 256, (IMAGES, 3, 256, 256), np.uint8)
    cores = len(os.sched_getaffinity(0))
    theirs = {
        f"torchvision, {workers} workers": DataLoader(
            PerSample(images), BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0
        )
        for workers in sorted({0, cores // 2, cores, cores + 1, 2 * cores})
    }
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(path := Path(folder) / "images.h5", "w") as file:
            file["x"] = images
        chain = [RandomCrop("x", 224), RandomFlip("x"), Normalize("x", MEAN, STD)]
        ours = {
            f"batchloom, {backend}": Loader(HDF5Dataset(path), batch_size=BATCH, transform=chain, backend=backend)
            for backend in (["torch"] if dali_absence() else ["torch", "dali"])
        }
        # In turn, so that a slow spell of the machine hits all. The first round starts the workers.
        rounds = [{name: speed(loader) for name, loader in (theirs | ours).items()} for _ in range(1 + ROUNDS)][1:]
    speeds = {name: statistics.median(times[name] for times in rounds) for name in rounds[0]}
    best = max(speeds[name] for name in theirs)
    print(f"{IMAGES} images of 256 x 256 pixels, batches of {BATCH}, {cores} cores, torch {torch.__version__}\n")
    print("| Loader | Images a second | Times torchvision's best |\n| --- | --- | --- |")
    for name, value in speeds.items():
        print(f"| {name} | {value:,.0f} | {value / best:.2f} |")


if __name__ == "__main__":
    main()
