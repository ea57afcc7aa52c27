"""Which fields can be read in parts of their chunks, and what a cache sets aside to read them so."""

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from batchloom.formats.array import Array
from batchloom.formats.chunks import ChunkStorage
from batchloom.formats.sparse import SparseRows
from batchloom.kernel.tables import DecodeStep
from batchloom.ranges import Ints, ceil_div, range_of
from batchloom.reading.inflated import LONG_STREAM_BYTES
from batchloom.sampling.streams import DECODER_BYTES, decoder_room, is_affordable, point_count
from batchloom.sizes import KIB, MIB
from batchloom.storage.inflating import LAYERS
from batchloom.storage.seek_points import SeekPlan

if TYPE_CHECKING:
    from batchloom.reading.field import Field

# The order depends on these two, so they may not change.
_LEAST_STRIPE_BYTES = 64 * KIB  # a shorter one is no larger than a block
_LEAST_CHUNK_BYTES = 16 * MIB  # of one among several: smaller ones shuffle well under the default limit

MOST_UNPLANNED_DECODERS = 256  # for which a store has cursors without a `SeekPlan`

_PIECES_IN_MEMORY = 256  # a thread holds about five at a time
_LEAST_PIECE_BYTES = 128 * KIB
_MOST_PIECE_BYTES = 4 * MIB
_CURSORS_FOR_A_LANE = 1.5  # its own, and some that it has left behind
_MOST_CURSORS_SHARE = 0.75  # of the decoders


class FieldStreams:
    """The long deflated streams among a field's chunks. They are looked for when first asked about."""

    def __init__(self, field: "Field") -> None:
        self._field = field

    @cached_property
    def decoders_by_part(self) -> Ints:
        return self._field.parts.column(decoders_of)

    @property
    def decoders(self) -> int:
        """How many it takes to read on from one row. 0 if no chunk can be read in parts."""
        return int(self.decoders_by_part.max()) if self._field.encoded else 0

    @property
    def edges(self) -> Ints:
        return self._field.segments

    @cached_property
    def grain(self) -> Ints:
        """The field's own, but 1 in each segment that can be read from any row."""
        field = self._field
        parts = range_of(field.edges[:-1], field.segments[:-1])
        return np.where(self.decoders_by_part[parts] > 0, 1, field.grain)

    @property
    def row_bytes(self) -> int:
        return self._field.held_row_bytes

    def fit(self, limit: int) -> bool:
        """Whether the limit holds the decoders, and beside them the rows that must still be decoded together."""
        return is_affordable(self, limit) and int(self.grain.max()) * self.row_bytes <= limit // 2

    def seek_rows(self, limit: int) -> float:
        """About how many rows are decoded in vain, to get to any one."""
        between_points = len(self._field) / point_count(limit, self.decoders)
        return min(between_points, int(self._field.grain.max())) / 2

    def arrays(self) -> Iterator["_StreamedArray"]:
        """The stored arrays that have streams."""
        field = self._field
        for part in np.flatnonzero(self.decoders_by_part).tolist():
            rows = int(field.edges[part + 1] - field.edges[part])
            for array, axes in _stored_arrays(*field.parts[part]):
                storage = array.storage
                assert storage is not None
                nbytes = storage.decoded_bytes * _chunk_count(storage)
                yield _StreamedArray(array.base.key, nbytes, nbytes / (rows * decoders_of(array, axes)))


class _StreamedArray(NamedTuple):
    key: Hashable
    nbytes: int  # of its streams, decoded
    row_bytes: float  # in one stripe


def _stored_arrays(array: Array, axes: tuple[int, ...]) -> list[tuple[Array, tuple[int, ...]]]:
    if isinstance(array, SparseRows):
        return [(stored, (0,)) for stored in (array.matrix.indices, array.matrix.data) if stored.encoded]
    return [(array, axes)]


def _chunk_count(storage: ChunkStorage) -> int:
    return 1 if storage.index is None else math.prod(storage.index.grid)


def is_one_long_stream(array: Array) -> bool:
    """Whether it is one large chunk, of which any part can be read."""
    storage = array.storage
    if storage is None or _chunk_count(storage) > 1:
        return False
    return storage.decoded_bytes > LONG_STREAM_BYTES and storage.codec() in LAYERS


def decoders_of(array: Array, axes: tuple[int, ...]) -> int:
    """Neighbouring rows lie in *stripes* of the decoded bytes, and each needs a decoder.

    In C order there is one. Fortran's order has one for each column, and HDF5's shuffle one for each byte of a value.
    """
    if isinstance(array, SparseRows):
        counts = [decoders_of(*stored) for stored in _stored_arrays(array, axes)]
        return sum(counts) if all(counts) else 0
    storage = array.storage
    if storage is None or not axes or storage.codec() not in LAYERS:
        return 0
    row_stride = storage.strides[axes[-1]]
    rows_go_back = storage.strides[axes[0]] < row_stride
    if rows_go_back or (_chunk_count(storage) > 1 and storage.decoded_bytes < _LEAST_CHUNK_BYTES):
        return 0

    stripes = storage.record_bytes if DecodeStep.SHUFFLE in storage.filters else 1  # of one chunk
    chunks = 1  # that a row lies in
    for axis, length in enumerate(array.shape):
        chunks_along = ceil_div(length, array.chunks[axis])
        if axis not in axes and storage.strides[axis] > row_stride:
            stripes *= min(length, array.chunks[axis])
        if axis != axes[0]:
            chunks *= chunks_along
    return stripes * chunks if storage.decoded_bytes >= stripes * _LEAST_STRIPE_BYTES else 0


def seek_plan(fields: Sequence[FieldStreams], limit: int, lanes: int, overlap_rows: int) -> SeekPlan:
    """For fields that are read in so many lanes. A load may begin `overlap_rows` before the last of its lane ended."""
    decoders = sum(field.decoders for field in fields)
    count = decoder_room(limit, decoders) // DECODER_BYTES
    cursors = math.ceil(min(_CURSORS_FOR_A_LANE * (lanes + 1) * decoders, _MOST_CURSORS_SHARE * count))

    arrays = {array.key: array for field in fields for array in field.arrays()}
    overlaps = {key: math.ceil(overlap_rows * array.row_bytes) for key, array in arrays.items()}
    spacing = ceil_div(sum(array.nbytes for array in arrays.values()), max(1, count - cursors))
    piece_bytes = min(_MOST_PIECE_BYTES, max(_LEAST_PIECE_BYTES, limit // _PIECES_IN_MEMORY))
    return SeekPlan(overlaps, spacing, cursors, piece_bytes, count * DECODER_BYTES)
