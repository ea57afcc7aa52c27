"""Every constant and rule that an order or a split depends on. Users' seeds and checkpoints rely on each bit.

Nothing here may change, and nothing here is for tuning: the cache, the jobs and the reads have numbers of their own.
The permutation itself is in `kernel/order.py`. `tests/support/released_orders.py` pins the result.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchloom.ranges import Ints, ceil_div, distinct, ints

Keys = NDArray[np.uint64]

# The hash

MASK = 2**64 - 1

# What is hashed with an epoch's key for each of its uses.
STRATUM_ORDER = 1
BLOCK_ORDER = 2
STREAM_SHIFT = 3
ROWS_IN_BLOCK = 4
PARTIAL_WEIGHT = 5
CLASS_QUOTAS = 6
ROWS_IN_CLASS = 7


def in_lanes(positions: Ints, length: int | Ints, lanes: int) -> Ints:
    """Cut a stream into equal lanes and take one from each in turn.

    10 in 3 lanes: 0 1 2 3 | 4 5 6 | 7 8 9  ->  0 4 7  1 5 8  2 6 9  3
    """
    shortest_lane, longer_lanes = divmod(length, lanes)
    step, lane = np.divmod(positions, lanes)
    lane_starts = lane * shortest_lane + np.minimum(lane, longer_lanes)
    return ints(lane_starts + step)


def in_braids(positions: Ints, length: int, braids: int, lanes: int) -> Ints:
    """For a stream that is read in `braids` lanes, the positions that cut each of those again, into `lanes` in all.

    12 in 2 braids of 2 lanes: 0 1 2 : 3 4 5 | 6 7 8 : 9 10 11  ->  0 6 3 9  1 7 4 10  2 8 5 11
    """
    shortest_braid, longer_braids = divmod(length, braids)
    step, braid = np.divmod(positions, braids)
    braid_lengths = shortest_braid + (braid < longer_braids)
    return in_lanes(step, braid_lengths, lanes // braids) * braids + braid


# The order of files, groups and default fields


def naturally_sorted(names: Iterable[str]) -> list[str]:
    """`2` before `10`. Names such as `1` and `01` tie, so they are put in plain order first."""
    return sorted(sorted(names), key=_natural_key)


def _natural_key(name: str) -> list[str | int]:
    """Text and numbers in turn. A digit such as `²` is a number of its own."""
    if name.isascii():
        pieces: list[str | int] = list(re.split(r"(\d+)", name))
        pieces[1::2] = map(int, pieces[1::2])
        return pieces
    key: list[str | int] = [""]
    for decimal, characters in groupby(unicodedata.normalize("NFD", name), str.isdecimal):
        if decimal:
            key += [int("".join(characters)), ""]
            continue
        for character in characters:
            if character.isdigit():
                key += [unicodedata.digit(character), ""]
            else:
                key[-1] = f"{key[-1]}{character}"
    return key


# How a field's storage counts

LARGE_SAMPLE = 2**16  # from this size on, a seek for each sample costs little beside reading it
OBJECT_BYTES = 112  # what Python and NumPy spend on each variable-length value
_PROBED_ROWS = 32  # that are read at set-up to estimate the size of variable-length values
_PROBED_VALUES = 64  # of each of those rows
_PROBED_SAMPLES = 256  # of a user's own dataset, whose requests are looked at
_SPARE_SHARE = 4  # a sample may decode one part in so many beyond what it needs, and still count as read alone
_SMALL_FIELDS_SHARE = 8  # one part in so many of the limit is for small fields, which are kept whole


def probed_rows(rows: int) -> list[int]:
    """The rows from which the size of variable-length values is estimated."""
    fractions = np.linspace(0, 1, _PROBED_ROWS, endpoint=False)
    return np.unique((fractions * rows).astype(np.int64)).tolist()


def probed_box(shape: tuple[int, ...], axes: tuple[int, ...], row: int) -> tuple[slice, ...]:
    """Only the first few values of a row, whose claimed size nothing has checked yet."""
    box = [slice(0, min(1, length)) for length in shape]
    box[-1:] = [slice(0, min(_PROBED_VALUES, length)) for length in shape[-1:]]
    indices = divmod(row, shape[axes[1]]) if len(axes) == 2 else (row,)
    for axis, index in zip(axes, indices, strict=False):
        box[axis] = slice(index, index + 1)
    return tuple(box)


def object_bytes(itemsize: int, probed_bytes: int, probed_values: int) -> int:
    """What one variable-length value takes in memory, on average."""
    return itemsize + OBJECT_BYTES + probed_bytes // max(1, probed_values)


def probed_samples(length: int) -> Ints:
    """The samples whose requests show how a user's own dataset lies in its fields."""
    return distinct(np.arange(_PROBED_SAMPLES + 1) * (length - 1) // _PROBED_SAMPLES)


def plain_chunks(tile: tuple[int, ...], shape: tuple[int, ...], all_written: bool) -> tuple[int, ...]:
    """What counts as a chunk of an unfiltered array that is read without h5py: a row, if that is a run of bytes."""
    holds_whole_rows = tile[1:] == shape[1:]
    return (1, *tile[1:]) if all_written and holds_whole_rows else tile


def flattened_chunk(shape: tuple[int, ...], chunks: tuple[int, ...], one_run: bool) -> int:
    """What counts as a chunk when the rows of a two-dimensional array are laid end to end."""
    rows, width = shape
    if one_run:
        return 1
    if rows == 1:
        return max(1, chunks[1])
    return max(1, min(rows, chunks[0]) * width)


_CHUNKS_IN_SPARSE_GRAIN = 4  # rows end anywhere in a chunk, so reading them decodes one more: a quarter
_ARRAYS_IN_SPARSE_LINE = 3  # the indices, the values and their pair


def sparse_chunk(lines: int, entries: int, chunk_entries: int) -> int:
    """How many rows of a CSR matrix count as a chunk, if its values are stored in chunks of so many."""
    if chunk_entries == 1:
        return 1
    lines_in_grain = _CHUNKS_IN_SPARSE_GRAIN * chunk_entries * lines // max(1, entries)
    return max(1, min(lines, lines_in_grain))


def sparse_line_bytes(lines: int, entries: int, width: int, value_bytes: int) -> int:
    """What a row of a CSR matrix takes in memory, on average."""
    index_bytes = 2 if width <= 2**16 else 4
    entry_bytes = entries * (index_bytes + value_bytes)
    return entry_bytes // max(1, lines) + _ARRAYS_IN_SPARSE_LINE * OBJECT_BYTES


def segments_of(lengths: Sequence[int], sides: Sequence[int]) -> tuple[list[int], int]:
    """The rows in each segment of an array, and how many decode together: the grain.

    `lengths` and `sides` are the array's and its chunks', along the axes that number rows.
    """
    rows = math.prod(lengths)
    if not sides:
        return [rows], 1
    if len(sides) == 1:
        return [rows], sides[0]
    trajectories, steps = lengths
    if sides[0] > 1:
        return [rows], max(1, sides[0] * steps)
    if steps % sides[1]:  # chunks start afresh with each trajectory
        return [steps] * trajectories, sides[1]
    return [rows], sides[1]


def reads_singly(grain: int, row_bytes: int, reach: int) -> bool:
    """Whether a sample that reaches over so many rows can be read without decoding much of its neighbours."""
    spare_bytes = (grain - 1) * row_bytes
    if spare_bytes == 0:
        return True
    sample_bytes = reach * row_bytes
    return sample_bytes >= LARGE_SAMPLE and _SPARE_SHARE * spare_bytes <= sample_bytes


def kept_whole(sizes: Sequence[int], limit: int) -> list[bool]:
    """Which fields have no say in the blocks: all if they fit, else the smallest, up to an eighth of the limit."""
    if sum(sizes) <= limit:
        return [True] * len(sizes)
    kept = [False] * len(sizes)
    room = limit // _SMALL_FIELDS_SHARE
    for field in sorted(range(len(sizes)), key=sizes.__getitem__):
        room -= sizes[field]
        kept[field] = room >= 0
    return kept


# Blocks and lanes

UNKNOWN_ROW_BYTES = 2**10  # for a dataset that says nothing of its storage
SHARED_CHUNK_FACTOR = 8  # a block is this many times what it shares with the next, so that little is decoded twice
GOOD_LANES = 24  # with fewer, data sorted by label trains measurably worse
FEW_LANES = 8  # the most below `GOOD_LANES` that divide among 2, 4 and 8 ranks
BRAID_LANES = 8  # the blocks that a rank's own batch mixes at least
MOST_LANES = 2**20  # that a user may ask for

_MIN_BLOCK_BYTES = 2**16  # a smaller read is mostly overhead
_BLOCKS_IN_MEMORY = 1024  # the aim: enough for a few hundred lanes
_FEWEST_BLOCKS_IN_MEMORY = 128  # where many fields ask for larger blocks: still enough for a good shuffle
_MINOR_FIELD_SHARE = 16  # a field with less than one part in so many of a row does not ask for larger blocks
_BLOCKS_IN_A_LANE = 5  # with fewer, too many are shared by two lanes
_LIMIT_FOR_A_LANE = Fraction(8, 3)  # in blocks: a lane holds two, and all lanes get three quarters of the limit

# An epoch's order has a table of its blocks, so their number is bounded.
_MAX_BLOCKS = 2**20
_MAX_CHOSEN_BLOCKS = 16 * _MAX_BLOCKS  # where the user has set `block_size`
_LIMIT_PER_LISTED_BLOCK = 2**10  # bytes: a small limit allows only a small table
_BLOCKS_ALWAYS_ALLOWED = 2**14  # whatever the limit


def target_block_bytes(room: int, field_row_bytes: Sequence[int]) -> int:
    """Each field of a block is a read of its own, so many fields want larger blocks, while lanes stay plenty."""
    row_bytes = max(1, sum(field_row_bytes))
    major_fields = sum(_MINOR_FIELD_SHARE * size >= row_bytes for size in field_row_bytes)
    for_many_fields = min(_MIN_BLOCK_BYTES * major_fields, room // _FEWEST_BLOCKS_IN_MEMORY)
    return max(_MIN_BLOCK_BYTES, room // _BLOCKS_IN_MEMORY, for_many_fields)


def fewest_block_rows(rows: int, limit: int, overlap: int) -> int:
    """A block also decodes the `overlap` of its last window, and there must not be too many blocks."""
    by_limit = max(_BLOCKS_ALWAYS_ALLOWED, limit // _LIMIT_PER_LISTED_BLOCK)
    most_blocks = min(_MAX_BLOCKS, by_limit)
    return max(SHARED_CHUNK_FACTOR * overlap, rows // most_blocks)


def chosen_block_rows(block_size: int, rows: int) -> int:
    """The user's `block_size`, unless that makes too many blocks."""
    return max(block_size, rows // _MAX_CHOSEN_BLOCKS)


def lane_count(limit: int, block_bytes: int, data_bytes: int) -> int:
    """The largest of 1, 2, 4, 8, 24, 48, 96, ... that suits. Multiples of 24 divide among 2, 3, 4, 6 and 8 ranks."""
    by_data = max(FEW_LANES, data_bytes // (_BLOCKS_IN_A_LANE * block_bytes))
    most = min(_lanes_that_fit(limit, block_bytes), by_data)
    if most >= GOOD_LANES:
        return GOOD_LANES * _largest_power_of_two(most // GOOD_LANES)
    return min(FEW_LANES, _largest_power_of_two(most))


def braid_lanes(limit: int, block_bytes: int) -> int:
    """The lanes in a braid. One rank must hold them all."""
    return min(BRAID_LANES, _lanes_that_fit(limit, block_bytes))


def braids_of_a_rank(usual_lanes: int, ranks: int, epoch_blocks: int) -> int:
    """Enough that a step mixes as many blocks as it would on one rank, where the epoch has blocks for that."""
    lanes_with_one_each = BRAID_LANES * ranks
    by_data = epoch_blocks // (_BLOCKS_IN_A_LANE * lanes_with_one_each)
    return max(1, min(ceil_div(usual_lanes, lanes_with_one_each), by_data))


def _lanes_that_fit(limit: int, block_bytes: int) -> int:
    return max(1, limit // (_LIMIT_FOR_A_LANE * block_bytes))


def limit_for_good_lanes(block_bytes: int, data_bytes: int) -> int:
    """About the least limit at which `lane_count` gives a good shuffle, or the data fits."""
    if data_bytes < _BLOCKS_IN_A_LANE * GOOD_LANES * block_bytes:
        return data_bytes
    return math.floor(_LIMIT_FOR_A_LANE * GOOD_LANES * block_bytes)


def _largest_power_of_two(most: int) -> int:
    return 1 << (most.bit_length() - 1)


def weighted_count(samples: int, weight: float) -> int:
    """The samples that an epoch takes from a source. Halves round up, unlike with `round`."""
    return math.floor(samples * weight + 0.5)


# Blocks of patches

_GRID_BLOCK_GROWTH = 1.25  # of one side at a time: small steps end close to the allowed size
_SECTION_CELLS = 10  # an axis with fewer cells on the grid is too coarse for the usual fractions


class GridAxis(NamedTuple):
    """In elements of a volume, or for the axis that counts volumes in rows."""

    stride: int
    reach: int  # of one sample, wherever its jitter moves it
    chunk: int
    aligned: bool  # whether blocks can start where chunks do


def decoded_length(axis: GridAxis, samples: int) -> int:
    """What so many neighbouring samples decode along an axis."""
    covered = (samples - 1) * axis.stride + axis.reach
    chunks = ceil_div(covered, axis.chunk)
    if not axis.aligned:
        chunks += 1
    return axis.chunk * chunks


def grid_block_bytes(limit: int, data_bytes: int) -> int:
    """As large as a good shuffle allows, since a block shares the chunks on all its faces with others."""
    by_memory = limit // (_LIMIT_FOR_A_LANE * GOOD_LANES)
    by_data = data_bytes // (_BLOCKS_IN_A_LANE * GOOD_LANES)
    return max(_MIN_BLOCK_BYTES, min(by_memory, by_data))


def grid_block(
    grid: Sequence[int], axes: Sequence[GridAxis], most_elements: int, most_samples: int | None
) -> list[int]:
    """The samples along each axis of a block. It grows from one chunk, always where that wastes the most."""
    increments = [ceil_div(axis.chunk, axis.stride) for axis in axes]
    if most_samples:  # the user's `block_size`, which has no regard for chunks
        increments = [1] * len(axes)
    sides = list(map(min, increments, grid))

    def waste(axis: int) -> tuple[float, int, int]:
        """Ties go to the shorter side, and then to the later axis."""
        decoded = decoded_length(axes[axis], sides[axis])
        return decoded / (sides[axis] * axes[axis].stride), -sides[axis], axis

    def is_allowed(grown: list[int]) -> bool:
        if most_samples:
            return math.prod(grown) <= most_samples
        return math.prod(map(decoded_length, axes, grown)) <= most_elements

    growing = [axis for axis in range(len(axes)) if sides[axis] < grid[axis]]
    while growing:
        axis = max(growing, key=waste)
        increment_count = math.ceil(sides[axis] * _GRID_BLOCK_GROWTH / increments[axis])
        grown = sides.copy()
        grown[axis] = min(grid[axis], increment_count * increments[axis])
        allowed = is_allowed(grown)
        if allowed:
            sides = grown
        if not allowed or sides[axis] == grid[axis]:
            growing.remove(axis)
    return sides


def section_axis(grid: Sequence[int]) -> int:
    """Along which a single volume is cut into splits: the first that is fine enough, else the finest."""
    return max(range(len(grid)), key=lambda axis: min(grid[axis], _SECTION_CELLS))


# Shares, and packs of examples. The rules in `epoch_samples`, `orders` and `packing` may not change either.

RUNS_IN_A_RING = 2**12  # enough that a part of sorted data is a fair sample; few enough that large data's are long
_POOL_TOKENS = 2**21  # a few MiB, so that a block shuffle can mix many pools
_PACKS_IN_A_POOL = 2**8  # the last is half empty, which then wastes 0.2%


def pool_tokens(capacity: int) -> int:
    """The most tokens that are packed together, into packs of `capacity`."""
    return max(_POOL_TOKENS, _PACKS_IN_A_POOL * capacity)


# Held-out fractions

_MAX_HELD_RUNS = 1000  # each run cuts through chunks that training decodes too
_MIN_HELD_RUNS = 100  # where there are samples enough: fewer would miss classes in sorted data
_SAMPLES_IN_A_RUN = 16  # the aim, between those two bounds
_WINDOWS_IN_A_RUN = 4  # times the windows that are lost at its ends


def held_count(fraction: float, total: int) -> int:
    """How many of `total` a fraction holds out: at least one."""
    return max(1, round(fraction * total))


def held_runs(count: int, total: int, reach: int, stride: int) -> int:
    """In how many runs `count` of `total` samples are held out."""
    wanted = max(_MIN_HELD_RUNS, count // _SAMPLES_IN_A_RUN)
    runs = min(_MAX_HELD_RUNS, wanted, count)
    if reach == 1:
        return runs
    overlap = (reach - 1) // stride  # each run costs the windows that overlap its ends
    smaller_side = min(count, total - count)
    affordable = smaller_side // (_WINDOWS_IN_A_RUN * (overlap + 1))
    return max(1, min(runs, affordable))
