"""The default model of `train.py`: a small classifier that takes its sizes from the data."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from batchloom.datamodules.base import DataModule
from batchloom.errors import DataError, listed
from batchloom.models.classifier_data import (
    check_evaluation_splits,
    find_classes,
    has_category_codes,
    names_of_codes,
    read_first_batches,
)
from batchloom.models.supervised import Supervised
from batchloom.reading.conversion import MISSING_CODE
from batchloom.transforms.base import Key

# The DataModules that a classifier does not suit, and what to suggest for each.
_SUITABLE_MODELS = {
    "LanguageModelDataModule": "model=lstm or model=transformer",
    "SpeechDataModule": "model=denoiser",
    "ClickHistoryDataModule": "model=clicks",
}


class Classifier(Supervised):
    """A small classifier, `model=classifier`: a CNN for images, and an MLP for anything else.

    It takes inputs as they are stored, standardizes them itself, and returns one logit for each of `classes`. Labels
    may be whole numbers, text or one-hot rows. It logs each split's `loss`, and the `accuracy` of `val` and `test`.

    Args:
        shape: One input's shape: HW, CHW or HWC for an image. Any other is flattened.
        classes: The labels, sorted. For one-hot labels, the column numbers.
        input_key: The key of the inputs in a batch.
        label_key: The key of the labels in a batch.
        width: Channels of the first convolution. Later ones have more.
        hidden: Units of each hidden linear layer.
        lr: The peak of the one-cycle learning rate.
        weight_decay: AdamW's weight decay.
        missing: A label that stands for no class. Its samples count in neither loss nor accuracy.
        class_names: What each of `classes` stands for, where they are codes, as of a folder's subfolders.

    Example:
        >>> import torch
        >>> from batchloom import HDF5DataModule
        >>> from batchloom.demos import digits
        >>> from batchloom.models.classifier import Classifier
        >>> model = Classifier.for_data(HDF5DataModule(digits.path(), batch_size=256))
        >>> model.classes
        [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
        >>> model(torch.zeros(2, 8, 8)).shape
        torch.Size([2, 10])
    """

    numbers: torch.Tensor  # a buffer: `classes` as a tensor, or empty if they are text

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
        class_names: Sequence[Any] | None = None,
    ) -> None:
        super().__init__(
            shape,
            outputs=len(classes),
            input_key=input_key,
            width=width,
            hidden=hidden,
            lr=lr,
            weight_decay=weight_decay,
        )
        self.save_hyperparameters()
        self.classes = list(classes)
        self.class_names = list(class_names or classes)
        self.label_key = label_key
        self.missing = missing

        self._index_of_name = {name: index for index, name in enumerate(classes) if isinstance(name, str)}
        numeric_classes = [] if self._index_of_name else classes
        self.register_buffer("numbers", torch.tensor(numeric_classes), persistent=False)

    @classmethod
    def for_data(
        cls, data: DataModule, input_key: Key | None = None, label_key: Key | None = None, **options: Any
    ) -> Self:
        """Make a classifier for a DataModule.

        The input's shape and scale come from the first training batches, and the classes from all labels.

        Args:
            data: The DataModule.
            input_key: By default "x", or else the larger of the first two fields.
            label_key: By default "y", or else the other of those fields.
            **options: The other arguments of the class, such as `lr`.

        Raises:
            DataError: The inputs are not real numbers of one shape, or the labels are not classes.
        """
        module_name = type(data).__name__
        if module_name in _SUITABLE_MODELS and input_key is None and label_key is None:
            suggestion = _SUITABLE_MODELS[module_name]
            raise ValueError(f"The default model, a classifier, does not suit {module_name}. Add {suggestion}.")

        first = read_first_batches(data, input_key, label_key)
        check_evaluation_splits(data, first)

        are_codes = has_category_codes(data, first.label_key)
        if are_codes:
            options.setdefault("missing", MISSING_CODE)
        classes = find_classes(data, first.label_key, options.get("missing"))
        if are_codes:
            options.setdefault("class_names", names_of_codes(data, first.label_key, classes))

        model = cls(first.input_shape, classes, first.input_key, first.label_key, **options)
        model._measure_inputs(first.inputs)
        rank_zero_info(f"Classifier: {model._describe_input()}; {first.label_key!r} has {len(model.classes)} classes")
        return model

    def _class_indices(self, labels: Any) -> torch.Tensor:
        """Each label's index in `classes`."""
        if self._index_of_name:
            return torch.tensor([self._index_of_name[name] for name in labels], device=self.device)

        rows = labels.reshape(len(labels), -1)
        is_one_hot = rows.shape[1] > 1
        if is_one_hot:
            return rows.float().argmax(dim=1)
        return torch.searchsorted(self.numbers, rows[:, 0].long().contiguous())

    def _unknown_labels(self, labels: Any) -> list[Any]:
        """The distinct labels that are not in `classes`, sorted."""
        if self._index_of_name:
            return sorted(set(labels) - self._index_of_name.keys())

        rows = labels.reshape(len(labels), -1)
        is_one_hot = rows.shape[1] > 1
        if is_one_hot:
            return list(range(len(self.classes), rows.shape[1]))
        known = {*self.classes, self.missing}
        return sorted(set(rows[:, 0].tolist()) - known)

    def on_test_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """New data may have a class that training did not, which `_class_indices` would take for its neighbour."""
        unknown = self._unknown_labels(batch[self.label_key])
        if unknown:
            raise DataError(
                f"The label {self.label_key!r} has {listed(unknown)}, but the model knows only {listed(self.classes)}. "
                "Leave those rows out with the source's `rows` or `where`."
            )

    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if self.trainer.state.fn != "fit":  # the classes were read from the data of a fit
            self.on_test_batch_start(batch, batch_idx)

    def _step(self, batch: Any, split: str, dataloader_idx: int = 0) -> torch.Tensor:
        labels = batch[self.label_key]
        logits = self(batch[self.input_key])
        targets = self._class_indices(labels)
        if self.missing is not None:
            is_labelled = labels.reshape(len(targets)) != self.missing
            logits = logits[is_labelled]
            targets = targets[is_labelled]

        # Other ranks wait for this one's gradients even if it has no label. The sum of no logits gives zeros.
        count = len(targets)
        loss = nn.functional.cross_entropy(logits, targets) if count else logits.sum()
        self.log_mean(f"{split}/loss", loss, count)

        if split != "train":
            is_correct = logits.argmax(dim=1) == targets
            self.log_mean(f"{split}/accuracy", is_correct.float().mean(), count)
        return loss
