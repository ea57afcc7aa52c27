"""How speed, memory, set-up and resuming behave as the data grows. Name parts to run only those."""

import ctypes
import gc
import itertools
import multiprocessing
import os
import resource
import threading
import time
import tracemalloc
import warnings
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from batchloom import HDF5Dataset, Loader, NPZDataset
from batchloom.sampling.layout import Chunking, Layout
from batchloom.sampling.runs import Runs
from batchloom.sampling.sampler import Sampler
from batchloom.sizes import GIB, KIB, MIB
from benchmarks.measuring import (
    FOLDER,
    WHOLE_EPOCH_SECONDS,
    drop_from_page_cache,
    medians_in_turn,
    one_pass,
    print_header,
    print_row,
    process_memory,
    run_parts,
    speed,
)
from benchmarks.readers import HDF5Rows
from benchmarks.workloads import WORKLOADS, fashion_mnist

BATCH_SIZE = 256
DISTINCT_IMAGES = 25_600  # larger files repeat these
GZIP_LEVEL = 4  # h5py's default


# Shared by the parts


def repeated_chunks_file(name: str, rows: int, **chunks_by_field: np.ndarray) -> Path:
    """A gzip file of `rows` rows, which is quick to write: each field's few chunks are compressed once and cycled."""
    path = FOLDER / name
    if path.exists():
        return path

    FOLDER.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".partial")
    with h5py.File(unfinished, "w") as file:
        for field, chunks in chunks_by_field.items():
            _, chunk_rows, *row_shape = chunks.shape
            array = file.create_dataset(
                field, (rows, *row_shape), chunks.dtype, chunks=(chunk_rows, *row_shape), compression="gzip"
            )
            compressed = itertools.cycle([zlib.compress(chunk.tobytes(), GZIP_LEVEL) for chunk in chunks])
            row_origin = [0] * len(row_shape)
            for first_row in range(0, rows, chunk_rows):
                array.id.write_direct_chunk((first_row, *row_origin), next(compressed))
    unfinished.rename(path)
    return path


def as_chunks(values: np.ndarray, chunk_rows: int) -> np.ndarray:
    return values.reshape(-1, chunk_rows, *values.shape[1:])


def images_file(rows: int, chunk_rows: int = 256, **other_fields: np.ndarray) -> Path:
    """A gzip file of Fashion-MNIST, repeated to `rows` rows."""
    images, labels = fashion_mnist()
    x = as_chunks(images[:DISTINCT_IMAGES], chunk_rows)
    y = as_chunks(labels[:DISTINCT_IMAGES], chunk_rows)
    name = f"images-{rows}-{chunk_rows}-{'-'.join(other_fields)}"
    return repeated_chunks_file(name, rows, x=x, y=y, **other_fields)


def own_memory() -> int:
    """Resident bytes that are no file's pages."""
    return process_memory("RssAnon")


