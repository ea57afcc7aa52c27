"""Transforms that change each value and move none."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from batchloom.config_values import launch_path
from batchloom.errors import DataError, check_integer, listed
from batchloom.reading.engine import open_container, read
from batchloom.sampling.draws import Draws
from batchloom.transforms.base import Key, Transform, is_channels_last
from batchloom.transforms.ops import Convert, Op, TensorSpec, affine, dtype_name

Statistics = dict[Key, tuple[list[float], list[float]]]  # each field's means and standard deviations

_CAST_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
_WIDER_THAN_FLOAT32 = (torch.float64, torch.int32, torch.int64, torch.uint32, torch.uint64)
_DTYPE_ALIASES = {"long": "int64", "float": "float32", "double": "float64", "half": "float16"}


class ChannelLayout(NamedTuple):
    """What the dataset's options show of where a field's samples have their channels."""

    leading_axes: tuple[int, ...] = ()  # such as the steps. The other axes make up one step
    cut_axes: tuple[int, ...] = ()  # along which patches run
    stack_axis: int | None = None  # along which each channel is a stored array of its own
    may_be_last: bool = False  # whether an image's channels are looked for at its end too

    def axis(self, shape: Sequence[int], measured: bool) -> int:
        """The axis of a stack, or else the first of a step that no patch runs along."""
        if self.stack_axis is not None:
            return min(self.stack_axis, max(0, len(shape) - 1))
        step_axes = self._step_axes(shape)
        if measured and self.may_be_last and len(step_axes) == 3 and is_channels_last([shape[at] for at in step_axes]):
            return step_axes[-1]
        uncut = [axis for axis in step_axes if axis not in self.cut_axes]
        return next(iter(uncut + step_axes), max(0, len(shape) - 1))

    def measured_axis(self, shape: Sequence[int], ragged: bool) -> int | None:
        """None if a step is measured whole: it is a number, a waveform, a grey image or a grey patch."""
        step_axes = self._step_axes(shape)
        is_waveform = len(step_axes) == 1 and ragged
        is_grey = len(step_axes) == 2 or set(step_axes).issubset(self.cut_axes)
        return None if self.stack_axis is None and (is_waveform or is_grey) else self.axis(shape, measured=True)

    def _step_axes(self, shape: Sequence[int]) -> list[int]:
        return [axis for axis in range(len(shape)) if axis not in self.leading_axes]


@dataclass(eq=False)
class Normalize(Transform):
    """Computes `(x - mean) / std` for each channel, as float32.

    `mean` and `std` are in the units of the values: 0 to 255 for uint8. Without them, both are measured on the
    training split, after the transforms that come before this one.

    Args:
        field: A batch key, or a list of them.
        mean: A number, one for each channel, or the path of a file that has them. An HDF5 or NPZ file has them in the
            array `mean`, and an NPY file as its only array.
        std: The standard deviations, given in the same ways. An HDF5 or NPZ file has them in the array `std`.
        axis: The axis of the channels. By default the first that no `window`, `steps` or `patch` runs along, or the
            last of an image that is plainly channels-last. A step of two axes is measured as one channel. A field
            that stacks arrays has them as its channels.
        max_samples: The most samples that are measured. None measures all.
        min_std: The least deviation to divide by, so that the noise of a nearly constant channel is not blown up.

    Attributes:
        statistics: For each field, the lists of the means and the standard deviations, once they are measured.

    Example:
        >>> import numpy as np
        >>> from batchloom import Loader, NPZDataset
        >>> from batchloom.transforms import Normalize
        >>> np.savez("table.npz", x=[[0.0, 10.0], [2.0, 30.0]])
        >>> normalize = Normalize("x")
        >>> batch = next(iter(Loader(NPZDataset("table.npz"), transform=normalize, shuffle=False)))
        >>> batch["x"].tolist()
        [[-1.0, -1.0], [1.0, 1.0]]
        >>> normalize.statistics["x"]
        ([1.0, 20.0], [1.0, 10.0])
        >>> normalize.inverse(batch["x"]).tolist()
        [[0.0, 10.0], [2.0, 30.0]]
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

        self._read_from_files: dict[str, list[float]] = {}  # under "mean" and "std"
        # A loader's copy shares this dict with the original until `_note_channels`.
        self._channels: dict[Key, ChannelLayout] = getattr(self, "_channels", {})
        self._dtypes: dict[Key, torch.dtype] = getattr(self, "_dtypes", {})  # of the fields, and always shared

        if self.mean is None and self.std is None:
            return
        self.mean = self._checked_numbers_or_path("mean")
        self.std = self._checked_numbers_or_path("std")
        if not isinstance(self.std, str):
            self._check_std(self.std)

    def _checked_numbers_or_path(self, argument: str) -> Any:
        value = getattr(self, argument)
        if _looks_like_path(value):
            return str(launch_path(value))  # read at first use, since `prepare_data` may yet write it
        numbers = _finite_numbers(value)
        if numbers is None or numbers.ndim > 1:
            raise self.invalid(argument, "a number, or one for each channel; or neither mean nor std, to measure both")
        return numbers.tolist()

    def _check_std(self, std: Any) -> None:
        least = np.min(std)
        if least < 0 or max(least, self.min_std) == 0:
            raise self.invalid("std", "numbers above 0, or set `min_std`")

    def plan(self, key: Key, spec: TensorSpec, draws: Draws) -> list[Op]:
        axis = self.channel_axis(key, spec)
        mean, std = self._mean_and_std(key)
        self._check_units(key, spec, mean, std)
        self._dtypes[key] = spec.dtype

        channel_counts = spec.distinct_shapes[:, axis] if spec.ndim else np.ones(1, np.int64)
        for argument, numbers in (("mean", mean), ("std", std)):
            if len(numbers) == 1:
                continue
            mismatched = np.flatnonzero(channel_counts != len(numbers))
            if len(mismatched):
                sample = mismatched[0]
                problem = (
                    f"`{argument}` has {len(numbers)} values, but axis {axis} has {channel_counts[sample]} channels. "
                    "Give one value, or one for each channel; if the channels are another axis, set `axis`"
                )
                raise self.unfit(key, spec, problem, sample)

        offset = _along_axis(mean, axis, spec.ndim)
        factor = _along_axis(1 / std, axis, spec.ndim)
        return [affine(spec, offset, factor, dtype=torch.float32)]

    def inverse(self, tensor: torch.Tensor, field: Key | None = None) -> torch.Tensor:
        """Take normalized values, such as predictions, back to the units that the field had before.

        Args:
            tensor: A batch whose samples have their channels where the field has them.
            field: The field whose numbers to use. It may be left out if the transform has only one.

        Returns:
            `tensor * std + mean` on the tensor's device, as float32, or as float64 where either needs that.

        Raises:
            ValueError: If the field is not one of this transform's, nothing is measured yet, or the tensor has another
                number of channels.
        """
        key = self.fields[0] if field is None and len(self.fields) == 1 else field
        if key is None or key not in self.fields:
            raise ValueError(f"{self} cannot invert field={field!r}. Give one of {listed(self.fields)}.")
        if self.mean is None and key not in self.statistics:
            raise ValueError(f"{self} has measured nothing yet. Set up its DataModule, or load a checkpoint, first.")

        sample_ndim = tensor.ndim - 1
        axis = self._axis_of(key, tensor.shape[1:])
        mean, std = self._mean_and_std(key)
        channels = max(len(mean), len(std))
        if channels > 1 and (sample_ndim < 1 or tensor.shape[1 + axis] != channels):
            raise ValueError(
                f"{self} has {channels} channels for {key!r}, but the tensor has shape {tuple(tensor.shape)}. "
                f"Give a batch whose samples have them on axis {axis}."
            )

        needs_float64 = self._dtypes.get(key) in _WIDER_THAN_FLOAT32 and not tensor.is_mps
        dtype = torch.promote_types(tensor.dtype, torch.float64 if needs_float64 else torch.float32)
        factor = torch.tensor(_along_axis(std, axis, sample_ndim), dtype=dtype, device=tensor.device)
        offset = torch.tensor(_along_axis(mean, axis, sample_ndim), dtype=dtype, device=tensor.device)
        return tensor.to(dtype) * factor + offset

    def channel_axis(self, key: Key, spec: TensorSpec) -> int:
        """The axis of a sample that holds a field's channels. It refuses complex values and an axis out of range."""
        if spec.dtype.is_complex:
            raise self.unfit(key, spec, "it is for real numbers")
        if self.axis is not None and not -spec.ndim <= self.axis < spec.ndim:
            raise self.unfit(key, spec, f"it has no axis={self.axis}. Leave out the batch axis")
        return self._axis_of(key, spec.shape())

    def _axis_of(self, key: Key, shape: Sequence[int]) -> int:
        if self.axis is not None:
            return self.axis % max(1, len(shape))
        return self._channels.get(key, ChannelLayout()).axis(shape, measured=self.mean is None)

    def _measured_axis(self, key: Key, spec: TensorSpec, ragged: bool) -> int | None:
        """The axis of a sample that has its channels, or None if all its values are measured together."""
        axis = self.channel_axis(key, spec)
        if self.axis is not None:
            return axis
        return self._channels.get(key, ChannelLayout()).measured_axis(spec.shape(), ragged)

    def _check_units(self, key: Key, spec: TensorSpec, mean: np.ndarray, std: np.ndarray) -> None:
        """Published means and deviations are mostly for pixels from 0 to 1."""
        are_fractions = self.mean is not None and std.max() < 1 and 0 <= mean.min() <= mean.max() <= 1
        if are_fractions and spec.dtype in (torch.uint8, torch.uint16) and not self._old_defaults:
            top = torch.iinfo(spec.dtype).max
            problem = (
                f"`mean` and `std` are for values from 0 to 1, and these go up to {top}. Put Scale({key!r}, 1 / {top}) "
                f"before it, or Cast({key!r}, 'float32') if the values are that small"
            )
            raise self.unfit(key, spec, problem)

    def _note_channels(self, layouts: dict[Key, ChannelLayout]) -> None:
        """Tell a loader's copy of the transform where the channels of that loader's fields are."""
        self._channels.update(layouts)  # the original still shares this dict, and needs them for `inverse`
        self._channels = layouts

    def _mean_and_std(self, key: Key) -> tuple[np.ndarray, np.ndarray]:
        """The numbers for a field, whether measured or given, with `min_std` applied."""
        if self.mean is None:
            mean, std = self.statistics[key]
        else:
            mean = self._numbers_of("mean")
            std = self._numbers_of("std")
        return np.array(mean, ndmin=1), np.maximum(np.array(std, ndmin=1), self.min_std)

    def _numbers_of(self, argument: str) -> Any:
        """The value of `mean` or `std`. If that is a path, the numbers in the file, which is read once."""
        value = getattr(self, argument)
        if not isinstance(value, str):
            return value
        if argument not in self._read_from_files:
            numbers = _read_numbers(value, argument).squeeze()  # they are often stored with axes to broadcast along
            if numbers.ndim > 1:
                raise DataError(f"{value}: {argument!r} has shape {numbers.shape}. {self} needs one number a channel.")
            if argument == "std":
                self._check_std(numbers)
            self._read_from_files[argument] = numbers.tolist()
        return self._read_from_files[argument]


