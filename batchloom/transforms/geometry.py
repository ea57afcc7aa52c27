"""Transforms that move pixels. Crops and resizes work on the last two axes of a sample."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch

from batchloom.errors import check_integer, listed
from batchloom.ranges import Ints
from batchloom.sampling.draws import Draws
from batchloom.transforms.base import Key, Transform, names_classes
from batchloom.transforms.ops import Crop, Flip, Op, Resample, TensorSpec, Transpose

_INTERPOLATIONS = ("nearest", "bilinear", "bicubic")
_BOX_ATTEMPTS = 10  # random boxes that are tried until one fits the image, as in the Inception recipe


def _is_positive_pair(value: Any, types: tuple[type, ...]) -> bool:
    if type(value) is not list or len(value) != 2:
        return False
    return all(type(number) in types and number > 0 for number in value)


@dataclass(eq=False)
class _SizedTransform(Transform):
    """The base of the crops and resizes, which all take a `size`."""

    size: int | list[int] | tuple[int, int]

    def check(self) -> None:
        if not _is_positive_pair(self.sides, (int,)):
            raise self.invalid("size", "a number of pixels, or [height, width]")

    @property
    def sides(self) -> list[int]:
        """The height and width in `size`. A single number stands for both."""
        return list(self.size) if isinstance(self.size, list | tuple) else [self.size, self.size]

    @property
    def settles_size(self) -> bool:
        return True

    def image_sizes(self, key: Key, spec: TensorSpec) -> Ints:
        """The height and width of each sample. It refuses samples that are empty or are no images."""
        if spec.ndim < 2:
            raise self.unfit(key, spec, "images are CHW or HW. Put Reshape or DecodeImage before it")
        if not spec.distinct_shapes.all():
            raise self.unfit(key, spec, "it is empty", int(spec.distinct_shapes.all(axis=1).argmin()))
        return spec.image_sizes

    def room(self, key: Key, spec: TensorSpec, padding: int = 0) -> Ints:
        """By how many rows and columns each padded image exceeds the crop, in one row if all are alike.

        It refuses images that are smaller.
        """
        room = self.image_sizes(key, spec)[: len(spec.distinct_shapes)] + 2 * padding - self.sides
        if room.min() < 0:
            height, width = self.sides
            image = "padded image" if padding else "image"
            problem = (
                f"the crop of {height} x {width} is larger than the {image}. "
                "Lower `size`, or Resize first; if images are HWC, put Permute(field, [2, 0, 1]) first"
            )
            raise self.unfit(key, spec, problem, int((room < 0).any(axis=1).argmax()))
        if padding:
            self.check_channels_first(key, spec)  # their channels would fit the crop once they are padded
        return room

    def centred(self, spec: TensorSpec, room: Ints) -> Ints:
        """The corner of a box in the middle of each image."""
        return np.full((len(spec), 2), room // 2)


@dataclass(eq=False)
class CenterCrop(_SizedTransform):
    """Cuts a box from the middle of each image. An odd margin leaves its extra pixel at the bottom and right.

    Args:
        field: A batch key, or a list of them whose images have the same height and width.
        size: `[height, width]`, or one number for a square. No image may be smaller.

    Example:
        >>> import numpy as np
        >>> from batchloom import Loader, NPZDataset
        >>> from batchloom.transforms import CenterCrop
        >>> np.savez("images.npz", x=np.arange(16).reshape(1, 4, 4))
        >>> loader = Loader(NPZDataset("images.npz"), transform=CenterCrop("x", 2))
        >>> next(iter(loader))["x"].tolist()
        [[[5, 6], [9, 10]]]
    """

    aligned = True

    def plan(self, key: Key, spec: TensorSpec, draws: Draws) -> list[Op]:
        corners = self.centred(spec, self.room(key, spec))
        return [Crop(spec, spec.with_image_sizes(self.sides), corners)]


@dataclass(eq=False)
class RandomCrop(_SizedTransform):
    """Cuts a box from a random place in each image. In evaluation it cuts the middle.

    Args:
        field: A batch key, or a list of them whose images have the same height and width. They get the same box.
        size: `[height, width]`, or one number for a square. No padded image may be smaller.
        padding: The rows and columns of zeros that are first added on each side.

    Example:
        >>> import numpy as np
        >>> from batchloom import Loader, NPZDataset
        >>> from batchloom.transforms import RandomCrop
        >>> np.savez("images.npz", x=np.ones((4, 3, 32, 32), np.uint8))
        >>> loader = Loader(NPZDataset("images.npz"), transform=RandomCrop("x", 28, padding=4))
        >>> next(iter(loader))["x"].shape
        torch.Size([4, 3, 28, 28])
    """

    padding: int = 0

    random = True
    aligned = True

    def check(self) -> None:
        super().check()
        check_integer("RandomCrop's padding", self.padding, least=0)

    def plan(self, key: Key, spec: TensorSpec, draws: Draws) -> list[Op]:
        room = self.room(key, spec, self.padding)
        corners_in_padded = draws.integers(room + 1, size=(2,)) if draws.training else self.centred(spec, room)
        return [Crop(spec, spec.with_image_sizes(self.sides), corners_in_padded - self.padding, self.padding)]


@dataclass(eq=False)
class _ResamplingTransform(_SizedTransform):
    """The base of the transforms that resize, which all take an `interpolation`."""

    interpolation: str | dict[Key, str] | None = None

    _class_fields = ()  # a loader sets it on its own copy: the fields that were decoded as class numbers

    def check(self) -> None:
        super().check()
        all_known = all(self._given_interpolation(key) in (None, *_INTERPOLATIONS) for key in self.fields)
        named_fields = set(self.interpolation) if isinstance(self.interpolation, dict) else set()
        if not all_known or not named_fields.issubset(self.fields):
            raise self.invalid("interpolation", f"one of {listed(_INTERPOLATIONS)}, or a mapping of its fields to them")

    def _given_interpolation(self, key: Key) -> str | None:
        return self.interpolation.get(key) if isinstance(self.interpolation, dict) else self.interpolation

    def _default_interpolation(self, key: Key, spec: TensorSpec) -> str:
        """A mean of two class numbers is no class."""
        holds_integers = not (spec.dtype.is_floating_point or spec.dtype.is_complex)
        holds_classes = key in self._class_fields or (holds_integers and names_classes(key))
        return "nearest" if holds_classes and not self._old_defaults else "bilinear"

    def resample(self, key: Key, spec: TensorSpec, sizes: Ints | list[int]) -> Resample:
        """The operation that resizes a field to `sizes`. It refuses to blend booleans and complex numbers."""
        interpolation = self._given_interpolation(key) or self._default_interpolation(key, spec)
        if interpolation != "nearest" and (spec.dtype.is_complex or spec.dtype == torch.bool):
            raise self.unfit(key, spec, f"such values do not blend. Set interpolation={{{key!r}: 'nearest'}}")
        return Resample(spec, spec.with_image_sizes(sizes), interpolation)


@dataclass(eq=False)
class Resize(_ResamplingTransform):
    """Resizes each image. It antialiases, and keeps the dtype.

    Args:
        field: A batch key, or a list of them.
        size: `[height, width]`, or one number for the shorter side, which keeps the proportions.
        interpolation: "bilinear", "bicubic" or "nearest", or a mapping of some fields to them. By default "nearest" for
            class numbers: a field that was decoded with `mode="P"`, or integers named like `mask`, `label` or `seg`.
            Else "bilinear".

    Example:
        >>> import numpy as np
        >>> from batchloom import Loader, NPZDataset
        >>> from batchloom.transforms import Resize
        >>> np.savez("images.npz", x=np.ones((4, 3, 20, 30), np.uint8))
        >>> loader = Loader(NPZDataset("images.npz"), transform=Resize("x", 10))
        >>> next(iter(loader))["x"].shape
        torch.Size([4, 3, 10, 15])
    """

    @property
    def settles_size(self) -> bool:
        return isinstance(self.size, list)

    def plan(self, key: Key, spec: TensorSpec, draws: Draws) -> list[Op]:
        self.check_channels_first(key, spec)
        sizes = self.image_sizes(key, spec)
        if self.settles_size:
            return [self.resample(key, spec, self.sides)]
        shorter_sides = sizes.min(axis=1, keepdims=True)
        return [self.resample(key, spec, sizes * self.sides[0] // shorter_sides)]


@dataclass(eq=False)
class RandomResizedCrop(_ResamplingTransform):
    """Cuts a box of random area and proportions from each image, and resizes it.

    In evaluation it cuts the largest centre box that has the proportions of `size`.

    Args:
        field: A batch key, or a list of them whose images have the same height and width. They get the same box.
        size: `[height, width]` of the result, or one number for a square.
        interpolation: "bilinear", "bicubic" or "nearest", or a mapping of some fields to them. By default "nearest" for
            class numbers: a field that was decoded with `mode="P"`, or integers named like `mask`, `label` or `seg`.
            Else "bilinear".
        scale: The least and greatest share of the image's area that the box covers.
        ratio: The least and greatest width over height of the box.

    Example:
        >>> import numpy as np
        >>> from batchloom import Loader, NPZDataset
        >>> from batchloom.transforms import RandomResizedCrop
        >>> np.savez("pairs.npz", image=np.ones((4, 3, 40, 50), np.uint8), mask=np.ones((4, 40, 50), bool))
        >>> crop = RandomResizedCrop(["image", "mask"], 16, interpolation={"mask": "nearest"})
        >>> batch = next(iter(Loader(NPZDataset("pairs.npz"), transform=crop)))
        >>> batch["image"].shape, batch["mask"].shape
        (torch.Size([4, 3, 16, 16]), torch.Size([4, 16, 16]))
    """

    _: KW_ONLY
    scale: list[float] | tuple[float, float] = (0.08, 1.0)
    ratio: list[float] | tuple[float, float] = (3 / 4, 4 / 3)

    random = True
    aligned = True

    def check(self) -> None:
        super().check()
        if not (_is_positive_pair(self.scale, (int, float)) and self.scale[0] <= self.scale[1] <= 1):
            raise self.invalid("scale", "[least, greatest], above 0 and up to 1")
        if not (_is_positive_pair(self.ratio, (int, float)) and self.ratio[0] <= self.ratio[1] < math.inf):
            raise self.invalid("ratio", "[least, greatest], above 0")

    def plan(self, key: Key, spec: TensorSpec, draws: Draws) -> list[Op]:
        self.check_channels_first(key, spec)
        sizes = self.image_sizes(key, spec)
        if draws.training:
            box_sizes, corners = self._draw_boxes(sizes, draws)
        else:
            height, width = self.sides
            box_sizes = _largest_box_sizes(sizes, ratio=width / height)
            corners = (sizes - box_sizes) // 2
        crop = Crop(spec, spec.with_image_sizes(box_sizes), corners)
        return [crop, self.resample(key, crop.after, self.sides)]

    def _draw_boxes(self, sizes: Ints, draws: Draws) -> tuple[Ints, Ints]:
        """The size and the corner of a box in each image: the first attempt that fits, or else a centre box."""
        attempts = self._draw_attempts(sizes, draws)
        fits = np.all((attempts > 0) & (attempts <= sizes[:, None]), axis=-1)
        any_fits = fits.any(axis=1, keepdims=True)
        first_fitting = attempts[np.arange(len(sizes)), fits.argmax(axis=1)]

        heights, widths = sizes.T
        nearest_allowed_ratios = np.clip(widths / heights, self.ratio[0], self.ratio[1])
        box_sizes = np.where(any_fits, first_fitting, _largest_box_sizes(sizes, nearest_allowed_ratios))

        room = sizes - box_sizes
        random_corners = draws.integers(room + 1, size=(2,))
        return box_sizes, np.where(any_fits, random_corners, room // 2)

    def _draw_attempts(self, sizes: Ints, draws: Draws) -> Ints:
        """Random heights and widths of boxes, in an array of shape (samples, attempts, 2)."""
        shares = draws.uniform(self.scale[0], self.scale[1], size=(_BOX_ATTEMPTS,))
        log_ratios = draws.uniform(math.log(self.ratio[0]), math.log(self.ratio[1]), size=(_BOX_ATTEMPTS,))
        areas = sizes.prod(axis=1, keepdims=True) * shares
        ratios = np.exp(log_ratios)

        heights = np.sqrt(areas / ratios)
        widths = np.sqrt(areas * ratios)
        return np.rint(np.stack([heights, widths], axis=-1)).astype(np.int64)


def _largest_box_sizes(sizes: Ints, ratio: float | np.ndarray) -> Ints:
    """The height and width of the largest box in each image whose width over height is `ratio`."""
    heights, widths = sizes.T
    unbounded = np.stack([widths / ratio, heights * ratio], axis=1)
    return np.clip(np.rint(unbounded), 1, sizes).astype(np.int64)


@dataclass(eq=False)
class RandomFlip(Transform):
    """Reverses an axis of each sample at random. It does nothing in evaluation.

    Args:
        field: A batch key, or a list of them. They are flipped alike.
        p: The probability of a flip.
        axis: By default the last. With a list, each is reversed or not by itself. Counted from the end, an axis is
            the same in fields with and without channels.

    Example:
        >>> import numpy as np
        >>> from batchloom import Loader, NPZDataset
        >>> from batchloom.transforms import RandomFlip
        >>> np.savez("rows.npz", x=[[1, 2, 3]])
        >>> loader = Loader(NPZDataset("rows.npz"), transform=RandomFlip("x", p=1), training=True)
        >>> next(iter(loader))["x"].tolist()
        [[3, 2, 1]]
    """

    p: float = 0.5
    axis: int | list[int] = -1

    random = True

    def check(self) -> None:
        if type(self.p) not in (int, float) or not 0 <= self.p <= 1:
            raise self.invalid("p", "a probability from 0 to 1")
        if not self.axes or any(type(axis) is not int for axis in self.axes):
            raise self.invalid("axis", "an axis of a sample, without the batch axis, or a list of them")

    def __repr__(self) -> str:
        axis = "" if self.axis == -1 else f", axis={self.axis!r}"
        return f"{type(self).__name__}(field={self.field!r}, p={self.p!r}{axis})"

    @property
    def axes(self) -> list[int]:
        """The axes in `axis`, as a list even if there is one."""
        return self.axis if isinstance(self.axis, list) else [self.axis]

    def plan(self, key: Key, spec: TensorSpec, draws: Draws) -> list[Op]:
        if not spec.ndim:
            raise self.unfit(key, spec, "a single number has no axis to reverse")
        if not all(-spec.ndim <= axis < spec.ndim for axis in self.axes):
            raise self.unfit(key, spec, f"it has no axis={self.axis}. Leave out the batch axis")
        if self.axis == -1:
            self.check_channels_first(key, spec)
        if not draws.training:
            return []

        ops = []
        for axis in self.axes:
            flipped = draws.uniform() < self.p
            ops += _flip_ops(spec, axis % spec.ndim, flipped)
        return ops


def _flip_ops(spec: TensorSpec, axis: int, flipped: np.ndarray) -> list[Op]:
    """`Flip` reverses only the last axis. Any other is swapped with the last, and swapped back afterwards."""
    last = spec.ndim - 1
    if axis == last:
        return [Flip(spec, spec, flipped)]

    order = list(range(spec.ndim))
    order[axis] = last
    order[last] = axis
    dims = tuple(order)
    swapped = spec.permuted(dims)
    return [Transpose(spec, swapped, dims), Flip(swapped, swapped, flipped), Transpose(swapped, spec, dims)]
