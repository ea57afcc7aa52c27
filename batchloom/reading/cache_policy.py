"""Deciding what to keep in memory for an order, from what a few samples request. Nothing is read or allocated."""

from dataclasses import replace

import numpy as np

from batchloom.io.store import maps_allowed
from batchloom.ranges import Ints, cut, range_of, spread
from batchloom.reading.access import (
    SPAN_BYTES,
    AccessPattern,
    CacheGroup,
    bytes_to_keep,
    chunks_of_samples,
    find_groups,
    reach_of_blocks,
    rows_of_blocks,
    rows_of_samples,
    touched_share,
)
from batchloom.reading.field import Field, FieldPart
from batchloom.reading.slabs import row_layout
from batchloom.reading.volumes import VolumeField
from batchloom.sizes import KIB, MIB, format_bytes

_DENSE_SHARE = 0.9  # where samples touch fewer of the chunks among them, the others must not be decoded along
_MOST_MAPPED = 16  # arrays: each costs every job a check of its file
_LARGE_READ_BYTES = 64 * KIB  # a seek costs little beside reading this much
_LONG_RUN_BYTES = 4 * KIB
_DISTANT_UNIT_BYTES = 4 * MIB
_SPANS_IN_MEMORY = 1024
_IN_ORDER_BYTES = 64 * MIB  # nothing is read twice, so only decoding ahead needs room:
_IN_ORDER_SPANS = 32  # this much, or two spans for each of many threads
_SPANS_IN_A_LANE = 16  # that fit the limit: two, for each of several fields
_FEW_SPANS = 2**14


