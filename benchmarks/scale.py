"""How speed, memory, set-up and resuming behave as the data grows. Name parts to run only those."""

import ctypes
import gc
import multiprocessing
import os
import resource
import statistics
import sys
import threading
import time
import tracemalloc
import warnings
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from batchloom import HDF5Dataset, Loader, NPZDataset
from batchloom.sampling.layout import Chunking, Layout
from batchloom.sampling.runs import Runs
from batchloom.sampling.sampler import Sampler
from benchmarks.measuring import FOLDER, drop_from_page_cache, one_pass, print_header, print_row, speed
from benchmarks.readers import OneAtATime
from benchmarks.workloads import WORKLOADS, fashion_mnist

MIB = 2**20


def repeated(name: str, rows: int, **fields: np.ndarray) -> Path:
    """A gzip file of `rows` rows, quick to write: each field's few chunks are compressed once and cycled."""
    path = FOLDER / name
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with h5py.File(partial := path.with_suffix(".partial"), "w") as file:
            for key, chunks in fields.items():
                shape, stored = chunks.shape[1:], [zlib.compress(chunk.tobytes(), 4) for chunk in chunks]
                array = file.create_dataset(key, (rows, *shape[1:]), chunks.dtype, chunks=shape, compression="gzip")
                for at, row in enumerate(range(0, rows, shape[0])):
                    array.id.write_direct_chunk((row,) + (0,) * (len(shape) - 1), stored[at % len(stored)])
        partial.rename(path)
    return path


def images(rows: int, chunk_rows: int = 256, **more: np.ndarray) -> Path:
    x, y = (values[:25_600].reshape(-1, chunk_rows, *values.shape[1:]) for values in fashion_mnist())
    return repeated(f"images-{rows}-{chunk_rows}-{'-'.join(more)}", rows, x=x, y=y, **more)


