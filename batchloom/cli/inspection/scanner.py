"""Reading every value of an array, for `check`, to find rows that are damaged, not finite or outside a vocabulary."""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from batchloom.cli.inspection.images import undecodable
from batchloom.cli.inspection.survey import FileFault, axis_in
from batchloom.cli.text import counted
from batchloom.errors import DataError, listed
from batchloom.formats.array import Array, Box
from batchloom.formats.composed import UnevenArray
from batchloom.formats.dtypes import element_of
from batchloom.formats.images import ImageFiles
from batchloom.ranges import ceil_div
from batchloom.reading import engine
from batchloom.reading.streams import is_one_long_stream
from batchloom.sizes import MIB
from batchloom.storage.store import Store

# An array is read in pieces, each a box of whole chunks.
_PIECE_BYTES = 8 * MIB
_OBJECTS_PER_PIECE = 512  # for variable-length values, whose size is unknown until they are read
_MAX_CUTS_PER_PIECE = 256  # if all of a piece is damaged, narrowing it down finds nothing

_MAX_THREADS = 8
_QUEUED_PIECES_PER_THREAD = 4  # the pool would otherwise be given all pieces of a huge array at once
_MAX_RANGES_SHOWN = 8


class _BadRows(NamedTuple):
    """A run of rows that cannot be read, or that hold invalid values."""

    first: int
    last: int  # included
    read_error: str | None  # None for values that are not finite, broken images, or ids outside the vocabulary
    is_exact: bool = True  # False if the search gave up, so that some of the rows may be sound


class ArrayScanner:
    """Reads whole arrays on a pool of threads, and reports their bad rows. Use it in a `with` block.

    It calls `on_progress` with the bytes of each piece that it has read.
    """

    def __init__(self, row_axis: int | None, allow_nan: bool, on_progress: Callable[[int], object]) -> None:
        self._row_axis = row_axis
        self._allow_nan = allow_nan
        self._on_progress = on_progress
        self._threads = min(_MAX_THREADS, os.cpu_count() or 1)
        self._store = Store()
        self._pool = ThreadPoolExecutor(self._threads, thread_name_prefix="batchloom-check")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._store.close()

    def scan(self, array: Array, allowed_ids: range | None = None) -> list[FileFault]:
        """The array's faults: at most one for damage and one for invalid values. `allowed_ids` is for tokens."""
        bad_rows = self._find_bad_rows(array, allowed_ids)
        damaged = [rows for rows in bad_rows if rows.read_error]
        invalid = [rows for rows in bad_rows if not rows.read_error]

        faults = []
        if damaged:
            detail = f" The first error: {damaged[0].read_error}"
            faults.append(_rows_fault(array, damaged, "cannot be read", detail))
        else:
            try:
                array.verify(self._store)
            except DataError as error:  # one checksum covers all rows
                faults.append(FileFault(array.file.path, array.name, str(error)))

        if invalid:
            if allowed_ids is None and _holds_files(array):
                faults.append(_rows_fault(array, invalid, "with no image that decodes", " Replace or remove them."))
            elif allowed_ids is None:
                faults.append(_rows_fault(array, invalid, "with NaN or infinity"))
            else:
                remedy = " Check `vocab_size`, `one_based` and `dtype`."
                faults.append(_rows_fault(array, invalid, f"with an id outside vocab_size={len(allowed_ids)}", remedy))
        return faults

    def _find_bad_rows(self, array: Array, allowed_ids: range | None) -> list[_BadRows]:
        scan_piece = partial(self._scan_piece, array, allowed_ids)
        pieces = _pieces(array)

        bad_rows = []
        while queued := list(itertools.islice(pieces, _QUEUED_PIECES_PER_THREAD * self._threads)):
            for piece, bad_rows_of_piece in zip(queued, self._pool.map(scan_piece, queued), strict=True):
                bad_rows += bad_rows_of_piece
                value_count = math.prod(side.stop - side.start for side in piece)
                self._on_progress(value_count * array.stored.itemsize)
        return bad_rows

    def _scan_piece(self, array: Array, allowed_ids: range | None, piece: Box) -> list[_BadRows]:
        """A piece that cannot be read is cut up, down to its chunks, so that only the rows at fault are blamed."""
        axis = axis_in(piece, self._row_axis)
        if axis is None:
            axis = 0

        bad_rows = []
        pending = [piece]
        cuts = 0
        while pending:
            box = pending.pop()
            rows = box[axis] if box else slice(0, 1)  # a scalar counts as one row
            try:
                values = engine.read(array, box, self._store)
            except DataError as error:
                parts = _cut(array, box, axis, error)
                if parts and cuts < _MAX_CUTS_PER_PIECE:
                    cuts += 1
                    pending += reversed(parts)  # so that the first is read next
                else:
                    bad_rows.append(_BadRows(rows.start, rows.stop - 1, _cause_of(error, array), is_exact=not parts))
                continue

            values_by_row = np.moveaxis(np.atleast_1d(values), axis, 0)
            if allowed_ids is not None:
                bad_rows += _runs_of(_has_other_id(values_by_row, allowed_ids), first_row=rows.start)
            elif _holds_files(array):
                bad_rows += _runs_of(undecodable(values, isinstance(array, ImageFiles)), first_row=rows.start)
            elif not self._allow_nan:
                bad_rows += _runs_of(_has_non_finite(values_by_row), first_row=rows.start)
        return bad_rows


