"""Timing and tables for the race and the scale benchmarks."""

import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import lightning.pytorch  # noqa: F401 - sets its logger's level when imported, so import it first

logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)

FOLDER = Path(os.environ.get("BATCHLOOM_BENCHMARKS", Path(tempfile.gettempdir()) / "batchloom-benchmarks"))

Epoch = Callable[[], Iterable[Any]]  # opens the files and yields batches


def samples_in(batch: Any) -> int:
    return len(batch["inputs"] if "inputs" in batch else batch["x"])


def one_pass(epoch: Epoch, most_seconds: float) -> tuple[int, float]:
    """Samples and seconds of an epoch, or of as much as fits the time."""
    started, samples = time.perf_counter(), 0
    for batch in epoch():
        samples += samples_in(batch)
        if time.perf_counter() - started > most_seconds:
            break
    return samples, time.perf_counter() - started


def speed(epoch: Epoch, runs: int = 3, most_seconds: float = 2.0) -> float:
    """Samples a second: the median of `runs`, each of as many epochs as make 0.3 s."""
    rates = []
    for _ in range(runs):
        samples, seconds = 0, 0.0
        while seconds < 0.3:
            count, took = one_pass(epoch, most_seconds)
            samples, seconds = samples + count, seconds + took
        rates.append(samples / seconds)
    return statistics.median(rates)


def drop_from_page_cache(path: Path) -> None:
    for file in path.iterdir() if path.is_dir() else [path]:
        with open(file, "rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(titles: Sequence[str]) -> None:
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))
