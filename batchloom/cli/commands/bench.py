"""Race batchloom against the usual recipe on your files: a per-sample Dataset under torch's DataLoader.

Both read shuffled batches of the same arrays, with no model. Run it on a quiet machine.

  batchloom bench train.h5
  batchloom bench 'shards/*.npz' --fields x,y batch_size=64 memory_limit=8GiB
"""

import argparse
import json
import math
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from batchloom.cli.inspection.data_spec import DataSpec, add_source_arguments, check_option_names, parse_data_spec
from batchloom.cli.inspection.survey import survey_source
from batchloom.cli.text import counted, format_table, printable
from batchloom.errors import check_integer, listed
from batchloom.sizes import parse_bytes
from batchloom.storage.urls import is_url

if TYPE_CHECKING:
    from batchloom.cli.inspection.per_sample import PerSampleDataset
    from batchloom.datamodules.loader import Loader

_JSON_VERSION = 1
_DEFAULT_BATCH_SIZE = 256
_MAX_DEFAULT_WORKERS = 8

# One batch of slow samples can outlast the whole race. So the per-sample Dataset stops reading after this many times
# `--seconds`, plus an allowance for its workers to start.
_DEADLINE_FACTOR = 5
_WORKER_START_SECONDS = 20
_ENDLESS_SAMPLES = 2**62

# The per-sample Dataset only reads. These options would be work for batchloom alone, or would make its epoch something
# other than all the data, shuffled.
_UNFAIR_OPTIONS = {
    "transform",
    "sample_transform",
    "collate_fn",
    "overfit",
    "max_batches",
    "continuous",
    "examples",
    "cu_seqlens",
    "val",
    "test",
    "bucket",
    "epoch_samples",
}

Rates = dict[str, float]  # samples a second, by the name of the contestant


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--seconds", type=float, default=3.0, help="for each contestant (default: 3)")
    parser.add_argument("--workers", type=int, help="the recipe's worker processes (default: the cores, at most 8)")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> int:
    if not 0 < args.seconds < math.inf:
        raise ValueError(f"--seconds {args.seconds} is not valid. Give a positive number.")
    check_integer("--workers", args.workers, least=0, optional=True)
    spec = parse_data_spec(args)
    if any(map(is_url, args.words)):
        raise ValueError("The per-sample Dataset in this race reads no URLs. Name a copy on a disk.")
    _check_race_is_fair(spec)

    survey = survey_source(spec)
    if survey.kind == "clicks" or (survey.kind == "tokens" and survey.holds_tables):
        # The per-sample Dataset makes no masks, crosses or packed rows, so both just read the arrays.
        survey.kind = "arrays"
        spec.source = list(survey.formats)
        check_option_names(spec.options, ["arrays"])
    spec.options = {"batch_size": _DEFAULT_BATCH_SIZE} | spec.options | {"transform": None}  # images stay encoded

    from batchloom.cli.inspection.datamodule import datamodule_from_spec
    from batchloom.cli.inspection.per_sample import PerSampleDataset

    # batchloom goes first, so that a page cache which warms up favours its rival.
    with datamodule_from_spec(spec, survey).train_dataloader() as loader:
        if not args.json:
            dataset = loader.dataset
            print(printable(f"{counted(len(dataset), 'sample')} of {dataset.sample_shapes()}"), flush=True)
        recipe = PerSampleDataset(loader.dataset, parse_bytes(loader.memory_limit))
        recipe[0]  # what it cannot read is refused before the race
        loader_rates = _time_batchloom(loader, args.seconds)
        stats = loader.stats()
    per_sample_rates = _time_per_sample(recipe, loader.global_batch_size or loader.batch_size, args)

    rates = per_sample_rates | loader_rates
    baseline = max(per_sample_rates.values())
    if args.json:
        _print_json(rates, baseline, stats)
    else:
        _print_table(rates, baseline, stats, loader.batch_size)
    return 0


def _check_race_is_fair(spec: DataSpec) -> None:
    if unfair := sorted(_UNFAIR_OPTIONS & spec.options.keys()):
        raise ValueError(f"The race is over reading all of the source, so it does not take {listed(unfair)}.")
    if spec.options.get("shuffle") is False:
        raise ValueError("The recipe always shuffles, so shuffle=false would be no fair race. Leave it out.")


def _time_batchloom(loader: "Loader", seconds: float) -> Rates:
    rates = {"batchloom, first epoch": _loader_rate(loader, seconds, keep_cache=False)}

    finished_an_epoch = loader.stats()["samples"] >= len(loader.dataset)
    if finished_an_epoch:
        for _ in loader:  # the last pass may have been broken off with the cache half full
            pass
        rates["batchloom, later epochs"] = _loader_rate(loader, seconds, keep_cache=True)
    return rates


def _loader_rate(loader: "Loader", seconds: float, keep_cache: bool) -> float:
    def endless_batches() -> Iterator[Any]:
        while True:
            if not keep_cache:
                loader.close()
            yield from loader

    samples_before = loader.stats()["samples"]
    started = time.monotonic()
    for _ in endless_batches():
        elapsed = time.monotonic() - started
        if elapsed > seconds:
            break
    return float(loader.stats()["samples"] - samples_before) / elapsed


def _time_per_sample(dataset: "PerSampleDataset", batch_size: int, args: argparse.Namespace) -> Rates:
    """Time it without workers and with them."""
    workers = min(_MAX_DEFAULT_WORKERS, os.cpu_count() or 1) if args.workers is None else args.workers
    return {
        f"recipe, {counted(count, 'worker')}": _per_sample_rate(dataset, batch_size, count, args.seconds)
        for count in sorted({0, workers})
    }


def _per_sample_rate(dataset: "PerSampleDataset", batch_size: int, workers: int, seconds: float) -> float:
    from torch.utils.data import DataLoader, RandomSampler

    from batchloom.cli.inspection.per_sample import collate

    dataset.close()
    dataset.deadline = time.monotonic() + _DEADLINE_FACTOR * seconds
    if workers:
        dataset.deadline += _WORKER_START_SECONDS

    # One endless pass spares the DataLoader its pause between epochs.
    sampler = RandomSampler(dataset, replacement=True, num_samples=_ENDLESS_SAMPLES)
    started = time.monotonic()
    batches = iter(DataLoader(dataset, batch_size, sampler=sampler, num_workers=workers, collate_fn=collate))

    # The clock starts again after each worker's first batch, so that starting the workers does not count. If those
    # batches took all of the time, it went into reading, and so they do count.
    samples = 0
    for _ in range(workers):
        batch_samples, _ = next(batches)
        samples += batch_samples
    if workers and time.monotonic() - started < seconds:
        samples = 0
        started = time.monotonic()

    for batch_samples, _ in batches:
        samples += batch_samples
        if time.monotonic() - started > seconds:
            break
    return max(1, samples) / (time.monotonic() - started)


def _print_json(rates: Rates, baseline: float, stats: dict[str, Any]) -> None:
    results = [{"name": name, "samples_per_second": rate, "ratio": rate / baseline} for name, rate in rates.items()]
    print(json.dumps({"version": _JSON_VERSION, "results": results, "stats": stats}, indent=2))


def _print_table(rates: Rates, baseline: float, stats: dict[str, Any], batch_size: int) -> None:
    threads = counted(stats["threads"], "thread")
    print(f"Batches of {batch_size}; batchloom has {threads} and {stats['shuffle']} shuffle.\n")

    rows = [[name, f"{rate:>12,.0f}", f"{rate / baseline:>7.2f}x"] for name, rate in rates.items()]
    print(format_table([["", "   samples/s", "   ratio"], *rows]))
