"""How an order asks for samples, and which rows that comes to, learnt from what a few of them request."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from batchloom.ranges import Ints, distinct
from batchloom.reading.field import Field, Request
from batchloom.reading.volumes import VolumeField

SPAN_BYTES = 64  # of a slab's tables, for each span

_SAMPLES_PROBED = 16  # to learn which fields there are
_NEIGHBOURS_PROBED = 1024  # to learn how much of their stretch of the data they touch
_PROBED_AT_A_TIME = 2**14
_MOST_SCANNED = 2**24  # samples, to find exactly the rows of a subset

Rows = tuple[Ints, Ints]  # the firsts and the ends of some ranges
Pattern = Literal["in order", "blocks", "scattered"]
Keeping = Literal["resident", "lru", "mapped", "direct"]


@dataclass(frozen=True, eq=False)
class AccessPattern:
    """How samples are going to be asked for."""

    limit: int
    samples: int
    request: Callable[[Ints], Iterable[Request]]
    pattern: Pattern = "scattered"
    lanes: int = 1  # the places in the data that are read side by side
    block_edges: Ints | None = None  # among the samples. None where they have no order
    samples_at: Callable[[Ints], Ints] | None = None  # if the edges are among places, as for patches: each one's sample
    ranks: int = 1  # that share the samples


@dataclass(eq=False)
class CacheGroup:
    """The fields that share some stored arrays, and how their rows are kept."""

    fields: list[Field]
    sample_rows: int  # that a sample asks for, in all its requests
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
        self.distant = any(part.array.file.distant for part in self.main.parts)
        if isinstance(self.main, VolumeField):
            self.total_bytes = self.main.decoded_bytes
        self.band_rows = int(self.main.grain.max()) if self.encoded else 1

    @property
    def span_bytes(self) -> int:
        if isinstance(self.main, VolumeField):
            return self.main.tiles.most_bytes
        return int((self.stops - self.firsts).max()) * self.row_bytes

    @property
    def nbytes(self) -> int:
        """The most that it holds."""
        if self.keeping == "resident":
            return min(self.total_bytes, int((self.stops - self.firsts).sum()) * self.row_bytes)
        return self.slots * self.span_bytes if self.keeping == "lru" else 0


def find_groups(access: AccessPattern) -> list[CacheGroup]:
    samples = distinct(np.arange(_SAMPLES_PROBED + 1) * (access.samples - 1) // _SAMPLES_PROBED)
    shared: dict[Hashable, list[Request]] = {}
    for request in access.request(samples):
        shared.setdefault(request.field.base_key, []).append(request)
    groups = []
    for requests in shared.values():
        unlike = {(request.starts.tobytes(), request.length): request for request in requests}.values()
        rows = sum(request.starts.size * (request.length or 1) for request in unlike)
        fields = list(dict.fromkeys(request.field for request in requests))
        groups.append(CacheGroup(fields, max(1, rows // len(samples))))
    return groups


def bytes_to_keep(group: CacheGroup, ranges: Rows) -> int:
    firsts, stops = ranges
    return int((stops - firsts).sum()) * group.row_bytes + len(firsts) * SPAN_BYTES


def rows_of_blocks(group: CacheGroup, access: AccessPattern, room: int) -> Rows | None:
    reach = reach_of_blocks(group, access)
    return None if reach is None else union(*reach)


def rows_of_samples(group: CacheGroup, access: AccessPattern, room: int) -> Rows | None:
    return _scanned(group, access, room, whole_chunks=False)


def chunks_of_samples(group: CacheGroup, access: AccessPattern, room: int) -> Rows | None:
    return _scanned(group, access, room, whole_chunks=True)


def _scanned(group: CacheGroup, access: AccessPattern, room: int, whole_chunks: bool) -> Rows | None:
    """The rows that all samples ask for, if they fit the room."""
    if access.samples > _MOST_SCANNED or (access.samples_at is None and access.samples * group.row_bytes > room):
        return None
    found = []
    for first in range(0, access.samples, _PROBED_AT_A_TIME):
        samples = np.arange(first, min(access.samples, first + _PROBED_AT_A_TIME))
        rows = _rows_requested(group, access, samples, whole_chunks)
        if rows is not None:
            found.append(rows)
            room -= bytes_to_keep(group, rows)
        if room < 0:
            return None
    return union(*map(np.concatenate, zip(*found, strict=True))) if found else None


def _rows_requested(group: CacheGroup, access: AccessPattern, samples: Ints, whole_chunks: bool) -> Rows | None:
    requests = list(requests_of(group, access, samples))
    if not requests:
        return None
    firsts = np.concatenate([request.starts.reshape(-1) for request in requests])
    stops = np.concatenate([request.stops.reshape(-1) for request in requests])
    if whole_chunks and group.encoded:
        firsts = group.main.band_of(firsts)[0]
        stops = group.main.band_of(stops - 1)[1]
    return union(firsts, stops)


def touched_share(group: CacheGroup, access: AccessPattern) -> float:
    """Of the rows among which some neighbouring samples lie, the share that is in chunks which they touch."""
    first = max(0, (access.samples - _NEIGHBOURS_PROBED) // 2)
    rows = _rows_requested(group, access, np.arange(first, min(access.samples, first + _NEIGHBOURS_PROBED)), True)
    if rows is None:
        return 1.0
    firsts, stops = rows
    return int((stops - firsts).sum()) / int(stops[-1] - firsts[0])


def union(firsts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    order = firsts.argsort(kind="stable")
    firsts = firsts[order]
    reach = np.maximum.accumulate(stops[order])
    apart = firsts[1:] > reach[:-1]
    return firsts[np.append(True, apart)], reach[np.append(apart, True)]


def requests_of(group: CacheGroup, access: AccessPattern, samples: Ints) -> Iterator[Request]:
    return (request for request in access.request(samples) if request.field in group.fields and request.starts.size)


def reach_of_blocks(group: CacheGroup, access: AccessPattern) -> Rows | None:
    """The first and the end row that each block's samples ask for. None unless later samples ask for later rows."""
    if access.block_edges is None or access.samples_at is not None:
        return None
    ends = np.column_stack([access.block_edges[:-1], access.block_edges[1:] - 1]).ravel()
    firsts = np.full(len(ends), len(group.main))
    stops = np.zeros(len(ends), np.int64)
    for start in range(0, len(ends), _PROBED_AT_A_TIME):
        some = slice(start, start + _PROBED_AT_A_TIME)
        count = len(ends[some])
        for request in requests_of(group, access, ends[some]):
            if request.starts.shape[:1] != (count,):
                return None
            np.minimum(firsts[some], request.starts.reshape(count, -1).min(1), out=firsts[some])
            np.maximum(stops[some], request.stops.reshape(count, -1).max(1), out=stops[some])
    firsts = firsts.reshape(-1, 2).min(1)
    stops = np.minimum(stops.reshape(-1, 2).max(1), len(group.main))
    return (firsts, stops) if (firsts < stops).all() and (np.diff(firsts) >= 0).all() else None
