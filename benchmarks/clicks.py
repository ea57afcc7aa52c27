"""Click rows a second: batchloom beside a plain NumPy reader of the same shards, doing the same work.

Both open the shards anew in each pass, from a warm page cache. The plain reader does not shuffle.
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from batchloom import ClickHistoryDataset, Loader
from batchloom.demos.clicks import write

FIELDS = ("item", "cate", "shop", "node", "product", "brand")
BATCH, MODULUS, ROUNDS = 256, 100_003, 3
# Events in a stored history, rows in each of four shards, and seq_len.
CASES = [(1000, 2000, 0), (1000, 2000, -100), (100, 20_000, 0)]


def plain_batches(files, seq_len, searched):
    """Loads each shard, carries leftover rows into the next, and works on whole batches."""
    left = {}
    for file in files:
        with np.load(file) as shard:
            arrays = {name: shard[name][:, seq_len:] if "history" in name else shard[name] for name in shard.files}
        rows, at = len(arrays["source_array"]), 0
        if left:
            at = BATCH - len(left["source_array"])
            yield finished({name: np.concatenate([left[name], arrays[name][:at]]) for name in arrays}, searched)
        while at + BATCH <= rows:
            yield finished({name: values[at : at + BATCH] for name, values in arrays.items()}, searched)
            at += BATCH
        left = {name: values[at:] for name, values in arrays.items()}
    if len(left["source_array"]):
        yield finished(left, searched)


def finished(arrays, searched):
    batch = {name.removesuffix("_array"): values for name, values in arrays.items()}
    batch |= zip(("uid", *FIELDS), batch.pop("source").T, strict=True)
    rows, events = batch["history_item"].shape
    mask = batch["history_item"] > 0
    mask[:, :searched] &= batch["history_cate"][:, :searched] == batch["cate"][:, None]
    batch["mask"] = mask.astype(np.float32)
    batch["item_cate"] = batch["history_cate"] * batch["item"][:, None] % MODULUS
    batch["position"] = np.full(rows, 1024, np.int32)
    batch["history_position"] = np.tile(np.arange(events, dtype=np.int32), (rows, 1))
    return {key: torch.from_numpy(values) for key, values in batch.items()}


def our_batches(files, seq_len, searched, **options):
    features = {"long_seq_split": [0, searched], "search_mode": "cate", "cross_feature": ["item_cate", MODULUS]}
    return Loader(ClickHistoryDataset(files, seq_len=seq_len, **features), batch_size=BATCH, **options)


def rate(make):
    started = time.perf_counter()
    return sum(len(batch["uid"]) for batch in make()) / (time.perf_counter() - started)


def race(events, rows, seq_len):
    with tempfile.TemporaryDirectory() as folder:
        write(folder, train_shards=3, rows=rows, events=events)
        work = sorted(Path(folder).iterdir()), seq_len, (-seq_len or events) * 9 // 10
        for ours, theirs in zip(our_batches(*work, shuffle=False), plain_batches(*work), strict=True):
            assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)
        readers = {
            "plain": lambda: plain_batches(*work),
            "in order": lambda: our_batches(*work, shuffle=False),
            "shuffled": lambda: our_batches(*work),
            "shuffled, 256MiB limit": lambda: our_batches(*work, memory_limit="256MiB"),
        }
        rounds = [{name: rate(make) for name, make in readers.items()} for _ in range(ROUNDS)]
    rates = {name: statistics.median(one[name] for one in rounds) for name in readers}
    plain = rates.pop("plain")
    print(f"{events} events, seq_len={seq_len}: plain NumPy {plain:,.0f} rows/s")
    for name, ours in rates.items():
        print(f"  batchloom {name:<24}{ours:>10,.0f} rows/s {ours / plain:6.1f}x", flush=True)


if __name__ == "__main__":
    for case in CASES:
        race(*case)
