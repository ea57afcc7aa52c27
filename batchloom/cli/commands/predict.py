"""Write the predictions of a checkpoint of `batchloom train` to an HDF5 file.

    batchloom predict ckpt_path=CHECKPOINT datamodule.predict=DATA output=FILE [OVERRIDE ...]

The config comes from the checkpoint, and takes the overrides of `train`; `--cfg job` shows it. A config names code
to run, so use only checkpoints that you trust.
"""


def run(arguments: list[str]) -> int:
    from batchloom.cli.training.checkpoint_config import run_from_checkpoint
    from batchloom.cli.training.inference import predict

    return run_from_checkpoint("predict", arguments, predict)
