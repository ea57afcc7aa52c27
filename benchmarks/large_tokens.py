"""Memory and time to the first shuffled batch of a sparse 200 GB token file, against a 200 MB one.

Each case runs in a new process. Memory is the growth of its peak resident size after the imports.
"""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from batchloom import LanguageModelDataModule
from batchloom.sizes import MIB, parse_bytes
from benchmarks.measuring import process_memory

MB = 10**6
GB = 10**9
# The size of the file, and `memory_limit`. The first case is the baseline.
CASES = [(200 * MB, "1GiB"), (200 * GB, "1GiB"), (200 * GB, "256MiB"), (200 * GB, "64MiB")]
LATER_BATCHES = 2000


class StartupCost(NamedTuple):
    """The time to the first batch, and the growth of the peak memory by then and after `LATER_BATCHES` more."""

    seconds: float
    first_bytes: int
    later_bytes: int


def measure(path: Path, memory_limit: str) -> StartupCost:
    memory_before = process_memory("VmRSS")
    started = time.perf_counter()
    datamodule = LanguageModelDataModule(path, dtype="uint16", seq_len=1024, batch_size=32, memory_limit=memory_limit)
    datamodule.setup("fit")
    batches = iter(datamodule.train_dataloader())
    next(batches)
    seconds = time.perf_counter() - started
    first_bytes = process_memory("VmHWM") - memory_before

    for _ in islice(batches, LATER_BATCHES):
        pass
    datamodule.teardown()
    return StartupCost(seconds, first_bytes, later_bytes=process_memory("VmHWM") - memory_before)


def measure_in_new_process(file_bytes: int, memory_limit: str) -> StartupCost:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tokens.bin")
        with open(path, "wb") as stream:
            stream.truncate(file_bytes)  # all zeros, which take no room on disk
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(measure, path, memory_limit).result()


def main() -> None:
    baseline_seconds = None
    for file_bytes, memory_limit in CASES:
        cost = measure_in_new_process(file_bytes, memory_limit)
        if baseline_seconds is None:
            baseline_seconds = cost.seconds

        limit_bytes = parse_bytes(memory_limit)
        print(
            f"{file_bytes / GB:5g} GB, memory_limit={memory_limit:7} "
            f"first batch in {cost.seconds:.2f} s ({cost.seconds / baseline_seconds:.0f}x), "
            f"{cost.first_bytes / MIB:.0f} MiB ({cost.first_bytes / limit_bytes:.2f} of the limit); "
            f"after {LATER_BATCHES} more, {cost.later_bytes / MIB:.0f} MiB ({cost.later_bytes / limit_bytes:.2f})"
        )


if __name__ == "__main__":
    main()
