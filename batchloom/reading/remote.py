"""Running read plans on files across a network, where what counts is how many reads wait at once."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from batchloom.kernel.load import load as load_entries
from batchloom.kernel.tables import STORED_RANGE, Bytes, LoadError, PlanColumn
from batchloom.ranges import Ints, distinct, stretches
from batchloom.reading.plan import ReadPlan
from batchloom.sizes import MIB
from batchloom.storage.fetching import coalesce_ranges
from batchloom.storage.files import File
from batchloom.storage.parallel import IN_FLIGHT
from batchloom.storage.store import Store

_FETCHED_AT_A_TIME = 16 * MIB  # by one thread, before it decodes them


def load_remote(entries: Ints, files: Sequence[File], targets: Sequence[Bytes], store: Store) -> None:
    """Fetch the bytes of entries that are in file order, and decode them from memory."""
    store.watch(*(files[number] for number in distinct(entries[:, PlanColumn.SOURCE]).tolist()))
    new_chunk = np.append(True, (entries[1:, STORED_RANGE] != entries[:-1, STORED_RANGE]).any(axis=1))
    fetched_sizes = np.where(new_chunk, entries[:, PlanColumn.SIZE], 0)  # so that no stretch starts within a chunk
    for first, stop in stretches(fetched_sizes, _FETCHED_AT_A_TIME):
        in_memory = entries[first:stop].copy()
        coalesced = coalesce_ranges(
            in_memory[:, PlanColumn.SOURCE], in_memory[:, PlanColumn.OFFSET], in_memory[:, PlanColumn.SIZE]
        )
        in_memory[:, PlanColumn.SOURCE] = 0
        in_memory[:, PlanColumn.OFFSET] = coalesced.buffer_offsets
        with store.fetcher.room_for(int(coalesced.sizes.sum())):
            fetched = store.fetcher.fetch(files, coalesced)
            try:
                with store.decoders:
                    totals = load_entries(in_memory, [fetched], targets)
            except LoadError as failure:
                raise LoadError(first + failure.entry, failure.cause) from None
        store.count(**totals._asdict())


def load_side_by_side(plan: ReadPlan, load: Callable[[ReadPlan], None], store: Store) -> None:
    """Share a plan in file order among threads, cutting it only where one read would end anyway."""
    files, offsets, sizes = plan.entries[:, STORED_RANGE].T
    apart = (np.diff(files) != 0) | (offsets[1:] > offsets[:-1] + 2 * sizes[:-1])
    starts = np.flatnonzero(np.append(True, apart))
    firsts = distinct(starts[np.arange(IN_FLIGHT) * len(starts) // IN_FLIGHT]).tolist()
    parts = [plan.select(np.arange(first, stop)) for first, stop in pairwise([*firsts, len(files)])]
    store.fetcher.for_each(load, parts)
