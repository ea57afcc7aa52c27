"""The loaders that people would otherwise convert to, each at the best of several settings."""

import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import grain
import h5py
import litdata
import numpy as np
import torch
from tensordict import TensorDict

from benchmarks.measuring import FOLDER, Epoch, print_header, print_row, speed
from benchmarks.readers import WORKER_COUNTS, HDF5Rows
from benchmarks.workloads import WORKLOADS, Workload

# Each uncompressed workload, which the other loaders convert, and its gzip counterpart.
GZIP_COUNTERPARTS = {"small-plain": "small-gzip-256", "image-plain": "image-gzip"}

# It writes a workload into a folder in one loader's format, and returns that loader with each setting to try.
Converter = Callable[[Workload, Path], list[Epoch]]


def load_arrays(workload: Workload) -> dict[str, np.ndarray]:
    with h5py.File(workload.path) as file:
        return {"x": file["x"][:], "y": file["y"][:]}


def convert_for_litdata(workload: Workload, folder: Path) -> list[Epoch]:
    arrays = load_arrays(workload)
    writer = litdata.streaming.Cache(str(folder), chunk_bytes="64MB")
    for row, (x, y) in enumerate(zip(arrays["x"], arrays["y"].tolist(), strict=True)):
        writer[row] = {"x": x, "y": y}
    writer.done()
    writer.merge()

    def epoch(workers: int) -> Any:
        dataset = litdata.StreamingDataset(str(folder), shuffle=True)
        return litdata.StreamingDataLoader(dataset, batch_size=workload.batch_size, num_workers=workers)

    return [partial(epoch, workers) for workers in WORKER_COUNTS]


class MappedNPYRows:
    """A source for Grain that takes one row of two mapped NPY files."""

    def __init__(self, folder: Path) -> None:
        self.x = np.asarray(np.load(folder / "x.npy", mmap_mode="r"))
        self.y = np.asarray(np.load(folder / "y.npy", mmap_mode="r"))

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {"x": self.x[row], "y": self.y[row]}


def convert_for_grain(workload: Workload, folder: Path) -> list[Epoch]:
    """Grain reads mapped NPY files, its fastest source here, and also the HDF5 file itself."""
    for key, values in load_arrays(workload).items():
        np.save(folder / f"{key}.npy", values)

    def epoch(open_source: Callable[[], Any], threads: int) -> Any:
        batches = grain.MapDataset.source(open_source()).shuffle(seed=0).batch(workload.batch_size)
        return batches.to_iter_dataset(grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads))

    sources = [partial(MappedNPYRows, folder), partial(HDF5Rows, workload.path)]
    return [partial(epoch, open_source, threads) for open_source in sources for threads in WORKER_COUNTS]


def convert_for_tensordict(workload: Workload, folder: Path) -> list[Epoch]:
    arrays = load_arrays(workload)
    TensorDict(arrays, batch_size=[len(arrays["y"])]).memmap(folder)

    def by_indexing(mapped: TensorDict, rows: torch.Tensor) -> dict[str, torch.Tensor]:
        return dict(mapped[rows].items())

    def by_index_select(mapped: TensorDict, rows: torch.Tensor) -> dict[str, torch.Tensor]:
        return {key: values.index_select(0, rows) for key, values in mapped.items()}

    def epoch(gather: Callable[[TensorDict, torch.Tensor], Any]) -> Iterator[Any]:
        mapped = TensorDict.load_memmap(folder)
        for rows in torch.randperm(len(mapped)).split(workload.batch_size):
            yield gather(mapped, rows)

    return [partial(epoch, by_indexing), partial(epoch, by_index_select)]


CONVERTERS: dict[str, Converter] = {
    "LitData": convert_for_litdata,
    "Grain": convert_for_grain,
    "TensorDict": convert_for_tensordict,
}


def convert_and_time(loader_name: str, workload: Workload) -> tuple[float, float]:
    """The seconds that converting takes, and the loader's samples a second with its best setting."""
    folder = FOLDER / f"converted-{loader_name}"
    folder.mkdir(exist_ok=True)
    try:
        started = time.perf_counter()
        epochs = CONVERTERS[loader_name](workload, folder)
        conversion_seconds = time.perf_counter() - started

        fastest = max(epochs, key=lambda epoch: speed(epoch, runs=1, most_seconds=1))
        return conversion_seconds, speed(fastest, most_seconds=1)
    finally:
        shutil.rmtree(folder)


def main() -> None:
    print_header(
        ["Workload", "Loader", "Conversion (s)", "batchloom, times it", "batchloom on the gzip file, times it"]
    )
    for plain_name, gzip_name in GZIP_COUNTERPARTS.items():
        plain_rate = speed(WORKLOADS[plain_name].first_epoch)
        gzip_rate = speed(WORKLOADS[gzip_name].first_epoch)
        for loader_name in CONVERTERS:
            seconds, rate = convert_and_time(loader_name, WORKLOADS[plain_name])
            print_row(plain_name, loader_name, f"{seconds:.1f}", f"{plain_rate / rate:.2f}", f"{gzip_rate / rate:.2f}")


if __name__ == "__main__":
    main()
