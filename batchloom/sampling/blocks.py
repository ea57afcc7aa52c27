"""Cutting the data into blocks that suit its chunks and the memory, and choosing a shuffle."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np

from batchloom.ranges import Ints, c_strides, ceil_div, cut, distinct, edges_of, ints, range_of, spread, unravelled
from batchloom.sampling import frozen
from batchloom.sampling.frozen import SHARED_CHUNK_FACTOR, kept_whole
from batchloom.sampling.layout import Chunking, Layout
from batchloom.sampling.runs import Runs
from batchloom.sampling.streams import Streams, is_affordable, lanes_and_sweeps

ShuffleKind = Literal["global", "blocks", "none"]


@dataclass(frozen=True, eq=False)
class Blocks:
    """Block i has the samples from `edges[i]` to `edges[i + 1]`, or with `samples_at` those at these places."""

    edges: Ints
    block_bytes: int  # of the largest, decoded
    data_bytes: int
    fits: bool  # whether all blocks fit the memory limit at once
    samples_at: Callable[[Ints], Ints] | None = None

    @property
    def starts(self) -> Ints:
        return self.edges[:-1]


@dataclass(frozen=True, eq=False)
class SteppedChunking(Chunking):
    """The chunking of a field with its own `steps`: these offsets from a sample's row."""

    offsets: Ints
    shared: bool  # whether samples decode the same rows


@dataclass(frozen=True)
class Shuffle:
    """The settings that an order follows from, once "auto" is resolved. Checkpoints hold them."""

    kind: ShuffleKind
    memory_limit: int = 0
    block_size: int | None = None
    lanes: int = 0
    bucket_step: int = 0  # the samples in a step that `bucket` cut for
    braids: int = 0  # that the lanes form, if any
    sweeps: int = 0  # that the blocks form, if they are cut from streams

    @property
    def period(self) -> int:
        """Positions that are so far apart read the same lanes. Ranks that divide it have lanes of their own."""
        if not self.bucket_step:
            return max(1, self.lanes)
        # A bucket is sorted within each braid, unless that would leave a braid out of some steps.
        return self.braids if 0 < self.braids <= self.bucket_step else 1

    def saved(self) -> dict[str, Any]:
        """As a checkpoint holds it. `bucket_step`, `braids` and `sweeps` are there only when they are set."""
        settings = asdict(self)
        optional = "bucket_step", "braids", "sweeps"
        return {name: value for name, value in settings.items() if value or name not in optional}


def cut_blocks(layout: Layout, limit: int, block_size: int | None = None) -> Blocks:
    """Blocks of about `block_size` rows, or of a size that suits the limit. None spans two sources."""
    if isinstance(layout, GridLayout):
        return layout.grids.regroup(layout.samples, limit, block_size)

    samples = layout.samples
    fields = layout.fields or (_unknown_chunking(int(samples.stops[-1])),)
    total_bytes = sum(field.nbytes for field in fields)
    row_bytes = max(1, sum(field.row_bytes for field in fields))
    reach = _reach_in_blocks(layout, limit)

    segments, grain, fewest_rows = _shared_grain(fields, limit)
    stored_rows = int(segments[-1])
    if block_size is None:
        wanted_bytes = min(total_bytes, len(samples) * max(reach, samples.stride) * row_bytes)
        target_bytes = frozen.target_block_bytes(min(limit, wanted_bytes), [field.row_bytes for field in fields])
        target_rows = target_bytes // row_bytes
        overlap = max(0, reach - samples.stride)
        fewest_rows = max(fewest_rows, frozen.fewest_block_rows(stored_rows, limit, overlap))
        grain = grain * np.maximum(1, ceil_div(ints(fewest_rows), grain))
    else:
        target_rows = frozen.chosen_block_rows(block_size, stored_rows)
        grain = np.ones_like(grain)
    row_edges = cut(segments, grain, target_rows)
    sample_edges = distinct(np.concatenate([samples.below(row_edges), layout.source_edges]))

    block_rows = _rows_in_blocks(samples, sample_edges, reach, segments)
    block_bytes = int(block_rows.max()) * row_bytes
    fits = total_bytes <= limit or len(block_rows) * block_bytes <= limit
    data_bytes = min(total_bytes, int(block_rows.sum()) * row_bytes)
    if not data_bytes:  # the dataset says nothing of its storage
        data_bytes = len(samples) * row_bytes
    return Blocks(sample_edges, block_bytes, data_bytes, fits)


def cut_streams(layout: Layout, limit: int) -> Blocks:
    """Blocks that take no heed of those chunks which can be read in parts."""
    if isinstance(layout, GridLayout):
        return layout.grids.in_streams().regroup(layout.samples, limit, None)
    fields = []
    for field in layout.fields:
        if field.streams and is_affordable(field.streams, limit):
            field = replace(field, edges=field.streams.edges, grain=field.streams.grain)
        fields.append(field)
    return cut_blocks(replace(layout, fields=tuple(fields)), limit)


