"""The race under other conditions: a cold page cache, later epochs, a training loop, and the GIL's share."""

import multiprocessing
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.measuring import Epoch, drop_from_page_cache, one_pass, print_header, print_row, speed
from benchmarks.readers import recipes, tuned_readers
from benchmarks.workloads import WORKLOADS, Workload

NAMES = ["small-plain", "small-gzip-256", "small-gzip-row", "image-plain", "image-gzip", "field-gzip", "npz-deflated"]
SAMPLES_A_SECOND = 500


def cold_speed(workload: Workload, epoch: Epoch, runs: int = 1) -> float:
    rates = []
    for _ in range(runs):
        drop_from_page_cache(workload.path)
        samples, seconds = one_pass(epoch, 2)
        rates.append(samples / seconds)
    return statistics.median(rates)


def cold_and_later() -> None:
    print_header(["Workload", "Cold page cache: times `tuned`", "Later epochs: times `tuned`"])
    for workload in map(WORKLOADS.get, NAMES):
        warm, best = max((speed(epoch, runs=1), at) for at, epoch in enumerate(tuned_readers(workload)))
        with workload.datamodule().train_dataloader() as loader:
            one_pass(lambda: loader, 60)
            later = speed(lambda: loader)
        tuned = cold_speed(workload, tuned_readers(workload)[best], runs=3)
        print_row(workload.name, f"{cold_speed(workload, workload.first_epoch, 3) / tuned:.1f}", f"{later / warm:.1f}")


def train(epoch: Epoch) -> tuple[float, float]:
    """Samples a second, and the share of the time spent waiting, in up to three seconds of training an MLP."""
    model = torch.nn.Sequential(torch.nn.Linear(784, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    started, working, samples = time.perf_counter(), 0.0, 0
    for batch in epoch():
        arrived = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch["x"].flatten(1) / 255), batch["y"]).backward()
        optimizer.step()
        working, samples = working + time.perf_counter() - arrived, samples + len(batch["y"])
        if arrived - started > 3:
            break
    seconds = time.perf_counter() - started
    return samples / seconds, 1 - working / seconds


def training_loop() -> None:
    torch.set_num_threads(1)  # the other core is for the readers
    print_header(["Training on", "`recipe` waits", "`tuned` waits", "batchloom waits", "Speed, times `tuned`"])
    train(WORKLOADS["small-plain"].first_epoch)
    for workload in map(WORKLOADS.get, ["small-plain", "small-gzip-256", "small-gzip-row"]):
        runs = [
            max(map(train, epochs)) for epochs in (recipes(workload), tuned_readers(workload), [workload.first_epoch])
        ]
        print_row(workload.name, *(f"{waited:.0%}" for _, waited in runs), f"{runs[2][0] / runs[1][0]:.2f}")


def gil_share() -> None:
    """On one thread, so that waiting for the GIL does not count as work."""
    spy = shutil.which("py-spy") or shutil.which("py-spy", path=Path(sys.executable).parent)
    if spy is None:
        print("\nThe GIL's share needs py-spy: pip install '.[benchmark]'")
        return
    print_header(["Workload", "Share of the time holding the GIL"])
    for workload in map(WORKLOADS.get, [*NAMES, "tokens"]):
        one_pass(workload.first_epoch, 60)  # or the reader would spend its time on imports
        reader = multiprocessing.get_context("fork").Process(target=_read_in_caller, args=(workload,), daemon=True)
        reader.start()
        with tempfile.NamedTemporaryFile("r") as output:
            options = f"--gil --nonblocking --format raw --duration 2 --rate {SAMPLES_A_SECOND}".split()
            subprocess.run(
                [spy, "record", *options, "--pid", str(reader.pid), "-o", output.name], capture_output=True, check=True
            )
            held = sum(int(line.rsplit(" ", 1)[1]) for line in output)
        reader.terminate()
        reader.join()
        print_row(workload.name, f"{held / (2 * SAMPLES_A_SECOND):.0%}")


def _read_in_caller(workload: Workload) -> None:
    while True:
        one_pass(lambda: workload.first_epoch(num_threads=0), 60)


if __name__ == "__main__":
    parts = {"cache": cold_and_later, "training": training_loop, "gil": gil_share}
    for part in sys.argv[1:] or parts:
        parts[part]()
