"""The peak memory of predicting with PredictionWriter, at one size and at ten times that. Each has its own process."""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import lightning.pytorch as pl
import numpy as np
import torch

from batchloom import HDF5DataModule, PredictionWriter
from batchloom.sizes import MIB
from benchmarks.measuring import print_header, print_row, process_memory

MEMORY_LIMIT = "32MiB"
SCALES = (1, 10)
INPUT_VALUE = 1.5
TOLERANCE = 1e-5  # overlapping patches are averaged


@dataclass(frozen=True)
class WriterCase:
    """An input array, how it is loaded, and where its predictions end up."""

    shape: tuple[int, ...]  # at scale 1; a larger scale lengthens the first axis
    chunks: tuple[int, ...]
    options: dict[str, Any]  # for the DataModule
    output_name: str
    rows_checked_at_once: int


CASES = {
    "rows": WriterCase(
        shape=(400_000, 64),
        chunks=(4096, 64),
        options={"batch_size": 4096},
        output_name="prediction",
        rows_checked_at_once=2**16,
    ),
    "volume": WriterCase(
        shape=(96, 512, 512),
        chunks=(32, 32, 32),
        options={"batch_size": 2, "row_axis": None, "patch": [64, 64, 64], "patch_stride": 48},
        output_name="prediction/0",
        rows_checked_at_once=64,
    ),
}


class Doubler(pl.LightningModule):
    """A model that takes no time or memory of its own."""

    def predict_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return 2 * batch["x"]


def write_input(path: Path, case: WriterCase, scale: int) -> int:
    """Create the input, and return its size in bytes.

    No chunk is written, so all read as the fill value, and no page of a mapped file counts as the process's memory.
    """
    shape = (case.shape[0] * scale, *case.shape[1:])
    with h5py.File(path, "w") as file:
        array = file.create_dataset("x", shape, "f4", chunks=case.chunks, compression="gzip", fillvalue=INPUT_VALUE)
        return array.nbytes


def predict(case: WriterCase, folder: Path) -> None:
    """The work of the child process. It prints the growth of its peak memory in bytes, and the seconds."""
    warnings.filterwarnings("ignore", module="lightning")
    datamodule = HDF5DataModule(predict=folder / "in.h5", memory_limit=MEMORY_LIMIT, **case.options)
    trainer = pl.Trainer(accelerator="cpu", barebones=True, callbacks=[PredictionWriter(folder / "out.h5")])

    memory_before = process_memory("VmRSS")
    started = time.perf_counter()
    trainer.predict(Doubler(), datamodule, return_predictions=False)
    print(process_memory("VmHWM") - memory_before, time.perf_counter() - started)


def check_output(path: Path, case: WriterCase) -> None:
    with h5py.File(path) as file:
        predictions = file[case.output_name]
        for start in range(0, len(predictions), case.rows_checked_at_once):
            values = predictions[start : start + case.rows_checked_at_once]
            assert np.abs(values - 2 * INPUT_VALUE).max() < TOLERANCE


def measure(name: str, scale: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        nbytes = write_input(Path(folder, "in.h5"), CASES[name], scale)
        output = subprocess.check_output([sys.executable, "-m", "benchmarks.writer", "--child", name, folder])
        check_output(Path(folder, "out.h5"), CASES[name])

    memory_growth, seconds = map(float, output.split())
    print_row(name, f"{nbytes / MIB:,.0f}", f"{memory_growth / MIB:,.0f}", f"{seconds:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        name, folder = args.child
        predict(CASES[name], Path(folder))
        return

    print_header(["Predictions", "Written, MiB", "Peak memory above that at the start, MiB", "Seconds"])
    for name in CASES:
        for scale in SCALES:
            measure(name, scale)


if __name__ == "__main__":
    main()
