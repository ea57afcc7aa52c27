"""What the classifier and the regressor share: a small network whose layers follow from the shape of its input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from batchloom.errors import DataError
from batchloom.models.base import OneCycleModel, check_sizes
from batchloom.transforms.base import Key

_MIN_IMAGE_SIDE = 4  # a narrower input is a table of features rather than an image
_MAX_FINAL_SIDE = 8  # stages halve the image until no side is longer than this
_MIN_STAGES = 2  # even an image that needs no halving gets this many convolutions
_MAX_WIDTH_DOUBLINGS = 2  # each stage doubles the channels, up to four times `width`
_CONSTANT_TOLERANCE = 1e-6  # a standard deviation below this fraction of the mean is float32's rounding noise


def mean_and_std(values: torch.Tensor, description: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and the standard deviation of each row. A constant row gets 1, so that dividing by it is safe.

    `description` names the values in the error for NaN or infinity.
    """
    if not values.isfinite().all():
        raise DataError(f"The {description} holds NaN or infinity. `batchloom check` finds the rows.")

    std, mean = torch.std_mean(values, dim=1, correction=0)
    varies = std > _CONSTANT_TOLERANCE * mean.abs()
    return mean, torch.where(varies, std, 1)


class Supervised(OneCycleModel):
    """A CNN for images and an MLP for anything else, which standardizes its own inputs.

    Attributes:
        shape: The shape of one input.
        input_key: The key of the inputs in a batch.
        axes: "HW", "CHW" or "HWC" if the input is an image, and otherwise None.
        net: The layers.
    """

    _warm_up = 0.2

    # Buffers that standardize each channel of an image, or each feature of a vector.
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
        check_sizes(width=width, hidden=hidden)
        _check_non_negative("lr", lr)
        _check_non_negative("weight_decay", weight_decay)
        self.shape = tuple(shape)
        self.input_key = input_key
        self.axes = _image_axes(self.shape)

        # A vector has no sides, and each of its features counts as a channel.
        _, channels, *sides = self._to_network_layout(torch.zeros(1, *shape)).shape
        broadcast_axes = [1] * len(sides)
        self.register_buffer("mean", torch.zeros(channels, *broadcast_axes))
        self.register_buffer("std", torch.ones_like(self.mean))

        if sides:
            body, feature_count = _convolution_stages(channels, sides, width)
        else:
            body = [nn.Linear(channels, hidden), nn.ReLU()]
            feature_count = hidden
        head = [nn.Linear(feature_count, hidden), nn.ReLU(), nn.Linear(hidden, outputs)]
        self.net = nn.Sequential(*body, *head)
        self.net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _measure_inputs(self, inputs: torch.Tensor) -> None:
        """Set the buffers `mean` and `std` from a sample of the training inputs."""
        values_by_channel = self._to_network_layout(inputs).transpose(0, 1).flatten(1)
        mean, std = mean_and_std(values_by_channel, f"input {self.input_key!r}")
        self.mean.copy_(mean.view_as(self.mean))
        self.std.copy_(std.view_as(self.std))

    def _describe_input(self) -> str:
        form = "a vector" if self.axes is None else f"an image ({self.axes})"
        return f"{self.input_key!r} is {form} of {self.shape}"

    def _to_network_layout(self, x: torch.Tensor) -> torch.Tensor:
        """A batch of inputs as floats: NCHW for images, and one flat row a sample for anything else."""
        sample_shape = tuple(x.shape[1:])
        if sample_shape != self.shape:
            raise DataError(f"The input {self.input_key!r} has shape {sample_shape}, not the model's {self.shape}.")

        x = x.to(self.dtype)
        if self.axes is None:
            return x.reshape(len(x), -1)
        if self.axes == "HWC":
            return x.movedim(-1, 1)
        height, width = self.shape[-2:]
        return x.reshape(len(x), -1, height, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """The network's outputs, one row for each input. `x` may have any real dtype, and needs no scaling."""
        standardized = (self._to_network_layout(x) - self.mean) / self.std
        return self.net(standardized)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> torch.Tensor:
        """What `forward` gives for the batch's inputs. The batch needs no labels."""
        return self(batch[self.input_key])


def _check_non_negative(name: str, value: object) -> None:
    if not (isinstance(value, int | float) and value >= 0):
        raise ValueError(f"{name}={value!r} is not valid. Give a number, 0 or more.")


def _image_axes(shape: tuple[int, ...]) -> str | None:
    """The order of the axes if an input of this shape is an image, and otherwise None."""
    if len(shape) not in (2, 3):
        return None

    # Of three axes, the channels are the shorter of the first and the last. In a tie they are the first.
    if len(shape) == 2:
        axes = "HW"
    elif shape[2] < shape[0]:
        axes = "HWC"
    else:
        axes = "CHW"

    height = shape[axes.index("H")]
    width = shape[axes.index("W")]
    return axes if min(height, width) >= _MIN_IMAGE_SIDE else None


def _convolution_stages(channels: int, sides: Sequence[int], width: int) -> tuple[list[nn.Module], int]:
    """The layers that turn an image into a vector, and the length of that vector."""
    layers: list[nn.Module] = []
    rows, columns = sides
    stage = 0
    while stage < _MIN_STAGES or max(rows, columns) > _MAX_FINAL_SIDE:
        out_channels = width * 2 ** min(stage, _MAX_WIDTH_DOUBLINGS)
        layers.append(nn.Conv2d(channels, out_channels, kernel_size=3, padding=1, bias=False))

        # Pooling comes before the norm, which then has a quarter of the work.
        pool_size = (_pool_length(rows), _pool_length(columns))
        if max(pool_size) > 1:
            layers.append(nn.MaxPool2d(pool_size))
        layers.append(nn.BatchNorm2d(out_channels))
        layers.append(nn.ReLU())

        channels = out_channels
        rows //= pool_size[0]
        columns //= pool_size[1]
        stage += 1

    layers.append(nn.Flatten())
    return layers, channels * rows * columns


def _pool_length(side: int) -> int:
    """2 to halve this side of an image, or 1 if half of it would be too short."""
    return 2 if side >= 2 * _MIN_IMAGE_SIDE else 1
