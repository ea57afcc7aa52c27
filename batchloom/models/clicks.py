"""A small click-through model: the candidate attends to the events that the mask leaves."""

from typing import Any, Self

import torch
from torch import nn
from torchmetrics.classification import BinaryAUROC

from batchloom.datamodules.base import DataModule
from batchloom.datamodules.clicks import ClickHistoryDataModule
from batchloom.errors import check_choice, check_integer
from batchloom.models.base import Model

_FIELDS = ("item", "cate")


class ClickModel(Model):
    """Returns the logit of a click, for each row of a batch.

    Args:
        buckets: Rows of each embedding table. Ids share them by remainder, so no vocabulary is needed.
        width: The size of an embedding.
        hidden: Units of the hidden layer.
        use_history: False masks every event, to show what the history is worth.
        lr: For Adam.
    """

    def __init__(
        self, buckets: int = 4096, width: int = 8, hidden: int = 64, use_history: bool = True, lr: float = 0.005
    ) -> None:
        super().__init__()
        for name, value in {"buckets": buckets, "width": width, "hidden": hidden}.items():
            check_integer(name, value)
        check_choice("use_history", use_history, (False, True))
        self.save_hyperparameters()
        self.buckets, self.use_history, self.lr = buckets, use_history, lr
        self.tables = nn.ModuleList(nn.Embedding(buckets, width) for _ in _FIELDS)
        for parameter in self.tables.parameters():
            nn.init.normal_(parameter, std=0.1)
        features = 3 * len(_FIELDS) * width + 1
        self.head = nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, 1))
        self._aucs: dict[int, BinaryAUROC] = {}  # by loader, for the evaluation under way

    @classmethod
    def for_data(cls, data: DataModule, **options: Any) -> Self:
        if not isinstance(data, ClickHistoryDataModule) or data.legacy_keys or data.as_tuple:
            raise ValueError("The click model needs datamodule=click_history, without `legacy_keys` or `as_tuple`.")
        return cls(**options)

    def _embedded(self, batch: dict[str, torch.Tensor], prefix: str = "") -> torch.Tensor:
        ids = (batch[prefix + field].long() % self.buckets for field in _FIELDS)
        return torch.cat([table(rows) for table, rows in zip(self.tables, ids, strict=True)], -1)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        candidate, events = self._embedded(batch), self._embedded(batch, "history_")
        mask = batch["mask"].to(events.dtype) * self.use_history
        # No softmax: how many events resemble the candidate is itself a signal.
        weights = torch.einsum("bld,bd->bl", events, candidate).sigmoid() * mask
        total = weights.sum(1, keepdim=True)
        interest = torch.einsum("bl,bld->bd", weights, events) / (1 + total)
        return self.head(torch.cat([candidate, interest, candidate * interest, total.log1p()], 1))[:, 0]

    def _step(self, batch: dict[str, torch.Tensor], split: str, loader: int = 0) -> torch.Tensor:
        logits, clicked = self(batch), batch["target"][:, 0]
        loss = nn.functional.binary_cross_entropy_with_logits(logits, clicked.to(logits.dtype))
        self.log_mean(f"{split}/loss", loss, len(logits))
        if split != "train":
            if loader not in self._aucs:
                self._aucs[loader] = BinaryAUROC().to(self.device)
            self._aucs[loader].update(logits.float().sigmoid(), clicked.long())
        return loss

    def _log_aucs(self, split: str) -> None:
        """AUC is no mean of batches: it ranks all rows of all ranks together."""
        aucs, self._aucs = self._aucs, {}
        for loader, auc in aucs.items():
            name = f"{split}/auc" + f"/dataloader_idx_{loader}" * (len(aucs) > 1)
            self.log(name, auc.compute(), prog_bar=True, sync_dist=True)

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return self._step(batch, "train")

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "val", dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "test", dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        self._log_aucs("val")

    def on_test_epoch_end(self) -> None:
        self._log_aucs("test")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.lr)
