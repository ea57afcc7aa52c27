"""Running read plans: their files are opened through the store, and the kernel does the rest."""

from collections.abc import Sequence

import numpy as np

from batchloom.errors import DataError
from batchloom.formats.array import Array, Box
from batchloom.formats.composed import ComposedArray
from batchloom.formats.container import Container
from batchloom.formats.detection import container_of
from batchloom.formats.dtypes import assign_by_name
from batchloom.formats.hdf5.variable import VariableArray
from batchloom.kernel.load import load as load_entries
from batchloom.kernel.tables import SOURCE_STRIDES, Bytes, LoadError, LoadTotals, PlanColumn
from batchloom.ranges import distinct, ints, run_starts
from batchloom.reading.heap import Heap
from batchloom.reading.plan import Boxes, Planner, ReadPlan
from batchloom.reading.remote import load_remote, load_side_by_side
from batchloom.storage.handle import Handle, maps_allowed
from batchloom.storage.store import Store

_FILES_AT_A_TIME = 4  # each thread keeps so many open, whatever the store's own bound


def as_bytes(values: np.ndarray) -> Bytes:
    """A view of the memory of a C-contiguous array."""
    return values.reshape(-1).view(np.uint8)


def load(plan: ReadPlan, targets: Sequence[Bytes], store: Store) -> None:
    """Carry out a plan. Safe from any thread."""
    written = plan.entries[:, PlanColumn.SIZE] > 0
    if not written.all():
        _fill(plan.select(~written), targets)
        plan = plan.select(written)
    if not len(plan.entries):
        return
    plan = plan.in_file_order()
    files = plan.planner.files
    numbers = [0] if len(files) == 1 else distinct(plan.entries[:, PlanColumn.SOURCE]).tolist()
    if any(files[number].distant for number in numbers):
        _load_distant(plan, targets, store)
    else:
        _load_local(plan, targets, store)


def _load_distant(plan: ReadPlan, targets: Sequence[Bytes], store: Store) -> None:
    """Files on a network mount are read by several threads at once, and those behind a URL are fetched."""
    numbers, file_of_entry = np.unique(plan.entries[:, PlanColumn.SOURCE], return_inverse=True)
    is_remote_file = np.array([plan.planner.files[number].remote for number in numbers.tolist()])
    remote = is_remote_file[file_of_entry]
    if not remote.all():
        load_side_by_side(plan.select(~remote), lambda part: _load_local(part, targets, store), store)
        plan = plan.select(remote)
    if len(plan.entries):
        try:
            load_remote(plan.entries, plan.planner.files, targets, store)
        except LoadError as failure:
            raise _error(plan, failure.entry, failure.cause) from None


def _load_local(plan: ReadPlan, targets: Sequence[Bytes], store: Store) -> None:
    files = plan.entries[:, PlanColumn.SOURCE]
    starts = [0] if files[0] == files[-1] else run_starts(files).tolist()
    edges = [*starts, len(files)]
    for first in range(0, len(starts), _FILES_AT_A_TIME):
        _load_files(plan, edges[first : first + _FILES_AT_A_TIME + 1], targets, store)


def _load_files(plan: ReadPlan, edges: list[int], targets: Sequence[Bytes], store: Store) -> None:
    """Load the entries from `edges[0]` to `edges[-1]`. Each of the other edges starts another file."""
    arrays = [plan.planner.arrays[plan.arrays[start]] for start in edges[:-1]]
    for number in range(len(arrays)):  # the kernel is given only these files
        plan.entries[edges[number] : edges[number + 1], PlanColumn.SOURCE] = number

    def attempt() -> LoadTotals:
        handles = [_handle(array, store) for array in arrays]
        sources = list(map(_map_of, arrays, handles)) if plan.through_map else handles
        try:
            return load_entries(plan.entries[edges[0] : edges[-1]], sources, targets)
        except LoadError as failure:
            cause = failure.cause if isinstance(failure.cause, OSError) else None  # which may call for another attempt
            raise _error(plan, edges[0] + failure.entry, failure.cause) from cause
        finally:  # a change explains a failure, and spoils a success
            for array, handle in zip(arrays, handles, strict=True):
                _check(array, handle)

    totals = store.with_retries(attempt, *(array.file for array in arrays))
    store.count(**totals._asdict())


def _handle(array: Array, store: Store) -> Handle:
    with array.naming_errors():
        return store.handle(array.file)


def _check(array: Array, handle: Handle) -> None:
    with array.naming_errors():
        handle.check()


def _map_of(array: Array, handle: Handle) -> Bytes:
    with array.naming_errors():
        return handle.mapped()


def mapped(array: Array, store: Store) -> Bytes:
    """All of an array's file, for one use."""
    with array.naming_errors():
        return store.with_retries(lambda: store.handle(array.file).mapped(), array.file)


def _error(plan: ReadPlan, entry: int, cause: Exception | str) -> DataError:
    number = int(plan.arrays[entry])
    array = plan.planner.arrays[number]
    rows = plan.planner.rows_at(number, int(plan.entries[entry, PlanColumn.OFFSET]))
    if isinstance(cause, OSError):
        return array.error(f"the data from row {rows[0]} to row {rows[-1]} cannot be read: {cause}", rows)
    if isinstance(cause, EOFError):
        return array.damage("the file ends inside it: it is truncated", rows)
    return array.damage(cause, rows)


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


def is_plannable(array: Array, store: Store) -> bool:
    """Whether the kernel can read the array, within the memory that one decode may take."""
    return array.storage is not None and array.base.scratch_bytes <= store.scratch


def read(array: Array, box: Box, store: Store, out: np.ndarray | None = None) -> np.ndarray:
    """The values in one box of any array, in `out` if given, which may be strided or wider. Safe from any thread."""
    if out is None:
        out = np.empty([side.stop - side.start for side in box], array.dtype)
    if not out.size:
        return out
    if is_plannable(array, store):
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
