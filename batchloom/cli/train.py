"""Train a model with Hydra overrides, such as `datamodule=hdf5 datamodule.train=my.h5`."""

import argparse
import re
from typing import Any

from batchloom.cli.hydra_app import run_app


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", help="Hydra's overrides and flags")


def run(args: argparse.Namespace) -> int:
    overrides = args.overrides
    if not any(word.startswith(("--config-name", "-cn")) for word in overrides):
        # Users add a `logger` group of their own with `+`, which Hydra refuses for one that our config lists.
        overrides = [word.removeprefix("+") if re.fullmatch(r"\+logger=[\w./-]+", word) else word for word in overrides]
    return run_app("batchloom_train", overrides, _train)


def _train(config: Any) -> None:
    from batchloom.cli.fitting import fit_and_test  # so that `--help` need not wait for Lightning

    fit_and_test(config)
