"""The files of the race, made once from Fashion-MNIST so that they compress like real data."""

import gzip
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import batchloom
from benchmarks.measuring import FOLDER

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
SIDE = 28  # of its images, in pixels
IMAGES_HEADER_BYTES = 16
LABELS_HEADER_BYTES = 8

IMAGE_ROWS = 2048
FIELD_ROWS = 8192
SHARD_ROWS = 5000  # in each NPZ file
TOKEN_COUNT = 50_000_000
VOCAB_SIZE = 50_257  # GPT-2's
SEQ_LEN = 1024


@cache
def fashion_mnist(split: str = "train") -> tuple[np.ndarray, np.ndarray]:
    """The images and the labels of `train` or `t10k`."""
    if not FASHION_MNIST.is_dir():
        raise SystemExit("The benchmarks need Fashion-MNIST: apt-get install dataset-fashion-mnist")
    images = _read_idx(f"{split}-images-idx3-ubyte.gz", IMAGES_HEADER_BYTES)
    labels = _read_idx(f"{split}-labels-idx1-ubyte.gz", LABELS_HEADER_BYTES)
    return images.reshape(-1, SIDE, SIDE), labels.astype(np.int64)


def _read_idx(name: str, header_bytes: int) -> np.ndarray:
    content = gzip.decompress((FASHION_MNIST / name).read_bytes())
    return np.frombuffer(content, np.uint8, offset=header_bytes)


def collages(count: int, channels: int, side: int) -> np.ndarray:
    """Larger images, each channel a square of randomly chosen small ones."""
    small_images, _ = fashion_mnist()
    rng = np.random.default_rng(0)
    collages = np.empty((count, channels, side, side), np.uint8)
    for top in range(0, side, SIDE):
        for left in range(0, side, SIDE):
            chosen = rng.integers(len(small_images), size=(count, channels))
            collages[..., top : top + SIDE, left : left + SIDE] = small_images[chosen]
    return collages


@dataclass(frozen=True)
class Workload:
    """Data in one form of storage, with the batch size at which it is read. All but tokens have fields `x` and `y`."""

    name: str
    batch_size: int
    storage: dict[str, Any] = field(default_factory=dict)  # options of h5py's `create_dataset`, for `x`

    @property
    def kind(self) -> str:
        """`small`, `image` or `field` for an HDF5 file of such rows, `npz` for a folder of shards, or `tokens`."""
        return self.name.split("-")[0]

    @property
    def path(self) -> Path:
        """The file or folder, which is written on first use."""
        path = FOLDER / self.name
        if not path.exists():
            FOLDER.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_suffix(".partial")
            self._write(unfinished)
            unfinished.rename(path)
        return path

    @property
    def files(self) -> list[Path]:
        return sorted(self.path.iterdir()) if self.kind == "npz" else [self.path]

    def datamodule(self, **options: Any) -> Any:
        options = {"train": self.path, "batch_size": self.batch_size} | options
        if self.kind == "tokens":
            return batchloom.LanguageModelDataModule(dtype="uint16", seq_len=SEQ_LEN, **options)
        if self.kind == "npz":
            return batchloom.NPZDataModule(fields=["x", "y"], **options)
        return batchloom.HDF5DataModule(fields=["x", "y"], **options)

    def first_epoch(self, **options: Any) -> Iterator[Any]:
        """Everything from opening the files to closing them, with nothing kept from before."""
        datamodule = self.datamodule(**options)
        datamodule.setup("fit")
        try:
            yield from datamodule.train_dataloader()
        finally:
            datamodule.teardown("fit")

    def _write(self, path: Path) -> None:
        if self.kind == "tokens":
            tokens = np.random.default_rng(0).integers(VOCAB_SIZE, size=TOKEN_COUNT, dtype=np.uint16)
            tokens.tofile(path)
        elif self.kind == "npz":
            _write_shards(path)
        else:
            self._write_hdf5(path)

    def _write_hdf5(self, path: Path) -> None:
        x, labels = fashion_mnist()
        if self.kind == "image":
            x = collages(IMAGE_ROWS, channels=3, side=224)
        elif self.kind == "field":
            x = collages(FIELD_ROWS, channels=4, side=56) / np.float32(255)

        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=x, **self.storage)
            file["y"] = labels[: len(x)]


def _write_shards(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    images, labels = fashion_mnist()
    for shard, start in enumerate(range(0, len(images), SHARD_ROWS)):
        rows = slice(start, start + SHARD_ROWS)
        np.savez_compressed(folder / f"{shard}.npz", x=images[rows], y=labels[rows])


def _gzip(chunks: Any, **options: Any) -> dict[str, Any]:
    return {"compression": "gzip", "chunks": chunks, **options}


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("small-plain", batch_size=256),
        Workload("small-gzip-auto", batch_size=256, storage=_gzip(chunks=True)),
        Workload("small-gzip-256", batch_size=256, storage=_gzip(chunks=(256, 28, 28))),
        Workload("small-gzip-row", batch_size=256, storage=_gzip(chunks=(1, 28, 28))),
        Workload("image-plain", batch_size=64),
        Workload("image-gzip", batch_size=64, storage=_gzip(chunks=(1, 3, 224, 224))),
        Workload("field-gzip", batch_size=64, storage=_gzip(chunks=(16, 4, 56, 56), shuffle=True)),
        Workload("npz-deflated", batch_size=256),
        Workload("tokens", batch_size=32),
        Workload("small-lzf", batch_size=256, storage={"compression": "lzf", "chunks": (256, 28, 28)}),
    )
}
