"""What the language models share: the loss, the schedule and a sample of generated text."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from batchloom.datamodules.language_model import LanguageModelDataModule
from batchloom.datasets.language_model.vocabulary import IGNORED_LABEL
from batchloom.errors import check_integer
from batchloom.models.base import OneCycleModel

_TEMPERATURE = 0.7  # below 1, so that generated text favours the likelier tokens


class LanguageModel(OneCycleModel):
    """The base class of the small language models. It logs each split's `loss`, in nats a token.

    A subclass writes `_logits` and `_next_logits`, and saves `sample_length` as a hyperparameter.
    """

    _prompt: Tensor | None = None  # from the latest training batch, to start the text that is printed after training

    @classmethod
    def for_data(cls, data: LanguageModelDataModule, **options: Any) -> Self:
        """Make a model with the DataModule's `vocab_size`. `options` go to the class, and may override it."""
        if not isinstance(data, LanguageModelDataModule):
            raise ValueError(f"{cls.__name__} needs tokens, not {type(data).__name__}. Set datamodule=language_model.")
        if data.as_tuple:
            raise ValueError(f"{cls.__name__} takes batches by their keys. Unset datamodule.as_tuple.")
        check_integer("sample_length", options.get("sample_length", 0), least=0)

        options.setdefault("vocab_size", data.vocab_size)
        return cls(**options)

    def _logits(self, batch: dict[str, Tensor], split: str, dataloader_idx: int) -> Tensor:
        """The logits of the token after each of `batch["inputs"]`. The other arguments say which loader gave it."""
        raise NotImplementedError

    def _next_logits(self, tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
        """The logits of the token after `tokens`, and the `state` for the next call. The first call gets None."""
        raise NotImplementedError

    def _step(self, batch: dict[str, Tensor], split: str, dataloader_idx: int = 0) -> Tensor:
        batch = _as_inputs_and_targets(batch)
        logits = self._logits(batch, split, dataloader_idx).flatten(0, 1)
        losses = nn.functional.cross_entropy(logits, batch["targets"].flatten(), reduction="none")

        weights = batch["mask"].flatten().float() if "mask" in batch else torch.ones_like(losses)
        count = float(weights.sum())
        loss = (losses * weights).sum()
        if count:
            loss = loss / count
        self.log_mean(f"{split}/loss", loss, count)
        return loss

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        self._prompt = _first_example(batch)
        return self._step(batch, "train")

    def predict_step(self, batch: dict[str, Tensor], batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """The likeliest next token at each position."""
        logits = self._logits(_as_inputs_and_targets(batch), "predict", dataloader_idx)
        return logits.argmax(dim=2)

    @torch.no_grad()
    def generate(self, prompt: Tensor, length: int, temperature: float = _TEMPERATURE, seed: int = 0) -> Tensor:
        """Sample the tokens that follow a prompt.

        Args:
            prompt: Token ids, on one axis.
            length: The number of tokens to sample.
            temperature: Divides the logits. Lower values favour the likelier tokens.
            seed: Fixes the draws.

        Returns:
            The new ids, without the prompt.
        """
        generator = torch.Generator().manual_seed(seed)
        tokens = prompt.to(self.device)
        state = None

        was_training = self.training
        self.eval()
        for _ in range(length):
            logits, state = self._next_logits(tokens, state)
            probabilities = (logits.float().cpu() / temperature).softmax(dim=0)
            token = torch.multinomial(probabilities, num_samples=1, generator=generator)
            tokens = torch.cat([tokens, token.to(self.device)])
        self.train(was_training)
        return tokens[len(prompt) :]

    def on_train_end(self) -> None:
        """Print `sample_length` tokens of generated text."""
        prompt = self._prompt
        self._prompt = None
        length = self.hparams["sample_length"]
        if prompt is None or not length or not self.trainer.is_global_zero:
            return
        if not all(parameter.isfinite().all() for parameter in self.parameters()):
            return  # training diverged, as the loss has shown

        text = self._decode(self.generate(prompt, length))
        print(f"\nA sample of generated text:\n{_printable(text)}\n")

    def _decode(self, ids: Tensor) -> str:
        """The text of these ids, or else the ids themselves with the reason."""
        numbers = " ".join(map(str, ids.tolist()))
        try:
            return self.trainer.datamodule.decode(ids)  # type: ignore[attr-defined]
        except AttributeError:
            return f"{numbers}\nThese are ids, as no DataModule gives their vocabulary."
        except (ValueError, ImportError) as error:
            return f"{numbers}\nThese are ids. {error}"


def _printable(text: str) -> str:
    """The text with each control code, other than newline and tab, replaced by U+FFFD."""
    return "".join(char if char.isprintable() or char in "\n\t" else "\ufffd" for char in text)


def _first_example(batch: dict[str, Tensor]) -> Tensor:
    """The first row's inputs, without padding or the other examples of its pack."""
    inputs = _as_inputs_and_targets(batch)["inputs"][0]
    if "document_ids" in batch:
        in_first_document = batch["document_ids"][0] == 0
        return inputs[: int(in_first_document.sum())]
    if "attention_mask" in batch:
        length = int(batch["attention_mask"][0].sum())
        return inputs[: max(1, length)]
    return inputs


def _as_inputs_and_targets(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Turn a batch in Hugging Face's format into `inputs`, `targets` and `mask`. Others have that form already."""
    if "input_ids" not in batch:
        return batch

    ids = batch["input_ids"]
    shifted = {
        "inputs": ids[:, :-1],
        "targets": ids[:, 1:],
        "mask": batch["labels"][:, 1:] != IGNORED_LABEL,
    }
    if "position_ids" in batch:
        shifted["position_ids"] = batch["position_ids"][:, :-1]
    return shifted
