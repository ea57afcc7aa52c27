"""Transforms that change each value and move none."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from batchloom.errors import DataError, check_choice, check_integer, listed
from batchloom.sampling.draws import Draws
from batchloom.storage.locations import located
from batchloom.storage.urls import Url
from batchloom.transforms.base import Key, Transform, is_channels_last
from batchloom.transforms.ops import Convert, Op, TensorSpec, affine, dtype_name
from batchloom.transforms.statistics.given import (
    Ambiguous,
    Origin,
    absolute,
    laid_over,
    looks_like_path,
    read_numbers,
)

Statistics = dict[Key, tuple[list[Any], list[Any]]]  # each field's means and standard deviations

_CAST_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
_WIDER_THAN_FLOAT32 = (torch.float64, torch.int32, torch.int64, torch.uint32, torch.uint64)
_DTYPE_ALIASES = {"long": "int64", "float": "float32", "double": "float64", "half": "float16"}


class ChannelLayout(NamedTuple):
    """What the dataset's options show of where a field's samples have their channels."""

    leading_axes: tuple[int, ...] = ()  # such as the steps. The other axes make up one step
    cut_axes: tuple[int, ...] = ()  # along which patches run
    stack_axis: int | None = None  # along which each channel is a stored array of its own
    may_be_last: bool = False  # whether an image's channels are looked for at its end too
    origin: Origin | None = None
    moved_axes: tuple[int, ...] = ()  # along which a random transform has moved the values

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
class Centring(Transform):
    """The base of the transforms that take numbers for each channel or pixel, which may lie in a file."""

    describes: str | None = dataclasses.field(default=None, kw_only=True, repr=False)

    def check(self) -> None:
        check_choice(f"{type(self).__name__}'s describes", self.describes, (None, "stored", "sample"))
        self._read_from_files: dict[str, np.ndarray] = {}  # by argument
        self._fitted: dict[Any, tuple[np.ndarray, np.ndarray]] = {}  # offset and factor, by key and kind of sample
        self._data_urls: dict[str, Url] = getattr(self, "_data_urls", {})  # one of each origin. Copies share it
        # A loader's copy shares this dict with the original until `_note_channels`.
        self._channels: dict[Key, ChannelLayout] = getattr(self, "_channels", {})

    def _note_channels(self, layouts: dict[Key, ChannelLayout]) -> None:
        """Tell a loader's copy of the transform where the channels of that loader's fields are."""
        self._channels.update(layouts)  # the original still shares this dict, and needs them for `inverse`
        self._channels = layouts
        self._fitted = {}

    def _layout(self, key: Key) -> ChannelLayout:
        return self._channels.get(key, ChannelLayout())

    def _check_numbers_or_path(self, argument: str, name_option: str, wanted: str) -> None:
        value = getattr(self, argument)
        if looks_like_path(value):
            setattr(self, argument, absolute(value))  # read at first use, since `prepare_data` may yet write it
        elif (numbers := _finite_numbers(value)) is not None:
            setattr(self, argument, numbers.tolist() if numbers.ndim < 2 else numbers)
        else:
            raise self.invalid(argument, wanted)

        name = getattr(self, name_option)
        if not name or not all(isinstance(part, str) for part in (name if isinstance(name, list) else [name])):
            raise self.invalid(name_option, "the name of an array, or a list of them to stack")

    def _given(self, argument: str, name_option: str) -> np.ndarray:
        """The numbers of an argument. A file is read once."""
        value = getattr(self, argument)
        if not isinstance(value, str):
            return np.asarray(value, np.float64)
        if argument not in self._read_from_files:
            self._read_from_files[argument] = read_numbers(
                value, getattr(self, name_option), name_option, self._data_urls
            )
        return self._read_from_files[argument]

    def _laid_over(
        self, key: Key, shape: Sequence[int], argument: str, numbers: np.ndarray, axes: list[int], is_told: bool
    ) -> np.ndarray | None:
        """Only the numbers that are used must be finite."""
        given = getattr(self, argument)
        origin = None if given is None else self._layout(key).origin
        describes = self.describes or ("either" if isinstance(given, str) else "sample")
        try:
            fitted = laid_over(numbers, shape, axes, origin, describes, is_told)
        except Ambiguous as reason:
            raise ValueError(
                f"{self} cannot tell how its `{argument}` of shape {numbers.shape} lies over {key!r}: {reason}."
            ) from None
        if fitted is not None and not np.isfinite(fitted).all():
            raise DataError(
                f"{located(str(given))}: its `{argument}` for {key!r} has NaN or infinity: it must hold finite numbers."
            )
        return fitted

    def _affine(self, key: Key, spec: TensorSpec, dtype: torch.dtype | None = None) -> list[Op]:
        kind = key, spec.dtype, spec.ndim
        fitted = self._fitted.get(kind)
        if fitted is None or not all(_broadcasts_to_samples(numbers, spec).all() for numbers in fitted):
            fitted = self._fitted[kind] = self._offset_and_factor(key, spec)
        return [affine(spec, *fitted, dtype)]

    @abstractmethod
    def _offset_and_factor(self, key: Key, spec: TensorSpec) -> tuple[np.ndarray, np.ndarray]:
        """Both broadcast over each sample, or else the field is refused."""


@dataclass(eq=False)
class Normalize(Centring):
    """Computes `(x - mean) / std` for each channel or pixel, as float32.

    `mean` and `std` are in the units of the values: 0 to 255 for uint8. Without them, both are measured on the
    training split, after the transforms that come before this one.

    Args:
        field: A batch key, or a list of them.
        mean: A number, one for each channel, an array with one for each pixel, or the path or URL of a file that has
            them. Numbers for all that is stored are picked as the field's `select` picks its values.
        std: The standard deviations, given in the same ways.
        axis: The axis of the channels. By default the first that no `window`, `steps` or `patch` runs along, or the
            last of an image that is plainly channels-last. A step of two axes is measured as one channel. A field
            that stacks arrays has them as its channels. With a list, each place along those axes has its own numbers.
        max_samples: The most samples that are measured. None measures all.
        min_std: The least deviation to divide by, so that the noise of a nearly constant channel is not blown up.
        mean_name: The array of the means in their file, or a list of them to stack. An NPY file needs none.
        std_name: The same for the deviations. `stdev` and `stddev` are found too.
        describes: "stored" if the given numbers are for the arrays in the data's files, or "sample" if they are for
            what `select` and `Permute` make of those. A file needs it only if it fits both, with other results.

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
    axis: int | list[int] | None = None
    max_samples: int | None = 100_000
    min_std: float = 0.0
    mean_name: str | list[str] = dataclasses.field(default="mean", repr=False)
    std_name: str | list[str] = dataclasses.field(default="std", repr=False)
    statistics: Statistics = dataclasses.field(default_factory=dict, init=False, repr=False)

    def check(self) -> None:
        super().check()
        for axis in self.axes:
            check_integer("Normalize's axis", axis, least=None)
        check_integer("Normalize's max_samples", self.max_samples, optional=True)
        if type(self.min_std) not in (int, float) or not 0 <= self.min_std < np.inf:
            raise self.invalid("min_std", "a number, 0 or more")
        self._dtypes: dict[Key, torch.dtype] = getattr(self, "_dtypes", {})  # of the fields. Copies share it

        if self.mean is None and self.std is None:
            return
        wanted = "a number, one for each channel or pixel, or a file; or neither mean nor std, to measure both"
        self._check_numbers_or_path("mean", "mean_name", wanted)
        self._check_numbers_or_path("std", "std_name", wanted)
        if not isinstance(self.std, str):
            self._check_std(self.std)

    @property
    def axes(self) -> list[int]:
        """The axes in `axis`, as a list even if there is one or none."""
        return self.axis if isinstance(self.axis, list) else [] if self.axis is None else [self.axis]

    def _check_std(self, std: Any) -> None:
        least = np.min(std)
        if least < 0 or max(least, self.min_std) == 0:
            if isinstance(self.std, str):
                raise ValueError(f"{located(self.std)}: {self} cannot divide by its `std` of {least}. Set `min_std`.")
            raise self.invalid("std", "numbers above 0, or set `min_std`")

    def plan(self, key: Key, spec: TensorSpec, draws: Draws) -> list[Op]:
        ops = self._affine(key, spec, torch.float32)
        self._dtypes[key] = spec.dtype
        return ops

    def _offset_and_factor(self, key: Key, spec: TensorSpec) -> tuple[np.ndarray, np.ndarray]:
        self._check_field(key, spec)
        fitted = []
        for argument in ("mean", "std"):
            numbers = self._numbers_for(key, spec.shape(), argument)
            fits = _broadcasts_to_samples(numbers, spec)
            if numbers is None or not fits.all():
                sample = int(fits.argmin())
                raise self.unfit(key, spec, self._mismatch(key, spec.shape(sample), argument), sample)
            moved = [axis for axis in self._layout(key).moved_axes if -spec.ndim <= axis < spec.ndim]
            if self.mean is not None and numbers.squeeze().ndim > 1 and any(numbers.shape[axis] > 1 for axis in moved):
                problem = f"`{argument}` is for each pixel, and they have moved. Put it before random crops and flips"
                raise self.unfit(key, spec, problem)
            fitted.append(numbers)

        mean, std = fitted
        self._check_units(key, spec, mean, std)
        return mean, 1 / std

    def _mismatch(self, key: Key, shape: Sequence[int], argument: str) -> str:
        numbers = self._numbers(key, argument)
        if numbers.squeeze().ndim > 1:
            return (
                f"`{argument}` has shape {numbers.shape}. Give one value for each channel, or an array of the shape "
                "of a sample or a stored step; put it before crops and resizes"
            )
        axis = self._axes_of(key, shape)[0]
        return (
            f"`{argument}` has {numbers.size} values, but axis {axis} has {shape[axis] if shape else 1} channels. "
            "Give one value, or one for each channel; if the channels are another axis, set `axis`"
        )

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
        if self.describes == "stored" and key not in self._channels:
            raise ValueError(f"{self} does not know the `select` of {key!r} yet. Make a loader with it first.")

        shape = tensor.shape[1:]
        mean, std = (self._numbers_for(key, shape, argument) for argument in ("mean", "std"))
        if mean is None or std is None:
            channels = max(self._numbers(key, argument).size for argument in ("mean", "std"))
            raise ValueError(
                f"{self} has {channels} channels for {key!r}, but the tensor has shape {tuple(tensor.shape)}. "
                f"Give a batch whose samples have them on axis {', '.join(map(str, self._axes_of(key, shape)))}."
            )

        needs_float64 = self._dtypes.get(key) in _WIDER_THAN_FLOAT32 and not tensor.is_mps
        dtype = torch.promote_types(tensor.dtype, torch.float64 if needs_float64 else torch.float32)
        factor = torch.tensor(std.copy(), dtype=dtype, device=tensor.device)
        offset = torch.tensor(mean.copy(), dtype=dtype, device=tensor.device)
        return tensor.to(dtype) * factor + offset

    def _check_field(self, key: Key, spec: TensorSpec) -> None:
        if spec.dtype.is_complex:
            raise self.unfit(key, spec, "it is for real numbers")
        if not all(-spec.ndim <= axis < spec.ndim for axis in self.axes):
            raise self.unfit(key, spec, f"it has no axis={self.axis}. Leave out the batch axis")

    def _axes_of(self, key: Key, shape: Sequence[int]) -> list[int]:
        given = sorted({axis % max(1, len(shape)) for axis in self.axes})
        return given or [self._layout(key).axis(shape, measured=self.mean is None)]

    def _measured_axes(self, key: Key, spec: TensorSpec, ragged: bool) -> list[int]:
        """The axes of a sample along which each place is measured apart."""
        self._check_field(key, spec)
        if self.axis is not None:
            return self._axes_of(key, spec.shape()) if self.axes else []
        axis = self._layout(key).measured_axis(spec.shape(), ragged)
        return [] if axis is None else [axis]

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

    def _numbers(self, key: Key, argument: str) -> np.ndarray:
        """`mean` or `std` for a field, as measured or given."""
        if self.mean is None:
            return np.array(self.statistics[key][argument == "std"])
        return self._given(argument, f"{argument}_name")

    def _numbers_for(self, key: Key, shape: Sequence[int], argument: str) -> np.ndarray | None:
        """The same with the axes of a sample, and with `min_std` applied. None if they do not fit it."""
        axes = self._axes_of(key, shape)
        numbers = self._laid_over(key, shape, argument, self._numbers(key, argument), axes, bool(self.axes))
        if numbers is None or argument == "mean":
            return numbers
        self._check_std(numbers)
        return np.asarray(np.maximum(numbers, self.min_std))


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
class SubtractMean(Centring):
    """Subtracts a mean from each sample. Integers become float32, and floats keep their type.

    Args:
        field: A batch key, or a list of them.
        mean: A number, one for each channel on the first axis, or an array of a sample's shape. It may also be the
            path or URL of a file that holds them. They follow `select` as those of `Normalize` do.
        name: The array in that file. An NPY file needs none.
        describes: "stored" or "sample", as for `Normalize`.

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
        super().check()
        if isinstance(self.mean, str):
            self.mean = absolute(self.mean)
        self._check_numbers_or_path("mean", "name", "finite numbers, or the path of a file")

    def values(self) -> np.ndarray:
        """The mean as float64, in the shape that it was given in. A file is read at the first call."""
        return self._given("mean", "name")

    def for_samples(self, key: Key, shape: Sequence[int]) -> np.ndarray | None:
        """The mean with the axes of a field's sample, or None if it does not fit that."""
        mean = self.values()
        axes = [0] if mean.ndim == 1 else list(range(len(shape)))
        return self._laid_over(key, shape, "mean", mean, axes, is_told=False)

    def plan(self, key: Key, spec: TensorSpec, draws: Draws) -> list[Op]:
        return self._affine(key, spec)

    def _offset_and_factor(self, key: Key, spec: TensorSpec) -> tuple[np.ndarray, np.ndarray]:
        mean = self.for_samples(key, spec.shape())
        fits = _broadcasts_to_samples(mean, spec)
        if mean is None or not fits.all():
            problem = (
                f"the mean has shape {self.values().shape}. Give one number, one for each channel, or an array "
                "of a sample's shape; subtract a mean image before cropping"
            )
            raise self.unfit(key, spec, problem, int(fits.argmin()))
        return mean, np.ones([1] * spec.ndim)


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


def _broadcasts_to_samples(array: np.ndarray | None, spec: TensorSpec) -> np.ndarray:
    """For each distinct shape, whether `array` has as many axes, each of the same length or of length 1."""
    if array is None or array.ndim != spec.ndim:
        return np.zeros(len(spec), bool)
    lengths = np.array(array.shape)
    return ((spec.distinct_shapes == lengths) | (lengths == 1)).all(axis=1)
