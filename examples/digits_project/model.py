"""An ordinary LightningModule. It knows nothing of batchloom."""

import torch
from lightning.pytorch import LightningModule
from torch import nn


class DigitModel(LightningModule):
    def __init__(self, lr: float = 0.01) -> None:
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, x):
        return self.net(x / 16)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch["x"]), batch["y"].long())

    def validation_step(self, batch, batch_idx):
        right = self(batch["x"]).argmax(1) == batch["y"]
        # A float `batch_size` keeps the mean exact on any number of ranks.
        self.log("val/accuracy", right.float().mean(), batch_size=float(len(right)), sync_dist=True, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)
