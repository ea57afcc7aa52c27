"""Deciding what to keep in memory for an order, from what a few samples request. Nothing is read or allocated."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from batchloom.io.store import maps_allowed
from batchloom.ranges import Ints, cut, distinct, edges_of, range_of, spread
from batchloom.reading.field import Field, Part, Request
from batchloom.reading.slabs import row_layout
from batchloom.sizes import KIB, MIB, format_bytes

_SAMPLES_PROBED = 16  # to learn which fields there are
_PROBED_AT_A_TIME = 2**14
_MOST_SCANNED = 2**24  # samples, to find exactly the rows of a subset
_SPAN_BYTES = 64  # of a slab's tables
_MOST_MAPPED = 16  # arrays: each costs every job a check of its file
_LARGE_READ_BYTES = 64 * KIB  # a seek costs little beside reading this much
_LONG_RUN_BYTES = 4 * KIB
_SPANS_IN_MEMORY = 1024
_IN_ORDER_BYTES = 64 * MIB  # nothing is read twice, so only decoding ahead needs room:
_IN_ORDER_SPANS = 32  # this much, or two spans for each of many threads
_SPANS_IN_A_LANE = 16  # that fit the limit: two, for each of several fields
_FEW_SPANS = 2**14

Pattern = Literal["in order", "blocks", "scattered"]
Keeping = Literal["resident", "lru", "mapped", "direct"]


@dataclass(frozen=True, eq=False)
class Access:
    """How samples are going to be asked for."""

    limit: int
    samples: int
    request: Callable[[Ints], Iterable[Request]]
    pattern: Pattern = "scattered"
    lanes: int = 1  # the places in the data that are read side by side
    block_edges: Ints | None = None  # among the samples. None where they have no order


@dataclass(eq=False)
class Group:
    """The fields that share some stored arrays, and how their rows are kept."""

    fields: list[Field]
    sample_rows: int  # the most that a sample asks of one field
    keeping: Keeping = "direct"
    firsts: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # of its spans
    stops: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    units: Ints | None = None
    slots: int = 0
    by_home: bool = False
    may_map: bool = False  # instead, while its files are in the page cache

    def __post_init__(self) -> None:
        self.main = self.fields[0]
        unlike = {each.key: each for each in self.fields}.values()
        self.row_bytes = sum(each.held_row_bytes for each in unlike)
        self.total_bytes = sum(each.held_bytes for each in unlike)
        self.encoded = any(part.array.encoded for part in self.main.parts)
        self.band_rows = int(self.main.grain.max()) if self.encoded else 1

    @property
    def span_bytes(self) -> int:
        return int((self.stops - self.firsts).max()) * self.row_bytes

    @property
    def nbytes(self) -> int:
        """The most that it holds."""
        if self.keeping == "resident":
            return min(self.total_bytes, int((self.stops - self.firsts).sum()) * self.row_bytes)
        return self.slots * self.span_bytes if self.keeping == "lru" else 0


def arrange(access: Access) -> list[Group]:
    groups = [group for group in _find_groups(access) if group.total_bytes]
    _refuse_what_cannot_fit(groups, access.limit)
    waiting = []
    for group in groups:
        group.may_map = _is_mappable(group)
        if not _better_unkept(group, access):
            waiting.append(group)
    # Orders count only the fields that have steps, and must find room for all that they count.
    room = access.limit + access.limit // 8
    if sum(group.total_bytes for group in waiting) > room:
        waiting = _keep_small_groups(waiting, access)
        if _keep_wanted_rows(waiting, access, room - sum(group.nbytes for group in groups)):
            return groups
        _rotate(waiting, access, kept=sum(group.nbytes for group in groups))
        return groups
    for group in waiting:
        _keep(group, group.main.edges[:1], group.main.edges[-1:], access)
    return groups


def _find_groups(access: Access) -> list[Group]:
    samples = distinct(np.arange(_SAMPLES_PROBED + 1) * (access.samples - 1) // _SAMPLES_PROBED)
    shared: dict[Hashable, list[Request]] = {}
    for request in access.request(samples):
        shared.setdefault(request.field.base_key, []).append(request)
    groups = []
    for requests in shared.values():
        rows = max(request.starts.size * (request.length or 1) for request in requests)
        fields = list(dict.fromkeys(request.field for request in requests))
        groups.append(Group(fields, max(1, rows // len(samples))))
    return groups


def _refuse_what_cannot_fit(groups: list[Group], limit: int) -> None:
    encoded = [each for group in groups for each in {f.key: f for f in group.fields}.values() if each.encoded]
    if not encoded:
        return
    largest = max(encoded, key=lambda each: each.least_bytes)
    # A chunk of several rows serves several batches, so one of each field must stay in memory.
    together = sum(each.least_bytes for each in encoded if each.grain.max() > 1 and not each.in_heap)
    if largest.least_bytes <= limit and together <= limit + limit // 4:
        return
    needed = max(together, largest.least_bytes)
    others = f", and {format_bytes(needed)} with the other fields" if needed > largest.least_bytes else ""
    raise largest.coarsest.error(
        f"it is decoded {format_bytes(largest.least_bytes)} at a time{others}, more than memory_limit. "
        f"Set memory_limit={format_bytes(4 * needed // 3)} or more"
    )


def _is_mappable(group: Group) -> bool:
    if group.encoded or len(group.main.parts) > _MOST_MAPPED or not maps_allowed():
        return False
    return all(row_layout(each, part) for each in group.fields for part in range(len(each.parts)))


def _better_unkept(group: Group, access: Access) -> bool:
    """Plain data that the page cache can keep for us, or that is read in large pieces anyway."""
    if group.may_map and (group.total_bytes <= access.limit or access.pattern == "scattered"):
        group.keeping = "mapped"
        return True
    large = group.row_bytes * group.sample_rows >= _LARGE_READ_BYTES
    overlapping = access.samples * group.sample_rows > 2 * len(group.main)
    return large and not (group.encoded or overlapping) and all(map(_rows_are_long_runs, group.main.parts))


def _rows_are_long_runs(part: Part) -> bool:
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


def _keep_small_groups(groups: list[Group], access: Access) -> list[Group]:
    """Keep the smallest whole, up to an eighth of the limit, and return the others."""
    room = access.limit // 8
    large = []
    for group in sorted(groups, key=lambda group: group.total_bytes):
        room -= group.total_bytes
        if room >= 0:
            _keep(group, group.main.edges[:1], group.main.edges[-1:], access)
        else:
            large.append(group)
    return large


def _keep(group: Group, firsts: Ints, stops: Ints, access: Access) -> None:
    """Keep these ranges of rows, which are in order and apart. They load in units of whole chunks."""
    unit_bytes = max(_LARGE_READ_BYTES, min(group.total_bytes, access.limit) // _SPANS_IN_MEMORY)
    edges = _chunk_edges(group, unit_bytes, access.limit)
    first_units = range_of(edges, firsts)
    counts = range_of(edges, stops - 1) - first_units + 1
    group.keeping = "resident"
    group.may_map = False
    group.units = spread(first_units, counts)
    group.firsts = np.maximum(firsts.repeat(counts), edges[group.units])
    group.stops = np.minimum(stops.repeat(counts), edges[group.units + 1])


def _chunk_edges(group: Group, span_bytes: int, limit: int) -> Ints:
    """The rows cut into spans of about this size. They are larger where chunks are, or a table of them would be."""
    main = group.main
    most_spans = max(_FEW_SPANS, limit // (16 * _SPAN_BYTES))
    rows = max(span_bytes // max(1, group.row_bytes), len(main) // most_spans)
    if not group.encoded:
        return cut(main.edges, np.ones(len(main.parts), np.int64), rows)
    return cut(main.segments, main.grain, rows)


def _keep_wanted_rows(groups: list[Group], access: Access, room: int) -> bool:
    """Keep only the rows that the samples ask for, if those fit. That suits a held-out fraction, or a few `rows`."""
    if access.block_edges is None:
        return False
    for finder in (_rows_of_blocks, _rows_of_samples):
        wanted = [finder(group, access, room) for group in groups]
        found = [ranges for ranges in wanted if ranges is not None]
        if len(found) == len(groups) and sum(map(_bytes_to_keep, groups, found)) <= room:
            for group, (firsts, stops) in zip(groups, found, strict=True):
                _keep(group, firsts, stops, access)
            return True
    return False


def _bytes_to_keep(group: Group, ranges: tuple[Ints, Ints]) -> int:
    firsts, stops = ranges
    return int((stops - firsts).sum()) * group.row_bytes + len(firsts) * _SPAN_BYTES


def _rows_of_blocks(group: Group, access: Access, room: int) -> tuple[Ints, Ints] | None:
    reach = _reach_of_blocks(group, access)
    return None if reach is None else _union(*reach)


def _rows_of_samples(group: Group, access: Access, room: int) -> tuple[Ints, Ints] | None:
    if access.samples > _MOST_SCANNED or access.samples * group.row_bytes > room:
        return None
    found = []
    for first in range(0, access.samples, _PROBED_AT_A_TIME):
        samples = np.arange(first, min(access.samples, first + _PROBED_AT_A_TIME))
        requests = list(_requests_of(group, access, samples))
        if requests:
            starts = np.concatenate([request.starts.reshape(-1) for request in requests])
            found.append(_union(starts, np.concatenate([request.stops.reshape(-1) for request in requests])))
            room -= _bytes_to_keep(group, found[-1])
        if room < 0:
            return None
    return _union(*map(np.concatenate, zip(*found, strict=True))) if found else None


def _union(firsts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    order = firsts.argsort(kind="stable")
    firsts = firsts[order]
    reach = np.maximum.accumulate(stops[order])
    apart = firsts[1:] > reach[:-1]
    return firsts[np.append(True, apart)], reach[np.append(apart, True)]


def _requests_of(group: Group, access: Access, samples: Ints) -> Iterator[Request]:
    return (request for request in access.request(samples) if request.field in group.fields and request.starts.size)


def _reach_of_blocks(group: Group, access: Access) -> tuple[Ints, Ints] | None:
    """The first and the end row that each block's samples ask for. None unless later samples ask for later rows."""
    assert access.block_edges is not None
    ends = np.column_stack([access.block_edges[:-1], access.block_edges[1:] - 1]).ravel()
    firsts = np.full(len(ends), len(group.main))
    stops = np.zeros(len(ends), np.int64)
    for start in range(0, len(ends), _PROBED_AT_A_TIME):
        some = slice(start, start + _PROBED_AT_A_TIME)
        count = len(ends[some])
        for request in _requests_of(group, access, ends[some]):
            if request.starts.shape[:1] != (count,):
                return None
            np.minimum(firsts[some], request.starts.reshape(count, -1).min(1), out=firsts[some])
            np.maximum(stops[some], request.stops.reshape(count, -1).max(1), out=stops[some])
    firsts = firsts.reshape(-1, 2).min(1)
    stops = np.minimum(stops.reshape(-1, 2).max(1), len(group.main))
    return (firsts, stops) if (firsts < stops).all() and (np.diff(firsts) >= 0).all() else None


