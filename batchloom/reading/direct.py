"""Answering requests from the files, with nothing kept: only the chunks that they touch are decoded."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from batchloom.buffers import Buffers
from batchloom.formats import dtypes
from batchloom.formats.array import Array
from batchloom.formats.hdf5.variable import VariableArray
from batchloom.formats.sparse import densified
from batchloom.kernel.program import addresses_of
from batchloom.ranges import Ints, distinct, ints, range_of
from batchloom.reading.engine import as_bytes
from batchloom.reading.field import Field, Request
from batchloom.reading.heap import Heap
from batchloom.reading.inflated import LONG_STREAM_BYTES
from batchloom.reading.rows import RowRanges, read_rows
from batchloom.reading.stored_rows import StoredRows, unpacking_of
from batchloom.reading.streams import MOST_UNPLANNED_DECODERS
from batchloom.reading.volumes import boxes_of, read_boxes
from batchloom.sizes import MIB
from batchloom.storage.store import Store

# To estimate the size of variable-length rows, only references are read, so many cost little.
_RUNS_MEASURED = 64
_REFERENCES_IN_A_RUN = 256

_PIECE_BYTES = 16 * MIB  # of a field that is scanned, with an int64 for each row, which most scans work out


def read_runs(requests: Sequence[Request], runs: Ints, outs: Sequence[np.ndarray], store: Store) -> None:
    """Fill these runs of each `out`, which has the shape (runs, length, *held shape).

    The requests are for the same rows of fields with one `base_key`.
    """
    request = requests[0]
    if request.corners is not None:
        for out in outs:
            read_boxes(request.field, boxes_of(request, runs), as_bytes(out), store)
        return
    length = request.run_length
    starts = request.starts.reshape(-1)[runs]
    stops = request.stops.reshape(-1)[runs]
    if not 0 <= starts.min() < stops.max() <= len(request.field):
        raise IndexError(f"{request.field}: a request reaches outside its {len(request.field)} rows.")
    order = starts.argsort(kind="stable")
    ranges = RowRanges(starts, stops, runs * length).select(order)
    targets = [out.reshape(len(out) * length, *out.shape[2:]) for out in outs]
    read_rows([request.field for request in requests], ranges, targets, store, kept=False)
    if request.valid is not None:
        _repeat_last_rows(outs, runs, stops - starts)


def _repeat_last_rows(outs: Sequence[np.ndarray], runs: Ints, real_lengths: Ints) -> None:
    is_short = real_lengths < outs[0].shape[1]
    for run, real in zip(runs[is_short].tolist(), real_lengths[is_short].tolist(), strict=True):
        for out in outs:
            out[run, real:] = out[run, real - 1 : real]


def final_values(
    request: Request, held: np.ndarray, heap: Heap, buffers: Buffers | None = None, stays: bool = False
) -> Any:
    """A request's values, from its runs as they are held. With `stays`, they may be left as `StoredRows`."""
    field = request.field
    unpacking = unpacking_of(request) if field.needs_unpacking else None
    if unpacking:
        rows = StoredRows.of(request, addresses_of(held), unpacking, held)
        if request.has_one_run_each:
            return rows if stays else rows.read(buffers)
        return rows.read(buffers).reshape(request.shape)

    if field.in_heap:
        values = _from_heap(request, held, heap)
    elif field.sparse:
        values = densified(held, field.row_shape, field.dtype, buffers)
    elif field.conversion.changes_values:
        values = _converted(request, held)
    elif held.dtype == field.dtype:
        values = held
    else:
        values = (buffers or np).empty(held.shape, field.dtype)
        dtypes.assign_by_name(values, held)
    return values.reshape(request.shape)


def _converted(request: Request, held: np.ndarray) -> np.ndarray:
    """Each row as its own array says, since a run may go on from one file into the next."""
    field = request.field
    runs, length, *row_shape = held.shape
    parts = range_of(field.edges, _rows_of(request))
    return field.conversion(held.reshape(runs * length, *row_shape), parts).reshape(held.shape)


