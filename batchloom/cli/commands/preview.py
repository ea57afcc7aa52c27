"""Save a PNG of a batch as the model would get it, transforms included: images as a grid, vectors as curves.

Tokens are also printed as text, with what is learnt between « and ».

Give a source and options for its DataModule, or else the overrides of `batchloom train`.

  batchloom preview train.h5 -o batch.png
  batchloom preview train.h5 'transform={_target_:batchloom.transforms.RandomFlip,field:x}'
  batchloom preview experiment=fashion_mnist --split val
"""

import argparse
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from batchloom.cli.inspection.data_spec import add_source_arguments, is_option, parse_data_spec
from batchloom.cli.inspection.survey import survey_source
from batchloom.cli.text import counted, printable
from batchloom.errors import check_integer, listed

_DEFAULT_PANELS = 4
_DEFAULT_SAMPLES = 16
_DEFAULT_TEXTS = 4
_MAX_SAMPLES = 256
_SOFTWARE = "batchloom preview"  # in the metadata of each picture
_MAX_KEYS_LISTED = 8
_STAGES = {"train": "fit", "val": "validate", "test": "test", "predict": "predict"}  # Lightning's, by split


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser, required=False)
    parser.add_argument("-o", "--output", default="preview.png", help="default: preview.png")
    parser.add_argument("--force", action="store_true", help="replace a picture that is not an earlier preview")
    parser.add_argument(
        "--keys", metavar="A,B", help=f"the batch's keys to draw (default: the first {_DEFAULT_PANELS})"
    )
    parser.add_argument(
        "--count", type=int, help=f"the most samples to show (default: {_DEFAULT_SAMPLES}, or {_DEFAULT_TEXTS} texts)"
    )
    parser.add_argument("--split", choices=tuple(_STAGES), default="train")
    parser.add_argument("--config-dir", metavar="DIR", help="a folder of your own Hydra configs")
    parser.add_argument("--config-name", metavar="NAME", help="a config there: a whole app's, or a DataModule's")


def run(args: argparse.Namespace) -> int:
    check_integer("--count", args.count, optional=True)
    output = Path(args.output).expanduser()
    if output.suffix.lower() != ".png" or not output.parent.is_dir():
        raise ValueError(f"--output {args.output} is not valid. Name a .png file in a folder that exists.")
    if os.path.lexists(output) and not (args.force or _is_preview(output)):
        raise ValueError(f"{output} exists, and is not an earlier preview. Choose another --output, or add --force.")
    datamodule = _build_datamodule(args)

    from PIL.PngImagePlugin import PngInfo

    from batchloom.cli.inspection.drawing import can_draw, draw_batch
    from batchloom.cli.inspection.images import decoded

    batch = _first_batch(datamodule, args.split)
    if hasattr(datamodule, "as_text"):
        _print_texts(datamodule, batch, args.count or _DEFAULT_TEXTS)

    samples_by_key = dict(_flatten(batch, key="", count=min(args.count or _DEFAULT_SAMPLES, _MAX_SAMPLES)))
    samples_by_key = {key: decoded(samples) for key, samples in samples_by_key.items()}
    drawable = [key for key, samples in samples_by_key.items() if can_draw(samples)]
    if not drawable:
        raise ValueError(
            f"There is no image or curve among {listed(samples_by_key)}. For a series of numbers, set `window`."
        )

    keys = args.keys.split(",") if args.keys else drawable[:_DEFAULT_PANELS]
    if unknown := [key for key in keys if key not in drawable]:
        raise ValueError(f"--keys names {listed(unknown)}, but the batch's images and curves are {listed(drawable)}.")
    mark = PngInfo()
    mark.add_text("Software", _SOFTWARE)
    draw_batch(samples_by_key, keys).save(output, "PNG", pnginfo=mark)

    sample_count = len(samples_by_key[keys[0]])
    message = f"Saved {output}: {listed(keys)} of {counted(sample_count, 'sample')}."
    if not_drawn := [key for key in drawable if key not in keys]:
        message += f" --keys can also draw {listed(not_drawn, _MAX_KEYS_LISTED)}"
    print(printable(message))
    return 0


def _print_texts(datamodule: Any, batch: Mapping[str, Any], count: int) -> None:
    rows = {key: values[:count] for key, values in batch.items() if getattr(values, "ndim", 0) == 2}
    for number, values in enumerate(zip(*rows.values(), strict=False)):
        try:
            text = datamodule.as_text(dict(zip(rows, values, strict=True)))
        except (ValueError, ImportError) as error:
            print(printable(f"The tokens cannot be shown as text. {error}"))
            return
        print(f"--- sample {number}", *map(printable, text.split("\n")), sep="\n")
    print("--- Where a mask applies, what is learnt stands between « and ».")


def _is_preview(path: Path) -> bool:
    from PIL import Image

    try:
        with Image.open(path) as picture:
            return picture.info.get("Software") == _SOFTWARE
    except OSError:
        return False


def _build_datamodule(args: argparse.Namespace) -> Any:
    """From a source if the command line names one, and otherwise from a config."""
    either_or = "Give either a source, with --fields and --kind, or a config, with its overrides."
    names_config = args.config_dir is not None or args.config_name is not None
    if not args.words and not names_config:
        raise ValueError("Name a source, or give overrides such as experiment=fashion_mnist.")

    if all(map(is_option, args.words)):
        if args.fields or args.kind:
            raise ValueError(either_or)

        from batchloom.cli.inspection.datamodule import datamodule_from_config

        return datamodule_from_config(args.config_dir, args.config_name, overrides=args.words)

    spec = parse_data_spec(args)
    if names_config:
        raise ValueError(either_or)
    survey = survey_source(spec)  # before the slow imports, so that mistakes show at once

    from batchloom.cli.inspection.datamodule import datamodule_from_spec

    return datamodule_from_spec(spec, survey)


def _first_batch(datamodule: Any, split: str) -> Any:
    """The first batch of the split's first loader. A batch of `as_tuple` gets its keys back."""
    datamodule.prepare_data()
    datamodule.setup(_STAGES[split])
    try:
        loaders = getattr(datamodule, f"{split}_dataloader")()
        if isinstance(loaders, dict):
            loaders = list(loaders.values())
        elif not isinstance(loaders, list):
            loaders = [loaders]
        if not loaders:
            raise ValueError(f"There is no `{split}` data. Set it, as in {split}=0.1, or change --split.")
        batch = next(iter(loaders[0]))
    finally:
        datamodule.teardown(_STAGES[split])

    if getattr(datamodule, "as_tuple", None):
        return dict(zip(datamodule.as_tuple, batch, strict=True))
    return batch


def _flatten(value: Any, key: str, count: int) -> Iterator[tuple[str, list[Any]]]:
    """The first `count` samples of each tensor or list in a batch, under keys such as `table.column`."""
    is_sequence = isinstance(value, list | tuple)
    if is_sequence and not key:  # a sequence holds fields at the top of a batch, and samples further down
        value = dict(enumerate(value))

    if isinstance(value, Mapping):
        for name, item in value.items():
            item_key = f"{key}.{name}" if key else str(name)
            yield from _flatten(item, item_key, count)
    elif is_sequence or len(getattr(value, "shape", ())) > 0:
        yield key or "batch", [_to_numpy(sample) for sample in value[:count]]


def _to_numpy(sample: Any) -> Any:
    import torch

    if not isinstance(sample, torch.Tensor):
        return sample
    try:
        return sample.numpy(force=True)
    except TypeError:  # NumPy has no bfloat16
        return sample.float().numpy(force=True)
