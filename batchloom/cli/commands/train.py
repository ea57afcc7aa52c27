"""Train a model with Hydra overrides, such as `datamodule=hdf5 datamodule.train=my.h5`."""

import argparse
from typing import Any

from batchloom.cli.hydra_app import run_hydra_app


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", help="Hydra's overrides and flags")


def run(args: argparse.Namespace) -> int:
    return run_hydra_app("batchloom_train", args.overrides, _train)


def _train(config: Any) -> None:
    from batchloom.cli.training.fit import fit_and_test  # so that `--help` need not wait for Lightning

    fit_and_test(config)
