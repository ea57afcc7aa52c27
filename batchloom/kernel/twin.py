"""The kernel in NumPy: for machines without a compiler, and as the answer that the compiled one is tested against."""

import time
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from batchloom.kernel.codecs import Buffer, DecodeError, decode
from batchloom.kernel.tables import (
    EXTENTS,
    SOURCE_STRIDES,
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


def load(plan: Ints, sources: Sequence[Source], targets: Sequence[Bytes]) -> LoadTotals:
    """Carry out the entries of a plan in turn. The first that fails raises `LoadError`."""
    return _Load(plan, sources, targets).run()


class _Load:
    def __init__(self, plan: Ints, sources: Sequence[Source], targets: Sequence[Bytes]) -> None:
        self.plan = plan
        self.sources = sources
        self.targets = targets
        self.bytes_read = 0
        self.bytes_decoded = 0
        self.read_seconds = 0.0
        self.starts_chunk = np.ones(len(plan), bool)
        self.starts_chunk[1:] = (plan[1:, : PlanColumn.SOURCE_START] != plan[:-1, : PlanColumn.SOURCE_START]).any(1)
        self.sizes = np.where(plan[:, PlanColumn.CODEC], plan[:, PlanColumn.DECODED_SIZE], plan[:, PlanColumn.SIZE])
        # An entry that is one run of a whole chunk needs no copy, and several that follow each other need one call.
        self.whole = _run_bytes(plan) == self.sizes
        target_starts = plan[:, PlanColumn.TARGET_START]
        self.follows = self.whole & self.starts_chunk
        self.follows[1:] &= self.whole[:-1] & (np.diff(target_starts) == self.sizes[:-1])
        self.follows[1:] &= np.diff(plan[:, PlanColumn.TARGET]) == 0

    def run(self) -> LoadTotals:
        started = time.perf_counter()
        for first, stop in pairwise(self._group_edges()):
            try:
                self._load_group(first, stop)
            except (DecodeError, OSError, EOFError):
                for entry in range(first, stop):
                    self._load_alone(entry)
        decode_seconds = time.perf_counter() - started - self.read_seconds if self.bytes_decoded else 0.0
        bytes_read = self.bytes_read + self._bytes_taken_from_memory()
        return LoadTotals(bytes_read, self.bytes_decoded, self.read_seconds, decode_seconds)

    def _bytes_taken_from_memory(self) -> int:
        numbers = [number for number, source in enumerate(self.sources) if isinstance(source, np.ndarray)]
        if not numbers:
            return 0
        plan = self.plan
        copied = plan[:, PlanColumn.RUN] * plan[:, EXTENTS].prod(1)
        taken = np.where(plan[:, PlanColumn.CODEC], np.where(self.starts_chunk, plan[:, PlanColumn.SIZE], 0), copied)
        return int(taken[np.isin(plan[:, PlanColumn.SOURCE], numbers)].sum())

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
        kind = plan[
            :,
            [
                PlanColumn.SOURCE,
                PlanColumn.CODEC,
                PlanColumn.DECODED_SIZE,
                PlanColumn.ELEMENT_SIZE,
                PlanColumn.CHECKSUM,
            ],
        ]
        gaps = np.diff(plan[:, PlanColumn.OFFSET]) - plan[:-1, PlanColumn.SIZE]
        so_far = np.cumsum(np.where(self.starts_chunk, self.sizes, 0))
        apart = (kind[1:] != kind[:-1]).any(1) | (gaps < 0) | (gaps > plan[1:, PlanColumn.SIZE] // 2)
        large = self.sizes >= _SMALL_CHUNK_BYTES
        apart |= large[1:] | large[:-1] | (np.diff(so_far // _GROUP_BYTES) > 0)
        return [0, *(np.flatnonzero(apart & self.starts_chunk[1:]) + 1).tolist(), len(plan)]

    def _load_group(self, first: int, stop: int) -> None:
        source, offset, _, codec, decoded_size, width, checksum, *_ = self.plan[first].tolist()
        last_offset, last_size = self.plan[stop - 1, PlanColumn.OFFSET : PlanColumn.SIZE + 1].tolist()
        size = last_offset + last_size - offset
        destination = self._destination(first, stop)
        if not codec and destination is not None and len(destination) == size:
            self._read(self.sources[source], offset, size, destination)
            return
        stored = self._read(self.sources[source], offset, size)
        entries = self.plan[first:stop]
        if not codec:
            self._place(stored, entries[:, PlanColumn.OFFSET] - offset, entries)
            return
        starts_chunk = self.starts_chunk[first:stop]
        chunks = [stored.data] if stop == first + 1 else _cut(stored, entries[starts_chunk], offset)
        out = None if destination is None else destination.reshape(len(chunks), decoded_size)
        decoded = decode(chunks, codec, decoded_size, width, checksum, out)
        self.bytes_decoded += decoded.size
        if out is None:
            self._place(decoded.reshape(-1), (np.cumsum(starts_chunk) - 1) * decoded_size, entries)

    def _destination(self, first: int, stop: int) -> Bytes | None:
        """The part of a target that a group fills from end to end, if it does."""
        if not self.whole[first] or (stop > first + 1 and not self.follows[first + 1 : stop].all()):
            return None
        target, start = self.plan[first, PlanColumn.TARGET : PlanColumn.TARGET_START + 1].tolist()
        end = int(self.plan[stop - 1, PlanColumn.TARGET_START] + self.sizes[stop - 1])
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

    def _place(self, data: Bytes, chunk_starts: Ints, entries: Ints) -> None:
        for chunk_start, entry in zip(chunk_starts.tolist(), entries.tolist(), strict=True):
            copy_box(
                data[chunk_start + entry[PlanColumn.SOURCE_START] :], self.targets[entry[PlanColumn.TARGET]], entry
            )


def _run_bytes(plan: Ints) -> Ints:
    """The bytes that each entry copies if they are one run on both sides, else 0."""
    run = plan[:, PlanColumn.RUN].copy()
    axes = zip(plan[:, EXTENTS].T, plan[:, SOURCE_STRIDES].T, plan[:, TARGET_STRIDES].T, strict=True)
    for extents, source_strides, target_strides in reversed(list(axes)):
        unbroken = (extents == 1) | ((source_strides == run) & (target_strides == run))
        run = np.where(unbroken, run * extents, 0)
    return run


def _cut(stored: Bytes, entries: Ints, offset: int) -> list[Buffer]:
    data = stored.tobytes()  # slicing bytes is cheaper than making views that the collector tracks
    starts = entries[:, PlanColumn.OFFSET] - offset
    stops = starts + entries[:, PlanColumn.SIZE]
    return list(map(data.__getitem__, map(slice, starts.tolist(), stops.tolist())))


def copy_box(data: Bytes, target: Bytes, entry: list[int]) -> None:
    """Copy an entry's box from the start of `data` to its place in `target`."""
    run = entry[PlanColumn.RUN]
    axes = zip(entry[EXTENTS], entry[SOURCE_STRIDES], entry[TARGET_STRIDES], strict=True)
    long_axes = [axis for axis in axes if axis[0] > 1]
    while long_axes and long_axes[-1][1:] == (run, run):
        run *= long_axes.pop()[0]
    start = entry[PlanColumn.TARGET_START]
    if not long_axes:
        target[start : start + run] = data[:run]
        return
    shape, source_strides, target_strides = zip(*long_axes, strict=True)
    element = np.dtype(f"u{run}" if run in (1, 2, 4, 8) else f"V{run}")
    box = np.ndarray(shape, element, data, 0, source_strides)
    place = np.ndarray(shape, element, target, start, target_strides)
    if len(shape) > 1 and shape[-1] < _SHORT_AXIS:
        for at in range(shape[-1]):
            place[..., at] = box[..., at]
    else:
        place[...] = box


def gather(
    spans: Ints,
    sources: Sequence[np.ndarray],
    starts: Ints,
    valid: Ints | None,
    homes: Ints | None,
    out: np.ndarray,
    done: np.ndarray,
) -> int:
    """Fill `out[i]` with the rows from `starts[i]`, unless `done[i]`, and return how many runs are still missing.

    `out` has the shape (runs, length, *row shape). Past its `valid` rows, a run repeats the last of them. With
    `homes`, a run must lie in that span; without, it may go on through several.
    """
    length = out.shape[1]
    if len(spans) == 1:
        found = spans[0].copy()
    else:
        found = spans.take(np.maximum(0, range_of(spans[:, SpanColumn.FIRST], starts)) if homes is None else homes, 0).T
    firsts, stops, numbers, positions = found
    ends = starts + (length if valid is None else valid)
    present = (positions >= 0) & (firsts <= starts) & (starts < stops) & ~done
    whole = present & (ends <= stops)
    places = starts + (positions - firsts)
    if len(sources) == 1 and whole.all():
        _take(sources[0], places, valid, out)
    elif whole.any():
        chosen = np.flatnonzero(whole)
        numbers = np.broadcast_to(numbers, len(starts))
        for alike in grouped(numbers[chosen]):
            runs = chosen[alike]
            part = np.empty((len(runs), *out.shape[1:]), out.dtype)
            _take(sources[numbers[runs[0]]], places[runs], None if valid is None else valid[runs], part)
            out[runs] = part
    done |= whole
    if homes is None and length > 1:
        runs = np.flatnonzero(present & ~whole)
        _gather_row_by_row(spans, sources, starts, valid, runs, out, done)
    return len(done) - int(np.count_nonzero(done))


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
    return starts[:, None] + (steps if valid is None else np.minimum(steps, valid[:, None] - 1))


def _take(source: np.ndarray, places: Ints, valid: Ints | None, out: np.ndarray) -> None:
    length = out.shape[1]
    if length > 1 and valid is None and not source.dtype.hasobject:
        shape = (len(source) - length + 1, length, *source.shape[1:])
        out[...] = np.lib.stride_tricks.as_strided(source, shape, source.strides[:1] + source.strides)[places]
        return
    rows = places[:, None] if length == 1 else rows_of_runs(places, length, valid)
    if source.flags.c_contiguous and source.flags.aligned:
        source.take(rows, 0, out, "clip")  # the default mode would buffer `out`
    else:  # `take` would first copy all of the source
        out[...] = source[rows]
