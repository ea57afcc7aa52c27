"""What the models of `train.py` share: steps that log exact means, and the one-cycle schedule."""

import math
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning_utilities import apply_to_collection

from batchloom.config_values import escape_interpolations
from batchloom.errors import check_integer


class Model(LightningModule):
    """A LightningModule that logs exact means over an epoch.

    Each subclass has a classmethod `for_data(datamodule, ...)`, which reads the model's sizes from the data. The
    configs in `conf/model` name that method as their `_target_`. It also writes `_step`, and saves `lr` as a
    hyperparameter.
    """

    @property
    def hparams_initial(self) -> Any:
        """What loggers get. They save it through OmegaConf, for which a label like `${x}$` must be marked as text."""
        return apply_to_collection(super().hparams_initial, str, escape_interpolations)

    def log_mean(self, name: str, value: torch.Tensor | float, count: torch.Tensor | float) -> None:
        """Log an epoch's exact mean over all ranks, given this batch's mean `value` over `count` items."""
        # As a float: Lightning averages the count over ranks, and would truncate an integer.
        weight = float(count)
        self.log(
            name,
            value if weight else 0.0,  # the mean of no items is NaN
            batch_size=weight,  # type: ignore[arg-type]
            on_step=False,
            on_epoch=True,
            sync_dist=True,
            prog_bar=True,
        )

        # The epoch's mean appears only at its end, so the progress bar also gets each batch's loss.
        if name == "train/loss" and weight:
            self.log("train/batch_loss", value, batch_size=1, on_step=True, on_epoch=False, prog_bar=True)

    def _step(self, batch: Any, split: str, dataloader_idx: int = 0) -> torch.Tensor:
        """Log the batch's metrics under the name of the split, and return its loss."""
        raise NotImplementedError

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return self._step(batch, "train")

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "val", dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "test", dataloader_idx)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.hparams["lr"])


class OneCycleModel(Model):
    """A model that trains with AdamW, and saves `weight_decay` too.

    The learning rate rises linearly to `lr`, and then falls to zero at the run's end. This is not a torch scheduler,
    since a scheduler's count of steps goes wrong when a run resumes with another number of ranks, batch size or number
    of epochs.
    """

    _warm_up = 0.05  # the fraction of the run in which the learning rate rises

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams["lr"], weight_decay=self.hparams["weight_decay"])

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        progress = _run_progress(self.trainer, batch_idx)
        if progress is None:
            progress = self._warm_up  # a run with no end stays at the peak

        rising = progress / self._warm_up
        falling = (1 - progress) / (1 - self._warm_up)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.hparams["lr"] * min(rising, falling)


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


def check_sizes(**sizes: int) -> None:
    """Raise `ValueError` unless each keyword argument is a whole number, 1 or more."""
    for name, size in sizes.items():
        check_integer(name, size)
