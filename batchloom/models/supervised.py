"""What the classifier and the regressor share: a small network that fits itself to its input."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from batchloom.errors import DataError, check_integer
from batchloom.models.base import Model
from batchloom.models.schedule import follow_one_cycle
from batchloom.transforms.base import Key

_LEAST_SIDE = 4  # anything narrower is a table of features rather than an image
_LAST_SIDE = 8  # stages halve the image until it is no larger than this
_WARM_UP = 0.2  # the share of the steps in which the learning rate rises
_ROUNDING = 1e-6  # a deviation below this share of the mean is float32's noise, and the value a constant


def scale_of(values: torch.Tensor, what: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and the deviation of each row. That of a constant is 1."""
    if not values.isfinite().all():
        raise DataError(f"The {what} holds NaN or infinity. `batchloom check` finds the rows.")
    std, mean = torch.std_mean(values, 1, correction=0)
    return mean, torch.where(std > _ROUNDING * mean.abs(), std, 1)


class Supervised(Model):
    """A CNN for images and an MLP for anything else. A subclass saves `lr` and `weight_decay` as hyperparameters."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(
        self,
        shape: Sequence[int],
        outputs: int,
        input_key: Key,
        width: int,
        hidden: int,
        lr: float,
        weight_decay: float,
    ) -> None:
        super().__init__()
        check_integer("width", width)
        check_integer("hidden", hidden)
        for name, value in (("lr", lr), ("weight_decay", weight_decay)):
            if not (isinstance(value, int | float) and value >= 0):
                raise ValueError(f"{name}={value!r} is not valid. Give a number, 0 or more.")
        self.shape = tuple(shape)
        self.input_key = input_key
        self.axes = _image_axes(self.shape)

        _, features, *sides = self._arranged(torch.zeros(1, *shape)).shape
        self.register_buffer("mean", torch.zeros(features, *[1] * len(sides)))
        self.register_buffer("std", torch.ones_like(self.mean))
        if sides:
            body, features = _convolutions(features, sides, width)
        else:
            body = [nn.Linear(features, hidden), nn.ReLU()]
            features = hidden
        self.net = nn.Sequential(*body, nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, outputs))
        self.net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _scale_like(self, inputs: torch.Tensor) -> None:
        mean, std = scale_of(self._arranged(inputs).transpose(0, 1).flatten(1), f"input {self.input_key!r}")
        self.mean.copy_(mean.view_as(self.mean))
        self.std.copy_(std.view_as(self.std))

    def _described_input(self) -> str:
        form = "a vector" if self.axes is None else f"an image ({self.axes})"
        return f"{self.input_key!r} is {form} of {self.shape}"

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

    def _step(self, batch: Any, split: str) -> torch.Tensor:
        raise NotImplementedError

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
