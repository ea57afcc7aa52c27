"""The few operations that transforms are made of. They hold all that was drawn, so back ends draw nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from batchloom.ranges import Ints


@dataclass(frozen=True)
class Form:
    """What one field of a batch is like between two operations."""

    shapes: Ints  # a row for each sample
    dtype: torch.dtype

    def __len__(self) -> int:
        return len(self.shapes)

    @property
    def ndim(self) -> int:
        return self.shapes.shape[1]

    @property
    def uniform(self) -> bool:
        return bool((self.shapes == self.shapes[:1]).all())

    def shape(self, sample: int = 0) -> tuple[int, ...]:
        return tuple(self.shapes[sample].tolist())

    def sized(self, sizes: Ints | list[int]) -> "Form":
        """With other heights and widths."""
        shapes = self.shapes.copy()
        shapes[:, -2:] = sizes
        return Form(shapes, self.dtype)

    def typed(self, dtype: torch.dtype) -> "Form":
        return Form(self.shapes, dtype)


@dataclass(frozen=True, eq=False)
class Op:
    before: Form
    after: Form


@dataclass(frozen=True, eq=False)
class Decode(Op):
    """Encoded bytes to CHW, after any leading axes."""

    mode: str
    files: Sequence[Sequence[bytes | None]]  # of each sample, in C order; None is a black image
    plain: list[list[bool]]  # for each image, whether all decoders agree on how it becomes `mode`


@dataclass(frozen=True, eq=False)
class Crop(Op):
    """Cuts the last two axes. What lies outside the image is zero."""

    corners: Ints  # top and left, for each sample

    @property
    def margin(self) -> int:
        """How far any crop reaches beyond its image."""
        beyond = self.corners + self.after.shapes[:, -2:] - self.before.shapes[:, -2:]
        return int(max(0, -self.corners.min(), beyond.max()))


@dataclass(frozen=True, eq=False)
class Flip(Op):
    flipped: np.ndarray  # for each sample, whether its last axis is reversed


@dataclass(frozen=True, eq=False)
class Resample(Op):
    interpolation: str


@dataclass(frozen=True, eq=False)
class Affine(Op):
    """`(x - offset) * factor`, in the type of these two. They have as many axes as a sample."""

    offset: np.ndarray
    factor: np.ndarray


@dataclass(frozen=True, eq=False)
class Convert(Op):
    """To integers, it drops the fraction and stops at the ends of the type's range."""


@dataclass(frozen=True, eq=False)
class Transpose(Op):
    dims: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class View(Op):
    """The same values in another shape."""
