"""What the language models share: the loss, the schedule and a sample of their writing."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from batchloom.datamodules.language_model import LanguageModelDataModule
from batchloom.datasets.language_model.batches import IGNORED_LABEL
from batchloom.errors import check_integer
from batchloom.models.base import Model
from batchloom.models.schedule import follow_one_cycle

_WARM_UP = 0.05  # the share of the steps in which the learning rate rises
_TEMPERATURE = 0.7


class LanguageModel(Model):
    """Logs the loss in nats a token. A subclass saves `lr`, `weight_decay` and `sample_length` as hyperparameters."""

    @classmethod
    def for_data(cls, data: LanguageModelDataModule, **options: Any) -> Self:
        if not isinstance(data, LanguageModelDataModule):
            raise ValueError(f"{cls.__name__} needs tokens, not {type(data).__name__}. Set datamodule=language_model.")
        if data.as_tuple:
            raise ValueError(f"{cls.__name__} takes batches by their keys. Unset datamodule.as_tuple.")
        check_integer("sample_length", options.get("sample_length", 0), least=0)
        return cls(**{"vocab_size": data.vocab_size} | options)

    def _logits(self, batch: dict[str, Tensor], stream: str) -> Tensor:
        """For each of `inputs`. `stream` names the loader that the batch is from."""
        raise NotImplementedError

    def _next_logits(self, tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
        """For the token after `tokens`. `state` is what the last call returned, or None."""
        raise NotImplementedError

    def _step(self, batch: dict[str, Tensor], split: str, loader: int = 0) -> Tensor:
        batch = _shifted(batch)
        logits = self._logits(batch, f"{split} {loader}").flatten(0, 1)
        losses = nn.functional.cross_entropy(logits, batch["targets"].flatten(), reduction="none")
        weights = batch["mask"].flatten().float() if "mask" in batch else torch.ones_like(losses)
        count = float(weights.sum())
        loss = (losses * weights).sum() / (count or 1)
        self.log_mean(f"{split}/loss", loss, count)
        return loss

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        self._prompt = _first_example(batch)
        return self._step(batch, "train")

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "val", dataloader_idx)

    def test_step(self, batch: dict[str, Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "test", dataloader_idx)

    def predict_step(self, batch: dict[str, Tensor], batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """The likeliest next token at each place."""
        return self._logits(_shifted(batch), f"predict {dataloader_idx}").argmax(2)

    @torch.no_grad()
    def generate(self, prompt: Tensor, length: int, temperature: float = _TEMPERATURE, seed: int = 0) -> Tensor:
        """`length` ids that go on from the one-dimensional `prompt`."""
        training, generator = self.training, torch.Generator().manual_seed(seed)
        tokens, state = prompt.to(self.device), None
        self.eval()
        for _ in range(length):
            logits, state = self._next_logits(tokens, state)
            drawn = torch.multinomial((logits.float().cpu() / temperature).softmax(0), 1, generator=generator)
            tokens = torch.cat([tokens, drawn.to(self.device)])
        self.train(training)
        return tokens[len(prompt) :]

    def on_train_end(self) -> None:
        prompt, length = self.__dict__.pop("_prompt", None), self.hparams["sample_length"]
        if prompt is None or not length or not self.trainer.is_global_zero:
            return
        if not all(parameter.isfinite().all() for parameter in self.parameters()):
            return  # it diverged, as the loss has shown
        ids = self.generate(prompt, length)
        try:
            text = self.trainer.datamodule.decode(ids)  # type: ignore[attr-defined]
        except (AttributeError, ValueError, ImportError):  # there is no vocabulary
            text = " ".join(map(str, ids.tolist()))
        shown = "".join(char if char.isprintable() or char in "\n\t" else "\ufffd" for char in text)
        print(f"\nA sample of generated text:\n{shown}\n")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams["lr"], weight_decay=self.hparams["weight_decay"])

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        follow_one_cycle(self.trainer, batch_idx, self.hparams["lr"], _WARM_UP)


def _first_example(batch: dict[str, Tensor]) -> Tensor:
    """The first row's inputs, without padding or the other examples of its pack."""
    inputs = _shifted(batch)["inputs"][0]
    if "document_ids" in batch:
        return inputs[: int((batch["document_ids"][0] == 0).sum())]
    return inputs[: max(1, int(batch["attention_mask"][0].sum()))] if "attention_mask" in batch else inputs


def _shifted(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    if "input_ids" not in batch:
        return batch
    ids, kept = batch["input_ids"], batch["labels"][:, 1:] != IGNORED_LABEL
    positions = {"position_ids": batch["position_ids"][:, :-1]} if "position_ids" in batch else {}
    return {"inputs": ids[:, :-1], "targets": ids[:, 1:], "mask": kept} | positions
