"""Taking each sample through a list of stages, from where it lies to where it belongs, without the GIL.

    cached row -> move or resample -> scratch -> arithmetic, a piece at a time -> the batch's tensor

A sample stays in the CPU's cache between its stages. Each stage is a small function that is compiled for its own
dtypes and called by address, so any list of them runs without compiling anything more.
"""

import threading
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from batchloom.kernel.jit import address_of, jit
from batchloom.kernel.memory import address, call, copy, fence, prefetch, read, smaller, stream_line
from batchloom.ranges import Ints, ceil_div, ints
from batchloom.sizes import KIB, MIB

WORD = np.dtype(np.int64)  # of a stage's arguments
Numbers = int | Ints  # one for all samples, or one for each

_PIECE_VALUES = 2048  # that go through consecutive arithmetic at a time, within the CPU's first cache
_PIECE_BYTES = _PIECE_VALUES * np.dtype(np.complex128).itemsize
_CACHE_LINE = 64
_PREFETCHED_BYTES = 4 * KIB  # of the samples to come. Further into a sample, the CPU's own prefetcher takes over
_MOST_SAMPLES_AHEAD = 8
_LEAST_STREAMED_BYTES = 8 * MIB  # of results, which will have left the CPU's caches before anyone reads them
_LEAST_STREAMED_SAMPLE_BYTES = 2 * KIB
_MOST_KEPT_SCRATCH = 32 * MIB  # a thread keeps this much between runs, since new pages are slow to touch

# The columns of the table that `_run` gets, which has a row for each stage.
_FUNCTION, _ARGUMENTS, _ARGUMENTS_STRIDE, _COUNTS, _COUNTS_STRIDE, _SOURCE_SIZE, _TARGET_SIZE, _GROUP_STOP = range(8)

_local = threading.local()


class Stage(NamedTuple):
    """One step of a program. It writes a sample's values in C order.

    Attributes:
        function: The address of `function(source, target, start, count, arguments)`. An elementwise one is given
            `count` values at a time, of which the first is number `start` of its sample. Others get whole samples.
        source_size: The bytes of a value that it reads.
        target_size: And of one that it writes.
        arguments: A contiguous row for each sample, or one row for all.
        referents: The arrays whose addresses are among the arguments.
    """

    function: int
    source_size: int
    target_size: int
    arguments: Ints = np.zeros((1, 0), np.int64)
    elementwise: bool = True
    referents: Any = None


class Program:
    """Stages, with the number of values that each makes of every sample."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self._counts: list[Ints] = []

    def add(self, stages: Sequence[Stage], counts: Numbers) -> None:
        for stage in stages:
            self.stages.append(stage)
            self._counts.append(np.ascontiguousarray(counts, np.int64))

    def stream_results(self, samples: int) -> None:
        """End the program. Large results are written past the CPU's caches, which spares reading each line first."""
        last = self.stages[-1]
        sample_bytes = int(self._counts[-1][0]) * last.target_size
        is_large = sample_bytes >= _LEAST_STREAMED_SAMPLE_BYTES and samples * sample_bytes >= _LEAST_STREAMED_BYTES
        if is_large and last.elementwise:
            self.add(
                [Stage(_stream(), last.target_size, last.target_size, ints([[last.target_size]]))], self._counts[-1]
            )

    def run(self, sources: Ints, targets: Ints, samples: range | None = None) -> None:
        """Take all samples, or some, from one contiguous list of addresses to the other. Safe from any thread."""
        samples = range(len(sources)) if samples is None else samples
        sample_bytes = int(self._counts[0][0]) * self.stages[0].source_size
        scratch = scratch_for("stages", 2 * (self._room + _PIECE_BYTES) + _CACHE_LINE)
        _run(self._table, sources, targets, samples.start, samples.stop, scratch, self._room, sample_bytes)

    @cached_property
    def _table(self) -> Ints:
        rows = []
        for number, (stage, counts) in enumerate(zip(self.stages, self._counts, strict=True)):
            per_sample = [*_address_and_stride(stage.arguments), *_address_and_stride(counts)]
            rows.append([stage.function, *per_sample, stage.source_size, stage.target_size, self._group_stop(number)])
        return ints(rows)

    def _group_stop(self, number: int) -> int:
        """The end of the consecutive elementwise stages from this one on, which share each piece of a sample."""
        stop = number + 1
        while self.stages[number].elementwise and stop < len(self.stages) and self.stages[stop].elementwise:
            stop += 1
        return stop

    @cached_property
    def _room(self) -> int:
        """The most bytes that one group of stages hands to the next."""
        last_in_group = [number for number in range(len(self.stages) - 1) if self._group_stop(number) == number + 1]
        sizes = [int(self._counts[number].max()) * self.stages[number].target_size for number in last_in_group]
        return ceil_div(max(sizes, default=0), _CACHE_LINE) * _CACHE_LINE


