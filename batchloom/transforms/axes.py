"""Transforms that rearrange a sample's axes."""

import math
from dataclasses import dataclass

import numpy as np

from batchloom.sampling.draws import Draws
from batchloom.transforms.base import Key, Transform
from batchloom.transforms.ops import Form, Op, Transpose, View


@dataclass(eq=False)
class Permute(Transform):
    """Reorders the axes of each sample: `[2, 0, 1]` turns HWC into CHW."""

    dims: list[int] | tuple[int, ...]

    def check(self) -> None:
        dims = self.dims
        whole = type(dims) is list and dims and all(type(d) is int and -len(dims) <= d < len(dims) for d in dims)
        if not whole or len({dim % len(dims) for dim in dims}) < len(dims):
            raise self.invalid("dims", "each axis of a sample once, without the batch axis, like [2, 0, 1]")

    def plan(self, key: Key, form: Form, draws: Draws) -> list[Op]:
        if form.ndim != len(self.dims):
            raise self.unfit(key, form, f"dims={self.dims} is for {len(self.dims)} axes. Leave out the batch axis")
        dims = tuple(dim % form.ndim for dim in self.dims)
        return [Transpose(form, Form(form.shapes[:, dims], form.dtype), dims)]


@dataclass(eq=False)
class Reshape(Transform):
    """Gives each sample this shape. One length may be -1, and `[]` makes a single number."""

    shape: int | list[int] | tuple[int, ...]

    @property
    def lengths(self) -> list[int]:
        return list(self.shape) if isinstance(self.shape, list | tuple) else [self.shape]

    def check(self) -> None:
        if not all(type(n) is int and (n > 0 or n == -1) for n in self.lengths) or self.lengths.count(-1) > 1:
            raise self.invalid("shape", "the lengths of one sample's axes, of which one may be -1")

    @property
    def settles_size(self) -> bool:
        return -1 not in self.lengths

    def plan(self, key: Key, form: Form, draws: Draws) -> list[Op]:
        counts, lengths = form.shapes.prod(1), np.array(self.lengths, np.int64)
        shapes = np.where(lengths == -1, counts[:, None] // abs(math.prod(self.lengths)), lengths)
        if len(wrong := np.flatnonzero(shapes.prod(1) != counts)):
            problem = f"its {counts[wrong[0]]} values do not make shape={self.shape}. Leave out the batch axis"
            raise self.unfit(key, form, problem, wrong[0])
        return [View(form, Form(shapes, form.dtype))]
