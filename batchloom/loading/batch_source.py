"""The interface through which a Loader gets its batches, and the record of one pass over them."""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from batchloom.loading.batch_format import Batches
from batchloom.loading.cursor import Cursor
from batchloom.loading.file_order import FileOrder
from batchloom.loading.once_logger import LogOnce
from batchloom.loading.open_data import OpenData
from batchloom.loading.run_config import RunConfig
from batchloom.loading.stages.batch_stage import BatchStage
from batchloom.loading.stages.sample_stage import SampleStage
from batchloom.ranges import Ints, ceil_div
from batchloom.sampling.blocks import Shuffle

_DELIVERED_BATCHES_KEPT = 2  # a loop may take a batch before it has used the one before


@dataclass
class EpochPass:
    """One pass over the data: the cursor at which it started, and the batches that it has delivered since.

    Attributes:
        start: The cursor before the first batch.
        source: The source in whose order the cursors lie, if that is known.
        cursor_function: Gives the cursor after a number of batches. The source sets it when it starts to read.
        delivered: The batches that the Loader has yielded. Prefetched ones do not count.
        samples: If it is not None, the source has the samples of each batch noted here, by the batch's number.
    """

    start: Cursor
    source: "BatchSource | None" = None
    cursor_function: Callable[[int], Cursor] | None = None
    delivered: int = 0
    samples: deque[tuple[int, Ints]] | None = None

    def cursor(self) -> Cursor:
        """The cursor after the last batch that was delivered."""
        return self.cursor_after(self.delivered)

    def cursor_after(self, batch_count: int) -> Cursor:
        if self.cursor_function is None:
            return self.start
        return self.cursor_function(batch_count)

    def note_samples(self, samples: Ints) -> None:
        """Note those of the next batch that is planned, and forget those of batches that were delivered long ago."""
        if self.samples is None:
            return
        number = self.samples[-1][0] + 1 if self.samples else 0
        self.samples.append((number, samples))
        while self.samples[0][0] < self.delivered - _DELIVERED_BATCHES_KEPT:
            self.samples.popleft()

    def samples_of(self, batch: int) -> Ints:
        """The samples of a recent batch, as the dataset numbers them."""
        if not self.samples or batch < self.samples[0][0]:
            raise IndexError(f"Batch {batch} was handed over long ago, and its samples are no longer known.")
        return self.samples[batch - self.samples[0][0]][1]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy keeps only the cursor, since the source and the functions belong to this process."""
        return EpochPass, (self.cursor(),)


class BatchSource(ABC):
    """Makes the batches of one dataset under one `RunConfig`, from any cursor on.

    A source has no cursor of its own, so it serves any number of passes. The Loader builds a new one whenever the
    dataset or an option changes. A step is one batch on each rank.
    """

    sample_stage: SampleStage  # set by each subclass

    def __init__(self, data: OpenData, config: RunConfig, log_once: LogOnce) -> None:
        self.data = data
        self.config = config
        self.batch_stage = BatchStage(config, log_once)

    # Making batches

    @abstractmethod
    def batches(self, epoch_pass: EpochPass, totals: Counter[str]) -> Batches:
        """This rank's batches from `epoch_pass.start` on, ready for `batch_stage.deliver`.

        It sets `epoch_pass.cursor_function`, and adds the work that it does to `totals`.
        """

    @abstractmethod
    def steps_from(self, cursor: Cursor) -> int | None:
        """The steps that this rank takes from the cursor to the end of the pass, or None if that is not known."""

    def steps_before(self, cursor: Cursor) -> int:
        """The steps that this rank takes from the start of the epoch to the cursor, over all cycles."""
        steps_in_pass = self.steps_from(Cursor())
        steps_left = self.steps_from(cursor)
        if steps_in_pass is None or steps_left is None:
            return ceil_div(cursor.position, self.config.step_size)
        return (cursor.cycle + 1) * steps_in_pass - steps_left

    def epoch_of(self, cursor: Cursor) -> int:
        """The epoch whose order and draws the cursor's pass uses."""
        return 0 if self.config.repeats else cursor.order_epoch

    @property
    def runs_users_code(self) -> bool:
        """Whether a user's dataset, transform or collate function has a part in making batches."""
        return self.sample_stage.needed or self.batch_stage.runs_users_code

    # Telling whether a cursor that was reached in another source holds in this one

    @abstractmethod
    def data_identity(self) -> dict[str, Any]:
        """What must be unchanged for any resume. It is saved in the state."""

    def order_identity(self, shuffle: Shuffle | None) -> dict[str, Any]:
        """What must also be unchanged for a resume in mid-epoch. It is saved in the state.

        `shuffle` is the one that the epoch began with, or None for the one that this source would choose.
        """
        if self.config.training:
            return {}
        return {"evaluation": [self.config.step_size, self.config.world_size]}

    def file_order(self) -> FileOrder:
        """The order in which the dataset's files are listed."""
        return FileOrder()

    def released_digests(self) -> Mapping[str, str]:
        """Maps digests that version 1 of the state holds to today's digests of the same data, where they differ."""
        return {}

    def resumable(self, cursor: Cursor) -> Cursor:
        """The cursor itself if a pass can start there, or else the nearest one before it where a pass can."""
        return cursor

    # Reporting

    def shuffle_kind(self) -> str | bool:
        """The kind of shuffle in use: "global", "blocks", or False for none."""
        return False

    def work_under_way(self) -> Counter[str]:
        """The work of running passes that has not been added to their `totals` yet."""
        return Counter()
