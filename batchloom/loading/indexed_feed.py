"""Batches from a dataset with random access."""

import warnings
from collections import Counter
from collections.abc import Generator
from typing import Any

from batchloom.datasets.base import Dataset
from batchloom.loading.adapters import users_dataset
from batchloom.loading.batching import Batcher
from batchloom.loading.feed import Counted, Feed, Setting
from batchloom.loading.options import Options
from batchloom.loading.per_sample import SampleStage
from batchloom.loading.progress import Pass, Place
from batchloom.sampling.blocks import Shuffle
from batchloom.sampling.plan import Plan


class IndexedFeed(Feed):
    def __init__(
        self, dataset: Dataset, options: Options, training: bool, rank: int, world_size: int, setting: Setting
    ) -> None:
        super().__init__(options, training, rank, world_size, setting)
        self.dataset = dataset
        self.plan = Plan(
            dataset.layout,
            training=training,
            shuffle=options.shuffle,
            block_size=options.block_size,
            limit=self.limit,
            step_size=self.step_size,
            rank=rank,
            world_size=world_size,
            drop_last=self.drop_last,
            most_steps=self.most_steps,
        )
        self.stage = SampleStage(options, training, users_dataset(dataset), dataset.ragged)
        self._batcher = Batcher(
            dataset,
            self.plan,
            setting.cache,
            self.stage,
            self.finisher,
            threads=self.threads,
            prefetch=options.prefetch,
            timeout=options.timeout,
            return_index=options.return_index,
        )
        for warning in self._batcher.warnings():
            if setting.first_time(warning):
                warnings.warn(warning, stacklevel=2)

    def steps_from(self, place: Place) -> int:
        steps, first = self.plan.steps(place.position)
        return 0 if place.finished else len(steps) - first

    def shuffle_kind(self) -> str | bool:
        return self.plan.shuffle.kind != "none" and self.plan.shuffle.kind

    def data_identity(self) -> dict[str, Any]:
        return {"samples": len(self.dataset), "fingerprint": self.dataset.identity}

    def order_identity(self, shuffle: Shuffle | None) -> dict[str, Any]:
        own = self.plan.identity(shuffle or self.plan.shuffle)
        return super().order_identity(shuffle) | own | {"overfit": bool(self.options.overfit)}

    def work_under_way(self) -> Counter[str]:
        return self._batcher.work_under_way()

    def batches(self, run: Pass, totals: Counter[str]) -> Generator[Counted, None, None]:
        origin, plan = run.origin, self.plan
        # An epoch under way is finished in the order it began with, whatever the options are now.
        shuffle = origin.shuffle if origin.position and origin.shuffle else plan.shuffle
        left = self.steps_from(origin)
        run.after = lambda n: Place(origin.epoch, plan.position_after(origin.position, n), n >= left, shuffle)
        if left:
            yield from self._batcher.batches(shuffle, self.seed, self.epoch_of(origin), origin.position, totals)
