"""The kernel in NumPy: for machines without a compiler, and as the answer that the compiled one is tested against."""

import time
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from batchloom.kernel.codecs import Buffer, DecodeError, decode
from batchloom.kernel.tables import (
    CHUNK_IDENTITY,
    EXTENTS,
    SOURCE_STRIDES,
    STORED_RANGE,
    TARGET_STRIDES,
    Bytes,
    LoadError,
    LoadTotals,
    PlanColumn,
    Source,
    SpanColumn,
)
from batchloom.ranges import Ints, grouped, range_of
from batchloom.sizes import KIB

name = "numpy"

_GROUP_BYTES = 256 * KIB  # decoded at a time, so that the steps after the codec find it in the CPU's cache
_SMALL_CHUNK_BYTES = 32 * KIB  # these are read and joined in groups: a second copy costs less than a call for each
_SHORT_AXIS = 8  # NumPy's inner loop is slow over fewer elements
_KIND_COLUMNS = [
    PlanColumn.SOURCE,
    PlanColumn.CODEC,
    PlanColumn.DECODED_SIZE,
    PlanColumn.ELEMENT_SIZE,
    PlanColumn.CHECKSUM,
]


def load(plan: Ints, sources: Sequence[Source], targets: Sequence[Bytes]) -> LoadTotals:
    """Carry out the entries of a plan in turn. The first that fails raises `LoadError`."""
    return _PlanRunner(plan, sources, targets).run()


