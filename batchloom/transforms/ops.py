"""The operations that transforms are made of. Each holds all that was drawn for it, so back ends draw nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike

from batchloom.kernel.program import Numbers
from batchloom.ranges import Ints

ImageBytes = bytes | None  # an image file, or None for a step that is only padding
Frame = tuple[int, ImageBytes, bool]  # its sample, its file, and whether all decoders give the same pixels for that


def dtype_name(dtype: object) -> str:
    """The name of a dtype without its "torch." prefix."""
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class TensorSpec:
    """The dtype of one field of a batch, and the shape of each of its samples. Its length is the number of samples."""

    shapes: Ints  # a row for each sample
    dtype: torch.dtype

    @staticmethod
    def of(count: int, shape: Sequence[int], dtype: torch.dtype) -> "TensorSpec":
        """For samples of one shape. They share one row of `shapes`, so that planning costs the same for any number."""
        row = np.array(shape, np.int64)
        return TensorSpec(np.ndarray((count, len(row)), np.int64, row, strides=(0, row.itemsize)), dtype)

    def __len__(self) -> int:
        return len(self.shapes)

    @property
    def ndim(self) -> int:
        """The number of axes of a sample."""
        return self.shapes.shape[1]

    @cached_property
    def uniform(self) -> bool:
        """Whether all samples have one shape."""
        return not self.shapes.strides[0] or bool((self.shapes == self.shapes[:1]).all())

    @property
    def distinct_shapes(self) -> Ints:
        """`shapes`, or only its first row where all are alike."""
        return self.shapes[:1] if self.uniform else self.shapes

    @property
    def lengths(self) -> list[Numbers]:
        """The length of each axis."""
        return list(self.shape() if self.uniform else self.shapes.T)

    @property
    def value_counts(self) -> Numbers:
        return math.prod(self.lengths)

    @property
    def image_sizes(self) -> Ints:
        """The height and width of each sample, which are its last two axes."""
        return self.shapes[:, -2:]

    def shape(self, sample: int = 0) -> tuple[int, ...]:
        return tuple(self.shapes[sample].tolist())

    def with_image_sizes(self, sizes: Ints | list[int]) -> "TensorSpec":
        """A copy with one height and width for all samples, or with a row of them for each."""
        if self.uniform and isinstance(sizes, list):
            return TensorSpec.of(len(self), [*self.shape()[:-2], *sizes], self.dtype)
        shapes = self.shapes.copy()
        shapes[:, -2:] = sizes
        return TensorSpec(shapes, self.dtype)

    def with_dtype(self, dtype: torch.dtype) -> "TensorSpec":
        return TensorSpec(self.shapes, dtype)

    def permuted(self, dims: tuple[int, ...]) -> "TensorSpec":
        if self.uniform:
            return TensorSpec.of(len(self), self.shapes[0, dims].tolist(), self.dtype)
        return TensorSpec(self.shapes[:, dims], self.dtype)


@dataclass(frozen=True, eq=False)
class Op:
    """One operation on all samples of a field, with the specs of its input and its output."""

    before: TensorSpec
    after: TensorSpec


@dataclass(frozen=True, eq=False)
class Decode(Op):
    """Decodes image files to CHW, and keeps any leading axes. Padding becomes a black image."""

    mode: str
    frames: Sequence[Frame]  # of all samples, in C order
    orients: bool = False  # whether images are turned as their EXIF data says


@dataclass(frozen=True, eq=False)
class Crop(Op):
    """Cuts a box from the last two axes. What lies outside the image is zero."""

    corners: Ints  # top and left, for each sample
    margin: int = 0  # the farthest that a box may reach beyond an edge of its image


@dataclass(frozen=True, eq=False)
class Flip(Op):
    """Reverses the last axis of some samples."""

    flipped: np.ndarray  # a bool for each sample


@dataclass(frozen=True, eq=False)
class Resample(Op):
    """Resizes the last two axes. Every interpolation but "nearest" antialiases."""

    interpolation: str


@dataclass(frozen=True, eq=False)
class Affine(Op):
    """Computes `(x - offset) * factor` in the dtype of those two arrays, which have as many axes as a sample."""

    offset: np.ndarray
    factor: np.ndarray


@dataclass(frozen=True, eq=False)
class Convert(Op):
    """Changes the dtype. To integers, it drops the fraction and stops at the ends of the type's range."""


@dataclass(frozen=True, eq=False)
class Transpose(Op):
    """Reorders the axes of each sample."""

    dims: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class View(Op):
    """Gives the same values another shape."""


def affine(spec: TensorSpec, offset: ArrayLike, factor: ArrayLike, dtype: torch.dtype | None = None) -> Affine:
    """The operation `(x - offset) * factor`. Without `dtype`, floats keep their type and integers become float32."""
    if dtype is None:
        keeps_dtype = spec.dtype.is_floating_point or spec.dtype.is_complex
        dtype = spec.dtype if keeps_dtype else torch.float32

    # Wide values, such as timestamps, would lose their differences in float32.
    widest_exact = torch.float32 if spec.dtype.is_floating_point else torch.int16
    compute_dtype = np.float64 if spec.dtype.itemsize > widest_exact.itemsize else np.float32
    return Affine(
        spec,
        spec.with_dtype(dtype),
        offset=np.array(offset, compute_dtype, ndmin=spec.ndim),
        factor=np.array(factor, compute_dtype, ndmin=spec.ndim),
    )
