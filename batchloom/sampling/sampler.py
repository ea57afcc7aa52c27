"""Everything about the order of one loader on one rank."""

from dataclasses import replace
from typing import Any

from batchloom.sampling.blocks import Blocks, Shuffle, choose_shuffle, cut_blocks, limit_for_good_shuffle
from batchloom.sampling.buckets import Buckets
from batchloom.sampling.epoch_samples import epoch_length
from batchloom.sampling.frozen import in_lanes
from batchloom.sampling.hashing import digest
from batchloom.sampling.layout import Layout
from batchloom.sampling.orders import Order, training_order
from batchloom.sampling.steps import RangeSteps, SharedSteps, Steps
from batchloom.sizes import format_bytes


class Sampler:
    """`step_size` counts the samples of a step over all ranks."""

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
        self.layout, self.training, self.limit = layout, training, limit
        self.step_size, self.rank, self.world_size = step_size, rank, world_size
        self.drop_last, self.most_steps = drop_last, most_steps
        self._asked: dict[str, Any] = {"shuffle": shuffle, "block_size": block_size, "limit": limit}
        self.length = epoch_length(layout) if training else len(layout)
        self._check()
        self._blocks: dict[tuple[int, int | None], Blocks] = {(limit, None): cut_blocks(layout, limit)}
        self.shuffle = choose_shuffle(layout, self._blocks[limit, None], training and shuffle, limit, None)
        if self.shuffle.kind == "blocks" and block_size is not None:
            blocks = self.blocks_for(Shuffle("blocks", limit, block_size))
            self.shuffle = choose_shuffle(layout, blocks, "blocks", limit, block_size)
        self.buckets = Buckets(bucket, layout) if bucket and training else None
        if self.buckets is not None:
            self.shuffle = replace(self.shuffle, bucket_step=step_size)

    def with_options(self, **changes: Any) -> "Sampler":
        """The plan under another `shuffle`, `block_size` or `limit`."""
        ranks: dict[str, Any] = {"step_size": self.step_size, "rank": self.rank, "world_size": self.world_size}
        return Sampler(self.layout, training=self.training, **ranks, **self._asked | changes)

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
        key = (shuffle.memory_limit, shuffle.block_size) if shuffle.kind == "blocks" else (self.limit, None)
        if key not in self._blocks:
            self._blocks[key] = cut_blocks(self.layout, *key)
        return self._blocks[key]

    def limit_for_good_shuffle(self) -> int | None:
        return limit_for_good_shuffle(self.blocks_for(self.shuffle), self.shuffle)

    def poor_shuffle_warning(self) -> str | None:
        if not (enough := self.limit_for_good_shuffle()):
            return None
        return (
            f"The shuffle is poor: memory_limit={format_bytes(self.limit)} lets batches mix only "
            f"{self.shuffle.lanes} of the data's blocks at a time, which hurts if the rows are sorted. "
            f"Set memory_limit={format_bytes(enough)} or more."
        )

    def order(self, shuffle: Shuffle, seed: int, epoch: int) -> Order:
        listed: Order = lambda positions: positions  # noqa: E731
        if self.training:
            listed = training_order(self.layout, self.blocks_for(shuffle), shuffle, seed, epoch)
        if self.buckets is not None:
            return self.buckets.order(listed, self.length, shuffle.bucket_step or self.step_size, seed, epoch)
        if not self.layout.continuous:
            return listed
        return lambda positions: listed(in_lanes(positions, self.length, self.step_size))

    def steps(self, position: int = 0) -> tuple[Steps, int]:
        """This rank's steps, and the first of them to take, once all ranks have taken `position` samples."""
        if not self.training and not self.layout.continuous:
            size = self.step_size // self.world_size
            steps = RangeSteps.of_rank(self.length, size, self.rank, self.world_size)
            return steps, min(len(steps), position // self.step_size)
        stop = self.length if self.most_steps is None else min(self.length, self.most_steps * self.step_size)
        if self.drop_last:
            stop -= (stop - position) % self.step_size
        return SharedSteps(position, stop, self.step_size, self.rank, self.world_size, pad=self.training), 0

    def position_after(self, position: int, steps: int) -> int:
        position += steps * self.step_size
        return min(position, self.length) if self.training else position

    def identity(self, shuffle: Shuffle) -> dict[str, Any]:
        """What a position in an epoch depends on, besides the seed and `shuffle`."""
        bucket = {} if self.buckets is None else {"bucket": self.buckets.steps}
        return bucket | {
            "samples": self.layout.fingerprint,
            "blocks": digest(self.blocks_for(shuffle).edges) if shuffle.kind == "blocks" else None,
            "lanes": self.step_size if self.layout.continuous else None,
        }
