"""Where the bytes of an array lie, and how they are encoded: all that a read plan is made from."""

import math
from dataclasses import dataclass

import numpy as np

from batchloom.kernel.tables import DecodeStep, codec_of
from batchloom.ranges import Ints


@dataclass(frozen=True, slots=True)
class ChunkIndex:
    """Arrays shaped like the grid of chunks. An unwritten chunk has size 0."""

    offsets: Ints
    sizes: Ints
    skipped: np.ndarray | None  # each chunk's mask of filters that were not applied, if any has one


@dataclass(frozen=True, slots=True)
class ChunkStorage:
    """A grid of chunks. An array that is stored in one piece is a single chunk, at `offset`, with no `index`.

    Element `i` of the array is element `origin + i * step` of the grid. In its decoded chunk it lies `start` bytes,
    plus its place in the chunk times `strides`, from the front.
    """

    tile: tuple[int, ...]  # the shape of a chunk
    strides: tuple[int, ...]
    origin: tuple[int, ...]
    record_bytes: int  # of a stored element; for a column, of its table's
    offset: int = 0
    size: int = 0
    index: ChunkIndex | None = None
    filters: tuple[DecodeStep, ...] = ()  # in the order that the writer applied them
    decoded_bytes: int = 0  # of a chunk with filters
    start: int = 0
    checksum: int = 0  # the CRC of a deflate stream's output
    fill: bytes = b""  # an element of an unwritten chunk
    steps: tuple[int, ...] = ()  # along the first axes; 1 along any others

    def step_along(self, axis: int) -> int:
        return self.steps[axis] if axis < len(self.steps) else 1

    def codec(self, skipped: int = 0) -> int:
        """Bit i of `skipped` says that filter i was not applied."""
        applied = [step for bit, step in enumerate(self.filters) if not skipped >> bit & 1]
        return codec_of(reversed(applied))


def strides_of(shape: tuple[int, ...], element_bytes: int, fortran: bool = False) -> tuple[int, ...]:
    axes = range(len(shape))
    return tuple(element_bytes * math.prod(shape[:axis] if fortran else shape[axis + 1 :]) for axis in axes)


def in_one_piece(shape: tuple[int, ...], element_bytes: int, offset: int, fortran: bool = False) -> ChunkStorage:
    tile = tuple(max(1, length) for length in shape)
    size = math.prod(shape) * element_bytes
    return ChunkStorage(tile, strides_of(tile, element_bytes, fortran), (0,) * len(shape), element_bytes, offset, size)
