"""The one-cycle learning rate schedule."""

import math

from lightning.pytorch import Trainer


def follow_one_cycle(trainer: Trainer, batch_idx: int, peak: float, warm_up: float) -> None:
    """Set the learning rate for this batch.

    It rises linearly to `peak` over the fraction `warm_up` of the run, and then falls to zero at the run's end.
    This is not a torch scheduler, since a scheduler's count of steps goes wrong when a run resumes with another number
    of ranks, batch size or number of epochs.
    """
    progress = _run_progress(trainer, batch_idx)
    if progress is None:
        progress = warm_up  # a run with no end stays at the peak

    rising = progress / warm_up
    falling = (1 - progress) / (1 - warm_up)
    for group in trainer.optimizers[0].param_groups:
        group["lr"] = peak * min(rising, falling)


def _run_progress(trainer: Trainer, batch_idx: int) -> float | None:
    """The fraction of the run that is done in the middle of this batch, or None if the run has no end.

    Taking the middle keeps the learning rate above zero in the first batch and in the last.
    """
    fractions = []
    if trainer.max_steps > 0:
        fractions.append((trainer.global_step + 0.5) / trainer.max_steps)

    if trainer.max_epochs is not None and trainer.max_epochs > 0:
        batch_count = trainer.num_training_batches
        # An epoch of unknown length counts as half done throughout.
        epoch_fraction = (batch_idx + 0.5) / batch_count if batch_count < math.inf else 0.5
        fractions.append((trainer.current_epoch + epoch_fraction) / trainer.max_epochs)

    return max(fractions, default=None)  # the limit that is nearer ends the run
