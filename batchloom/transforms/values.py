"""Transforms that change values and leave them in their places."""

import dataclasses
import os
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from batchloom.datasets.sources import launch_folder
from batchloom.errors import DataError, check_integer, listed
from batchloom.formats.detection import open_container
from batchloom.reading.engine import read
from batchloom.sampling.draws import Draws
from batchloom.transforms.base import Key, Transform
from batchloom.transforms.ops import Affine, Convert, Form, Op

Statistics = dict[Key, tuple[list[float], list[float]]]  # each field's means and standard deviations

_CAST_TYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")


def _finite_numbers(value: Any) -> np.ndarray | None:
    try:
        numbers = np.asarray(value)
    except (TypeError, ValueError):
        return None
    valid = numbers.dtype.kind in "iuf" and numbers.size and np.isfinite(numbers).all()
    return numbers.astype(np.float64) if valid else None


def _absolute(path: str) -> str:
    return os.path.join(launch_folder(), os.path.expanduser(path))


def _numbers_in(path: str, name: str) -> np.ndarray:
    with open_container(path) as container:
        array = container.array(next(container.walk()) if container.format == "NPY" else name)
        numbers = _finite_numbers(read(array, array.whole, container.store))
    if numbers is None:
        raise DataError(f"{path}: field {name!r} is no mean or deviation: it must hold finite numbers.")
    return numbers


def _affine(form: Form, offset: Any, factor: Any, dtype: torch.dtype | None = None) -> list[Op]:
    """By default floats keep their type, and integers become float32."""
    if dtype is None:
        dtype = form.dtype if form.dtype.is_floating_point or form.dtype.is_complex else torch.float32
    # Wide values, such as timestamps, would lose their differences in float32.
    wide = form.dtype.itemsize > (4 if form.dtype.is_floating_point else 2)
    work = np.float64 if wide else np.float32
    constants = [np.array(value, work, ndmin=form.ndim) for value in (offset, factor)]
    return [Affine(form, form.typed(dtype), *constants)]


def _along(values: np.ndarray, axis: int, ndim: int) -> np.ndarray:
    return values.reshape([-1 if other == axis else 1 for other in range(ndim)])


class Channels(NamedTuple):
    """Where a field's samples have their channels, as its options show."""

    axis: int = 0
    stacked: bool = False  # whether each is an array of its own