def in_sweeps(layout: Layout, usual: Shuffle, blocks: Blocks) -> Shuffle:
    """In place of a poor shuffle of these blocks, one of `cut_streams`, if that is any better."""
    limit = usual.memory_limit
    if usual.lanes >= frozen.GOOD_LANES or blocks.fits or usual.block_size is not None:
        return usual
    large = _large_fields(layout.fields, limit)
    streams = [field.streams for field in large if field.streams and is_affordable(field.streams, limit)]
    if isinstance(layout, GridLayout) and all(is_affordable(each, limit) for each in layout.grids.streams):
        streams = list(layout.grids.streams)
    if not streams:
        return usual
    parts = cut_streams(layout, limit)
    segments = min((len(field.grain) for field in large), default=0)
    lanes, sweeps = lanes_and_sweeps(streams, segments, limit, parts.block_bytes, parts.data_bytes)
    is_better = lanes > usual.lanes or blocks.block_bytes > limit
    return replace(usual, lanes=lanes, sweeps=sweeps) if is_better else usual


def _unknown_chunking(rows: int) -> Chunking:
    return Chunking(edges=ints([0, rows]), grain=ints([1]), row_bytes=frozen.UNKNOWN_ROW_BYTES, nbytes=0, singly=True)


def _rows_in_blocks(samples: Runs, sample_edges: Ints, reach: int, segments: Ints) -> Ints:
    """The stored rows from each block's first sample to the end of its last, which stays within its segment."""
    first_rows = samples.at(sample_edges[:-1])
    last_rows = samples.at(sample_edges[1:] - 1)
    segment_stops = segments[range_of(segments, last_rows) + 1]
    return np.minimum(last_rows + reach, segment_stops) - first_rows


def _large_fields(fields: tuple[Chunking, ...], limit: int) -> list[Chunking]:
    """Those that are not kept whole in memory, and so have a say in the blocks."""
    whole = kept_whole([field.nbytes for field in fields], limit)
    return [field for field, is_whole in zip(fields, whole, strict=True) if not is_whole]


def _reach_in_blocks(layout: Layout, limit: int) -> int:
    """The rows that a sample reaches over. Of fields with their own steps, the small ones have no say."""
    offsets = [field.offsets for field in _large_fields(layout.fields, limit) if isinstance(field, SteppedChunking)]
    if not offsets:
        return layout.reach
    return int(np.ptp(np.concatenate(offsets))) + 1


def _shared_grain(fields: tuple[Chunking, ...], limit: int) -> tuple[Ints, Ints, int]:
    """Segments, a grain for each, and the fewest rows in a block, so that no field is decoded much twice."""
    large = _large_fields(fields, limit)
    main = max(large or fields, key=_coarseness)
    grain = main.grain
    fewest_rows = 0
    for other in large:
        if np.array_equal(other.edges, main.edges):
            # Blocks end where the chunks of both fields do, unless that makes them far larger.
            common_grain = np.lcm(grain, other.grain)
            aligned = common_grain <= np.maximum(grain, SHARED_CHUNK_FACTOR * other.grain)
            grain = np.where(aligned, common_grain, grain)
            straddling_grain = int(other.grain[~aligned].max(initial=0))
            fewest_rows = max(fewest_rows, SHARED_CHUNK_FACTOR * straddling_grain)
        elif other.grain.max() > 1:
            fewest_rows = max(fewest_rows, SHARED_CHUNK_FACTOR * int(other.grain.max()))
    return main.edges, grain, fewest_rows


def _coarseness(field: Chunking) -> tuple[int, int]:
    """The bytes that decode together, then the field's size."""
    return int(field.grain.max()) * field.row_bytes, field.nbytes


def choose_shuffle(layout: Layout, blocks: Blocks, asked: object, limit: int, block_size: int | None) -> Shuffle:
    """Resolve the `shuffle` option. Left to us, it is global wherever that decodes each chunk about once."""
    if asked is False or layout.continuous:
        return Shuffle("none")
    if asked == "global":
        return Shuffle("global")
    lanes = frozen.lane_count(limit, blocks.block_bytes, blocks.data_bytes)
    if asked != "blocks" and (blocks.fits or _reads_singly(layout, limit, lanes)):
        return Shuffle("global")
    return Shuffle("blocks", limit, block_size, lanes)


