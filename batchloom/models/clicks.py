"""A small click-through model, in which the candidate item attends to the user's history."""

from typing import Any, Self

import torch
from torch import nn
from torchmetrics.classification import BinaryAUROC

from batchloom.datamodules.base import DataModule
from batchloom.datamodules.clicks import ClickHistoryDataModule
from batchloom.errors import check_choice
from batchloom.models.base import Model, check_sizes

_EMBEDDED_FIELDS = ("item", "cate")
_EMBEDDING_STD = 0.1  # of the initial embeddings, in place of torch's 1


class ClickModel(Model):
    """A small click-through model, `model=clicks`, for the batches of `ClickHistoryDataModule`.

    The candidate item attends to those events of the history that the batch's `mask` keeps. The model logs each
    split's `loss`, and the `auc` of `val` and `test`.

    Args:
        buckets: Rows of each embedding table. An id takes row `id % buckets`, so no vocabulary is needed.
        width: The size of an embedding.
        hidden: Units of the hidden layer.
        use_history: False masks every event, to show what the history is worth.
        lr: Adam's learning rate.

    Example:
        >>> from batchloom import ClickHistoryDataModule
        >>> from batchloom.demos import clicks
        >>> from batchloom.models.clicks import ClickModel
        >>> clicks.write("clicks", train_shards=1, rows=8, events=5)
        >>> data = ClickHistoryDataModule("clicks/train_0_processed.npz", batch_size=4)
        >>> model = ClickModel.for_data(data)
        >>> [model(batch).shape for batch in data.train_dataloader()]
        [torch.Size([4]), torch.Size([4])]
    """

    def __init__(
        self, buckets: int = 4096, width: int = 8, hidden: int = 64, use_history: bool = True, lr: float = 0.005
    ) -> None:
        super().__init__()
        check_sizes(buckets=buckets, width=width, hidden=hidden)
        check_choice("use_history", use_history, (False, True))
        self.save_hyperparameters()
        self.buckets = buckets
        self.use_history = use_history

        self.tables = nn.ModuleList(nn.Embedding(buckets, width) for _ in _EMBEDDED_FIELDS)
        for parameter in self.tables.parameters():
            nn.init.normal_(parameter, std=_EMBEDDING_STD)

        # The head sees the candidate, the user's interest, their product, and the total of the attention weights.
        item_width = len(_EMBEDDED_FIELDS) * width
        feature_count = 3 * item_width + 1
        self.head = nn.Sequential(nn.Linear(feature_count, hidden), nn.ReLU(), nn.Linear(hidden, 1))

        self._auc_by_loader: dict[int, BinaryAUROC] = {}  # for the evaluation under way

    @classmethod
    def for_data(cls, data: DataModule, **options: Any) -> Self:
        """Check that the DataModule gives click histories by their usual keys, and make a model with `options`."""
        if not isinstance(data, ClickHistoryDataModule) or data.legacy_keys or data.as_tuple:
            raise ValueError("The click model needs datamodule=click_history, without `legacy_keys` or `as_tuple`.")
        return cls(**options)

    def _embed(self, batch: dict[str, torch.Tensor], prefix: str = "") -> torch.Tensor:
        """The embeddings of the fields whose keys have this prefix, side by side."""
        embeddings = []
        for field, table in zip(_EMBEDDED_FIELDS, self.tables, strict=True):
            rows = batch[prefix + field].long() % self.buckets
            embeddings.append(table(rows))
        return torch.cat(embeddings, dim=-1)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """The logit of a click, for each row of a batch."""
        candidate = self._embed(batch)
        events = self._embed(batch, prefix="history_")
        mask = batch["mask"].to(events.dtype)
        if not self.use_history:
            mask = torch.zeros_like(mask)

        # There is no softmax, since the number of events that resemble the candidate is itself a signal.
        weights = torch.einsum("bld,bd->bl", events, candidate).sigmoid() * mask
        total_weight = weights.sum(dim=1, keepdim=True)
        interest = torch.einsum("bl,bld->bd", weights, events) / (1 + total_weight)

        features = torch.cat([candidate, interest, candidate * interest, total_weight.log1p()], dim=1)
        return self.head(features)[:, 0]

    def _step(self, batch: dict[str, torch.Tensor], split: str, dataloader_idx: int = 0) -> torch.Tensor:
        logits = self(batch)
        clicked = batch["target"][:, 0]
        loss = nn.functional.binary_cross_entropy_with_logits(logits, clicked.to(logits.dtype))
        self.log_mean(f"{split}/loss", loss, len(logits))

        if split != "train":
            if dataloader_idx not in self._auc_by_loader:
                self._auc_by_loader[dataloader_idx] = BinaryAUROC().to(self.device)
            self._auc_by_loader[dataloader_idx].update(logits.float().sigmoid(), clicked.long())
        return loss

    def _log_aucs(self, split: str) -> None:
        """Log each loader's AUC. It is not a mean over batches: it sorts the rows of all ranks together."""
        auc_by_loader = self._auc_by_loader
        self._auc_by_loader = {}
        for dataloader_idx, auc in auc_by_loader.items():
            name = f"{split}/auc"
            if len(auc_by_loader) > 1:
                name += f"/dataloader_idx_{dataloader_idx}"
            self.log(name, auc.compute(), prog_bar=True, sync_dist=True)

    def on_validation_epoch_end(self) -> None:
        self._log_aucs("val")

    def on_test_epoch_end(self) -> None:
        self._log_aucs("test")
