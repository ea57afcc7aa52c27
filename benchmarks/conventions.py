"""The AnnData and MATLAB presets on compressed files, beside a per-sample h5py Dataset at its best worker count.

    python -m benchmarks.conventions [CASE ...]

The per-sample Dataset opens its files anew in each epoch. The page cache is warm.
It needs the `test` extra, for anndata.
"""

import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.sparse
import torch

from benchmarks.measuring import one_pass, print_header, print_row, speed
from benchmarks.presets import bytes_decoded_in_an_epoch, chunk_bytes, files_in, new_loader, preset_arguments

BATCH_SIZE = 128
WORKER_COUNTS = (0, 2, 4)
MAX_BASELINE_SECONDS = 5  # for each worker count
MAX_EPOCH_SECONDS = 60

CELL_FILES = 4
CELLS_IN_A_FILE = 5000
CELL_TYPES_IN_A_FILE = 8
DONORS_IN_A_FILE = 5
GENES = 20_000
GENES_IN_A_CELL = 1500  # about so many have a count

MATLAB_HEADER_BYTES = 512  # the user block of a v7.3 file
MATLAB_GZIP_LEVEL = 3
TRIALS = 1500
CHANNELS = 32
IMAGES = 20_000

COLUMNS = [
    "case",
    "per-sample h5py, samples/s (workers)",
    "times that, set-up and first epoch",
    "first epoch",
    "later epochs",
    "chunks decoded, where they fit",
    "in a quarter of their size",
]


def write_cells(folder):
    """Sparse counts, in which some genes are far more common than others. Each file has other categories."""
    rng = np.random.default_rng(0)
    (folder / "cells").mkdir()
    abundance = rng.lognormal(0, 1.5, GENES)
    probability = np.minimum(1, GENES_IN_A_CELL * abundance / abundance.sum()).astype("f4")

    def categorical(first, count):
        return pd.Categorical(rng.integers(first, first + count, CELLS_IN_A_FILE).astype(str))

    for number in range(CELL_FILES):
        is_expressed = rng.random((CELLS_IN_A_FILE, GENES), "f4") < probability
        counts = scipy.sparse.csr_matrix(is_expressed, dtype="f4")
        counts.data[:] = rng.geometric(0.5, counts.nnz)

        columns = {
            "cell_type": categorical(number, CELL_TYPES_IN_A_FILE),
            "donor_id": categorical(number * DONORS_IN_A_FILE, DONORS_IN_A_FILE),
        }
        obs = pd.DataFrame(columns, index=np.arange(CELLS_IN_A_FILE).astype(str))
        with anndata.settings.override(allow_write_nullable_strings=True):
            anndata.AnnData(counts, obs).write_h5ad(folder / "cells" / f"{number}.h5ad", compression="gzip")


def write_trials(folder):
    """A cell array of recordings of unequal length, which were digitised and then saved as double."""
    rng = np.random.default_rng(0)
    with h5py.File(folder / "train.mat", "w", userblock_size=MATLAB_HEADER_BYTES) as file:
        cells = file.create_dataset("X", (TRIALS, 1), h5py.ref_dtype)
        for number, steps in enumerate(rng.integers(400, 600, TRIALS)):
            signal = rng.integers(-8, 9, (steps, CHANNELS)).cumsum(axis=0).astype("f8")
            trial = file.create_dataset(
                f"#refs#/{number}", data=signal, chunks=(256, CHANNELS), compression=MATLAB_GZIP_LEVEL
            )
            cells[number, 0] = trial.ref
        file["Y"] = rng.integers(4, size=(1, TRIALS)).astype("f8")


def write_images(folder):
    """One array of small colour images, in chunks of just under 64 KiB."""
    rng = np.random.default_rng(0)
    pixels = rng.integers(-3, 4, (IMAGES, 3, 32, 32), "i1").cumsum(axis=-1).astype("u1")
    with h5py.File(folder / "train.mat", "w", userblock_size=MATLAB_HEADER_BYTES) as file:
        file.create_dataset("X", data=pixels, chunks=(21, 3, 32, 32), compression=MATLAB_GZIP_LEVEL)
        file["Y"] = rng.integers(10, size=(1, IMAGES)).astype("f8")