@dataclass(eq=False)
class Normalize(Transform):
    """`(x - mean) / std` for each channel, in stored units, as float32.

    Without `mean` and `std` they are measured on the training split, and then found in `statistics`.

    Args:
        mean: A number, one for each channel, or the path of a file that has them: NPY, or else under `mean`.
        std: The same, under `std`.
        axis: The axis of the channels. By default the first, or under `steps` the first of a step; two axes are
            measured as one channel. A field that stacks arrays has them as its channels.
        max_samples: The most samples that are measured. None measures all.
        min_std: The least deviation to divide by, so that the noise of a nearly constant channel is not blown up.
    """

    mean: Any = None
    std: Any = None
    _: KW_ONLY
    axis: int | None = None
    max_samples: int | None = 100_000
    min_std: float = 0.0
    statistics: Statistics = dataclasses.field(default_factory=dict, init=False, repr=False)

    def check(self) -> None:
        check_integer("Normalize's axis", self.axis, least=None, optional=True)
        check_integer("Normalize's max_samples", self.max_samples, optional=True)
        if type(self.min_std) not in (int, float) or not 0 <= self.min_std < np.inf:
            raise self.invalid("min_std", "a number, 0 or more")
        self._read: dict[str, list[float]] = {}
        self._channels: dict[Key, Channels] = getattr(self, "_channels", {})  # a copy shares them until it is told
        if self.mean is None and self.std is None:
            return
        for name in ("mean", "std"):
            given = getattr(self, name)
            if isinstance(given, str) and os.path.splitext(given)[1][1:2].isalpha():
                setattr(self, name, _absolute(given))  # read at first use, since `prepare_data` may yet write it
                continue
            numbers = _finite_numbers(given)
            if numbers is None or numbers.ndim > 1:
                raise self.invalid(name, "a number, or one for each channel; or neither mean nor std, to measure both")
            setattr(self, name, numbers.tolist())
        if not isinstance(self.std, str):
            self._check_std(self.std)

    def __repr__(self) -> str:
        return self._repr_without_default("min_std")

    def _note_channels(self, found: dict[Key, Channels]) -> None:
        """For a loader's own copy. The original learns them too, for `inverse`."""
        self._channels.update(found)
        self._channels = found

    def _axis_of(self, key: Key, ndim: int) -> int:
        if self.axis is not None:
            return self.axis % max(1, ndim)
        return min(self._channels.get(key, Channels()).axis, max(0, ndim - 1))

    def _has_one_channel(self, key: Key, ndim: int, ragged: bool) -> bool:
        """Whether a sample, or a step of it, is a number, a grey image or a waveform."""
        channels = self._channels.get(key, Channels())
        step_ndim = ndim - channels.axis
        return self.axis is None and not channels.stacked and (step_ndim in (0, 2) or (step_ndim == 1 and ragged))

    def _check_std(self, std: Any) -> None:
        if np.min(std) < 0 or max(np.min(std), self.min_std) == 0:
            raise self.invalid("std", "numbers above 0, or set `min_std`")

    def _given(self, name: str) -> Any:
        given = getattr(self, name)
        if not isinstance(given, str):
            return given
        if name not in self._read:
            numbers = _numbers_in(given, name).squeeze()  # they are often stored with axes to broadcast along
            if numbers.ndim > 1:
                raise DataError(f"{given}: {name!r} has shape {numbers.shape}. {self} needs one number a channel.")
            if name == "std":
                self._check_std(numbers)
            self._read[name] = numbers.tolist()
        return self._read[name]

    def _numbers(self, key: Key) -> tuple[np.ndarray, np.ndarray]:
        mean, std = self.statistics[key] if self.mean is None else (self._given("mean"), self._given("std"))
        return np.array(mean, ndmin=1), np.maximum(np.array(std, ndmin=1), self.min_std)

    def inverse(self, tensor: torch.Tensor, field: Key | None = None) -> torch.Tensor:
        """A batch of normalized values, such as predictions, in the units that `field` had before."""
        if field not in self.fields and not (field is None and len(self.fields) == 1):
            raise ValueError(f"{self} cannot invert field={field!r}. Give one of {listed(self.fields)}.")
        key = self.fields[0] if field is None else field
        if self.mean is None and key not in self.statistics:
            raise ValueError(f"{self} has measured nothing yet. Set up its DataModule, or load a checkpoint, first.")
        sample_axes = tensor.ndim - 1
        axis = self._axis_of(key, sample_axes)
        mean, std = self._numbers(key)
        channels = max(len(mean), len(std))
        if channels > 1 and (sample_axes < 1 or tensor.shape[1 + axis] != channels):
            raise ValueError(
                f"{self} has {channels} channels for {key!r}, but the tensor has shape {tuple(tensor.shape)}. "
                f"Give a batch whose samples have them on axis {axis}."
            )
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        factor, offset = (torch.tensor(_along(each, axis, sample_axes), dtype=dtype) for each in (std, mean))
        return tensor.to(dtype) * factor.to(tensor.device) + offset.to(tensor.device)

    def channel_axis(self, key: Key, form: Form) -> int:
        if form.dtype.is_complex:
            raise self.unfit(key, form, "it is for real numbers")
        if self.axis is not None and not -form.ndim <= self.axis < form.ndim:
            raise self.unfit(key, form, f"it has no axis={self.axis}. Leave out the batch axis")
        return self._axis_of(key, form.ndim)

    def plan(self, key: Key, form: Form, draws: Draws) -> list[Op]:
        axis = self.channel_axis(key, form)
        mean, std = self._numbers(key)
        channels = form.shapes[:, axis] if form.ndim else np.ones(1, np.int64)
        for name, values in (("mean", mean), ("std", std)):
            if len(values) > 1 and len(wrong := np.flatnonzero(channels != len(values))):
                problem = (
                    f"`{name}` has {len(values)} values, but axis {axis} has {channels[wrong[0]]} channels. "
                    "Give one value, or one for each channel; if the channels are another axis, set `axis`"
                )
                raise self.unfit(key, form, problem, wrong[0])
        return _affine(form, _along(mean, axis, form.ndim), _along(1 / std, axis, form.ndim), torch.float32)


