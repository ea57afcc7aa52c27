"""The sampler: which samples one rank takes at each step of an epoch."""

from dataclasses import replace
from typing import Any

from batchloom.sampling.blocks import Blocks, Shuffle, choose_shuffle, cut_blocks, limit_for_good_shuffle
from batchloom.sampling.buckets import Buckets
from batchloom.sampling.epoch_samples import epoch_length
from batchloom.sampling.frozen import in_lanes
from batchloom.sampling.hashing import digest
from batchloom.sampling.layout import Layout
from batchloom.sampling.orders import Order, stored_order, training_order
from batchloom.sampling.steps import RangeSteps, SharedSteps, Steps
from batchloom.sizes import format_bytes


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
        return limit_for_good_shuffle(self.blocks_for(self.shuffle), self.shuffle)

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
