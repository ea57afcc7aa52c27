"""Write the predictions of a checkpoint of `batchloom train` to an HDF5 file.

    batchloom predict ckpt_path=CHECKPOINT datamodule.predict=DATA output=FILE [OVERRIDE ...]

The config comes from the checkpoint, and takes the overrides of `train`; `--cfg job` shows it. A config names code
to run, so use only checkpoints that you trust.
"""

import argparse

from batchloom.cli.train import add_arguments as add_arguments


def run(args: argparse.Namespace) -> int:
    if {"-h", "--help"} & set(args.overrides):
        print(__doc__, end="")
        return 0
    from batchloom.cli.restored_config import run_from_checkpoint
    from batchloom.cli.restored_run import predict

    return run_from_checkpoint("predict", args.overrides, predict)
