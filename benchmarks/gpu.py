"""Images a second, and the share of time that a ResNet-18 training step waits, for DataLoader and each back end.

On a machine without CUDA, or with --small, it runs a tiny version on the CPU, whose figures mean little.
"""

import argparse
import io
import logging
import os
import random
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import h5py
import lightning.pytorch as pl
import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

from batchloom import HDF5DataModule
from batchloom.transforms import DecodeImage, Normalize, RandomCrop, RandomFlip, RandomResizedCrop
from batchloom.transforms.backends import dali_absence

MEAN, STD = [123.7, 116.3, 103.5], [58.4, 57.1, 57.4]
DISTINCT_IMAGES = 64


@dataclass
class Size:
    crop: int
    batch: int
    steps: int
    warm_up: int  # more than any loader makes ahead while the first steps are slow


def write_data(path: Path, size: Size) -> None:
    rng, count, side = np.random.default_rng(0), size.batch * (size.warm_up + size.steps), size.crop * 8 // 7
    shape = (size.crop * 500 // 224, size.crop * 375 // 224)
    seeds = (rng.integers(0, 256, (shape[1] // 4, shape[0] // 4, 3), np.uint8) for _ in range(DISTINCT_IMAGES))
    pictures = [Image.fromarray(seed).resize(shape, Image.Resampling.BICUBIC) for seed in seeds]
    pixels = np.array([np.asarray(picture.resize((side, side))).transpose(2, 0, 1) for picture in pictures])
    files = np.empty(DISTINCT_IMAGES, object)
    for at, picture in enumerate(pictures):
        picture.save(stream := io.BytesIO(), "JPEG", quality=90)
        files[at] = np.frombuffer(stream.getvalue(), np.uint8)
    with h5py.File(path, "w") as file:
        file["y"] = rng.integers(0, 1000, count)
        stored = file.create_dataset("pixels", (count, *pixels.shape[1:]), np.uint8)
        encoded = file.create_dataset("jpeg", (count,), h5py.vlen_dtype(np.uint8))
        for row in range(count):
            stored[row], encoded[row] = pixels[row % DISTINCT_IMAGES], files[row % DISTINCT_IMAGES]


class PerSample(torch.utils.data.Dataset):
    """The usual recipe, with h5py and Pillow."""

    def __init__(self, path: Path, field: str, crop: int) -> None:
        self.path, self.field, self.crop, self.rows = path, field, crop, None
        with h5py.File(path) as file:
            self.labels = file["y"][:]
        self.mean, self.std = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict:
        if self.rows is None:
            self.rows = h5py.File(self.path)[self.field]
        x = self._decoded(self.rows[index]) if self.field == "jpeg" else self._cropped(self.rows[index])
        x = x.flip(-1) if random.random() < 0.5 else x
        return {"x": x.contiguous().float().sub_(self.mean).div_(self.std), "y": self.labels[index]}

    def _cropped(self, image: np.ndarray) -> torch.Tensor:
        top, left = (random.randint(0, side - self.crop) for side in image.shape[1:])
        return torch.from_numpy(image)[:, top : top + self.crop, left : left + self.crop]

    def _decoded(self, data: np.ndarray) -> torch.Tensor:
        image = Image.open(io.BytesIO(data)).convert("RGB")
        while True:
            area, ratio = image.width * image.height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
            width, height = round((area * ratio) ** 0.5), round((area / ratio) ** 0.5)
            if width <= image.width and height <= image.height:
                break
        left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
        image = image.resize((self.crop,) * 2, Image.Resampling.BILINEAR, (left, top, left + width, top + height))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3))
        self.skip = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.body(x) + self.skip(x)).relu()


class ResNet18(pl.LightningModule):
    """Times its steps on the model's own stream, so that waiting for a copy counts as waiting."""

    def __init__(self) -> None:
        super().__init__()
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        stem = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
        self.net = nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)
        self.marks = []  # the start and end of each step

    def mark(self) -> None:
        if self.device.type == "cuda":
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()
        else:
            self.marks.append(time.perf_counter())

    def times(self) -> np.ndarray:
        if not isinstance(self.marks[0], float):
            self.marks[-1].synchronize()
            return np.array([self.marks[0].elapsed_time(mark) / 1000 for mark in self.marks]).reshape(-1, 2)
        return np.reshape(self.marks, (-1, 2))

    def training_step(self, batch: dict) -> torch.Tensor:
        self.mark()
        return nn.functional.cross_entropy(self.net(batch["x"]), batch["y"])

    def on_train_batch_end(self, *arguments: object) -> None:
        self.mark()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def train(data: object, size: Size, cuda: bool) -> tuple[float, float]:
    """Images a second, and the share of the time between steps."""
    model = ResNet18()
    pl.Trainer(
        accelerator="cuda" if cuda else "cpu",
        devices=1,
        precision="16-mixed" if cuda else "32-true",
        benchmark=True,
        max_epochs=1,
        barebones=True,
    ).fit(model, data)
    starts, ends = model.times().T
    seconds, working = ends[-1] - ends[size.warm_up - 1], (ends - starts)[size.warm_up :].sum()
    return size.steps * size.batch / seconds, 1 - working / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny run on the CPU")
    parser.add_argument("--workers", type=int, default=min(16, len(os.sched_getaffinity(0))), help="for DataLoader")
    args = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    cuda = torch.cuda.is_available() and not args.small
    size = Size(224, 128, 150, 50) if cuda else Size(32, 8, 4, 1)
    chains = {
        "pixels": [RandomCrop("x", size.crop)],
        "jpeg": [DecodeImage("x"), RandomResizedCrop("x", size.crop)],
    }
    print(f"{torch.cuda.get_device_name() if cuda else 'The CPU, in the small version'}: {size}\n")
    print("| Stored as | Loader | Images a second | Times DataLoader | The step waits |" + "\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        write_data(path := Path(folder) / "images.h5", size)
        for field, chain in chains.items():
            baseline = DataLoader(
                PerSample(path, field, size.crop), size.batch, shuffle=True, num_workers=args.workers, pin_memory=cuda
            )
            contenders = {f"DataLoader, {args.workers} workers{', pin_memory' * cuda}": baseline}
            for backend in ["torch"] if dali_absence() else ["torch", "dali"]:
                contenders[f"batchloom, {backend}"] = HDF5DataModule(
                    path,
                    fields={"x": field, "y": "y"},
                    batch_size=size.batch,
                    transform=[*chain, RandomFlip("x"), Normalize("x", MEAN, STD)],
                    backend=backend,
                )
            speeds = []
            for name, data in contenders.items():
                speed, waiting = train(data, size, cuda)
                speeds.append(speed)
                print(f"| {field} | {name} | {speed:,.0f} | {speed / speeds[0]:.2f} | {waiting:.0%} |", flush=True)
    if absence := dali_absence():
        print(f"\n{absence}, so its back end was left out.")


if __name__ == "__main__":
    main()
