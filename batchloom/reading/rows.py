"""Reading ranges of a field's rows from its files: by plan wherever a plan can, and otherwise box by box."""

import math
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from batchloom.formats import dtypes
from batchloom.formats.array import Array, Box
from batchloom.ranges import Ints, c_strides, edges_of, ints, range_of, spread
from batchloom.reading import engine
from batchloom.reading.field import Field, FieldPart
from batchloom.reading.plan import Boxes, joined
from batchloom.sizes import MIB
from batchloom.storage.handle import maps_allowed
from batchloom.storage.store import Store

_PIECE_BYTES = 4 * MIB  # of whole records at a time, which may be far wider than the columns that are wanted


class RowRanges(NamedTuple):
    """Rows `starts[i]` to `stops[i]` go to a target's rows from `positions[i]`."""

    starts: Ints
    stops: Ints
    positions: Ints

    def select(self, chosen: np.ndarray) -> "RowRanges":
        return RowRanges(self.starts[chosen], self.stops[chosen], self.positions[chosen])

    def merged(self) -> "RowRanges":
        """With one range for those that go on from each other, both in the field and in the target."""
        if len(self.starts) < 2:
            return self
        follows = (self.starts[1:] == self.stops[:-1]) & (np.diff(self.positions - self.starts) == 0)
        if not follows.any():
            return self
        firsts = np.append(True, ~follows)
        return RowRanges(self.starts[firsts], self.stops[np.append(~follows, True)], self.positions[firsts])


class _RowPiece(NamedTuple):
    """One of `RowRanges`, in plain integers."""

    start: int
    stop: int
    position: int


def read_rows(fields: Sequence[Field], ranges: RowRanges, targets: Sequence[np.ndarray], store: Store) -> None:
    """Fill each field's target, which is from its `empty`. The fields have one `base_key`, and share the decoding."""
    if not len(ranges.starts):
        return
    parts, ranges = _within_parts(fields[0].edges, ranges.merged())
    planned = np.logical_and.reduce([field.scratch_needed[parts] <= store.scratch for field in fields])
    if planned.all():
        _read_planned(fields, parts, ranges, targets, store)
        return
    if planned.any():
        _read_planned(fields, parts[planned], ranges.select(planned), targets, store)
    elif len(fields) == 1 and fields[0].ragged and len(fields[0].axes) < 2:
        planned = np.array([_can_plan_ragged(fields[0], part, store) for part in parts.tolist()])
        if planned.any():
            _read_ragged(fields[0], parts[planned], ranges.select(planned), targets[0], store)
    for part in np.unique(parts[~planned]).tolist():
        _read_by_boxes(fields, part, ranges.select(parts == part), targets, store)


def _can_plan_ragged(field: Field, part: int, store: Store) -> bool:
    array = field.parts[part].array
    return array.stored == field.read_dtype and engine.is_plannable(array, store)


def _within_parts(edges: Ints, ranges: RowRanges) -> tuple[Ints, RowRanges]:
    """The ranges cut where the field's arrays meet: each one's array, and its rows in that array."""
    starts, stops, positions = ranges
    if len(edges) == 2:
        return np.zeros(len(starts), np.int64), ranges
    parts = range_of(edges, starts)
    if (stops > edges[parts + 1]).any():
        counts = range_of(edges, stops - 1) - parts + 1
        parts = spread(parts, counts)
        shifts = (positions - starts).repeat(counts)
        starts = np.maximum(starts.repeat(counts), edges[parts])
        stops = np.minimum(stops.repeat(counts), edges[parts + 1])
        positions = starts + shifts
    return parts, RowRanges(starts - edges[parts], stops - edges[parts], positions)


def _read_planned(
    fields: Sequence[Field], parts: Ints, ranges: RowRanges, targets: Sequence[np.ndarray], store: Store
) -> None:
    buffers = [engine.as_bytes(target) for target in targets]
    plans_by_field = []
    for number, field in enumerate(fields):
        if targets[number].size:
            boxes = _boxes(field, parts, ranges, targets[number])
            plans_by_field.append(field.planner.plans(boxes, number, maps_allowed()))
    for plans in zip_longest(*plans_by_field):
        engine.load(joined([plan for plan in plans if plan is not None]), buffers, store)


def _read_ragged(field: Field, parts: Ints, ranges: RowRanges, target: np.ndarray, store: Store) -> None:
    """Rows of many shapes in one plan. They lie end to end in one buffer, and the target gets views of it."""
    counts = ranges.stops - ranges.starts
    row_shapes = ints([field.row_shape_of(field.parts[part].array) for part in parts.tolist()])
    extents = np.column_stack([counts, row_shapes])
    edges = edges_of(extents.prod(axis=1))
    values = np.empty(edges[-1], field.read_dtype)
    corners = np.zeros_like(extents)
    corners[:, 0] = ranges.starts
    boxes = Boxes(parts, corners, extents, edges[:-1] * values.itemsize, c_strides(extents, values.itemsize))
    filled = np.diff(edges) > 0
    if filled.any():
        for plan in field.planner.plans(boxes.select(filled), 0, maps_allowed()):
            engine.load(plan, [engine.as_bytes(values)], store)

    for number, first_position in enumerate(ranges.positions.tolist()):
        rows = values[edges[number] : edges[number + 1]].reshape(extents[number])
        for position, row in enumerate(rows, first_position):
            target[position] = row


