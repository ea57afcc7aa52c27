"""Running read plans, and reading one box of any array."""

from collections.abc import Sequence

import numpy as np

from batchloom.formats.array import Array, Box
from batchloom.formats.composed import ComposedArray
from batchloom.formats.container import Container
from batchloom.formats.detection import container_of
from batchloom.formats.dtypes import assign_by_name
from batchloom.formats.hdf5.variable import VariableArray
from batchloom.kernel.load import load as load_entries
from batchloom.kernel.tables import SOURCE_STRIDES, Bytes, PlanColumn
from batchloom.ranges import ints
from batchloom.reading.heap import Heap
from batchloom.reading.inflated import run_streamed, streamed_entries, streamed_parts
from batchloom.reading.keyed import found_plans, keys_of
from batchloom.reading.loads import Load
from batchloom.reading.plan import Boxes, Planner, ReadPlan
from batchloom.storage.files import File
from batchloom.storage.handle import maps_allowed
from batchloom.storage.store import Store


def as_bytes(values: np.ndarray) -> Bytes:
    """A view of the memory of a C-contiguous array."""
    return values.reshape(-1).view(np.uint8)


def load(plan: ReadPlan, targets: Sequence[Bytes], store: Store) -> None:
    """Carry out a plan. Safe from any thread."""
    for found in found_plans(plan, store):
        _load_found(found, targets, store)


def _load_found(plan: ReadPlan, targets: Sequence[Bytes], store: Store) -> None:
    written = plan.entries[:, PlanColumn.SIZE] > 0
    if not written.all():
        _fill(plan.select(~written), targets)
        plan = plan.select(written)
    if not len(plan.entries):
        return
    plan = plan.in_file_order()
    streamed = streamed_entries(plan, store) if isinstance(plan.sources[0], File) else None
    if streamed is not None:
        for part in streamed_parts(plan.select(streamed)):
            run_streamed(_load_of(part, targets, store), part)
        plan = plan.select(~streamed)
    if len(plan.entries):
        _load_of(plan, targets, store).run()


def _load_of(plan: ReadPlan, targets: Sequence[Bytes], store: Store) -> Load:
    files = plan.entries[:, PlanColumn.SOURCE].copy()  # a load numbers them anew
    planner = plan.planner
    chunks = plan.chunks

    def locate(entry: int) -> tuple[Array, range]:
        number = int(plan.arrays[entry])
        offset = int(plan.entries[entry, PlanColumn.OFFSET])
        chunk = planner.chunk_at(number, offset, files[entry]) if chunks is None else chunks[entry]
        return planner.arrays[number], planner.rows_of_chunk(number, chunk)

    chunk_name = None if chunks is None else lambda entry: keys_of(plan, entry).name(int(chunks[entry]))
    return Load(plan.entries, plan.sources, targets, store, locate, plan.through_map, chunk_name)


def _fill(plan: ReadPlan, targets: Sequence[Bytes]) -> None:
    """Chunks that were never written hold their array's fill value."""
    numbers, sources = np.unique(plan.arrays, return_inverse=True)
    storages = [plan.planner.arrays[number].storage for number in numbers.tolist()]
    fills = [np.frombuffer(storage.fill, np.uint8) for storage in storages if storage is not None]
    entries = plan.entries
    entries[:, : PlanColumn.TARGET] = 0
    entries[:, PlanColumn.SOURCE] = sources
    entries[:, PlanColumn.SIZE] = entries[:, PlanColumn.RUN]
    entries[:, SOURCE_STRIDES] = 0
    load_entries(entries, fills, targets)


def read(array: Array, box: Box, store: Store, out: np.ndarray | None = None) -> np.ndarray:
    """The values in one box of any array, in `out` if given, which may be strided or wider. Safe from any thread."""
    if out is None:
        out = np.empty([side.stop - side.start for side in box], array.dtype)
    if not out.size:
        return out
    if array.storage is not None:
        in_place = out.dtype == array.stored and out.flags.c_contiguous
        stored = out if in_place else np.empty(out.shape, array.stored)
        _read_planned(array, box, store, stored)
        if not in_place:
            assign_by_name(out, stored)
    elif isinstance(array, VariableArray):
        references = read(array.references, box, store).reshape(-1)
        rows = range(box[0].start, box[0].stop) if box else range(1)
        values = Heap(store, room=0).values(array, references, np.full(out.size, rows.start), len(rows))
        out[...] = values.reshape(out.shape)
    elif isinstance(array, ComposedArray):
        array.compose(box, lambda inner, inner_box: read(inner, inner_box, store), out)
    elif array.base is array:
        with array.naming_errors():
            array.read_with_library(box, store, out)
    else:
        assign_by_name(out, array.pick(read(array.base, array.base_box(box), store), box))
    return out


def _read_planned(array: Array, box: Box, store: Store, out: np.ndarray) -> None:
    offset = array.run_of(box)
    if offset is not None:  # many small reads, as of audio, cannot afford a plan each
        with array.naming_errors():
            store.read_into(array.file, offset, as_bytes(out))
        return
    boxes = Boxes(
        arrays=ints([0]),
        corners=ints([[side.start for side in box]]),
        extents=ints([out.shape]),
        target_starts=ints([0]),
        target_strides=ints(out.strides),
    )
    planner = Planner([array], [range(len(box))])
    for plan in planner.plans(boxes, 0, maps_allowed()):
        load(plan, [as_bytes(out)], store)


def open_container(path: str) -> Container:
    """Open a file of any format, or raise `DataError`. The caller closes the container."""
    container = container_of(path)
    container.read = read
    return container
