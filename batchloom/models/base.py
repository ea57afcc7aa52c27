"""What the models of train.py share."""

import torch
from lightning.pytorch import LightningModule


class Model(LightningModule):
    """A subclass has a classmethod `for_data(datamodule, ...)` that reads its sizes from the data."""

    def log_mean(self, name: str, value: torch.Tensor | float, count: torch.Tensor | float) -> None:
        """Log an epoch's exact mean over all ranks, given this batch's mean `value` over `count` items."""
        # As a float: Lightning averages the count over ranks, and would truncate an integer.
        weight = float(count)
        self.log(
            name,
            value if weight else 0.0,  # the mean of nothing is NaN
            batch_size=weight,  # type: ignore[arg-type]
            on_step=False,
            on_epoch=True,
            sync_dist=True,
            prog_bar=True,
        )
        if name == "train/loss" and weight:  # something to watch during a long epoch
            self.log("train/batch_loss", value, batch_size=1, on_step=True, on_epoch=False, prog_bar=True)
