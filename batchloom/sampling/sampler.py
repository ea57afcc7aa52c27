"""The sampler: which samples one rank takes at each step of an epoch."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batchloom.errors import is_integer
from batchloom.kernel.order import LONGEST
from batchloom.ranges import Ints, ceil_div
from batchloom.sampling import frozen
from batchloom.sampling.blocks import Blocks, Shuffle, choose_shuffle, cut_blocks, cut_streams, in_sweeps
from batchloom.sampling.buckets import Buckets
from batchloom.sampling.epoch_samples import check_repeats, epoch_length
from batchloom.sampling.hashing import digest
from batchloom.sampling.layout import Layout
from batchloom.sampling.orders import Order, stored_order, training_order
from batchloom.sizes import format_bytes, parse_bytes

_LIMIT_GROWTH = 1.25  # from one limit that advice tries to the next
_FEW_BLOCKS_IN_A_BRAID = 8  # with more, decoding all of the two at its ends adds little


@dataclass(frozen=True)
class SharedSteps:
    """The steps of training: each deals the next `size` positions among the ranks.

    Rank r takes those with `position % world_size == r`. Counting from the start of the epoch, not of
    the step, keeps a rank on the same lanes of a block shuffle.
    """

    start: int
    stop: int
    size: int
    rank: int
    world_size: int
    pad: bool = True  # whether a rank with nothing in the last step repeats another's row

    def __len__(self) -> int:
        steps = max(0, ceil_div(self.stop - self.start, self.size))
        if steps and not self.pad and self._last_is_empty(steps):
            return steps - 1
        return steps

    def positions(self, first: int, last: int) -> tuple[Ints, Ints]:
        """This rank's positions in steps `first` to `last`, and the edges of the steps among them."""
        bounds = np.minimum(self.stop, self.start + np.arange(first, last + 1) * self.size)
        taken = ceil_div(bounds - self.rank, self.world_size)  # by this rank, before each bound
        start, stop = self.rank + taken[[0, -1]] * self.world_size
        positions = np.arange(start, stop, self.world_size)
        if taken[-1] == taken[-2]:  # the last step has too few samples for all ranks
            last_step_size = bounds[-1] - bounds[-2]
            positions = np.append(positions, bounds[-2] + self.rank % last_step_size)
            taken[-1] += 1
        return positions, taken - taken[0]

    def _last_is_empty(self, steps: int) -> bool:
        start = self.start + (steps - 1) * self.size
        first_own = start + (self.rank - start) % self.world_size
        return first_own >= self.stop


@dataclass(frozen=True)
class RangeSteps:
    """The steps of evaluation: one contiguous range in `steps` batches. The last few shrink so that none is empty.

    5 rows, 2 ranks, batches of 2:  rank 0: [0] [1]   rank 1: [2 3] [4]
    """

    start: int
    stop: int
    size: int
    steps: int

    @classmethod
    def of_rank(cls, total: int, size: int, rank: int, world_size: int) -> "RangeSteps":
        """All ranks take equally many steps, as far as they have samples."""
        start = rank * total // world_size
        stop = (rank + 1) * total // world_size
        steps = ceil_div(total, world_size * size)
        return cls(start, stop, size, min(stop - start, steps))

    def __len__(self) -> int:
        return self.steps

    def positions(self, first: int, last: int) -> tuple[Ints, Ints]:
        """As `SharedSteps.positions`."""
        steps = np.arange(first, last + 1)
        steps_left = self.steps - steps
        bounds = np.minimum(self.start + steps * self.size, self.stop - steps_left)
        return np.arange(bounds[0], bounds[-1]), bounds - bounds[0]


Steps = SharedSteps | RangeSteps


def check_lanes(lanes: object) -> None:
    is_auto = isinstance(lanes, str) and lanes == "auto"
    if not is_auto and not (is_integer(lanes) and 1 <= int(lanes) <= frozen.MOST_LANES):
        raise ValueError(f"lanes={lanes!r} is not valid. Give 'auto', or a whole number from 1 to {frozen.MOST_LANES}.")