def _boxes(field: Field, parts: Ints, ranges: RowRanges, target: np.ndarray) -> Boxes:
    """Ranges of rows as boxes of the field's arrays."""
    axes = len(field.planner.axes[0])
    row_axis = axes - target.ndim  # 1 if an axis of trajectories comes first, else 0
    if row_axis:
        parts, ranges = _within_trajectories(field.steps, parts, ranges)
    counts = ranges.stops - ranges.starts
    corners = np.zeros((len(parts), axes), np.int64)
    extents = np.empty_like(corners)
    strides = np.empty_like(corners)
    extents[:, row_axis + 1 :] = target.shape[1:]
    strides[:, row_axis:] = target.strides
    if row_axis:
        steps = field.steps[parts]
        corners[:, 0], corners[:, 1] = np.divmod(ranges.starts, steps)
        extents[:, 0] = np.maximum(1, counts // steps)
        extents[:, 1] = np.minimum(counts, steps)
        strides[:, 0] = steps * target.strides[0]
    else:
        corners[:, 0] = ranges.starts
        extents[:, 0] = counts
    return Boxes(parts, corners, extents, ranges.positions * target.strides[0], strides)


def _within_trajectories(steps: Ints, parts: Ints, ranges: RowRanges) -> tuple[Ints, RowRanges]:
    """Each range as up to three that are boxes: the end of one trajectory, whole ones, the start of another."""
    starts, stops, positions = ranges
    length = steps[parts]
    head_stops = np.minimum(stops, starts + (-starts % length))
    tail_starts = np.maximum(head_stops, stops - stops % length)
    new_starts = np.column_stack([starts, head_stops, tail_starts]).ravel()
    new_stops = np.column_stack([head_stops, tail_starts, stops]).ravel()
    new_positions = new_starts + (positions - starts).repeat(3)
    filled = new_starts < new_stops
    return parts.repeat(3)[filled], RowRanges(new_starts, new_stops, new_positions).select(filled)


def _read_by_boxes(
    fields: Sequence[Field], part: int, ranges: RowRanges, targets: Sequence[np.ndarray], store: Store
) -> None:
    """For arrays that no plan can read, such as those that need h5py. Each chunk is still decoded only once."""
    for pieces in _sharing_chunks(fields[0], part, ranges):
        start = pieces[0].start
        count = max(piece.stop for piece in pieces) - start
        tables: dict[str, np.ndarray] = {}
        for field, target in zip(fields, targets, strict=True):
            if len(pieces) == 1:
                _read_range(field, field.parts[part], start, target[pieces[0].position :][:count], store, tables)
                continue
            rows = field.empty(count)
            _read_range(field, field.parts[part], start, rows, store, tables)
            for piece in pieces:
                wanted = rows[piece.start - start : piece.stop - start]
                target[piece.position : piece.position + len(wanted)] = wanted


def _sharing_chunks(field: Field, part: int, ranges: RowRanges) -> Iterator[list[_RowPiece]]:
    """The ranges of a part's rows, cut into pieces and grouped so that each group is read in one go."""
    first_row = int(field.edges[part])
    row_count = int(field.edges[part + 1]) - first_row
    grain = int(field.grain[range_of(field.segments[:-1], first_row)])
    base_row_bytes = field.parts[part].array.base.nbytes // row_count
    stretch = grain * max(1, _PIECE_BYTES // max(1, grain * base_row_bytes))

    pieces = []
    for start, stop, position in np.column_stack(ranges).tolist():
        for edge in range(start - start % stretch, stop, stretch):
            piece_start = max(start, edge)
            piece_stop = min(stop, edge + stretch)
            pieces.append(_RowPiece(piece_start, piece_stop, position + piece_start - start))

    group: list[_RowPiece] = []
    last_band = 0  # of rows that decode together, the last that the group reaches
    for piece in sorted(pieces):
        if group and piece.start // grain > last_band:
            yield group
            group = []
        group.append(piece)
        last_band = max(last_band, (piece.stop - 1) // grain)
    yield group


def _read_range(
    field: Field, part: FieldPart, start: int, out: np.ndarray, store: Store, tables: dict[str, np.ndarray]
) -> None:
    """Fill `out` with a part's rows from `start`. `tables` keeps what was read of a table for its other columns."""
    array, axes = part
    row_shape = tuple(length for axis, length in enumerate(array.shape) if axis not in axes)
    rows = np.empty((len(out), *row_shape), field.read_dtype) if field.ragged else out
    done = 0
    for sides in _row_boxes(array, axes, start, start + len(out)):
        box = list(array.whole)
        for axis, side in zip(axes, sides, strict=True):
            box[axis] = side
        lengths = [side.stop - side.start for side in sides]
        count = math.prod(lengths)
        target = rows[done : done + count].reshape((*lengths, *row_shape))
        as_stored = np.moveaxis(target, range(len(sides)), axes)
        _read_box(array, tuple(box), as_stored, store, tables)
        done += count
    if field.ragged:
        for row in range(len(rows)):
            out[row] = rows[row]
    elif not (field.in_heap or field.sparse):
        dtypes.cast_rows(out, array.dtype, field.dtype)


def _read_box(array: Array, box: Box, out: np.ndarray, store: Store, tables: dict[str, np.ndarray]) -> None:
    if array.base is array or not out.size:
        engine.read(array, box, store, out)
        return
    base_box = array.base_box(box)
    key = repr(base_box)  # slices have no hash
    if key not in tables:
        tables[key] = engine.read(array.base, base_box, store)
    dtypes.assign_by_name(out, array.pick(tables[key], box))


def _row_boxes(array: Array, axes: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """Rows as slices of `axes`."""
    if len(axes) < 2:
        yield (slice(start, stop),) * len(axes)
        return
    steps = array.shape[axes[1]]
    while start < stop:
        trajectory, step = divmod(start, steps)
        trajectories = 1 if step else max(1, (stop - start) // steps)
        count = min(steps - step, stop - start)
        yield slice(trajectory, trajectory + trajectories), slice(step, step + count)
        start += trajectories * count
