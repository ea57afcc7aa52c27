"""The AnnData and MATLAB presets on compressed files, beside a per-sample h5py Dataset at its best worker count.

Its epochs open the files anew, from a warm page cache. It needs the `test` extra, for anndata.
"""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.sparse
import torch
from hydra import compose, initialize_config_module
from hydra.utils import instantiate

from batchloom import HDF5DataModule
from benchmarks.measuring import one_pass, print_header, print_row, speed

BATCH = 128
WORKERS = (0, 2, 4)
CELL_FILES = 4
CELLS_IN_A_FILE = 5000
GENES = 20_000
GENES_IN_A_CELL = 1500
TRIALS = 1500
IMAGES = 20_000


def write_cells(folder):
    rng = np.random.default_rng(0)
    (folder / "cells").mkdir()
    shares = rng.lognormal(0, 1.5, GENES)
    chances = np.minimum(1, GENES_IN_A_CELL * shares / shares.sum()).astype("f4")
    for number in range(CELL_FILES):
        counts = scipy.sparse.csr_matrix(rng.random((CELLS_IN_A_FILE, GENES), "f4") < chances, dtype="f4")
        counts.data[:] = rng.geometric(0.5, counts.nnz)
        columns = {
            "cell_type": pd.Categorical(rng.integers(number, number + 8, CELLS_IN_A_FILE).astype(str)),
            "donor_id": pd.Categorical(rng.integers(5 * number, 5 * number + 5, CELLS_IN_A_FILE).astype(str)),
        }
        obs = pd.DataFrame(columns, index=np.arange(CELLS_IN_A_FILE).astype(str))
        with anndata.settings.override(allow_write_nullable_strings=True):
            anndata.AnnData(counts, obs).write_h5ad(folder / "cells" / f"{number}.h5ad", compression="gzip")


def write_trials(folder):
    """Recordings of 32 channels that were digitised and saved as double, compressed at MATLAB's level."""
    rng = np.random.default_rng(0)
    with h5py.File(folder / "train.mat", "w", userblock_size=512) as file:
        cells = file.create_dataset("X", (TRIALS, 1), h5py.ref_dtype)
        for number, steps in enumerate(rng.integers(400, 600, TRIALS)):
            signal = rng.integers(-8, 9, (steps, 32)).cumsum(0).astype("f8")
            trial = file.create_dataset(f"#refs#/{number}", data=signal, chunks=(256, 32), compression=3)
            cells[number, 0] = trial.ref
        file["Y"] = rng.integers(4, size=(1, TRIALS)).astype("f8")


def write_images(folder):
    rng = np.random.default_rng(0)
    pixels = rng.integers(-3, 4, (IMAGES, 3, 32, 32), "i1").cumsum(-1).astype("u1")
    with h5py.File(folder / "train.mat", "w", userblock_size=512) as file:
        file.create_dataset("X", data=pixels, chunks=(21, 3, 32, 32), compression=3)
        file["Y"] = rng.integers(10, size=(1, IMAGES)).astype("f8")


class PerSampleCells(torch.utils.data.Dataset):
    """It keeps the row pointers and labels in memory, and the arrays open in each process."""

    def __init__(self, folder):
        self.paths = sorted((folder / "cells").iterdir())
        self.pointers = []
        self.arrays = {}
        names = []
        for path in self.paths:
            with h5py.File(path) as file:
                self.pointers.append(file["X/indptr"][:])
                names.append(np.asarray(anndata.io.read_elem(file["obs/cell_type"]), str))
        self.labels = np.unique(np.concatenate(names), return_inverse=True)[1]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        number, row = divmod(index, CELLS_IN_A_FILE)
        if number not in self.arrays:
            matrix = h5py.File(self.paths[number])["X"]
            self.arrays[number] = matrix["indices"], matrix["data"]
        indices, data = self.arrays[number]
        start, stop = self.pointers[number][row : row + 2]
        x = np.zeros(GENES, "f4")
        x[indices[start:stop]] = data[start:stop]
        return {"x": x, "y": self.labels[index]}


