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
from benchmarks.readers import OneAtATime
from benchmarks.workloads import WORKLOADS, Workload


def arrays_of(workload: Workload) -> dict[str, np.ndarray]:
    with h5py.File(workload.path) as file:
        return {key: file[key][:] for key in "xy"}


def with_litdata(workload: Workload, folder: Path) -> list[Epoch]:
    arrays, writer = arrays_of(workload), litdata.streaming.Cache(str(folder), chunk_bytes="64MB")
    for row, (x, y) in enumerate(zip(arrays["x"], arrays["y"].tolist(), strict=True)):
        writer[row] = {"x": x, "y": y}
    writer.done()
    writer.merge()

    def epoch(workers: int) -> Any:
        dataset = litdata.StreamingDataset(str(folder), shuffle=True)
        return litdata.StreamingDataLoader(dataset, batch_size=workload.batch_size, num_workers=workers)

    return [partial(epoch, workers) for workers in (0, 2)]


class MappedRows:
    def __init__(self, folder: Path) -> None:
        self.x, self.y = (np.asarray(np.load(folder / f"{key}.npy", mmap_mode="r")) for key in "xy")

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {"x": self.x[row], "y": self.y[row]}


def with_grain(workload: Workload, folder: Path) -> list[Epoch]:
    """Over mapped NPY files, its fastest source here, and over the HDF5 file itself."""
    for key, values in arrays_of(workload).items():
        np.save(folder / f"{key}.npy", values)

    def epoch(source: Callable[[], Any], threads: int) -> Any:
        batches = grain.MapDataset.source(source()).shuffle(seed=0).batch(workload.batch_size)
        return batches.to_iter_dataset(grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads))

    sources = (partial(MappedRows, folder), partial(OneAtATime, workload))
    return [partial(epoch, source, threads) for source in sources for threads in (0, 2)]


def with_tensordict(workload: Workload, folder: Path) -> list[Epoch]:
    arrays = arrays_of(workload)
    TensorDict(arrays, batch_size=[len(arrays["y"])]).memmap(folder)

    def epoch(select: Callable[[Any, torch.Tensor], Any]) -> Iterator[Any]:
        mapped = TensorDict.load_memmap(folder)
        for rows in torch.randperm(len(mapped)).split(workload.batch_size):
            yield dict(select(mapped, rows).items())

    ways = (
        lambda mapped, rows: mapped[rows],
        lambda mapped, rows: {k: v.index_select(0, rows) for k, v in mapped.items()},
    )
    return [partial(epoch, select) for select in ways]


def main() -> None:
    loaders = {"LitData": with_litdata, "Grain": with_grain, "TensorDict": with_tensordict}
    print_header(
        ["Workload", "Loader", "Conversion (s)", "batchloom, times it", "batchloom on the gzip file, times it"]
    )
    for plain, compressed in (("small-plain", "small-gzip-256"), ("image-plain", "image-gzip")):
        ours = [speed(WORKLOADS[name].first_epoch) for name in (plain, compressed)]
        for name, convert in loaders.items():
            (folder := FOLDER / f"converted-{name}").mkdir(exist_ok=True)
            try:
                started = time.perf_counter()
                epochs = convert(WORKLOADS[plain], folder)
                seconds = time.perf_counter() - started
                best = speed(max(epochs, key=lambda epoch: speed(epoch, runs=1, most_seconds=1)), most_seconds=1)
            finally:
                shutil.rmtree(folder)
            print_row(plain, name, f"{seconds:.1f}", *(f"{rate / best:.2f}" for rate in ours))


if __name__ == "__main__":
    main()
