"""Fine-tuning a causal language model of Hugging Face transformers."""

import logging
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from batchloom.datamodules.language_model import LanguageModelDataModule
from batchloom.datasets.language_model.batches import IGNORED_LABEL
from batchloom.datasets.sources import launch_folder
from batchloom.models.base import Model
from batchloom.models.schedule import follow_one_cycle

log = logging.getLogger("lightning.pytorch.batchloom")

_WARM_UP = 0.05  # the share of the steps in which the learning rate rises
_MODEL_KEYS = ("input_ids", "labels", "attention_mask", "position_ids")
_BOUNDARY_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_PROBE_TOKENS = 4
_PROBE_TOLERANCE = 1e-3  # of the logits' range. Rounding gives far less, and a leak far more


class CausalLM(Model):
    """Logs the loss in nats for each label. `network` is the transformers model.

    Args:
        name: A model on the Hugging Face Hub, or a folder from `save_pretrained`.
        pretrained: False takes only its config, and starts from random weights.
        lr: The peak of the learning rate.
        weight_decay: AdamW's.
        export: A folder for the trained model and its tokenizer, which `from_pretrained` loads.
    """

    def __init__(
        self, name: str, pretrained: bool = True, lr: float = 5e-5, weight_decay: float = 0.0, export: str | None = None
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        transformers = _transformers()
        self._source = model_source(name)
        # Weights are often stored in 16 bits, in which small updates are rounded away. The Trainer has `precision`.
        if pretrained:
            network = transformers.AutoModelForCausalLM.from_pretrained(self._source, dtype=torch.float32)
        else:
            config = transformers.AutoConfig.from_pretrained(self._source)
            network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        self.network = network.train()  # it is loaded for inference, and Lightning leaves modes as they are

    @classmethod
    def for_data(cls, data: LanguageModelDataModule, **options: Any) -> Self:
        if not isinstance(data, LanguageModelDataModule):
            raise ValueError(f"{cls.__name__} needs tokens, not {type(data).__name__}. Set datamodule=language_model.")
        if data.batch_format != "hf" or data.as_tuple:
            raise ValueError(f"{cls.__name__} takes `input_ids` and `labels`. Set datamodule.batch_format=hf.")
        model = cls(**options)
        model._check_suits(data)
        return model

    def _check_suits(self, data: LanguageModelDataModule) -> None:
        name = self.hparams["name"]
        embeddings = self.network.get_input_embeddings().num_embeddings
        if data.vocab_size is not None and data.vocab_size > embeddings:
            raise ValueError(
                f"The data has vocab_size={data.vocab_size}, but {name} has {embeddings} tokens. "
                f"Tokenize it with --tokenizer {name}."
            )
        positions = getattr(self.network.config, "max_position_embeddings", None)
        if positions is not None and 0 < positions <= data.seq_len:
            raise ValueError(
                f"{name} has {positions} positions, and a sample may have seq_len + 1 = {data.seq_len + 1} tokens. "
                f"Set datamodule.seq_len={positions - 1} or less."
            )
        if data.examples == "pack" and not self._keeps_examples_apart():
            raise ValueError(
                f"In {name}, packed examples would see each other: with this version of transformers, it does not "
                "tell them apart by `position_ids`. Set datamodule.examples=pad."
            )

    @torch.no_grad()
    def _keeps_examples_apart(self) -> bool:
        """Tried, because it depends on the architecture and on transformers' version, and fails silently."""
        positions = torch.arange(_PROBE_TOKENS).repeat(2)[None]
        ids = torch.arange(1, 2 * _PROBE_TOKENS + 1)[None]
        other_start = torch.cat([ids[:, _PROBE_TOKENS:]] * 2, 1)
        self.network.eval()
        one, other = (
            self({"input_ids": each, "position_ids": positions}).logits[0, _PROBE_TOKENS:]
            for each in (ids, other_start)
        )
        self.network.train()
        return bool((one - other).abs().max() <= _PROBE_TOLERANCE * (one.max() - one.min()))

    def forward(self, batch: dict[str, Any]) -> Any:
        inputs = {key: batch[key] for key in (*_MODEL_KEYS, *_BOUNDARY_KEYS) if key in batch}
        # With its cache on, transformers does not look for packed examples, and they attend to each other.
        return self.network(**inputs, use_cache=False)

    def _step(self, batch: dict[str, Any], split: str) -> Tensor:
        count = int((batch["labels"][:, 1:] != IGNORED_LABEL).sum())
        output = self(batch)
        # The mean over no labels is NaN. Other ranks still wait for this one's gradients.
        loss = output.loss if count else output.logits.sum() * 0
        self.log_mean(f"{split}/loss", loss, count)
        return loss

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        return self._step(batch, "train")

    def validation_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "val")

    def test_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "test")

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """The likeliest next token at each place."""
        return self({key: value for key, value in batch.items() if key != "labels"}).logits.argmax(2)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams["lr"], weight_decay=self.hparams["weight_decay"])

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        follow_one_cycle(self.trainer, batch_idx, self.hparams["lr"], _WARM_UP)

    def on_train_end(self) -> None:
        folder = self.hparams["export"]
        if folder is None or self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        # Under a sharded strategy, all ranks take part in gathering the weights.
        state = self.trainer.strategy.lightning_module_state_dict()
        if not self.trainer.is_global_zero:
            return
        weights = {key.removeprefix("network."): value for key, value in state.items()}
        self.network.save_pretrained(folder, state_dict=weights)
        try:
            _transformers().AutoTokenizer.from_pretrained(self._source).save_pretrained(folder)
        except (OSError, ValueError) as error:
            log.warning("%s has no tokenizer to save with the model (%s).", self._source, error)
        log.info("The fine-tuned model is in %s", folder)


def model_source(name: str) -> str:
    """A folder's whole path, wherever Hydra has moved to. Any other name is for the Hub."""
    folder = Path(launch_folder(), Path(name).expanduser())
    return str(folder) if folder.is_dir() else name


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise ImportError("Hugging Face models need batchloom's extra: `pip install '.[transformers]'`.") from None
    return transformers
