"""Images a second, and the share of time that a ResNet-18 training step waits, for DataLoader and each back end.

On a machine without CUDA, or with --small, it runs a tiny version on the CPU, whose figures mean little.
"""

import argparse
import io
import math
import random
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
from benchmarks.measuring import core_count, print_header, print_row
from benchmarks.resnet import CLASSES, resnet18

# The usual values for ImageNet. The sizes of the images go with a crop of `USUAL_CROP`, and are scaled for others.
MEAN = [123.7, 116.3, 103.5]
STD = [58.4, 57.1, 57.4]
USUAL_CROP = 224
RESIZED_SIDE = 256
JPEG_WIDTH = 500
JPEG_HEIGHT = 375
MIN_CROP_AREA = 0.08  # as a share of the image
MAX_CROP_ASPECT = 4 / 3

DISTINCT_IMAGES = 64
NOISE_GRAIN = 4  # the images are random pixels, enlarged so many times
MAX_DEFAULT_WORKERS = 16


@dataclass(frozen=True)
class Size:
    """The size of a run."""

    crop: int  # the side of the model's input, in pixels
    batch: int
    steps: int  # that are timed
    warm_up: int  # steps: more than any loader makes ahead while the first steps are slow


FULL_SIZE = Size(crop=224, batch=128, steps=150, warm_up=50)
SMALL_SIZE = Size(crop=32, batch=8, steps=4, warm_up=1)


def write_images(path: Path, size: Size) -> None:
    """Write the same few images again and again: as square `pixels`, and as `jpeg` files."""
    rng = np.random.default_rng(0)
    images = [_random_image(rng, size.crop) for _ in range(DISTINCT_IMAGES)]
    side = size.crop * RESIZED_SIDE // USUAL_CROP
    pixels = np.array([np.asarray(image.resize((side, side))).transpose(2, 0, 1) for image in images])
    jpegs = [_encode_jpeg(image) for image in images]

    row_count = size.batch * (size.warm_up + size.steps)
    with h5py.File(path, "w") as file:
        file["y"] = rng.integers(0, CLASSES, row_count)
        stored_pixels = file.create_dataset("pixels", (row_count, 3, side, side), np.uint8)
        stored_jpegs = file.create_dataset("jpeg", (row_count,), h5py.vlen_dtype(np.uint8))
        for row in range(row_count):
            stored_pixels[row] = pixels[row % DISTINCT_IMAGES]
            stored_jpegs[row] = jpegs[row % DISTINCT_IMAGES]


def _random_image(rng: np.random.Generator, crop: int) -> Image.Image:
    width = crop * JPEG_WIDTH // USUAL_CROP
    height = crop * JPEG_HEIGHT // USUAL_CROP
    noise = rng.integers(0, 256, (height // NOISE_GRAIN, width // NOISE_GRAIN, 3), np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)


def _encode_jpeg(image: Image.Image) -> np.ndarray:
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=90)
    return np.frombuffer(stream.getvalue(), np.uint8)


class PillowDataset(torch.utils.data.Dataset):
    """The usual recipe: it reads, crops, flips and normalizes one image at a time, with h5py and Pillow."""

    def __init__(self, path: Path, field: str, crop: int) -> None:
        self.path = path
        self.field = field
        self.crop = crop
        self.mean = torch.tensor(MEAN).view(3, 1, 1)
        self.std = torch.tensor(STD).view(3, 1, 1)
        self.images: Any = None  # opened on first use, so that each worker has its own handle
        with h5py.File(path) as file:
            self.labels = file["y"][:]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self.images is None:
            self.images = h5py.File(self.path)[self.field]

        stored = self.images[index]
        image = self._decode_and_resize_crop(stored) if self.field == "jpeg" else self._crop(stored)
        if random.random() < 0.5:
            image = image.flip(-1)
        normalized = image.contiguous().float().sub_(self.mean).div_(self.std)
        return {"x": normalized, "y": self.labels[index]}

    def _crop(self, pixels: np.ndarray) -> torch.Tensor:
        _, height, width = pixels.shape
        top = random.randint(0, height - self.crop)
        left = random.randint(0, width - self.crop)
        return torch.from_numpy(pixels)[:, top : top + self.crop, left : left + self.crop]

    def _decode_and_resize_crop(self, jpeg: np.ndarray) -> torch.Tensor:
        image = Image.open(io.BytesIO(jpeg)).convert("RGB")
        image = image.resize((self.crop, self.crop), Image.Resampling.BILINEAR, box=_random_box(image))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def _random_box(image: Image.Image) -> tuple[int, int, int, int]:
    """The left, top, right and bottom of a box of random area and aspect inside the image."""
    while True:
        area = image.width * image.height * random.uniform(MIN_CROP_AREA, 1)
        aspect = MAX_CROP_ASPECT ** random.uniform(-1, 1)
        width = round(math.sqrt(area * aspect))
        height = round(math.sqrt(area / aspect))
        if width <= image.width and height <= image.height:
            break

    left = random.randint(0, image.width - width)
    top = random.randint(0, image.height - height)
    return left, top, left + width, top + height


class TimedResNet(pl.LightningModule):
    """Times its steps on the model's own CUDA stream, so that waiting for a copy counts as waiting."""

    def __init__(self) -> None:
        super().__init__()
        self.network = resnet18()
        self.timestamps: list[Any] = []  # the start and the end of each step: CUDA events, or seconds

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        self._record_timestamp()
        return nn.functional.cross_entropy(self.network(batch["x"]), batch["y"])

    def on_train_batch_end(self, *args: object) -> None:
        self._record_timestamp()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)

    def step_times(self) -> tuple[np.ndarray, np.ndarray]:
        """When each step started, and when it ended, in seconds."""
        first = self.timestamps[0]
        if isinstance(first, float):
            seconds = np.array(self.timestamps)
        else:
            self.timestamps[-1].synchronize()
            milliseconds = np.array([first.elapsed_time(event) for event in self.timestamps])
            seconds = milliseconds / 1000
        return seconds[0::2], seconds[1::2]

    def _record_timestamp(self) -> None:
        if self.device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self.timestamps.append(event)
        else:
            self.timestamps.append(time.perf_counter())