def _reads_singly(layout: Layout, limit: int, lanes: int) -> bool:
    """Whether samples are large, and each can be read without decoding its neighbours."""
    large = _large_fields(layout.fields, limit)
    sample_bytes = 0
    for field in large:
        rows = len(field.offsets) if isinstance(field, SteppedChunking) else layout.reach
        sample_bytes += rows * field.row_bytes
        # Samples that share steps would each read them anew, where blocks read them once.
        if isinstance(field, SteppedChunking) and field.shared and lanes >= frozen.FEW_LANES:
            return False
    return all(field.singly for field in large) and sample_bytes >= frozen.LARGE_SAMPLE


@dataclass(frozen=True, eq=False)
class SampleGrids:
    """Samples that lie on grids, as patches do, where neighbours in space are far apart in their numbers.

    Grid i has the samples from `edges[i]`, in the C order of `shapes[i]`. Its first axis counts volumes.
    """

    edges: Ints
    shapes: Ints
    axes: tuple[frozen.GridAxis, ...]
    most_bytes: int  # of all volumes, decoded
    element_bytes: int  # of all that the patches cut, at one place in a volume
    streams: tuple[Streams, ...] = ()  # of each encoded field that is cut
    grows: bool = True  # whether a block may have more than one chunk

    def in_streams(self) -> "SampleGrids":
        """With a block for each few volumes that are cut from a stream, so that a sweep reads them in order."""
        volumes, *others = self.axes
        chunk = max(int(streams.grain.max()) for streams in self.streams)
        return replace(self, axes=(volumes._replace(chunk=chunk, aligned=chunk == 1), *others), grows=False)

    def regroup(self, samples: Runs, limit: int, block_size: int | None) -> Blocks:
        """Cut the grids into boxes of neighbouring samples, which are the blocks."""
        pieces = samples.split_at(self.edges)
        shapes = self._shapes_of(pieces)
        # Many volumes have one shape, and the search for a block's sides is done once for each shape.
        unique_shapes, shape_numbers = np.unique(shapes, axis=0, return_inverse=True)
        shape_numbers = shape_numbers.reshape(-1)

        shape_bytes = ints([self._bytes_of(shape) for shape in unique_shapes.tolist()])
        data_bytes = min(self.most_bytes, int(shape_bytes[shape_numbers].sum()))
        most_elements = frozen.grid_block_bytes(limit, data_bytes) // self.element_bytes if self.grows else 0
        sides = [frozen.grid_block(shape, self.axes, most_elements, block_size) for shape in unique_shapes.tolist()]
        block_bytes = max(map(self._bytes_of, sides))

        edges, samples_at = _cut_into_boxes(pieces.edges[:-1], shapes, ints(sides)[shape_numbers])
        return Blocks(edges, block_bytes, data_bytes, data_bytes <= limit, samples_at)

    def _bytes_of(self, shape: list[int]) -> int:
        return self.element_bytes * math.prod(map(frozen.decoded_length, self.axes, shape))

    def _shapes_of(self, pieces: Runs) -> Ints:
        """Each run of samples as a grid of its own: whole volumes, a section of one, or at worst a line."""
        grid = range_of(self.edges, pieces.firsts)
        offsets = pieces.firsts - self.edges[grid]
        whole = self.shapes[grid]
        shapes = np.ones_like(whole)
        shapes[:, -1] = pieces.counts
        for axis in reversed(range(whole.shape[1] - 1)):
            inner = whole[:, axis + 1 :].prod(1)
            is_section = (offsets % inner == 0) & (pieces.counts % inner == 0)
            shapes[is_section, axis] = (pieces.counts // inner)[is_section]
            shapes[is_section, axis + 1 :] = whole[is_section, axis + 1 :]
        return shapes


@dataclass(frozen=True, eq=False, kw_only=True)
class GridLayout(Layout):
    """The layout of samples that are points on `grids`, not rows."""

    grids: SampleGrids


def _cut_into_boxes(firsts: Ints, shapes: Ints, sides: Ints) -> tuple[Ints, Callable[[Ints], Ints]]:
    """Cut grids into boxes with these sides. Gives the boxes' edges among the places, and the sample at each place."""
    counts = ceil_div(shapes, sides)
    totals = counts.prod(1)
    grid = np.arange(len(shapes)).repeat(totals)
    numbers_in_grid = spread(np.zeros_like(totals), totals)
    corners = unravelled(numbers_in_grid, counts[grid]) * sides[grid]
    extents = np.minimum(sides[grid], shapes[grid] - corners)
    edges = edges_of(extents.prod(1))
    strides = c_strides(shapes)

    def samples_at(places: Ints) -> Ints:
        block = range_of(edges, places)
        cells = corners[block] + unravelled(places - edges[block], extents[block])
        return firsts[grid[block]] + (cells * strides[grid[block]]).sum(1)

    return edges, samples_at
