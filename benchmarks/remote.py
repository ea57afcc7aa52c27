"""Reading over HTTP from a server on the loopback address that delays each request by 30 ms.

It prints four tables, or those that are named:

    speed    first epochs of a second or more, beside the same files on the local disk
    zarr     the same for Zarr stores, beside tensorstore
    others   h5py over fsspec and LitData, on single files
    traffic  the requests and bytes of an epoch

The first two need nginx on the PATH.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import h5py
import numpy as np
import tensorstore
import torch
import zarr

import batchloom
from batchloom.sizes import MIB
from benchmarks import nginx
from benchmarks.measuring import FOLDER, Epoch, one_pass, print_header, print_row
from benchmarks.workloads import WORKLOADS, Workload, fashion_mnist

SERVER_SCRIPT = Path(__file__).resolve().parents[1] / "tests" / "support" / "range_server.py"
DELAY_SECONDS = 0.03
ROUNDS = 3
MAX_SECONDS = 60
MAX_SECONDS_FOR_H5PY = 3  # its rate shows long before its epoch ends
MAX_SECONDS_FOR_LITDATA = 12  # its first batch waits for a whole download
TIGHT_MEMORY_LIMIT = "32MiB"
WORKLOAD_NAMES = ("image-gzip", "field-gzip", "small-gzip-256")


@dataclass(frozen=True)
class SpeedCase:
    """A dataset of several copies of a workload's file."""

    workload: str
    copies: int
    shuffle: bool | str = True


# Each workload once at a size that fits the default `memory_limit` when decoded, and once at a size that does not.
SPEED_CASES = (
    SpeedCase("small-gzip-256", 16),
    SpeedCase("small-gzip-256", 32),
    SpeedCase("field-gzip", 2),
    SpeedCase("field-gzip", 4),
    SpeedCase("image-gzip", 3),
    SpeedCase("image-gzip", 4),
    SpeedCase("image-gzip", 4, shuffle="blocks"),
)