def train(data: Any, size: Size, cuda: bool) -> tuple[float, float]:
    """Images a second after the warm-up, and the share of that time which is spent between steps."""
    model = TimedResNet()
    trainer = pl.Trainer(
        accelerator="cuda" if cuda else "cpu",
        devices=1,
        precision="16-mixed" if cuda else "32-true",
        benchmark=True,
        max_epochs=1,
        barebones=True,
    )
    trainer.fit(model, data)

    starts, ends = model.step_times()
    seconds = ends[-1] - ends[size.warm_up - 1]
    step_seconds = (ends - starts)[size.warm_up :].sum()
    return size.steps * size.batch / seconds, 1 - step_seconds / seconds


def contestants(path: Path, field: str, size: Size, workers: int, cuda: bool) -> dict[str, Any]:
    """The data to train on, by name: first torch's DataLoader, and then batchloom with each back end."""
    name = f"DataLoader, {workers} workers"
    if cuda:
        name += ", pin_memory"
    dataset = PillowDataset(path, field, size.crop)
    data_by_name = {name: DataLoader(dataset, size.batch, shuffle=True, num_workers=workers, pin_memory=cuda)}

    crop = [DecodeImage("x"), RandomResizedCrop("x", size.crop)] if field == "jpeg" else [RandomCrop("x", size.crop)]
    backends = ["torch"] if dali_absence() else ["torch", "dali"]
    for backend in backends:
        data_by_name[f"batchloom, {backend}"] = HDF5DataModule(
            path,
            fields={"x": field, "y": "y"},
            batch_size=size.batch,
            transform=[*crop, RandomFlip("x"), Normalize("x", MEAN, STD)],
            backend=backend,
        )
    return data_by_name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny run on the CPU")
    parser.add_argument("--workers", type=int, default=min(MAX_DEFAULT_WORKERS, core_count()), help="for DataLoader")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="lightning")

    cuda = torch.cuda.is_available() and not args.small
    size = FULL_SIZE if cuda else SMALL_SIZE
    device = torch.cuda.get_device_name() if cuda else "The CPU, in the small version"
    print(f"{device}: {size}")
    print_header(["Stored as", "Loader", "Images a second", "Times DataLoader", "The step waits"])

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "images.h5")
        write_images(path, size)
        for field in ("pixels", "jpeg"):
            baseline_rate = None
            for name, data in contestants(path, field, size, args.workers, cuda).items():
                rate, waiting_share = train(data, size, cuda)
                if baseline_rate is None:
                    baseline_rate = rate
                print_row(field, name, f"{rate:,.0f}", f"{rate / baseline_rate:.2f}", f"{waiting_share:.0%}")

    if absence := dali_absence():
        print(f"\n{absence}, so its back end was left out.")


if __name__ == "__main__":
    main()
