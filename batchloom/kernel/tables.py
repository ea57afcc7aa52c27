"""What the kernel is given and what it gives back. Its tables are int64 arrays with the columns named here."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class PlanColumn:
    """The columns of a read plan. Each row, an entry, says which bytes decode to where.

    After these columns come an extent, a source stride and a target stride for each axis of the box that is copied.
    Neighbouring entries with the same chunk share its decoding.
    """

    SOURCE = 0  # the file
    OFFSET = 1
    SIZE = 2
    CODEC = 3  # see `codec_of`; 0 for plain bytes
    DECODED_SIZE = 4
    ELEMENT_SIZE = 5  # for unshuffling
    PARAMETER = 6  # the CRC of a ZIP member, or the elements in a block of an uncompressed bitshuffle
    SOURCE_START = 7  # of the box among the decoded bytes
    TARGET = 8  # the buffer
    TARGET_START = 9
    RUN = 10  # bytes in one element of the box
    AXES = 11


COLUMNS_PER_AXIS = 3
EXTENTS = slice(PlanColumn.AXES, None, COLUMNS_PER_AXIS)
SOURCE_STRIDES = slice(PlanColumn.AXES + 1, None, COLUMNS_PER_AXIS)
TARGET_STRIDES = slice(PlanColumn.AXES + 2, None, COLUMNS_PER_AXIS)
STORED_RANGE = slice(PlanColumn.CODEC)  # the file, offset and size


def plan_width(axes: int) -> int:
    """The columns of a plan whose boxes have so many axes."""
    return PlanColumn.AXES + COLUMNS_PER_AXIS * axes


class SpanColumn:
    """The columns of a table of spans, which is sorted by `FIRST`.

    Rows `FIRST` to `STOP` of a field lie in the array in memory number `SOURCE`, from its row `POSITION`.
    """

    FIRST = 0
    STOP = 1
    SOURCE = 2
    POSITION = 3
    COLUMNS = 4
    ABSENT = -1  # the position of rows that are not loaded


def record_of(columns: type, count: int) -> np.dtype:
    """The first columns of a table's row as a record, whose fields have their names in lower case."""
    names = {number: name.lower() for name, number in vars(columns).items() if name.isupper()}
    return np.dtype([(names[number], np.int64) for number in range(count)])


class DecodeStep(IntEnum):
    """One filter to undo."""

    ZLIB = 1
    SHUFFLE = 2
    FLETCHER32 = 3
    LZF = 4
    DEFLATE = 5
    ZSTD = 6
    LZ4 = 7
    BLOSC = 8
    BLOSC2 = 9
    BITSHUFFLE = 10
    BITSHUFFLE_LZ4 = 11
    BITSHUFFLE_ZSTD = 12
    GZIP = 13
    SIZED_LZ4 = 14
    CRC32C = 15
    # Parts of the steps above, for one block of a chunk.
    LZ4_BLOCK = 16
    BLOSCLZ = 17
    BIT_PLANES = 18


MAX_STEPS = 7  # a byte each, in a signed 64-bit number
CHECKSUM_BYTES = 4
CHECKSUMS = frozenset({DecodeStep.FLETCHER32, DecodeStep.CRC32C})
COMPRESSORS = frozenset(DecodeStep) - {DecodeStep.SHUFFLE, DecodeStep.BITSHUFFLE} - CHECKSUMS


def codec_of(steps: Iterable[DecodeStep]) -> int:
    """The steps in the order that they are to be undone, as one number."""
    return int.from_bytes(bytes(steps), "little")


class OpenFile(Protocol):
    """What the kernel needs of a file that the store has opened."""

    size: int

    def fileno(self) -> int: ...

    def read_into(self, offset: int, out: Bytes) -> None:
        """Fill `out`, or raise `EOFError`."""


Source = OpenFile | Bytes


class LoadTotals(NamedTuple):
    """The work of one load, under the names that `Loader.stats` gives it."""

    bytes_read: int
    bytes_decoded: int
    read_seconds: float
    decode_seconds: float


# Compiled code gives a size where it succeeds, and one of these where it fails.
BAD_STREAM = -1
WRONG_SIZE = -2
BAD_CHECKSUM = -3
BAD_CRC = -4
BAD_PLAN = -5
PYTHON_FAILED = -6  # the workspace has the exception
UNPREPARED = -7  # the workspace lacks room or a step, and says which
NEEDS_BLOSC2 = -8

DAMAGE = {
    BAD_STREAM: "the compressed stream is broken",
    WRONG_SIZE: "it decodes to another size than a chunk's",
    BAD_CHECKSUM: "its checksum does not match",
    BAD_CRC: "its CRC does not match",
    BAD_PLAN: "its place or size is impossible",
    NEEDS_BLOSC2: "unless it uses a plugin or a dictionary of Blosc2, which need `pip install blosc2`",
}


class LoadError(Exception):
    """An entry of a plan failed. `cause` is an `OSError`, an `EOFError`, or words for the damage."""

    def __init__(self, entry: int, cause: Exception | str) -> None:
        super().__init__(entry, cause)
        self.entry = entry
        self.cause = cause
