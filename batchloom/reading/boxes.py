"""The one way to read a field: any boxes of its arrays, be they rows, steps or patches, into an array in memory."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product, zip_longest
from typing import Any, NamedTuple

import numpy as np

from batchloom.errors import DamagedRows
from batchloom.formats import dtypes
from batchloom.formats.array import Array, Box
from batchloom.formats.composed import with_uneven_rows
from batchloom.ranges import ints
from batchloom.reading import engine
from batchloom.reading.field import Field
from batchloom.reading.plan import Boxes, joined
from batchloom.sizes import MIB
from batchloom.storage.handle import maps_allowed
from batchloom.storage.store import Store

_PIECE_BYTES = 4 * MIB  # of whole records at a time, which may be far wider than the columns that are wanted


class Read(NamedTuple):
    """Boxes of a field's parts, and the C-contiguous array among whose bytes they go."""

    field: Field
    boxes: Boxes
    out: np.ndarray


class _Piece(NamedTuple):
    """A part of box `number`. Its tuples have an item for each leading axis."""

    stretch: tuple[int, list[int], tuple[int, ...]]  # its array, its corner in a row, and its few megabytes
    first_chunk: tuple[int, ...]
    last_chunk: tuple[int, ...]
    number: int
    rows: tuple[range, ...]


def read(reads: Sequence[Read], store: Store) -> None:
    """Carry out reads of the same rows of fields with one `base_key`. They share the decoding of each chunk."""
    planned = reduce(np.logical_and, [field.plannable[boxes.arrays] for field, boxes, _ in reads])
    if planned.all():
        _read_by_plans(reads, store)
        return
    if planned.any():
        _read_by_plans([Read(field, boxes.select(planned), out) for field, boxes, out in reads], store)
        reads = [Read(field, boxes.select(~planned), out) for field, boxes, out in reads]
    for pieces in _sharing_chunks(reads[0].field, reads[0].boxes, store):
        tables: dict[str, np.ndarray] = {}
        for each in reads:
            if not each.out.size:
                continue
            try:
                _read_pieces(each, pieces, store, tables)
            except DamagedRows:  # that may be a row between the pieces, such as one with a null
                for piece in pieces:
                    _read_pieces(each, [piece], store, tables)


def _read_by_plans(reads: Sequence[Read], store: Store) -> None:
    plans_by_field = []
    for number, (field, boxes, out) in enumerate(reads):
        if out.size:
            filled = boxes.select(boxes.extents.min(axis=1) > 0) if field.ragged else boxes
            plans_by_field.append(field.planner.plans(filled, number, maps_allowed()))
    targets = [engine.as_bytes(out) for _, _, out in reads]
    for plans in zip_longest(*plans_by_field):
        engine.load(joined([plan for plan in plans if plan is not None]), targets, store)


# What no plan can read, such as an array that needs h5py, is read a few chunks at a time.


def _sharing_chunks(field: Field, boxes: Boxes, store: Store) -> Iterator[list[_Piece]]:
    """The boxes cut into pieces, and grouped so that each group is read in one go."""
    leading = field.leading_axes
    grids = {part: _grid(field, part, store) for part in set(boxes.arrays.tolist())}
    unevens = {part: with_uneven_rows(field.parts[part].array, field.planner.axes[part][:leading]) for part in grids}
    pieces = []
    for number, (part, corner, extents) in enumerate(zip(*(column.tolist() for column in boxes[:3]), strict=True)):
        chunks, sides = grids[part]
        cuts: list[Any] = list(map(_cut, corner, extents, chunks, sides))
        if uneven := unevens[part]:
            in_chunks = uneven.chunks_of(corner[0], corner[0] + extents[0])
            cuts = [[(chunk, chunk, chunk, rows) for chunk, rows in in_chunks]]
        for along_axes in product(*cuts):
            cell, first_chunk, last_chunk, rows = zip(*along_axes, strict=True)
            pieces.append(_Piece((part, corner[leading:], cell), first_chunk, last_chunk, number, rows))

    group: list[_Piece] = []
    last_chunk = ()  # that the group reaches
    for piece in sorted(pieces):
        if group and (piece.stretch != group[0].stretch or piece.first_chunk > last_chunk):
            yield group
            group = []
        last_chunk = max(last_chunk, piece.last_chunk) if group else piece.last_chunk
        group.append(piece)
    yield group


