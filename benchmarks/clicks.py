"""Click rows a second: batchloom beside a plain NumPy reader of the same shards, doing the same work.

Both open the shards anew in each pass, from a warm page cache. The plain reader does not shuffle.
"""

import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from batchloom import ClickHistoryDataset, Loader
from batchloom.demos.clicks import write
from benchmarks.measuring import medians_in_turn

SOURCE_COLUMNS = ("uid", "item", "cate", "shop", "node", "product", "brand")
BATCH_SIZE = 256
CROSS_MODULUS = 100_003
CANDIDATE_POSITION = 1024  # what the dataset gives as every row's `position`
ROUNDS = 3

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class ClickCase:
    """The size of the shards, and how much of each history is read."""

    events: int  # in a stored history
    rows: int  # in each of four shards
    seq_len: int  # 0 reads all events, and -n the last n

    @property
    def searched_events(self) -> int:
        """The older nine tenths of the events that are read count only if they match the candidate's category."""
        events_read = self.events if self.seq_len == 0 else -self.seq_len
        return events_read * 9 // 10


CASES = [
    ClickCase(events=1000, rows=2000, seq_len=0),
    ClickCase(events=1000, rows=2000, seq_len=-100),
    ClickCase(events=100, rows=20_000, seq_len=0),
]


def plain_batches(files: list[Path], case: ClickCase) -> Iterator[Batch]:
    """Loads each shard, carries leftover rows into the next, and works on whole batches."""
    leftover: dict[str, np.ndarray] = {}
    for file in files:
        arrays = _load_shard(file, case.seq_len)
        start = 0
        if leftover:
            start = BATCH_SIZE - len(leftover["source_array"])
            joined = {name: np.concatenate([leftover[name], arrays[name][:start]]) for name in arrays}
            yield _make_batch(joined, case)

        while start + BATCH_SIZE <= len(arrays["source_array"]):
            yield _make_batch(_take_rows(arrays, slice(start, start + BATCH_SIZE)), case)
            start += BATCH_SIZE
        leftover = _take_rows(arrays, slice(start, None))

    if len(leftover["source_array"]):
        yield _make_batch(leftover, case)


def _load_shard(file: Path, seq_len: int) -> dict[str, np.ndarray]:
    with np.load(file) as shard:
        arrays = dict(shard)
    for name in arrays:
        if "history" in name:
            arrays[name] = arrays[name][:, seq_len:]
    return arrays


def _take_rows(arrays: dict[str, np.ndarray], rows: slice) -> dict[str, np.ndarray]:
    return {name: values[rows] for name, values in arrays.items()}


def _make_batch(arrays: dict[str, np.ndarray], case: ClickCase) -> Batch:
    """The keys and features that `ClickHistoryDataset` makes of these rows."""
    batch = {name.removesuffix("_array"): values for name, values in arrays.items()}
    source = batch.pop("source")
    batch.update(zip(SOURCE_COLUMNS, source.T, strict=True))

    searched = case.searched_events
    mask = batch["history_item"] > 0
    mask[:, :searched] &= batch["history_cate"][:, :searched] == batch["cate"][:, None]
    batch["mask"] = mask.astype(np.float32)

    rows, events = batch["history_item"].shape
    batch["item_cate"] = batch["history_cate"] * batch["item"][:, None] % CROSS_MODULUS
    batch["position"] = np.full(rows, CANDIDATE_POSITION, np.int32)
    batch["history_position"] = np.tile(np.arange(events, dtype=np.int32), (rows, 1))
    return {key: torch.from_numpy(values) for key, values in batch.items()}


def batchloom_batches(files: list[Path], case: ClickCase, **options: Any) -> Loader:
    dataset = ClickHistoryDataset(
        files,
        seq_len=case.seq_len,
        long_seq_split=[0, case.searched_events],
        search_mode="cate",
        cross_feature=["item_cate", CROSS_MODULUS],
    )
    return Loader(dataset, batch_size=BATCH_SIZE, **options)


def check_same_batches(files: list[Path], case: ClickCase) -> None:
    in_order = batchloom_batches(files, case, shuffle=False)
    for batch, expected in zip(in_order, plain_batches(files, case), strict=True):
        assert batch.keys() == expected.keys()
        assert all(torch.equal(batch[key], expected[key]) for key in batch)


def rows_per_second(reader: Callable[..., Iterable[Batch]], files: list[Path], case: ClickCase) -> float:
    started = time.perf_counter()
    rows = sum(len(batch["uid"]) for batch in reader(files, case))
    return rows / (time.perf_counter() - started)


def race(case: ClickCase) -> None:
    readers = {
        "plain": plain_batches,
        "in order": partial(batchloom_batches, shuffle=False),
        "shuffled": batchloom_batches,
        "shuffled, 256MiB limit": partial(batchloom_batches, memory_limit="256MiB"),
    }
    with tempfile.TemporaryDirectory() as folder:
        write(folder, train_shards=3, rows=case.rows, events=case.events)  # and one shard for testing
        files = sorted(Path(folder).iterdir())
        check_same_batches(files, case)
        measurements = {name: partial(rows_per_second, reader, files, case) for name, reader in readers.items()}
        rates = medians_in_turn(measurements, ROUNDS)

    plain_rate = rates.pop("plain")
    print(f"{case.events} events, seq_len={case.seq_len}: plain NumPy {plain_rate:,.0f} rows/s")
    for name, rate in rates.items():
        print(f"  batchloom {name:<24}{rate:>10,.0f} rows/s {rate / plain_rate:6.1f}x", flush=True)


def main() -> None:
    for case in CASES:
        race(case)


if __name__ == "__main__":
    main()
