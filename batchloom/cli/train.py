"""Train a model with Hydra overrides, such as `datamodule=hdf5 datamodule.train=my.h5`."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from batchloom.errors import DataError

_FULL_ERROR = "HYDRA_FULL_ERROR"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs=argparse.REMAINDER, help="Hydra's overrides and flags")
    parser.prefix_chars = "\0"  # flags such as --multirun and --help are Hydra's too


def run(args: argparse.Namespace) -> int:
    return main(args.overrides, Path(__file__).parents[1] / "conf", "batchloom_train")


def main(arguments: Sequence[str], config_folder: Path, config_name: str) -> int:
    """Run Hydra on these command-line arguments. Returns the exit status."""
    import hydra

    argv, full_error = list(sys.argv), os.environ.get(_FULL_ERROR)

    def task(config: Any) -> None:
        from batchloom.cli.fitting import fit_and_test

        with _process_as(argv, full_error):  # under ddp, Lightning starts the other ranks from these
            fit_and_test(config)

    app = hydra.main(str(config_folder.resolve()), config_name, version_base="1.3")(task)
    try:
        # Hydra reads `sys.argv`, and prints a traceback itself unless told to raise.
        with _process_as([argv[0], *arguments], "1"):
            app()
    except Exception as error:
        if full_error == "1" or (message := _explain(error)) is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        return 1
    return 0


@contextlib.contextmanager
def _process_as(argv: list[str], full_error: str | None) -> Iterator[None]:
    def assign(argv: list[str], full_error: str | None) -> None:
        sys.argv = argv
        os.environ.pop(_FULL_ERROR, None)
        if full_error is not None:
            os.environ[_FULL_ERROR] = full_error

    before = sys.argv, os.environ.get(_FULL_ERROR)
    assign(argv, full_error)
    try:
        yield
    finally:
        assign(*before)


def _explain(error: BaseException) -> str | None:
    """The message for a user's mistake, or None for what may be a bug and needs its traceback."""
    from hydra.errors import HydraException, InstantiationException
    from omegaconf.errors import OmegaConfBaseException

    if isinstance(error, InstantiationException) and error.__cause__ is not None:
        return _explain(error.__cause__) or str(error)
    mistakes = (DataError, ValueError, ImportError, OSError, HydraException, OmegaConfBaseException)
    # By name, so that a mistake in an override need not wait for Lightning to load.
    return str(error) if isinstance(error, mistakes) or type(error).__name__ == "MisconfigurationException" else None
