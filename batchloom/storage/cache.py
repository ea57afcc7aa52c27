"""The block cache: which columns are kept decoded, in what blocks, within a limit on memory."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from batchloom.ranges import Ints, cut
from batchloom.sizes import LARGE_SAMPLE, MIB, format_bytes, kept_whole
from batchloom.storage.block_table import BlockTable
from batchloom.storage.column import Column
from batchloom.storage.files import OpenFiles, maps_allowed
from batchloom.storage.slab import Hold, Load, Slab

_FEW_FILES = 8  # beyond this, a gather from each file's map costs more than copying them together once
_MAX_BLOCKS = 2**24


class Need(NamedTuple):
    """Rows of a column, or windows of `length` rows of which the first `valid` are real."""

    column: Column
    starts: Ints
    length: int | None = None
    valid: Ints | None = None


@dataclass(frozen=True)
class Access:
    """How rows are going to be asked for."""

    limit: int
    span: int = 1  # rows in a sample
    fits: bool = False  # whether all that is asked for can be kept
    in_order: bool = False
    block_rows: int = 1
    # The first and the end row of each block, among `rows` rows. None: rows come from anywhere.
    blocks: tuple[Ints, Ints] | None = field(default=None, compare=False)
    rows: int = 0


class Lease:
    """Blocks held for a read to come, and the loads that must run before it."""

    def __init__(self, holds: Sequence[Hold] = ()) -> None:
        self._holds = list(holds)
        self.loads: list[Load] = [load for hold in holds for load in hold.loads]

    def release(self) -> None:
        while self._holds:
            self._holds.pop().release()


class BlockCache:
    """Serves the rows of some columns. Safe from any thread, and what it returns is never shared."""

    def __init__(self, columns: Sequence[Column], access: Access) -> None:
        self.columns, self.access, self.pid = list(columns), access, os.getpid()
        self.files = OpenFiles(scratch=max(32 * MIB, access.limit // 8))
        self.nbytes = 0  # the most that it will hold
        self.block_bytes = 0  # of the largest block that is decoded ahead
        self._slabs: dict[Column, Slab] = {}
        self._users, self._lock = 0, threading.Lock()
        self._arrange()

    def _arrange(self) -> None:
        access, passing = self.access, []
        whole = kept_whole([column.nbytes for column in self.columns], access.limit)
        for column, small in zip(self.columns, whole, strict=True):
            if column.encoded and column.least_bytes > access.limit:
                raise column.coarsest.error(
                    f"it is decoded {format_bytes(column.least_bytes)} at a time, more than memory_limit. "
                    f"Set memory_limit={format_bytes(4 * column.least_bytes // 3)} or more"
                )
            if not column.nbytes or self._better_uncached(column, small):
                continue
            if small:
                rows = max(access.block_rows, LARGE_SAMPLE // column.row_bytes)
                edges = cut(column.segments, column.grain, rows)
                self._add(Slab(column, BlockTable(edges[:-1], edges[1:]), self.files), column.nbytes)
            else:
                passing.append(column)
        room = access.limit - self.nbytes if access.fits else 3 * access.limit // 4
        shared = None if access.blocks is None else BlockTable(*access.blocks)
        tables = {column: shared if shared and self._follows_blocks(column) else _chunks(column) for column in passing}
        sizes = {column: int((table.stops - table.starts).max()) * column.row_bytes for column, table in tables.items()}
        together = max(1, sum(sizes.values()))
        if access.in_order and not access.fits:  # nothing is read twice, so only decoding ahead needs room
            room = min(room, max(64 * MIB, 8 * together))
        slots = max(room // together, int(together <= access.limit))
        for column, table in tables.items():
            if count := min(slots, len(table.starts)):
                slab = Slab(column, table, self.files, count, overlapping=self._follows_blocks(column))
                self._add(slab, count * sizes[column])

    def _better_uncached(self, column: Column, small: bool) -> bool:
        access = self.access
        large = column.singly(access.span) and column.row_bytes * access.span >= LARGE_SAMPLE
        scattered = not small and not self._follows_blocks(column)
        if column.encoded:
            # A block of whole trajectories would decode far more than the chunks that a window needs.
            wasteful = scattered and int(column.grain.max()) * column.row_bytes > column.least_bytes
            return wasteful or (large and access.span == 1 and not (small or access.fits))
        mapped = column.mappable and maps_allowed() and len(column.arrays) <= _FEW_FILES
        return large or scattered or (mapped and (access.fits or access.blocks is None))

    def _follows_blocks(self, column: Column) -> bool:
        return self.access.blocks is not None and len(column) == self.access.rows

    def _add(self, slab: Slab, size: int) -> None:
        self._slabs[slab.column] = slab
        self.nbytes += size
        self.block_bytes = max(self.block_bytes, slab.block_rows * slab.column.row_bytes)

    @property
    def warm(self) -> bool:
        """Whether nothing is left to decode ahead."""
        return not any(map(self._decodes_ahead, self._slabs.values()))

    @staticmethod
    def _decodes_ahead(slab: Slab) -> bool:
        return slab.overlapping or (slab.whole and not slab.complete)

    def take(self, need: Need) -> np.ndarray:
        """A new array of the rows or windows, decoding whatever is not here yet."""
        if slab := self._slabs.get(need.column):
            return slab.take(need.starts, need.length, need.valid)
        return need.column.fetch(need.starts, need.length, need.valid, self.files)

    def reserve(self, needs: Iterable[Need]) -> Lease | None:
        """Make room for what a later `take` needs. None if there is none until another lease ends."""
        holds: list[Hold] = []
        for need in needs:
            slab = self._slabs.get(need.column)
            if slab is not None and self._decodes_ahead(slab):
                hold = slab.hold(slab.blocks_of(need.starts, need.length, need.valid))
                if hold is None:
                    Lease(holds).release()
                    return None
                holds.append(hold)
        return Lease(holds)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """One pass over the data: files are checked at its start and closed at its end."""
        self.files.recheck()
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            if os.getpid() == self.pid:
                with self._lock:
                    self._users -= 1
                if not self._users:
                    self.files.close()


def _chunks(column: Column) -> BlockTable:
    edges = cut(column.segments, column.grain, len(column) // _MAX_BLOCKS)
    return BlockTable(edges[:-1], edges[1:])
