"""Batches from a dataset with random access."""

from collections import Counter
from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from batchloom.datasets.base import Dataset
from batchloom.datasets.provenance import files_of
from batchloom.loading.adapters import users_dataset
from batchloom.loading.batch_format import CountedBatch
from batchloom.loading.batch_source import BatchSource, EpochPass
from batchloom.loading.batching import Batcher
from batchloom.loading.cursor import Cursor
from batchloom.loading.file_order import FileOrder
from batchloom.loading.open_data import OpenData
from batchloom.loading.run_config import RunConfig
from batchloom.loading.stages.sample_stage import SampleStage
from batchloom.loading.statistics.real_values import tell_channels
from batchloom.reading.decoded import DecodedFile
from batchloom.sampling.blocks import Shuffle
from batchloom.sampling.sampler import Sampler
from batchloom.transforms.chain import Chain


class IndexedSource(BatchSource):
    def __init__(self, data: OpenData, config: RunConfig, say: Callable[[str], None], measuring: bool = False) -> None:
        super().__init__(data, config, say)
        options = config.options
        self.dataset: Dataset = data.dataset
        self.sampler = Sampler(
            self.dataset.layout.with_epoch_samples(options.epoch_samples if config.training else None),
            training=config.training,
            shuffle=options.shuffle,
            block_size=options.block_size,
            limit=config.memory_limit,
            step_size=config.step_size,
            rank=config.rank,
            world_size=config.world_size,
            drop_last=config.drop_last,
            most_steps=config.most_steps,
            bucket=options.bucket,
        )
        tell_channels(self.dataset, Chain(options.transform).steps)
        self.stage = SampleStage(
            options, config.training, users_dataset(self.dataset), self.dataset.ragged, dict(self.dataset.pad_values)
        )
        if config.trainer_context.steps_change_dtype:
            self.stage.threads = 0
        self._batcher = Batcher(
            self.dataset,
            self.sampler,
            data.cache,
            self.stage,
            self.batch_stage,
            threads=config.threads,
            prefetch=options.prefetch,
            timeout=options.timeout,
            return_index=options.return_index,
            max_damaged=options.max_damaged if config.training or measuring else 0,
        )
        for warning in self._batcher.warnings():
            data.warn_once(warning)

    def steps_from(self, cursor: Cursor) -> int:
        steps, first = self.sampler.steps(cursor.position)
        return 0 if cursor.finished else len(steps) - first

    def shuffle_kind(self) -> str | bool:
        return self.sampler.shuffle.kind != "none" and self.sampler.shuffle.kind

    def data_identity(self) -> dict[str, Any]:
        identity = {"samples": len(self.dataset), "fingerprint": self.dataset.identity}
        return identity | {"cache_decoded": True} if self._reads_decoded_copies else identity

    @cached_property
    def _reads_decoded_copies(self) -> bool:
        return any(isinstance(file, DecodedFile) for file in files_of(self.dataset))

    def released_digests(self) -> Mapping[str, str]:
        return getattr(self.data.original, "_released_digests", {})

    def file_order(self) -> FileOrder:
        return self._file_order

    @cached_property
    def _file_order(self) -> FileOrder:
        return FileOrder.of([file.path for file in files_of(self.dataset)])

    def order_identity(self, shuffle: Shuffle | None) -> dict[str, Any]:
        own = self.sampler.identity(shuffle or self.sampler.shuffle)
        return super().order_identity(shuffle) | own | {"overfit": bool(self.config.options.overfit)}

    def work_under_way(self) -> Counter[str]:
        return self._batcher.work_under_way()

    def batches(self, run: EpochPass, totals: Counter[str]) -> Generator[CountedBatch, None, None]:
        origin = run.start
        sampler = self.sampler
        # An epoch under way is finished in the order it began with, whatever the options are now.
        shuffle = origin.shuffle if origin.position and origin.shuffle else sampler.shuffle
        left = self.steps_from(origin)

        def after(steps: int) -> Cursor:
            position = sampler.position_after(origin.position, steps)
            return replace(origin, position=position, finished=steps >= left, shuffle=shuffle)

        run.after = after
        if left:
            epoch = self.epoch_of(origin)
            yield from self._batcher.batches(
                shuffle, self.config.seed, epoch, origin.position, totals, run.index_tracker
            )
