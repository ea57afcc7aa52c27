"""Finding scattered rows, or runs of rows, in memory, and copying them into a batch.

A run has `length` rows from its start. Past its `valid` rows, it repeats the last of them. With `block_ids`, it must
lie in the span of that number; without, it may go on through several.
"""

from collections.abc import Callable, Sequence

import numpy as np

from batchloom.kernel.jit import inlined, jit
from batchloom.kernel.memory import (
    acquire,
    address,
    byte_at,
    copy,
    fill,
    if_at_most,
    prefetch,
    read,
    record,
    smaller,
    stack,
    write,
)
from batchloom.kernel.tables import SpanColumn, record_of
from batchloom.ranges import Ints, edges_of, grouped, range_of

_LOOKAHEAD = 8  # runs that are looked up, and asked of the memory, before they are copied
_PREFETCH_BYTES = 1024  # after this much of a run, the CPU's own prefetcher has taken over
_CACHE_LINE = 64

_SPAN = record_of(SpanColumn, SpanColumn.COLUMNS)
_SPAN_BYTES = _SPAN.itemsize
_POSITION = 8 * SpanColumn.POSITION
# Consecutive rows in memory: an array that spans point into, or what is found in one.
_ROWS = np.dtype([("start", np.int64), ("count", np.int64), ("stride", np.int64)])
_AHEAD_BYTES = _LOOKAHEAD * _ROWS.itemsize


def gather(
    spans: Ints,
    sources: Sequence[np.ndarray],
    starts: Ints,
    valid: Ints | None,
    block_ids: Ints | None,
    out: np.ndarray,
    done: np.ndarray,
) -> int:
    """Fill `out[i]` with the run from `starts[i]`, unless `done[i]`, and return how many runs are still missing.

    `out` is C-contiguous, with the shape (runs, length, *row shape).
    """
    if out.dtype.hasobject:
        return _gather_objects(spans, sources, starts, valid, block_ids, out, done)
    runs, length = out.shape[:2]
    if not runs:
        return 0
    row_bytes = out.nbytes // (runs * length)
    return _call(_gather, spans, _describe(sources), starts, valid, block_ids, length, row_bytes, out, done)


def locate(
    spans: Ints,
    sources: Sequence[np.ndarray],
    starts: Ints,
    valid: Ints | None,
    block_ids: Ints | None,
    length: int,
    row_bytes: int,
) -> Ints:
    """The address of each run's rows, or 0 where they are not loaded, are short, or are not one piece of memory."""
    addresses = np.empty(len(starts), np.int64)
    _call(_locate, spans, _describe(sources), starts, valid, block_ids, length, row_bytes, addresses)
    return addresses


def _describe(sources: Sequence[np.ndarray]) -> Ints:
    return np.array([(address(source), len(source), source.strides[0]) for source in sources], np.int64)


def _call(
    function: Callable[..., int],
    spans: Ints,
    sources: Ints,
    starts: Ints,
    valid: Ints | None,
    block_ids: Ints | None,
    length: int,
    row_bytes: int,
    *outputs: np.ndarray,
) -> int:
    """Arrays are passed by address, and None as 0, so that a function compiles once for them all."""
    starts = np.ascontiguousarray(starts, np.int64)
    valid = None if valid is None else np.ascontiguousarray(valid, np.int64)
    block_ids = None if block_ids is None else np.ascontiguousarray(block_ids, np.int64)
    return function(
        (address(spans), len(spans), address(sources), len(sources)),
        address(starts),
        0 if valid is None else address(valid),
        0 if block_ids is None else address(block_ids),
        len(starts),
        int(length),
        int(row_bytes),
        *map(address, outputs),
    )


def _gather_objects(
    spans: Ints,
    sources: Sequence[np.ndarray],
    starts: Ints,
    valid: Ints | None,
    block_ids: Ints | None,
    out: np.ndarray,
    done: np.ndarray,
) -> int:
    """Only Python may copy references. So rows are located as if each were a byte, with the sources end to end."""
    length = out.shape[1]
    steps = np.arange(length) if valid is None else np.minimum(np.arange(length), valid[:, None] - 1)
    rows = (starts[:, None] + steps).ravel()
    edges = 1 + edges_of([len(source) for source in sources])
    as_bytes = np.column_stack([edges[:-1], np.diff(edges), np.ones(len(sources), np.int64)])
    places = np.empty((len(starts), length), np.int64)
    _call(_locate, spans, as_bytes, rows, None, None if block_ids is None else block_ids.repeat(length), 1, 1, places)

    found = places.all(axis=1) & ~done
    targets = np.flatnonzero(found.repeat(length))
    places = places.ravel()[targets]
    numbers = range_of(edges, places)
    out_rows = out.reshape(len(rows), *out.shape[2:])
    for chosen in grouped(numbers) if len(numbers) else ():
        number = numbers[chosen[0]]
        out_rows[targets[chosen]] = sources[number][places[chosen] - edges[number]]
    done |= found
    return len(done) - int(np.count_nonzero(done))


