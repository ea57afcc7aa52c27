"""A small classifier that fits itself to the data: a CNN for images, and an MLP for anything else."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from batchloom.datamodules.base import DataModule
from batchloom.errors import DataError, listed
from batchloom.models.classifier_data import check_evaluation_splits, find_classes, first_samples, has_category_codes
from batchloom.models.supervised import Supervised
from batchloom.reading.conversion import MISSING_CODE
from batchloom.transforms.base import Key

_OTHER_MODELS = {
    "LanguageModelDataModule": "model=lstm or model=transformer",
    "SpeechDataModule": "model=denoiser",
    "ClickHistoryDataModule": "model=clicks",
}


class Classifier(Supervised):
    """Takes inputs as they are stored, and returns one logit for each of `classes`.

    Args:
        shape: One input's shape: HW, CHW or HWC for an image. Any other is flattened.
        classes: The labels, sorted. For one-hot labels, the column numbers.
        input_key: Where a batch has the inputs.
        label_key: Where a batch has the labels.
        width: Channels of the first convolution. Later ones have more.
        hidden: Units of each hidden linear layer.
        lr: The peak of the one-cycle learning rate.
        weight_decay: For AdamW.
        missing: A label that stands for no class. Its samples count in neither loss nor accuracy.
    """

    numbers: torch.Tensor

    def __init__(
        self,
        shape: Sequence[int],
        classes: Sequence[int] | Sequence[str],
        input_key: Key = "x",
        label_key: Key = "y",
        width: int = 16,
        hidden: int = 128,
        lr: float = 0.005,
        weight_decay: float = 0.05,
        missing: int | None = None,
    ) -> None:
        super().__init__(shape, len(classes), input_key, width, hidden, lr, weight_decay)
        self.save_hyperparameters()
        self.classes = list(classes)
        self.label_key = label_key
        self.missing = missing
        self._names = {name: at for at, name in enumerate(classes) if isinstance(name, str)}
        self.register_buffer("numbers", torch.tensor([] if self._names else classes), persistent=False)

    @classmethod
    def for_data(
        cls, data: DataModule, input_key: Key | None = None, label_key: Key | None = None, **options: Any
    ) -> Self:
        """Takes the input's shape and scale from the first training batches, and the classes from all labels."""
        if (kind := type(data).__name__) in _OTHER_MODELS and input_key is None and label_key is None:
            raise ValueError(f"The default model, a classifier, does not suit {kind}. Add {_OTHER_MODELS[kind]}.")
        input_key, label_key, inputs, _ = first_samples(data, input_key, label_key)
        check_evaluation_splits(data, input_key, label_key, inputs.shape[1:])
        if has_category_codes(data, label_key):
            options.setdefault("missing", MISSING_CODE)
        classes = find_classes(data, label_key, options.get("missing"))
        model = cls(list(inputs.shape[1:]), classes, input_key, label_key, **options)
        model._scale_like(inputs)
        rank_zero_info(f"Classifier: {model._described_input()}; {label_key!r} has {len(model.classes)} classes")
        return model

    def _targets(self, labels: Any) -> torch.Tensor:
        """Each label's place in `classes`."""
        if self._names:
            return torch.tensor([self._names[name] for name in labels], device=self.device)
        flat = labels.reshape(len(labels), -1)
        if flat.shape[1] > 1:
            return flat.float().argmax(1)
        return torch.searchsorted(self.numbers, flat[:, 0].long().contiguous())

    def _check_known(self, labels: Any) -> None:
        """New data may have a class that training did not, which would be counted as its neighbour."""
        if self._names:
            unknown = sorted(set(labels) - self._names.keys())
        else:
            flat = labels.reshape(len(labels), -1)
            if flat.shape[1] > 1:
                unknown = list(range(len(self.classes), flat.shape[1]))
            else:
                unknown = sorted(set(flat[:, 0].tolist()) - {*self.classes, self.missing})
        if unknown:
            raise DataError(
                f"The label {self.label_key!r} has {listed(unknown)}, but the model knows only {listed(self.classes)}. "
                "Leave those rows out with the source's `rows` or `where`."
            )

    def _step(self, batch: Any, split: str) -> torch.Tensor:
        if self._trainer is not None and self._trainer.state.fn != "fit":  # a fit's classes are those of its data
            self._check_known(batch[self.label_key])
        logits = self(batch[self.input_key])
        targets = self._targets(batch[self.label_key])
        if self.missing is not None:
            labelled = batch[self.label_key].reshape(len(targets)) != self.missing
            logits = logits[labelled]
            targets = targets[labelled]
        # With no label in a batch, the sum of no logits gives every rank its gradients all the same.
        loss = nn.functional.cross_entropy(logits, targets) if len(targets) else logits.sum()
        self.log_mean(f"{split}/loss", loss, len(targets))
        if split != "train":
            self.log_mean(f"{split}/accuracy", (logits.argmax(1) == targets).float().mean(), len(targets))
        return loss
