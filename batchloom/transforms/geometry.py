"""Transforms that move pixels. They work on the last two axes of a sample."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from batchloom.errors import check_integer, listed
from batchloom.ranges import Ints
from batchloom.sampling.draws import Draws
from batchloom.transforms.base import Key, Transform
from batchloom.transforms.ops import Crop, Flip, Form, Op, Resample, Transpose

_INTERPOLATIONS = ("nearest", "bilinear", "bicubic")
_ATTEMPTS = 10  # at a box that fits, as in the Inception recipe


def _is_pair(value: Any, kinds: tuple[type, ...]) -> bool:
    return type(value) is list and len(value) == 2 and all(type(item) in kinds and item > 0 for item in value)


@dataclass(eq=False)
class _Sized(Transform):
    size: int | list[int] | tuple[int, int]

    def check(self) -> None:
        if not _is_pair(self.sides, (int,)):
            raise self.invalid("size", "a number of pixels, or [height, width]")

    @property
    def sides(self) -> list[int]:
        return list(self.size) if isinstance(self.size, list | tuple) else [self.size, self.size]

    @property
    def settles_size(self) -> bool:
        return True

    def image_sizes(self, key: Key, form: Form) -> Ints:
        if form.ndim < 2:
            raise self.unfit(key, form, "images are CHW or HW. Put Reshape or DecodeImage before it")
        if len(empty := np.flatnonzero(~form.shapes.all(1))):
            raise self.unfit(key, form, "it is empty", empty[0])
        return form.shapes[:, -2:]

    def room(self, key: Key, form: Form, padding: int = 0) -> Ints:
        """By how much each padded image exceeds the crop."""
        room = self.image_sizes(key, form) + 2 * padding - self.sides
        if len(small := np.flatnonzero((room < 0).any(1))):
            problem = (
                f"the crop of {self.sides[0]} x {self.sides[1]} is larger than the {'padded ' * bool(padding)}image. "
                "Lower `size`, or Resize first; if images are HWC, put Permute(field, [2, 0, 1]) first"
            )
            raise self.unfit(key, form, problem, small[0])
        return room


@dataclass(eq=False)
class CenterCrop(_Sized):
    """Cuts `size` from the middle. An odd margin leaves its extra pixel at the bottom and right."""

    aligned = True

    def plan(self, key: Key, form: Form, draws: Draws) -> list[Op]:
        corners = self.room(key, form) // 2
        return [Crop(form, form.sized(self.sides), corners)]


@dataclass(eq=False)
class RandomCrop(_Sized):
    """Cuts `size` from anywhere in the image with `padding` zeros on each side. A centre crop in evaluation."""

    padding: int = 0

    random = aligned = True

    def check(self) -> None:
        super().check()
        check_integer("RandomCrop's padding", self.padding, least=0)

    def plan(self, key: Key, form: Form, draws: Draws) -> list[Op]:
        room = self.room(key, form, self.padding)
        corners = draws.integers(room + 1, size=(2,)) if draws.training else room // 2
        return [Crop(form, form.sized(self.sides), corners - self.padding)]


@dataclass(eq=False)
class _Resampling(_Sized):
    interpolation: str | dict[Key, str] = "bilinear"

    def check(self) -> None:
        super().check()
        if any(self.interpolation_of(key) not in _INTERPOLATIONS for key in self.fields) or (
            isinstance(self.interpolation, dict) and self.interpolation.keys() - set(self.fields)
        ):
            raise self.invalid("interpolation", f"one of {listed(_INTERPOLATIONS)}, or a mapping of its fields to them")

    def interpolation_of(self, key: Key) -> str:
        return self.interpolation.get(key, "bilinear") if isinstance(self.interpolation, dict) else self.interpolation

    def resample(self, key: Key, form: Form, sizes: Ints | list[int]) -> Resample:
        interpolation = self.interpolation_of(key)
        if interpolation != "nearest" and (form.dtype.is_complex or str(form.dtype) == "torch.bool"):
            raise self.unfit(key, form, f"such values do not blend. Set interpolation={{{key!r}: 'nearest'}}")
        return Resample(form, form.sized(sizes), interpolation)


@dataclass(eq=False)
class Resize(_Resampling):
    """Resizes to `[height, width]`, or so that the shorter side is `size`. It antialiases, and keeps the dtype."""

    @property
    def settles_size(self) -> bool:
        return isinstance(self.size, list)

    def plan(self, key: Key, form: Form, draws: Draws) -> list[Op]:
        sizes = self.image_sizes(key, form)
        scaled = sizes * self.sides[0] // sizes.min(1, keepdims=True)
        return [self.resample(key, form, self.sides if self.settles_size else scaled)]


@dataclass(eq=False)
class RandomResizedCrop(_Resampling):
    """Cuts a random box and resizes it to `size`. In evaluation, the largest centre box of the proportions of `size`.

    Args:
        scale: The least and greatest share of the image's area.
        ratio: The least and greatest width over height.
    """

    _: KW_ONLY
    scale: list[float] | tuple[float, float] = (0.08, 1.0)
    ratio: list[float] | tuple[float, float] = (3 / 4, 4 / 3)

    random = aligned = True

    def check(self) -> None:
        super().check()
        if not (_is_pair(self.scale, (int, float)) and self.scale[0] <= self.scale[1] <= 1):
            raise self.invalid("scale", "[least, greatest], above 0 and up to 1")
        if not (_is_pair(self.ratio, (int, float)) and self.ratio[0] <= self.ratio[1] < math.inf):
            raise self.invalid("ratio", "[least, greatest], above 0")

    def plan(self, key: Key, form: Form, draws: Draws) -> list[Op]:
        sizes = self.image_sizes(key, form)
        if draws.training:
            boxes, corners = self._draw_boxes(sizes, draws)
        else:
            boxes = _largest_boxes(sizes, self.sides[1] / self.sides[0])
            corners = (sizes - boxes) // 2
        crop = Crop(form, form.sized(boxes), corners)
        return [crop, self.resample(key, crop.after, self.sides)]

    def _draw_boxes(self, sizes: Ints, draws: Draws) -> tuple[Ints, Ints]:
        areas = sizes.prod(1, keepdims=True) * draws.uniform(self.scale[0], self.scale[1], (_ATTEMPTS,))
        ratios = np.exp(draws.uniform(math.log(self.ratio[0]), math.log(self.ratio[1]), (_ATTEMPTS,)))
        tried = np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], -1))).astype(np.int64)
        fits = ((tried > 0) & (tried <= sizes[:, None])).all(-1)
        found = fits.any(1, keepdims=True)
        fallback = _largest_boxes(sizes, np.clip(sizes[:, 1] / sizes[:, 0], self.ratio[0], self.ratio[1]))
        boxes = np.where(found, tried[np.arange(len(sizes)), fits.argmax(1)], fallback)
        return boxes, np.where(found, draws.integers(sizes - boxes + 1, size=(2,)), (sizes - boxes) // 2)


def _largest_boxes(sizes: Ints, ratio: float | np.ndarray) -> Ints:
    wanted = np.stack([sizes[:, 1] / ratio, sizes[:, 0] * ratio], 1)
    return np.clip(np.rint(wanted), 1, sizes).astype(np.int64)


@dataclass(eq=False)
class RandomFlip(Transform):
    """Reverses an axis of each sample with probability `p`. Does nothing in evaluation.

    Args:
        axis: By default the last. With a list, each is reversed or not by itself. Counted from the end, an axis is
            the same in fields with and without channels.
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
        return self._repr_without_default("axis")

    @property
    def axes(self) -> list[int]:
        return self.axis if isinstance(self.axis, list) else [self.axis]

    def plan(self, key: Key, form: Form, draws: Draws) -> list[Op]:
        if not form.ndim:
            raise self.unfit(key, form, "a single number has no axis to reverse")
        if not all(-form.ndim <= axis < form.ndim for axis in self.axes):
            raise self.unfit(key, form, f"it has no axis={self.axis}. Leave out the batch axis")
        if not draws.training:
            return []
        return [op for axis in self.axes for op in _flip(form, axis % form.ndim, draws.uniform() < self.p)]


def _flip(form: Form, axis: int, flipped: np.ndarray) -> list[Op]:
    """Back ends reverse the last axis, so any other changes places with it for that."""
    last = form.ndim - 1
    if axis == last:
        return [Flip(form, form, flipped)]
    dims = tuple({axis: last, last: axis}.get(dim, dim) for dim in range(form.ndim))
    swapped = Form(form.shapes[:, dims], form.dtype)
    return [Transpose(form, swapped, dims), Flip(swapped, swapped, flipped), Transpose(swapped, form, dims)]
