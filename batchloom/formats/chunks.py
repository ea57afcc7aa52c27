"""Where the bytes of an array lie, and how they are encoded: all that a read plan is made from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batchloom.kernel.tables import DecodeStep, Source, codec_of
from batchloom.ranges import Ints, ceil_div
from batchloom.storage.files import File
from batchloom.storage.store import Store


@dataclass(frozen=True, slots=True)
class ChunkIndex:
    """Where each chunk lies: its file, offset and size. The arrays have the shape of the grid of chunks."""

    offsets: Ints
    sizes: Ints  # as stored; 0 for a chunk that was never written
    skipped: np.ndarray | None  # bit i is set where filter i was not applied; None if no chunk skips any
    files: Sequence[File] = ()  # empty if all chunks lie in the array's own file
    file_of: Ints | None = None  # otherwise, the number of each chunk's file among those

    @property
    def grid(self) -> tuple[int, ...]:
        return self.sizes.shape


class ChunkCount(NamedTuple):
    total: int
    looked_at: int
    absent: int  # of those looked at, as are the bytes
    stored_bytes: int


class FoundChunks(NamedTuple):
    """Chunk `chosen[i]` of those asked for is `sizes[i]` bytes at `offsets[i]` of `sources[source_of[i]]`.

    Size 0 means that it is absent.
    """

    chosen: Ints
    sources: Sequence[File] | Sequence[Source]
    source_of: Ints
    offsets: Ints
    sizes: Ints


class DamagedChunk(Exception):
    def __init__(self, number: int, cause: object) -> None:
        super().__init__(number, cause)
        self.number = number
        self.cause = cause


class KeyedChunks(ABC):
    """Stands for a `ChunkIndex` where chunks are found by name, and only when they are read. They count in C order."""

    grid: tuple[int, ...]
    are_read_whole: bool  # whether each is a file of its own, so that reading neighbours together saves nothing

    @abstractmethod
    def find(self, numbers: Ints, store: Store) -> Iterator[FoundChunks]:
        """All of these chunks, a few megabytes at a time. Raises `DamagedChunk`. Safe from any thread."""

    @abstractmethod
    def name(self, number: int) -> str:
        """What an error calls a chunk."""


@dataclass(slots=True)  # never changed, but a frozen one takes five times as long to make
class ChunkStorage:
    """An array's bytes as a grid of chunks. An array that is stored in one piece is a single chunk.

    A view shares the grid of its stored array. Along each axis, element `i` of the array is element
    `origin + i * step` of the grid. In a decoded chunk, the element at position `p` begins at byte
    `start + sum(p * strides)`.
    """

    tile: tuple[int, ...]  # the shape of a chunk
    strides: tuple[int, ...]  # in bytes, within a decoded chunk
    origin: tuple[int, ...]
    record_bytes: int  # the size of a stored element; for a column, that of its table's
    offset: int = 0  # where a single chunk lies in the file,
    size: int = 0  # and its stored size
    index: ChunkIndex | KeyedChunks | None = None  # the same for each of several chunks
    filters: tuple[DecodeStep, ...] = ()  # in the order that the writer applied them
    decoded_bytes: int = 0  # the size of a chunk once its filters are undone; 0 if it has none
    start: int = 0
    parameter: int = 0  # for the filters: see `PlanColumn.PARAMETER`
    fill: bytes = b""  # the element that an unwritten chunk is full of
    steps: tuple[int, ...] = ()  # along the first axes; 1 along any others

    def at(self, offset: int, index: ChunkIndex | None) -> "ChunkStorage":
        """The same grid, with its bytes in another place. It is several times as fast as `replace`."""
        return ChunkStorage(
            self.tile, self.strides, self.origin, self.record_bytes, offset, self.size, index,
            self.filters, self.decoded_bytes, self.start, self.parameter, self.fill, self.steps,
        )  # fmt: skip

    def step_along(self, axis: int) -> int:
        return self.steps[axis] if axis < len(self.steps) else 1

    def codec(self, skipped: int = 0) -> int:
        """The kernel's code for decoding a chunk. Bit i of `skipped` says that filter i was not applied to it."""
        applied = [step for bit, step in enumerate(self.filters) if not skipped & (1 << bit)]
        return codec_of(reversed(applied))


def grid_shape(shape: tuple[int, ...], chunks: tuple[int, ...]) -> tuple[int, ...]:
    """How many chunks there are along each axis. The last one may reach past the array's edge."""
    return tuple(ceil_div(length, chunk_length) for length, chunk_length in zip(shape, chunks, strict=True))


def strides_of(shape: tuple[int, ...], element_bytes: int, fortran: bool = False) -> tuple[int, ...]:
    """The strides, in bytes, of a contiguous array."""
    strides = []
    for axis in range(len(shape)):
        faster_axes = shape[:axis] if fortran else shape[axis + 1 :]
        strides.append(element_bytes * math.prod(faster_axes))
    return tuple(strides)


def in_one_piece(shape: tuple[int, ...], element_bytes: int, offset: int, fortran: bool = False) -> ChunkStorage:
    """The storage of an uncompressed array that is one run of bytes from `offset` on."""
    tile = tuple(max(1, length) for length in shape)
    return ChunkStorage(
        tile=tile,
        strides=strides_of(tile, element_bytes, fortran),
        origin=(0,) * len(shape),
        record_bytes=element_bytes,
        offset=offset,
        size=math.prod(shape) * element_bytes,
    )