def _grid(field: Field, part: int, store: Store) -> tuple[list[int], list[int]]:
    """Along the leading axes, the sides of what a part decodes at a time, and of the most that is read at a time."""
    array = field.parts[part].array
    axes = field.planner.axes[part][: field.leading_axes]
    lengths = [1 if axis is None else array.shape[axis] for axis in axes]
    chunks = [1 if axis is None else min(array.chunks[axis], array.shape[axis]) for axis in axes]
    if (store.seek_points.plan.overlaps or field.least_bytes > store.scratch) and field.streams.decoders_by_part[part]:
        chunks = [1] * len(axes)
    row_bytes = max(1, array.base.nbytes // math.prod(lengths))
    sides = []
    for position, chunk in enumerate(chunks, 1):
        rows = math.prod(chunks[:position] + lengths[position:])
        sides.append(chunk * max(1, _PIECE_BYTES // (rows * row_bytes)))
    return chunks, sides


def _cut(start: int, length: int, chunk: int, side: int) -> Iterator[tuple[int, int, int, range]]:
    """Along one axis, each piece's stretch, its first and last chunk, and its indices."""
    stop = start + length
    for edge in range(start - start % side, stop, side):
        rows = range(max(start, edge), min(stop, edge + side))
        yield edge, rows[0] // chunk, rows[-1] // chunk, rows


def _read_pieces(read: Read, pieces: list[_Piece], store: Store, tables: dict[str, np.ndarray]) -> None:
    """Read the smallest box that holds all pieces. `tables` keeps what was read of a table for its other columns."""
    field, boxes, out = read
    values = _target_of(read, pieces[0])
    starts = [rows.start for rows in pieces[0].rows]
    if len(pieces) > 1:
        bounds = ints([[(rows.start, rows.stop) for rows in piece.rows] for piece in pieces])
        starts = bounds[:, :, 0].min(axis=0).tolist()
        lengths = bounds[:, :, 1].max(axis=0) - starts
        values = np.empty((*lengths, *values.shape[len(starts) :]), out.dtype)

    part = pieces[0].stretch[0]
    array = field.parts[part].array
    corner = starts + boxes.corners[pieces[0].number, len(starts) :].tolist()
    axes = field.planner.axes[part]
    stored_order = [axes.index(axis) for axis in range(len(array.shape))]
    box = tuple(slice(corner[axis], corner[axis] + values.shape[axis]) for axis in stored_order)
    absent_axes = axes.count(None)  # which come first
    as_stored = values[(0,) * absent_axes + (...,)].transpose([axis - absent_axes for axis in stored_order])
    _read_box(array, box, as_stored, store, tables)
    if not (field.in_heap or field.sparse):
        dtypes.cast_rows(values, array.dtype, field.dtype)
    if len(pieces) > 1:
        for piece in pieces:
            _target_of(read, piece)[...] = values[_slices(piece.rows, starts)]


def _target_of(read: Read, piece: _Piece) -> np.ndarray:
    _, (_, corners, extents, starts, strides), out = read
    number = piece.number
    box = np.ndarray(extents[number].tolist(), out.dtype, out, starts.item(number), strides[number].tolist())
    return box[_slices(piece.rows, corners[number].tolist())]


def _slices(rows: Sequence[range], origin: Sequence[int]) -> Box:
    return tuple(slice(along.start - start, along.stop - start) for along, start in zip(rows, origin, strict=False))


def _read_box(array: Array, box: Box, out: np.ndarray, store: Store, tables: dict[str, np.ndarray]) -> None:
    if array.base is array or not out.size:
        engine.read(array, box, store, out)
        return
    base_box = array.base_box(box)
    key = repr(base_box)  # slices have no hash
    if key not in tables:
        tables[key] = engine.read(array.base, base_box, store)
    dtypes.assign_by_name(out, array.pick(tables[key], box))