class _PlanRunner:
    """One load. It takes entries in groups, since in Python each call costs more than a small chunk's decoding."""

    def __init__(self, plan: Ints, sources: Sequence[Source], targets: Sequence[Bytes]) -> None:
        self.plan = plan
        self.sources = sources
        self.targets = targets
        self.bytes_read = 0
        self.bytes_decoded = 0
        self.read_seconds = 0.0

        # The arrays below have a value for each entry.
        self.starts_chunk = np.ones(len(plan), bool)
        self.starts_chunk[1:] = (plan[1:, CHUNK_IDENTITY] != plan[:-1, CHUNK_IDENTITY]).any(axis=1)
        self.encoded = plan[:, PlanColumn.CODEC] != 0
        self.chunk_bytes = np.where(self.encoded, plan[:, PlanColumn.DECODED_SIZE], plan[:, PlanColumn.SIZE])

        # An entry that is one run of a whole chunk needs no copy, and several that follow each other need one call.
        self.whole = _run_bytes(plan) == self.chunk_bytes
        same_target = np.diff(plan[:, PlanColumn.TARGET]) == 0
        adjacent = np.diff(plan[:, PlanColumn.TARGET_START]) == self.chunk_bytes[:-1]
        self.follows = self.whole & self.starts_chunk
        self.follows[1:] &= self.whole[:-1] & same_target & adjacent

    def run(self) -> LoadTotals:
        started = time.perf_counter()
        for first, stop in pairwise(self._group_edges()):
            try:
                self._load_group(first, stop)
            except (DecodeError, OSError, EOFError):
                for entry in range(first, stop):  # to find the one that fails
                    self._load_alone(entry)
        elapsed = time.perf_counter() - started
        decode_seconds = elapsed - self.read_seconds if self.bytes_decoded else 0.0
        bytes_read = self.bytes_read + self._bytes_taken_from_memory()
        return LoadTotals(bytes_read, self.bytes_decoded, self.read_seconds, decode_seconds)

    def _bytes_taken_from_memory(self) -> int:
        """Of a mapped file, an encoded chunk counts once and whole, and plain bytes as far as they are copied."""
        in_memory = [number for number, source in enumerate(self.sources) if isinstance(source, np.ndarray)]
        if not in_memory:
            return 0
        plan = self.plan
        copied = plan[:, PlanColumn.RUN] * plan[:, EXTENTS].prod(axis=1)
        stored = np.where(self.starts_chunk, plan[:, PlanColumn.SIZE], 0)
        taken = np.where(self.encoded, stored, copied)
        return int(taken[np.isin(plan[:, PlanColumn.SOURCE], in_memory)].sum())

    def _load_alone(self, entry: int) -> None:
        self.starts_chunk[entry] = True
        try:
            self._load_group(entry, entry + 1)
        except DecodeError as damage:
            raise LoadError(entry, str(damage)) from None
        except (OSError, EOFError) as error:
            raise LoadError(entry, error) from None

    def _group_edges(self) -> list[int]:
        """A group is one chunk, or small ones of one kind that are near neighbours in the file."""
        plan = self.plan
        kind = plan[:, _KIND_COLUMNS]
        other_kind = (kind[1:] != kind[:-1]).any(axis=1)
        gaps = np.diff(plan[:, PlanColumn.OFFSET]) - plan[:-1, PlanColumn.SIZE]
        far_apart = (gaps < 0) | (gaps > plan[1:, PlanColumn.SIZE] // 2)
        large = self.chunk_bytes >= _SMALL_CHUNK_BYTES
        bytes_so_far = np.cumsum(np.where(self.starts_chunk, self.chunk_bytes, 0))
        group_is_full = np.diff(bytes_so_far // _GROUP_BYTES) > 0

        apart = other_kind | far_apart | large[1:] | large[:-1] | group_is_full
        inner_edges = np.flatnonzero(apart & self.starts_chunk[1:]) + 1
        return [0, *inner_edges.tolist(), len(plan)]

    def _load_group(self, first: int, stop: int) -> None:
        source, offset, _, codec, decoded_size, width, checksum = self.plan[first, CHUNK_IDENTITY].tolist()
        _, last_offset, last_size = self.plan[stop - 1, STORED_RANGE].tolist()
        size = last_offset + last_size - offset
        destination = self._destination(first, stop)
        if not codec and destination is not None and len(destination) == size:
            self._read(self.sources[source], offset, size, destination)
            return

        stored = self._read(self.sources[source], offset, size)
        entries = self.plan[first:stop]
        if not codec:
            self._copy_boxes(stored, entries[:, PlanColumn.OFFSET] - offset, entries)
            return

        starts_chunk = self.starts_chunk[first:stop]
        chunks = [stored.data] if len(entries) == 1 else _cut(stored, entries[starts_chunk], offset)
        out = None if destination is None else destination.reshape(len(chunks), decoded_size)
        decoded = decode(chunks, codec, decoded_size, width, checksum, out)
        self.bytes_decoded += decoded.size
        if out is None:
            chunk_numbers = np.cumsum(starts_chunk) - 1
            self._copy_boxes(decoded.reshape(-1), chunk_numbers * decoded_size, entries)

    def _destination(self, first: int, stop: int) -> Bytes | None:
        """The part of a target that a group fills from end to end, if it does."""
        if not self.whole[first]:
            return None
        if stop > first + 1 and not self.follows[first + 1 : stop].all():
            return None
        target, start = self.plan[first, PlanColumn.TARGET : PlanColumn.TARGET_START + 1].tolist()
        end = int(self.plan[stop - 1, PlanColumn.TARGET_START] + self.chunk_bytes[stop - 1])
        return self.targets[target][start:end]

    def _read(self, source: Source, offset: int, size: int, out: Bytes | None = None) -> Bytes:
        if isinstance(source, np.ndarray):
            stored = source[offset : offset + size]
            if out is not None:
                out[...] = stored
            return stored
        started = time.perf_counter()
        out = np.empty(size, np.uint8) if out is None else out
        source.read_into(offset, out)
        self.bytes_read += size
        self.read_seconds += time.perf_counter() - started
        return out

    def _copy_boxes(self, data: Bytes, chunk_starts: Ints, entries: Ints) -> None:
        for chunk_start, entry in zip(chunk_starts.tolist(), entries.tolist(), strict=True):
            box_start = chunk_start + entry[PlanColumn.SOURCE_START]
            copy_box(data[box_start:], self.targets[entry[PlanColumn.TARGET]], entry)


def _run_bytes(plan: Ints) -> Ints:
    """The bytes that each entry copies if they are one run on both sides, else 0."""
    run = plan[:, PlanColumn.RUN].copy()
    axes = zip(plan[:, EXTENTS].T, plan[:, SOURCE_STRIDES].T, plan[:, TARGET_STRIDES].T, strict=True)
    for extents, source_strides, target_strides in reversed(list(axes)):
        unbroken = (extents == 1) | ((source_strides == run) & (target_strides == run))
        run = np.where(unbroken, run * extents, 0)
    return run


def _cut(stored: Bytes, entries: Ints, offset: int) -> list[Buffer]:
    """The stored bytes of each entry, out of those from `offset` in the file."""
    data = stored.tobytes()  # slicing bytes is cheaper than making views that the collector tracks
    starts = entries[:, PlanColumn.OFFSET] - offset
    stops = starts + entries[:, PlanColumn.SIZE]
    return list(map(data.__getitem__, map(slice, starts.tolist(), stops.tolist())))


def copy_box(data: Bytes, target: Bytes, entry: list[int]) -> None:
    """Copy an entry's box from the start of `data` to its place in `target`."""
    run = entry[PlanColumn.RUN]
    axes = zip(entry[EXTENTS], entry[SOURCE_STRIDES], entry[TARGET_STRIDES], strict=True)
    long_axes = [axis for axis in axes if axis[0] > 1]
    while long_axes and long_axes[-1][1:] == (run, run):  # an inner axis that is one run on both sides
        run *= long_axes.pop()[0]
    start = entry[PlanColumn.TARGET_START]
    if not long_axes:
        target[start : start + run] = data[:run]
        return
    shape, source_strides, target_strides = zip(*long_axes, strict=True)
    element = np.dtype(f"u{run}" if run in (1, 2, 4, 8) else f"V{run}")
    box = np.ndarray(shape, element, data, 0, source_strides)
    out = np.ndarray(shape, element, target, start, target_strides)
    if len(shape) > 1 and shape[-1] < _SHORT_AXIS:
        for index in range(shape[-1]):
            out[..., index] = box[..., index]
    else:
        out[...] = box


def gather(
    spans: Ints,
    sources: Sequence[np.ndarray],
    starts: Ints,
    valid: Ints | None,
    block_ids: Ints | None,
    out: np.ndarray,
    done: np.ndarray,
) -> int:
    """Fill `out[i]` with the rows from `starts[i]`, unless `done[i]`, and return how many runs are still missing.

    `out` has the shape (runs, length, *row shape). Past its `valid` rows, a run repeats the last of them. With
    `block_ids`, a run must lie in the span of that number; without, it may go on through several.
    """
    length = out.shape[1]
    firsts, stops, source_numbers, positions = _spans_at(spans, starts, block_ids)
    ends = starts + (length if valid is None else valid)
    present = (positions >= 0) & (firsts <= starts) & (starts < stops) & ~done
    whole = present & (ends <= stops)
    source_rows = starts + (positions - firsts)

    if len(sources) == 1 and whole.all():
        _take(sources[0], source_rows, valid, out)
    elif whole.any():
        chosen = np.flatnonzero(whole)
        source_numbers = np.broadcast_to(source_numbers, len(starts))
        for same_source in grouped(source_numbers[chosen]):
            runs = chosen[same_source]
            source = sources[source_numbers[runs[0]]]
            values = np.empty((len(runs), *out.shape[1:]), out.dtype)
            _take(source, source_rows[runs], None if valid is None else valid[runs], values)
            out[runs] = values
    done |= whole

    if block_ids is None and length > 1:
        across_spans = np.flatnonzero(present & ~whole)
        _gather_row_by_row(spans, sources, starts, valid, across_spans, out, done)
    return len(done) - int(np.count_nonzero(done))


def _spans_at(spans: Ints, starts: Ints, block_ids: Ints | None) -> Ints:
    """The columns of the span in which each run starts. It is a copy, as other threads may be publishing spans."""
    if len(spans) == 1:
        return spans[0].copy()
    if block_ids is not None:
        return spans.take(block_ids, axis=0).T
    numbers = np.maximum(0, range_of(spans[:, SpanColumn.FIRST], starts))
    return spans.take(numbers, axis=0).T


def _gather_row_by_row(
    spans: Ints,
    sources: Sequence[np.ndarray],
    starts: Ints,
    valid: Ints | None,
    runs: Ints,
    out: np.ndarray,
    done: np.ndarray,
) -> None:
    if not len(runs):
        return
    rows = rows_of_runs(starts[runs], out.shape[1], None if valid is None else valid[runs])
    values = np.empty((rows.size, 1, *out.shape[2:]), out.dtype)
    found = np.zeros(rows.size, bool)
    gather(spans, sources, rows.ravel(), None, None, values, found)
    out[runs] = values.reshape(len(runs), *out.shape[1:])
    done[runs] = found.reshape(rows.shape).all(1)


def rows_of_runs(starts: Ints, length: int, valid: Ints | None) -> Ints:
    steps = np.arange(length)
    if valid is not None:
        steps = np.minimum(steps, valid[:, None] - 1)
    return starts[:, None] + steps


def _take(source: np.ndarray, starts: Ints, valid: Ints | None, out: np.ndarray) -> None:
    length = out.shape[1]
    if length > 1 and valid is None and not source.dtype.hasobject:
        shape = (len(source) - length + 1, length, *source.shape[1:])
        windows = np.lib.stride_tricks.as_strided(source, shape, (source.strides[0], *source.strides))
        out[...] = windows[starts]
        return
    rows = starts[:, None] if length == 1 else rows_of_runs(starts, length, valid)
    if source.flags.c_contiguous and source.flags.aligned:
        source.take(rows, axis=0, out=out, mode="clip")  # the default mode would buffer `out`
    else:  # `take` would first copy all of the source
        out[...] = source[rows]