@dataclass(frozen=True)
class EpochCost:
    """What one epoch took, from opening the files to the last batch."""

    seconds: float
    cpu_seconds: float  # of this process, without the server
    requests: int  # as the server counts them
    bytes_sent: int


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[str]:
    """Yield the URL of a server. It has a process of its own, so it does not share the GIL. It does share the cores."""
    command = [sys.executable, SERVER_SCRIPT, folder, str(DELAY_SECONDS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield server.stdout.readline().decode().strip()
        finally:
            server.terminate()


def server_totals(url: str) -> dict[str, int]:
    with urllib.request.urlopen(f"{url}/_totals") as reply:
        return json.load(reply)


def measure_epoch(url: str, epoch: Epoch, totals: Callable[[str], dict[str, int]] = server_totals) -> EpochCost:
    before = totals(url)
    cpu_started = time.process_time()
    started = time.perf_counter()
    for _ in epoch():
        pass
    seconds = time.perf_counter() - started
    cpu_seconds = time.process_time() - cpu_started

    after = totals(url)
    return EpochCost(
        seconds=seconds,
        cpu_seconds=cpu_seconds,
        requests=after["requests"] - before["requests"],
        bytes_sent=after["bytes"] - before["bytes"],
    )


def median_epochs(nginx_url: str, *epochs: Epoch) -> list[EpochCost]:
    """They take turns."""
    rounds = [[measure_epoch(nginx_url, epoch, nginx.totals) for epoch in epochs] for _ in range(ROUNDS)]
    return [sorted(costs, key=lambda cost: cost.seconds)[ROUNDS // 2] for costs in zip(*rounds, strict=True)]


def samples_per_second(epoch: Epoch, max_seconds: float = MAX_SECONDS) -> float:
    samples, seconds = one_pass(epoch, max_seconds)
    return samples / seconds


def copies_of(workload: Workload, copies: int) -> str:
    """A source, relative to `FOLDER`, of links to a workload's file. Their suffix spares a look at the first bytes."""
    folder = FOLDER / f"{workload.name}-{copies}"
    if not folder.exists():
        folder.mkdir()
        for number in range(copies):
            (folder / f"{number}.h5").symlink_to(workload.path)
    return f"{folder.name}/0.h5" if copies == 1 else f"{folder.name}/*.h5"


def batchloom_epoch(source: str, batch_size: int, cache_dir: str | None = None, **options: Any) -> batchloom.Loader:
    dataset = batchloom.ArrayDataset(source, cache_dir=cache_dir)
    return batchloom.Loader(dataset, batch_size=batch_size, **options)


def h5py_epoch(url: str, batch_size: int) -> Iterator[dict[str, Any]]:
    """h5py at its best: whole batches of neighbouring rows, a far poorer shuffle, and a cache that holds the file."""
    caching = {"cache_type": "blockcache", "block_size": 4 * MIB, "cache_options": {"maxblocks": 512}}
    with fsspec.filesystem("http").open(url, **caching) as stream, h5py.File(stream, "r") as file:
        arrays = {name: file[name] for name in ("x", "y")}
        batch_starts = np.arange(0, len(arrays["y"]), batch_size)
        for start in np.random.default_rng(0).permutation(batch_starts):
            yield {name: torch.from_numpy(array[start : start + batch_size]) for name, array in arrays.items()}


def import_litdata() -> Any:
    os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", AWS_EC2_METADATA_DISABLED="true")
    import litdata  # which reads the first of those

    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no option for that
    return litdata


def convert_to_litdata(workload: Workload, folder: Path) -> None:
    folder.mkdir()
    writer = import_litdata().streaming.Cache(str(folder), chunk_bytes="64MB")
    with h5py.File(workload.path) as file:
        samples = zip(file["x"][:], file["y"][:].tolist(), strict=True)
        for row, (x, y) in enumerate(samples):
            writer[row] = {"x": x, "y": y}
    writer.done()
    writer.merge()


def litdata_rate(workload: Workload, url: str) -> float:
    """After conversion, through LitData's S3 client, to which the server's folders answer as buckets do."""
    litdata = import_litdata()
    login = {
        "aws_access_key_id": "dummy",
        "aws_secret_access_key": "dummy",
        "region_name": "eu-west-1",
        "endpoint_url": url,
    }

    def epoch(source: str, cache_dir: str, workers: int) -> Any:
        dataset = litdata.StreamingDataset(source, cache_dir=cache_dir, shuffle=True, storage_options=login)
        return litdata.StreamingDataLoader(dataset, batch_size=workload.batch_size, num_workers=workers)

    rates = []
    # The name of a bucket must end with a letter or a digit.
    with tempfile.TemporaryDirectory(prefix="bucket-", suffix="0", dir=FOLDER) as bucket:
        convert_to_litdata(workload, Path(bucket, "data"))
        source = f"s3://{Path(bucket).name}/data"
        for workers in (2, 0):
            with tempfile.TemporaryDirectory() as cache_dir:
                rates.append(samples_per_second(partial(epoch, source, cache_dir, workers), MAX_SECONDS_FOR_LITDATA))
    return max(rates)


def print_speed(url: str, workloads: list[str]) -> None:
    print_header(["Workload", "Shuffle", "Local epoch (s)", "Share of local speed", "Requests", "CPU, times local"])
    for case in SPEED_CASES:
        if case.workload not in workloads:
            continue
        workload = WORKLOADS[case.workload]
        source = copies_of(workload, case.copies)
        epoch = partial(batchloom_epoch, batch_size=workload.batch_size, shuffle=case.shuffle)

        local, remote = median_epochs(url, partial(epoch, f"{FOLDER}/{source}"), partial(epoch, f"{url}/{source}"))
        print_row(
            f"{workload.name}, {case.copies} files",
            "default" if case.shuffle is True else case.shuffle,
            f"{local.seconds:.2f}",
            f"{local.seconds / remote.seconds:.0%}",
            f"{remote.requests:,}",
            f"{remote.cpu_seconds / local.cpu_seconds:.2f}",
        )


def zarr_copy(workload: Workload, chunk_rows: int, shard_rows: int | None) -> str:
    """A store of the workload's `x`, relative to `FOLDER`."""
    path = FOLDER / f"{workload.name}-{chunk_rows}-{shard_rows}.zarr"
    if not path.exists():
        with h5py.File(workload.path) as file:
            x = file["x"][:]
        shards = None if shard_rows is None else (shard_rows, *x.shape[1:])
        zarr.create_array(path, data=x, chunks=(chunk_rows, *x.shape[1:]), shards=shards)
    return path.name


def tensorstore_epoch(url: str, batch_size: int) -> Iterator[np.ndarray]:
    """A global shuffle with eight batches in flight, and a cache that holds all chunks."""
    context = {"cache_pool": {"total_bytes_limit": 1024 * MIB}, "http_request_concurrency": {"limit": 128}}
    spec = {"driver": "zarr3", "kvstore": f"{url}/", "context": context, "recheck_cached_data": False}
    array = tensorstore.open(spec, read=True).result()
    order = np.random.default_rng(0).permutation(array.shape[0])
    reads: deque[Any] = deque()
    for start in range(0, len(order), batch_size):
        reads.append(array[order[start : start + batch_size]].read())
        if len(reads) > 8:
            yield reads.popleft().result()
    yield from (read.result() for read in reads)


def print_zarr(url: str) -> None:
    print_header(["Workload", "Rows of a chunk, of a shard", "Local epoch (s)", "batchloom", "tensorstore"])
    for name, *rows in [("image-gzip", 1, None), ("image-gzip", 1, 256), ("field-gzip", 16, None)]:
        workload = WORKLOADS[name]
        store = zarr_copy(workload, *rows)
        local, *remote = median_epochs(
            url,
            partial(batchloom_epoch, f"{FOLDER}/{store}", workload.batch_size),
            partial(batchloom_epoch, f"{url}/{store}", workload.batch_size),
            partial(tensorstore_epoch, f"{url}/{store}", workload.batch_size),
        )
        print_row(name, rows, f"{local.seconds:.2f}", *(f"{local.seconds / cost.seconds:.0%}" for cost in remote))


def print_others(url: str, workloads: list[str], with_litdata: bool) -> None:
    print_header(["Workload", "Local epoch (s)", "batchloom", "h5py over fsspec", "LitData, converted"])
    for name in workloads:
        workload = WORKLOADS[name]
        local_source = f"{FOLDER}/{copies_of(workload, 1)}"
        remote_source = f"{url}/{copies_of(workload, 1)}"

        local_rates = []
        remote_rates = []
        for _ in range(ROUNDS):
            local_rates.append(samples_per_second(partial(batchloom_epoch, local_source, workload.batch_size)))
            remote_rates.append(samples_per_second(partial(batchloom_epoch, remote_source, workload.batch_size)))
        local_rate = statistics.median(local_rates)
        local_seconds = len(batchloom.HDF5Dataset(local_source)) / local_rate

        h5py_rate = samples_per_second(partial(h5py_epoch, remote_source, workload.batch_size), MAX_SECONDS_FOR_H5PY)
        print_row(
            name,
            f"{local_seconds:.2f}",
            f"{statistics.median(remote_rates) / local_rate:.0%}",
            f"{h5py_rate / local_rate:.0%}",
            f"{litdata_rate(workload, url) / local_rate:.0%}" if with_litdata else "",
        )


def file_of_1400_chunks() -> Path:
    """Two fields of 700 chunks each, with 80 rows to a chunk."""
    path = FOLDER / "two-fields-1400-chunks"
    if not path.exists():
        images = fashion_mnist()[0][: 700 * 80]
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=images, chunks=(80, 28, 28), compression="gzip")
            file.create_dataset("y", data=images[::-1], chunks=(80, 28, 28), compression="gzip")
    return path


def print_traffic(url: str) -> None:
    def print_epoch(title: str, path: Path, **options: Any) -> None:
        cost = measure_epoch(url, partial(batchloom_epoch, f"{url}/{path.name}", batch_size=64, **options))
        print_row(title, f"{cost.requests:,}", f"{cost.bytes_sent / path.stat().st_size:.3f}")

    images = WORKLOADS["image-gzip"].path
    fields = WORKLOADS["field-gzip"].path
    tight = f"`memory_limit={TIGHT_MEMORY_LIMIT}`"

    print_header(["Epoch", "Requests", "Bytes, times those stored"])
    print_epoch("image-gzip", images)
    print_epoch(f"image-gzip, {tight}", images, memory_limit=TIGHT_MEMORY_LIMIT)
    print_epoch(f"image-gzip, {tight}, blocks", images, memory_limit=TIGHT_MEMORY_LIMIT, shuffle="blocks")
    print_epoch(f"field-gzip, {tight}", fields, memory_limit=TIGHT_MEMORY_LIMIT)
    print_epoch(
        f"1,400 chunks, five to a block, {tight}",
        file_of_1400_chunks(),
        memory_limit=TIGHT_MEMORY_LIMIT,
        block_size=5 * 80,
    )
    with tempfile.TemporaryDirectory() as cache_dir:
        print_epoch("image-gzip, first run with `cache_dir`", images, cache_dir=cache_dir)
        print_epoch("image-gzip, second run, another seed", images, cache_dir=cache_dir, seed=1)


def warm_up(url: str) -> None:
    """So that no timed epoch pays for importing the Loader or the HTTP client."""
    next(iter(batchloom_epoch(f"{url}/{WORKLOADS['small-gzip-256'].path.name}", batch_size=1)))


def main() -> None:
    tables = ["speed", "zarr", "others", "traffic"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOAD_NAMES, default=WORKLOAD_NAMES)
    parser.add_argument("--without-litdata", action="store_true")
    arguments = parser.parse_args()

    warnings.filterwarnings("ignore", "The shuffle is poor")
    FOLDER.mkdir(exist_ok=True)
    if {"speed", "zarr"} & set(arguments.tables):
        with nginx.serving(FOLDER, DELAY_SECONDS) as url:
            warm_up(url)
            if "speed" in arguments.tables:
                print_speed(url, arguments.workloads)
            if "zarr" in arguments.tables:
                print_zarr(url)

    with serving(FOLDER) as url:
        warm_up(url)
        if "others" in arguments.tables:
            print_others(url, arguments.workloads, with_litdata=not arguments.without_litdata)
        if "traffic" in arguments.tables:
            print_traffic(url)


if __name__ == "__main__":
    main()
