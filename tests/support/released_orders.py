"""The orders that users' runs depend on. `python released_orders.py` prints their digests for the tree on the path.

`fixtures/released-orders.json` is that output under the releases. Cases may be added; a digest never changes.
"""

import hashlib
import itertools
import json
import tempfile
import warnings
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

from batchloom import HDF5DataModule, LanguageModelDataModule, Loader

GZIP = {"compression": "gzip"}
TIGHT = {"memory_limit": "2MiB"}
# From CHANGELOG.md, for the cases in which the releases warned of a poor shuffle and the default is now another.
UPGRADE_STEPS = {"deflated archives": {"block_size": 911, "lanes": 4}}


def rows(shape=(12_000, 20, 20), dtype="u1", files=1, **storage):
    def write(folder):
        for number in range(files):
            with h5py.File(folder / f"part{number * 4}.h5", "w") as file:
                count = shape[0] // files + 7 * number
                file.create_dataset("x", data=np.zeros((count, *shape[1:]), dtype), **storage)
                file["y"] = np.arange(count) % 7 // 3

    return write


def archives(save, order="C"):
    def write(folder):
        for number in range(12):
            save(folder / f"{number}.npz", x=np.zeros((900 + number, 400), "u1", order), y=np.arange(900 + number))

    return write


def one_array(values, **storage):
    def write(folder):
        with h5py.File(folder / "a.h5", "w") as file:
            file.create_dataset("x", data=values, **storage)

    return write


