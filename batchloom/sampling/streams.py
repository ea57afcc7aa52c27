"""The block shuffle of data in long deflated streams, as in a compressed NPZ. Like `frozen`, it may not change.

Blocks are cut as if the data were not compressed, and come in long *sweeps* of neighbours, so that a lane seldom has to
seek. That needs only a few saved decoders for each lane, whatever the size of the data.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from batchloom.ranges import Ints
from batchloom.sampling import frozen
from batchloom.sizes import KIB

DECODER_BYTES = 41 * KIB  # a copy of zlib's state, with its window

# A seek decodes half the way between two points in vain. These keep that near a tenth of the data.
_FEWEST_POINTS_FOR_A_LANE = 6
_POINTS_FOR_A_GOOD_LANE = 12  # what is set aside, up to half of the limit
_POINTS_FOR_A_FURTHER_LANE = 32  # beyond those of a good shuffle
_POINTS_FOR_A_SEEK = 5
_USUAL_SHARE = 8  # one part in so many of the limit is for decoders


class Streams(Protocol):
    """How a field can be read in parts of its chunks."""

    @property
    def decoders(self) -> int:
        """How many it takes to read on from one row. 0 if no chunk can be read in parts."""

    @property
    def edges(self) -> Ints:
        """In place of those of the field's own `Chunking`."""

    @property
    def grain(self) -> Ints:
        """Likewise."""


@dataclass(frozen=True, eq=False)
class CoarserStreams:
    """For a dataset whose samples need some rows to stay together, however finely they could be read."""

    streams: Streams
    edges: Ints
    grain: Ints

    @property
    def decoders(self) -> int:
        return self.streams.decoders


def decoder_room(limit: int, decoders: int) -> int:
    """The bytes of the limit that are for saved decoders, if a place in the data takes so many."""
    for_good_lanes = frozen.GOOD_LANES * _POINTS_FOR_A_GOOD_LANE * decoders * DECODER_BYTES
    return min(limit // 2, max(limit // _USUAL_SHARE, for_good_lanes))


def point_count(limit: int, decoders: int) -> int:
    """The places that the limit has room to keep."""
    return decoder_room(limit, decoders) // (decoders * DECODER_BYTES)


def is_affordable(streams: Streams, limit: int) -> bool:
    """Whether the limit has room for the decoders of at least one lane."""
    return streams.decoders > 0 and point_count(limit, streams.decoders) >= _FEWEST_POINTS_FOR_A_LANE


def lanes_and_sweeps(
    streams: Sequence[Streams], segments: int, limit: int, block_bytes: int, data_bytes: int
) -> tuple[int, int]:
    """For the fields that are streamed. Seeking to the start of one of the `segments`, such as a file, is free."""
    decoders = sum(each.decoders for each in streams)
    points = point_count(limit, decoders)
    lanes = frozen.lane_count(limit - decoder_room(limit, decoders), block_bytes, data_bytes)
    while lanes > frozen.GOOD_LANES and lanes * _POINTS_FOR_A_FURTHER_LANE > points:
        lanes //= 2
    while lanes > 1 and lanes * _FEWEST_POINTS_FOR_A_LANE > points:
        lanes = min(frozen.FEW_LANES, lanes // 2)

    seeks_in_a_lane = (points + segments) // _POINTS_FOR_A_SEEK // lanes
    # Each lane also begins with a seek. But two sweeps are worth theirs: with one, all lanes keep in step.
    sweeps_in_a_lane = max(seeks_in_a_lane - 1, min(2, seeks_in_a_lane))
    return lanes, lanes * max(1, sweeps_in_a_lane)
