"""The learning rate over a run."""

import math

from lightning.pytorch import Trainer


def follow_one_cycle(trainer: Trainer, batch_idx: int, peak: float, warm_up: float) -> None:
    """Set the rate for this batch: up to `peak` over the share `warm_up` of the run, then down to zero at its end.

    Not a scheduler, whose count of steps goes wrong when a run resumes with other ranks, batch size or epochs.
    """
    shares_done = []
    if trainer.max_steps > 0:
        shares_done.append((trainer.global_step + 0.5) / trainer.max_steps)
    if trainer.max_epochs is not None and trainer.max_epochs > 0:
        batches = trainer.num_training_batches
        within = (batch_idx + 0.5) / batches if batches < math.inf else 0.5
        shares_done.append((trainer.current_epoch + within) / trainer.max_epochs)
    done = max(shares_done, default=warm_up)  # a run with no end stays at the peak
    for group in trainer.optimizers[0].param_groups:
        group["lr"] = peak * min(done / warm_up, (1 - done) / (1 - warm_up))
