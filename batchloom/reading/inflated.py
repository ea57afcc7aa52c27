"""Carrying out the entries of a read plan whose chunks are deflated, and too large to decode in one piece."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from batchloom.kernel.load import load as load_entries
from batchloom.kernel.tables import (
    COLUMNS_PER_AXIS,
    EXTENTS,
    SOURCE_STRIDES,
    STORED_RANGE,
    TARGET_STRIDES,
    Bytes,
    PlanColumn,
)
from batchloom.ranges import Ints, ceil_div, distinct, spread, stretches
from batchloom.reading.loads import Load
from batchloom.reading.plan import ReadPlan
from batchloom.sizes import MIB
from batchloom.storage.files import File
from batchloom.storage.inflating import LAYERS, DamagedStream, Stream
from batchloom.storage.seek_points import GAP_BYTES, Wanted
from batchloom.storage.store import Store

LONG_STREAM_BYTES = 32 * MIB  # a shorter one is decoded whole for any part of it, unless a cache has planned otherwise
_MOST_ENTRIES = 2**16  # that are cut from a plan at a time


def streamed_entries(plan: ReadPlan, store: Store) -> np.ndarray | None:
    """Which entries of a plan in file order are better not left to the kernel, or None if there are none."""
    entries = plan.entries
    planned_keys = store.seek_points.plan.overlaps
    decoded_sizes = entries[:, PlanColumn.DECODED_SIZE]
    if not planned_keys and 2 * decoded_sizes.max() <= min(LONG_STREAM_BYTES, store.scratch):
        return None

    edges = _chunk_edges(entries)
    starts = entries[:, PlanColumn.SOURCE_START]
    reach = np.maximum.reduceat(starts + _reach(entries), edges[:-1]) - np.minimum.reduceat(starts, edges[:-1])
    is_mostly_unwanted = 2 * reach.repeat(np.diff(edges)) < decoded_sizes
    streamed = is_mostly_unwanted & (decoded_sizes > LONG_STREAM_BYTES)
    streamed |= decoded_sizes + entries[:, PlanColumn.SIZE] > store.scratch
    for number in distinct(plan.arrays).tolist() if planned_keys else ():
        if plan.planner.arrays[number].base.key in planned_keys:
            streamed |= plan.arrays == number
    streamed &= np.isin(entries[:, PlanColumn.CODEC], list(LAYERS))
    return streamed if streamed.any() else None


def streamed_parts(plan: ReadPlan) -> list[ReadPlan]:
    """Usually just the plan. But many scattered rows in Fortran's order come to too many runs of bytes for one pass."""
    if plan.entries.shape[1] == PlanColumn.AXES:
        return [plan]
    extents = plan.entries[:, EXTENTS]
    runs = np.minimum(_reach(plan.entries) // GAP_BYTES, extents.prod(axis=1) // extents.max(axis=1)) + 1
    return [plan.select(np.arange(first, stop)) for first, stop in stretches(runs, _MOST_ENTRIES)]


def run_streamed(load: Load, plan: ReadPlan) -> None:
    """In place of `load.run`, for the load of one of `streamed_parts`."""
    store = load.store
    first_entries = {}
    wanted = []
    for first, stop in pairwise(_chunk_edges(plan.entries).tolist()):
        entries = plan.entries[first:stop]
        array = plan.planner.arrays[plan.arrays[first]]
        chunk = entries[0].tolist()
        layers = LAYERS[chunk[PlanColumn.CODEC]]
        stream = Stream(
            load.files[chunk[PlanColumn.SOURCE]],
            offset=chunk[PlanColumn.OFFSET],
            size=max(0, chunk[PlanColumn.SIZE] - layers.checksum_bytes),
            decoded_size=chunk[PlanColumn.DECODED_SIZE] + layers.inner_checksum_bytes,
            crc=chunk[PlanColumn.PARAMETER] if layers.is_zip_member else None,
            has_fletcher32=bool(layers.checksum_bytes),
        )
        if layers.is_shuffled:
            shuffled_bytes = chunk[PlanColumn.DECODED_SIZE] + layers.shuffled_checksum_bytes
            entries = _in_byte_planes(entries, chunk[PlanColumn.ELEMENT_SIZE], shuffled_bytes)
        entries, edges, starts, stops = _in_ranges(entries, store.seek_points.plan.piece_bytes)
        wanted.append(Wanted(stream, starts, stops, array.base.key, partial(_copy, entries, edges, load.targets)))
        first_entries[stream] = first

    array_in_file = {stream.file: plan.planner.arrays[plan.arrays[first]] for stream, first in first_entries.items()}

    def read(file: File, offset: int, size: int) -> Bytes:
        with array_in_file[file].naming_errors():
            return store.read(file, offset, size)

    try:
        store.seek_points.read(wanted, read, store.count)
    except DamagedStream as damage:
        raise load.error(first_entries[damage.stream], damage.cause) from None


def _copy(entries: Ints, edges: list[int], targets: Sequence[Bytes], number: int, data: bytes) -> None:
    load_entries(entries[edges[number] : edges[number + 1]], [np.frombuffer(data, np.uint8)], targets)


def _chunk_edges(entries: Ints) -> Ints:
    is_new = (entries[1:, STORED_RANGE] != entries[:-1, STORED_RANGE]).any(axis=1)
    return np.flatnonzero(np.concatenate([[True], is_new, [True]]))


def _reach(entries: Ints) -> Ints:
    """The decoded bytes from each entry's first to its last."""
    return ((entries[:, EXTENTS] - 1) * entries[:, SOURCE_STRIDES]).sum(axis=1) + entries[:, PlanColumn.RUN]


def _cut(entries: Ints, axes: Ints, lengths: Ints) -> Ints:
    """Each entry in pieces of `lengths[i]` along its axis `axes[i]`."""
    counts = ceil_div(entries[:, EXTENTS][np.arange(len(entries)), axes], lengths)
    firsts = spread(np.zeros_like(counts), counts, lengths)
    pieces = entries.repeat(counts, axis=0)
    along = np.arange(len(pieces)), axes.repeat(counts)
    extents = pieces[:, EXTENTS]
    extents[along] = np.minimum(lengths.repeat(counts), extents[along] - firsts)
    pieces[:, PlanColumn.SOURCE_START] += firsts * pieces[:, SOURCE_STRIDES][along]
    pieces[:, PlanColumn.TARGET_START] += firsts * pieces[:, TARGET_STRIDES][along]
    return pieces


def _in_byte_planes(entries: Ints, width: int, shuffled_bytes: int) -> Ints:
    """Entries for bytes that are still shuffled: all first bytes of the elements come first, then all second ones."""
    unit = np.ones(len(entries), np.int64)
    entries = np.column_stack([entries, entries[:, PlanColumn.RUN], unit, unit])  # an axis for the bytes of a run
    entries[:, PlanColumn.RUN] = 1
    for axis in range(entries[:, EXTENTS].shape[1]):
        is_inside_element = entries[:, SOURCE_STRIDES][:, axis] < width
        lengths = np.where(is_inside_element, 1, entries[:, EXTENTS][:, axis])
        entries = _cut(entries, np.full(len(entries), axis), lengths)
    element, plane = np.divmod(entries[:, PlanColumn.SOURCE_START], width)
    entries[:, PlanColumn.SOURCE_START] = plane * (shuffled_bytes // width) + element
    entries[:, SOURCE_STRIDES] //= width
    return np.ascontiguousarray(entries[:, :-COLUMNS_PER_AXIS])


def _compact(entries: Ints, piece_bytes: int) -> Ints:
    """Entries cut until none reaches over much more than a piece, or over a gap that a seek might skip."""
    while entries.shape[1] > PlanColumn.AXES:
        extents = entries[:, EXTENTS]
        strides = np.where(extents > 1, entries[:, SOURCE_STRIDES], 0)
        axes = strides.argmax(axis=1)
        slowest = np.arange(len(entries)), axes
        extent, stride = extents[slowest], strides[slowest]
        inner_reach = _reach(entries) - (extent - 1) * stride
        lengths = np.where(stride > inner_reach + GAP_BYTES, 1, piece_bytes // np.maximum(1, stride))
        lengths = np.where(stride > 0, np.clip(lengths, 1, extent), extent)
        if (lengths == extent).all():
            break
        entries = _cut(entries, axes, lengths)
    return entries


def _in_ranges(entries: Ints, piece_bytes: int) -> tuple[Ints, list[int], list[int], list[int]]:
    """The entries of one chunk, as copies from ranges of its decoded bytes that are each about a piece long.

    Gives those entries, the edges of the ranges among them, and the starts and stops of the ranges.
    """
    entries = _compact(entries, piece_bytes)
    entries = entries[entries[:, PlanColumn.SOURCE_START].argsort(kind="stable")]
    starts = entries[:, PlanColumn.SOURCE_START].copy()
    sizes = _reach(entries)
    stops = np.maximum.accumulate(starts + sizes)
    is_apart = (starts[1:] > stops[:-1] + GAP_BYTES) | (np.diff(starts // piece_bytes) > 0)
    edges = np.flatnonzero(np.concatenate([[True], is_apart, [True]]))
    range_starts = starts[edges[:-1]]

    entries[:, : PlanColumn.TARGET] = 0
    entries[:, PlanColumn.OFFSET] = starts - range_starts.repeat(np.diff(edges))
    entries[:, PlanColumn.SIZE] = sizes
    return entries, edges.tolist(), range_starts.tolist(), stops[edges[1:] - 1].tolist()
