"""The base class of the models of `train.py`."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning_utilities import apply_to_collection

from batchloom.config_values import escape_interpolations
from batchloom.errors import check_integer


class Model(LightningModule):
    """A LightningModule that logs exact means over an epoch.

    Each subclass has a classmethod `for_data(datamodule, ...)`, which reads the model's sizes from the data. The
    configs in `conf/model` name that method as their `_target_`.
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


def check_sizes(**sizes: int) -> None:
    """Raise `ValueError` unless each keyword argument is a whole number, 1 or more."""
    for name, size in sizes.items():
        check_integer(name, size)