def _rotate(groups: list[Group], access: Access, kept: int) -> None:
    """Give slots to the groups that gain by them. Prefetched batches get the last eighth of the limit."""
    rotating = [group for group in groups if _choose_spans(group, access)]
    room = access.limit - access.limit // 8 - kept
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


def _choose_spans(group: Group, access: Access) -> bool:
    """Set a group's spans. False if it is better read directly."""
    wanted_rows = access.samples * group.sample_rows
    reach = _reach_of_blocks(group, access) if access.pattern != "scattered" else None
    if reach is None:
        edges = _chunk_edges(group, 0, access.limit)
        group.firsts, group.stops = edges[:-1], edges[1:]
        # A span must be no more than a sample has to decode anyway, and hold something for other samples.
        minimal = group.span_bytes <= sum(each.least_bytes for each in group.fields)
        return group.encoded and minimal and (group.band_rows > 1 or group.sample_rows > 1)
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


def excess_decoding(groups: list[Group], access: Access) -> float:
    """About how many times an epoch decodes the bytes that its samples need, once it has loaded what it keeps."""
    needed = decoded = 0.0
    for group in groups:
        rows = min(len(group.main), access.samples * group.sample_rows)
        needed += rows * group.row_bytes
        if group.keeping != "resident":
            decoded += (_rows_decoded(group, access) if group.encoded else rows) * group.row_bytes
    return decoded / max(1, needed)


def _rows_decoded(group: Group, access: Access) -> float:
    mean_band = len(group.main) / (-(-np.diff(group.main.segments) // group.main.grain)).sum()
    one_by_one = access.samples * (group.sample_rows + mean_band - 1)
    reach = _reach_of_blocks(group, access) if access.pattern != "scattered" else None
    if group.keeping != "lru":
        return one_by_one
    if reach is None:
        return one_by_one * (1 - group.slots / len(group.firsts))
    firsts = group.main.band_of(reach[0])[0]
    stops = group.main.band_of(reach[1] - 1)[1]
    if not group.by_home:
        firsts, stops = _union(firsts, stops)
    once = float(edges_of(stops - firsts)[-1])
    return once if group.slots >= min(access.lanes, len(group.firsts)) else max(once, one_by_one)
