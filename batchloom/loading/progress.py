"""A loader's cursor from one pass to the next."""

import weakref
from dataclasses import replace
from typing import Any

from batchloom.loading.batch_source import BatchSource, EpochPass
from batchloom.loading.cursor import Cursor
from batchloom.loading.integration.fit_loop import FitLoopFetch
from batchloom.loading.state import restore_state, save_state


class Progress:
    """Owns a loader's cursor, and decides at which cursor each pass starts.

    The cursor moves only with the batches that are delivered, however far prefetching has run ahead.

        Before the pass                     It starts at
        the last pass finished              the next epoch, or the same again once an epoch has been set
        the last pass was broken off        the beginning of the same epoch
        an epoch was set                    the beginning of that epoch
        state was loaded                    the saved cursor, unless another epoch was set since
        a Trainer has used up the loader    the next cycle of the same epoch, if its other loaders go on

    While a DataModule's fit runs, a `TrainerProgress` stands in for this one, as `fit_progress`.
    """

    def __init__(self) -> None:
        self.fit_progress: Progress | None = None
        self._pass = EpochPass(Cursor())  # the latest pass, or one that only holds the cursor for the next
        self._resuming = False  # whether state was loaded, and no pass has begun since
        self._epoch_is_pinned = False  # once an epoch has been set, a finished pass does not move it on
        self._epoch_set_by_user = False  # then all cycles of a Trainer's epoch have the same order
        self._fit_pass: EpochPass | None = None  # the last pass that a Trainer has trained on
        self._iteration: weakref.ref[Any] | None = None  # the `FitLoopFetch.iteration` of that pass

    def active(self) -> "Progress":
        """`fit_progress` while its fit runs, or else this one, which goes on from where the fit stopped."""
        fit_progress = self.fit_progress
        if fit_progress is None:
            return self
        if fit_progress.running:
            return fit_progress

        self._pass = EpochPass(fit_progress.cursor(), fit_progress.source)
        self._resuming = False
        self._epoch_is_pinned = False
        self.fit_progress = None
        return self

    @property
    def running(self) -> bool:
        """Whether this is still in use. A `TrainerProgress` is not, once its fit has ended."""
        return True

    @property
    def source(self) -> BatchSource | None:
        """The source in whose order the cursor lies. None until a pass begins or state is loaded in this process."""
        return self._pass.source

    def cursor(self) -> Cursor:
        """The cursor after the last batch that was delivered."""
        return self._pass.cursor()

    def last_fit_pass(self) -> EpochPass | None:
        """The pass that a Trainer's checkpoint saves. Passes by others, such as a callback, must not move that."""
        return self._fit_pass

    # Beginning a pass

    def begin_pass(self, source: BatchSource, fetch: FitLoopFetch | None) -> EpochPass:
        """Begin a pass over `source`. `fetch` is None unless a Trainer is going to train on it."""
        if self._fit_pass is not None and self._is_same_iteration(fetch) and self._fit_pass.cursor().finished:
            # The Trainer has used up this loader, and repeats it within the epoch.
            self._pass = self._fit_pass
            start = self._next_start() if self._epoch_set_by_user else self.cursor().next_cycle()
        else:
            start = self._next_start()

        self._pass = EpochPass(self._carry_over(start, source), source)
        self._resuming = False
        if fetch is not None:
            self._fit_pass = self._pass
            self._iteration = fetch.iteration
        return self._pass

    def _is_same_iteration(self, fetch: FitLoopFetch | None) -> bool:
        """Whether `fetch` belongs to the same epoch of the same Trainer as the last pass that was trained on."""
        if fetch is None or self._iteration is None:
            return False
        return self._iteration() is fetch.iteration()

    def _next_start(self) -> Cursor:
        """The cursor at which the next pass starts, unless that is a further cycle."""
        cursor = self.cursor()
        if cursor.finished and not self._epoch_is_pinned:
            return cursor.next_epoch()
        if self._resuming:
            return cursor

        # The epoch starts again. An iterable's state for that is known only if the last pass began there too.
        last_start = self._pass.cursor_after(0)
        stream = last_start.stream if last_start.position == 0 else None
        return Cursor(epoch=cursor.epoch, stream=stream)

    def _carry_over(self, cursor: Cursor, source: BatchSource) -> Cursor:
        """The cursor as it holds in `source`, whose data or options may have changed since it was reached or loaded."""
        earlier_source = self.source
        if earlier_source is None or earlier_source is source:
            return cursor
        if cursor.under_way:  # it must pass the same checks as a resume
            return restore_state(save_state(cursor, earlier_source), source)
        if earlier_source.has_same_dataset(source):
            return cursor
        return replace(cursor, stream=None)

    # Moving the cursor between passes

    def set_epoch(self, epoch: int) -> None:
        """Take the epoch that the user has chosen."""
        self._pin_epoch(epoch)
        self._epoch_set_by_user = True

    def start_epoch(self, epoch: int, training: bool) -> None:
        """Take the epoch that a Trainer announces before it trains on the loader or evaluates it."""
        if training and self._fit_pass_has_begun(epoch):
            self._epoch_is_pinned = True
        else:
            self._pin_epoch(epoch)

        if training:
            self._epoch_set_by_user = False
            self._fit_pass = self._pass

    def _fit_pass_has_begun(self, epoch: int) -> bool:
        """From a loader without a length, Lightning takes the first batch before it announces the epoch."""
        return self._pass is self._fit_pass and self._pass.start.epoch == epoch and self.cursor().under_way

    def _pin_epoch(self, epoch: int) -> None:
        """Go to the beginning of an epoch, unless state from that very epoch is waiting to be resumed."""
        cursor = self.cursor()
        self._epoch_is_pinned = True
        if self._resuming and epoch == cursor.epoch:
            return

        stream = cursor.stream if cursor.finished else self._next_start().stream
        self._pass = EpochPass(Cursor(epoch=epoch, stream=stream), self.source)
        self._resuming = False

    def end_pass(self) -> None:
        """Count a pass that was broken off as its whole epoch."""
        if self._pass.delivered > 0 and not self._epoch_is_pinned:
            self._pass = EpochPass(replace(self.cursor(), finished=True), self.source)

    def load(self, state: Any, source: BatchSource) -> None:
        """Go to the cursor in saved state, which is checked against `source`."""
        self._pass = EpochPass(restore_state(state, source), source)
        self._resuming = True
        self._epoch_is_pinned = False
        self._fit_pass = None

    def __getstate__(self) -> dict[str, Any]:
        self.active()  # takes over from a fit that has ended, so that its Trainer is not pickled
        return self.__dict__ | {"_iteration": None}