def two_chunkings(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", data=np.zeros((20_000, 200), "u1"), chunks=(64, 200), **GZIP)
        file.create_dataset("z", data=np.zeros((20_000, 200), "u1"), chunks=(50, 100), **GZIP)


def episodes(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        for number in range(30):
            file.create_dataset(f"demo_{number}/x", data=np.zeros((200 + number, 30 + number // 29, 20), "u1"), **GZIP)
            file[f"demo_{number}/a"] = np.zeros((200 + number, 500), "u1")


def variable_rows(**storage):
    def write(folder):
        with h5py.File(folder / "a.h5", "w") as file:
            values = file.create_dataset("x", (3000,), h5py.vlen_dtype("i2"), **storage)
            values[:] = [np.zeros(1 + row * 37 % 1500, "i2") for row in range(3000)]

    return write


def raw_tokens(folder):
    np.ones(2_000_000, "u2").tofile(folder / "a.bin")


def arrays(write, source=None, **options):
    return HDF5DataModule, write, source or {}, options


def tokens(write, **options):
    return LanguageModelDataModule, write, {}, {"seq_len": 99, "dtype": "uint16", **options}


CHUNKED = rows(chunks=(64, 20, 20), **GZIP)
TABLE = np.zeros(40_000, [("a", "f4", (30,)), ("b", "i8"), ("c", "f8", (20,))])
CASES = {
    "plain": arrays(rows()),
    "plain, tight": arrays(rows(), **TIGHT),
    "plain, large rows": arrays(rows((60, 300, 300)), **TIGHT),
    "plain, transposed": arrays(one_array(np.zeros((400, 12_000), "u1")), row_axis=1, **TIGHT),
    "plain chunks of whole rows": arrays(rows(chunks=(500, 20, 20)), **TIGHT),
    "plain tiles": arrays(rows(chunks=(500, 5, 20)), **TIGHT),
    "gzip": arrays(CHUNKED),
    "gzip, tight": arrays(CHUNKED, **TIGHT),
    "gzip, few lanes": arrays(CHUNKED, memory_limit="512KiB"),
    "gzip, 24 lanes": arrays(rows((30_000, 20, 20), chunks=(64, 20, 20), **GZIP), memory_limit="4MiB"),
    "gzip, many lanes": arrays(rows((80_000, 20, 20), chunks=(16, 20, 20), **GZIP), memory_limit="16MiB"),
    "gzip tiles": arrays(rows(**GZIP), memory_limit="3MiB"),
    "gzip, a row a chunk": arrays(rows(chunks=(1, 20, 20), **GZIP), **TIGHT),
    "gzip, large rows": arrays(rows((60, 300, 300), chunks=(1, 300, 300), **GZIP), **TIGHT),
    "gzip, big-endian": arrays(rows((6000, 20, 20), ">i2", chunks=(32, 20, 20), shuffle=True, **GZIP), **TIGHT),
    "lzf": arrays(rows(chunks=(100, 20, 20), compression="lzf"), **TIGHT),
    "Blosc2": arrays(rows(chunks=(100, 20, 20), **hdf5plugin.Blosc2()), **TIGHT),
    "bitshuffle tiles": arrays(rows(chunks=(100, 8, 20), **hdf5plugin.Bitshuffle()), **TIGHT),
    "bitshuffle, large rows": arrays(rows((60, 300, 300), chunks=(1, 300, 300), **hdf5plugin.Bitshuffle()), **TIGHT),
    "scale-offset": arrays(rows(chunks=(100, 20, 20), scaleoffset=0), **TIGHT),
    "two chunkings": arrays(two_chunkings, **TIGHT),
    "several files": arrays(rows(files=5, chunks=(64, 20, 20), **GZIP), **TIGHT),
    "stored archives": arrays(archives(np.savez), **TIGHT),
    "Fortran archives": arrays(archives(np.savez, "F"), **TIGHT),
    "deflated archives": arrays(archives(np.savez_compressed), memory_limit="4MiB"),
    "table columns": arrays(one_array(TABLE, chunks=(300,), **GZIP), fields=["x.a", "x.b"], **TIGHT),
    "variable-length rows": arrays(variable_rows(), **TIGHT),
    "variable-length rows in chunks": arrays(variable_rows(chunks=(50,)), **TIGHT),
    "ragged groups": arrays(episodes, fields={"x": "*/x"}, ragged="pad", **TIGHT),
    "no shuffle": arrays(CHUNKED, shuffle=False, **TIGHT),
    "global, asked for": arrays(rows(), shuffle="global", **TIGHT),
    "blocks, asked for": arrays(CHUNKED, shuffle="blocks"),
    "block size": arrays(CHUNKED, shuffle="blocks", block_size=100),
    "drop last": arrays(CHUNKED, drop_last=True, **TIGHT),
    "overfit": arrays(CHUNKED, overfit=3, **TIGHT),
    "weight": arrays(CHUNKED, {"weight": 1.6}),
    "weight, tight": arrays(CHUNKED, {"weight": 0.3}, **TIGHT),
    "balance": arrays(CHUNKED, balance="y"),
    "balance, tight": arrays(CHUNKED, balance="y", **TIGHT),
    "stepped rows": arrays(CHUNKED, {"rows": "5::3"}, **TIGHT),
    "stepped rows backwards, held out": arrays(CHUNKED, {"rows": "::-7"}, val=0.2, **TIGHT),
    "masked rows": arrays(CHUNKED, {"rows": np.arange(12_000) % 11 < 4}, **TIGHT),
    "held-out rows": arrays(CHUNKED, val=0.1, test=0.05, **TIGHT),
    "held-out files": arrays(rows(files=5), val=0.2, split_by="file", **TIGHT),
    "windows": arrays(CHUNKED, window=8, stride=3, val=0.1, **TIGHT),
    "padded windows in groups": arrays(episodes, fields={"a": "*/a"}, window=5, window_pad="edge", **TIGHT),
    "windows in trajectories": arrays(
        one_array(np.zeros((90, 50, 900), "u1"), chunks=(1, 8, 900), **GZIP), window=4, window_axis=1, **TIGHT
    ),
    "tokens": tokens(raw_tokens, val=0.1),
    "tokens, tight": tokens(raw_tokens, offset="random", **TIGHT),
    "tokens, continuous": tokens(raw_tokens, continuous=True, **TIGHT),
    "packed tokens": tokens(one_array(np.ones((9000, 200), "u2")), **TIGHT),
    "packed tokens in chunks": tokens(one_array(np.ones((9000, 200), "u2"), chunks=(100, 200), **GZIP), **TIGHT),
}
LOADER_OPTIONS = ("memory_limit", "shuffle", "block_size", "drop_last", "overfit")


def digest(batches):
    return hashlib.sha256(json.dumps([batch["index"].tolist() for batch in batches]).encode()).hexdigest()[:16]


def observe(name, folder, saved_state=None):
    """The digests of a case, and a state from the middle of an epoch. `saved_state` is resumed, if given."""
    kind, write, source, options = CASES[name]
    write(folder)
    shared = {"global_batch_size": 300, "seed": 11, "return_index": True}
    if saved_state:
        shared |= UPGRADE_STEPS.get(name, {})
    data = kind(train={"path": str(folder), **source}, **options, **shared)
    loader = data.train_dataloader()
    shared |= {key: options[key] for key in LOADER_OPTIONS if key in options}
    # The releases had these lanes on any ranks. Where three ranks do not divide them, they must now be asked for.
    lanes = saved_state["shuffle"]["lanes"] if saved_state and saved_state["shuffle"] else 0
    pinned = {"lanes": lanes} if lanes % 3 else {}
    on_rank = Loader(loader.dataset, rank=1, world_size=3, **shared | pinned)
    seen = {"two epochs": digest([*loader, *loader]), "rank 1 of 3": digest(on_rank)}
    if "val" in options:
        seen["validation"] = digest(data.val_dataloader())
    list(itertools.islice(on_rank, len(on_rank) // 2))
    state = saved_state or on_rank.state_dict()
    resumed = Loader(loader.dataset, rank=0, world_size=2, **shared)
    resumed.load_state_dict(state)
    return seen | {"state": state, "resumed on rank 0 of 2": digest(resumed)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    lines = []
    for case in CASES:
        with tempfile.TemporaryDirectory() as temporary:
            lines.append(f"{json.dumps(case)}: {json.dumps(observe(case, Path(temporary)))}")
    print("{", ",\n".join(lines), "}", sep="\n")
