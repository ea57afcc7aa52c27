"""Reading over HTTP from a server on the loopback address that delays each request by 30 ms."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import urllib.request
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import h5py
import numpy as np
import torch

import batchloom
from benchmarks.measuring import FOLDER, Epoch, one_pass, print_header, print_row
from benchmarks.workloads import WORKLOADS, Workload, fashion_mnist

SERVER = Path(__file__).resolve().parents[1] / "tests" / "support" / "range_server.py"
DELAY_SECONDS = 0.03
ROUNDS = 3
RACED = (("image-gzip", 4), ("field-gzip", 4), ("image-gzip", 1), ("field-gzip", 1), ("small-gzip-256", 1))
MOST_SECONDS = 3  # for the other loaders, whose rate shows long before their epoch ends


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[str]:
    """In a process of its own, so that it does not share the GIL. It does share the cores."""
    with subprocess.Popen([sys.executable, SERVER, folder, str(DELAY_SECONDS)], stdout=subprocess.PIPE) as server:
        try:
            yield server.stdout.readline().decode().strip()
        finally:
            server.terminate()


def traffic(url: str, epoch: Epoch) -> tuple[int, int]:
    """Requests and bytes as the server counts them, from opening to the last batch."""

    def totals() -> dict[str, int]:
        with urllib.request.urlopen(f"{url}/_totals") as reply:
            return json.load(reply)

    before = totals()
    for _ in epoch():
        pass
    after = totals()
    return after["requests"] - before["requests"], after["bytes"] - before["bytes"]


def ours(source: Any, batch_size: int, cache_dir: str | None = None, **options: Any) -> batchloom.Loader:
    return batchloom.Loader(batchloom.HDF5Dataset(source, cache_dir=cache_dir), batch_size=batch_size, **options)


def rate(epoch: Epoch, most_seconds: float = 60) -> float:
    samples, seconds = one_pass(epoch, most_seconds)
    return samples / seconds


def h5py_over_fsspec(url: str, batch_size: int) -> Iterator[dict[str, Any]]:
    """At its best: whole batches of neighbouring rows, so a far poorer shuffle, and a cache that holds the file."""
    caching = {"cache_type": "blockcache", "block_size": 2**22, "cache_options": {"maxblocks": 512}}
    with fsspec.filesystem("http").open(url, **caching) as stream, h5py.File(stream, "r") as file:
        arrays = {key: file[key] for key in "xy"}
        for start in np.random.default_rng(0).permutation(np.arange(0, len(arrays["y"]), batch_size)):
            yield {key: torch.from_numpy(array[start : start + batch_size]) for key, array in arrays.items()}


def litdata_rate(workload: Workload, url: str) -> float:
    """After conversion, through its S3 client: the server's folders answer as buckets do."""
    os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", AWS_EC2_METADATA_DISABLED="true")
    import litdata  # which reads the first of those

    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no option for that

    login = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "eu-west-1"}
    login["endpoint_url"] = url
    with tempfile.TemporaryDirectory(prefix="bucket-", suffix="0", dir=FOLDER) as bucket:
        folder = os.path.join(bucket, "data")
        os.mkdir(folder)
        writer = litdata.streaming.Cache(folder, chunk_bytes="64MB")
        with h5py.File(workload.path) as file:
            for row, (x, y) in enumerate(zip(file["x"][:], file["y"][:].tolist(), strict=True)):
                writer[row] = {"x": x, "y": y}
        writer.done()
        writer.merge()

        def once(workers: int) -> float:
            def epoch() -> Any:
                remote = f"s3://{Path(bucket).name}/data"
                dataset = litdata.StreamingDataset(remote, cache_dir=cache, shuffle=True, storage_options=login)
                return litdata.StreamingDataLoader(dataset, batch_size=workload.batch_size, num_workers=workers)

            with tempfile.TemporaryDirectory() as cache:
                return rate(epoch, 4 * MOST_SECONDS)  # its first batch waits for a whole download

        return max(once(workers) for workers in (2, 0))


def named(workload: Workload, copies: int = 1) -> str:
    """The name of a file, or a glob of several, with the usual suffix, which spares a look at their first bytes."""
    folder = FOLDER / f"{workload.name}-{copies}"
    if not folder.exists():
        folder.mkdir()
        for copy in range(copies):
            (folder / f"{copy}.h5").symlink_to(workload.path)
    return f"{folder.name}/{'0' if copies == 1 else '*'}.h5"


def race(url: str, with_litdata: bool) -> None:
    print_header(["Workload", "Local epoch (s)", "batchloom", "h5py over fsspec", "LitData, converted"])
    for name, copies in RACED:
        workload = WORKLOADS[name]
        sources = [f"{root}/{named(workload, copies)}" for root in (FOLDER, url)]
        epochs = [partial(ours, source, workload.batch_size) for source in sources]
        samples = len(batchloom.HDF5Dataset(sources[1]))  # this also imports the HTTP client
        rounds = [[rate(epoch) for epoch in epochs] for _ in range(ROUNDS)]
        local, fetched = map(statistics.median, zip(*rounds, strict=True))
        rates = [fetched]
        if copies == 1:
            rates.append(rate(partial(h5py_over_fsspec, sources[1], workload.batch_size), MOST_SECONDS))
            rates += [litdata_rate(workload, url)] if with_litdata else []
        title = name if copies == 1 else f"{name}, {copies} files"
        shares = [f"{each / local:.0%}" for each in rates]
        print_row(title, f"{samples / local:.2f}", *shares, *[""] * (3 - len(shares)))


def blocks_file() -> Path:
    """Two fields of 700 chunks each."""
    path = FOLDER / "two-fields-1400-chunks"
    if not path.exists():
        images = fashion_mnist()[0][:56000]
        with h5py.File(path, "w") as file:
            for name, values in {"x": images, "y": images[::-1]}.items():
                file.create_dataset(name, data=values, chunks=(80, 28, 28), compression="gzip")
    return path


def costs(url: str) -> None:
    print_header(["Epoch", "Requests", "Bytes, times those stored"])

    def show(title: str, path: Path, **options: Any) -> None:
        requests, size = traffic(url, partial(ours, f"{url}/{path.name}", 64, **options))
        print_row(title, requests, f"{size / path.stat().st_size:.3f}")

    images = WORKLOADS["image-gzip"].path
    fields = WORKLOADS["field-gzip"].path
    show("image-gzip", images)
    show("image-gzip, `memory_limit=32MiB`", images, memory_limit="32MiB")
    show("field-gzip, `memory_limit=32MiB`", fields, memory_limit="32MiB")
    show("1,400 chunks, five to a block, `memory_limit=32MiB`", blocks_file(), memory_limit="32MiB", block_size=400)
    with tempfile.TemporaryDirectory() as cache:
        show("image-gzip, first run with `cache_dir`", images, cache_dir=cache)
        show("image-gzip, second run, another seed", images, cache_dir=cache, seed=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without-litdata", action="store_true")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "The shuffle is poor")
    FOLDER.mkdir(exist_ok=True)
    with serving(FOLDER) as url:
        race(url, not arguments.without_litdata)
        costs(url)


if __name__ == "__main__":
    main()