@dataclass(eq=False)
class Scale(Transform):
    """Multiplies each value by a number. Integers become float32, and floats keep their type.

    Args:
        field: A batch key, or a list of them.
        factor: The number, such as `1 / 255`.

    Example:
        >>> import numpy as np
        >>> from batchloom import Loader, NPZDataset
        >>> from batchloom.transforms import Scale
        >>> np.savez("rows.npz", x=np.array([[0, 64, 128]], np.uint8))
        >>> loader = Loader(NPZDataset("rows.npz"), transform=Scale("x", 1 / 256))
        >>> next(iter(loader))["x"].tolist()
        [[0.0, 0.25, 0.5]]
    """

    factor: float

    def check(self) -> None:
        if type(self.factor) not in (int, float) or _finite_numbers(self.factor) is None:
            raise self.invalid("factor", "a number")

    def plan(self, key: Key, spec: TensorSpec, draws: Draws) -> list[Op]:
        return [affine(spec, offset=0, factor=self.factor)]


@dataclass(eq=False)
class SubtractMean(Transform):
    """Subtracts a mean from each sample. Integers become float32, and floats keep their type.

    Args:
        field: A batch key, or a list of them.
        mean: A number, one for each channel on the first axis, or an array of a sample's shape. It may also be the
            path of an HDF5, NPZ or NPY file that holds them.
        name: The array in that HDF5 or NPZ file.

    Example:
        >>> import numpy as np
        >>> from batchloom import Loader, NPZDataset
        >>> from batchloom.transforms import SubtractMean
        >>> np.savez("rows.npz", x=[[[10, 11], [20, 22]]])
        >>> loader = Loader(NPZDataset("rows.npz"), transform=SubtractMean("x", [10, 20]))
        >>> next(iter(loader))["x"].tolist()
        [[[0.0, 1.0], [0.0, 2.0]]]
    """

    mean: Any
    _: KW_ONLY
    name: str = "mean"

    def check(self) -> None:
        self._values: np.ndarray | None = None
        if isinstance(self.mean, str):
            self.mean = str(launch_path(self.mean))  # read at first use, since `prepare_data` may yet write it
            return
        self._values = _finite_numbers(self.mean)
        if self._values is None:
            raise self.invalid("mean", "finite numbers, or the path of a file")
        self.mean = self._values.tolist() if self._values.ndim < 2 else self._values

    def values(self) -> np.ndarray:
        """The mean as float64, in the shape that it was given in. A file is read at the first call."""
        if self._values is None:
            self._values = _read_numbers(self.mean, self.name)
        return self._values

    def for_axes(self, ndim: int) -> np.ndarray:
        """The mean, shaped to broadcast over a sample of `ndim` axes."""
        mean = self.values()
        while mean.ndim > ndim and mean.shape[0] == 1:  # Caffe stores it as a batch of one
            mean = mean[0]
        if mean.ndim == 1 and ndim:
            mean = _along_axis(mean, 0, ndim)
        return np.array(mean, ndmin=ndim)

    def plan(self, key: Key, spec: TensorSpec, draws: Draws) -> list[Op]:
        mean = self.for_axes(spec.ndim)
        fits = _broadcasts_to_samples(mean, spec)
        if not fits.all():
            problem = (
                f"the mean has shape {self.values().shape}. Give one number, one for each channel, or an array "
                "of a sample's shape; subtract a mean image before cropping"
            )
            raise self.unfit(key, spec, problem, int(fits.argmin()))
        return [affine(spec, offset=mean, factor=1)]


