"""How an order asks for samples, and which rows that comes to, learnt from what a few of them request."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from batchloom.formats.array import Array
from batchloom.formats.chunks import KeyedChunks
from batchloom.formats.table import repeated_among
from batchloom.ranges import Ints, Ranges, distinct
from batchloom.reading.field import Field, Request, distinct_fields
from batchloom.reading.volumes import VolumeField
from batchloom.storage.handle import MadeFile

SPAN_BYTES = 64  # of a slab's tables, for each span

_SAMPLES_PROBED = 16  # to learn which fields there are
_NEIGHBOURS_PROBED = 1024  # to learn how much of their stretch of the data they touch
_PROBED_AT_A_TIME = 2**14  # samples, so that their requests take little memory
_MANY_ARRAYS = 1024
_MANY_CHUNKS = 2**14
_MOST_SCANNED = 2**24  # samples, to find exactly the rows of a subset

Pattern = Literal["in order", "blocks", "scattered"]
CachePolicy = Literal["resident", "lru", "mapped", "direct"]


@dataclass(frozen=True, eq=False)
class AccessPattern:
    """How samples are going to be asked for."""

    limit: int  # `memory_limit`, in bytes
    samples: int
    request: Callable[[Ints], Iterable[Request]]  # what these samples read
    pattern: Pattern = "scattered"
    lanes: int = 1  # the stretches of the data that this rank reads side by side
    block_edges: Ints | None = None  # among the samples. None where they have no order
    samples_at: Callable[[Ints], Ints] | None = None  # if the edges are among places, as for patches: each one's sample
    ranks: int = 1  # that share the samples
    shares_lanes: bool = False  # whether other ranks read this one's lanes too
    splits_blocks: bool = False  # whether this rank needs only a part of some of its few blocks
    in_sweeps: bool = False  # whether the blocks are cut from deflated streams


@dataclass(eq=False)
class CacheGroup:
    """The fields that share some stored arrays, and how their rows are cached. `cache_policy` fills that in."""

    fields: list[Field]
    sample_rows: int  # that a sample asks for, in all its requests
    policy: CachePolicy = "direct"
    firsts: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # of its spans
    stops: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    bundles: Ints | None = None  # for "resident": the spans of one bundle load together
    originals: Ints | None = None  # for "resident", if arrays repeat: for each span, the first that has its values
    slots: int = 0  # for "lru"
    by_block: bool = False  # whether its spans are the blocks of the shuffle
    may_map: bool = False  # instead, while its files are in the page cache
    streamed: bool = False  # whether its spans are cut from deflated streams

    def __post_init__(self) -> None:
        self.main = self.fields[0]
        held_fields = distinct_fields(self.fields)
        self.row_bytes = sum(held.held_row_bytes for held in held_fields)
        self.total_bytes = sum(held.held_bytes for held in held_fields)
        if isinstance(self.main, VolumeField):
            self.total_bytes = self.main.decoded_bytes
        self.encoded = any(part.array.encoded for part in self.main.parts.forms)
        self.distant = any(file.distant for file in self.main.arrays.files)
        self.band_rows = int(self.main.grain.max()) if self.encoded else 1  # the most that decode together

    def read_in_streams(self) -> None:
        self.streamed = True
        if isinstance(self.main, VolumeField):
            self.main = self.main.in_streams()
            self.total_bytes = self.main.decoded_bytes

    @property
    def starts_slowly(self) -> bool:
        """Whether a full job would open most files, or decode most of a copy on disk, before its first batch."""
        arrays = self.main.arrays
        return (
            len(arrays) > _MANY_ARRAYS
            or arrays.total(_keyed_chunks) > _MANY_CHUNKS
            or any(isinstance(file, MadeFile) and file.is_partial for file in arrays.files)
        )

    @cached_property
    def has_many_chunk_files(self) -> bool:
        """Then spans are small, or the first batch would wait for many files that it does not need."""
        return self.main.arrays.total(_chunk_files) > _MANY_CHUNKS

    @cached_property
    def original_parts(self) -> Ints | None:
        """For each part, the first that has its values, as where several sources name a file. None if all differ."""
        if len(self.main.parts) == 1:
            return None
        originals = np.arange(len(self.main.parts))
        first_with: dict[Hashable, int] = {}
        for number in repeated_among(self.main.arrays.identity_codes()).tolist():
            parts = [held.parts[number] for held in self.fields]
            originals[number] = first_with.setdefault(tuple((array.key, axes) for array, axes in parts), number)
        return None if (originals == np.arange(len(originals))).all() else originals

    @property
    def distinct_bytes(self) -> int:
        """Of all rows, with each array counted once."""
        if self.original_parts is None:
            return self.total_bytes
        rows = int(np.diff(self.main.edges)[distinct(self.original_parts)].sum())
        return self.total_bytes * rows // len(self.main)

    @property
    def span_bytes(self) -> int:
        """Of its largest span."""
        if isinstance(self.main, VolumeField):
            return self.main.tiles.most_bytes
        return int((self.stops - self.firsts).max()) * self.row_bytes

    @property
    def nbytes(self) -> int:
        """The most that it holds."""
        if self.originals is not None:
            return self.distinct_bytes
        if self.policy == "resident":
            return min(self.total_bytes, Ranges(self.firsts, self.stops).total * self.row_bytes)
        if self.policy == "lru":
            return self.slots * self.span_bytes
        return 0


def _keyed_chunks(array: Array) -> int:
    index = array.storage and array.storage.index
    return math.prod(index.grid) if isinstance(index, KeyedChunks) else 0


def _chunk_files(array: Array) -> int:
    index = array.storage and array.storage.index
    return _keyed_chunks(array) if isinstance(index, KeyedChunks) and index.are_read_whole else 0


def find_groups(access: AccessPattern) -> list[CacheGroup]:
    """The fields that samples request, grouped by the chunks that they lie in."""
    samples = distinct(np.arange(_SAMPLES_PROBED + 1) * (access.samples - 1) // _SAMPLES_PROBED)
    by_chunks: dict[Hashable, list[Request]] = {}
    for request in access.request(samples):
        by_chunks.setdefault(request.field.base_key, []).append(request)
    groups = []
    for requests in by_chunks.values():
        by_rows = {(request.starts.tobytes(), request.length): request for request in requests}
        rows = sum(request.starts.size * request.run_length for request in by_rows.values())
        fields = list(dict.fromkeys(request.field for request in requests))
        groups.append(CacheGroup(fields, sample_rows=max(1, rows // len(samples))))
    return groups


def bytes_to_keep(group: CacheGroup, rows: Ranges) -> int:
    return rows.total * group.row_bytes + len(rows.starts) * SPAN_BYTES


# Three ways to find the rows that an epoch needs. Each gives None if it cannot tell, or if they are beyond the room.


def rows_of_blocks(group: CacheGroup, access: AccessPattern, room: int) -> Ranges | None:
    """Quickly, from the ends of each block. It takes in all rows between them."""
    reach = reach_of_blocks(group, access)
    return None if reach is None else reach.union()


def rows_of_samples(group: CacheGroup, access: AccessPattern, room: int) -> Ranges | None:
    """Exactly, from every sample."""
    return _scan(group, access, room, whole_chunks=False)


def chunks_of_samples(group: CacheGroup, access: AccessPattern, room: int) -> Ranges | None:
    """From every sample, with all the rows that decode together with its own."""
    return _scan(group, access, room, whole_chunks=True)


def _scan(group: CacheGroup, access: AccessPattern, room: int, whole_chunks: bool) -> Ranges | None:
    if access.samples > _MOST_SCANNED:
        return None
    a_row_each = access.samples_at is None  # unlike patches, of which many share a row
    if a_row_each and access.samples * group.row_bytes > room:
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
    if not found:
        return None
    firsts = np.concatenate([rows.starts for rows in found])
    stops = np.concatenate([rows.stops for rows in found])
    return Ranges(firsts, stops).union()


def _rows_requested(group: CacheGroup, access: AccessPattern, samples: Ints, whole_chunks: bool) -> Ranges | None:
    requests = list(requests_of(group, access, samples))
    if not requests:
        return None
    firsts = np.concatenate([request.starts.reshape(-1) for request in requests])
    stops = np.concatenate([request.stops.reshape(-1) for request in requests])
    rows = Ranges(firsts, stops)
    if whole_chunks and group.encoded:
        rows = widened_to_chunks(group.main, rows)
    return rows.union()


def widened_to_chunks(stored: Field, rows: Ranges) -> Ranges:
    """With all the rows that decode together with them."""
    firsts, _ = stored.band_of(rows.starts)
    _, stops = stored.band_of(rows.stops - 1)
    return Ranges(firsts, stops)


def touched_share(group: CacheGroup, access: AccessPattern) -> float:
    """Of the rows among which some neighbouring samples lie, the share that is in chunks which they touch."""
    first = max(0, (access.samples - _NEIGHBOURS_PROBED) // 2)
    neighbours = np.arange(first, min(access.samples, first + _NEIGHBOURS_PROBED))
    rows = _rows_requested(group, access, neighbours, whole_chunks=True)
    if rows is None:
        return 1.0
    return rows.total / int(rows.stops[-1] - rows.starts[0])


def requests_of(group: CacheGroup, access: AccessPattern, samples: Ints) -> Iterator[Request]:
    return (request for request in access.request(samples) if request.field in group.fields and request.starts.size)


def reach_of_blocks(group: CacheGroup, access: AccessPattern) -> Ranges | None:
    """The first and the end row that each block's samples ask for. None unless later samples ask for later rows."""
    if access.block_edges is None or access.samples_at is not None:
        return None
    end_samples = np.column_stack([access.block_edges[:-1], access.block_edges[1:] - 1]).ravel()
    firsts = np.full(len(end_samples), len(group.main))
    stops = np.zeros(len(end_samples), np.int64)
    for start in range(0, len(end_samples), _PROBED_AT_A_TIME):
        probed = slice(start, start + _PROBED_AT_A_TIME)
        for request in requests_of(group, access, end_samples[probed]):
            rows = request.rows_by_sample(len(end_samples[probed]))
            if rows is None:
                return None
            firsts[probed] = np.minimum(firsts[probed], rows.starts)
            stops[probed] = np.maximum(stops[probed], rows.stops)

    firsts = firsts.reshape(-1, 2).min(axis=1)
    stops = np.minimum(stops.reshape(-1, 2).max(axis=1), len(group.main))
    in_order = (firsts < stops).all() and (np.diff(firsts) >= 0).all()
    return Ranges(firsts, stops) if in_order else None
