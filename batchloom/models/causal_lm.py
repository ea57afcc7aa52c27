"""Fine-tuning a causal language model of Hugging Face transformers."""

import logging
from typing import Any, Self

import torch
from torch import Tensor

from batchloom.config_values import launch_path
from batchloom.datamodules.language_model import LanguageModelDataModule
from batchloom.datasets.language_model.vocabulary import IGNORED_LABEL
from batchloom.models.base import OneCycleModel

log = logging.getLogger("lightning.pytorch.batchloom")


# The entries of a batch that the network is given. The second group tells FlashAttention where packed examples end.
_MODEL_KEYS = ("input_ids", "labels", "attention_mask", "position_ids")
_BOUNDARY_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")

# For the probe of whether packed examples attend to each other.
_PROBE_TOKENS = 4  # in each of its two examples
_PROBE_TOLERANCE = 1e-3  # as a fraction of the logits' range. Rounding gives far less, and a leak far more


class CausalLM(OneCycleModel):
    """Fine-tunes a causal language model of Hugging Face transformers: `model=causal_lm`.

    It takes the batches of a `LanguageModelDataModule` with `batch_format="hf"`, and logs each split's `loss`, in
    nats a labelled token. It needs the `transformers` extra.

    Args:
        name: A model on the Hugging Face Hub, or a folder from `save_pretrained`.
        pretrained: False takes only its config, and starts from random weights.
        lr: The peak of the learning rate.
        weight_decay: AdamW's weight decay.
        export: A folder for the trained model and its tokenizer, which `from_pretrained` loads.

    Attributes:
        network: The transformers model.

    Example:
        This downloads the model's weights.

        >>> from batchloom.models.causal_lm import CausalLM
        >>> model = CausalLM("gpt2", export="tuned")  # doctest: +SKIP
        >>> type(model.network).__name__  # doctest: +SKIP
        'GPT2LMHeadModel'
    """

    def __init__(
        self, name: str, pretrained: bool = True, lr: float = 5e-5, weight_decay: float = 0.0, export: str | None = None
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        transformers = _import_transformers()
        self._source = model_source(name)

        # Weights are often stored in 16 bits, which would round small updates away. So they are loaded as float32,
        # and the Trainer's `precision` chooses anything lower.
        if pretrained:
            network = transformers.AutoModelForCausalLM.from_pretrained(self._source, dtype=torch.float32)
        else:
            config = transformers.AutoConfig.from_pretrained(self._source)
            network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)

        # transformers loads a model in eval mode, and Lightning leaves modes as they are.
        self.network = network.train()

    @classmethod
    def for_data(cls, data: LanguageModelDataModule, **options: Any) -> Self:
        """Make a model with `options`, and check that it can take the DataModule's batches.

        Raises:
            ValueError: The data has more tokens or longer samples than the model, or is packed and the model would
                let packed examples attend to each other.
        """
        if not isinstance(data, LanguageModelDataModule):
            raise ValueError(f"{cls.__name__} needs tokens, not {type(data).__name__}. Set datamodule=language_model.")
        if data.batch_format != "hf" or data.as_tuple:
            raise ValueError(f"{cls.__name__} takes `input_ids` and `labels`. Set datamodule.batch_format=hf.")

        model = cls(**options)
        model._check_data_fits(data)
        return model

    def _check_data_fits(self, data: LanguageModelDataModule) -> None:
        name = self.hparams["name"]
        token_count = self.network.get_input_embeddings().num_embeddings
        if data.vocab_size is not None and data.vocab_size > token_count:
            raise ValueError(
                f"The data has vocab_size={data.vocab_size}, but {name} has {token_count} tokens. "
                f"Tokenize it with --tokenizer {name}."
            )

        position_count = getattr(self.network.config, "max_position_embeddings", None)
        if position_count is not None and 0 < position_count <= data.seq_len:
            raise ValueError(
                f"{name} has {position_count} positions, and a sample may have seq_len + 1 = {data.seq_len + 1} "
                f"tokens. Set datamodule.seq_len={position_count - 1} or less."
            )

        if data.examples == "pack" and not self._keeps_examples_apart():
            raise ValueError(
                f"In {name}, packed examples would see each other: with this version of transformers, it does not "
                "tell them apart by `position_ids`. Set datamodule.examples=pad."
            )

    @torch.no_grad()
    def _keeps_examples_apart(self) -> bool:
        """Whether the logits of a packed example stay the same when the example before it changes.

        This is tried out because it depends on the architecture and on transformers' version, and fails silently.
        """
        first_example, second_example = torch.arange(1, 2 * _PROBE_TOKENS + 1).chunk(2)
        position_ids = torch.arange(_PROBE_TOKENS).repeat(2)

        def logits_after(earlier_example: Tensor) -> Tensor:
            input_ids = torch.cat([earlier_example, second_example])
            output = self({"input_ids": input_ids[None], "position_ids": position_ids[None]})
            return output.logits[0, _PROBE_TOKENS:]

        self.network.eval()
        logits = logits_after(first_example)
        other_logits = logits_after(second_example)
        self.network.train()

        largest_change = (logits - other_logits).abs().max()
        logit_range = logits.max() - logits.min()
        return bool(largest_change <= _PROBE_TOLERANCE * logit_range)

    def forward(self, batch: dict[str, Any]) -> Any:
        """The network's output for a batch. It has `logits`, and `loss` if the batch has `labels`."""
        inputs = {key: batch[key] for key in (*_MODEL_KEYS, *_BOUNDARY_KEYS) if key in batch}
        # With its cache on, transformers does not look for packed examples, and they attend to each other.
        return self.network(**inputs, use_cache=False)

    def _step(self, batch: dict[str, Any], split: str, dataloader_idx: int = 0) -> Tensor:
        is_labelled = batch["labels"][:, 1:] != IGNORED_LABEL
        count = int(is_labelled.sum())
        output = self(batch)

        # The mean over no labels is NaN. Other ranks still wait for this one's gradients, so it gives zeros.
        loss = output.loss if count else output.logits.sum() * 0
        self.log_mean(f"{split}/loss", loss, count)
        return loss

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """The likeliest next token at each position."""
        without_labels = {key: value for key, value in batch.items() if key != "labels"}
        return self(without_labels).logits.argmax(dim=2)

    def on_train_end(self) -> None:
        """Save the network and its tokenizer in the folder `export`, if that is set."""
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
            tokenizer = _import_transformers().AutoTokenizer.from_pretrained(self._source)
            tokenizer.save_pretrained(folder)
        except (OSError, ValueError) as error:
            log.warning("%s has no tokenizer to save with the model (%s).", self._source, error)
        log.info("The fine-tuned model is in %s", folder)


def model_source(name: str) -> str:
    """What to give `from_pretrained`: the absolute path if `name` is a folder, and otherwise the name for the Hub.

    A relative path starts from the folder in which the program was launched, even if Hydra has changed directory.
    """
    folder = launch_path(name)
    return str(folder) if folder.is_dir() else name


def _import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise ImportError("Hugging Face models need `pip install transformers jinja2`.") from None
    return transformers