class PerSampleMatlab(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.path = folder / "train.mat"
        self.x = None
        with h5py.File(self.path) as file:
            self.labels = file["Y"][:].T

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        if self.x is None:
            self.file = h5py.File(self.path)
            self.x = self.file["X"][:, 0] if self.file["X"].dtype.hasobject else self.file["X"]
        x = self.x[index]
        return {"x": self.file[x][...] if isinstance(x, h5py.Reference) else x, "y": self.labels[index]}


def padding_collate(samples):
    x = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(sample["x"]) for sample in samples], batch_first=True)
    return {"x": x, "y": torch.from_numpy(np.stack([sample["y"] for sample in samples]))}


def per_sample_epoch(dataset_class, folder, workers, collate):
    return torch.utils.data.DataLoader(dataset_class(folder), BATCH, True, num_workers=workers, collate_fn=collate)


def arguments_of(preset, folder):
    """All rows are for training, as in the per-sample Dataset."""
    overrides = [f"datamodule={preset}", f"data_dir='{folder}'", "datamodule.val=null", "datamodule.test=null"]
    with initialize_config_module("batchloom.conf", version_base="1.3"):
        config = compose("batchloom_train", [*overrides, f"datamodule.batch_size={BATCH}"])
    return dict(instantiate(config.datamodule).hparams)


def batchloom_epoch(arguments, **changes):
    return HDF5DataModule(**arguments | changes).train_dataloader()


def bytes_decoded(arguments, **changes):
    with batchloom_epoch(arguments, **changes) as loader:
        for _ in loader:
            pass
        return loader.stats()["bytes_decoded"]


def compressed_chunks_bytes(folder):
    """What all compressed chunks of the samples decode to."""
    sizes = []

    def note(name, item):
        if isinstance(item, h5py.Dataset) and item.compression and name.startswith(("X", "#refs#")):
            sizes.append(item.id.get_num_chunks() * np.prod(item.chunks) * item.dtype.itemsize)

    for path in filter(Path.is_file, folder.rglob("*")):
        with h5py.File(path) as file:
            file.visititems(note)
    return sum(sizes)


CASES = {
    "cells": ("anndata", write_cells, PerSampleCells, None),
    "trials": ("matlab", write_trials, PerSampleMatlab, padding_collate),
    "images": ("matlab", write_images, PerSampleMatlab, None),
}


def race(name, folder):
    preset, write, dataset_class, collate = CASES[name]
    write(folder)
    arguments = arguments_of(preset, folder)
    ours = batchloom_epoch(arguments).dataset
    for index in (0, len(ours) // 2, len(ours) - 1):
        np.testing.assert_equal(ours[index], dataset_class(folder)[index])
    rates = {
        workers: speed(partial(per_sample_epoch, dataset_class, folder, workers, collate), runs=1, most_seconds=5)
        for workers in WORKERS
    }
    best = max(rates, key=rates.get)
    first = speed(partial(batchloom_epoch, arguments))
    with batchloom_epoch(arguments) as loader:
        bytes_in_chunks = compressed_chunks_bytes(folder)
        samples, seconds = one_pass(lambda: loader, most_seconds=60)
        fitting = loader.stats()["bytes_decoded"] / bytes_in_chunks
        later = speed(lambda: loader)
    tight = bytes_decoded(arguments, memory_limit=int(bytes_in_chunks) // 4) / bytes_in_chunks
    ratios = (f"{rate / rates[best]:.1f}" for rate in (first, samples / seconds, later))
    print_row(name, f"{rates[best]:,.0f} ({best})", *ratios, f"{fitting:.2f}", f"{tight:.2f}")


if __name__ == "__main__":
    speeds = [
        "per-sample h5py, samples/s (workers)",
        "times that, set-up and first epoch",
        "first epoch",
        "later epochs",
    ]
    print_header(["case", *speeds, "chunks decoded, where they fit", "in a quarter of their size"])
    warnings.filterwarnings("ignore", "This DataLoader will create")
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as temporary:
            race(case, Path(temporary))
