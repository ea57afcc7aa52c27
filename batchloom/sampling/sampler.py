"""The sampler: which samples one rank takes at each step of an epoch."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batchloom.ranges import Ints, ceil_div
from batchloom.sampling.blocks import Blocks, Shuffle, choose_shuffle, cut_blocks
from batchloom.sampling.epoch_samples import epoch_length
from batchloom.sampling.frozen import GOOD_LANES, in_lanes, limit_for_good_lanes
from batchloom.sampling.hashing import digest
from batchloom.sampling.layout import Layout
from batchloom.sampling.orders import Buckets, Order, stored_order, training_order
from batchloom.sizes import format_bytes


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


class Sampler:
    """The orders and the steps of one loader on one rank.

    Unlike torch's samplers it is not iterated, and it has no state: `order` maps any positions of an epoch to
    samples, and `steps` says which positions are this rank's. So resuming needs only a position.

    Args:
        shuffle: The option as the user gave it. `self.shuffle` is what that comes to for this data.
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
        self._blocks: dict[tuple[int, int | None], Blocks] = {}  # by limit and block size
        self.shuffle = self._choose_shuffle()
        self.buckets = None
        if bucket and training:
            self.buckets = Buckets(bucket, layout)
            self.shuffle = replace(self.shuffle, bucket_step=step_size)

    def _choose_shuffle(self) -> Shuffle:
        """`block_size` only sizes a block shuffle. Whether there is one is decided without it."""
        asked = self._asked_shuffle if self.training else False
        shuffle = choose_shuffle(self.layout, self._cut(self.limit, None), asked, self.limit, None)
        if shuffle.kind != "blocks" or self._block_size is None:
            return shuffle
        blocks = self._cut(self.limit, self._block_size)
        return choose_shuffle(self.layout, blocks, "blocks", self.limit, self._block_size)

    def with_options(self, **changes: Any) -> "Sampler":
        """The sampler under another `shuffle`, `block_size` or `limit`, for trying out advice."""
        options: dict[str, Any] = {"shuffle": self._asked_shuffle, "block_size": self._block_size, "limit": self.limit}
        options.update(changes)
        return Sampler(
            self.layout,
            training=self.training,
            step_size=self.step_size,
            rank=self.rank,
            world_size=self.world_size,
            **options,
        )

    def _check(self) -> None:
        if not self.length:
            raise ValueError("The sources' weights leave no sample in an epoch. Raise them.")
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
            return self._cut(shuffle.memory_limit, shuffle.block_size)
        return self._cut(self.limit, None)

    def _cut(self, limit: int, block_size: int | None) -> Blocks:
        if (limit, block_size) not in self._blocks:
            self._blocks[limit, block_size] = cut_blocks(self.layout, limit, block_size)
        return self._blocks[limit, block_size]

    def limit_for_good_shuffle(self) -> int | None:
        """The `memory_limit` that a poor shuffle needs to become a good one."""
        blocks = self.blocks_for(self.shuffle)
        if self.shuffle.kind != "blocks" or self.shuffle.lanes >= GOOD_LANES or blocks.fits:
            return None
        return limit_for_good_lanes(blocks.block_bytes, blocks.data_bytes)

    def poor_shuffle_warning(self) -> str | None:
        enough = self.limit_for_good_shuffle()
        if not enough:
            return None
        return (
            f"The shuffle is poor: memory_limit={format_bytes(self.limit)} lets batches mix only "
            f"{self.shuffle.lanes} of the data's blocks at a time, which hurts if the rows are sorted. "
            f"Set memory_limit={format_bytes(enough)} or more."
        )

    def order(self, shuffle: Shuffle, seed: int, epoch: int) -> Order:
        """The function from this epoch's positions to its samples. It is the same on every rank."""
        order: Order = stored_order
        if self.training:
            order = training_order(self.layout, self.blocks_for(shuffle), shuffle, seed, epoch)
        if self.buckets is not None:
            step_size = shuffle.bucket_step or self.step_size
            return self.buckets.order(order, self.length, step_size, seed, epoch)
        if self.layout.continuous:
            return lambda positions: order(in_lanes(positions, self.length, self.step_size))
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
