"""What batchloom is compared with. The tables give them these names:

- `recipe` is the usual Dataset that reads one row at a time, under torch's DataLoader.
- `tuned` is the best of several hand-written readers of whole batches or blocks.
- `limit` is the bare work on data that is already in RAM: libdeflate, or a gather.
"""

import math
import os
import struct
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import deflate
import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from benchmarks.measuring import Epoch
from benchmarks.workloads import SEQ_LEN, SHARD_ROWS, Workload

WORKER_COUNTS = (0, 2)  # each reader is tried with both
MIN_BATCHES_PER_BLOCK = 4

# In these workloads the recipe decodes thousands of rows to get one, so a full batch would outlast the benchmark.
WORKLOADS_WITH_SLOW_ROWS = ("npz-deflated", "small-gzip-auto")
BATCH_SIZE_FOR_SLOW_ROWS = 8

LIMIT_THREAD_COUNTS = (1, 2, 2, 1, 2)  # one trial with each; the fastest counts
ZIP_NAME_LENGTH_OFFSET = 26  # in a member's local header


def random_batches(row_count: int, batch_size: int) -> list[np.ndarray]:
    """The row numbers of each batch of a shuffled epoch."""
    return np.split(np.random.permutation(row_count), range(batch_size, row_count, batch_size))


def token_windows(path: Path) -> np.ndarray:
    """A view of the mapped file, with one row for each sample."""
    tokens = np.asarray(np.memmap(path, np.uint16, "r"))
    return np.lib.stride_tricks.sliding_window_view(tokens, SEQ_LEN + 1)[::SEQ_LEN]


def inputs_and_targets(windows: np.ndarray) -> dict[str, torch.Tensor]:
    inputs = windows[..., :-1].astype(np.int64)
    targets = windows[..., 1:].astype(np.int64)
    return {"x": torch.from_numpy(inputs), "y": torch.from_numpy(targets)}


class HDF5Rows(Dataset):
    """Reads one row, or a sorted array of rows. It opens the file on first use, so each worker has its own handle."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.x: Any = None
        self.y: Any = None
        with h5py.File(path) as file:
            self.row_count = len(file["x"])

    def __len__(self) -> int:
        return self.row_count

    def __getitem__(self, rows: Any) -> dict[str, Any]:
        if self.x is None:
            file = h5py.File(self.path)
            self.y = file["y"][:]
            self.x = file["x"]  # last, since Grain's other threads take it to mean that both are there
        return {"x": self.x[rows], "y": self.y[rows]}


class ShardRows(Dataset):
    """Loads a whole NPZ shard for each row."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.row_count = SHARD_ROWS * len(list(folder.iterdir()))

    def __len__(self) -> int:
        return self.row_count

    def __getitem__(self, row: int) -> dict[str, Any]:
        shard_number, row_in_shard = divmod(row, SHARD_ROWS)
        with np.load(self.folder / f"{shard_number}.npz") as shard:
            return {"x": shard["x"][row_in_shard], "y": shard["y"][row_in_shard]}


class TokenRows(Dataset):
    """Takes one window of a mapped token file."""

    def __init__(self, path: Path) -> None:
        self.windows = token_windows(path)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, row: int) -> dict[str, torch.Tensor]:
        return inputs_and_targets(self.windows[row])


class BlockBatches(IterableDataset):
    """Reads a block at a time, and shuffles only within it. A block is an NPZ shard, or a run of whole HDF5 chunks."""

    def __init__(self, files: Sequence[Path], batch_size: int) -> None:
        self.files = files
        self.batch_size = batch_size

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        worker = get_worker_info()
        share = slice(worker.id, None, worker.num_workers) if worker else slice(None)
        blocks = self._shards(share) if self.files[0].suffix == ".npz" else self._chunk_runs(share)
        for block in blocks:
            for rows in random_batches(len(block["x"]), self.batch_size):
                yield {key: torch.from_numpy(values.take(rows, axis=0)) for key, values in block.items()}

    def _shards(self, share: slice) -> Iterator[dict[str, np.ndarray]]:
        for path in self.files[share]:
            with np.load(path) as shard:
                yield dict(shard)

    def _chunk_runs(self, share: slice) -> Iterator[dict[str, np.ndarray]]:
        for path in self.files:
            with h5py.File(path) as file:
                x = file["x"]
                y = file["y"][:]
                chunk_rows = x.chunks[0] if x.chunks else 1
                block_rows = math.ceil(MIN_BATCHES_PER_BLOCK * self.batch_size / chunk_rows) * chunk_rows
                block_count = math.ceil(len(x) / block_rows)

                # The fixed seed gives all workers the same order to take their shares of.
                for block in np.random.default_rng(0).permutation(block_count)[share]:
                    rows = slice(block * block_rows, (block + 1) * block_rows)
                    yield {"x": x[rows], "y": y[rows]}


