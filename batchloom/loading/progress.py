"""A loader's cursor from one pass to the next."""

from dataclasses import replace

from batchloom.loading.batch_source import BatchSource, EpochPass
from batchloom.loading.cursor import Cursor
from batchloom.loading.state import carry_over


class Progress:
    """Owns a loader's cursor, and decides at which cursor each pass starts.

    The cursor moves only with the batches that are delivered, however far prefetching has run ahead.

        Before the pass                     It starts at
        the last pass finished              the next epoch, or the same again once an epoch has been set
        the last pass was broken off        the beginning of the same epoch
        an epoch was set                    the beginning of that epoch
        state was loaded                    the saved cursor, unless another epoch was set since

    Attributes:
        latest: The latest pass, or one that only holds the cursor for the next.
        resumes: Whether state was loaded, and no pass has begun since.
        skipped: The batches that the next pass leaves out at its start.
    """

    def __init__(self) -> None:
        self.go_to(Cursor(), None, resumes=False)

    def go_to(self, cursor: Cursor, source: BatchSource | None, resumes: bool) -> None:
        """Stand at a cursor in the order of `source`. Unless it `resumes`, a pass has ended there."""
        self.latest = EpochPass(cursor, source)
        self.resumes = resumes
        self.skipped = 0
        self._epoch_is_set = False

    def begin_pass(self, source: BatchSource) -> EpochPass:
        start = carry_over(self.next_start(), self.latest.source, source)
        self.latest = EpochPass(start, source)
        self.resumes = False
        return self.latest

    def next_start(self) -> Cursor:
        cursor = self.latest.cursor()
        if cursor.finished and not self._epoch_is_set:
            return cursor.next_epoch()
        if self.resumes:
            return cursor

        # The epoch starts again. An iterable's state for that is known only if the last pass began there too.
        last_start = self.latest.cursor_after(0)
        stream = last_start.stream if last_start.position == 0 else None
        return Cursor(epoch=cursor.epoch, stream=stream)

    def set_epoch(self, epoch: int) -> None:
        """Go to the beginning of an epoch, unless state from that very epoch is waiting to be resumed."""
        cursor = self.latest.cursor()
        self._epoch_is_set = True
        if self.resumes and epoch == cursor.epoch:
            return

        stream = cursor.stream if cursor.finished else self.next_start().stream
        self.latest = EpochPass(Cursor(epoch=epoch, stream=stream), self.latest.source)
        self.resumes = False

    def end_pass(self) -> None:
        """Count a pass that was broken off as its whole epoch."""
        if self.latest.delivered > 0 and not self._epoch_is_set:
            self.latest = EpochPass(replace(self.latest.cursor(), finished=True), self.latest.source)
