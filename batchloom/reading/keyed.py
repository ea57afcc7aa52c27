"""Finding the chunks of a read plan that lie under keys, as Zarr's do."""

from collections.abc import Iterator

import numpy as np

from batchloom.formats.chunks import DamagedChunk, FoundChunks, KeyedChunks
from batchloom.kernel.tables import PlanColumn
from batchloom.ranges import distinct, grouped, spread
from batchloom.reading.plan import ReadPlan
from batchloom.storage.store import Store


def keys_of(plan: ReadPlan, entry: int) -> KeyedChunks:
    storage = plan.planner.arrays[plan.arrays[entry]].storage
    assert storage is not None and isinstance(storage.index, KeyedChunks)
    return storage.index


def found_plans(plan: ReadPlan, store: Store) -> Iterator[ReadPlan]:
    """Ordinary plans that together do the work of one for keyed chunks."""
    for same_array in grouped(plan.arrays) if len(plan.arrays) else ():
        chunks = ~plan.entries[same_array, PlanColumn.SOURCE]
        order = chunks.argsort(kind="stable")
        part = plan.select(same_array[order])
        chunks = chunks[order]
        keys = keys_of(part, 0)
        number = int(part.arrays[0])
        array = plan.planner.arrays[number]
        try:
            with array.naming_errors():
                for found in keys.find(distinct(chunks), store):
                    yield _with_places(part, chunks, found)
        except DamagedChunk as damage:
            rows = plan.planner.rows_of_chunk(number, damage.number)
            raise array.damage(f"{keys.name(damage.number)}: {damage.cause}", rows) from None


def _with_places(plan: ReadPlan, chunks: np.ndarray, found: FoundChunks) -> ReadPlan:
    """The entries of the chunks that were found. `chunks` has the number of each entry's, in ascending order."""
    firsts = chunks.searchsorted(found.numbers)
    counts = chunks.searchsorted(found.numbers, "right") - firsts
    chosen = spread(firsts, counts)
    entries = plan.entries[chosen]
    sizes = found.sizes.repeat(counts)
    is_plain = (entries[:, PlanColumn.CODEC] == 0) & (sizes > 0)  # the plan has narrowed those to what is wanted
    entries[:, PlanColumn.SOURCE] = found.source_of.repeat(counts)
    entries[:, PlanColumn.OFFSET] += found.offsets.repeat(counts)
    entries[:, PlanColumn.SIZE] = np.where(is_plain, entries[:, PlanColumn.SIZE], sizes)
    return ReadPlan(plan.planner, entries, plan.arrays[chosen], found.sources, plan.through_map, chunks[chosen])
