"""Write the predictions of a checkpoint of `batchloom train` to an HDF5 file.

    batchloom predict ckpt_path=CHECKPOINT datamodule.predict=DATA output=FILE [OVERRIDE ...]

The config comes from the checkpoint, and takes the overrides of `train`; `--cfg job` shows it. A config names code
to run, so use only checkpoints that you trust.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", help="Hydra's overrides and flags")


def run(args: argparse.Namespace) -> int:
    # Hydra cannot show its own help without a config, and the config comes from a checkpoint.
    if "-h" in args.overrides or "--help" in args.overrides:
        print(__doc__, end="")
        return 0

    from batchloom.cli.training.checkpoint_config import run_from_checkpoint
    from batchloom.cli.training.inference import predict

    return run_from_checkpoint("predict", args.overrides, predict)
