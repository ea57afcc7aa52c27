"""Where a loader stands. Prefetch runs ahead; this moves only with the batches handed over."""

import weakref
from dataclasses import replace
from typing import Any

from batchloom.loading.batch_source import BatchSource, EpochPass
from batchloom.loading.cursor import Cursor
from batchloom.loading.integration.fit_loop import FitLoopFetch
from batchloom.loading.state import restore_state, save_state


class Progress:
    def __init__(self) -> None:
        self.fit_progress: Progress | None = None  # stands in for this one while a DataModule's fit runs
        self._pass = EpochPass(Cursor())
        self._resuming = False
        self._pinned = False  # once an epoch has been set, epochs move only that way
        self._set_by_user = False  # then the passes of a Trainer's epoch are all alike
        self._fit_pass: EpochPass | None = None  # the last one that a Trainer has trained on
        self._iteration: weakref.ref[Any] | None = None  # and what it belonged to

    def current(self) -> "Progress":
        """The one in charge. After a fit, this one goes on from where that stopped."""
        if self.fit_progress is not None and not self.fit_progress.running:
            self._pass = EpochPass(self.fit_progress.cursor(), self.fit_progress.source)
            self._resuming = False
            self._pinned = False
            self.fit_progress = None
        return self.fit_progress or self

    @property
    def running(self) -> bool:
        return True

    @property
    def source(self) -> BatchSource | None:
        """What the cursor is a place in, if a pass has begun or state was loaded in this process."""
        return self._pass.source

    def cursor(self) -> Cursor:
        return self._pass.cursor()

    def last_fit_pass(self) -> EpochPass | None:
        """For a Trainer's checkpoint, which the passes of others must not move."""
        return self._fit_pass

    def begin_pass(self, source: BatchSource, fetch: FitLoopFetch | None) -> EpochPass:
        """Start a pass. `fetch` is given if a Trainer is going to train on it."""
        if self._fit_pass is not None and self._is_same_iteration(fetch) and self._fit_pass.cursor().finished:
            self._pass = self._fit_pass
            origin = self._upcoming() if self._set_by_user else self.cursor().next_cycle()
        else:
            origin = self._upcoming()
        self._pass = EpochPass(self._carry_over(origin, source), source)
        self._resuming = False
        if fetch is not None:
            self._fit_pass = self._pass
            self._iteration = fetch.iteration
        return self._pass

    def _is_same_iteration(self, fetch: FitLoopFetch | None) -> bool:
        return fetch is not None and self._iteration is not None and self._iteration() is fetch.iteration()

    def _upcoming(self) -> Cursor:
        """Where the next pass starts. One that was broken off starts its epoch again."""
        cursor = self.cursor()
        if cursor.finished and not self._pinned:
            return cursor.next_epoch()
        if self._resuming:
            return cursor
        start = self._pass.cursor_after(0)
        return Cursor(epoch=cursor.epoch, stream=None if start.position else start.stream)

    def _carry_over(self, origin: Cursor, source: BatchSource) -> Cursor:
        """The origin, if it still holds where data or options were assigned since it was reached or loaded."""
        earlier = self.source
        if earlier is None or earlier is source:
            return origin
        if origin.under_way:
            return restore_state(save_state(origin, earlier), source)
        return origin if earlier.data.original is source.data.original else replace(origin, stream=None)

    def set_epoch(self, epoch: int) -> None:
        """The user's choice."""
        self._pin(epoch)
        self._set_by_user = True

    def start_epoch(self, epoch: int, training: bool) -> None:
        """A Trainer's, before it trains on the loader or evaluates it."""
        fit_pass = self._fit_pass
        # Without a length, Lightning takes its first batch before it says which epoch that is.
        begun = fit_pass is self._pass and fit_pass.start.epoch == epoch and self.cursor().under_way
        if training and begun:
            self._pinned = True
        else:
            self._pin(epoch)
        if training:
            self._set_by_user = False
            self._fit_pass = self._pass

    def _pin(self, epoch: int) -> None:
        cursor = self.cursor()
        self._pinned = True
        if epoch != cursor.epoch or not self._resuming:
            stream = cursor.stream if cursor.finished else self._upcoming().stream
            self._pass = EpochPass(Cursor(epoch=epoch, stream=stream), self.source)
            self._resuming = False

    def end_pass(self) -> None:
        """Make a pass that was broken off count as its whole epoch."""
        if self._pass.delivered and not self._pinned:
            self._pass = EpochPass(replace(self.cursor(), finished=True), self.source)

    def load(self, state: Any, source: BatchSource) -> None:
        self._pass = EpochPass(restore_state(state, source), source)
        self._resuming = True
        self._pinned = False
        self._fit_pass = None

    def __getstate__(self) -> dict[str, Any]:
        self.current()
        return self.__dict__ | {"_iteration": None}
