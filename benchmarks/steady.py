"""What a long run sees: loaders that are already running, on three times as much data as `memory_limit`.

The data is a workload of the race, repeated. It is written to a temporary folder, and read from the page cache.
Every reader is warmed up first, which leaves its set-up out of the figures.

- batchloom has its default options. It is timed from mid-epoch for the length of an epoch, because it decodes many
  blocks ahead, which would flatter a short stretch.
- `tuned` is the best hand-written reader, with no workers or with one for each core. It is timed in mid-epoch.
- `limit` is libdeflate alone, or a gather from RAM, in one process for each core.
- "A step loses" is the share of a training step's time in which it does not run, while one thread reads beside it.
  Most of that is waiting for the GIL. Waiting for the next batch is not part of a step.
"""

import argparse
import contextlib
import itertools
import math
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader

from batchloom import Loader
from batchloom.sizes import GIB
from benchmarks.measuring import FOLDER, core_count, one_pass, print_header, print_row
from benchmarks.readers import BareWork, BlockBatches, HDF5Rows, bare_work
from benchmarks.workloads import WORKLOADS, Workload

DEFAULT_WORKLOADS = (
    "small-plain",
    "small-gzip-256",
    "small-gzip-row",
    "small-lzf",
    "npz-deflated",
    "image-plain",
    "image-gzip",
    "field-gzip",
)
DATA_BYTES = 3 * GIB  # decoded; the default `memory_limit` is 1 GiB

WARM_UP_SECONDS = 0.5  # from a reader's first batch
TUNED_SECONDS = 1.5
LIMIT_SECONDS = 1.0
TRAINING_SECONDS = 2.0

# A deep and narrow model makes many short torch calls. Each of them gives up the GIL and must get it back, so this is
# the kind of step that a reader thread disturbs most.
MODEL_DEPTH = 24
MODEL_WIDTH = 32


@contextlib.contextmanager
def enlarged(workload: Workload) -> Iterator[list[Path]]:
    """Temporary files that hold the workload's rows as many times as make `DATA_BYTES`."""
    repeats = math.ceil(DATA_BYTES / _decoded_bytes(workload))
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        # Copying is the quickest way to more compressed data. Uncompressed rows go into one file, since batchloom
        # maps them only if they are in few files.
        if workload.name.endswith("plain"):
            files = [_write_long_file(workload, repeats, Path(folder))]
        else:
            files = _copy_files(workload, repeats, Path(folder))

        for file in files:  # or the system would write them to disk during the timing
            with open(file, "rb") as stream:
                os.fsync(stream.fileno())
        yield files


def _copy_files(workload: Workload, repeats: int, folder: Path) -> list[Path]:
    copies = []
    for number, original in enumerate(workload.files * repeats):
        copy = folder / f"{number}{original.suffix}"
        shutil.copyfile(original, copy)
        copies.append(copy)
    return copies


def _write_long_file(workload: Workload, repeats: int, folder: Path) -> Path:
    path = folder / "long.h5"
    with h5py.File(workload.path) as original, h5py.File(path, "w") as file:
        for name in ("x", "y"):
            rows = original[name][:]
            array = file.create_dataset(name, (repeats * len(rows), *rows.shape[1:]), rows.dtype)
            for start in range(0, len(array), len(rows)):
                array[start : start + len(rows)] = rows
    return path


def _decoded_bytes(workload: Workload) -> int:
    with workload.datamodule().train_dataloader() as loader:
        return len(loader.dataset) * loader.dataset[0]["x"].nbytes


def warmed_up(loader: Iterable[Any]) -> Iterator[Any]:
    """The loader's batches, epoch after epoch, from the end of a warm-up."""
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    next(batches)
    one_pass(lambda: batches, WARM_UP_SECONDS)
    return batches


def batchloom_loader(workload: Workload, files: list[Path], **options: Any) -> Loader:
    return workload.datamodule(train=files, **options).train_dataloader()


def batchloom_speed(workload: Workload, files: list[Path]) -> float:
    """Samples a second over one epoch's worth of batches: from mid-epoch to the same place in the next epoch."""
    with batchloom_loader(workload, files) as loader:
        batches = warmed_up(loader)
        return one_pass(lambda: itertools.islice(batches, len(loader))).rate


