"""A request's values while they still lie in the cache, so that transforms can read them there without a copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchloom.buffers import Buffers
from batchloom.kernel.program import Program, Stage, addresses_of
from batchloom.kernel.values import convert
from batchloom.ranges import Ints


@dataclass(frozen=True, eq=False)
class StoredRows:
    """It stands for an array with a sample on each index of its first axis, and holds only while its job is built.

    Attributes:
        addresses: Of each sample, which is one run of stored values.
        unpacking: The stages that turn those into values of `dtype`, if they are not that already.
        owners: What keeps their memory alive.
    """

    addresses: Ints
    shape: tuple[int, ...]
    dtype: np.dtype
    unpacking: Sequence[Stage]
    owners: Any

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, buffers: Buffers | None = None) -> np.ndarray:
        """The values as a new array."""
        out = (buffers or np).empty(self.shape, self.dtype)
        program = Program()
        program.add(self.unpacking or convert(self.dtype.name, self.dtype.name), math.prod(self.shape[1:]))
        program.run(self.addresses, addresses_of(out))
        return out
