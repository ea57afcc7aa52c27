"""Transforms that rearrange a sample's axes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchloom.sampling.draws import Draws
from batchloom.transforms.base import Key, Transform
from batchloom.transforms.ops import Op, TensorSpec, Transpose, View

_INFERRED = -1  # the length that `Reshape` works out from the others


@dataclass(eq=False)
class Permute(Transform):
    """Reorders the axes of each sample.

    Args:
        field: A batch key, or a list of them.
        dims: Each axis of a sample once, in the new order. `[2, 0, 1]` turns HWC into CHW.

    Example:
        >>> import numpy as np
        >>> from batchloom import Loader, NPZDataset
        >>> from batchloom.transforms import Permute
        >>> np.savez("images.npz", x=np.zeros((4, 32, 24, 3), np.uint8))
        >>> loader = Loader(NPZDataset("images.npz"), transform=Permute("x", [2, 0, 1]))
        >>> next(iter(loader))["x"].shape
        torch.Size([4, 3, 32, 24])
    """

    dims: list[int] | tuple[int, ...]

    def check(self) -> None:
        if not _is_permutation(self.dims):
            raise self.invalid("dims", "each axis of a sample once, without the batch axis, like [2, 0, 1]")

    def plan(self, key: Key, spec: TensorSpec, draws: Draws) -> list[Op]:
        if spec.ndim != len(self.dims):
            raise self.unfit(key, spec, f"dims={self.dims} is for {len(self.dims)} axes. Leave out the batch axis")
        dims = tuple(dim % spec.ndim for dim in self.dims)
        return [Transpose(spec, spec.permuted(dims), dims)]


def _is_permutation(dims: Any) -> bool:
    """Whether `dims` is a list that names each axis once, counted from either end."""
    if type(dims) is not list or not dims:
        return False
    ndim = len(dims)
    if not all(type(dim) is int and -ndim <= dim < ndim for dim in dims):
        return False
    return len({dim % ndim for dim in dims}) == ndim


@dataclass(eq=False)
class Reshape(Transform):
    """Gives each sample another shape, with its values in the same order.

    Args:
        field: A batch key, or a list of them.
        shape: The shape of one sample. One length may be -1, which stands for what is left. `[]` makes a single number.

    Example:
        >>> import numpy as np
        >>> from batchloom import Loader, NPZDataset
        >>> from batchloom.transforms import Reshape
        >>> np.savez("flat.npz", x=np.zeros((4, 784), np.uint8))
        >>> loader = Loader(NPZDataset("flat.npz"), transform=Reshape("x", [1, 28, -1]))
        >>> next(iter(loader))["x"].shape
        torch.Size([4, 1, 28, 28])
    """

    shape: int | list[int] | tuple[int, ...]

    @property
    def lengths(self) -> list[int]:
        """The lengths in `shape`, as a list even if there is one."""
        return list(self.shape) if isinstance(self.shape, list | tuple) else [self.shape]

    @property
    def settles_size(self) -> bool:
        return _INFERRED not in self.lengths

    def check(self) -> None:
        are_lengths = all(type(length) is int and (length > 0 or length == _INFERRED) for length in self.lengths)
        if not are_lengths or self.lengths.count(_INFERRED) > 1:
            raise self.invalid("shape", "the lengths of one sample's axes, of which one may be -1")

    def plan(self, key: Key, spec: TensorSpec, draws: Draws) -> list[Op]:
        value_counts = spec.distinct_shapes.prod(axis=1)
        lengths = np.array(self.lengths, np.int64)
        inferred = value_counts[:, None] // abs(math.prod(self.lengths))
        shapes = np.where(lengths == _INFERRED, inferred, lengths)

        mismatched = np.flatnonzero(shapes.prod(axis=1) != value_counts)
        if len(mismatched):
            sample = mismatched[0]
            problem = f"its {value_counts[sample]} values do not make shape={self.shape}. Leave out the batch axis"
            raise self.unfit(key, spec, problem, sample)
        after = TensorSpec.of(len(spec), shapes[0], spec.dtype) if spec.uniform else TensorSpec(shapes, spec.dtype)
        return [View(spec, after)]