def tuned_speed(workload: Workload, files: list[Path]) -> float:
    rates = []
    for workers in (0, core_count()):
        worker_options = {"num_workers": workers, "persistent_workers": workers > 0}
        blocks = BlockBatches(files, workload.batch_size)
        rates.append(_mid_epoch_speed(DataLoader(blocks, batch_size=None, **worker_options)))

        if workload.kind == "image":  # with rows this large, reading one at a time can win
            rows = ConcatDataset([HDF5Rows(file) for file in files])
            rates.append(_mid_epoch_speed(DataLoader(rows, workload.batch_size, shuffle=True, **worker_options)))
    return max(rates)


def _mid_epoch_speed(loader: DataLoader) -> float:
    batches = warmed_up(loader)
    return one_pass(lambda: batches, TUNED_SECONDS).rate


def limit_speed_on_all_cores(workload: Workload) -> float | None:
    """Samples a second of the bare work. Unlike threads, processes do not wait for one another's Python calls."""
    work = bare_work(workload)
    if work is None:
        return None

    context = multiprocessing.get_context("fork")  # so that the processes inherit the data
    rates = context.Array("d", core_count())
    processes = [context.Process(target=_time_bare_work, args=(work, number, rates)) for number in range(len(rates))]
    for process in processes:
        process.start()
    for process in processes:
        process.join()

    if any(process.exitcode != 0 for process in processes):
        raise SystemExit(f"A process that measured the limit of {workload.name} failed.")
    return sum(rates)


def _time_bare_work(work: BareWork, process: int, rates: Any) -> None:
    """Go through the items again and again, and store the samples a second in `rates[process]`."""
    items_done = 0
    started = time.perf_counter()
    for item in itertools.cycle(work.items):
        work.function(item)
        items_done += 1
        seconds = time.perf_counter() - started
        if seconds > LIMIT_SECONDS:
            break

    samples_per_item = work.samples / len(work.items)
    rates[process] = items_done * samples_per_item / seconds


def share_lost_by_step(workload: Workload, files: list[Path]) -> float:
    """The share of the steps' wall time that is not CPU time of the training thread."""
    layers = [nn.Sequential(nn.Linear(MODEL_WIDTH, MODEL_WIDTH), nn.Tanh()) for _ in range(MODEL_DEPTH)]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    wall_seconds = 0.0
    cpu_seconds = 0.0
    with _one_torch_thread(), batchloom_loader(workload, files, num_threads=1) as loader:
        batches = warmed_up(loader)
        deadline = time.perf_counter() + TRAINING_SECONDS
        while time.perf_counter() < deadline:
            batch = next(batches)
            wall_started = time.perf_counter()
            cpu_started = time.thread_time()
            _train_step(model, optimizer, batch)
            cpu_seconds += time.thread_time() - cpu_started
            wall_seconds += time.perf_counter() - wall_started
    return 1 - cpu_seconds / wall_seconds


def _train_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: dict[str, torch.Tensor]) -> None:
    inputs = batch["x"].flatten(1)[:, :MODEL_WIDTH].float()
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), batch["y"]).backward()
    optimizer.step()


@contextlib.contextmanager
def _one_torch_thread() -> Iterator[None]:
    """Keep all of a step's work on the calling thread, whose CPU time is measured."""
    previous = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def main() -> None:
    names = [name for name in WORKLOADS if name != "tokens"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"by default: {', '.join(DEFAULT_WORKLOADS)}")
    args = parser.parse_args()
    for name in args.workloads:
        if name not in names:
            parser.error(f"there is no workload {name!r}. There are {', '.join(names)}")

    print(f"{DATA_BYTES / GIB:g} GiB of each workload, {core_count()} cores")
    print_header(["Workload", "Samples/s", "Times `tuned`", "Share of `limit`", "A step loses"])
    for name in args.workloads or DEFAULT_WORKLOADS:
        workload = WORKLOADS[name]
        limit = limit_speed_on_all_cores(workload)
        with enlarged(workload) as files:
            tuned = tuned_speed(workload, files)
            rate = batchloom_speed(workload, files)
            lost = share_lost_by_step(workload, files)
        print_row(name, f"{rate:,.0f}", f"{rate / tuned:.2f}", f"{rate / limit:.0%}" if limit else "", f"{lost:.0%}")


if __name__ == "__main__":
    main()
