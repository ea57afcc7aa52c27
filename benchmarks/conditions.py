"""The race under other conditions: a cold page cache, later epochs, a training loop, and the GIL's share.

The parts are `cache`, `training` and `gil`. Name some to run only those.
"""

import multiprocessing
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.measuring import Epoch, drop_from_page_cache, one_pass, print_header, print_row, run_parts, speed
from benchmarks.readers import recipes, tuned_readers
from benchmarks.workloads import WORKLOADS, Workload

TRAINING_WORKLOADS = ["small-plain", "small-gzip-256", "small-gzip-row"]
CACHE_WORKLOADS = [*TRAINING_WORKLOADS, "image-plain", "image-gzip", "field-gzip", "npz-deflated"]
GIL_WORKLOADS = [*CACHE_WORKLOADS, "tokens"]

COLD_RUNS = 3
COLD_SECONDS = 2
TRAINING_SECONDS = 3
PROFILE_SECONDS = 2
PROFILE_SAMPLES_PER_SECOND = 500


def cold_and_later_epochs() -> None:
    print_header(["Workload", "Cold page cache: times `tuned`", "Later epochs: times `tuned`"])
    for name in CACHE_WORKLOADS:
        workload = WORKLOADS[name]
        warm_rates = {epoch: speed(epoch, runs=1) for epoch in tuned_readers(workload)}
        tuned = max(warm_rates, key=lambda epoch: warm_rates[epoch])

        later_ratio = _later_epoch_speed(workload) / warm_rates[tuned]
        tuned_cold = _cold_speed(workload, tuned)
        cold_ratio = _cold_speed(workload, workload.first_epoch) / tuned_cold
        print_row(name, f"{cold_ratio:.1f}", f"{later_ratio:.1f}")


def _later_epoch_speed(workload: Workload) -> float:
    with workload.datamodule().train_dataloader() as loader:
        one_pass(lambda: loader)  # the first epoch fills the cache
        return speed(lambda: loader)


def _cold_speed(workload: Workload, epoch: Epoch) -> float:
    rates = []
    for _ in range(COLD_RUNS):
        drop_from_page_cache(workload.path)
        rates.append(one_pass(epoch, COLD_SECONDS).rate)
    return statistics.median(rates)


class TrainingSpeed(NamedTuple):
    """How fast a loop trained. These compare by their rate."""

    rate: float  # samples a second
    waiting_share: float  # of the time, spent waiting for batches


def training_loop() -> None:
    torch.set_num_threads(1)  # the other core is for the readers
    print_header(["Training on", "`recipe` waits", "`tuned` waits", "batchloom waits", "Speed, times `tuned`"])
    _train(WORKLOADS["small-plain"].first_epoch)  # a warm-up

    for name in TRAINING_WORKLOADS:
        workload = WORKLOADS[name]
        recipe = max(map(_train, recipes(workload)))
        tuned = max(map(_train, tuned_readers(workload)))
        batchloom = _train(workload.first_epoch)
        waiting_shares = [f"{result.waiting_share:.0%}" for result in (recipe, tuned, batchloom)]
        print_row(name, *waiting_shares, f"{batchloom.rate / tuned.rate:.2f}")


def _train(epoch: Epoch) -> TrainingSpeed:
    """Train an MLP for one epoch, or for `TRAINING_SECONDS` if that is less."""
    model = nn.Sequential(nn.Linear(28 * 28, 1024), nn.ReLU(), nn.Linear(1024, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    samples = 0
    step_seconds = 0.0
    started = time.perf_counter()
    for batch in epoch():
        step_started = time.perf_counter()
        optimizer.zero_grad()
        logits = model(batch["x"].flatten(1) / 255)
        nn.functional.cross_entropy(logits, batch["y"]).backward()
        optimizer.step()
        step_seconds += time.perf_counter() - step_started

        samples += len(batch["y"])
        if step_started - started > TRAINING_SECONDS:
            break

    seconds = time.perf_counter() - started
    return TrainingSpeed(rate=samples / seconds, waiting_share=1 - step_seconds / seconds)


def gil_share() -> None:
    print_header(["Workload", "Share of the time holding the GIL"])
    for name in GIL_WORKLOADS:
        workload = WORKLOADS[name]
        one_pass(workload.first_epoch)  # or the reader would spend its time on imports

        reader = multiprocessing.get_context("fork").Process(target=_read_for_ever, args=(workload,), daemon=True)
        print_row(name, f"{gil_share_of(reader):.0%}")


def _read_for_ever(workload: Workload) -> None:
    """It reads on one thread, so that waiting for the GIL does not count as work."""
    while True:
        one_pass(lambda: workload.first_epoch(num_threads=0))


def gil_share_of(reader: BaseProcess, warm_up_seconds: float = 0) -> float:
    """Run a process for a while, and give the share of py-spy's samples in which it held the GIL."""
    py_spy = shutil.which("py-spy") or shutil.which("py-spy", path=Path(sys.executable).parent)
    if py_spy is None:
        raise SystemExit("The GIL's share needs py-spy: pip install '.[benchmark]'")
    reader.start()
    time.sleep(warm_up_seconds)
    with tempfile.NamedTemporaryFile("r") as output:
        command = [py_spy, "record", "--gil", "--nonblocking", "--format", "raw"]
        command += ["--duration", str(PROFILE_SECONDS), "--rate", str(PROFILE_SAMPLES_PER_SECOND)]
        command += ["--pid", str(reader.pid), "-o", output.name]
        subprocess.run(command, capture_output=True, check=True)
        # Each line is a stack, and then the number of samples that found it.
        samples_with_gil = sum(int(line.split()[-1]) for line in output)
    reader.terminate()
    reader.join()
    return samples_with_gil / (PROFILE_SECONDS * PROFILE_SAMPLES_PER_SECOND)


if __name__ == "__main__":
    run_parts({"cache": cold_and_later_epochs, "training": training_loop, "gil": gil_share})
