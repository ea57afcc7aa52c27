"""Deciding what to keep in memory for an order, from what a few samples request. Nothing is read or allocated.

Each group of fields gets one of four policies:

- "mapped": plain rows that the page cache holds for us.
- "resident": what fits the limit is decoded once, and stays.
- "lru": larger data takes turns in a few slots.
- "direct": nothing is kept, since no two batches share any work.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from batchloom.ranges import Ints, Ranges, ceil_div, cut, distinct, range_of, run_starts, spread
from batchloom.reading.access import (
    SPAN_BYTES,
    AccessPattern,
    CacheGroup,
    bytes_to_keep,
    chunks_of_samples,
    find_groups,
    reach_of_blocks,
    requests_of,
    rows_of_blocks,
    rows_of_samples,
    touched_share,
    widened_to_chunks,
)
from batchloom.reading.field import Field, FieldPart, distinct_fields
from batchloom.reading.mapped import row_layout, rows_in_memory
from batchloom.reading.streams import seek_plan
from batchloom.reading.volumes import VolumeField
from batchloom.sampling.streams import decoder_room
from batchloom.sizes import KIB, MIB, format_bytes
from batchloom.storage.handle import maps_allowed
from batchloom.storage.seek_points import SeekPlan

_DENSE_SHARE = 0.9  # where samples touch fewer of the chunks among them, the others must not be decoded along
_MOST_MAPPED = 16  # arrays: each costs every job a check of its file
_LARGE_READ_BYTES = 64 * KIB  # a seek costs little beside reading this much
_LONG_RUN_BYTES = 4 * KIB  # a page: a shorter run is not worth a read of its own
_DISTANT_BUNDLE_BYTES = 4 * MIB  # enough that a request's latency is small beside its transfer
_SPANS_IN_MEMORY = 1024  # the aim: many enough to load evenly, and few enough to search quickly
_IN_ORDER_BYTES = 64 * MIB  # nothing is read twice, so only decoding ahead needs room:
_IN_ORDER_SPANS = 32  # this much, or two spans for each of many threads
_SPANS_IN_A_LANE = 16  # that fit the limit: two, for each of several fields
_SPANS_IN_A_BLOCK = 32  # with fewer, whole blocks are read soon enough, and with less decoded twice
_FEW_SPANS = 2**14  # whose table is small under any limit
_ARRAYS_IN_A_SPAN = 8  # of many small ones. With more, the first batches would read much that they do not need
_TABLE_SHARE = 16  # a larger table may take one part in so many of the limit
_MANY_SPARE_SLOTS = 16  # with fewer, threads need them all to decode ahead
_AMPLE_BATCH_BYTES = 32 * MIB

_BLOCKS_PROBED = 16  # spread over the data, to estimate the tiles that a sample costs
_MOST_SAMPLES_PROBED = 4096  # of each


def _eighth(limit: int) -> int:
    """The part of the limit for small fields, for tables, or for prefetched batches. `frozen.kept_whole` has it too."""
    return limit // 8


def _with_tolerance(limit: int) -> int:
    """The most that memory may come to, before the data is refused."""
    return limit + limit // 4


def choose_policies(access: AccessPattern) -> list[CacheGroup]:
    """The groups of fields that samples read, each with its policy. What cannot fit the limit is refused."""
    groups = [group for group in find_groups(access) if group.total_bytes]
    _refuse_what_cannot_fit(groups, access.limit)
    volumes = [group for group in groups if isinstance(group.main, VolumeField)]
    rows = [group for group in groups if group not in volumes]
    # Boxes of plain volumes are read where they lie.
    volumes = [group for group in volumes if group.encoded]
    rows_limit = _eighth(access.limit) if volumes else access.limit
    _choose_for_rows(rows, replace(access, limit=rows_limit))
    rows_bytes = sum(group.nbytes for group in rows)
    decoder_bytes = _stream_where_needed(volumes, access)
    _give_slots_to_tiles(volumes, access.limit - rows_bytes // 2 - decoder_bytes)
    return groups


def _choose_for_rows(groups: list[CacheGroup], access: AccessPattern) -> None:
    waiting = []
    is_scattered = access.pattern == "scattered"
    for group in groups:
        group.may_map = _is_mappable(group)
        if _is_in_memory(group) or (group.may_map and (group.total_bytes <= access.limit or is_scattered)):
            group.policy = "mapped"
        elif not _is_read_in_large_pieces(group, access):
            waiting.append(group)

    # Orders count only the fields that have steps, and must find room for all that they count.
    room = access.limit + _eighth(access.limit)
    if sum(group.distinct_bytes for group in waiting) <= room:
        for group in waiting:
            _keep_whole(group, access)
        return
    waiting = _keep_small_groups(waiting, access)
    resident_bytes = sum(group.nbytes for group in groups)
    if not _keep_wanted_rows(waiting, access, room - resident_bytes):
        _give_slots(waiting, access, resident_bytes)


def _give_slots_to_tiles(groups: list[CacheGroup], room: int) -> None:
    """Each gets the same share of its tiles."""
    total = sum(group.total_bytes for group in groups)
    for group in groups:
        tiles = group.total_bytes // group.span_bytes
        own_room = room * group.total_bytes // total
        if total > room:
            for_batches_and_tables = _eighth(own_room) + tiles * SPAN_BYTES
            own_room -= min(own_room // 2, for_batches_and_tables)
        group.policy = "lru"
        group.slots = min(tiles, max(1, own_room // group.span_bytes))


def _skips_chunks(group: CacheGroup, access: AccessPattern) -> bool:
    """Whether the samples leave a good part of the chunks among them untouched."""
    return access.samples < _DENSE_SHARE * len(group.main) and touched_share(group, access) < _DENSE_SHARE


def _keep_whole(group: CacheGroup, access: AccessPattern) -> None:
    """All its rows, unless the samples leave chunks between them untouched."""
    parts = group.original_parts
    touched = None
    if parts is None and group.encoded and access.block_edges is not None and _skips_chunks(group, access):
        touched = chunks_of_samples(group, access, access.limit)
    all_rows = Ranges(group.main.edges[:1], group.main.edges[-1:])
    _keep(group, all_rows if touched is None else touched, access)
    if parts is not None:  # spans end where parts do, and equal parts are cut alike
        edges = group.main.edges
        shifts = edges[parts] - edges[:-1]
        group.originals = range_of(group.firsts, group.firsts + shifts[range_of(edges, group.firsts)])


def _refuse_what_cannot_fit(groups: list[CacheGroup], limit: int) -> None:
    if _chunks_fit(groups, limit):
        return
    groups = [group for group in groups if not group.main.streams.fit(limit)]
    if _chunks_fit(groups, limit):
        return
    largest = max(_encoded_fields(groups), key=lambda field: field.least_bytes)
    needed = max(_chunks_together(groups), largest.least_bytes)
    others = f", and {format_bytes(needed)} with the other fields" if needed > largest.least_bytes else ""
    advised = 4 * needed // 3  # with room for batches
    too_large = [field for field in _encoded_fields(groups) if field.least_bytes > limit or field is largest]
    can_copy = not any(field.read_dtype.hasobject for field in too_large)
    on_disk = ", or decode it once to disk with `cache_dir` and cache_decoded=True" if can_copy else ""
    raise largest.coarsest.error(
        f"it is decoded {format_bytes(largest.least_bytes)} at a time{others}, more than memory_limit. "
        f"Set memory_limit={format_bytes(advised)} or more{on_disk}"
    )


def _encoded_fields(groups: list[CacheGroup]) -> list[Field]:
    return [field for group in groups for field in distinct_fields(group.fields) if field.encoded]


def _chunks_together(groups: list[CacheGroup]) -> int:
    """One chunk of each field must stay in memory at the same time."""
    return sum(field.least_bytes for field in _encoded_fields(groups) if _serves_several_batches(field))


def _chunks_fit(groups: list[CacheGroup], limit: int) -> bool:
    each_fits = all(field.least_bytes <= limit for field in _encoded_fields(groups))
    return each_fits and _chunks_together(groups) <= _with_tolerance(limit)


def _stream_where_needed(groups: list[CacheGroup], access: AccessPattern) -> int:
    """If the order counts on it, or whole chunks do not fit. Returns the bytes that the decoders take."""
    if not access.in_sweeps and _chunks_fit(groups, access.limit):
        return 0
    streamed = [group for group in groups if group.main.streams.fit(access.limit)]
    for group in streamed:
        group.read_in_streams()
    return decoder_room(access.limit, sum(group.main.streams.decoders for group in streamed)) if streamed else 0


def seek_plan_of(groups: list[CacheGroup], access: AccessPattern) -> SeekPlan | None:
    """What the store is to keep for the groups that are streamed, if any are."""
    streamed = [group for group in groups if group.streamed]
    if not streamed:
        return None
    overlap = max(int((group.stops[:-1] - group.firsts[1:]).max(initial=0)) for group in streamed)
    return seek_plan([group.main.streams for group in streamed], access.limit, access.lanes, overlap)


def _serves_several_batches(field: Field) -> bool:
    return field.grain.max() > 1 and not field.in_heap and not isinstance(field, VolumeField)


def _is_in_memory(group: CacheGroup) -> bool:
    return all(rows_in_memory(field, part) is not None for field in group.fields for part in range(len(field.parts)))


def _is_mappable(group: CacheGroup) -> bool:
    if group.encoded or group.distant or len(group.main.parts) > _MOST_MAPPED or not maps_allowed():
        return False
    return all(row_layout(field, part) for field in group.fields for part in range(len(field.parts)))


def _is_read_in_large_pieces(group: CacheGroup, access: AccessPattern) -> bool:
    """Whether it is plain data whose samples are so large, and so far apart, that keeping them gains nothing."""
    if group.encoded:
        return False
    if group.distant and group.total_bytes <= access.limit:
        return False
    large = group.row_bytes * group.sample_rows >= _LARGE_READ_BYTES
    overlapping = access.samples * group.sample_rows > 2 * len(group.main)
    return large and not overlapping and all(map(_rows_are_long_runs, group.main.parts.forms))


def _rows_are_long_runs(part: FieldPart) -> bool:
    """Unlike those of a transposed array, or of one in narrow chunks."""
    array, axes = part
    if array.storage is None:
        return False
    run_bytes = array.stored.itemsize
    for axis in reversed(range(len(array.shape))):
        run_ends_here = axis in axes or array.storage.strides[axis] != run_bytes
        if array.shape[axis] > 1 and run_ends_here:
            is_whole_row = set(range(axis + 1)) <= set(axes)
            return run_bytes >= _LONG_RUN_BYTES or is_whole_row
        run_bytes *= min(array.shape[axis], array.storage.tile[axis])
        if array.storage.tile[axis] < array.shape[axis]:
            return run_bytes >= _LONG_RUN_BYTES
    return True


def _keep_small_groups(groups: list[CacheGroup], access: AccessPattern) -> list[CacheGroup]:
    """Keep the smallest whole, up to an eighth of the limit, and return the others."""
    room = _eighth(access.limit)
    large = []
    for group in sorted(groups, key=lambda group: group.distinct_bytes):
        room -= group.distinct_bytes
        if room >= 0:
            _keep_whole(group, access)
        else:
            large.append(group)
    return large


def _keep(group: CacheGroup, rows: Ranges, access: AccessPattern) -> None:
    """Make these rows resident. Their ranges are in order and apart, and they load in bundles of whole chunks."""
    firsts, stops = rows
    bundle_bytes = max(_LARGE_READ_BYTES, min(group.distinct_bytes, access.limit) // _SPANS_IN_MEMORY)
    if group.encoded and not group.distant and access.pattern == "blocks" and not access.shares_lanes:
        bundle_bytes //= access.ranks  # each rank needs only the rows of its own blocks
    if group.distant and access.ranks == 1:  # it needs all rows before long, and each request has its price
        bundle_bytes = max(bundle_bytes, _DISTANT_BUNDLE_BYTES)
    if group.has_many_chunk_files and access.pattern != "in order":
        bundle_bytes = 0
    edges = _chunk_edges(group, bundle_bytes, access.limit)
    first_bundles = range_of(edges, firsts)
    counts = range_of(edges, stops - 1) - first_bundles + 1
    group.policy = "resident"
    group.may_map = False
    group.bundles = spread(first_bundles, counts)
    group.firsts = np.maximum(firsts.repeat(counts), edges[group.bundles])
    group.stops = np.minimum(stops.repeat(counts), edges[group.bundles + 1])


def _chunk_edges(group: CacheGroup, span_bytes: int, limit: int) -> Ints:
    """The rows cut into spans of about this size. They are larger where chunks are, or a table of them would be."""
    main = group.main
    most_spans = max(_FEW_SPANS, limit // (_TABLE_SHARE * SPAN_BYTES))
    rows = max(span_bytes // max(1, group.row_bytes), len(main) // most_spans)
    if len(main.parts) > _FEW_SPANS and len(main) < rows * len(main.parts) and group.original_parts is None:
        # Many small arrays: neighbours in a file share a span, or the table would outweigh their catalog.
        rows = min(rows, _ARRAYS_IN_A_SPAN * len(main) // len(main.parts))
        firsts, _ = main.band_of(np.arange(0, len(main), rows))
        return distinct(np.concatenate([firsts, main.edges[run_starts(main.arrays.file_of)], [len(main)]]))
    if not group.encoded:
        return cut(main.edges, np.ones(len(main.parts), np.int64), rows)
    return cut(main.segments, main.streams.grain if group.streamed else main.grain, rows)


def _keep_wanted_rows(groups: list[CacheGroup], access: AccessPattern, room: int) -> bool:
    """Keep only the rows that the samples ask for, if those fit. That suits a held-out fraction, or a few `rows`."""
    if access.block_edges is None:
        return False
    sparse = any(group.encoded and _skips_chunks(group, access) for group in groups)
    finders = [chunks_of_samples, rows_of_samples, rows_of_blocks] if sparse else [rows_of_blocks, rows_of_samples]
    for find_rows in finders:
        wanted = [find_rows(group, access, room) for group in groups]
        found = [rows for rows in wanted if rows is not None]
        if len(found) == len(groups) and sum(map(bytes_to_keep, groups, found)) <= room:
            for group, rows in zip(groups, found, strict=True):
                _keep(group, rows, access)
            return True
    return False


def _give_slots(groups: list[CacheGroup], access: AccessPattern, resident_bytes: int) -> None:
    """Give LRU slots to the groups that gain by them. Prefetched batches get the last eighth of the limit."""
    resident_bytes += _stream_where_needed(groups, access)
    cached = [group for group in groups if _choose_spans(group, access)]
    table_bytes = sum(len(group.firsts) for group in cached) * 2 * SPAN_BYTES  # the slab's, and the order's
    room = access.limit - _eighth(access.limit) - resident_bytes - min(table_bytes, _eighth(access.limit))
    if (access.lanes + 1) * sum(group.span_bytes for group in cached) > room:
        cached = [group for group in cached if group.encoded]  # plain rows can as well be read one by one

    slot_bytes = sum(group.span_bytes for group in cached)  # of one slot in each group
    if access.pattern == "in order":
        useful_slots = _IN_ORDER_SPANS + 2 * access.lanes
        room = min(room, max(_IN_ORDER_BYTES, useful_slots * slot_bytes))
    elif access.pattern == "blocks" and all(group.by_block for group in cached):
        room -= _lent_to_batches(room - access.lanes * slot_bytes, slot_bytes, access.limit)
    slots = max(0, room // max(1, slot_bytes))
    if not slots and slot_bytes + resident_bytes <= _with_tolerance(access.limit):
        slots = 1

    for group in groups:
        if slots and group in cached:
            group.policy = "lru"
            group.slots = min(slots, len(group.firsts))
        elif group.may_map:
            group.policy = "mapped"


def _lent_to_batches(spare_bytes: int, slot_bytes: int, limit: int) -> int:
    """Of the slots that no lane needs, since small jobs are mostly Python. With more, blocks would be decoded twice."""
    if spare_bytes < _MANY_SPARE_SLOTS * slot_bytes:
        return 0
    return max(0, min(spare_bytes // 4, _AMPLE_BATCH_BYTES - _eighth(limit)))


def _choose_spans(group: CacheGroup, access: AccessPattern) -> bool:
    """Set a group's spans. False if it is better read directly."""
    reach = None if access.pattern == "scattered" else reach_of_blocks(group, access)
    if reach is None or _needs_parts_of_blocks(group, access, reach) or _fills_blocks_gradually(group, access, reach):
        _cut_into_spans(group, access, span_bytes=0)
        # A span must be no more than a sample has to decode anyway, and hold something for other samples.
        minimal = group.span_bytes <= sum(field.least_bytes for field in group.fields)
        shared = group.band_rows > 1 or group.sample_rows > 1 or access.samples_at is not None
        return group.encoded and shared and (minimal or reach is not None)

    if group.band_rows == 1:
        wanted_rows = access.samples * group.sample_rows
        if 2 * wanted_rows <= reach.total:
            return False  # spans would be mostly rows that nobody wants
        has_large_chunks = group.sample_rows == 1 and group.encoded and group.row_bytes >= _LARGE_READ_BYTES
        if has_large_chunks and not _fetches_whole_blocks(group, access, reach):
            return False  # each chunk can be decoded straight into its batch

    if access.pattern == "blocks":
        group.by_block = True
        group.firsts, group.stops = reach
    else:
        span_bytes = max(_LARGE_READ_BYTES, access.limit // _SPANS_IN_MEMORY)
        fitting_bytes = access.limit // (_SPANS_IN_A_LANE * access.lanes)
        _cut_into_spans(group, access, min(span_bytes, fitting_bytes))
    return True


def _needs_parts_of_blocks(group: CacheGroup, access: AccessPattern, blocks: Ranges) -> bool:
    """Whether whole blocks would be decoded in vain: samples skip chunks, ranks share them, or lanes evict them."""
    if not group.encoded or group.streamed:
        return False
    lanes_bytes = min(access.lanes, len(blocks.starts)) * int(blocks.lengths.max()) * group.row_bytes
    if access.pattern == "blocks" and group.band_rows > 1 and (access.splits_blocks or lanes_bytes > access.limit):
        return True
    return _skips_chunks(group, access)


def _fills_blocks_gradually(group: CacheGroup, access: AccessPattern, blocks: Ranges) -> bool:
    """Whether each block is many files, of which the first batch needs few. Parts of blocks need room to spare."""
    if not group.has_many_chunk_files or access.pattern != "blocks":
        return False
    block_rows = int(blocks.lengths.max())
    span_rows = int(np.diff(_chunk_edges(group, 0, access.limit)).max())
    lanes_fit = access.lanes * block_rows * group.row_bytes <= access.limit // 2
    return lanes_fit and block_rows >= _SPANS_IN_A_BLOCK * span_rows


def _fetches_whole_blocks(group: CacheGroup, access: AccessPattern, blocks: Ranges) -> bool:
    """Whether one request for each block can replace one for each sample, without fetching more bytes."""
    if not group.distant or access.pattern != "blocks":
        return False
    block_bytes = int(blocks.lengths.max()) * group.row_bytes
    lanes_fit = access.lanes * block_bytes <= access.limit // 2  # or blocks would be evicted, and fetched again
    return lanes_fit and not access.shares_lanes


def _cut_into_spans(group: CacheGroup, access: AccessPattern, span_bytes: int) -> None:
    edges = _chunk_edges(group, span_bytes, access.limit)
    group.firsts = edges[:-1]
    group.stops = edges[1:]


def excess_decoding(groups: Sequence[CacheGroup], access: AccessPattern) -> float:
    """About how many times an epoch decodes the bytes that its samples need, once it has loaded what it keeps."""
    needed = 0.0
    decoded = 0.0
    for group in groups:
        if isinstance(group.main, VolumeField):
            needed += min(group.total_bytes, access.samples * group.sample_rows * group.row_bytes)
            if group.encoded:
                decoded += _tiles_decoded(group, group.main, access) * group.span_bytes
            continue
        rows = min(len(group.main), access.samples * group.sample_rows)
        needed += rows * group.row_bytes
        if group.policy != "resident" and access.samples_at is None:
            rows_decoded = _rows_decoded(group, access) if group.encoded else rows
            decoded += rows_decoded * group.row_bytes
    return decoded / max(1, needed)


def _rows_decoded(group: CacheGroup, access: AccessPattern) -> float:
    field = group.main
    if group.streamed:
        return _rows_streamed(group, access)
    bands = ceil_div(np.diff(field.segments), field.grain).sum()
    mean_band_rows = len(field) / bands
    uncached = access.samples * (group.sample_rows + mean_band_rows - 1)
    if group.policy != "lru":
        return uncached

    reach = None if access.pattern == "scattered" else reach_of_blocks(group, access)
    if reach is None:
        hit_rate = group.slots / len(group.firsts)
        return uncached * (1 - hit_rate)

    chunks = widened_to_chunks(field, reach)
    if access.pattern == "in order":  # neighbouring blocks then share the chunk between them
        chunks = chunks.union()
    each_block_once = float(chunks.total)
    if not group.by_block:
        each_block_once *= touched_share(group, access)
    holds_all_lanes = group.slots >= min(access.lanes, len(group.firsts))
    return each_block_once if holds_all_lanes else max(each_block_once, uncached)


def _rows_streamed(group: CacheGroup, access: AccessPattern) -> float:
    rows = access.samples * group.sample_rows
    if access.pattern == "in order" or (group.by_block and access.in_sweeps):
        return min(rows, len(group.main))
    seeks = len(group.firsts) if group.by_block else access.samples * (1 - group.slots / len(group.firsts))
    return min(rows, len(group.main)) + seeks * group.main.streams.seek_rows(access.limit)


def _tiles_decoded(group: CacheGroup, field: VolumeField, access: AccessPattern) -> float:
    """Samples that are read close together share their tiles: those of a block, or else each alone."""
    if group.slots == len(field.tiles) or access.block_edges is None or access.pattern == "in order":
        return 0
    edges = access.block_edges
    probed_blocks = distinct(np.arange(_BLOCKS_PROBED) * (len(edges) - 1) // _BLOCKS_PROBED)
    tile_count = 0
    sample_count = 0
    for block in probed_blocks.tolist():
        places = np.arange(edges[block], min(edges[block + 1], edges[block] + _MOST_SAMPLES_PROBED))
        samples = places if access.samples_at is None else access.samples_at(places)
        tiles = np.concatenate([field.tiles.of_request(request) for request in requests_of(group, access, samples)])
        if access.pattern == "blocks":
            tiles = distinct(tiles)
        tile_count += len(tiles)
        sample_count += len(samples)

    in_an_epoch = access.samples * tile_count / sample_count
    if access.pattern == "scattered":
        hit_rate = group.slots / len(field.tiles)
        return in_an_epoch * (1 - hit_rate)
    return 0 if in_an_epoch <= group.slots else in_an_epoch
