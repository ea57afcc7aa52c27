"""Evaluate a checkpoint of `batchloom train`.

    batchloom evaluate ckpt_path=CHECKPOINT [datamodule.test=DATA] [OVERRIDE ...]

Without new data, it evaluates the run's own `val` and `test`. The config comes from the checkpoint, and takes the
overrides of `train`; `--cfg job` shows it. A config names code to run, so use only checkpoints that you trust.
"""


def run(arguments: list[str]) -> int:
    from batchloom.cli.training.checkpoint_config import run_from_checkpoint
    from batchloom.cli.training.inference import evaluate

    return run_from_checkpoint("evaluate", arguments, evaluate)
