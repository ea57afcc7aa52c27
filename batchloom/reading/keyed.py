"""Finding the chunks of a read plan that lie under keys, as Zarr's do."""

from collections.abc import Iterator

import numpy as np

from batchloom.formats.chunks import DamagedChunk, FoundChunks, KeyedChunks
from batchloom.kernel.tables import PlanColumn
from batchloom.ranges import grouped
from batchloom.reading.plan import ReadPlan
from batchloom.storage.files import Unreadable
from batchloom.storage.store import Store


def keys_of(plan: ReadPlan, entry: int) -> KeyedChunks:
    storage = plan.planner.arrays[plan.arrays[entry]].storage
    assert storage is not None and isinstance(storage.index, KeyedChunks)
    return storage.index


def found_plans(plan: ReadPlan, store: Store) -> Iterator[ReadPlan]:
    """Plans that together do the work of this one, and say where all their chunks lie."""
    if not plan.planner.any_keyed or not len(plan.entries):
        yield plan
        return
    for part in [plan] if len(plan.planner.arrays) == 1 else map(plan.select, grouped(plan.arrays)):
        if part.entries[0, PlanColumn.SOURCE] >= 0:
            yield part
            continue
        keys = keys_of(part, 0)
        number = int(part.arrays[0])
        try:
            for found in keys.find(~part.entries[:, PlanColumn.SOURCE], store):
                yield _with_places(part, found)
        except DamagedChunk as damage:
            rows = plan.planner.rows_of_chunk(number, damage.number)
            raise plan.planner.arrays[number].damage(f"{keys.name(damage.number)}: {damage.cause}", rows) from None
        except (Unreadable, OSError) as error:
            raise plan.planner.arrays[number].error(error) from error


def _with_places(plan: ReadPlan, found: FoundChunks) -> ReadPlan:
    entries = plan.entries.take(found.chosen, axis=0)
    chunks = ~entries[:, PlanColumn.SOURCE]
    sizes = found.sizes
    if entries[0, PlanColumn.CODEC] == 0:  # the plan has narrowed plain chunks to what is wanted
        sizes = np.where(sizes > 0, entries[:, PlanColumn.SIZE], 0)
    entries[:, PlanColumn.SOURCE] = found.source_of
    entries[:, PlanColumn.OFFSET] += found.offsets
    entries[:, PlanColumn.SIZE] = sizes
    return ReadPlan(plan.planner, entries, plan.arrays[found.chosen], found.sources, plan.through_map, chunks)
