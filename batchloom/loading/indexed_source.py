"""Batches from a map-style dataset, which can read any sample by its index."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from batchloom.datasets.base import Dataset
from batchloom.datasets.provenance import files_of
from batchloom.loading.adapters import users_dataset
from batchloom.loading.batch_format import Batches
from batchloom.loading.batch_source import BatchSource, EpochPass
from batchloom.loading.caching import decoding_warning, refuse_truncated_files
from batchloom.loading.cursor import Cursor
from batchloom.loading.file_order import FileOrder
from batchloom.loading.indexed_pass import IndexedPass
from batchloom.loading.jobs import BatchCost
from batchloom.loading.once_logger import LogOnce
from batchloom.loading.open_data import OpenData
from batchloom.loading.run_config import RunConfig
from batchloom.loading.stages.sample_stage import SampleStage
from batchloom.reading.decoded import DecodedFile
from batchloom.sampling.blocks import Shuffle
from batchloom.sampling.sampler import Sampler
from batchloom.transforms.chain import Chain
from batchloom.transforms.statistics.channels import measures_other_axes, set_channels


class IndexedSource(BatchSource):
    """The source for a map-style dataset.

    The sampler says which samples each step takes. An `IndexedPass` reads them, and puts them through the sample
    stage and the batch stage. What cannot fit the memory limit is refused on construction.

    `measuring` says that the batches are for the statistics of the training data. They may then replace damaged
    samples as training does, though they come in the order of an evaluation.
    """

    def __init__(self, data: OpenData, config: RunConfig, log_once: LogOnce, measuring: bool = False) -> None:
        super().__init__(data, config, log_once)
        options = config.options
        self.dataset: Dataset = data.dataset
        self.sampler = _build_sampler(self.dataset, config)
        set_channels(self.dataset, Chain(options.transform).steps)

        self.sample_stage = SampleStage(
            config,
            data.workers,
            dataset=users_dataset(self.dataset),
            ragged=self.dataset.ragged,
            pad_values=dict(self.dataset.pad_values),
        )
        self.max_damaged = options.max_damaged if config.training or measuring else 0
        self.batch_cost = BatchCost()
        self._running: list[IndexedPass] = []

        plan = data.cache.plan_for(self.dataset, self.sampler, self.sampler.shuffle)
        if not options.max_damaged:
            refuse_truncated_files(plan)
        for warning in (self.sampler.poor_shuffle_warning(), decoding_warning(self.dataset, self.sampler, plan)):
            if warning:
                data.warn_once(warning)

    def batches(self, epoch_pass: EpochPass, totals: Counter[str]) -> Batches:
        start = epoch_pass.start
        sampler = self.sampler
        shuffle = self._shuffle_at(start)
        step_count = self.steps_from(start)

        def cursor_after(steps: int) -> Cursor:
            position = sampler.position_after(start.position, steps)
            return replace(start, position=position, finished=steps >= step_count, shuffle=shuffle)

        epoch_pass.cursor_function = cursor_after
        if step_count == 0:
            return
        if self.runs_users_code:
            self.batch_cost.nbytes = None  # it may have been changed to make larger batches

        indexed_pass = IndexedPass(self, shuffle, self.epoch_of(start))
        self._running.append(indexed_pass)
        try:
            yield from indexed_pass.batches(epoch_pass)
        finally:
            self._running.remove(indexed_pass)
            totals.update(indexed_pass.work())

    def _shuffle_at(self, cursor: Cursor) -> Shuffle:
        """An epoch that has begun is finished with the shuffle that it began with, whatever the options are now."""
        if cursor.position > 0 and cursor.shuffle is not None:
            return cursor.shuffle
        return self.sampler.shuffle

    def steps_from(self, cursor: Cursor) -> int:
        if cursor.finished:
            return 0
        steps, first_step = self.sampler.steps(cursor.position)
        return len(steps) - first_step

    def data_identity(self) -> dict[str, Any]:
        identity: dict[str, Any] = {"samples": len(self.dataset), "fingerprint": self.dataset.identity}
        if self._reads_decoded_copies:
            identity["cache_decoded"] = True
        if measures_other_axes(self.dataset, Chain(self.config.options.transform).steps):
            identity["channels"] = "of one step"
        return identity

    @cached_property
    def _reads_decoded_copies(self) -> bool:
        return any(isinstance(file, DecodedFile) for file in files_of(self.dataset))

    def order_identity(self, shuffle: Shuffle | None) -> dict[str, Any]:
        identity = super().order_identity(shuffle)
        identity |= self.sampler.identity(shuffle or self.sampler.shuffle)
        identity["overfit"] = bool(self.config.options.overfit)
        return identity

    def file_order(self) -> FileOrder:
        return self._file_order

    @cached_property
    def _file_order(self) -> FileOrder:
        return FileOrder.of([file.path for file in files_of(self.dataset)])

    def released_digests(self) -> Mapping[str, str]:
        return getattr(self.data.original, "_released_digests", {})

    def shuffle_kind(self) -> str | bool:
        kind = self.sampler.shuffle.kind
        return False if kind == "none" else kind

    def work_under_way(self) -> Counter[str]:
        return sum((running.work() for running in self._running), Counter())


def _build_sampler(dataset: Dataset, config: RunConfig) -> Sampler:
    options = config.options
    epoch_samples = options.epoch_samples if config.training else None
    return Sampler(
        dataset.layout.with_epoch_samples(epoch_samples),
        training=config.training,
        shuffle=options.shuffle,
        block_size=options.block_size,
        lanes=options.lanes,
        limit=config.memory_limit,
        step_size=config.step_size,
        rank=config.rank,
        world_size=config.world_size,
        drop_last=config.drop_last,
        most_steps=config.most_steps,
        bucket=options.bucket,
    )
