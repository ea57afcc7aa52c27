"""Getting the bytes of a plan's entries to the kernel: from local files, network mounts and URLs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from batchloom.errors import DataError
from batchloom.formats.array import Array
from batchloom.kernel.load import load as load_entries
from batchloom.kernel.tables import STORED_RANGE, Bytes, LoadError, LoadTotals, PlanColumn, Source
from batchloom.ranges import Ints, distinct, run_starts, stretches
from batchloom.sizes import MIB
from batchloom.storage.fetching import coalesce_ranges
from batchloom.storage.files import File, Unreadable
from batchloom.storage.handle import Handle, MadeFile, open_file_limit
from batchloom.storage.parallel import IN_FLIGHT
from batchloom.storage.store import Store

# Each thread keeps so many open, whatever the store's own bound.
_FILES_AT_A_TIME = min(32, max(4, (open_file_limit() or 0) // 256))
_FETCHED_AT_A_TIME = 16 * MIB  # by one thread, before it decodes them


@dataclass(eq=False, slots=True)
class Load:
    """Entries in file order, whose sources are numbers of `files`. Run it once, on any thread."""

    entries: Ints
    files: Sequence[Any]  # each a `File`, or each a `Source` that is ready for the kernel
    targets: Sequence[Bytes]
    store: Store
    locate: Callable[[int], tuple[Array, range]]  # the array and the rows that an entry is for, to name in an error
    through_map: bool = False
    chunk_name: Callable[[int], str] | None = None  # of an entry's chunk, if chunks have names

    def select(self, chosen: Ints) -> "Load":
        def locate(entry: int) -> tuple[Array, range]:
            return self.locate(chosen[entry])

        name = self.chunk_name
        chunk_name = None if name is None else lambda entry: name(int(chosen[entry]))
        return Load(self.entries[chosen], self.files, self.targets, self.store, locate, self.through_map, chunk_name)

    def error(self, entry: int, cause: Exception | str) -> DataError:
        """An error to raise. Only one that is caused by an `OSError` may call for another attempt."""
        array, rows = self.locate(entry)
        if isinstance(cause, EOFError):
            cause = "the file ends inside it: it is truncated"
        if not isinstance(cause, OSError):
            return array.damage(cause if self.chunk_name is None else f"{self.chunk_name(entry)}: {cause}", rows)
        error = array.error(f"the data from row {rows[0]} to row {rows[-1]} cannot be read: {cause}", rows)
        error.__cause__ = cause
        return error

    def run(self) -> None:
        if not isinstance(self.files[0], File):
            totals = self._decode(self.entries, self.files)
            self.store.count(**totals._replace(bytes_read=0)._asdict())  # whoever opened them has counted that
            return
        sources = self.entries[:, PlanColumn.SOURCE]
        starts = [0] if sources[0] == sources[-1] else run_starts(sources).tolist()
        edges = [*starts, len(sources)]
        files = [self.files[sources[start]] for start in starts]
        if not any(file.distant for file in files):
            self._read_locally(edges)
            return
        self.store.watch(*files)
        distances = np.repeat([file.distant + file.remote for file in files], np.diff(edges))
        for distance, read in enumerate([Load._read_locally, Load._read_side_by_side, Load._fetch]):
            if (distances == distance).any():
                read(self.select(np.flatnonzero(distances == distance)))

    def _read_locally(self, edges: list[int] | None = None) -> None:
        """`edges` are those of the files among the entries."""
        edges = edges or [*run_starts(self.entries[:, PlanColumn.SOURCE]).tolist(), len(self.entries)]
        for first in range(0, len(edges) - 1, _FILES_AT_A_TIME):
            self._read_files(edges[first : first + _FILES_AT_A_TIME + 1])

    def _read_files(self, edges: list[int]) -> None:
        starts = edges[:-1]
        files = [self.files[self.entries[start, PlanColumn.SOURCE]] for start in starts]
        for number, (start, stop) in enumerate(pairwise(edges)):  # the kernel is given only these files
            self.entries[start:stop, PlanColumn.SOURCE] = number

        def attempt() -> LoadTotals:
            handles = []
            sources: list[Source] = []
            for file, (start, stop) in zip(files, pairwise(edges), strict=True):
                try:
                    handles.append(handle := self.store.handle(file))
                    if isinstance(file, MadeFile):
                        _, offsets, sizes = self.entries[start:stop, STORED_RANGE].T
                        handle.provide(offsets, sizes, self.store)
                    sources.append(handle.mapped() if self.through_map else handle)
                except (Unreadable, OSError) as error:
                    raise self.locate(start)[0].error(error) from error
            try:
                return load_entries(self.entries[edges[0] : edges[-1]], sources, self.targets)
            except LoadError as failure:
                damage = self.error(edges[0] + failure.entry, failure.cause)
                raise damage from damage.__cause__
            finally:  # a change explains a failure, and spoils a success
                for start, handle in zip(starts, handles, strict=True):
                    self._check(start, handle)

        self.store.count(**self.store.with_retries(attempt, *files)._asdict())

    def _check(self, entry: int, handle: Handle) -> None:
        try:
            handle.check()
        except (Unreadable, OSError) as error:
            raise self.locate(entry)[0].error(error) from error

    def _read_side_by_side(self) -> None:
        """On a network mount, threads share the entries, which are cut only where one read would end anyway."""
        files, offsets, sizes = self.entries[:, STORED_RANGE].T
        apart = (np.diff(files) != 0) | (offsets[1:] > offsets[:-1] + 2 * sizes[:-1])
        starts = np.flatnonzero(np.append(True, apart))
        firsts = distinct(starts[np.arange(IN_FLIGHT) * len(starts) // IN_FLIGHT]).tolist()
        parts = [self.select(np.arange(first, stop)) for first, stop in pairwise([*firsts, len(files)])]
        self.store.fetcher.for_each(Load._read_locally, parts)

    def _fetch(self) -> None:
        """Behind a URL, the bytes are fetched in few requests, and decoded from memory."""
        entries = self.entries
        store = self.store
        new_chunk = np.append(True, (entries[1:, STORED_RANGE] != entries[:-1, STORED_RANGE]).any(axis=1))
        fetched_sizes = np.where(new_chunk, entries[:, PlanColumn.SIZE], 0)  # so that no stretch starts within a chunk
        for first, stop in stretches(fetched_sizes, _FETCHED_AT_A_TIME):
            in_memory = entries[first:stop].copy()
            coalesced = coalesce_ranges(*in_memory[:, STORED_RANGE].T)
            in_memory[:, PlanColumn.SOURCE] = 0
            in_memory[:, PlanColumn.OFFSET] = coalesced.buffer_offsets
            with store.fetcher.room_for(int(coalesced.sizes.sum())):
                fetched = store.fetcher.fetch(self.files, coalesced)
                store.count(**self._decode(in_memory, [fetched], first)._asdict())

    def _decode(self, entries: Ints, sources: Sequence[Source], first: int = 0) -> LoadTotals:
        """`entries` stand for the load's own from `first` on."""
        try:
            with self.store.decoders:
                return load_entries(entries, sources, self.targets)
        except LoadError as failure:
            raise self.error(first + failure.entry, failure.cause) from None