def all_equal(one: Numbers, other: Numbers) -> bool:
    equal = one == other
    return equal if isinstance(equal, bool) else bool(equal.all())


def record_type(names: Sequence[str]) -> np.dtype:
    """How compiled code sees a row of arguments."""
    return np.dtype([(name, WORD) for name in names])


def table_of(columns: Sequence[Numbers]) -> Ints:
    """A stage's arguments."""
    rows = max(1 if isinstance(column, int) else len(column) for column in columns)
    table = np.empty((rows, len(columns)), np.int64)
    table[:] = [column if isinstance(column, int) else 0 for column in columns]
    for number, column in enumerate(columns):
        if not isinstance(column, int):
            table[:, number] = column
    return table


def addresses_of(values: np.ndarray) -> Ints:
    """Where each item on an array's first axis starts."""
    return evenly_spaced(address(values), values.strides[0], len(values))


def evenly_spaced(first: int, stride: int, count: int) -> Ints:
    if not stride:
        return np.full(count, first, np.int64)
    return np.arange(first, first + count * stride, stride, dtype=np.int64)


def _address_and_stride(table: Ints) -> tuple[int, int]:
    return address(table), table.strides[0] if len(table) > 1 else 0


def scratch_for(purpose: str, size: int) -> np.ndarray:
    """At least `size` bytes, which are this thread's until it asks for the same purpose again."""
    scratch = getattr(_local, purpose, None)
    if scratch is None or len(scratch) < size:
        scratch = np.empty(size, np.uint8)
        if size <= _MOST_KEPT_SCRATCH:
            setattr(_local, purpose, scratch)
    return scratch


@cache
def _stream() -> int:
    def stream(source: int, target: int, start: int, count: int, arguments: int) -> None:
        size = count * read(arguments, 0, WORD)
        head = smaller(size, -target & (_CACHE_LINE - 1))
        tail = size - ((size - head) & (_CACHE_LINE - 1))
        copy(target, source, head)
        for at in range(head, tail, _CACHE_LINE):
            stream_line(target + at, source + at)
        copy(target + tail, source + tail, size - tail)

    return address_of(stream)


@jit
def _run(
    table: Ints,
    sources: Ints,
    targets: Ints,
    first_sample: int,
    stop_sample: int,
    scratch: np.ndarray,
    room: int,
    sample_bytes: int,
) -> None:
    prefetched = min(max(1, sample_bytes), _PREFETCHED_BYTES)
    ahead = min(_MOST_SAMPLES_AHEAD, _PREFETCHED_BYTES // prefetched)
    # Groups take turns in two buffers, and so do the stages of a group in two for pieces.
    pieces = (np.intp(scratch.ctypes.data) + _CACHE_LINE - 1) & -_CACHE_LINE
    buffers = pieces + 2 * _PIECE_BYTES
    for sample in range(first_sample, stop_sample):
        if sample + ahead < stop_sample:
            for line in range(
                sources[sample + ahead] & -_CACHE_LINE, sources[sample + ahead] + prefetched, _CACHE_LINE
            ):
                prefetch(line)

        source = sources[sample]
        first = 0
        turn = 0
        while first < len(table):
            stop = table[first, _GROUP_STOP]
            target = targets[sample] if stop == len(table) else buffers + turn * room
            count = read(table[first, _COUNTS] + sample * table[first, _COUNTS_STRIDE], 0, WORD)
            step = count if stop == first + 1 else _PIECE_VALUES
            start = 0
            while start < count:
                length = min(step, count - start)
                piece = source + start * table[first, _SOURCE_SIZE]
                for stage in range(first, stop):
                    is_last = stage + 1 == stop
                    out = target + start * table[stage, _TARGET_SIZE] if is_last else pieces + stage % 2 * _PIECE_BYTES
                    arguments = table[stage, _ARGUMENTS] + sample * table[stage, _ARGUMENTS_STRIDE]
                    call(table[stage, _FUNCTION], (piece, out, start, length, arguments))
                    piece = out
                start += step
            source = target
            first = stop
            turn = 1 - turn
    fence()
