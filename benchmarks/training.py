"""Training speed as a share of the same Trainer fed one batch that is already on the device.

Whole steps are timed, since reader threads can slow a step without ever making it wait, by holding the GIL. The data
is made on the spot. With --report, it runs the CUDA tests first and prints what a bug report needs.
"""

import argparse
import itertools
import math
import platform
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import h5py
import lightning.pytorch as pl
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import batchloom
from batchloom.kernel.libraries import engine_name
from batchloom.sizes import GIB
from benchmarks.measuring import core_count, print_header, print_row
from benchmarks.resnet import resnet18

CLASSES = 10
FILE_BYTES = GIB  # so that an epoch is long beside the start of its threads
UNCOMPRESSED_BLOCK_ROWS = 256  # a file repeats one block of rows; with gzip, that is one chunk
SECONDS = 3  # of warm-up, and then of timing
CORES_WITHOUT_WORKERS = 2

# For --small.
SMALL_SECONDS = 0.2
SMALL_BATCH_SIZE = 8
SMALL_FILE_BATCHES = 16

# batchloom's options, by the title of their column.
BATCHLOOM_OPTIONS = {"batchloom": {}, "device=cpu": {"device": "cpu"}, "num_threads=4": {"num_threads": 4}}

REPORTED_PACKAGES = ("torch", "lightning", "numpy", "h5py")  # and DALI, whose name depends on the CUDA version
MAX_FAILURES_SHOWN = 20


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 512), nn.ReLU(), nn.Linear(512, CLASSES))


def small_cnn() -> nn.Module:
    """For inputs of 4 x 56 x 56, which its three convolutions reduce to 64 x 6 x 6."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in itertools.pairwise([4, 32, 64, 64]):
        convolution = nn.Conv2d(in_channels, out_channels, kernel_size=3, stride=2)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 6 * 6, CLASSES))


@dataclass(frozen=True)
class TrainingCase:
    """A form of data, and the model that is trained on it."""

    row_shape: tuple[int, ...]
    dtype: str
    chunk_rows: int | None  # of gzip; None is uncompressed
    batch_size: int
    make_network: Callable[[], nn.Module]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * np.dtype(self.dtype).itemsize

    def write(self, path: Path, min_rows: int) -> None:
        """Write rows that are half zeros and half noise, which gzip halves, as it does many real images."""
        rng = np.random.default_rng(0)
        block_rows = self.chunk_rows or UNCOMPRESSED_BLOCK_ROWS
        noise = rng.integers(0, 256, (block_rows, *self.row_shape), np.uint8)
        noise[..., : self.row_shape[-1] // 2] = 0
        block = noise.astype(self.dtype)

        row_count = math.ceil(min_rows / block_rows) * block_rows
        shape = (row_count, *self.row_shape)
        with h5py.File(path, "w") as file:
            file["y"] = rng.integers(0, CLASSES, row_count)
            if self.chunk_rows is None:
                x = file.create_dataset("x", shape, self.dtype)
                for start in range(0, row_count, block_rows):
                    x[start : start + block_rows] = block
            else:
                x = file.create_dataset("x", shape, self.dtype, chunks=block.shape, compression="gzip")
                _fill_with_chunk(x, block)


def _fill_with_chunk(array: h5py.Dataset, chunk: np.ndarray) -> None:
    """Write the same values to every chunk, and compress them only once."""
    array[: len(chunk)] = chunk
    row_origin = [0] * (array.ndim - 1)
    _, compressed = array.id.read_direct_chunk((0, *row_origin))
    for start in range(len(chunk), len(array), len(chunk)):
        array.id.write_direct_chunk((start, *row_origin), compressed)


CASES = {
    "rows-plain, MLP": TrainingCase((28, 28), "u1", chunk_rows=None, batch_size=1024, make_network=mlp),
    "rows-gzip-256, MLP": TrainingCase((28, 28), "u1", chunk_rows=256, batch_size=1024, make_network=mlp),
    "field-gzip, small CNN": TrainingCase((4, 56, 56), "f4", chunk_rows=16, batch_size=128, make_network=small_cnn),
    "image-gzip, ResNet-18": TrainingCase((3, 224, 224), "u1", chunk_rows=1, batch_size=256, make_network=resnet18),
}


class TimedClassifier(pl.LightningModule):
    """Warms up for `seconds`, counts samples for as long again, and then stops the Trainer and sets `rate`."""

    def __init__(self, network: nn.Module, seconds: float) -> None:
        super().__init__()
        self.network = network
        self.seconds = seconds
        self.deadline: float | None = None  # the end of the warm-up, and then of the counting
        self.counting_since: float | None = None
        self.samples = 0
        self.rate = 0.0

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        self.samples += len(batch["y"])
        return nn.functional.cross_entropy(self.network(batch["x"] / 255), batch["y"])

    def on_train_batch_end(self, *args: Any) -> None:
        if self.deadline is None:
            self.deadline = time.perf_counter() + self.seconds
        if time.perf_counter() < self.deadline:
            return

        if self.device.type == "cuda":
            torch.cuda.synchronize()
        now = time.perf_counter()
        if self.counting_since is None:
            self.counting_since = now
            self.deadline = now + self.seconds
            self.samples = 0
        else:
            self.rate = self.samples / (now - self.counting_since)
            self.trainer.should_stop = True

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3, momentum=0.9)


class RepeatedBatch:
    """The ideal loader: one batch, for ever."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(self.batch)


