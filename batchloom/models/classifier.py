"""A small classifier that fits itself to the data: a CNN for images, and an MLP for anything else."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from batchloom.datamodules.base import DataModule
from batchloom.errors import DataError, check_integer
from batchloom.models.base import Model
from batchloom.models.classifier_data import check_evaluation_splits, find_classes, first_samples
from batchloom.models.schedule import follow_one_cycle
from batchloom.transforms.base import Key

_OTHER_MODELS = {
    "LanguageModelDataModule": "model=lstm or model=transformer",
    "SpeechDataModule": "model=denoiser",
    "ClickHistoryDataModule": "model=clicks",
}
_LEAST_SIDE = 4  # anything narrower is a table of features rather than an image
_LAST_SIDE = 8  # stages halve the image until it is no larger than this
_WARM_UP = 0.2  # the share of the steps in which the learning rate rises


class Classifier(Model):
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
    """

    mean: torch.Tensor
    std: torch.Tensor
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
    ) -> None:
        super().__init__()
        check_integer("width", width)
        check_integer("hidden", hidden)
        for name, value in (("lr", lr), ("weight_decay", weight_decay)):
            if not (isinstance(value, int | float) and value >= 0):
                raise ValueError(f"{name}={value!r} is not valid. Give a number, 0 or more.")
        self.save_hyperparameters()
        self.shape, self.classes, self.input_key, self.label_key = tuple(shape), list(classes), input_key, label_key
        self.axes = _image_axes(self.shape)
        self._names = {name: at for at, name in enumerate(classes) if isinstance(name, str)}
        self.register_buffer("numbers", torch.tensor([] if self._names else classes), persistent=False)

        _, features, *sides = self._arranged(torch.zeros(1, *shape)).shape
        self.register_buffer("mean", torch.zeros(features, *[1] * len(sides)))
        self.register_buffer("std", torch.ones_like(self.mean))
        if sides:
            body, features = _convolutions(features, sides, width)
        else:
            body, features = [nn.Linear(features, hidden), nn.ReLU()], hidden
        self.net = nn.Sequential(*body, nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, len(classes)))
        self.net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @classmethod
    def for_data(
        cls, data: DataModule, input_key: Key | None = None, label_key: Key | None = None, **options: Any
    ) -> Self:
        """Takes the input's shape and scale from the first training batches, and the classes from all labels."""
        if (kind := type(data).__name__) in _OTHER_MODELS and input_key is None and label_key is None:
            raise ValueError(f"The default model, a classifier, does not suit {kind}. Add {_OTHER_MODELS[kind]}.")
        input_key, label_key, inputs = first_samples(data, input_key, label_key)
        check_evaluation_splits(data, input_key, label_key, inputs.shape[1:])
        model = cls(list(inputs.shape[1:]), find_classes(data, label_key), input_key, label_key, **options)
        values = model._arranged(inputs).transpose(0, 1).flatten(1)
        if not values.isfinite().all():
            raise DataError(f"The input {input_key!r} holds NaN or infinity. `batchloom check` finds the rows.")
        std, mean = torch.std_mean(values, 1, correction=0)
        model.mean.copy_(mean.view_as(model.mean))
        model.std.copy_(torch.where(std > 1e-6 * mean.abs(), std, 1).view_as(model.std))
        form = "a vector" if model.axes is None else f"an image ({model.axes})"
        rank_zero_info(
            f"Classifier: {input_key!r} is {form} of {model.shape}; {label_key!r} has {len(model.classes)} classes"
        )
        return model

    def _arranged(self, x: torch.Tensor) -> torch.Tensor:
        """A batch as floats: NCHW for images, else flat."""
        if tuple(x.shape[1:]) != self.shape:
            raise DataError(
                f"The input {self.input_key!r} has shape {tuple(x.shape[1:])}, not the model's {self.shape}."
            )
        x = x.to(self.dtype)
        if self.axes is None:
            return x.reshape(len(x), -1)
        return x.movedim(-1, 1) if self.axes == "HWC" else x.reshape(len(x), -1, *self.shape[-2:])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net((self._arranged(x) - self.mean) / self.std)

    def _targets(self, labels: Any) -> torch.Tensor:
        """Each label's place in `classes`."""
        if self._names:
            return torch.tensor([self._names[name] for name in labels], device=self.device)
        flat = labels.reshape(len(labels), -1)
        if flat.shape[1] > 1:
            return flat.float().argmax(1)
        return torch.searchsorted(self.numbers, flat[:, 0].long().contiguous())

    def _step(self, batch: Any, split: str) -> torch.Tensor:
        logits, targets = self(batch[self.input_key]), self._targets(batch[self.label_key])
        loss = nn.functional.cross_entropy(logits, targets)
        self.log_mean(f"{split}/loss", loss, len(targets))
        if split != "train":
            self.log_mean(f"{split}/accuracy", (logits.argmax(1) == targets).float().mean(), len(targets))
        return loss

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return self._step(batch, "train")

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "val")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> torch.Tensor:
        return self(batch[self.input_key])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams["lr"], weight_decay=self.hparams["weight_decay"])

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        follow_one_cycle(self.trainer, batch_idx, self.hparams["lr"], _WARM_UP)


def _image_axes(shape: tuple[int, ...]) -> str | None:
    if len(shape) == 2:
        return "HW" if min(shape) >= _LEAST_SIDE else None
    if len(shape) != 3:
        return None
    # Channels are the shorter end, and come first in a tie.
    axes, sides = ("HWC", shape[:2]) if shape[2] < shape[0] else ("CHW", shape[1:])
    return axes if min(sides) >= _LEAST_SIDE else None


def _convolutions(channels: int, sides: Sequence[int], width: int) -> tuple[list[nn.Module], int]:
    """At least two stages, and the number of features that they end in."""
    layers: list[nn.Module] = []
    stage = 0
    while stage < 2 or max(sides) > _LAST_SIDE:
        out = width * 2 ** min(stage, 2)
        layers.append(nn.Conv2d(channels, out, 3, padding=1, bias=False))
        pool = [2 if side >= 2 * _LEAST_SIDE else 1 for side in sides]
        if max(pool) > 1:  # before the norm, which then has a quarter of the work
            layers.append(nn.MaxPool2d((pool[0], pool[1])))
        layers += [nn.BatchNorm2d(out), nn.ReLU()]
        channels, sides, stage = out, [side // by for side, by in zip(sides, pool, strict=True)], stage + 1
    return [*layers, nn.Flatten()], channels * math.prod(sides)