class PerSampleCells(torch.utils.data.Dataset):
    """The baseline for AnnData. It keeps the row pointers and labels in memory, and the arrays open in each process."""

    def __init__(self, folder):
        self.paths = sorted((folder / "cells").iterdir())
        self.pointers = []
        self.open_arrays = {}
        cell_types = []
        for path in self.paths:
            with h5py.File(path) as file:
                self.pointers.append(file["X/indptr"][:])
                cell_types.append(np.asarray(anndata.io.read_elem(file["obs/cell_type"]), str))
        _, self.labels = np.unique(np.concatenate(cell_types), return_inverse=True)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        number, row = divmod(index, CELLS_IN_A_FILE)
        if number not in self.open_arrays:
            matrix = h5py.File(self.paths[number])["X"]
            self.open_arrays[number] = matrix["indices"], matrix["data"]
        indices, data = self.open_arrays[number]

        start, stop = self.pointers[number][row : row + 2]
        x = np.zeros(GENES, "f4")
        x[indices[start:stop]] = data[start:stop]
        return {"x": x, "y": self.labels[index]}


class PerSampleMatlab(torch.utils.data.Dataset):
    """The baseline for MATLAB. It keeps the labels and any references in memory, and the file open in each process."""

    def __init__(self, folder):
        self.path = folder / "train.mat"
        self.file = None
        self.rows = None
        with h5py.File(self.path) as file:
            self.labels = file["Y"][:].T

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        if self.file is None:
            self.file = h5py.File(self.path)
            stored = self.file["X"]
            self.rows = stored[:, 0] if stored.dtype.hasobject else stored

        x = self.rows[index]
        if isinstance(x, h5py.Reference):
            x = self.file[x][...]
        return {"x": x, "y": self.labels[index]}


def padding_collate(samples):
    trials = [torch.from_numpy(sample["x"]) for sample in samples]
    labels = np.stack([sample["y"] for sample in samples])
    return {"x": torch.nn.utils.rnn.pad_sequence(trials, batch_first=True), "y": torch.from_numpy(labels)}


class Case(NamedTuple):
    """A preset, how its files are written, and the per-sample Dataset that reads the same samples."""

    preset: str
    write: Callable
    baseline: type
    collate: Callable | None = None


CASES = {
    "cells": Case("anndata", write_cells, PerSampleCells),
    "trials": Case("matlab", write_trials, PerSampleMatlab, collate=padding_collate),
    "images": Case("matlab", write_images, PerSampleMatlab),
}


def check_same_samples(case, folder, arguments):
    dataset = new_loader(arguments).dataset
    for index in (0, len(dataset) // 2, len(dataset) - 1):
        np.testing.assert_equal(dataset[index], case.baseline(folder)[index])


def baseline_rates(case, folder):
    """The rate of the per-sample Dataset at each worker count."""

    def make_loader(workers):
        return torch.utils.data.DataLoader(
            case.baseline(folder), BATCH_SIZE, shuffle=True, num_workers=workers, collate_fn=case.collate
        )

    return {
        workers: speed(partial(make_loader, workers), runs=1, most_seconds=MAX_BASELINE_SECONDS)
        for workers in WORKER_COUNTS
    }


def share_read(array):
    """Only the arrays of `x` count. AnnData also compresses columns that the preset leaves out."""
    return 1 if array.name.startswith(("/X", "/#refs#")) else 0


def race(name, folder):
    case = CASES[name]
    case.write(folder)
    arguments = preset_arguments(case.preset, folder, ["datamodule.test=null", f"datamodule.batch_size={BATCH_SIZE}"])
    check_same_samples(case, folder, arguments)
    touched_bytes = chunk_bytes(files_in(folder), share_read)

    rates = baseline_rates(case, folder)
    best_workers = max(rates, key=rates.get)
    baseline = rates[best_workers]

    with_setup = speed(partial(new_loader, arguments))
    with new_loader(arguments) as loader:
        samples, seconds = one_pass(lambda: loader, most_seconds=MAX_EPOCH_SECONDS)
        first_epoch = samples / seconds
        decoded_with_room = loader.stats()["bytes_decoded"]
        later_epochs = speed(lambda: loader)
    decoded_in_a_quarter = bytes_decoded_in_an_epoch(arguments | {"memory_limit": touched_bytes // 4})

    speedups = [f"{rate / baseline:.1f}" for rate in (with_setup, first_epoch, later_epochs)]
    decoding = [f"{decoded / touched_bytes:.2f}" for decoded in (decoded_with_room, decoded_in_a_quarter)]
    print_row(name, f"{baseline:,.0f} ({best_workers})", *speedups, *decoding)


def main():
    warnings.filterwarnings("ignore", "This DataLoader will create")
    names = sys.argv[1:] if len(sys.argv) > 1 else CASES
    print_header(COLUMNS)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            race(name, Path(folder))


if __name__ == "__main__":
    main()
