"""Where a fit stands in one training loader: after the batches that the model has trained on, not those delivered."""

import math
import weakref
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from batchloom.datamodules import lightning_internals
from batchloom.loading.batch_source import BatchSource, EpochPass
from batchloom.loading.cursor import Cursor
from batchloom.loading.loader import BaseLoader
from batchloom.loading.state import carry_over, restore_state, save_state


class TrainedPosition:
    """The position that a checkpoint saves. It stays when Lightning reloads the loader.

    A step is one call of `training_step`. It takes one batch, unless it has the argument `dataloader_iter`. A short
    loader beside a longer one has several passes in an epoch.

        batch   0  1  2  3 | 4  5 | 6 | 7  8  9
                           |      |   | prefetched
                           |      | delivered, since Lightning looks ahead where there is no length
                           | taken by steps, whose gradients are still being accumulated
                committed, which is the cursor

    Attributes:
        loader: The latest loader of this position.
        keeps_trainers_epoch: Whether `users_epoch` is ignored, since a resume takes the Trainer's epoch from here.
        users_epoch: From the user's `set_epoch` in this epoch.
        known_length: The loader's length when Lightning asked for it. None if Lightning has only a wrapper around it.
        is_restored: Whether a checkpoint has set the position, and the fit is yet to start.
    """

    def __init__(self, trainer: Any, loader: BaseLoader, keeps_trainers_epoch: bool) -> None:
        self.trainer = trainer
        self.loader = loader
        self.keeps_trainers_epoch = keeps_trainers_epoch
        self.users_epoch: int | None = None
        self.known_length: float | None = None
        self.is_restored = False
        self._handed_back: EpochPass | None = None
        self.go_to(Cursor(epoch=trainer.current_epoch), None, trainer.current_epoch)

    def go_to(self, cursor: Cursor, source: BatchSource | None, epoch: int) -> None:
        """Make the next pass in this epoch of the Trainer start at `cursor`."""
        self._epoch = epoch
        self._first_pass = EpochPass(cursor, source)
        self._passes = deque([self._first_pass])  # from the one that steps take batches from
        self._taken = 0  # batches of that pass
        self._committed = (self._first_pass, 0, False)  # a pass, its batches, and whether they end the epoch
        self._epoch_iterator: weakref.ref[Any] | None = None

    @property
    def source(self) -> BatchSource | None:
        """The source in whose order the cursor lies."""
        return self._committed[0].source

    def cursor(self) -> Cursor:
        """Where a run that is resumed from a checkpoint saved now must go on."""
        epoch_pass, batches, ends_epoch = self._committed
        cursor = epoch_pass.cursor_after(batches)
        return replace(cursor, finished=True) if ends_epoch else cursor

    def state_dict(self) -> dict[str, Any]:
        cursor = self.cursor()
        # A position within an epoch means something only in the order that it was reached in.
        return save_state(cursor, self.source if cursor.under_way and self.source else self.loader._last_source())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take state from the user. Lightning's own copy comes here too in some resumes, and is not needed."""
        if not self.is_restored and not self.keeps_trainers_epoch:
            source = self.loader._source()
            self.go_to(restore_state(state, source), source, self.trainer.current_epoch)

    # What the callback reports

    def enter_epoch(self) -> None:
        """Go to the start of the Trainer's epoch, unless that has been done."""
        epoch = self.trainer.current_epoch
        if epoch != self._epoch and not self.is_restored:  # Lightning may restore its own epoch later
            cursor = self.cursor()
            self.go_to(Cursor(epoch=epoch, stream=None if cursor.under_way else cursor.stream), self.source, epoch)

    def count_step(self, takes_all_delivered: bool) -> None:
        self._taken = sum(each.delivered for each in self._passes) if takes_all_delivered else self._taken + 1
        while self._taken > self._passes[0].delivered and len(self._passes) > 1:
            self._taken -= self._passes.popleft().delivered
        self._taken = min(self._taken, self._passes[0].delivered)  # a short loader that is not cycled has ended

    def commit(self, ends_epoch: bool) -> None:
        """Move the cursor behind the steps so far. Checkpoints hold no gradients, so none may be left to apply."""
        self._committed = (self._passes[0], self._taken, ends_epoch)

    def hand_back(self) -> None:
        """Let the loader go on from the cursor by itself."""
        self.loader._progress.go_to(self.cursor(), self.source, resumes=False)
        self._handed_back = self.loader._progress.latest

    @property
    def is_as_handed_back(self) -> bool:
        return self.loader._progress.latest is self._handed_back

    # Passes

    def begin_pass(self, source: BatchSource, iterator: Any) -> EpochPass:
        if not self._is_for_training(iterator):  # someone, such as a callback, is looking at the data
            return EpochPass(Cursor(epoch=self.trainer.current_epoch), source)

        self.enter_epoch()
        epoch_iterator = lightning_internals.epoch_iterator(self.trainer)
        is_same_iteration = self._epoch_iterator is not None and self._epoch_iterator() is epoch_iterator
        if is_same_iteration and self._passes[-1].cursor().finished:
            self._begin_cycle(source)
        else:
            self._begin_first_pass(source, iterator)
        # Weakly, or an abandoned pass would keep its threads.
        self._epoch_iterator = None if epoch_iterator is None else weakref.ref(epoch_iterator)
        return self._passes[-1]

    def _is_for_training(self, iterator: Any) -> bool:
        if self.known_length is not None:
            return lightning_internals.is_training_iterator(self.trainer, iterator)

        # A wrapper hides the iterator, and may read on a thread of its own.
        is_on_trainers_thread = lightning_internals.current_run() is not None
        if is_on_trainers_thread and lightning_internals.is_in_hook(self.trainer):
            return False
        is_new_epoch = self.trainer.current_epoch != self._epoch
        return is_new_epoch or not self._taken or self._passes[-1].cursor().finished

    def _begin_first_pass(self, source: BatchSource, iterator: Any) -> None:
        """Start where the epoch started or was resumed. Lightning may do so more than once before its first step."""
        first = self._first_pass
        start = replace(first.start, stream=first.cursor_after(0).stream)
        if not start.has_begun and self.users_epoch is not None and not self.keeps_trainers_epoch:
            start = replace(start, epoch=self.users_epoch)

        start = carry_over(start, first.source, source)
        self.go_to(start, source, self._epoch)
        if start.position or start.cycle:
            lightning_internals.catch_up(self.trainer, iterator, source.steps_before(start), cycled=start.cycle > 0)

    def _begin_cycle(self, source: BatchSource) -> None:
        """Start over within the Trainer's epoch, since a longer loader has not ended yet."""
        last = self._passes[-1]
        start = last.cursor().next_cycle()
        if self.users_epoch is not None:  # the user has fixed the order, so every cycle has the same
            start = replace(start, cycle=0)
        self._passes.append(EpochPass(carry_over(start, last.source, source), source))

    def warn_of_new_length(self, source: BatchSource) -> None:
        length = source.steps_from(Cursor())
        if self.known_length is not None and self.known_length != (math.inf if length is None else length):
            source.data.warn_once(
                f"The Loader's `dataset` or batch size was changed, so that it has {length} batches, but Lightning "
                f"still counts on {self.known_length}. Set Trainer(reload_dataloaders_every_n_epochs=1)."
            )

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_epoch_iterator": None}