class WholeBatches(torch.utils.data.Dataset):
    """A fast hand-written reader: each item is a batch of consecutive rows."""

    def __init__(self, path: Path, batch_size: int) -> None:
        self.path = path
        self.batch_size = batch_size
        self.x: Any = None  # opened on first use, so that each worker has its own handle
        with h5py.File(path) as file:
            self.y = file["y"][:]

    def __len__(self) -> int:
        return len(self.y) // self.batch_size

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        if self.x is None:
            self.x = h5py.File(self.path)["x"]
        rows = slice(index * self.batch_size, (index + 1) * self.batch_size)
        return {"x": self.x[rows], "y": self.y[rows]}


def training_rate(case: TrainingCase, data: Any, cuda: bool) -> float:
    """Samples a second of training the case's model on this data."""
    model = TimedClassifier(case.make_network(), seconds=SECONDS if cuda else SMALL_SECONDS)
    trainer = pl.Trainer(
        accelerator="cuda" if cuda else "cpu", devices=1, precision=_precision(cuda), max_epochs=-1, barebones=True
    )
    trainer.fit(model, data)
    return model.rate


def _precision(cuda: bool) -> Any:
    if not cuda:
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


def measure_case(case: TrainingCase, workers: int, cuda: bool) -> tuple[float, list[float]]:
    """The rate from one repeated batch, and those of the DataLoader and of each of `BATCHLOOM_OPTIONS`."""
    batch_size = case.batch_size if cuda else SMALL_BATCH_SIZE
    row_count = FILE_BYTES // case.row_bytes if cuda else SMALL_FILE_BATCHES * batch_size
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "data.h5")
        case.write(path, row_count)

        first_batch = WholeBatches(path, batch_size)[0]
        on_device = {key: torch.tensor(values, device="cuda" if cuda else "cpu") for key, values in first_batch.items()}
        ideal_rate = training_rate(case, RepeatedBatch(on_device), cuda)

        rates = [_dataloader_rate(case, WholeBatches(path, batch_size), workers, cuda)]
        for options in BATCHLOOM_OPTIONS.values():
            datamodule = batchloom.HDF5DataModule(path, batch_size=batch_size, **options)
            rates.append(training_rate(case, datamodule, cuda))
    return ideal_rate, rates


def _dataloader_rate(case: TrainingCase, batches: WholeBatches, workers: int, cuda: bool) -> float:
    loader = DataLoader(
        batches, batch_size=None, shuffle=True, num_workers=workers, persistent_workers=True, pin_memory=cuda
    )
    return training_rate(case, loader, cuda)


def print_shares(cuda: bool) -> None:
    workers = max(1, core_count() - CORES_WITHOUT_WORKERS)
    contestants = [f"DataLoader, {workers} workers", *BATCHLOOM_OPTIONS]
    print_header(["Workload, model", "Samples a second from one batch", *contestants])
    for name, case in CASES.items():
        ideal_rate, rates = measure_case(case, workers, cuda)
        shares = [f"{rate / ideal_rate:.0%}" for rate in rates]
        print_row(name, f"{ideal_rate:,.0f}", *shares)


def print_machine(cuda: bool) -> None:
    installed = {package.name: package.version for package in metadata.distributions()}
    reported = sorted(name for name in installed if name in REPORTED_PACKAGES or "nvidia-dali" in name)
    versions = ", ".join(f"{name} {installed[name]}" for name in reported)
    print(
        f"- batchloom {batchloom.__version__} (engine: {engine_name()}), Python {platform.python_version()}, {versions}"
    )

    if cuda:
        device = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    else:
        device = "no GPU in use: a tiny run on the CPU, whose figures mean little"
    print(f"- {platform.platform()}, {core_count()} cores, {device}", flush=True)


def run_cuda_tests() -> int:
    """Print the summary of the tests and their failures, and return pytest's exit status."""
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=no", "-rfE", "--disable-warnings"]
    result = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    lines = (result.stdout or result.stderr).splitlines()

    print(f"- `pytest -m gpu`: {lines[-1]}")
    failures = [line for line in lines if line.startswith(("FAILED", "ERROR"))]
    for failure in failures[:MAX_FAILURES_SHOWN]:
        print(f"  - {failure}")
    return result.returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", action="store_true", help="also run the CUDA tests")
    parser.add_argument("--small", action="store_true", help="a tiny run on the CPU, to try the script")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="lightning")

    cuda = not args.small
    if cuda and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} finds no CUDA device. To try the script without one, add --small.")

    print_machine(cuda)
    status = run_cuda_tests() if args.report else 0
    print_shares(cuda)
    return status


if __name__ == "__main__":
    sys.exit(main())
