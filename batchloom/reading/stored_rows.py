"""A request's values while they still lie in the cache, so that transforms can read them there without a copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchloom.buffers import Buffers
from batchloom.formats.dtypes import native
from batchloom.kernel.program import Program, Stage, addresses_of
from batchloom.kernel.values import convert, to_native
from batchloom.ranges import Ints, range_of
from batchloom.reading.field import Request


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

    @staticmethod
    def of(request: Request, addresses: Ints, unpacking: Sequence[Stage], owners: Any) -> "StoredRows":
        """A sample for each run of a request."""
        steps = () if request.length is None else (request.length,)
        shape = (len(addresses), *steps, *request.field.held_shape)
        return StoredRows(addresses, shape, request.field.dtype, unpacking, owners)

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


def unpacking_of(request: Request) -> list[Stage] | None:
    """The stages from a request's runs as they are held to its values. None if that is not work for the kernel."""
    field = request.field
    held = field.held_dtype
    if held.kind not in "biufc" or native(held) != field.read_dtype or not request.starts.size:
        return None
    if held.kind == "c" and not held.isnative:
        return None
    if not field.conversion.changes_values:
        return to_native(held)
    first_parts = range_of(field.edges, request.starts.reshape(-1))
    last_parts = range_of(field.edges, request.stops.reshape(-1) - 1)
    stages = field.conversion.stages(first_parts, last_parts)
    return None if stages is None else to_native(held) + stages