@dataclass(eq=False)
class Cast(Transform):
    """Converts to another dtype. To integers, it drops the fraction and stops at the ends of the type's range.

    Args:
        field: A batch key, or a list of them.
        dtype: A torch or NumPy dtype, or its name: bool, uint8, int8, int16, int32, int64, float16, bfloat16, float32
            or float64. torch's aliases, such as "long", work too.

    Example:
        >>> import numpy as np
        >>> from batchloom import Loader, NPZDataset
        >>> from batchloom.transforms import Cast
        >>> np.savez("rows.npz", x=[[-3.0, 1.9, 300.0]])
        >>> loader = Loader(NPZDataset("rows.npz"), transform=Cast("x", "uint8"))
        >>> next(iter(loader))["x"].tolist()
        [[0, 1, 255]]
    """

    dtype: Any

    def check(self) -> None:
        is_numpy_scalar_type = isinstance(self.dtype, type) and issubclass(self.dtype, np.generic)
        if is_numpy_scalar_type or isinstance(self.dtype, np.dtype):
            self.dtype = np.dtype(self.dtype).name

        name = dtype_name(self.dtype)
        name = _DTYPE_ALIASES.get(name, name)
        if name not in _CAST_DTYPES:
            raise self.invalid("dtype", f"one of {', '.join(_CAST_DTYPES)}")
        self.dtype = name

    def plan(self, key: Key, spec: TensorSpec, draws: Draws) -> list[Op]:
        if spec.dtype.is_complex:
            raise self.unfit(key, spec, "its imaginary part would be lost")
        dtype = getattr(torch, self.dtype)
        if dtype == spec.dtype:
            return []
        return [Convert(spec, spec.with_dtype(dtype))]


