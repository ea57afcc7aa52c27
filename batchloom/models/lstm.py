"""A small recurrent language model."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from batchloom.datamodules.language_model import LanguageModelDataModule
from batchloom.models.base import check_sizes
from batchloom.models.language import LanguageModel

State = tuple[Tensor, Tensor]  # the hidden state and the cell state, each of shape (layers, rows, hidden)


class LSTM(LanguageModel):
    """A small recurrent language model, `model=lstm`, for the batches of `LanguageModelDataModule`.

    If batches have `preinputs`, it reads them first, without gradients, to warm up its state.

    Args:
        vocab_size: One more than the largest id.
        embedding: Features of each token.
        hidden: Units of each layer.
        layers: The number of LSTM layers.
        dropout: The probability of dropout after each layer.
        stateful: Carry each row's state on to the next batch, for data with `continuous=True`.
        lr: The peak learning rate.
        weight_decay: AdamW's weight decay.
        sample_length: Tokens to generate and print after training.

    Example:
        >>> import torch
        >>> from batchloom.models.lstm import LSTM
        >>> model = LSTM(vocab_size=50, hidden=16)
        >>> logits, state = model(torch.tensor([[1, 2, 3]]))
        >>> logits.shape
        torch.Size([1, 3, 50])
        >>> len(model.generate(torch.tensor([1, 2, 3]), length=5))
        5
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
        check_sizes(embedding=embedding, hidden=hidden, layers=layers)
        self.save_hyperparameters()

        # torch applies an LSTM's dropout only between layers, and warns if there is just one.
        dropout_between_layers = dropout if layers > 1 else 0.0
        self.embed = nn.Embedding(vocab_size, embedding)
        self.lstm = nn.LSTM(embedding, hidden, layers, batch_first=True, dropout=dropout_between_layers)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(hidden, vocab_size))

        self._carried_states: dict[tuple[str, int], State] = {}  # by split and `dataloader_idx`

    @classmethod
    def for_data(cls, data: LanguageModelDataModule, **options: Any) -> Self:
        """Make a model with the DataModule's `vocab_size`. By default it is stateful if the data is continuous."""
        options.setdefault("stateful", getattr(data, "continuous", False))
        return super().for_data(data, **options)

    def forward(self, inputs: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """The logits of the token after each of `inputs`, and the LSTM's state after the last of them."""
        features, next_state = self.lstm(self.embed(inputs), state)
        return self.head(features), next_state

    def _logits(self, batch: dict[str, Tensor], split: str, dataloader_idx: int) -> Tensor:
        state = self._initial_state(batch, split, dataloader_idx)
        logits, (hidden, cell) = self(batch["inputs"], state)
        if self.hparams["stateful"]:
            self._carried_states[split, dataloader_idx] = (hidden.detach(), cell.detach())
        return logits

    def _initial_state(self, batch: dict[str, Tensor], split: str, dataloader_idx: int) -> State | None:
        """The state that the loader's last batch left, or else the state after `preinputs`, or else None."""
        if (split, dataloader_idx) in self._carried_states:
            hidden, cell = self._carried_states[split, dataloader_idx]
            row_count = len(batch["inputs"])  # a short last batch continues the first rows
            return hidden[:, :row_count].contiguous(), cell[:, :row_count].contiguous()

        if "preinputs" in batch:
            with torch.no_grad():
                _, state = self.lstm(self.embed(batch["preinputs"]))
            return state
        return None

    def _next_logits(self, tokens: Tensor, state: State | None) -> tuple[Tensor, State]:
        unread = tokens if state is None else tokens[-1:]
        logits, next_state = self(unread[None], state)
        return logits[0, -1], next_state

    def _reset_states(self, split: str) -> None:
        for state_split, dataloader_idx in list(self._carried_states):
            if state_split == split:
                del self._carried_states[split, dataloader_idx]

    def on_train_start(self) -> None:
        self._reset_states("train")

    def on_train_epoch_start(self) -> None:
        self._reset_states("train")

    def on_validation_epoch_start(self) -> None:
        self._reset_states("val")

    def on_test_epoch_start(self) -> None:
        self._reset_states("test")

    def on_predict_epoch_start(self) -> None:
        self._reset_states("predict")
