"""A small recurrent language model."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from batchloom.datamodules.language_model import LanguageModelDataModule
from batchloom.errors import check_integer
from batchloom.models.language import LanguageModel

State = tuple[Tensor, Tensor]


class LSTM(LanguageModel):
    """Warms its state up on `preinputs`, if batches have them.

    Args:
        vocab_size: One more than the largest id.
        embedding: Features of each token.
        hidden: Units of each layer.
        layers: LSTM layers.
        dropout: After each layer.
        stateful: Carry each row's state on to the next batch, for data with `continuous=True`.
        lr: The peak learning rate.
        weight_decay: For AdamW.
        sample_length: Tokens to generate and print after training.
    """

    def __init__(
        self,
        vocab_size: int,
        embedding: int = 64,
        hidden: int = 192,
        layers: int = 1,
        dropout: float = 0.0,
        stateful: bool = False,
        lr: float = 0.01,
        weight_decay: float = 0.1,
        sample_length: int = 400,
    ) -> None:
        super().__init__()
        for name, size in {"embedding": embedding, "hidden": hidden, "layers": layers}.items():
            check_integer(name, size)
        self.save_hyperparameters()
        self.embed = nn.Embedding(vocab_size, embedding)
        self.lstm = nn.LSTM(embedding, hidden, layers, batch_first=True, dropout=dropout * (layers > 1))
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(hidden, vocab_size))
        self._states: dict[str, State] = {}

    @classmethod
    def for_data(cls, data: LanguageModelDataModule, **options: Any) -> Self:
        return super().for_data(data, **{"stateful": getattr(data, "continuous", False)} | options)

    def forward(self, inputs: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        features, after = self.lstm(self.embed(inputs), state)
        return self.head(features), after

    def _logits(self, batch: dict[str, Tensor], stream: str) -> Tensor:
        state, rows = self._states.get(stream), len(batch["inputs"])
        if state is not None:  # a short last batch has the first lanes
            state = state[0][:, :rows].contiguous(), state[1][:, :rows].contiguous()
        elif "preinputs" in batch:
            with torch.no_grad():
                state = self.lstm(self.embed(batch["preinputs"]))[1]
        logits, after = self(batch["inputs"], state)
        if self.hparams["stateful"]:
            self._states[stream] = after[0].detach(), after[1].detach()
        return logits

    def _next_logits(self, tokens: Tensor, state: State | None) -> tuple[Tensor, State]:
        logits, after = self(tokens[None] if state is None else tokens[None, -1:], state)
        return logits[0, -1], after

    def _forget(self, split: str) -> None:
        self._states = {stream: state for stream, state in self._states.items() if not stream.startswith(split)}

    def on_train_start(self) -> None:
        self._forget("train")

    def on_train_epoch_start(self) -> None:
        self._forget("train")

    def on_validation_epoch_start(self) -> None:
        self._forget("val")

    def on_test_epoch_start(self) -> None:
        self._forget("test")

    def on_predict_epoch_start(self) -> None:
        self._forget("predict")