def recipes(workload: Workload) -> list[Epoch]:
    """The per-sample Dataset, with each number of workers."""
    dataset_class = {"npz": ShardRows, "tokens": TokenRows}.get(workload.kind, HDF5Rows)
    batch_size = BATCH_SIZE_FOR_SLOW_ROWS if workload.name in WORKLOADS_WITH_SLOW_ROWS else workload.batch_size

    def epoch(workers: int) -> DataLoader:
        return DataLoader(dataset_class(workload.path), batch_size, shuffle=True, num_workers=workers)

    return [partial(epoch, workers) for workers in WORKER_COUNTS]


def tuned_readers(workload: Workload) -> list[Epoch]:
    """The hand-written readers that suit the workload, with each number of workers."""
    if workload.kind == "tokens":
        windows = token_windows(workload.path)  # mapped once, outside the timing, which favours this reader
        return [partial(_gathered_windows, windows, workload.batch_size)]

    blocks = BlockBatches(workload.files, workload.batch_size)
    readers: list[Epoch] = [
        partial(DataLoader, blocks, batch_size=None, num_workers=workers) for workers in WORKER_COUNTS
    ]
    if workload.name.endswith("plain"):
        readers += [partial(_sorted_batches, workload, workers) for workers in WORKER_COUNTS]
    return readers


def _gathered_windows(windows: np.ndarray, batch_size: int) -> Iterator[dict[str, torch.Tensor]]:
    for rows in random_batches(len(windows), batch_size):
        yield inputs_and_targets(windows[rows])


def _sorted_batches(workload: Workload, workers: int) -> DataLoader:
    """One h5py read for each batch of a global shuffle. h5py needs the rows in order."""
    dataset = HDF5Rows(workload.path)
    batches = [np.sort(rows) for rows in random_batches(len(dataset), workload.batch_size)]
    return DataLoader(dataset, batch_size=None, sampler=batches, num_workers=workers)


@dataclass
class BareWork:
    """The least that an epoch takes: one call of `function` on each of `items`, which are in RAM."""

    function: Callable[[Any], object]
    items: Sequence[Any]  # compressed chunks, or the row numbers of batches
    samples: int  # in all items together

    def run_share(self, share: int, share_count: int) -> None:
        """Do one of `share_count` equal parts of the work."""
        for item in self.items[share::share_count]:
            self.function(item)


def bare_work(workload: Workload) -> BareWork | None:
    """A gather for uncompressed data, libdeflate for gzip and NPZ, and None for other codecs."""
    if workload.kind == "tokens":
        windows = token_windows(workload.path)
        batches = random_batches(len(windows), workload.batch_size)
        return BareWork(lambda rows: inputs_and_targets(windows[rows]), batches, samples=len(windows))

    if workload.kind == "npz":
        members = [_deflated_member(path, "x.npy") for path in workload.files]
        return BareWork(lambda member: deflate.deflate_decompress(*member), members, samples=SHARD_ROWS * len(members))

    with h5py.File(workload.path) as file:
        x = file["x"]
        if x.chunks is None:
            gather = partial(x[:].take, axis=0)
            return BareWork(gather, random_batches(len(x), workload.batch_size), samples=len(x))
        if x.compression == "gzip":
            chunk_bytes = math.prod(x.chunks) * x.dtype.itemsize
            chunks = _stored_chunks(x)
            return BareWork(lambda chunk: deflate.zlib_decompress(chunk, chunk_bytes), chunks, samples=len(x))
    return None


def limit_speed(workload: Workload) -> float | None:
    """Samples a second of the workload's bare work, on the better of one and two threads."""
    work = bare_work(workload)
    if work is None:
        return None

    times = []
    for threads in LIMIT_THREAD_COUNTS:
        with ThreadPoolExecutor(threads) as pool:
            started = time.perf_counter()
            list(pool.map(partial(work.run_share, share_count=threads), range(threads)))
            times.append(time.perf_counter() - started)
    return work.samples / min(times)


def _stored_chunks(array: h5py.Dataset) -> list[bytes]:
    chunks = []
    for box in array.iter_chunks():
        corner = tuple(side.start for side in box)
        _, chunk = array.id.read_direct_chunk(corner)
        chunks.append(chunk)
    return chunks


def _deflated_member(path: Path, name: str) -> tuple[bytes, int]:
    """The compressed bytes of a member of a ZIP file, and the size that they decompress to."""
    with zipfile.ZipFile(path) as archive, open(path, "rb") as stream:
        member = archive.getinfo(name)
        stream.seek(member.header_offset + ZIP_NAME_LENGTH_OFFSET)
        name_length, extra_length = struct.unpack("<HH", stream.read(4))
        stream.seek(name_length + extra_length, os.SEEK_CUR)
        return stream.read(member.compress_size), member.file_size
