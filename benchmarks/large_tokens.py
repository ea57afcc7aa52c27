"""Memory and time to the first shuffled batch of a sparse 200 GB token file, against a 200 MB one.

Each case runs in a new process. Memory is the growth of its peak resident size after the imports.
"""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

from batchloom import LanguageModelDataModule
from batchloom.sizes import MIB, parse_bytes

CASES = [(200 * 10**6, "1GiB"), (200 * 10**9, "1GiB"), (200 * 10**9, "256MiB"), (200 * 10**9, "64MiB")]
LATER_BATCHES = 2000


def resident(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(key))


def measure(path: Path, limit: str) -> tuple[float, int, int]:
    before, started = resident("VmRSS"), time.perf_counter()
    data = LanguageModelDataModule(path, dtype="uint16", seq_len=1024, batch_size=32, memory_limit=limit)
    data.setup("fit")
    batches = iter(data.train_dataloader())
    next(batches)
    seconds, first = time.perf_counter() - started, resident("VmHWM") - before
    for _ in islice(batches, LATER_BATCHES):
        pass
    data.teardown()
    return seconds, first, resident("VmHWM") - before


def main() -> None:
    baseline = None
    for size, limit in CASES:
        with tempfile.TemporaryDirectory() as folder:
            with open(path := Path(folder, "tokens.bin"), "wb") as stream:
                stream.truncate(size)
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                seconds, first, later = process.submit(measure, path, limit).result()
        baseline = baseline or seconds
        print(
            f"{size / 10**9:5g} GB, memory_limit={limit:7} first batch in {seconds:.2f} s ({seconds / baseline:.0f}x), "
            f"{first / MIB:.0f} MiB ({first / parse_bytes(limit):.2f} of the limit); after {LATER_BATCHES} more, "
            f"{later / MIB:.0f} MiB ({later / parse_bytes(limit):.2f})"
        )


if __name__ == "__main__":
    main()