def decoded_size(dataset: HDF5Dataset) -> int:
    return sum(field.nbytes for field in dataset._fields())


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """Call the function in a process where no freed memory lies ready for reuse."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


# growth

GROWTH_MEMORY_LIMIT = 128 * MIB
ROWS_THAT_FIT = 168_960  # of images and labels, in that limit
BATCHES_BETWEEN_MEMORY_READINGS = 16


class FirstEpochCost(NamedTuple):
    """What one first epoch took."""

    shuffle: str
    rate: float  # samples a second
    memory_growth: int  # bytes, at the peak
    decoded_share: float  # bytes decoded, over those of the data


def growth() -> None:
    """Speed, memory and repeated decoding, with data that fits `memory_limit` and with ten times as much."""
    print_header(["Data / `memory_limit`", "Shuffle", "Samples/s", "Memory growth / limit", "Decoded / data"])
    images, _ = fashion_mnist()
    second_image = as_chunks(images[:25_000], chunk_rows=100)
    files = {
        "1": images_file(ROWS_THAT_FIT),
        "10": images_file(10 * ROWS_THAT_FIT),
        "10, chunks of 256 and 100 rows": images_file(5 * ROWS_THAT_FIT, other=second_image),
    }
    for name, path in files.items():
        cost = in_new_process(_measure_first_epoch, path, GROWTH_MEMORY_LIMIT)
        growth_share = cost.memory_growth / GROWTH_MEMORY_LIMIT
        print_row(name, cost.shuffle, f"{cost.rate:,.0f}", f"{growth_share:.2f}", f"{cost.decoded_share:.2f}")


def _measure_first_epoch(path: Path, memory_limit: int) -> FirstEpochCost:
    def new_loader() -> Loader:
        return Loader(HDF5Dataset(path), batch_size=BATCH_SIZE, memory_limit=memory_limit)

    memory_before = own_memory()
    peak_memory = memory_before
    with new_loader() as loader:
        for step, _ in enumerate(loader):
            if step % BATCHES_BETWEEN_MEMORY_READINGS == 0:
                peak_memory = max(peak_memory, own_memory())
        stats = loader.stats()

    return FirstEpochCost(
        shuffle=stats["shuffle"],
        rate=speed(new_loader, most_seconds=WHOLE_EPOCH_SECONDS),
        memory_growth=peak_memory - memory_before,
        decoded_share=stats["bytes_decoded"] / decoded_size(loader.dataset),
    )


# ranks

RANKS_ROWS = 250_000


def ranks() -> None:
    """Whether several ranks together decode the data more than once."""
    dataset = HDF5Dataset(images_file(RANKS_ROWS, chunk_rows=64))
    print_header(["Ranks, with room for 24 lanes", "Decoded by all / data"])
    for world_size in (2, 4, 8):
        decoded = sum(_bytes_decoded_by_rank(dataset, rank, world_size) for rank in range(world_size))
        print_row(world_size, f"{decoded / decoded_size(dataset):.2f}")


def _bytes_decoded_by_rank(dataset: HDF5Dataset, rank: int, world_size: int) -> int:
    with Loader(dataset, global_batch_size=BATCH_SIZE, memory_limit="4MiB", rank=rank, world_size=world_size) as loader:
        one_pass(lambda: loader)
        return loader.stats()["bytes_decoded"]


# many_files

FEW_FILES = 1000
MANY_FILES = 10_000
ROWS_PER_FILE = 6
OPEN_FILE_LIMIT = 256
MANY_FILES_EPOCH_SECONDS = 600


def many_files() -> None:
    """Whether set-up grows in step with the number of files, and an epoch gets by with few open files."""
    print_header(
        [
            f"Files, under `ulimit -n {OPEN_FILE_LIMIT}`",
            f"Set-up for {FEW_FILES:,} (s)",
            f"For {MANY_FILES:,} (s)",
            "Ratio",
            "Rows read",
        ]
    )
    for suffix, dataset_class in (("h5", HDF5Dataset), ("npz", NPZDataset)):
        files = _small_files(suffix)
        few_seconds, _ = in_new_process(_open_and_read, dataset_class, files[:FEW_FILES])
        many_seconds, rows = in_new_process(_open_and_read, dataset_class, files)
        print_row(suffix, f"{few_seconds:.2f}", f"{many_seconds:.2f}", f"{many_seconds / few_seconds:.1f}", f"{rows:,}")


def _small_files(suffix: str) -> list[Path]:
    folder = FOLDER / f"many-{suffix}"
    folder.mkdir(parents=True, exist_ok=True)
    images, labels = fashion_mnist()

    files = [folder / f"{number}.{suffix}" for number in range(MANY_FILES)]
    for number, path in enumerate(files):
        if path.exists():
            continue
        rows = slice(number * ROWS_PER_FILE, (number + 1) * ROWS_PER_FILE)
        if suffix == "npz":
            np.savez(path, x=images[rows], y=labels[rows])
        else:
            with h5py.File(path, "w") as file:
                file.create_dataset("x", data=images[rows], compression="gzip")
                file["y"] = labels[rows]
    return files


def _open_and_read(dataset_class: type, files: list[Path]) -> tuple[float, int]:
    """The seconds that opening the dataset takes, and the rows that an epoch then reads."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILE_LIMIT, OPEN_FILE_LIMIT))
    started = time.perf_counter()
    dataset = dataset_class(files)
    seconds = time.perf_counter() - started

    epoch = one_pass(lambda: Loader(dataset, batch_size=BATCH_SIZE), MANY_FILES_EPOCH_SECONDS)
    return seconds, epoch.samples


# huge_order

ORDER_ROWS = 10**10
ORDER_FILES = 1000
ORDER_CHUNK_ROWS = 1000
ORDER_ROW_BYTES = 100
ORDER_PROBES = 50  # runs of positions that are looked up, spread over the epoch
ORDER_PROBE_ROWS = 16_384


