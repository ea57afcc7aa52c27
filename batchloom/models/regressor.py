"""A small regressor that fits itself to the data: a CNN for images, and an MLP for anything else."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from batchloom.datamodules.base import DataModule
from batchloom.errors import DataError
from batchloom.models.classifier_data import check_evaluation_splits, first_samples
from batchloom.models.supervised import Supervised, scale_of
from batchloom.transforms import Normalize, Scale, SubtractMean
from batchloom.transforms.base import Key
from batchloom.transforms.chain import Chain


class Regressor(Supervised):
    """Takes inputs as batches have them, and returns targets in the units of the file.

    Args:
        shape: One input's shape: HW, CHW or HWC for an image. Any other is flattened.
        target_shape: One target's shape.
        input_key: Where a batch has the inputs.
        label_key: Where a batch has the targets.
        width: Channels of the first convolution. Later ones have more.
        hidden: Units of each hidden linear layer.
        lr: The peak of the one-cycle learning rate.
        weight_decay: For AdamW.
    """

    # The network's outputs are standardized targets. These give the units of a batch, and those of the file.
    batch_mean: torch.Tensor
    batch_std: torch.Tensor
    stored_mean: torch.Tensor
    stored_std: torch.Tensor

    def __init__(
        self,
        shape: Sequence[int],
        target_shape: Sequence[int],
        input_key: Key = "x",
        label_key: Key = "y",
        width: int = 16,
        hidden: int = 128,
        lr: float = 0.005,
        weight_decay: float = 0.05,
    ) -> None:
        super().__init__(shape, math.prod(target_shape), input_key, width, hidden, lr, weight_decay)
        self.save_hyperparameters()
        self.target_shape = tuple(target_shape)
        self.label_key = label_key
        for units in ("batch", "stored"):
            self.register_buffer(f"{units}_mean", torch.zeros(self.target_shape))
            self.register_buffer(f"{units}_std", torch.ones(self.target_shape))

    @classmethod
    def for_data(
        cls, data: DataModule, input_key: Key | None = None, label_key: Key | None = None, **options: Any
    ) -> Self:
        """Takes the shapes and scales of the input and the target from the first training batches."""
        input_key, label_key, inputs, batches = first_samples(data, input_key, label_key)
        if not all(isinstance(y, torch.Tensor) and not y.is_complex() and y.numel() for y in batches):
            raise DataError(f"The target {label_key!r} is not real numbers. Set model.label_key to a field that is.")
        if len({y.shape[1:] for y in batches}) > 1:
            raise DataError(f"The target {label_key!r} varies in shape. Resize or crop it in datamodule.transform.")
        targets = torch.cat(batches).cpu().double()
        check_evaluation_splits(data, input_key, label_key, inputs.shape[1:])
        model = cls(list(inputs.shape[1:]), list(targets.shape[1:]), input_key, label_key, **options)
        model._scale_like(inputs)

        scale = scale_of(targets.reshape(len(targets), -1).T, f"target {label_key!r}")
        mean, std = (values.view(model.target_shape) for values in scale)
        field = data.as_tuple[label_key] if data.as_tuple and isinstance(label_key, int) else label_key
        stored = _in_stored_units(torch.stack([mean, mean + std]), field, Chain(data.transform).steps)
        model.batch_mean.copy_(mean)
        model.batch_std.copy_(std)
        model.stored_mean.copy_(stored[0])
        model.stored_std.copy_(stored[1] - stored[0])
        rank_zero_info(f"Regressor: {model._described_input()}; {label_key!r} has shape {model.target_shape}")
        return model

    def _standardized(self, x: torch.Tensor) -> torch.Tensor:
        # As float32 at least: under mixed precision, 8 bits would be all that is left of a large target.
        return super().forward(x).view(len(x), *self.target_shape).to(self.stored_std.dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._standardized(x) * self.stored_std + self.stored_mean

    def _step(self, batch: Any, split: str) -> torch.Tensor:
        targets = batch[self.label_key]
        if tuple(targets.shape[1:]) != self.target_shape:
            raise DataError(
                f"The target {self.label_key!r} has shape {tuple(targets.shape[1:])}, "
                f"not the model's {self.target_shape}."
            )
        outputs = self._standardized(batch[self.input_key])
        wanted = (targets.to(outputs.dtype) - self.batch_mean) / self.batch_std
        loss = nn.functional.mse_loss(outputs, wanted)
        self.log_mean(f"{split}/loss", loss, len(targets))
        if split != "train":
            self.log_mean(f"{split}/mae", ((outputs - wanted) * self.stored_std).abs().mean(), len(targets))
        return loss


def _in_stored_units(targets: torch.Tensor, field: Key, steps: list[Any]) -> torch.Tensor:
    """Undo what the built-in transforms have done to the values of a batch."""
    for step in reversed(steps):
        if isinstance(step, Normalize) and field in step.fields:
            targets = step.inverse(targets, field)
        elif isinstance(step, Scale) and field in step.fields:
            targets = targets / step.factor
        elif isinstance(step, SubtractMean) and field in step.fields:
            targets = targets + torch.tensor(step.for_axes(targets.ndim - 1))
    return targets
