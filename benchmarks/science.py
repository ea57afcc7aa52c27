"""The presets of steps, patches and tables on compressed files, beside a per-sample h5py Dataset at its best.

    python -m benchmarks.science [CASE ...]

batchloom's first epoch includes its set-up; the per-sample Dataset is set up beforehand. The page cache is warm.
It needs the `test` extra, for netCDF4.
"""

import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import torch

from batchloom import HDF5DataModule, HDF5Dataset, Loader
from benchmarks.measuring import print_header, print_row
from benchmarks.presets import bytes_decoded_in_an_epoch, chunk_bytes, files_in, new_loader, preset_arguments
from tests.support import science_files

WORKER_COUNTS = range(len(os.sched_getaffinity(0)) + 1)
MAX_BASELINE_SECONDS = 3  # for each worker count
RUNS = 3  # of batchloom, whose median is reported
HUGE_VOLUME = (2048, 4096, 4096)  # 32 GiB
LARGE_VOLUME = (1024, 2048, 2048)  # four times the default `memory_limit`
ERA5_SHARE_READ = 2 / 13  # the preset selects two of the thirteen levels

COLUMNS = [
    "preset",
    "per-sample h5py, samples/s (workers)",
    "times that, first epoch",
    "later epochs",
    "chunks decoded, where they fit",
    "in half their size",
]


def padding_collate(samples):
    batch = {}
    for key in samples[0]:
        values = [torch.as_tensor(sample[key]) for sample in samples]
        if values[0].ndim:
            batch[key] = torch.nn.utils.rnn.pad_sequence(values, batch_first=True)
        else:
            batch[key] = torch.stack(values)
    return batch


class Case(NamedTuple):
    """How a preset's files are written, and the per-sample Dataset that reads the same samples."""

    write: Callable
    baseline: type
    collate: Callable | None = None
    overrides: tuple[str, ...] = ()
    preset: str | None = None  # if it is not the name of the case


CASES = {
    "aloha": Case(science_files.write_aloha, science_files.Aloha),
    "aloha_jpeg": Case(partial(science_files.write_aloha, jpeg=True), science_files.Aloha),
    "aloha_jpeg_vga": Case(
        partial(science_files.write_aloha, jpeg=True, frame_size=(480, 640)), science_files.Aloha, preset="aloha_jpeg"
    ),
    "era5": Case(science_files.write_era5, science_files.Era5),
    "pdebench": Case(science_files.write_pdebench, science_files.PdeBench),
    # The per-sample Dataset flips nothing.
    "unet3d": Case(science_files.write_unet3d, science_files.Unet3d, overrides=("datamodule.transform=null",)),
    "salt": Case(science_files.write_salt, science_files.Salt),
    "ani1x": Case(science_files.write_ani1x, science_files.Ani1x, collate=padding_collate),
}


def rate(make_loader, max_seconds=math.inf):
    """Samples a second, in making a loader and reading an epoch of it or as much as fits the time."""
    started = time.perf_counter()
    samples = 0
    for batch in make_loader():
        any_field = next(iter(batch.values()))
        samples += len(any_field)
        if time.perf_counter() - started > max_seconds:
            break
    return samples / (time.perf_counter() - started)


def median_rate(make_loader):
    return statistics.median(rate(make_loader) for _ in range(RUNS))


def baseline_rates(case, folder, batch_size):
    """The rate of the per-sample Dataset at each worker count."""
    make_loader = partial(
        torch.utils.data.DataLoader, case.baseline(folder), batch_size, shuffle=True, collate_fn=case.collate
    )
    return {workers: rate(partial(make_loader, num_workers=workers), MAX_BASELINE_SECONDS) for workers in WORKER_COUNTS}


def decoding_cells(preset, folder, arguments):
    """How many times an epoch decodes the chunks that it touches: with room for them all, and with half of that."""

    def share_read(array):
        has_levels = preset == "era5" and array.ndim == 4
        return ERA5_SHARE_READ if has_levels else 1

    training_files = [path for path in files_in(folder) if "val" not in path.relative_to(folder).as_posix()]
    touched_bytes = chunk_bytes(training_files, share_read)
    with_room = bytes_decoded_in_an_epoch(arguments)
    with_half = bytes_decoded_in_an_epoch(arguments | {"memory_limit": touched_bytes // 2})
    return [f"{with_room / touched_bytes:.2f}", f"{with_half / touched_bytes:.2f}"]


def race(name, folder):
    case = CASES[name]
    preset = case.preset or name
    case.write(folder, size=1)
    arguments = preset_arguments(preset, folder, case.overrides)

    rates = baseline_rates(case, folder, arguments["batch_size"])
    best_workers = max(rates, key=rates.get)
    baseline = rates[best_workers]

    first_epoch = median_rate(partial(new_loader, arguments))
    with new_loader(arguments) as loader:
        later_epochs = median_rate(lambda: loader)

    is_compressed = preset != "aloha_jpeg"  # HDF5 stores JPEG frames as they are
    decoding = decoding_cells(preset, folder, arguments) if is_compressed else ["", ""]
    speedups = [f"{first_epoch / baseline:.1f}", f"{later_epochs / baseline:.1f}"]
    print_row(name, f"{baseline:,.0f} ({best_workers})", *speedups, *decoding)


def write_volume(path, shape, side):
    """All of its cubic chunks are stored. Each is a copy of one compressed chunk, so the file is small."""
    with h5py.File(path, "w") as file:
        volume = file.create_dataset("raw", shape, "u1", chunks=(side, side, side), compression="gzip")
        volume[:side, :side, :side] = np.arange(side)
        _, chunk = volume.id.read_direct_chunk((0, 0, 0))

        grid = [length // side for length in shape]
        for cell in np.ndindex(*grid):
            corner = tuple(index * side for index in cell)
            volume.id.write_direct_chunk(corner, chunk)


def time_first_patches(folder):
    path = folder / "volume.h5"
    write_volume(path, HUGE_VOLUME, side=64)

    started = time.perf_counter()
    data = HDF5DataModule(
        train=path, row_axis=None, patch=science_files.PATCH, patch_jitter=True, memory_limit="256MiB"
    )
    with data.train_dataloader() as loader:
        next(iter(loader))
    print(f"\nFirst batch of patches from a 32 GiB volume under 256MiB: {time.perf_counter() - started:.2f} s")


def print_decoding_of_patches(folder):
    """How many times an epoch of 64³ patches decodes a volume that does not fit `memory_limit`."""
    print_header(["side of a chunk", "without jitter", "with jitter"])
    for side in (32, 64):
        path = folder / f"chunks-of-{side}.h5"
        write_volume(path, LARGE_VOLUME, side)
        cells = []
        for jitter in (False, True):
            dataset = HDF5Dataset(path, row_axis=None, patch=[64, 64, 64], patch_jitter=jitter)
            with Loader(dataset, batch_size=32) as loader:
                for _ in loader:
                    pass
                cells.append(f"{loader.stats()['bytes_decoded'] / math.prod(LARGE_VOLUME):.2f}")
        print_row(side, *cells)


def main():
    names = sys.argv[1:] if len(sys.argv) > 1 else [*CASES, "volume"]
    print_header(COLUMNS)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            if name == "volume":
                time_first_patches(Path(folder))
                print_decoding_of_patches(Path(folder))
            else:
                race(name, Path(folder))


if __name__ == "__main__":
    main()
