"""The peak memory of predicting with PredictionWriter, at one size and at ten times that. Each has its own process."""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import h5py
import lightning.pytorch as pl
import numpy as np

from batchloom import HDF5DataModule, PredictionWriter
from benchmarks.measuring import print_header, print_row

MIB = 2**20
MEMORY_LIMIT = "32MiB"
ROWS = 400_000
ROW_VALUES = 64
DEPTH = 96
SIDE = 512
OPTIONS = {
    "rows": {"batch_size": 4096},
    "volume": {"batch_size": 2, "row_axis": None, "patch": [64, 64, 64], "patch_stride": 48},
}


class Doubler(pl.LightningModule):
    def predict_step(self, batch: dict) -> object:
        return 2 * batch["x"]


def write_input(path: Path, kind: str, scale: int) -> int:
    """Never-written chunks read as the fill value. So no page of a mapped file counts as the process's memory."""
    shape = (ROWS * scale, ROW_VALUES) if kind == "rows" else (DEPTH * scale, SIDE, SIDE)
    chunks = (4096, ROW_VALUES) if kind == "rows" else (32, 32, 32)
    with h5py.File(path, "w") as file:
        return file.create_dataset("x", shape, "f4", chunks=chunks, compression="gzip", fillvalue=1.5).nbytes


def status_kib(name: str) -> int:
    """Not `getrusage`, whose peak starts at that of the parent process."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def predict(kind: str, folder: Path) -> None:
    warnings.filterwarnings("ignore", module="lightning")
    data = HDF5DataModule(predict=folder / "in.h5", memory_limit=MEMORY_LIMIT, **OPTIONS[kind])
    trainer = pl.Trainer(accelerator="cpu", barebones=True, callbacks=[PredictionWriter(folder / "out.h5")])
    before = status_kib("VmRSS")
    started = time.perf_counter()
    trainer.predict(Doubler(), data, return_predictions=False)
    print(status_kib("VmHWM") - before, time.perf_counter() - started)


def check_output(path: Path, kind: str) -> None:
    with h5py.File(path) as file:
        found = file["prediction" if kind == "rows" else "prediction/0"]
        step = 2**16 if kind == "rows" else 64
        for first in range(0, len(found), step):
            assert np.abs(found[first : first + step] - 3).max() < 1e-5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        predict(args.child[0], Path(args.child[1]))
        return
    print_header(["Predictions", "Written, MiB", "Peak memory above that at the start, MiB", "Seconds"])
    for kind in OPTIONS:
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                size = write_input(Path(folder, "in.h5"), kind, scale)
                command = [sys.executable, "-m", "benchmarks.writer", "--child", kind, folder]
                kib, seconds = map(float, subprocess.check_output(command).split())
                check_output(Path(folder, "out.h5"), kind)
            print_row(kind, f"{size / MIB:,.0f}", f"{kib / 1024:,.0f}", f"{seconds:.1f}")


if __name__ == "__main__":
    main()
