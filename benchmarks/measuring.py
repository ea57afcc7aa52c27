"""Timing, memory figures and Markdown tables, for all benchmarks."""

import logging
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import lightning.pytorch  # noqa: F401 - sets its logger's level when imported, so import it first

from batchloom.sizes import KIB

logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)

# Files that are slow to make are kept here between runs.
FOLDER = Path(os.environ.get("BATCHLOOM_BENCHMARKS", Path(tempfile.gettempdir()) / "batchloom-benchmarks"))

WHOLE_EPOCH_SECONDS = 60  # a time limit for passes that are meant to finish
MIN_RUN_SECONDS = 0.3  # a shorter epoch is repeated until it has taken this long

Epoch = Callable[[], Iterable[Any]]  # opens the files and yields batches


class TimedPass(NamedTuple):
    """The samples of one pass over a reader, and the time that they took."""

    samples: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


def samples_in(batch: Any) -> int:
    return len(batch["inputs"] if "inputs" in batch else batch["x"])


def one_pass(epoch: Epoch, most_seconds: float = WHOLE_EPOCH_SECONDS) -> TimedPass:
    """Time an epoch, or as much of it as fits in `most_seconds`."""
    samples = 0
    started = time.perf_counter()
    for batch in epoch():
        samples += samples_in(batch)
        if time.perf_counter() - started > most_seconds:
            break
    return TimedPass(samples, time.perf_counter() - started)


def speed(epoch: Epoch, runs: int = 3, most_seconds: float = 2.0) -> float:
    """Samples a second, as the median of several runs. Each epoch is cut off after `most_seconds`."""
    rates = []
    for _ in range(runs):
        samples = 0
        seconds = 0.0
        while seconds < MIN_RUN_SECONDS:
            timed = one_pass(epoch, most_seconds)
            samples += timed.samples
            seconds += timed.seconds
        rates.append(samples / seconds)
    return statistics.median(rates)


def medians_in_turn(measurements: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of each measurement. They take turns, so that a slow spell of the machine hits them all."""
    results: dict[str, list[float]] = {name: [] for name in measurements}
    for _ in range(rounds):
        for name, measure in measurements.items():
            results[name].append(measure())
    return {name: statistics.median(values) for name, values in results.items()}


def core_count() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0))


def process_memory(key: str) -> int:
    """Bytes of this process's memory.

    The key is `VmRSS` for what is resident, `VmHWM` for the peak of that, or `RssAnon` for what is resident and no
    file's pages. `getrusage` would not do, since its peak starts at that of the parent process.
    """
    for line in Path("/proc/self/status").read_text().splitlines():
        name, _, value = line.partition(":")
        if name == key:
            return int(value.removesuffix("kB")) * KIB
    raise KeyError(key)


def drop_from_page_cache(path: Path) -> None:
    """Make the next read of this file, or of the files in this folder, go to the disk."""
    files = path.iterdir() if path.is_dir() else [path]
    for file in files:
        with open(file, "rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_parts(parts: Mapping[str, Callable[[], None]]) -> None:
    """Run the parts of a benchmark that the command line names, or else all of them."""
    names = sys.argv[1:] or list(parts)
    for name in names:
        if name not in parts:
            raise SystemExit(f"There is no part {name!r}. There are {', '.join(parts)}.")
    for name in names:
        parts[name]()


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(titles: Sequence[str]) -> None:
    print()
    print_row(*titles)
    print_row(*["---" for _ in titles])
