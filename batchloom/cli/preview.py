"""Save a PNG of a batch as the model would get it, transforms included: images as a grid, vectors as curves.

Give a source and options for its DataModule, or else the overrides of `batchloom train`.

  batchloom preview train.h5 -o batch.png
  batchloom preview train.h5 'transform={_target_:batchloom.transforms.RandomFlip,field:x}'
  batchloom preview experiment=fashion_mnist --split val
"""

import argparse
import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from batchloom.cli.request import add_source_arguments, is_option, request_of
from batchloom.cli.survey import survey_of
from batchloom.cli.text import counted, printable
from batchloom.errors import check_integer, listed

_MOST_PANELS = 4
_MOST_SAMPLES = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser, required=False)
    parser.add_argument("-o", "--output", default="preview.png", help="default: preview.png")
    parser.add_argument("--keys", metavar="A,B", help=f"the batch's keys to draw (default: the first {_MOST_PANELS})")
    parser.add_argument("--count", type=int, default=16, help="the most samples to draw (default: 16)")
    parser.add_argument("--split", choices=("train", "val", "test", "predict"), default="train")
    parser.add_argument("--config-dir", metavar="DIR", help="a folder of your own Hydra configs")
    parser.add_argument("--config-name", metavar="NAME", help="a config there: a whole app's, or a DataModule's")


def run(args: argparse.Namespace) -> int:
    check_integer("--count", args.count)
    output = Path(args.output).expanduser()
    if output.suffix.lower() != ".png" or not output.parent.is_dir():
        raise ValueError(f"--output {args.output} is not valid. Name a .png file in a folder that exists.")
    configured = args.config_dir is not None or args.config_name is not None
    if not args.words and not configured:
        raise ValueError("Name a source, or give overrides such as experiment=fashion_mnist.")
    request = None if all(map(is_option, args.words)) else request_of(args)
    if (request is not None and configured) or (request is None and (args.fields or args.kind)):
        raise ValueError("Give either a source, with --fields and --kind, or a config, with its overrides.")
    survey = None if request is None else survey_of(request)  # before the slow imports, so that mistakes show at once

    from batchloom.cli.building import from_config, from_request
    from batchloom.cli.pictures import can_draw, sheet

    data = from_request(request, survey) if request and survey else from_config(args)
    batch = dict(_leaves(_first_batch(data, args.split), "", min(args.count, _MOST_SAMPLES)))
    drawable = [key for key, values in batch.items() if can_draw(values)]
    keys = args.keys.split(",") if args.keys else drawable[:_MOST_PANELS]
    if not drawable:
        raise ValueError(f"There is no image or curve among {listed(batch)}. For a series of numbers, set `window`.")
    if unknown := [key for key in keys if key not in drawable]:
        raise ValueError(f"--keys names {listed(unknown)}, but the batch's images and curves are {listed(drawable)}.")
    sheet(batch, keys).save(output, "PNG")
    others = [key for key in drawable if key not in keys]
    rest = f" --keys can also draw {listed(others, 8)}" if others else ""
    print(printable(f"Saved {output}: {listed(keys)} of {counted(len(batch[keys[0]]), 'sample')}.{rest}"))
    return 0


def _first_batch(data: Any, split: str) -> Any:
    data.prepare_data()
    stage = {"train": "fit", "val": "validate"}.get(split, split)
    data.setup(stage)
    try:
        loader = getattr(data, f"{split}_dataloader")()
        loaders = (
            list(loader.values()) if isinstance(loader, dict) else loader if isinstance(loader, list) else [loader]
        )
        if not loaders:
            raise ValueError(f"There is no `{split}` data. Set it, as in {split}=0.1, or change --split.")
        batch = next(iter(loaders[0]))
    finally:
        data.teardown(stage)
    return dict(zip(data.as_tuple, batch, strict=True)) if getattr(data, "as_tuple", None) else batch


def _leaves(value: Any, key: str, count: int) -> Iterator[tuple[str, Any]]:
    """The first samples of each tensor or list in a batch, under keys such as `table.column`."""
    import torch

    def as_array(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        with contextlib.suppress(TypeError):
            return item.numpy(force=True)
        return item.float().numpy(force=True)  # NumPy has no bfloat16

    if isinstance(value, Mapping) or (isinstance(value, list | tuple) and not key):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{key}.{name}" if key else str(name), count)
    elif isinstance(value, list | tuple) or len(getattr(value, "shape", ())):
        yield key or "batch", [as_array(item) for item in value[:count]]
