"""Whole examples: the padding that is left, the cost of packing, and padded batches beside Hugging Face `datasets`.

Lengths are log-normal around 75 tokens. Each reader has its files open and in the page cache.
"""

import os
import tempfile
import time
import tracemalloc
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import h5py
import numpy as np
import tokenizers
import transformers
from torch.utils.data import DataLoader

from batchloom import LanguageModelDataset, Loader
from batchloom.sampling.packing import pack
from benchmarks.measuring import medians_in_turn, print_header, print_row

MEDIAN_LENGTH = 75
LENGTH_SIGMA = 0.6
MIN_LENGTH = 2  # one input and one target
SEQ_LEN = 511
VOCAB_SIZE = 50_000
EOS = 1

EXAMPLES = 100_000
PACKED_EXAMPLES = 10_000_000
BATCH_SIZE = 16
MAX_WORKERS = 8
ROUNDS = 3
MAX_SECONDS = 2.0

# batchloom's options, by their label in the tables.
PADDED = {
    '`examples="pad"`': {"examples": "pad"},
    '`examples="pad", bucket=32`': {"examples": "pad", "bucket": 32},
}
PACKED = {'`examples="pack"`': {"examples": "pack"}}


def draw_lengths(count: int) -> np.ndarray:
    lengths = np.random.default_rng(0).lognormal(np.log(MEDIAN_LENGTH), LENGTH_SIGMA, count)
    return np.clip(lengths.astype(np.int64), MIN_LENGTH, SEQ_LEN + 1)


def write_examples(folder: Path) -> None:
    """Write the same examples as one run of tokens, and in Arrow."""
    ends = np.cumsum(draw_lengths(EXAMPLES))
    tokens = np.random.default_rng(1).integers(EOS + 1, VOCAB_SIZE, size=ends[-1], dtype=np.uint16)
    tokens[ends - 1] = EOS
    with h5py.File(folder / "tokens.h5", "w") as file:
        file["train"] = tokens

    datasets.disable_progress_bars()
    examples = np.split(tokens.astype(np.int32), ends[:-1])
    datasets.Dataset.from_dict({"input_ids": examples}).save_to_disk(folder / "arrow")


def batchloom_loader(folder: Path, examples: str, **options: Any) -> Loader:
    dataset = LanguageModelDataset(
        folder / "tokens.h5", SEQ_LEN, examples=examples, eos_token_id=EOS, batch_format="hf"
    )
    return Loader(dataset, batch_size=BATCH_SIZE, **options)


def hugging_face_loader(folder: Path, workers: int) -> DataLoader:
    """Its collator makes no labels, which spares it some of batchloom's work."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, unk_token="<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")
    return DataLoader(
        datasets.load_from_disk(folder / "arrow"),
        BATCH_SIZE,
        shuffle=True,
        num_workers=workers,
        collate_fn=transformers.DataCollatorWithPadding(tokenizer),
    )


def print_padding(folder: Path) -> None:
    real_tokens = draw_lengths(EXAMPLES).sum()
    print_header(["Batches", "Padding"])
    for name, options in (PADDED | PACKED).items():
        positions = sum(batch["input_ids"].numel() for batch in batchloom_loader(folder, **options))
        print_row(name, f"{1 - real_tokens / positions:.1%}")


def examples_per_second(loader: Iterable[Any], skip_first_batch: bool) -> float:
    """`skip_first_batch` leaves out the time that worker processes take to start."""
    started = time.perf_counter()
    batches = iter(loader)
    if skip_first_batch:
        next(batches)
        started = time.perf_counter()

    count = 0
    for batch in batches:
        count += len(batch["input_ids"])
        if time.perf_counter() - started > MAX_SECONDS:
            break
    return count / (time.perf_counter() - started)


def print_speeds(folder: Path) -> None:
    rivals = {}
    for workers in range(min(MAX_WORKERS, os.cpu_count()) + 1):
        loader = hugging_face_loader(folder, workers)
        rivals[f"`datasets`, {workers} workers"] = partial(examples_per_second, loader, skip_first_batch=True)

    measurements = dict(rivals)
    for name, options in PADDED.items():
        measurements[name] = partial(examples_per_second, batchloom_loader(folder, **options), skip_first_batch=False)

    rates = medians_in_turn(measurements, ROUNDS)
    best_rival = max(rates[name] for name in rivals)
    print_header(["Reader", "Examples a second", "Times the best of `datasets`"])
    for name, rate in rates.items():
        print_row(name, f"{rate:,.0f}", f"{rate / best_rival:.1f}")


def print_packing_cost() -> None:
    lengths = draw_lengths(PACKED_EXAMPLES)
    pack_examples = partial(pack, lengths, capacity=SEQ_LEN + 1, seed=0, cuts=np.zeros(0, np.int64))
    started = time.perf_counter()
    pack_examples()
    seconds = time.perf_counter() - started

    tracemalloc.start()  # in a second run, since it slows Python down
    packs = pack_examples()
    kept_bytes, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    print(f"\nPacking {PACKED_EXAMPLES:,} examples into {len(packs):,} rows took {seconds:.1f} s.")
    print(
        f"For each example it kept {kept_bytes / PACKED_EXAMPLES:.0f} bytes, "
        f"and took {peak_bytes / PACKED_EXAMPLES:.0f} at the peak."
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_examples(folder)
        print_padding(folder)
        print_speeds(folder)
    print_packing_cost()


if __name__ == "__main__":
    main()
