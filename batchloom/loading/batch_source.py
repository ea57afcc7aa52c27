"""What a Loader draws batches from: one dataset under one `RunConfig`."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any

from batchloom.loading.batch_format import CountedBatch
from batchloom.loading.cursor import Cursor
from batchloom.loading.file_order import FileOrder
from batchloom.loading.index_tracker import IndexTracker
from batchloom.loading.open_data import OpenData
from batchloom.loading.run_config import RunConfig
from batchloom.loading.stages.batch_stage import BatchStage
from batchloom.loading.stages.sample_stage import SampleStage
from batchloom.sampling.blocks import Shuffle


@dataclass
class EpochPass:
    """One run through the data."""

    start: Cursor
    source: "BatchSource | None" = None  # what the origin is a place in
    after: Callable[[int], Cursor] | None = None  # set by the source
    delivered: int = 0  # batches
    before_batch: Callable[[], None] | None = None  # called before each is handed over
    index_tracker: IndexTracker | None = None  # in a prediction, for the source to fill

    def cursor_after(self, batches: int) -> Cursor:
        return self.start if self.after is None else self.after(batches)

    def cursor(self) -> Cursor:
        return self.cursor_after(self.delivered)

    def __reduce__(self) -> tuple[Any, ...]:
        return EpochPass, (self.cursor(),)


class BatchSource(ABC):
    stage: SampleStage

    def __init__(self, data: OpenData, config: RunConfig, say: Callable[[str], None]) -> None:
        self.data = data
        self.config = config
        self.batch_stage = BatchStage(config, say)
        if config.trainer_context.steps_change_dtype:
            self.batch_stage.keep_users_code_in_caller()

    @property
    def runs_users_code(self) -> bool:
        return self.stage.needed or self.batch_stage.chain.has_users_code

    def epoch_of(self, cursor: Cursor) -> int:
        """The epoch whose order and draws are used."""
        return 0 if self.config.repeats else cursor.order_epoch

    def steps_before(self, cursor: Cursor) -> int:
        """The batches that this rank takes in an epoch up to the cursor, over all its cycles."""
        whole = self.steps_from(Cursor())
        left = self.steps_from(cursor)
        if whole is None or left is None:
            return -(-cursor.position // self.config.step_size)
        return (cursor.cycle + 1) * whole - left

    @abstractmethod
    def steps_from(self, cursor: Cursor) -> int | None:
        """The batches left in the pass for this rank, if that is known."""

    @abstractmethod
    def batches(self, run: EpochPass, totals: Counter[str]) -> Generator[CountedBatch, None, None]:
        """The batches from `run.start` on. Sets `run.after`, and adds the work done to `totals`."""

    @abstractmethod
    def data_identity(self) -> dict[str, Any]:
        """What must be the same for any resume."""

    def released_digests(self) -> Mapping[str, str]:
        """What version 1 of the state has in place of some of today's digests, mapped to those."""
        return {}

    def file_order(self) -> FileOrder:
        return FileOrder()

    def order_identity(self, shuffle: Shuffle | None) -> dict[str, Any]:
        """What must also be the same in the middle of an epoch."""
        return {} if self.config.training else {"evaluation": [self.config.step_size, self.config.world_size]}

    def resumable(self, cursor: Cursor) -> Cursor:
        """The cursor itself, or the nearest before it that can be reached."""
        return cursor

    def shuffle_kind(self) -> str | bool:
        return False

    def work_under_way(self) -> Counter[str]:
        """Work of running passes that `totals` does not have yet."""
        return Counter()