class Sampler:
    """The orders and the steps of one loader on one rank.

    Unlike torch's samplers it is not iterated, and it has no state: `order` maps any positions of an epoch to
    samples, and `steps` says which positions are this rank's. So resuming needs only a position.

    Args:
        shuffle: The option as the user gave it. `self.shuffle` is what that comes to for this data.
        lanes: The option as the user gave it.
        limit: `memory_limit`, in bytes.
        step_size: The samples of one step, over all ranks.
        most_steps: Ends each epoch early.
    """

    def __init__(
        self,
        layout: Layout,
        *,
        training: bool,
        shuffle: object,
        block_size: int | None,
        limit: int,
        step_size: int,
        lanes: int | str = "auto",
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
        most_steps: int | None = None,
        bucket: int | None = None,
    ) -> None:
        self.layout = layout
        self.training = training
        self.limit = limit
        self.step_size = step_size
        self.rank = rank
        self.world_size = world_size
        self.drop_last = drop_last
        self.most_steps = most_steps
        self.length = epoch_length(layout) if training else len(layout)
        self._check()

        self._asked_shuffle = shuffle
        self._block_size = block_size
        self.asked_lanes = lanes
        self._blocks: dict[tuple[int, int | None, bool], Blocks] = {}  # by the arguments of `_cut`
        self.buckets = Buckets(bucket, layout) if bucket and training else None
        self.shuffle = self._choose_shuffle()
        if self.buckets is not None:
            self.shuffle = replace(self.shuffle, bucket_step=step_size)
        if self.shuffle.kind == "blocks":
            check_repeats(layout, self.blocks_for(self.shuffle).edges, limit)

    def _choose_shuffle(self) -> Shuffle:
        """`block_size` and `lanes` only shape a block shuffle. Whether there is one is decided without them."""
        asked = self._asked_shuffle if self.training else False
        shuffle = choose_shuffle(self.layout, self._cut(self.limit, None), asked, self.limit, None)
        if shuffle.kind != "blocks":
            return shuffle
        blocks = self._cut(self.limit, self._block_size)
        usual = choose_shuffle(self.layout, blocks, "blocks", self.limit, self._block_size)
        usual = in_sweeps(self.layout, usual, blocks)
        return self._with_lanes(usual, self.blocks_for(usual))

    def _with_lanes(self, usual: Shuffle, blocks: Blocks) -> Shuffle:
        """Any other number of lanes than the usual one is braided, if it can be. So a number alone fixes the order.

        A block that two lanes share is decoded for both, unless they are of one braid. That lets each of many ranks
        mix several blocks, though it has only a few in all.
        """
        braid_lanes = frozen.braid_lanes(self.limit, blocks.block_bytes)
        if self.asked_lanes != "auto":
            lanes = int(self.asked_lanes)
        elif usual.lanes % self.world_size == 0:
            lanes = usual.lanes
        elif self.buckets is not None:  # which sort the more evenly, the more samples a braid has
            lanes = braid_lanes * self.world_size
        else:
            own_braids = frozen.braids_of_a_rank(usual.lanes, self.world_size, self._epoch_blocks(blocks))
            lanes = braid_lanes * own_braids * self.world_size
        is_braided = lanes != usual.lanes and lanes % braid_lanes == 0
        return replace(usual, lanes=lanes, braids=lanes // braid_lanes if is_braided else 0)

    def with_options(self, **changes: Any) -> "Sampler":
        """The sampler under another `shuffle`, `block_size`, `lanes` or `limit`, for trying out advice."""
        options: dict[str, Any] = {"shuffle": self._asked_shuffle, "block_size": self._block_size, "limit": self.limit}
        options["lanes"] = self.asked_lanes
        options.update(changes)
        return Sampler(
            self.layout,
            training=self.training,
            step_size=self.step_size,
            rank=self.rank,
            world_size=self.world_size,
            bucket=None if self.buckets is None else self.buckets.steps,
            **options,
        )

    def _check(self) -> None:
        if not self.length:
            raise ValueError("The sources' weights leave no sample in an epoch. Raise them.")
        if self.length >= LONGEST:
            raise ValueError(f"An epoch of {self.length:,} samples is too long. Lower `epoch_samples` or the weights.")
        if self.drop_last and self.length < self.step_size:
            raise ValueError(
                f"drop_last=True leaves no batch: there are {self.length} samples and a step takes "
                f"{self.step_size}. Lower the batch size or set drop_last=False."
            )
        if not self.training and self.length < self.world_size:
            raise ValueError(
                f"There are {self.length} samples to evaluate on {self.world_size} ranks, and each rank needs "
                "one. Use more data or fewer ranks."
            )
        if self.layout.continuous and self.step_size % self.world_size:
            raise ValueError(
                f"continuous=True keeps each lane on one rank, so global_batch_size={self.step_size} must be a "
                f"multiple of the {self.world_size} ranks."
            )

    def blocks_for(self, shuffle: Shuffle) -> Blocks:
        """The blocks of `self.shuffle`, or of a checkpoint's, under which a resumed epoch is finished."""
        if shuffle.kind == "blocks":
            return self._cut(shuffle.memory_limit, shuffle.block_size, bool(shuffle.sweeps))
        return self._cut(self.limit, None)

    def _cut(self, limit: int, block_size: int | None, streams: bool = False) -> Blocks:
        key = limit, block_size, streams
        if key not in self._blocks:
            layout = self.layout
            self._blocks[key] = cut_streams(layout, limit) if streams else cut_blocks(layout, limit, block_size)
        return self._blocks[key]

    def ranks_on_a_lane(self, shuffle: Shuffle) -> int:
        """How many ranks read each lane of a block shuffle, and so decode each block."""
        return self.world_size // math.gcd(self.world_size, shuffle.period)

    def own_lanes(self, shuffle: Shuffle) -> int:
        """How many stretches of the data this rank reads side by side."""
        if self.layout.continuous:
            return self.step_size // self.world_size
        return max(1, shuffle.lanes * self.ranks_on_a_lane(shuffle) // self.world_size)

    def splits_blocks(self, shuffle: Shuffle) -> bool:
        """Whether this rank has so few blocks that it gains by decoding only its part of those that it shares."""
        if self.world_size == 1 or shuffle.sweeps:
            return False
        return self._epoch_blocks(self.blocks_for(shuffle)) < _FEW_BLOCKS_IN_A_BRAID * shuffle.braids

    def _epoch_blocks(self, blocks: Blocks) -> int:
        return len(blocks.starts) * self.length // len(self.layout)

    def own_lane_ends(self, shuffle: Shuffle) -> Ints:
        """The last position of each lane of a block shuffle that this rank reads."""
        ends = np.arange(max(0, self.length - shuffle.lanes), self.length)
        spacing = math.gcd(self.world_size, shuffle.period)
        return ends[ends % spacing == self.rank % spacing]

    def _is_poor(self) -> bool:
        """Whether the limit leaves too few lanes. A number that the user has set is taken as meant."""
        shuffle = self.shuffle
        if shuffle.kind != "blocks" or self.asked_lanes != "auto" or self.blocks_for(shuffle).fits:
            return False
        return shuffle.lanes < max(frozen.GOOD_LANES, frozen.BRAID_LANES * shuffle.braids)

    def limit_for_good_shuffle(self) -> int | None:
        """The `memory_limit` that a poor shuffle needs to become a good one. It is tried just as it is printed."""
        if not self._is_poor():
            return None
        blocks = self.blocks_for(self.shuffle)
        wanted = max(frozen.limit_for_good_lanes(blocks.block_bytes, blocks.data_bytes), self.limit + 1)
        while self.with_options(limit=parse_bytes(format_bytes(wanted)))._is_poor():
            wanted = math.ceil(wanted * _LIMIT_GROWTH)
        return wanted

    def poor_shuffle_warning(self) -> str | None:
        enough = self.limit_for_good_shuffle()
        if not enough:
            return None
        mixed = self.own_lanes(self.shuffle) if self.shuffle.braids else self.shuffle.lanes
        return (
            f"The shuffle is poor: memory_limit={format_bytes(self.limit)} lets batches mix only "
            f"{mixed} of the data's blocks at a time, which hurts if the rows are sorted. "
            f"Set memory_limit={format_bytes(enough)} or more."
        )

    def order(self, shuffle: Shuffle, seed: int, epoch: int) -> Order:
        """The function from this epoch's positions to its samples. It is the same on every rank."""
        order: Order = stored_order
        if self.training:
            order = training_order(self.layout, self.blocks_for(shuffle), shuffle, seed, epoch)
        if self.buckets is not None:
            step_size = shuffle.bucket_step or self.step_size
            return self.buckets.order(order, self.length, step_size, shuffle.period, seed, epoch)
        if self.layout.continuous:
            return lambda positions: order(frozen.in_lanes(positions, self.length, self.step_size))
        return order

    def steps(self, position: int = 0) -> tuple[Steps, int]:
        """This rank's steps, and the first of them to take, once all ranks have taken `position` samples."""
        if not self.training and not self.layout.continuous:
            batch_size = self.step_size // self.world_size
            own_range = RangeSteps.of_rank(self.length, batch_size, self.rank, self.world_size)
            return own_range, min(len(own_range), position // self.step_size)

        stop = self.length
        if self.most_steps is not None:
            stop = min(stop, self.most_steps * self.step_size)
        if self.drop_last:
            stop -= (stop - position) % self.step_size
        remaining = SharedSteps(position, stop, self.step_size, self.rank, self.world_size, pad=self.training)
        return remaining, 0

    def position_after(self, position: int, steps: int) -> int:
        position += steps * self.step_size
        return min(position, self.length) if self.training else position

    def identity(self, shuffle: Shuffle) -> dict[str, Any]:
        """What a position in an epoch depends on, besides the seed and `shuffle`."""
        identity: dict[str, Any] = {}
        if self.buckets is not None:
            identity["bucket"] = self.buckets.steps
        identity["samples"] = self.layout.fingerprint
        identity["blocks"] = digest(self.blocks_for(shuffle).edges) if shuffle.kind == "blocks" else None
        identity["lanes"] = self.step_size if self.layout.continuous else None
        return identity