def own_memory() -> int:
    """Resident bytes that are no file's pages."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
    return int(line.split()[1]) * 1024


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a new process, where no freed memory lies ready for reuse."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _first_epoch(path: Path, limit: int) -> tuple[float, float, float, str]:
    before = peak = own_memory()
    dataset = HDF5Dataset(path)
    with Loader(dataset, batch_size=256, memory_limit=limit) as loader:
        for step, _ in enumerate(loader):
            peak = max(peak, own_memory()) if step % 16 == 0 else peak
        stats = loader.stats()
    rate = speed(lambda: Loader(HDF5Dataset(path), batch_size=256, memory_limit=limit), most_seconds=60)
    return (
        rate,
        (peak - before) / limit,
        stats["bytes_decoded"] / sum(c.nbytes for c in dataset._fields()),
        stats["shuffle"],
    )


def growth() -> None:
    limit, rows = 128 * MIB, 168_960
    print_header(["Data / `memory_limit`", "Shuffle", "Samples/s", "Memory growth / limit", "Decoded / data"])
    other = fashion_mnist()[0][:25_000].reshape(-1, 100, 28, 28)
    cases = {
        "1": images(rows),
        "10": images(10 * rows),
        "10, chunks of 256 and 100 rows": images(5 * rows, other=other),
    }
    for name, path in cases.items():
        rate, grown, decoded, shuffle = apart(_first_epoch, path, limit)
        print_row(name, shuffle, f"{rate:,.0f}", f"{grown:.2f}", f"{decoded:.2f}")


def ranks() -> None:
    dataset = HDF5Dataset(images(250_000, 64))
    print_header(["Ranks, with room for 24 lanes", "Decoded by all / data"])
    for world_size in (2, 4, 8):
        decoded = 0
        for rank in range(world_size):
            with Loader(
                dataset, global_batch_size=256, memory_limit="4MiB", rank=rank, world_size=world_size
            ) as loader:
                one_pass(lambda: loader, 60)
                decoded += loader.stats()["bytes_decoded"]
        print_row(world_size, f"{decoded / sum(column.nbytes for column in dataset._fields()):.2f}")


def _open_and_read(kind: type, files: list[Path]) -> tuple[float, int]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    started = time.perf_counter()
    dataset = kind(files)
    return time.perf_counter() - started, one_pass(lambda: Loader(dataset, batch_size=256), 600)[0]


def many_files() -> None:
    x, y = (values.reshape(10_000, 6, *values.shape[1:]) for values in fashion_mnist())
    print_header(["Files, under `ulimit -n 256`", "Set-up for 1,000 (s)", "For 10,000 (s)", "Ratio", "Rows read"])
    for suffix, kind in (("h5", HDF5Dataset), ("npz", NPZDataset)):
        (folder := FOLDER / f"many-{suffix}").mkdir(parents=True, exist_ok=True)
        files = [folder / f"{n}.{suffix}" for n in range(10_000)]
        for n, path in enumerate(files):
            if not path.exists() and suffix == "npz":
                np.savez(path, x=x[n], y=y[n])
            elif not path.exists():
                with h5py.File(path, "w") as file:
                    file.create_dataset("x", data=x[n], compression="gzip")
                    file["y"] = y[n]
        (few, _), (all_, rows) = (apart(_open_and_read, kind, files[:count]) for count in (1000, 10_000))
        print_row(suffix, f"{few:.2f}", f"{all_:.2f}", f"{all_ / few:.1f}", f"{rows:,}")


def huge_order() -> None:
    rows = 10**10
    field = Chunking(np.arange(1001) * (rows // 1000), np.full(1000, 1000), 100, rows * 100, singly=False)
    print_header(["Order over 10 billion rows in 1,000 files", "Peak memory (MiB)", "Set-up (s)", "ns a row"])
    for shuffle in ("global", "blocks"):
        tracemalloc.start()
        started = time.perf_counter()
        layout = Layout(Runs([0], [rows]), (field,))
        sampler = Sampler(layout, training=True, shuffle=shuffle, block_size=None, limit=2**30, step_size=256)
        order, ready = sampler.order(sampler.shuffle, 0, 0), time.perf_counter()
        for start in range(0, rows, rows // 50):
            order(np.arange(start, start + 16384))
        each, peak = (time.perf_counter() - ready) / (50 * 16384), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print_row(shuffle, f"{peak / MIB:.0f}", f"{ready - started:.2f}", f"{each * 1e9:.0f}")


def _read_calls() -> int:
    return int(Path("/proc/self/io").read_text().split("syscr:")[1].split()[0])


def larger_than_ram() -> None:
    """A sparse file stands in for a real one: the order and the sizes of the reads are the same."""
    ram = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    FOLDER.mkdir(parents=True, exist_ok=True)
    np.lib.format.open_memmap(path := FOLDER / "sparse.npy", "w+", np.uint8, (4 * ram // 784, 784))
    with Loader(NPZDataset(path, ["x"]), batch_size=256, max_batches=8000) as loader:
        before, (rows, _) = _read_calls(), one_pass(lambda: loader, 60)
        calls, stats = _read_calls() - before, loader.stats()
    path.unlink()
    workload = WORKLOADS["small-plain"]
    rates = []
    for epoch in (lambda: workload.first_epoch(memory_limit="4MiB"), lambda: _rows(OneAtATime(workload))):
        drop_from_page_cache(workload.path)
        samples, seconds = one_pass(epoch, 0.2)
        rates.append(samples / seconds)
    print_header(["Uncompressed 784-byte rows", "Shuffle", "Rows a read", "KiB a read", "Cold, times a read a row"])
    sizes = f"{rows / calls:,.0f}", f"{stats['bytes_read'] / calls / 1024:,.0f}"
    print_row("4 times RAM", stats["shuffle"], *sizes, f"{rates[0] / rates[1]:.0f}")


def _rows(dataset: OneAtATime) -> Any:
    return ({"x": [dataset[row]]} for row in np.random.permutation(len(dataset)).tolist())


def leaks() -> None:
    print_header(["Epoch", "Own memory (MiB)", "Threads", "Open files"])
    loader = Loader(HDF5Dataset(WORKLOADS["small-gzip-256"].path), batch_size=256, memory_limit="32MiB")
    for epoch in range(1, 51):
        one_pass(lambda: loader, 60)
        if epoch in (5, 25, 50):
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)  # what is free, but kept by the allocator, is no leak
            print_row(epoch, f"{own_memory() / MIB:.1f}", threading.active_count(), len(os.listdir("/proc/self/fd")))


def resume() -> None:
    chunks = np.random.default_rng(0).integers(16, size=(16, 4096, 32), dtype=np.uint8)
    path, options = repeated("hundred-million", 10**8, x=chunks), {"batch_size": 1000}

    def seconds_to_first_batch(state: dict[str, Any] | None) -> float:
        started = time.perf_counter()
        with Loader(HDF5Dataset(path), **options) as loader:
            if state:
                loader.load_state_dict(state)
            next(batches := iter(loader))
            seconds = time.perf_counter() - started
            batches.close()
        return seconds

    with Loader(HDF5Dataset(path), **options) as loader:
        for _ in islice(loader, 90_000):
            pass
        state, shuffle = loader.state_dict(), loader.stats()["shuffle"]
    pairs = [(seconds_to_first_batch(None), seconds_to_first_batch(state)) for _ in range(5)]
    fresh, resumed = map(statistics.median, zip(*pairs, strict=True))
    print_header(["100 million gzip rows", "First batch of the epoch (s)", "Resumed at 90% (s)", "Ratio"])
    print_row(shuffle, f"{fresh:.2f}", f"{resumed:.2f}", f"{resumed / fresh:.2f}")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The shuffle is poor")
    parts = {part.__name__: part for part in (growth, ranks, many_files, huge_order, larger_than_ram, leaks, resume)}
    for name in sys.argv[1:] or parts:
        parts[name]()
