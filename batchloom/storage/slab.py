"""The decoded blocks of one column, in one array so that a batch is a single gather."""

import threading
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from batchloom.errors import DataError
from batchloom.ranges import Ints, distinct, range_of, spread
from batchloom.sizes import MIB
from batchloom.storage.block_table import BlockTable
from batchloom.storage.column import Column, gather, window_rows
from batchloom.storage.files import OpenFiles

_EMPTY, _LOADING, _READY, _FAILED = range(4)
_LOAD_BYTES = 2 * MIB  # enough work to outweigh handing it to a thread


@dataclass(eq=False)
class Load:
    """Decodes some blocks into their slots. Run it once, on any thread."""

    slab: "Slab"
    blocks: Ints
    started: bool = False

    def __call__(self) -> None:
        self.started = True
        self.slab.load(self.blocks)

    def __str__(self) -> str:
        column, row = self.slab.column, self.slab.table.starts[self.blocks[0]]
        array = column.arrays[range_of(column.edges, row)]
        return f"decoding field {array.name!r} of {array.file.path}"


@dataclass(eq=False)
class Hold:
    """Keeps blocks in their slots until released. `loads` fill those that were absent."""

    slab: "Slab"
    slots: Ints
    loads: list[Load]

    def release(self) -> None:
        self.slab.release(self)


class Slab:
    """The blocks of `table`, from one column. Safe from any thread.

    With `slots`, that many blocks are kept, and the one unused for longest makes way. Without, the
    blocks tile the column and each has its own place. `overlapping` blocks hold every window that
    starts in them.
    """

    def __init__(
        self, column: Column, table: BlockTable, files: OpenFiles, slots: int | None = None, overlapping: bool = False
    ) -> None:
        starts, stops = table.starts, table.stops
        self.column, self.table, self.files = column, table, files
        self.whole, self.overlapping = slots is None, overlapping
        self.block_rows = int((stops - starts).max())
        self.complete = False  # every row is there for good, so nothing needs holding
        self._lock = threading.Lock()
        self._state = np.zeros(len(starts), np.int8)
        self._absent, self._clock = len(starts), 0
        self._values = column.empty(len(column) if slots is None else slots * self.block_rows)
        self._slot_of = np.arange(len(starts)) if slots is None else np.full(len(starts), -1)
        self._block_in = np.arange(len(starts)) if slots is None else np.full(slots, -1)
        self._holds = np.zeros(len(self._block_in), np.int64)
        self._used = np.zeros(len(self._block_in), np.int64)

    def blocks_of(self, starts: Ints, length: int | None, valid: Ints | None = None) -> Ints:
        first, _, blocks = self.table.find(starts)
        if length is None or self.overlapping:
            return blocks
        last = range_of(self.table.starts, starts + (length if valid is None else valid) - 1)
        return distinct(spread(first, last - first + 1))

    def hold(self, blocks: Ints) -> Hold | None:
        """Give each of these distinct blocks a slot, or return None if too few are free."""
        with self._lock:
            slots = self._slot_of[blocks]
            homeless = blocks[slots < 0]
            if len(homeless):
                free = self._holds == 0
                free[slots[slots >= 0]] = False
                candidates = np.flatnonzero(free)
                if len(candidates) < len(homeless):
                    return None
                self._move_in(homeless, candidates)
                slots = self._slot_of[blocks]
            self._clock += 1
            self._holds[slots] += 1
            self._used[slots] = self._clock
            absent = blocks[self._state[blocks] == _EMPTY]
            self._state[absent] = _LOADING
        step = max(1, _LOAD_BYTES // max(1, self.block_rows * self.column.row_bytes))
        return Hold(self, slots, [Load(self, absent[at : at + step]) for at in range(0, len(absent), step)])

    def _move_in(self, blocks: Ints, free: Ints) -> None:
        slots = free[np.argpartition(self._used[free], len(blocks) - 1)[: len(blocks)]]
        evicted = self._block_in[slots]
        evicted = evicted[evicted >= 0]
        self._slot_of[evicted], self._state[evicted] = -1, _EMPTY
        self._slot_of[blocks], self._block_in[slots] = slots, blocks

    def release(self, hold: Hold) -> None:
        with self._lock:
            self._holds[hold.slots] -= 1
            for load in hold.loads:
                if not load.started:
                    self._state[load.blocks] = _EMPTY

    def load(self, blocks: Ints) -> None:
        outcome = np.full(len(blocks), _EMPTY)
        try:
            if self._copy_in(blocks):
                outcome[:] = _READY
            else:
                self._decode_in(blocks, outcome)
        finally:
            with self._lock:
                self._state[blocks] = outcome
                self._absent -= int((outcome == _READY).sum())
                self.complete = self.whole and not self._absent

    def _copy_in(self, blocks: Ints) -> bool:
        """Fill slots with plain bytes in one lean loop. False if that is not possible, or fails."""
        starts, stops, size = self.table.starts[blocks], self.table.stops[blocks], self.column.row_bytes
        if self.whole or not self.column.reads_as_runs(starts, stops):
            return False
        firsts = self._slot_of[blocks] * self.block_rows * size
        spans = map(slice, firsts.tolist(), (firsts + (stops - starts) * size).tolist())
        try:
            self.column.read_runs(starts, self.files, list(map(self._values.ravel().view(np.uint8).__getitem__, spans)))
        except DataError:
            return False
        return True

    def _decode_in(self, blocks: Ints, outcome: Ints) -> None:
        # Neighbours are one read where they are neighbours in the slab too.
        breaks = np.flatnonzero(np.diff(blocks) != 1) + 1 if self.whole else np.arange(1, len(blocks))
        for first, last in pairwise([0, *breaks.tolist(), len(blocks)]):
            start, stop = int(self.table.starts[blocks[first]]), int(self.table.stops[blocks[last - 1]])
            at = start if self.whole else int(self._slot_of[blocks[first]]) * self.block_rows
            try:
                self.column.read(start, stop, self.files, self._values[at : at + stop - start])
                outcome[first:last] = _READY
            except DataError:
                # `take` goes to the file for these rows, so the error reaches just the batches it spoils.
                outcome[first:last] = _FAILED

    def take(self, starts: Ints, length: int | None, valid: Ints | None) -> np.ndarray:
        if self.complete:
            return gather(self._values, starts, length, valid)
        if length is not None and not (self.whole or self.overlapping):
            rows = window_rows(starts, length, valid)
            return self.take(rows.ravel(), None, None).reshape(*rows.shape, *self.column.cell_shape)
        block_of_row, row_in_block, blocks = self.table.find(starts)
        if length and self.whole:
            blocks = self.blocks_of(starts, length, valid)
        hold = self.hold(blocks)
        if hold is not None:
            try:
                for load in hold.loads:
                    load()
                if (self._state[blocks] == _READY).all():
                    if not self.whole:
                        starts = self._slot_of[block_of_row] * self.block_rows + row_in_block
                    return gather(self._values, starts, length, valid)
            finally:
                hold.release()
        # Too many blocks at once, or some are not to be had: those that are here first, then by halves.
        first = self._state[block_of_row] == _READY
        if hold is None and (first.all() or not first.any()):
            first = block_of_row < blocks[len(blocks) // 2]
        if first.all() or not first.any():
            return self.column.fetch(starts, length, valid, self.files)
        out = self.column.empty(len(starts), length)
        for chosen in (first, ~first):
            out[chosen] = self.take(starts[chosen], length, None if valid is None else valid[chosen])
        return out
