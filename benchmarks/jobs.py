"""Whole jobs, from the file through its transforms to the model's tensor, beside the fastest other ways to do each.

    python -m benchmarks.jobs [--gil] [JOB ...]

All readers are running loaders on all cores. Most rivals start with their data in memory. It needs the `benchmark`
extra, and DALI joins in where it is installed. `--gil` samples the GIL's share instead, with `num_threads=0`.
"""

import argparse
import io
import multiprocessing
import tarfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import hdf5plugin
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from PIL import Image

from batchloom import ArrayDataset, Loader
from batchloom.transforms import DecodeImage, Normalize, Permute, RandomCrop, RandomFlip, RandomResizedCrop
from benchmarks import rivals
from benchmarks.conditions import gil_share_of
from benchmarks.measuring import FOLDER, Epoch, core_count, medians_in_turn, one_pass, print_header, print_row
from benchmarks.rivals import MEAN, STD
from benchmarks.workloads import collages, fashion_mnist

ROUNDS = 3
ROUND_SECONDS = 1.5
CLASSES = 10


def write_hdf5(rows: Any, path: Path, **storage: Any) -> None:
    with h5py.File(path, "w") as file:
        if isinstance(rows, list):
            file.create_dataset("x", (len(rows),), h5py.vlen_dtype(np.uint8))[:] = rows
        else:
            file.create_dataset("x", data=rows, **storage)
        file["y"] = np.arange(len(rows))


def write_folder(files: list[np.ndarray], path: Path) -> None:
    for number, file in enumerate(files):
        folder = path / f"class-{number % CLASSES}"
        folder.mkdir(parents=True, exist_ok=True)
        file.tofile(folder / f"{number}.jpg")


def write_tar(files: list[np.ndarray], path: Path) -> None:
    with tarfile.open(path, "w") as shard:
        for number, file in enumerate(files):
            for suffix, content in [("jpg", file.tobytes()), ("cls", str(number % CLASSES).encode())]:
                header = tarfile.TarInfo(f"{number}.{suffix}")
                header.size = len(content)
                shard.addfile(header, io.BytesIO(content))


def write_zarr(rows: np.ndarray, path: Path, zarr_format: Any, **storage: Any) -> None:
    group = zarr.create_group(path, zarr_format=zarr_format)
    group.create_array("x", data=rows, **storage)
    group.create_array("y", data=np.arange(len(rows)))


def write_parquet(rows: np.ndarray, path: Path) -> None:
    x = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
    pq.write_table(pa.table({"x": x, "y": np.arange(len(rows))}), path, row_group_size=4096)


class Job(NamedTuple):
    """Rows of a field `x`, how they are stored, and the options with which batchloom does what the rivals do."""

    rows: Callable[[], Any]
    batch_size: int
    options: dict[str, Any]
    rivals: Callable[[Path, int], dict[str, Epoch]]
    write: Callable[[Any, Path], None] = write_hdf5
    dataset_options: dict[str, Any] | None = None


