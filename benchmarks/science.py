"""The presets of steps, patches and tables on compressed files, beside a per-sample h5py Dataset at its best.

batchloom's first epoch includes its set-up; the per-sample Dataset is set up beforehand. The page cache is warm.
It needs the `test` extra, for netCDF4.
"""

import math
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import torch
from hydra import compose, initialize_config_module
from hydra.utils import instantiate

from batchloom import HDF5DataModule
from benchmarks.measuring import print_header, print_row
from tests.support import science_files as files

WORKERS = range(len(os.sched_getaffinity(0)) + 1)
MOST_SECONDS = 3
CASES = {
    "aloha": (files.write_aloha, files.Aloha),
    "aloha_jpeg": (partial(files.write_aloha, jpeg=True), files.Aloha),
    "era5": (files.write_era5, files.Era5),
    "pdebench": (files.write_pdebench, files.PdeBench),
    "unet3d": (files.write_unet3d, files.Unet3d),
    "salt": (files.write_salt, files.Salt),
    "ani1x": (files.write_ani1x, files.Ani1x),
}


def arguments_of(preset, folder):
    """All samples are for training, and none is flipped, as in the per-sample Dataset."""
    overrides = [f"datamodule={preset}", f"data_dir='{folder}'", "datamodule.val=null"]
    if preset == "unet3d":
        overrides.append("datamodule.transform=null")
    with initialize_config_module("batchloom.conf", version_base="1.3"):
        return dict(instantiate(compose("batchloom_train", overrides).datamodule).hparams)


def padding_collate(samples):
    batch = {}
    for key in samples[0]:
        values = [torch.as_tensor(sample[key]) for sample in samples]
        batch[key] = torch.nn.utils.rnn.pad_sequence(values, True) if values[0].ndim else torch.stack(values)
    return batch


def rate(make_loader, most_seconds=math.inf):
    started = time.perf_counter()
    samples = 0
    for batch in make_loader():
        samples += len(next(iter(batch.values())))
        if time.perf_counter() - started > most_seconds:
            break
    return samples / (time.perf_counter() - started)


def median_rate(make_loader):
    return statistics.median(rate(make_loader) for _ in range(3))


def touched_bytes(preset, folder):
    """What the compressed chunks that hold the samples decode to."""
    sizes = []

    def note(name, item):
        if isinstance(item, h5py.Dataset) and item.compression:
            share = 2 / 13 if preset == "era5" and item.ndim == 4 else 1
            sizes.append(share * item.id.get_num_chunks() * np.prod(item.chunks) * item.dtype.itemsize)

    for path in filter(Path.is_file, folder.rglob("*")):
        if "val" not in path.relative_to(folder).as_posix():
            with h5py.File(path) as file:
                file.visititems(note)
    return int(sum(sizes))


def decoded_bytes(arguments):
    with HDF5DataModule(**arguments).train_dataloader() as loader:
        for _ in loader:
            pass
        return loader.stats()["bytes_decoded"]


def race(preset, folder):
    write, dataset_class = CASES[preset]
    write(folder, 1)
    arguments = arguments_of(preset, folder)
    collate = padding_collate if preset == "ani1x" else None

    dataset = dataset_class(folder)

    def by_hand(workers):
        return torch.utils.data.DataLoader(
            dataset, arguments["batch_size"], shuffle=True, num_workers=workers, collate_fn=collate
        )

    rates = {workers: rate(partial(by_hand, workers), MOST_SECONDS) for workers in WORKERS}
    best = max(rates, key=rates.get)
    first = median_rate(lambda: HDF5DataModule(**arguments).train_dataloader())
    with HDF5DataModule(**arguments).train_dataloader() as loader:
        later = median_rate(lambda: loader)
    touched = touched_bytes(preset, folder)
    fitting = decoded_bytes(arguments) / touched
    tight = decoded_bytes(arguments | {"memory_limit": touched // 2}) / touched
    decoding = ["", ""] if preset == "aloha_jpeg" else [f"{fitting:.2f}", f"{tight:.2f}"]
    ratios = [f"{ours / rates[best]:.1f}" for ours in (first, later)]
    print_row(preset, f"{rates[best]:,.0f} ({best})", *ratios, *decoding)


def huge_volume(folder):
    """32 GiB, of which all chunks are stored: each is a copy of one compressed chunk."""
    sides = (64, 64, 64)
    with h5py.File(folder / "volume.h5", "w") as file:
        volume = file.create_dataset("raw", (2048, 4096, 4096), "u1", chunks=sides, compression="gzip")
        volume[:64, :64, :64] = np.arange(64)
        _, chunk = volume.id.read_direct_chunk((0, 0, 0))
        for place in np.ndindex(32, 64, 64):
            volume.id.write_direct_chunk(tuple(np.multiply(place, sides)), chunk)
    started = time.perf_counter()
    data = HDF5DataModule(
        train=folder / "volume.h5", row_axis=None, patch=files.PATCH, patch_jitter=True, memory_limit="256MiB"
    )
    with data.train_dataloader() as loader:
        next(iter(loader))
    print(f"\nFirst batch of patches from a 32 GiB volume under 256MiB: {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    speeds = ["per-sample h5py, samples/s (workers)", "times that, first epoch", "later epochs"]
    print_header(["preset", *speeds, "chunks decoded, where they fit", "in half their size"])
    for case in sys.argv[1:] or [*CASES, "volume"]:
        with tempfile.TemporaryDirectory() as temporary:
            if case == "volume":
                huge_volume(Path(temporary))
            else:
                race(case, Path(temporary))