def _from_heap(request: Request, references: np.ndarray, heap: Heap) -> np.ndarray:
    field = request.field
    if not references.size:
        return np.empty(references.shape, field.dtype)
    # One by one, since a run may go on from one array into the next.
    rows = _rows_of(request).repeat(math.prod(field.row_shape))
    parts = range_of(field.edges, rows)
    own_rows = rows - field.edges[parts]
    values = heap.values_across(field.arrays, parts, references.reshape(-1), own_rows, field.read_dtype)
    return values.reshape(references.shape)


def _rows_of(request: Request) -> Ints:
    """Every row of every run."""
    steps = np.arange(request.run_length)
    return np.minimum(request.starts.reshape(-1, 1) + steps, request.stops.reshape(-1, 1) - 1).ravel()


def read_request(request: Request, store: Store) -> np.ndarray:
    """The values of one request, with no cache."""
    held = request.field.empty(request.starts.size, request.run_length)
    read_runs([request], np.arange(len(held)), [held], store)
    return final_values(request, held, Heap(store, room=0))


def read_range(field: Field, start: int, stop: int, store: Store) -> np.ndarray:
    """The values of the rows from `start` to `stop`."""
    if field.in_heap:
        return read_request(Request(field, np.arange(start, stop)), store)
    return read_request(Request(field, ints([start]), stop - start), store)[0]


def piece_edges(field: Field, row_bytes: int) -> Ints:
    """The rows cut into pieces that take little memory. They end where chunks do, except in long streams."""
    piece_rows = max(1, _PIECE_BYTES // (row_bytes + np.dtype(np.int64).itemsize))
    rows = np.arange(0, len(field), piece_rows)
    firsts, _ = field.band_of(rows)
    if field.least_bytes > LONG_STREAM_BYTES:
        decoders = field.streams.decoders_by_part[range_of(field.edges, rows)]
        firsts = np.where((decoders > 0) & (decoders <= MOST_UNPLANNED_DECODERS), rows, firsts)
    return np.append(distinct(firsts), len(field))


def scan(field: Field, store: Store) -> Iterator[tuple[int, np.ndarray]]:
    """All values of a field, a piece at a time. Each piece comes with its first row."""
    for start, stop in pairwise(piece_edges(field, field.row_bytes).tolist()):
        yield start, read_range(field, start, stop, store)


def row_lengths(array: Array, store: Store, axes: tuple[int, ...] = (0,)) -> Ints:
    """For each row of an array of variable-length values, the length of its longest value."""
    # HDF5 stores each value's length in its reference, so the values need not be read.
    has_references = isinstance(array, VariableArray)
    field = Field([array.references if isinstance(array, VariableArray) else array], axes)
    pieces = [ints([])]
    for _, rows in scan(field, store):
        lengths = rows["length"] if has_references else np.vectorize(len, [np.int64])(rows)
        lengths_by_row = ints(lengths).reshape(len(rows), -1)
        pieces.append(lengths_by_row.max(axis=1, initial=0))
    return np.concatenate(pieces)


def heap_row_bytes(field: Field, store: Store) -> int:
    """The mean size of variable-length rows where they are largest, among many runs of their references."""
    values = max(1, math.prod(field.row_shape))
    length = min(len(field), max(1, _REFERENCES_IN_A_RUN // values))
    starts = distinct(np.arange(_RUNS_MEASURED) * (len(field) - length) // (_RUNS_MEASURED - 1))
    references = field.empty(len(starts), length)
    read_runs([Request(field, starts, length)], np.arange(len(starts)), [references], store)
    element = dtypes.element_of(field.dtype)
    lengths = references["length"].reshape(len(starts), -1).sum(1, dtype=np.int64)
    element_bytes = 1 if element is None else element.itemsize
    return int(lengths.max()) * element_bytes // length
