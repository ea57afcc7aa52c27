"""Race batchloom against the usual recipe on your files: a per-sample Dataset under torch's DataLoader.

Both read shuffled batches of the same arrays, with no model. Run it on a quiet machine.

  batchloom bench train.h5
  batchloom bench 'shards/*.npz' --fields x,y batch_size=64 memory_limit=8GiB
"""

import argparse
import json
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from batchloom.cli.request import add_source_arguments, check_option_names, request_of
from batchloom.cli.survey import survey_of
from batchloom.cli.text import counted, printable, table
from batchloom.errors import check_integer, listed
from batchloom.io.urls import is_url
from batchloom.sizes import parse_bytes

if TYPE_CHECKING:
    from batchloom.cli.recipe import Recipe
    from batchloom.loading.loader import Loader

_JSON_VERSION = 1
# The recipe only reads, so that these would be work for one side alone, or no shuffled epoch of all the data.
_UNFAIR = {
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--seconds", type=float, default=3.0, help="for each contestant (default: 3)")
    parser.add_argument("--workers", type=int, help="the recipe's worker processes (default: the cores, at most 8)")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> int:
    if not 0 < args.seconds < float("inf"):
        raise ValueError(f"--seconds {args.seconds} is not valid. Give a positive number.")
    check_integer("--workers", args.workers, least=0, optional=True)
    request = request_of(args)
    if any(map(is_url, args.words)):
        raise ValueError("The per-sample Dataset in this race reads no URLs. Name a copy on a disk.")
    if unfair := sorted(_UNFAIR & request.options.keys()):
        raise ValueError(f"The race is over reading all of the source, so it does not take {listed(unfair)}.")
    if request.options.get("shuffle") is False:
        raise ValueError("The recipe always shuffles, so shuffle=false would be no fair race. Leave it out.")
    survey = survey_of(request)
    if survey.kind == "clicks":  # the recipe has no masks or crosses, so both just read the arrays
        survey.kind, request.source = "arrays", list(survey.formats)
        check_option_names(request.options, ["arrays"])
    request.options.setdefault("batch_size", 256)

    from batchloom.cli.building import from_request
    from batchloom.cli.recipe import Recipe

    with from_request(request, survey).train_dataloader() as loader:
        if not args.json:
            print(
                printable(f"{counted(len(loader.dataset), 'sample')} of {loader.dataset.sample_shapes()}"), flush=True
            )
        # batchloom goes first, so that a page cache which warms up favours the recipe.
        ours = {"batchloom, first epoch": _our_rate(loader, args.seconds, keep_cache=False)}
        if loader.stats()["samples"] >= len(loader.dataset):  # else the first epoch outlasted the race
            ours["batchloom, later epochs"] = _our_rate(loader, args.seconds, keep_cache=True)
        stats = loader.stats()
    recipe, batch_size = Recipe(loader.dataset, parse_bytes(loader.memory_limit)), loader.batch_size
    workers = min(8, os.cpu_count() or 1) if args.workers is None else args.workers
    theirs = {
        f"recipe, {counted(count, 'worker')}": _recipe_rate(
            recipe, loader.global_batch_size or batch_size, count, args.seconds
        )
        for count in dict.fromkeys((0, workers))
    }
    best = max(theirs.values())
    if args.json:
        results = [
            {"name": name, "samples_per_second": rate, "ratio": rate / best} for name, rate in (theirs | ours).items()
        ]
        print(json.dumps({"version": _JSON_VERSION, "results": results, "stats": stats}, indent=2))
    else:
        shuffle = stats["shuffle"]
        print(f"Batches of {batch_size}; batchloom has {counted(stats['threads'], 'thread')} and {shuffle} shuffle.\n")
        rows = [[name, f"{rate:>12,.0f}", f"{rate / best:>7.2f}x"] for name, rate in (theirs | ours).items()]
        print(table([["", "   samples/s", "   ratio"], *rows]))
    return 0


def _our_rate(loader: "Loader", seconds: float, keep_cache: bool) -> float:
    def epochs() -> Iterator[Any]:
        while True:
            if not keep_cache:
                loader.close()
            yield from loader

    if keep_cache:
        for _ in loader:  # the pass before may have been broken off with the cache half full
            pass
    before, started = loader.stats()["samples"], time.monotonic()
    for _ in epochs():
        if (elapsed := time.monotonic() - started) > seconds:
            break
    return float(loader.stats()["samples"] - before) / elapsed


def _recipe_rate(recipe: "Recipe", batch_size: int, workers: int, seconds: float) -> float:
    """With workers, the clock starts at the first batch, so that starting them is not held against the recipe."""
    import torch

    from batchloom.cli.recipe import collate

    recipe.close()
    # One endless pass, which spares it the pause between epochs. A batch of slow samples is cut short.
    sampler = torch.utils.data.RandomSampler(recipe, replacement=True, num_samples=2**62)
    recipe.deadline = time.monotonic() + 5 * seconds + 20 * bool(workers)
    launched = started = time.monotonic()
    batches = iter(
        torch.utils.data.DataLoader(recipe, batch_size, sampler=sampler, num_workers=workers, collate_fn=collate)
    )
    count = sum(next(batches)[0] for _ in range(workers))
    if workers and time.monotonic() - launched < seconds:  # else reading took that time, more than starting did
        count, started = 0, time.monotonic()
    for samples, _ in batches:
        count += samples
        if time.monotonic() - started > seconds:
            break
    return max(1, count) / (time.monotonic() - started)