def _pieces(array: Array) -> Iterator[Box]:
    """Boxes of whole chunks that tile the array."""
    if not array.nbytes:
        return

    piece_shape = _piece_shape(array)
    grid_shape = [ceil_div(length, side) for length, side in zip(array.shape, piece_shape, strict=True)]
    for number in range(math.prod(grid_shape)):
        grid_position = np.unravel_index(number, grid_shape) if grid_shape else ()
        box = []
        for index, side, length in zip(grid_position, piece_shape, array.shape, strict=True):
            start = int(index) * side
            box.append(slice(start, min(start + side, length)))
        yield tuple(box)


def _piece_shape(array: Array) -> list[int]:
    """One chunk, grown to the size of a piece. It grows from the last axis, so that a piece takes few reads."""
    max_values = _OBJECTS_PER_PIECE if array.dtype.hasobject else _PIECE_BYTES // array.stored.itemsize
    shape = [min(chunk, length) for chunk, length in zip(array.chunks, array.shape, strict=True)]
    axes = list(reversed(range(len(shape))))
    if is_one_long_stream(array):  # which is read from front to back
        assert array.storage is not None
        shape = [1] * len(shape)
        axes.sort(key=array.storage.strides.__getitem__)
    for axis in axes:
        factor = max(1, max_values // math.prod(shape))
        shape[axis] = min(array.shape[axis], shape[axis] * factor)
    return shape


def _cut(array: Array, box: Box, axis: int, error: DataError) -> list[Box]:
    """The parts along `axis` of a box that gave this error. There are none if the fault cannot be narrowed down."""
    if not box:
        return []
    rows = box[axis]
    if isinstance(array, UnevenArray) and axis == 0 and error.rows:  # those of one chunk, or the one with a null
        cuts = [error.rows.start, error.rows.stop]
    else:
        chunk_rows = array.chunks[axis]
        cuts = [rows.start + ceil_div(rows.stop - rows.start, chunk_rows) // 2 * chunk_rows]

    cuts = [cut for cut in cuts if rows.start < cut < rows.stop]
    sides = itertools.pairwise([rows.start, *cuts, rows.stop] if cuts else [])
    return [(*box[:axis], slice(*side), *box[axis + 1 :]) for side in sides]


def _cause_of(error: DataError, array: Array) -> str:
    """The error's message without the file and the field that it starts with."""
    prefix = str(array.error("")).rstrip(".")
    return str(error).removeprefix(prefix)


def _holds_files(array: Array) -> bool:
    return len(array.shape) == 1 and element_of(array.dtype) == np.uint8


def _has_non_finite(values: np.ndarray) -> np.ndarray:
    """For each row, whether it holds NaN or infinity."""
    if values.dtype.names:
        return np.logical_or.reduce([_has_non_finite(values[name]) for name in values.dtype.names])

    element_dtype = element_of(values.dtype)  # of variable-length rows
    if values.dtype.kind in "fc":
        finite = np.isfinite(values)
    elif element_dtype is not None and element_dtype.kind in "fc":
        finite = np.array([np.isfinite(row).all() for row in values.flat])
    else:
        return np.zeros(len(values), bool)
    return ~finite.reshape(len(values), -1).all(axis=1)


def _has_other_id(values: np.ndarray, allowed_ids: range) -> np.ndarray:
    """For each row, whether it holds an id that is not allowed."""
    if values.dtype.hasobject:
        return np.array([len(row) > 0 and _has_other_id(row, allowed_ids).any() for row in values], bool)
    outside = (values < allowed_ids.start) | (values >= allowed_ids.stop)
    return np.asarray(outside.reshape(len(values), -1).any(axis=1))


def _runs_of(is_invalid: np.ndarray, first_row: int) -> list[_BadRows]:
    """The runs of True, as rows counted from `first_row`."""
    changes = np.flatnonzero(np.diff(is_invalid, prepend=False, append=False))
    starts_and_stops = (first_row + changes).reshape(-1, 2).tolist()
    return [_BadRows(start, stop - 1, None) for start, stop in starts_and_stops]


def _rows_fault(array: Array, bad_rows: list[_BadRows], problem: str, detail: str = "") -> FileFault:
    """One fault for all these rows, as in "3 rows with NaN or infinity: 4, 7-8"."""
    ranges = _merge(bad_rows)
    shown = ", ".join(_format_range(first, last) for first, last in ranges[:_MAX_RANGES_SHOWN])
    if len(ranges) > _MAX_RANGES_SHOWN:
        shown += " and more"
    if (names := getattr(array.base, "row_names", None)) is not None:
        named = (names[row] for first, last in ranges for row in range(first, last + 1))
        shown += f" ({listed(named, _MAX_RANGES_SHOWN)})"

    row_count = sum(last - first + 1 for first, last in ranges)
    bound = "" if all(rows.is_exact for rows in bad_rows) else "up to "
    error = array.error(f"{bound}{counted(row_count, 'row')} {problem}: {shown}")
    return FileFault(array.file.path, array.name, f"{error}{detail}", ranges)


def _merge(bad_rows: list[_BadRows]) -> list[tuple[int, int]]:
    """The first and last row of each run, in order, with runs that touch or overlap joined."""
    ranges: list[tuple[int, int]] = []
    for first, last in sorted((rows.first, rows.last) for rows in bad_rows):
        if ranges and first <= ranges[-1][1] + 1:
            previous_first, previous_last = ranges.pop()
            ranges.append((previous_first, max(previous_last, last)))
        else:
            ranges.append((first, last))
    return ranges


def _format_range(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"
