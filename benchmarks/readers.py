"""What people write by hand: the per-sample recipe, a tuned reader, and the limit of the machine."""

import struct
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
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


def token_windows(path: Path) -> np.ndarray:
    tokens = np.asarray(np.memmap(path, np.uint16, "r"))
    return np.lib.stride_tricks.sliding_window_view(tokens, SEQ_LEN + 1)[::SEQ_LEN]


def shifted(windows: np.ndarray) -> dict[str, torch.Tensor]:
    parts = {"x": windows[..., :-1], "y": windows[..., 1:]}
    return {key: torch.from_numpy(part.astype(np.int64)) for key, part in parts.items()}


def random_batches(rows: int, size: int) -> list[np.ndarray]:
    return np.split(np.random.permutation(rows), range(size, rows, size))


class OneAtATime(Dataset):
    """Opens its file on first use, so that each worker has its own. Given many rows, reads them at once."""

    def __init__(self, workload: Workload) -> None:
        self.kind, self.path, self.arrays = workload.kind, workload.path, None
        if self.kind == "npz":
            self.rows = SHARD_ROWS * len(list(self.path.iterdir()))
        elif self.kind == "tokens":
            self.arrays = token_windows(self.path)
            self.rows = len(self.arrays)
        else:
            with h5py.File(self.path) as file:
                self.rows = len(file["x"])

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: Any) -> dict[str, Any]:
        if self.kind == "tokens":
            return shifted(self.arrays[row])
        if self.kind == "npz":
            with np.load(self.path / f"{row // SHARD_ROWS}.npz") as shard:
                return {key: shard[key][row % SHARD_ROWS] for key in "xy"}
        if self.arrays is None:
            file = h5py.File(self.path)
            self.arrays = {"x": file["x"], "y": file["y"][:]}
        return {key: array[row] for key, array in self.arrays.items()}


class InBlocks(IterableDataset):
    """Reads shards, or runs of whole chunks, in random order and shuffles within each."""

    def __init__(self, workload: Workload) -> None:
        self.kind, self.path, self.size = workload.kind, workload.path, workload.batch_size

    def _blocks(self, share: slice) -> Iterator[dict[str, np.ndarray]]:
        if self.kind == "npz":
            for path in sorted(self.path.iterdir())[share]:
                with np.load(path) as shard:
                    yield dict(shard)
            return
        with h5py.File(self.path) as file:
            x, y = file["x"], file["y"][:]
            chunk_rows = x.chunks[0] if x.chunks else 1
            rows = -(-4 * self.size // chunk_rows) * chunk_rows
            for block in np.random.default_rng(0).permutation(-(-len(x) // rows))[share]:
                span = slice(block * rows, (block + 1) * rows)
                yield {"x": x[span], "y": y[span]}

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        worker = get_worker_info()
        for block in self._blocks(slice(worker.id, None, worker.num_workers) if worker else slice(None)):
            for rows in random_batches(len(block["x"]), self.size):
                yield {key: torch.from_numpy(values.take(rows, 0)) for key, values in block.items()}


def recipes(workload: Workload) -> list[Epoch]:
    # Where a row costs a whole block, a full batch would take longer than the benchmark.
    size = 8 if workload.name in ("npz-deflated", "small-gzip-auto") else workload.batch_size
    return [lambda n=n: DataLoader(OneAtATime(workload), size, shuffle=True, num_workers=n) for n in (0, 2)]


def tuned_readers(workload: Workload) -> list[Epoch]:
    if workload.kind == "tokens":
        windows = token_windows(workload.path)  # mapped once, outside the timing, which favours it
        return [lambda: (shifted(windows[rows]) for rows in random_batches(len(windows), workload.batch_size))]

    def sorted_batches(workers: int) -> DataLoader:
        dataset = OneAtATime(workload)
        batches = [np.sort(rows) for rows in random_batches(len(dataset), workload.batch_size)]
        return DataLoader(dataset, None, sampler=batches, num_workers=workers)

    readers: list[Epoch] = [partial(DataLoader, InBlocks(workload), None, num_workers=n) for n in (0, 2)]
    return readers + [partial(sorted_batches, n) for n in (0, 2) if workload.name.endswith("plain")]


def limit(workload: Workload) -> float | None:
    """Samples a second of the bare work, on data already in RAM: a gather, or libdeflate."""
    if workload.kind == "tokens":
        windows = token_windows(workload.path)
        batches = random_batches(len(windows), workload.batch_size)
        return len(windows) / _best_seconds(lambda rows: shifted(windows[rows]), batches)
    if workload.kind == "npz":
        streams = [_deflated_member(path, "x.npy") for path in workload.path.iterdir()]
        return SHARD_ROWS * len(streams) / _best_seconds(lambda pair: deflate.deflate_decompress(*pair), streams)
    with h5py.File(workload.path) as file:
        x = file["x"]
        if x.chunks is None:
            take = partial(x[:].take, axis=0)
            return len(x) / _best_seconds(take, random_batches(len(x), workload.batch_size))
        if x.compression != "gzip":
            return None
        chunks = [x.id.read_direct_chunk(tuple(side.start for side in box))[1] for box in x.iter_chunks()]
        size = int(np.prod(x.chunks)) * x.dtype.itemsize
        return len(x) / _best_seconds(lambda chunk: deflate.zlib_decompress(chunk, size), chunks)


def _deflated_member(path: Path, name: str) -> tuple[bytes, int]:
    with zipfile.ZipFile(path) as archive, open(path, "rb") as stream:
        member = archive.getinfo(name)
        stream.seek(member.header_offset + 26)
        stream.seek(sum(struct.unpack("<HH", stream.read(4))), 1)
        return stream.read(member.compress_size), member.file_size


def _best_seconds(work: Callable[[Any], Any], items: Sequence[Any]) -> float:
    def work_through(some: Sequence[Any]) -> None:
        for item in some:
            work(item)

    times = []
    for threads in (1, 2, 2, 1, 2):
        with ThreadPoolExecutor(threads) as pool:
            started = time.perf_counter()
            list(pool.map(work_through, [items[at::threads] for at in range(threads)]))
            times.append(time.perf_counter() - started)
    return min(times)
