"""Set-up over many groups, and an epoch of windows beside a per-sample h5py Dataset.

Every epoch opens the file anew, from a warm page cache.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import torch

from batchloom import HDF5Dataset, Loader
from benchmarks.measuring import print_header, print_row, speed

GROUPS = (10_000, 100_000)
EPISODES, WINDOW, BATCH = 200, 16, 256
FIELDS = {"x": "data/*/obs", "actions": "data/*/actions"}


def write_groups(path, count):
    with h5py.File(path, "w") as file:
        file["one/x"] = np.zeros((4, 8), "f4")
        file["one"].attrs["label"] = 1
        file.create_group("data")
        for n in range(count):  # several times as fast as creating each
            h5py.h5o.copy(file.id, b"one", file.id, f"data/demo_{n}".encode())


def time_setup(folder):
    print_header(["groups", "set-up, s", "µs a group", "against the first"])
    costs = []
    for count in GROUPS:
        write_groups(path := folder / f"{count}.h5", count)
        started = time.perf_counter()
        dataset = HDF5Dataset(path, {"x": "data/*/x", "y": "data/*@label"})
        next(iter(Loader(dataset)))
        costs.append((time.perf_counter() - started) / count)
        print_row(f"{count:,}", f"{costs[-1] * count:.1f}", f"{costs[-1] * 1e6:.0f}", f"{costs[-1] / costs[0]:.2f}")


def write_episodes(path, shape, dtype):
    """Random walks, which compress about as well as recordings."""
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for n, steps in enumerate(rng.integers(60, 140, EPISODES)):
            walk = rng.integers(-1, 2, (steps, *shape), dtype="i1").cumsum(0).astype(dtype)
            options = {"compression": "gzip", "compression_opts": 1}
            file.create_dataset(f"data/demo_{n}/obs", data=walk, chunks=(32, *shape), **options)
            file.create_dataset(f"data/demo_{n}/actions", data=rng.random((steps, 7), "f4"), **options)


class PerSampleWindows(torch.utils.data.Dataset):
    """Looks each array up for each sample, as robomimic does without its cache, or keeps all arrays open.

    An open array keeps its own cache of chunks in HDF5, so the second way holds this data in memory.
    """

    def __init__(self, path, keep_open):
        self.file = h5py.File(path)
        names = [f"data/demo_{n}" for n in range(len(self.file["data"]))]
        paths = [f"{name}/{field}" for name in names for field in ("obs", "actions")]
        self.arrays = {path: self.file[path] for path in paths} if keep_open else self.file
        self.starts = [(name, at) for name in names for at in range(len(self.arrays[f"{name}/obs"]) - WINDOW + 1)]

    def __len__(self):
        return len(self.starts)

    def __getitem__(self, index):
        name, start = self.starts[index]
        steps = slice(start, start + WINDOW)
        return {"x": self.arrays[f"{name}/obs"][steps], "actions": self.arrays[f"{name}/actions"][steps]}


def per_sample_epoch(path, keep_open):
    dataset = PerSampleWindows(path, keep_open)
    with dataset.file:
        yield from torch.utils.data.DataLoader(dataset, BATCH, shuffle=True)


def batchloom_epoch(path):
    return Loader(HDF5Dataset(path, FIELDS, window=WINDOW), batch_size=BATCH)


def time_windows(folder):
    print_header(["step", "batchloom, windows/s", "times per-sample h5py", "times h5py with arrays kept open"])
    for shape, dtype in (((64,), "f4"), ((32, 32, 3), "u1")):
        write_episodes(path := folder / f"episodes-{dtype}.h5", shape, dtype)
        theirs = PerSampleWindows(path, keep_open=False)
        with theirs.file, HDF5Dataset(path, FIELDS, window=WINDOW) as ours:
            for index in (0, len(theirs) // 2, -1):
                np.testing.assert_equal(ours[index], theirs[index])
        rate = speed(partial(batchloom_epoch, path))
        ratios = [rate / speed(partial(per_sample_epoch, path, keep_open)) for keep_open in (False, True)]
        print_row(f"{np.dtype(dtype)} {shape}", f"{rate:,.0f}", *(f"{ratio:.1f}" for ratio in ratios))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        time_windows(Path(temporary))
        time_setup(Path(temporary))
