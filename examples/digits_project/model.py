"""An ordinary LightningModule. It knows nothing of batchloom."""

import torch
from lightning.pytorch import LightningModule
from torch import nn

PIXELS = 8 * 8
MAX_PIXEL_VALUE = 16
HIDDEN_SIZE = 64
CLASSES = 10


class DigitModel(LightningModule):
    """A small MLP that classifies the images in `batch["x"]`, with the labels in `batch["y"]`."""

    def __init__(self, lr: float = 0.01) -> None:
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(
            nn.Flatten(), nn.Linear(PIXELS, HIDDEN_SIZE), nn.ReLU(), nn.Linear(HIDDEN_SIZE, CLASSES)
        )

    def forward(self, x):
        return self.net(x / MAX_PIXEL_VALUE)

    def training_step(self, batch, batch_idx):
        logits = self(batch["x"])
        return nn.functional.cross_entropy(logits, batch["y"].long())

    def validation_step(self, batch, batch_idx):
        predicted = self(batch["x"]).argmax(dim=1)
        accuracy = (predicted == batch["y"]).float().mean()
        # A float `batch_size` keeps the mean exact on any number of ranks.
        self.log("val/accuracy", accuracy, batch_size=float(len(predicted)), sync_dist=True, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)
