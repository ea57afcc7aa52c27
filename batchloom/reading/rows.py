"""Ranges of a field's rows, as the boxes of its arrays that are read for them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchloom.buffers import Unshared
from batchloom.ranges import Ints, c_strides, edges_of, ints, range_of, spread
from batchloom.reading.boxes import Read, read
from batchloom.reading.field import Field
from batchloom.reading.plan import Boxes
from batchloom.storage.store import Store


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


def read_rows(
    fields: Sequence[Field], ranges: RowRanges, targets: Sequence[np.ndarray], store: Store, kept: bool = True
) -> None:
    """Fill each field's target, which is from its `empty`. The fields have one `base_key`, and share the decoding.

    `kept` says whether a cache may keep the rows.
    """
    if not len(ranges.starts):
        return
    parts, ranges = _within_parts(fields[0].edges, ranges.merged())
    if fields[0].leading_axes == 2:
        parts, ranges = _within_trajectories(fields[0].steps, parts, ranges)
    reads = [_read_of(field, parts, ranges, target, kept) for field, target in zip(fields, targets, strict=True)]
    read(reads, store)
    for each, target in zip(reads, targets, strict=True):
        if each.field.ragged:
            _hand_out_rows(each, ranges, target)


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


def _read_of(field: Field, parts: Ints, ranges: RowRanges, target: np.ndarray, kept: bool) -> Read:
    """A box for each range. Rows of many shapes do not go to the target, but end to end into a new array."""
    leading = field.leading_axes
    counts = ranges.stops - ranges.starts
    corners = np.zeros((len(parts), len(field.planner.axes[0])), np.int64)
    extents = np.empty_like(corners)
    if leading == 2:
        steps = field.steps[parts]
        corners[:, 0], corners[:, 1] = np.divmod(ranges.starts, steps)
        extents[:, 0] = np.maximum(1, counts // steps)
        extents[:, 1] = np.minimum(counts, steps)
    else:
        corners[:, 0] = ranges.starts
        extents[:, 0] = counts

    if field.ragged:
        forms = field.arrays.form_of[parts].tolist()
        extents[:, leading:] = ints([field.row_shape_of(field.arrays.forms[form]) for form in forms])
        edges = edges_of(extents.prod(axis=1))
        target = np.empty(edges[-1], field.read_dtype) if kept else np.asarray(Unshared(edges[-1], field.read_dtype))
        starts = edges[:-1] * target.itemsize
        strides = c_strides(extents, target.itemsize)
    else:
        extents[:, leading:] = target.shape[1:]
        starts = ranges.positions * target.strides[0]
        strides = np.empty_like(corners)
        strides[:, leading - 1 :] = target.strides
        if leading == 2:
            strides[:, 0] = steps * target.strides[0]
    return Read(field, Boxes(parts, corners, extents, starts, strides), target)


def _hand_out_rows(ragged: Read, ranges: RowRanges, target: np.ndarray) -> None:
    """The target gets a view of each row."""
    field, boxes, values = ragged
    row_shapes = boxes.extents[:, field.leading_axes :].tolist()
    runs = np.column_stack([ranges.stops - ranges.starts, ranges.positions, boxes.target_starts]).tolist()
    for (count, first_position, start), row_shape in zip(runs, row_shapes, strict=True):
        for position, row in enumerate(np.ndarray((count, *row_shape), values.dtype, values, start), first_position):
            target[position] = row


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