@dataclass(eq=False)
class Scale(Transform):
    """Multiplies by `factor`. Integers become float32."""

    factor: float

    def check(self) -> None:
        if type(self.factor) not in (int, float) or _finite_numbers(self.factor) is None:
            raise self.invalid("factor", "a number")

    def plan(self, key: Key, form: Form, draws: Draws) -> list[Op]:
        return _affine(form, 0, self.factor)


@dataclass(eq=False)
class SubtractMean(Transform):
    """Subtracts a number, one for each channel, or an array of a sample's shape. Integers become float32.

    Args:
        mean: Those values, or the path of an HDF5, NPZ or NPY file that holds them.
        name: The array in that file.
    """

    mean: Any
    _: KW_ONLY
    name: str = "mean"

    def check(self) -> None:
        self._values: np.ndarray | None = None
        if isinstance(self.mean, str):  # read at first use, since `prepare_data` may yet write it
            self.mean = _absolute(self.mean)
            return
        self._values = _finite_numbers(self.mean)
        if self._values is None:
            raise self.invalid("mean", "finite numbers, or the path of a file")
        self.mean = self._values.tolist() if self._values.ndim < 2 else self._values

    def values(self) -> np.ndarray:
        if self._values is None:
            self._values = _numbers_in(self.mean, self.name)
        return self._values

    def for_axes(self, ndim: int) -> np.ndarray:
        """The mean, shaped to broadcast over a sample of so many axes."""
        mean = self.values()
        while mean.ndim > ndim and mean.shape[0] == 1:  # Caffe stores it as a batch of one
            mean = mean[0]
        if mean.ndim == 1 and ndim:
            mean = _along(mean, 0, ndim)
        return np.array(mean, ndmin=ndim)

    def plan(self, key: Key, form: Form, draws: Draws) -> list[Op]:
        mean = self.for_axes(form.ndim)
        lengths = np.array(mean.shape)
        fits = mean.ndim == form.ndim and ((form.shapes == lengths) | (lengths == 1)).all(1)
        if not np.all(fits):
            problem = (
                f"the mean has shape {self.values().shape}. Give one number, one for each channel, or an array "
                "of a sample's shape; subtract a mean image before cropping"
            )
            raise self.unfit(key, form, problem, int(np.argmin(fits)))
        return _affine(form, mean, 1)


@dataclass(eq=False)
class Cast(Transform):
    """Converts to `dtype`. To integers, it drops the fraction and stops at the ends of the type's range."""

    dtype: Any

    def check(self) -> None:
        if isinstance(self.dtype, np.dtype) or (isinstance(self.dtype, type) and issubclass(self.dtype, np.generic)):
            self.dtype = np.dtype(self.dtype).name
        name = str(self.dtype).removeprefix("torch.")
        name = {"long": "int64", "float": "float32", "double": "float64", "half": "float16"}.get(name, name)
        if name not in _CAST_TYPES:
            raise self.invalid("dtype", f"one of {', '.join(_CAST_TYPES)}")
        self.dtype = name

    def plan(self, key: Key, form: Form, draws: Draws) -> list[Op]:
        if form.dtype.is_complex:
            raise self.unfit(key, form, "its imaginary part would be lost")
        dtype = getattr(torch, self.dtype)
        return [] if dtype == form.dtype else [Convert(form, form.typed(dtype))]
