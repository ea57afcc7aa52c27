"""Cutting the data into blocks that suit its chunks and the memory, and choosing a shuffle."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from batchloom.ranges import Ints, cut, distinct, ints, range_of
from batchloom.sampling import frozen
from batchloom.sampling.frozen import SHARED_CHUNK_FACTOR, kept_whole
from batchloom.sampling.grids import GridLayout
from batchloom.sampling.layout import Chunking, Layout

Kind = Literal["global", "blocks", "none"]


@dataclass(frozen=True, eq=False)
class Blocks:
    """Block i has the samples from `edges[i]` to `edges[i + 1]`, or with `samples_at` those at these places."""

    edges: Ints
    block_bytes: int  # of the largest, decoded
    data_bytes: int
    fits: bool
    samples_at: Callable[[Ints], Ints] | None = None

    @property
    def starts(self) -> Ints:
        return self.edges[:-1]


@dataclass(frozen=True, eq=False)
class SteppedChunking(Chunking):
    """Of a field in a dataset where each takes its own offsets from a sample's row."""

    offsets: Ints
    shared: bool  # whether samples decode the same rows


@dataclass(frozen=True)
class Shuffle:
    """The settings that an order follows from, once "auto" is resolved. Checkpoints hold them."""

    kind: Kind
    memory_limit: int = 0
    block_size: int | None = None
    lanes: int = 0
    bucket_step: int = 0  # the samples in a step that `bucket` cut for

    def saved(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value or name != "bucket_step"}


def cut_blocks(layout: Layout, limit: int, block_size: int | None = None) -> Blocks:
    if isinstance(layout, GridLayout):
        edges, samples_at, block_bytes, data_bytes = layout.grids.regroup(layout.samples, limit, block_size)
        return Blocks(edges, block_bytes, data_bytes, data_bytes <= limit, samples_at)
    samples = layout.samples
    total = sum(field.nbytes for field in layout.fields)
    span = _span_of_blocks(layout, limit)
    rows = int(samples.stops[-1])
    fields = layout.fields or (Chunking(ints([0, rows]), ints([1]), frozen.UNKNOWN_ROW_BYTES, 0, True),)
    row_bytes = max(1, sum(field.row_bytes for field in fields))
    wanted = min(total, len(samples) * max(span, samples.stride) * row_bytes)
    edges, grain, least = _shared_grain(fields, limit)
    if block_size is None:
        target = frozen.target_block_bytes(min(limit, wanted), [field.row_bytes for field in fields]) // row_bytes
        overlap = max(0, span - samples.stride)
        least = max(least, frozen.fewest_block_rows(int(edges[-1]), limit, overlap))
        grain = grain * np.maximum(1, -(-least // grain))
    else:
        target = frozen.chosen_block_rows(block_size, int(edges[-1]))
        grain = np.ones_like(grain)
    stored = cut(edges, grain, target)
    sample_edges = distinct(np.concatenate([samples.below(stored), layout.source_edges]))
    starts, lasts = samples.at(sample_edges[:-1]), samples.at(sample_edges[1:] - 1)
    stops = np.minimum(lasts + span, edges[range_of(edges, lasts) + 1])
    block_bytes = int((stops - starts).max()) * row_bytes
    fits = total <= limit or len(starts) * block_bytes <= limit
    data_bytes = min(total, int((stops - starts).sum()) * row_bytes) or len(samples) * row_bytes
    return Blocks(sample_edges, block_bytes, data_bytes, fits)


def _large_fields(fields: tuple[Chunking, ...], limit: int) -> list[Chunking]:
    whole = kept_whole([field.nbytes for field in fields], limit)
    return [field for field, kept in zip(fields, whole, strict=True) if not kept]


def _span_of_blocks(layout: Layout, limit: int) -> int:
    """The rows that a sample reaches over. Of fields with their own steps, the small ones have no say."""
    offsets = [field.offsets for field in _large_fields(layout.fields, limit) if isinstance(field, SteppedChunking)]
    return int(np.ptp(np.concatenate(offsets))) + 1 if offsets else layout.span


def _shared_grain(fields: tuple[Chunking, ...], limit: int) -> tuple[Ints, Ints, int]:
    """Segments, a grain for each, and the fewest rows in a block, so that no field is decoded much twice."""
    large = _large_fields(fields, limit)
    main = max(large or fields, key=lambda field: (int(field.grain.max()) * field.row_bytes, field.nbytes))
    grain, least = main.grain, 0
    for other in large:
        if np.array_equal(other.edges, main.edges):
            shared = np.lcm(grain, other.grain)
            aligned = shared <= np.maximum(grain, SHARED_CHUNK_FACTOR * other.grain)
            grain = np.where(aligned, shared, grain)
            least = max(least, SHARED_CHUNK_FACTOR * int(other.grain[~aligned].max(initial=0)))
        elif other.grain.max() > 1:
            least = max(least, SHARED_CHUNK_FACTOR * int(other.grain.max()))
    return main.edges, grain, least


def choose_shuffle(layout: Layout, blocks: Blocks, asked: object, limit: int, block_size: int | None) -> Shuffle:
    if asked is False or layout.continuous:
        return Shuffle("none")
    lanes = frozen.lane_count(limit, blocks.block_bytes, blocks.data_bytes)
    if asked == "global" or (asked != "blocks" and (blocks.fits or _reads_singly(layout, limit, lanes))):
        return Shuffle("global")
    return Shuffle("blocks", limit, block_size, lanes)


def _reads_singly(layout: Layout, limit: int, lanes: int) -> bool:
    large = _large_fields(layout.fields, limit)
    sample_bytes = 0
    for field in large:
        rows = len(field.offsets) if isinstance(field, SteppedChunking) else layout.span
        sample_bytes += rows * field.row_bytes
        # Samples that share steps would each read them anew, where blocks read them once.
        if isinstance(field, SteppedChunking) and field.shared and lanes >= frozen.FEW_LANES:
            return False
    return all(field.singly for field in large) and sample_bytes >= frozen.LARGE_SAMPLE


def limit_for_good_shuffle(blocks: Blocks, shuffle: Shuffle) -> int | None:
    """The `memory_limit` that a poor shuffle needs to become a good one."""
    if shuffle.kind != "blocks" or shuffle.lanes >= frozen.GOOD_LANES or blocks.fits:
        return None
    return frozen.limit_for_good_lanes(blocks.block_bytes, blocks.data_bytes)