def photographs(count: int, height: int, width: int) -> list[np.ndarray]:
    """JPEG files with the detail of collages, in gentle colours."""
    rng = np.random.default_rng(0)
    files = []
    for collage in collages(count, channels=1, side=-(-width // 28) * 28):
        detail = Image.fromarray(collage[0, :height, :width]).convert("RGB")
        colours = Image.fromarray(rng.integers(256, size=(5, 7, 3), dtype=np.uint8)).resize((width, height))
        file = io.BytesIO()
        Image.blend(detail, colours, 0.4).save(file, "JPEG", quality=90)
        files.append(np.frombuffer(file.getvalue(), np.uint8))
    return files


def table() -> np.ndarray:
    return fashion_mnist()[0].reshape(-1, rivals.FEATURES).astype(np.float32)


def detector_frames() -> np.ndarray:
    return collages(4096, channels=1, side=224) * np.uint16(11)


def with_gain(sample: dict[str, Any]) -> dict[str, Any]:
    return sample | {"x": sample["x"] * np.float32(np.random.uniform(0.8, 1.2))}


def turned(sample: dict[str, Any]) -> dict[str, Any]:
    image = Image.fromarray(np.moveaxis(np.asarray(sample["x"]), 0, -1))
    return sample | {"x": np.array(image.rotate(np.random.uniform(-20, 20), Image.BILINEAR))}


def per_sample(rows: Callable[[], Any], batch_size: int, function: Callable[..., Any]) -> Job:
    options = {"sample_transform": function, "num_workers": core_count()}
    return Job(rows, batch_size, options, partial(rivals.per_sample, function))


def compressed(codec: Any) -> Job:
    write = partial(write_hdf5, chunks=(4, 1, 224, 224), **codec)
    return Job(detector_frames, 32, {"memory_limit": "128MiB"}, rivals.blocks, write)


def jpeg_crops(write: Callable[[Any, Path], None], **dataset_options: Any) -> Job:
    """However batchloom's files are stored, the rivals have their bytes in memory."""
    rows = partial(photographs, 1024, 375, 500)
    options = {"transform": [DecodeImage("x"), RandomResizedCrop("x", rivals.SIDE), *FINISH]}
    return Job(
        rows, 64, options, lambda _, size: rivals.resized_crops(file_of("jpeg-224"), size), write, dataset_options
    )


FINISH = [RandomFlip("x"), Normalize("x", MEAN, STD)]
STANDARDIZE = {"transform": Normalize("x", rivals.FEATURE_MEANS.tolist(), rivals.FEATURE_STDS.tolist())}
JOBS = {
    "crops-32": Job(
        lambda: collages(50_000, channels=3, side=56)[..., :32, :32],
        256,
        {"transform": [RandomCrop("x", 32, padding=rivals.PADDING), *FINISH]},
        rivals.padded_crops,
    ),
    "resize-224": Job(
        lambda: np.moveaxis(collages(1024, channels=3, side=280), 1, -1),
        64,
        {"transform": [Permute("x", [2, 0, 1]), RandomResizedCrop("x", rivals.SIDE), *FINISH]},
        rivals.resized_crops,
    ),
    "jpeg-224": jpeg_crops(write_hdf5),
    "jpeg-folder": jpeg_crops(write_folder, fields={"x": "image", "y": "label"}),
    "jpeg-tar": jpeg_crops(write_tar, fields={"x": "jpg", "y": "cls"}),
    "jpeg-cached": jpeg_crops(write_hdf5, cache_dir=FOLDER / "cache", cache_decoded=True),
    "jpeg-frames": Job(partial(photographs, 8192, 120, 160), 128, {"transform": DecodeImage("x")}, rivals.decoding),
    "table-32": Job(table, 32, STANDARDIZE, rivals.standardizing),
    "table-1024": Job(table, 1024, STANDARDIZE, rivals.standardizing),
    "python-light": per_sample(lambda: fashion_mnist()[0], 256, with_gain),
    "python-heavy": per_sample(partial(collages, 4096, channels=3, side=112), 64, turned),
    "blosc2": compressed(hdf5plugin.Blosc2(cname="zstd", clevel=3)),
    "bitshuffle": compressed(hdf5plugin.Bitshuffle()),
    "zarr-rows": Job(
        lambda: np.tile(fashion_mnist()[0], (4, 1, 1)),
        256,
        {"memory_limit": "64MiB"},
        rivals.zarr_blocks,
        partial(write_zarr, zarr_format=3, chunks=(64, 28, 28), shards=(16384, 28, 28)),
    ),
    "zarr-fields": Job(
        lambda: collages(1024, channels=8, side=112) / np.float32(255),
        8,
        {"memory_limit": "128MiB"},
        rivals.zarr_blocks,
        partial(write_zarr, zarr_format=2, chunks=(4, 8, 112, 112), compressors={"id": "blosc", "cname": "lz4"}),
    ),
    "parquet-rows": Job(
        lambda: np.random.default_rng(0).standard_normal((400_000, 128), np.float32),
        256,
        {"memory_limit": "64MiB"},
        rivals.row_groups,
        write_parquet,
    ),
}


def file_of(name: str) -> Path:
    """It is written on first use."""
    path = FOLDER / f"job-{name}"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        JOBS[name].write(JOBS[name].rows(), path.with_suffix(".partial"))
        path.with_suffix(".partial").rename(path)
    return path


def loader_of(name: str, **options: Any) -> Loader:
    job = JOBS[name]
    dataset = ArrayDataset(file_of(name), **job.dataset_options or {})
    return Loader(dataset, batch_size=job.batch_size, **job.options | options)


def rate(epoch: Epoch) -> float:
    samples = seconds = 0.0
    while seconds < ROUND_SECONDS:
        timed = one_pass(epoch, most_seconds=2 * ROUND_SECONDS)
        samples += timed.samples
        seconds += timed.seconds
    return samples / seconds


def race(name: str) -> None:
    job = JOBS[name]
    with loader_of(name) as loader:
        epochs = {"batchloom": lambda: loader} | job.rivals(file_of(name), job.batch_size)
        measurements = {reader: partial(rate, epoch) for reader, epoch in epochs.items()}
        medians_in_turn(measurements, rounds=1)  # a warm-up
        rates = medians_in_turn(measurements, ROUNDS)
    ours = rates.pop("batchloom")
    best = max(rates, key=rates.__getitem__)
    print_row(name, f"{ours:,.0f}", best, f"{ours / rates[best]:.2f}")


def read_for_ever(loader: Iterable[Any]) -> None:
    while True:
        one_pass(lambda: loader)


def print_gil_share(name: str) -> None:
    with loader_of(name, num_threads=0) as loader:
        next(iter(loader))  # compiles
        reader = multiprocessing.get_context("fork").Process(target=read_for_ever, args=(loader,), daemon=True)
        print_row(name, f"{gil_share_of(reader, warm_up_seconds=3):.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"by default all: {', '.join(JOBS)}")
    parser.add_argument("--gil", action="store_true")
    args = parser.parse_args()
    if args.gil:
        print_header(["Job", "Share of the time holding the GIL"])
        for name in args.jobs or [name for name, job in JOBS.items() if "transform" in job.options]:
            print_gil_share(name)
        return
    print_header(["Job", "Samples/s", "The best other way", "Times that"])
    for name in args.jobs or JOBS:
        race(name)


if __name__ == "__main__":
    main()
