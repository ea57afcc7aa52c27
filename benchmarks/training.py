"""Training speed as a share of the same Trainer fed one batch that is already on the device.

Whole steps are timed, since reader threads can slow a step without ever making it wait, by holding the GIL. The data
is made on the spot. With --report, it runs the CUDA tests first and prints what a bug report needs.
"""

import argparse
import itertools
import os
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
from batchloom.kernel.choice import kernel
from benchmarks.gpu import ResNet18
from benchmarks.measuring import print_header, print_row

CLASSES = 10
FILE_BYTES = 2**30  # so that an epoch is long beside the start of its threads
SMALL_BATCH = 8
SMALL_FILE_BATCHES = 16
FAILURES_SHOWN = 20


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 512), nn.ReLU(), nn.Linear(512, CLASSES))


def small_cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([4, 32, 64, 64]):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 6 * 6, CLASSES))


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    dtype: str
    chunk_rows: int | None  # of gzip; None is uncompressed
    batch_size: int
    network: Callable[[], nn.Module]

    def write(self, path: Path, rows: int) -> None:
        """Half zeros and half noise, which gzip halves, as it does many real images."""
        rng = np.random.default_rng(0)
        noise = rng.integers(0, 256, (self.chunk_rows or 256, *self.shape), np.uint8)
        noise[..., : self.shape[-1] // 2] = 0
        block = noise.astype(self.dtype)
        rows = -(-rows // len(block)) * len(block)
        storage = {"chunks": block.shape, "compression": "gzip"} if self.chunk_rows else {}
        with h5py.File(path, "w") as file:
            file["y"] = rng.integers(0, CLASSES, rows)
            x = file.create_dataset("x", (rows, *self.shape), self.dtype, **storage)
            x[: len(block)] = block
            origin = (0,) * len(self.shape)
            packed = x.id.read_direct_chunk((0, *origin))[1] if self.chunk_rows else None
            for first in range(len(block), rows, len(block)):
                if packed is None:
                    x[first : first + len(block)] = block
                else:
                    x.id.write_direct_chunk((first, *origin), packed)


CASES = {
    "rows-plain, MLP": Case((28, 28), "u1", None, 1024, mlp),
    "rows-gzip-256, MLP": Case((28, 28), "u1", 256, 1024, mlp),
    "field-gzip, small CNN": Case((4, 56, 56), "f4", 16, 128, small_cnn),
    "image-gzip, ResNet-18": Case((3, 224, 224), "u1", 1, 256, lambda: ResNet18().net),
}


class Timed(pl.LightningModule):
    """Warms up for `seconds`, and then counts samples for as long again."""

    def __init__(self, network: nn.Module, seconds: float) -> None:
        super().__init__()
        self.network = network
        self.seconds = seconds
        self.deadline: float | None = None
        self.counting_since: float | None = None
        self.samples = 0
        self.rate = 0.0

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        self.samples += len(batch["y"])
        return nn.functional.cross_entropy(self.network(batch["x"] / 255), batch["y"])

    def on_train_batch_end(self, *arguments: Any) -> None:
        self.deadline = self.deadline or time.perf_counter() + self.seconds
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
        return torch.optim.SGD(self.parameters(), 1e-3, momentum=0.9)


class Repeated:
    def __init__(self, batch: Any) -> None:
        self.batch = batch

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(self.batch)


class WholeBatches(torch.utils.data.Dataset):
    """A fast hand-written reader: each item is a batch of consecutive rows."""

    def __init__(self, path: Path, size: int) -> None:
        self.path = path
        self.size = size
        self.x: Any = None
        with h5py.File(path) as file:
            self.y = file["y"][:]

    def __len__(self) -> int:
        return len(self.y) // self.size

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        if self.x is None:
            self.x = h5py.File(self.path)["x"]
        rows = slice(index * self.size, (index + 1) * self.size)
        return {"x": self.x[rows], "y": self.y[rows]}


def rate_of(case: Case, data: Any, cuda: bool) -> float:
    model = Timed(case.network(), seconds=3 if cuda else 0.2)
    precision: Any = "16-mixed" if cuda else "32-true"
    if cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        precision = "bf16-mixed"
    accelerator = "cuda" if cuda else "cpu"
    pl.Trainer(accelerator=accelerator, devices=1, precision=precision, max_epochs=-1, barebones=True).fit(model, data)
    return model.rate


def print_shares(cuda: bool) -> None:
    workers = max(1, len(os.sched_getaffinity(0)) - 2)
    contenders = [f"DataLoader, {workers} workers", "batchloom", "device=cpu", "num_threads=4"]
    print_header(["Workload, model", "Samples a second from one batch", *contenders])
    for name, case in CASES.items():
        size = case.batch_size if cuda else SMALL_BATCH
        rows = FILE_BYTES // np.empty(case.shape, case.dtype).nbytes if cuda else SMALL_FILE_BATCHES * size
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "data.h5")
            case.write(path, rows)
            first = WholeBatches(path, size)[0]
            batch = {key: torch.tensor(values, device="cuda" if cuda else "cpu") for key, values in first.items()}
            ideal = rate_of(case, Repeated(batch), cuda)
            reading = {"num_workers": workers, "persistent_workers": True, "pin_memory": cuda}
            rates = [rate_of(case, DataLoader(WholeBatches(path, size), None, shuffle=True, **reading), cuda)]
            for options in ({}, {"device": "cpu"}, {"num_threads": 4}):
                rates.append(rate_of(case, batchloom.HDF5DataModule(path, batch_size=size, **options), cuda))
        print_row(name, f"{ideal:,.0f}", *(f"{rate / ideal:.0%}" for rate in rates))


def print_machine(cuda: bool) -> None:
    packages = {each.name: each.version for each in metadata.distributions()}
    shown = [name for name in packages if name in ("torch", "lightning", "numpy", "h5py") or "nvidia-dali" in name]
    versions = ", ".join(f"{name} {packages[name]}" for name in sorted(shown))
    print(
        f"- batchloom {batchloom.__version__} ({kernel().name} engine), Python {platform.python_version()}, {versions}"
    )
    device = "no GPU in use: a tiny run on the CPU, whose figures mean little"
    if cuda:
        device = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    print(f"- {platform.platform()}, {len(os.sched_getaffinity(0))} cores, {device}", flush=True)


def run_cuda_tests() -> int:
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=no", "-rfE", "--disable-warnings"]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    lines = (done.stdout or done.stderr).splitlines()
    print(f"- `pytest -m gpu`: {lines[-1]}")
    for line in [line for line in lines if line.startswith(("FAILED", "ERROR"))][:FAILURES_SHOWN]:
        print(f"  - {line}")
    return done.returncode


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
