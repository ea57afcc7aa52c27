"""A small regressor that takes its sizes and scales from the data."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from batchloom.datamodules.base import DataModule
from batchloom.errors import DataError
from batchloom.models.classifier_data import check_evaluation_splits, field_of, is_real_tensor, read_first_batches
from batchloom.models.supervised import Supervised, mean_and_std
from batchloom.transforms import Normalize, Scale, SubtractMean
from batchloom.transforms.base import Key
from batchloom.transforms.chain import Chain


class Regressor(Supervised):
    """A small regressor, `model=regressor`: a CNN for images, and an MLP for anything else.

    It takes inputs as batches have them, and standardizes inputs and targets itself. Its predictions are in the units
    of the file, even if `Normalize`, `Scale` or `SubtractMean` changes the targets of a batch. It logs each split's
    `loss`, which is the mean squared error of the standardized targets, and the `mae` of `val` and `test`.

    Args:
        shape: One input's shape: HW, CHW or HWC for an image. Any other is flattened.
        target_shape: One target's shape.
        input_key: The key of the inputs in a batch.
        label_key: The key of the targets in a batch.
        width: Channels of the first convolution. Later ones have more.
        hidden: Units of each hidden linear layer.
        lr: The peak of the one-cycle learning rate.
        weight_decay: AdamW's weight decay.

    Example:
        >>> import numpy as np
        >>> import torch
        >>> from batchloom import NPZDataModule
        >>> from batchloom.models.regressor import Regressor
        >>> x = np.random.default_rng(0).random((100, 5))
        >>> np.savez("table.npz", x=x, y=1000 * x[:, :2])
        >>> model = Regressor.for_data(NPZDataModule("table.npz", batch_size=50))
        >>> model(torch.zeros(3, 5)).shape
        torch.Size([3, 2])
    """

    # The network's outputs are standardized targets. These buffers convert them to the units that targets have in a
    # batch, after the transforms, and to those that they have in the file.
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
        super().__init__(
            shape,
            outputs=math.prod(target_shape),
            input_key=input_key,
            width=width,
            hidden=hidden,
            lr=lr,
            weight_decay=weight_decay,
        )
        self.save_hyperparameters()
        self.target_shape = tuple(target_shape)
        self.label_key = label_key

        self.register_buffer("batch_mean", torch.zeros(self.target_shape))
        self.register_buffer("batch_std", torch.ones(self.target_shape))
        self.register_buffer("stored_mean", torch.zeros(self.target_shape))
        self.register_buffer("stored_std", torch.ones(self.target_shape))

    @classmethod
    def for_data(
        cls, data: DataModule, input_key: Key | None = None, label_key: Key | None = None, **options: Any
    ) -> Self:
        """Make a regressor with the shapes and scales of a DataModule's first training batches.

        Args:
            data: The DataModule.
            input_key: By default "x", or else the larger of the first two fields.
            label_key: By default "y", or else the other of those fields.
            **options: The other arguments of the class, such as `lr`.

        Raises:
            DataError: The inputs or the targets are not finite real numbers of one shape.
        """
        first = read_first_batches(data, input_key, label_key)
        targets = _join_targets(first.label_batches, first.label_key)
        check_evaluation_splits(data, first)

        target_shape = list(targets.shape[1:])
        model = cls(first.input_shape, target_shape, first.input_key, first.label_key, **options)
        model._measure_inputs(first.inputs)
        model._measure_targets(targets, data)
        rank_zero_info(f"Regressor: {model._describe_input()}; {first.label_key!r} has shape {model.target_shape}")
        return model

    def _measure_targets(self, targets: torch.Tensor, data: DataModule) -> None:
        """Set the four buffers from a sample of the targets in training batches."""
        values_by_element = targets.reshape(len(targets), -1).T
        mean, std = mean_and_std(values_by_element, f"target {self.label_key!r}")
        mean = mean.view(self.target_shape)
        std = std.view(self.target_shape)
        self.batch_mean.copy_(mean)
        self.batch_std.copy_(std)

        # The transforms that can be undone are affine, so two points give the mean and deviation in the file's units.
        points = torch.stack([mean, mean + std])
        field = field_of(data, self.label_key)
        stored_mean, stored_mean_plus_std = _to_stored_units(points, field, Chain(data.transform).steps)
        self.stored_mean.copy_(stored_mean)
        self.stored_std.copy_(stored_mean_plus_std - stored_mean)

    def _predict_standardized(self, x: torch.Tensor) -> torch.Tensor:
        outputs = super().forward(x).view(len(x), *self.target_shape)
        # As float32 at least: under mixed precision, 8 bits would be all that is left of a large target.
        return outputs.to(self.stored_std.dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """The predicted targets of a batch of inputs, in the units of the file."""
        return self._predict_standardized(x) * self.stored_std + self.stored_mean

    def _step(self, batch: Any, split: str, dataloader_idx: int = 0) -> torch.Tensor:
        targets = batch[self.label_key]
        shape = tuple(targets.shape[1:])
        if shape != self.target_shape:
            raise DataError(f"The target {self.label_key!r} has shape {shape}, not the model's {self.target_shape}.")

        outputs = self._predict_standardized(batch[self.input_key])
        standardized_targets = (targets.to(outputs.dtype) - self.batch_mean) / self.batch_std
        loss = nn.functional.mse_loss(outputs, standardized_targets)
        self.log_mean(f"{split}/loss", loss, len(targets))

        if split != "train":
            errors = (outputs - standardized_targets) * self.stored_std
            self.log_mean(f"{split}/mae", errors.abs().mean(), len(targets))
        return loss


def _join_targets(batches: list[Any], key: Key) -> torch.Tensor:
    """The targets of several batches as one float64 tensor on the CPU."""
    if not all(is_real_tensor(targets) for targets in batches):
        raise DataError(f"The target {key!r} is not real numbers. Set model.label_key to a field that is.")

    shapes = {targets.shape[1:] for targets in batches}
    if len(shapes) > 1:
        raise DataError(f"The target {key!r} varies in shape. Resize or crop it in datamodule.transform.")
    return torch.cat(batches).cpu().double()


def _to_stored_units(targets: torch.Tensor, field: Key, steps: list[Any]) -> torch.Tensor:
    """Undo what the built-in transforms among `steps` do to the values of this field."""
    for step in reversed(steps):
        if isinstance(step, Normalize) and field in step.fields:
            targets = step.inverse(targets, field)
        elif isinstance(step, Scale) and field in step.fields:
            targets = targets / step.factor
        elif isinstance(step, SubtractMean) and field in step.fields:
            targets = targets + torch.tensor(np.array(step.for_samples(field, targets.shape[1:])))
    return targets