def arrange(access: AccessPattern) -> list[CacheGroup]:
    groups = [group for group in find_groups(access) if group.total_bytes]
    _refuse_what_cannot_fit(groups, access.limit)
    volumes = [group for group in groups if isinstance(group.main, VolumeField)]
    rows = [group for group in groups if group not in volumes]
    # Boxes of plain volumes are read where they lie.
    volumes = [group for group in volumes if group.encoded]
    _arrange_rows(rows, replace(access, limit=access.limit // 8) if volumes else access)
    _give_slots_to_tiles(volumes, access.limit - sum(group.nbytes for group in rows) // 2)
    return groups


def _arrange_rows(groups: list[CacheGroup], access: AccessPattern) -> None:
    waiting = []
    for group in groups:
        group.may_map = _is_mappable(group)
        if not _better_unkept(group, access):
            waiting.append(group)
    # Orders count only the fields that have steps, and must find room for all that they count.
    room = access.limit + access.limit // 8
    if sum(group.total_bytes for group in waiting) <= room:
        for group in waiting:
            _keep_whole(group, access)
        return
    waiting = _keep_small_groups(waiting, access)
    kept = sum(group.nbytes for group in groups)
    if not _keep_wanted_rows(waiting, access, room - kept):
        _rotate(waiting, access, kept)


def _give_slots_to_tiles(groups: list[CacheGroup], room: int) -> None:
    """Each gets the same share of its tiles."""
    total = sum(group.total_bytes for group in groups)
    for group in groups:
        tiles = group.total_bytes // group.span_bytes
        own_room = room * group.total_bytes // total
        if total > room:
            own_room -= min(own_room // 2, own_room // 8 + tiles * SPAN_BYTES)  # for batches, and the slab's tables
        group.keeping = "lru"
        group.slots = min(tiles, max(1, own_room // group.span_bytes))


def _skips_chunks(group: CacheGroup, access: AccessPattern) -> bool:
    return access.samples < _DENSE_SHARE * len(group.main) and touched_share(group, access) < _DENSE_SHARE


def _keep_whole(group: CacheGroup, access: AccessPattern) -> None:
    """All its rows, unless the samples leave chunks between them untouched."""
    touched = None
    if group.encoded and access.block_edges is not None and _skips_chunks(group, access):
        touched = chunks_of_samples(group, access, access.limit)
    firsts, stops = touched or (group.main.edges[:1], group.main.edges[-1:])
    _keep(group, firsts, stops, access)


def _refuse_what_cannot_fit(groups: list[CacheGroup], limit: int) -> None:
    encoded = [each for group in groups for each in {f.key: f for f in group.fields}.values() if each.encoded]
    if not encoded:
        return
    largest = max(encoded, key=lambda each: each.least_bytes)
    # One chunk of each field must stay in memory at the same time.
    together = sum(each.least_bytes for each in encoded if _serves_several_batches(each))
    if largest.least_bytes <= limit and together <= limit + limit // 4:
        return
    needed = max(together, largest.least_bytes)
    others = f", and {format_bytes(needed)} with the other fields" if needed > largest.least_bytes else ""
    raise largest.coarsest.error(
        f"it is decoded {format_bytes(largest.least_bytes)} at a time{others}, more than memory_limit. "
        f"Set memory_limit={format_bytes(4 * needed // 3)} or more, "
        "or decode it once to disk with `cache_dir` and cache_decoded=True"
    )


def _serves_several_batches(field: Field) -> bool:
    return field.grain.max() > 1 and not field.in_heap and not isinstance(field, VolumeField)


def _is_mappable(group: CacheGroup) -> bool:
    if group.encoded or group.distant or len(group.main.parts) > _MOST_MAPPED or not maps_allowed():
        return False
    return all(row_layout(each, part) for each in group.fields for part in range(len(each.parts)))


def _better_unkept(group: CacheGroup, access: AccessPattern) -> bool:
    """Plain data that the page cache can keep for us, or that is read in large pieces anyway."""
    if group.may_map and (group.total_bytes <= access.limit or access.pattern == "scattered"):
        group.keeping = "mapped"
        return True
    if group.distant and group.total_bytes <= access.limit:
        return False
    large = group.row_bytes * group.sample_rows >= _LARGE_READ_BYTES
    overlapping = access.samples * group.sample_rows > 2 * len(group.main)
    return large and not (group.encoded or overlapping) and all(map(_rows_are_long_runs, group.main.parts))


def _rows_are_long_runs(part: FieldPart) -> bool:
    """Unlike those of a transposed array, or of one in narrow chunks."""
    array, axes = part
    if array.storage is None:
        return False
    run = array.stored.itemsize
    for axis in reversed(range(len(array.shape))):
        if array.shape[axis] > 1 and (axis in axes or array.storage.strides[axis] != run):
            return run >= _LONG_RUN_BYTES or set(range(axis + 1)) <= set(axes)
        run *= min(array.shape[axis], array.storage.tile[axis])
        if array.storage.tile[axis] < array.shape[axis]:
            return run >= _LONG_RUN_BYTES
    return True


def _keep_small_groups(groups: list[CacheGroup], access: AccessPattern) -> list[CacheGroup]:
    """Keep the smallest whole, up to an eighth of the limit, and return the others."""
    room = access.limit // 8
    large = []
    for group in sorted(groups, key=lambda group: group.total_bytes):
        room -= group.total_bytes
        if room >= 0:
            _keep_whole(group, access)
        else:
            large.append(group)
    return large


def _keep(group: CacheGroup, firsts: Ints, stops: Ints, access: AccessPattern) -> None:
    """Keep these ranges of rows, which are in order and apart. They load in units of whole chunks."""
    unit_bytes = max(_LARGE_READ_BYTES, min(group.total_bytes, access.limit) // _SPANS_IN_MEMORY)
    if group.distant and access.ranks == 1:  # it needs all rows before long, and each request has its price
        unit_bytes = max(unit_bytes, _DISTANT_UNIT_BYTES)
    edges = _chunk_edges(group, unit_bytes, access.limit)
    first_units = range_of(edges, firsts)
    counts = range_of(edges, stops - 1) - first_units + 1
    group.keeping = "resident"
    group.may_map = False
    group.units = spread(first_units, counts)
    group.firsts = np.maximum(firsts.repeat(counts), edges[group.units])
    group.stops = np.minimum(stops.repeat(counts), edges[group.units + 1])


def _chunk_edges(group: CacheGroup, span_bytes: int, limit: int) -> Ints:
    """The rows cut into spans of about this size. They are larger where chunks are, or a table of them would be."""
    main = group.main
    most_spans = max(_FEW_SPANS, limit // (16 * SPAN_BYTES))
    rows = max(span_bytes // max(1, group.row_bytes), len(main) // most_spans)
    if not group.encoded:
        return cut(main.edges, np.ones(len(main.parts), np.int64), rows)
    return cut(main.segments, main.grain, rows)


def _keep_wanted_rows(groups: list[CacheGroup], access: AccessPattern, room: int) -> bool:
    """Keep only the rows that the samples ask for, if those fit. That suits a held-out fraction, or a few `rows`."""
    if access.block_edges is None:
        return False
    sparse = any(group.encoded and _skips_chunks(group, access) for group in groups)
    for finder in (chunks_of_samples if sparse else rows_of_blocks, rows_of_samples, rows_of_blocks):
        wanted = [finder(group, access, room) for group in groups]
        found = [ranges for ranges in wanted if ranges is not None]
        if len(found) == len(groups) and sum(map(bytes_to_keep, groups, found)) <= room:
            for group, (firsts, stops) in zip(groups, found, strict=True):
                _keep(group, firsts, stops, access)
            return True
    return False


def _rotate(groups: list[CacheGroup], access: AccessPattern, kept: int) -> None:
    """Give slots to the groups that gain by them. Prefetched batches get the last eighth of the limit."""
    rotating = [group for group in groups if _choose_spans(group, access)]
    tables = sum(len(group.firsts) for group in rotating) * 2 * SPAN_BYTES  # the slab's, and the order's
    room = access.limit - access.limit // 8 - kept - min(tables, access.limit // 8)
    if (access.lanes + 1) * sum(group.span_bytes for group in rotating) > room:
        rotating = [group for group in rotating if group.encoded]  # plain rows can as well be read one by one
    together = sum(group.span_bytes for group in rotating)
    if access.pattern == "in order":
        room = min(room, max(_IN_ORDER_BYTES, (_IN_ORDER_SPANS + 2 * access.lanes) * together))
    one_fits = together + kept <= access.limit + access.limit // 4
    slots = max(room // max(1, together), 1 if one_fits else 0)
    for group in groups:
        if slots and group in rotating:
            group.keeping = "lru"
            group.slots = min(slots, len(group.firsts))
        elif group.may_map:
            group.keeping = "mapped"


def _choose_spans(group: CacheGroup, access: AccessPattern) -> bool:
    """Set a group's spans. False if it is better read directly."""
    wanted_rows = access.samples * group.sample_rows
    reach = reach_of_blocks(group, access) if access.pattern != "scattered" else None
    if reach is None or (group.encoded and _skips_chunks(group, access)):
        edges = _chunk_edges(group, 0, access.limit)
        group.firsts, group.stops = edges[:-1], edges[1:]
        # A span must be no more than a sample has to decode anyway, and hold something for other samples.
        minimal = group.span_bytes <= sum(each.least_bytes for each in group.fields)
        shared = group.band_rows > 1 or group.sample_rows > 1 or access.samples_at is not None
        return group.encoded and shared and (minimal or reach is not None)
    if group.band_rows == 1 and 2 * wanted_rows <= (reach[1] - reach[0]).sum():
        return False  # spans would be mostly rows that nobody wants
    if group.band_rows == 1 == group.sample_rows and group.encoded and group.row_bytes >= _LARGE_READ_BYTES:
        return False  # each chunk can be decoded straight into its batch
    if access.pattern == "blocks":
        group.by_home = True
        group.firsts, group.stops = reach
    else:
        span_bytes = max(_LARGE_READ_BYTES, access.limit // _SPANS_IN_MEMORY)
        edges = _chunk_edges(group, min(span_bytes, access.limit // (_SPANS_IN_A_LANE * access.lanes)), access.limit)
        group.firsts, group.stops = edges[:-1], edges[1:]
    return True