def huge_order() -> None:
    """The memory and time of an order over more rows than a table could hold. No file is involved."""
    file_edges = np.arange(ORDER_FILES + 1) * (ORDER_ROWS // ORDER_FILES)
    chunk_rows = np.full(ORDER_FILES, ORDER_CHUNK_ROWS)
    chunking = Chunking(file_edges, chunk_rows, ORDER_ROW_BYTES, ORDER_ROWS * ORDER_ROW_BYTES, singly=False)

    print_header(["Order over 10 billion rows in 1,000 files", "Peak memory (MiB)", "Set-up (s)", "ns a row"])
    for shuffle in ("global", "blocks"):
        tracemalloc.start()
        started = time.perf_counter()
        layout = Layout(Runs([0], [ORDER_ROWS]), (chunking,))
        sampler = Sampler(layout, training=True, shuffle=shuffle, block_size=None, limit=GIB, step_size=BATCH_SIZE)
        order = sampler.order(sampler.shuffle, seed=0, epoch=0)
        setup_seconds = time.perf_counter() - started

        started = time.perf_counter()
        for start in range(0, ORDER_ROWS, ORDER_ROWS // ORDER_PROBES):
            order(np.arange(start, start + ORDER_PROBE_ROWS))
        seconds_per_row = (time.perf_counter() - started) / (ORDER_PROBES * ORDER_PROBE_ROWS)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()

        print_row(shuffle, f"{peak_bytes / MIB:.0f}", f"{setup_seconds:.2f}", f"{seconds_per_row * 1e9:.0f}")


# larger_than_ram

TIMES_RAM = 4
SPARSE_ROW_BYTES = 28 * 28
SPARSE_BATCHES = 8000
COLD_SECONDS = 0.2


def larger_than_ram() -> None:
    """The size of the reads from a huge uncompressed file, and what such reads gain on a cold page cache.

    A sparse file stands in for a real one: the order and the sizes of the reads are the same.
    """
    ram_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    shape = (TIMES_RAM * ram_bytes // SPARSE_ROW_BYTES, SPARSE_ROW_BYTES)
    FOLDER.mkdir(parents=True, exist_ok=True)
    path = FOLDER / "sparse.npy"
    np.lib.format.open_memmap(path, mode="w+", dtype=np.uint8, shape=shape)

    with Loader(NPZDataset(path, ["x"]), batch_size=BATCH_SIZE, max_batches=SPARSE_BATCHES) as loader:
        reads_before = _read_syscalls()
        rows = one_pass(lambda: loader).samples
        reads = _read_syscalls() - reads_before
        stats = loader.stats()
    path.unlink()

    print_header(["Uncompressed 784-byte rows", "Shuffle", "Rows a read", "KiB a read", "Cold, times a read a row"])
    print_row(
        f"{TIMES_RAM} times RAM",
        stats["shuffle"],
        f"{rows / reads:,.0f}",
        f"{stats['bytes_read'] / reads / KIB:,.0f}",
        f"{_cold_gain_of_blocks():.0f}",
    )


def _read_syscalls() -> int:
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["syscr"])


def _cold_gain_of_blocks() -> float:
    """How many times as fast blocks of a real file are as a read for each row, from a cold page cache."""
    workload = WORKLOADS["small-plain"]
    drop_from_page_cache(workload.path)
    by_blocks = one_pass(lambda: workload.first_epoch(memory_limit="4MiB"), COLD_SECONDS)
    drop_from_page_cache(workload.path)
    by_rows = one_pass(lambda: _single_rows(workload.path), COLD_SECONDS)
    return by_blocks.rate / by_rows.rate


def _single_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Batches of one row each, in random order."""
    dataset = HDF5Rows(path)
    for row in np.random.permutation(len(dataset)).tolist():
        yield {"x": [dataset[row]]}


# leaks

LEAK_EPOCHS = (5, 25, 50)  # after which the process is measured


def leaks() -> None:
    """Whether memory, threads or open files pile up over many epochs."""
    print_header(["Epoch", "Own memory (MiB)", "Threads", "Open files"])
    loader = Loader(HDF5Dataset(WORKLOADS["small-gzip-256"].path), batch_size=BATCH_SIZE, memory_limit="32MiB")
    for epoch in range(1, max(LEAK_EPOCHS) + 1):
        one_pass(lambda: loader)
        if epoch in LEAK_EPOCHS:
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)  # what is free, but kept by the allocator, is no leak
            open_files = len(os.listdir("/proc/self/fd"))
            print_row(epoch, f"{own_memory() / MIB:.1f}", threading.active_count(), open_files)


# resume

RESUME_ROWS = 10**8
RESUME_BATCH_SIZE = 1000
RESUME_ROUNDS = 5


def resume() -> None:
    """Whether resuming late in a long epoch takes longer than starting one."""
    chunks = np.random.default_rng(0).integers(16, size=(16, 4096, 32), dtype=np.uint8)
    path = repeated_chunks_file("hundred-million", RESUME_ROWS, x=chunks)

    with Loader(HDF5Dataset(path), batch_size=RESUME_BATCH_SIZE) as loader:
        for _ in itertools.islice(loader, len(loader) * 9 // 10):
            pass
        state = loader.state_dict()
        shuffle = loader.stats()["shuffle"]

    measurements = {
        "fresh": partial(_seconds_to_first_batch, path, state=None),
        "resumed": partial(_seconds_to_first_batch, path, state=state),
    }
    seconds = medians_in_turn(measurements, RESUME_ROUNDS)
    ratio = seconds["resumed"] / seconds["fresh"]
    print_header(["100 million gzip rows", "First batch of the epoch (s)", "Resumed at 90% (s)", "Ratio"])
    print_row(shuffle, f"{seconds['fresh']:.2f}", f"{seconds['resumed']:.2f}", f"{ratio:.2f}")


def _seconds_to_first_batch(path: Path, state: dict[str, Any] | None) -> float:
    started = time.perf_counter()
    with Loader(HDF5Dataset(path), batch_size=RESUME_BATCH_SIZE) as loader:
        if state is not None:
            loader.load_state_dict(state)
        batches = iter(loader)
        next(batches)
        seconds = time.perf_counter() - started
        batches.close()
    return seconds


def main() -> None:
    warnings.filterwarnings("ignore", "The shuffle is poor")
    parts = (growth, ranks, many_files, huge_order, larger_than_ram, leaks, resume)
    run_parts({part.__name__: part for part in parts})


if __name__ == "__main__":
    main()
