"""Reading ranges of a field's rows from its files: by plan wherever a plan can, and otherwise box by box."""

import math
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from batchloom.formats import dtypes
from batchloom.formats.array import Array, Box
from batchloom.io.store import Store, maps_allowed
from batchloom.ranges import Ints, edges_of, ints, range_of, spread
from batchloom.reading import engine
from batchloom.reading.field import Field, FieldPart
from batchloom.reading.plan import Boxes, joined
from batchloom.sizes import MIB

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
        arrays = (fields[0].parts[part].array for part in parts.tolist())
        planned = np.array(
            [array.stored == fields[0].read_dtype and engine.is_plannable(array, store) for array in arrays]
        )
        if planned.any():
            _read_ragged(fields[0], parts[planned], ranges.select(planned), targets[0], store)
    for part in np.unique(parts[~planned]).tolist():
        _read_by_boxes(fields, part, ranges.select(parts == part), targets, store)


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
    series = [
        field.planner.plans(_boxes(field, parts, ranges, target), number, maps_allowed())
        for number, (field, target) in enumerate(zip(fields, targets, strict=True))
        if target.size
    ]
    for plans in zip_longest(*series):
        engine.load(joined([plan for plan in plans if plan is not None]), buffers, store)


def _read_ragged(field: Field, parts: Ints, ranges: RowRanges, target: np.ndarray, store: Store) -> None:
    """Rows of many shapes in one plan. They lie end to end in one buffer, and the target gets views of it."""
    counts = ranges.stops - ranges.starts
    row_shapes = ints([field.row_shape_of(field.parts[part].array) for part in parts.tolist()])
    extents = np.column_stack([counts, row_shapes])
    edges = edges_of(extents.prod(1))
    values = np.empty(edges[-1], field.read_dtype)
    corners = np.zeros_like(extents)
    corners[:, 0] = ranges.starts
    strides = np.full_like(extents, values.itemsize)
    strides[:, :-1] *= extents[:, :0:-1].cumprod(1)[:, ::-1]
    filled = extents.all(1)
    if filled.any():
        boxes = Boxes(
            parts[filled], corners[filled], extents[filled], edges[:-1][filled] * values.itemsize, strides[filled]
        )
        for plan in field.planner.plans(boxes, 0, maps_allowed()):
            engine.load(plan, [engine.as_bytes(values)], store)
    for number, (position, shape) in enumerate(zip(ranges.positions.tolist(), extents.tolist(), strict=True)):
        for place, row in enumerate(values[edges[number] : edges[number + 1]].reshape(shape), position):
            target[place] = row


def _boxes(field: Field, parts: Ints, ranges: RowRanges, target: np.ndarray) -> Boxes:
    axes = len(field.planner.axes[0])
    row_axis = axes - target.ndim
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
    head_stops = np.minimum(stops, starts + -starts % length)
    tail_starts = np.maximum(head_stops, stops - stops % length)
    new_starts = np.column_stack([starts, head_stops, tail_starts]).ravel()
    new_stops = np.column_stack([head_stops, tail_starts, stops]).ravel()
    kept = new_starts < new_stops
    return parts.repeat(3)[kept], RowRanges(new_starts, new_stops, new_starts + (positions - starts).repeat(3)).select(
        kept
    )


def _read_by_boxes(
    fields: Sequence[Field], part: int, ranges: RowRanges, targets: Sequence[np.ndarray], store: Store
) -> None:
    for start, stop, pieces in _sharing_chunks(fields[0], part, ranges):
        bases: dict[str, np.ndarray] = {}
        for field, target in zip(fields, targets, strict=True):
            position = pieces[0][2]
            in_place = len(pieces) == 1
            rows = target[position : position + stop - start] if in_place else field.empty(stop - start)
            _read_range(field, field.parts[part], start, rows, store, bases)
            for piece_start, piece_stop, position in () if in_place else pieces:
                target[position : position + piece_stop - piece_start] = rows[piece_start - start : piece_stop - start]


def _sharing_chunks(
    field: Field, part: int, ranges: RowRanges
) -> Iterator[tuple[int, int, list[tuple[int, int, int]]]]:
    """Stretches of a part's rows to read in one go, each with the pieces of the ranges that lie in it."""
    first_row = int(field.edges[part])
    grain = int(field.grain[range_of(field.segments[:-1], first_row)])
    base_row_bytes = field.parts[part].array.base.nbytes // (int(field.edges[part + 1]) - first_row)
    stretch = grain * max(1, _PIECE_BYTES // max(1, grain * base_row_bytes))
    pieces = []
    for start, stop, position in np.column_stack(ranges).tolist():
        for edge in range(start - start % stretch, stop, stretch):
            piece_start = max(start, edge)
            pieces.append((piece_start, min(stop, edge + stretch), position + piece_start - start))
    together: list[tuple[int, int, int]] = []
    reach = 0
    for piece in sorted(pieces):
        if together and piece[0] // grain > (reach - 1) // grain:
            yield together[0][0], reach, together
            together = []
        together.append(piece)
        reach = max(reach, piece[1])
    yield together[0][0], reach, together


def _read_range(
    field: Field, part: FieldPart, start: int, out: np.ndarray, store: Store, bases: dict[str, np.ndarray]
) -> None:
    """Fill `out` with a part's rows from `start`. `bases` keeps what was read of a table for its other columns."""
    array, axes = part
    shape = tuple(length for axis, length in enumerate(array.shape) if axis not in axes)
    rows = np.empty((len(out), *shape), field.read_dtype) if field.ragged else out
    at = 0
    for sides in _row_boxes(array, axes, start, start + len(out)):
        box = list(array.whole)
        for axis, side in zip(axes, sides, strict=True):
            box[axis] = side
        lengths = [side.stop - side.start for side in sides]
        target = rows[at : at + math.prod(lengths)].reshape((*lengths, *shape))
        at += math.prod(lengths)
        _read_box(array, tuple(box), np.moveaxis(target, range(len(sides)), axes), store, bases)
    if field.ragged:
        for row in range(len(rows)):
            out[row] = rows[row]
    elif not (field.in_heap or field.sparse):
        dtypes.cast_rows(out, array.dtype, field.dtype)


def _read_box(array: Array, box: Box, out: np.ndarray, store: Store, bases: dict[str, np.ndarray]) -> None:
    if array.base is array or not out.size:
        engine.read(array, box, store, out)
        return
    base_box = array.base_box(box)
    key = repr(base_box)  # slices have no hash
    if key not in bases:
        bases[key] = engine.read(array.base, base_box, store)
    dtypes.assign_by_name(out, array.pick(bases[key], box))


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