def _finite_numbers(value: Any) -> np.ndarray | None:
    """The value as a float64 array, or None unless it is one or more finite real numbers."""
    try:
        numbers = np.asarray(value)
    except (TypeError, ValueError):
        return None
    if numbers.dtype.kind not in "iuf" or not numbers.size or not np.isfinite(numbers).all():
        return None
    return numbers.astype(np.float64)


def _looks_like_path(value: Any) -> bool:
    """Whether it is a string whose suffix starts with a letter: "mean.npy", but not a quoted "0.5"."""
    if not isinstance(value, str):
        return False
    suffix = os.path.splitext(value)[1].removeprefix(".")
    return suffix[:1].isalpha()


def _read_numbers(path: str, name: str) -> np.ndarray:
    """The array `name` of an HDF5 or NPZ file, or the only array of an NPY file, as float64."""
    with open_container(path) as container:
        array_name = next(container.walk()) if container.format == "NPY" else name
        array = container.array(array_name)
        numbers = _finite_numbers(read(array, array.whole, container.store))
    if numbers is None:
        raise DataError(f"{path}: field {name!r} is no mean or deviation: it must hold finite numbers.")
    return numbers


def _along_axis(vector: np.ndarray, axis: int, ndim: int) -> np.ndarray:
    """Reshape a vector to lie along `axis` of a sample of `ndim` axes, and to broadcast over the others."""
    return vector.reshape([-1 if other == axis else 1 for other in range(ndim)])


def _broadcasts_to_samples(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """For each distinct shape, whether `array` has as many axes, each of the same length or of length 1."""
    if array.ndim != spec.ndim:
        return np.zeros(len(spec), bool)
    lengths = np.array(array.shape)
    return ((spec.distinct_shapes == lengths) | (lengths == 1)).all(axis=1)