@inlined
def _find(table: tuple[int, int, int, int], row: int, block_ids: int, run: int) -> tuple[int, int, int]:
    """The `_ROWS` from `row` to the end of its span. Their count is 0 if they are not in memory."""
    spans, span_count, sources, source_count = table
    number = 0
    if block_ids != 0:
        number = read(block_ids, run, np.int64)
    else:
        left = span_count
        while left > 1:
            half = left >> 1
            number += if_at_most(record(spans, number + half, _SPAN).first, row, half)
            left -= half
    if (number < 0) | (number >= span_count):
        return 0, 0, 0
    # Another thread publishes a span by setting its position, once it has loaded the rows.
    position = acquire(spans + number * _SPAN_BYTES + _POSITION)
    span = record(spans, number, _SPAN)
    if (position | span.first | span.source < 0) | (row < span.first) | (row >= span.stop):
        return 0, 0, 0
    if span.source >= source_count:
        return 0, 0, 0
    source = record(sources, span.source, _ROWS)
    if span.stop - span.first > source.count - position:
        return 0, 0, 0
    return source.start + (position + row - span.first) * source.stride, span.stop - row, source.stride


@jit
def _locate(
    table: tuple[int, ...], starts: int, valid: int, block_ids: int, runs: int, length: int, row_bytes: int, out: int
) -> int:
    for run in range(runs):
        first_row = read(starts, run, np.int64)
        wanted = length if valid == 0 or read(valid, run, np.int64) >= length else 0
        first = found = 0
        while found < wanted:
            start, count, stride = _find(table, first_row + found, block_ids, run)
            count = smaller(count, length - found)
            first = start if found == 0 else first
            if (count == 0) | (start != first + found * row_bytes) | ((count > 1) & (stride != row_bytes)):
                break
            found += count
        write(out, run, np.int64, first if found == length else 0)
    return 0


@inlined
def _copy_rows(target: int, start: int, count: int, stride: int, row_bytes: int) -> None:
    size = count * row_bytes
    if (count > 1) & (stride != row_bytes):
        for row in range(count):
            copy(target + row * row_bytes, start + row * stride, row_bytes)
    elif size == 8:  # labels, without a call
        copy(target, start, 8)
    elif size == 4:
        copy(target, start, 4)
    else:
        copy(target, start, size)


@jit
def _gather(
    table: tuple[int, ...],
    starts: int,
    valid: int,
    block_ids: int,
    runs: int,
    length: int,
    row_bytes: int,
    out: int,
    done: int,
) -> int:
    run_bytes = length * row_bytes
    prefetched = smaller(run_bytes, _PREFETCH_BYTES)
    ahead = stack(_AHEAD_BYTES)
    missing = 0
    for later in range(runs + _LOOKAHEAD):
        rows = record(ahead, later & (_LOOKAHEAD - 1), _ROWS)
        run = later - _LOOKAHEAD
        if run >= 0 and byte_at(done + run) == 0:
            real = length if valid == 0 else read(valid, run, np.int64)
            target = out + run * run_bytes
            start, count, stride = rows.start, rows.count, rows.stride
            copied = 0
            while (count > 0) & (copied < real) & (real <= length):
                count = smaller(count, real - copied)
                _copy_rows(target + copied * row_bytes, start, count, stride, row_bytes)
                copied += count
                if copied == real:
                    while copied < length:  # the repeats of the last row double each time
                        count = smaller(copied - real + 1, length - copied)
                        copy(target + copied * row_bytes, target + (real - 1) * row_bytes, count * row_bytes)
                        copied += count
                    break
                start, count, stride = _find(table, read(starts, run, np.int64) + copied, block_ids, run)
            fill(done + run, copied == length, 1)
            missing += copied != length
        if later < runs:
            rows.start, rows.count, rows.stride = _find(table, read(starts, later, np.int64), block_ids, later)
            line = 0
            while (line < prefetched) & (rows.count > 0):
                prefetch(rows.start + line)
                line += _CACHE_LINE
    return missing
