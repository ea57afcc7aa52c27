"""Set-up over many groups, and an epoch of windows beside a per-sample h5py Dataset.

Every epoch opens the file anew, from a warm page cache.
"""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from torch.utils.data import DataLoader, Dataset

from batchloom import HDF5Dataset, Loader
from benchmarks.measuring import print_header, print_row, speed

GROUP_COUNTS = (10_000, 100_000)

EPISODES = 200
MIN_STEPS = 60  # of an episode
MAX_STEPS = 140
CHUNK_STEPS = 32
ACTION_SIZE = 7
OBSERVATIONS = [((64,), "f4"), ((32, 32, 3), "u1")]  # the shape and dtype of one step: a state, and a small image
FIELDS = {"x": "data/*/obs", "actions": "data/*/actions"}
WINDOW = 16
BATCH_SIZE = 256


def time_setup(folder: Path) -> None:
    print_header(["groups", "set-up, s", "µs a group", "against the first"])
    first_cost = None
    for group_count in GROUP_COUNTS:
        path = folder / f"{group_count}.h5"
        write_groups(path, group_count)

        started = time.perf_counter()
        dataset = HDF5Dataset(path, {"x": "data/*/x", "y": "data/*@label"})
        next(iter(Loader(dataset)))
        seconds = time.perf_counter() - started

        cost = seconds / group_count
        if first_cost is None:
            first_cost = cost
        print_row(f"{group_count:,}", f"{seconds:.1f}", f"{cost * 1e6:.0f}", f"{cost / first_cost:.2f}")


def write_groups(path: Path, count: int) -> None:
    with h5py.File(path, "w") as file:
        file["one/x"] = np.zeros((4, 8), "f4")
        file["one"].attrs["label"] = 1
        file.create_group("data")
        for number in range(count):  # copying is several times as fast as creating each
            h5py.h5o.copy(file.id, b"one", file.id, f"data/demo_{number}".encode())


def time_windows(folder: Path) -> None:
    print_header(["step", "batchloom, windows/s", "times per-sample h5py", "times h5py with arrays kept open"])
    for shape, dtype in OBSERVATIONS:
        path = folder / f"episodes-{dtype}.h5"
        write_episodes(path, shape, dtype)
        check_same_windows(path)

        rate = speed(partial(batchloom_epoch, path))
        looked_up_rate = speed(partial(per_sample_epoch, path, keep_open=False))
        kept_open_rate = speed(partial(per_sample_epoch, path, keep_open=True))
        print_row(
            f"{np.dtype(dtype)} {shape}", f"{rate:,.0f}", f"{rate / looked_up_rate:.1f}", f"{rate / kept_open_rate:.1f}"
        )


def write_episodes(path: Path, shape: tuple[int, ...], dtype: str) -> None:
    """The observations are random walks, which compress about as well as recordings."""
    rng = np.random.default_rng(0)
    gzip = {"compression": "gzip", "compression_opts": 1}
    with h5py.File(path, "w") as file:
        for number, steps in enumerate(rng.integers(MIN_STEPS, MAX_STEPS, EPISODES)):
            moves = rng.integers(-1, 2, (steps, *shape), dtype="i1")
            walk = moves.cumsum(axis=0).astype(dtype)
            actions = rng.random((steps, ACTION_SIZE), "f4")
            file.create_dataset(f"data/demo_{number}/obs", data=walk, chunks=(CHUNK_STEPS, *shape), **gzip)
            file.create_dataset(f"data/demo_{number}/actions", data=actions, **gzip)


class PerSampleWindows(Dataset):
    """Looks each array up for each sample, as robomimic does without its cache, or keeps all arrays open.

    An open array keeps its own cache of chunks in HDF5, so the second way holds this data in memory.
    """

    def __init__(self, path: Path, keep_open: bool) -> None:
        self.file = h5py.File(path)
        episodes = [f"data/demo_{number}" for number in range(len(self.file["data"]))]

        self.arrays: Any = self.file
        if keep_open:
            names = [f"{episode}/{field}" for episode in episodes for field in ("obs", "actions")]
            self.arrays = {name: self.file[name] for name in names}

        self.windows = []  # the episode and the first step of each
        for episode in episodes:
            window_count = len(self.arrays[f"{episode}/obs"]) - WINDOW + 1
            self.windows += [(episode, start) for start in range(window_count)]

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        episode, start = self.windows[index]
        steps = slice(start, start + WINDOW)
        return {"x": self.arrays[f"{episode}/obs"][steps], "actions": self.arrays[f"{episode}/actions"][steps]}


def check_same_windows(path: Path) -> None:
    expected = PerSampleWindows(path, keep_open=False)
    with expected.file, HDF5Dataset(path, FIELDS, window=WINDOW) as dataset:
        for index in (0, len(expected) // 2, -1):
            np.testing.assert_equal(dataset[index], expected[index])


def per_sample_epoch(path: Path, keep_open: bool) -> Iterator[Any]:
    dataset = PerSampleWindows(path, keep_open)
    with dataset.file:
        yield from DataLoader(dataset, BATCH_SIZE, shuffle=True)


def batchloom_epoch(path: Path) -> Loader:
    return Loader(HDF5Dataset(path, FIELDS, window=WINDOW), batch_size=BATCH_SIZE)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        time_windows(Path(folder))
        time_setup(Path(folder))


if __name__ == "__main__":
    main()
