"""The files of the race, made once from Fashion-MNIST so that they compress like real data."""

import gzip
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import batchloom
from benchmarks.measuring import FOLDER

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
SEQ_LEN, SHARD_ROWS = 1024, 5000


@cache
def fashion_mnist(prefix: str = "train") -> tuple[np.ndarray, np.ndarray]:
    if not FASHION_MNIST.is_dir():
        raise SystemExit("The benchmarks need Fashion-MNIST: apt-get install dataset-fashion-mnist")
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION_MNIST / f"{prefix}-{kind}-ubyte.gz").read_bytes()), np.uint8)
        for kind in ("images-idx3", "labels-idx1")
    )
    return images[16:].reshape(-1, 28, 28), labels[8:].astype(np.int64)


def _collage(count: int, channels: int, side: int) -> np.ndarray:
    """Larger images, each channel a square of randomly chosen small ones."""
    small, rng = fashion_mnist()[0], np.random.default_rng(0)
    out = np.empty((count, channels, side, side), np.uint8)
    for top in range(0, side, 28):
        for left in range(0, side, 28):
            out[..., top : top + 28, left : left + 28] = small[rng.integers(len(small), size=(count, channels))]
    return out


CONTENTS = {
    "small": lambda: fashion_mnist()[0],
    "image": lambda: _collage(2048, 3, 224),
    "field": lambda: _collage(8192, 4, 56) / np.float32(255),
}


@dataclass(frozen=True)
class Workload:
    name: str
    batch_size: int
    storage: dict[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        return self.name.split("-")[0]

    @property
    def path(self) -> Path:
        path = FOLDER / self.name
        if not path.exists():
            FOLDER.mkdir(parents=True, exist_ok=True)
            self._write(partial := path.with_suffix(".partial"))
            partial.rename(path)
        return path

    def _write(self, path: Path) -> None:
        if self.kind == "tokens":
            np.random.default_rng(0).integers(50257, size=50_000_000, dtype=np.uint16).tofile(path)
        elif self.kind == "npz":
            path.mkdir(exist_ok=True)
            for shard, (x, y) in enumerate(
                zip(*(np.split(a, 60_000 // SHARD_ROWS) for a in fashion_mnist()), strict=True)
            ):
                np.savez_compressed(path / f"{shard}.npz", x=x, y=y)
        else:
            with h5py.File(path, "w") as file:
                x = file.create_dataset("x", data=CONTENTS[self.kind](), **self.storage)
                file["y"] = fashion_mnist()[1][: len(x)]

    def datamodule(self, **options: Any) -> Any:
        options = {"train": self.path, "batch_size": self.batch_size} | options
        if self.kind == "tokens":
            return batchloom.LanguageModelDataModule(dtype="uint16", seq_len=SEQ_LEN, **options)
        module = batchloom.NPZDataModule if self.kind == "npz" else batchloom.HDF5DataModule
        return module(fields=["x", "y"], **options)

    def first_epoch(self, **options: Any) -> Any:
        """Everything from opening the files to closing them, with nothing kept from before."""
        data = self.datamodule(**options)
        data.setup("fit")
        try:
            yield from data.train_dataloader()
        finally:
            data.teardown("fit")


def _gzip(chunks: Any, **more: Any) -> dict[str, Any]:
    return {"compression": "gzip", "chunks": chunks, **more}


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("small-plain", 256),
        Workload("small-gzip-auto", 256, _gzip(True)),
        Workload("small-gzip-256", 256, _gzip((256, 28, 28))),
        Workload("small-gzip-row", 256, _gzip((1, 28, 28))),
        Workload("image-plain", 64),
        Workload("image-gzip", 64, _gzip((1, 3, 224, 224))),
        Workload("field-gzip", 64, _gzip((16, 4, 56, 56), shuffle=True)),
        Workload("npz-deflated", 256),
        Workload("tokens", 32),
        Workload("small-lzf", 256, {"compression": "lzf", "chunks": (256, 28, 28)}),
    )
}
