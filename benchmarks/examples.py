"""Whole examples: the padding that is left, the cost of packing, and padded batches beside Hugging Face `datasets`.

Lengths are log-normal around 75 tokens. Each reader has its files open and in the page cache.
"""

import os
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import datasets
import h5py
import numpy as np
import tokenizers
import torch
import transformers

from batchloom import LanguageModelDataset, Loader
from batchloom.sampling.packing import pack
from benchmarks.measuring import print_header, print_row

MEDIAN, SIGMA = 75, 0.6
SEQ_LEN = 511
BATCH_SIZE = 16
EXAMPLES = 100_000
PACKED_EXAMPLES = 10_000_000
VOCAB_SIZE = 50_000
EOS = 1
ROUNDS = 3
MOST_SECONDS = 2.0


def draw_lengths(count):
    drawn = np.random.default_rng(0).lognormal(np.log(MEDIAN), SIGMA, count)
    return np.clip(drawn.astype(np.int64), 2, SEQ_LEN + 1)


def write(folder):
    """The same examples as one run of tokens, and in Arrow."""
    ends = np.cumsum(draw_lengths(EXAMPLES))
    tokens = np.random.default_rng(1).integers(EOS + 1, VOCAB_SIZE, ends[-1], np.uint16)
    tokens[ends - 1] = EOS
    with h5py.File(folder / "tokens.h5", "w") as file:
        file["train"] = tokens
    datasets.disable_progress_bars()
    datasets.Dataset.from_dict({"input_ids": np.split(tokens.astype(np.int32), ends[:-1])}).save_to_disk(
        folder / "arrow"
    )


def ours(folder, examples, **options):
    dataset = LanguageModelDataset(
        folder / "tokens.h5", SEQ_LEN, examples=examples, eos_token_id=EOS, batch_format="hf"
    )
    return Loader(dataset, batch_size=BATCH_SIZE, **options)


def theirs(folder, workers):
    """Its collator makes no labels, which spares it some of our work."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, unk_token="<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")
    return torch.utils.data.DataLoader(
        datasets.load_from_disk(folder / "arrow"),
        BATCH_SIZE,
        shuffle=True,
        num_workers=workers,
        collate_fn=transformers.DataCollatorWithPadding(tokenizer),
    )


def padding(loader):
    places = sum(batch["input_ids"].numel() for batch in loader)
    return 1 - draw_lengths(EXAMPLES).sum() / places


def rate(loader, workers_start):
    """Examples a second. The time that worker processes take to start is left out."""
    started = time.perf_counter()
    batches = iter(loader)
    if workers_start:
        next(batches)
        started = time.perf_counter()
    count = 0
    for batch in batches:
        count += len(batch["input_ids"])
        if time.perf_counter() - started > MOST_SECONDS:
            break
    return count / (time.perf_counter() - started)


def race(folder):
    rivals = {
        f"`datasets`, {workers} workers": theirs(folder, workers) for workers in range(min(8, os.cpu_count()) + 1)
    }
    own = {'`examples="pad"`': ours(folder, "pad"), '`examples="pad", bucket=32`': ours(folder, "pad", bucket=32)}
    loaders = rivals | own
    rounds = [{name: rate(loader, name in rivals) for name, loader in loaders.items()} for _ in range(ROUNDS)]
    rates = {name: statistics.median(each[name] for each in rounds) for name in loaders}
    best = max(rates[name] for name in rivals)
    print_header(["Reader", "Examples a second", "Times the best of `datasets`"])
    for name, value in rates.items():
        print_row(name, f"{value:,.0f}", f"{value / best:.1f}")


def packing():
    arguments = draw_lengths(PACKED_EXAMPLES), SEQ_LEN + 1, 0, np.zeros(0, np.int64)
    started = time.perf_counter()
    pack(*arguments)
    seconds = time.perf_counter() - started
    tracemalloc.start()  # in a second run, since it slows Python down
    packs = pack(*arguments)
    kept, peak = (size / PACKED_EXAMPLES for size in tracemalloc.get_traced_memory())
    tracemalloc.stop()
    print(f"\nPacking {PACKED_EXAMPLES:,} examples into {len(packs):,} rows took {seconds:.1f} s.")
    print(f"For each example it kept {kept:.0f} bytes, and took {peak:.0f} at the peak.")


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write(folder)
        print_header(["Batches", "Padding"])
        print_row('`examples="pad"`', f"{padding(ours(folder, 'pad')):.1%}")
        print_row('`examples="pad", bucket=32`', f"{padding(ours(folder, 'pad', bucket=32)):.1%}")
        print_row('`examples="pack"`', f"{padding(ours(folder, 'pack')):.1%}")
        race(folder)
    packing()


if __name__ == "__main__":
    main()
