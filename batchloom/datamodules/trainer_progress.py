"""Where one training loader stands under a Trainer.

This leans on `fit_loop`'s counters, which are not Lightning's public API.
"""

from collections import deque
from dataclasses import replace
from typing import Any

from batchloom.loading.batch_source import BatchSource, EpochPass
from batchloom.loading.cursor import Cursor
from batchloom.loading.integration.fit_loop import FitLoopFetch
from batchloom.loading.progress import Progress

_HISTORY = 1024  # the model lags behind the batches handed over by an accumulation window at most


def is_running(trainer: Any) -> bool:
    return trainer is not None and trainer.state.status == "running"


def is_fitting(trainer: Any) -> bool:
    return is_running(trainer) and trainer.state.fn == "fit"


class TrainerProgress(Progress):
    """Counts the batches that the model has trained on, which lag behind those handed over.

    Its origin is the start of the Trainer's epoch, or the place of a resume. A short loader has several passes
    from there. `leads` says that its epoch must be the Trainer's, since a resume takes the epoch from it.
    """

    def __init__(self, trainer: Any, leads: bool) -> None:
        super().__init__()
        self.trainer = trainer
        self.leads = leads
        self._chosen_epoch: int | None = None  # by the user's `set_epoch`
        self._alone = True
        self._step_takes_batches = False
        self._set_origin(EpochPass(Cursor()), epoch=0, total=self._counters.total.processed, index=0)

    def _set_origin(self, run: EpochPass, *, epoch: int, total: int, index: int) -> None:
        """`total` is Lightning's count of steps in the run, and `index` that in the epoch."""
        self._pass = run
        self._passes = deque([(0, run)], maxlen=_HISTORY)  # each with the batches handed over before it
        self._step_starts: deque[tuple[int, int]] = deque(maxlen=_HISTORY)  # the same for steps that take batches
        self._epoch = epoch
        self._total_at_origin = total
        self._index_at_origin = index

    @property
    def running(self) -> bool:
        return is_fitting(self.trainer)

    @property
    def _counters(self) -> Any:
        return self.trainer.fit_loop.epoch_loop.batch_progress

    def _steps(self) -> int:
        return max(0, self._counters.total.processed - self._total_at_origin)

    def _handed(self) -> int:
        return self._passes[-1][0] + self._pass.delivered

    def _after(self, steps: int) -> Cursor:
        batches = steps
        if self._step_takes_batches:
            batches = next((before for step, before in self._step_starts if step >= steps), self._handed())
        begun = (entry for entry in reversed(self._passes) if entry[0] < batches)
        before, run = next(begun, self._passes[0])
        return run.cursor_after(max(0, min(batches - before, run.delivered)))

    def cursor(self) -> Cursor:
        steps = self._steps()
        epoch_is_over = self.trainer.fit_loop.epoch_progress.current.processed > self._epoch
        if epoch_is_over and self._step_takes_batches and self._alone and self._pass.cursor().finished:
            return self._pass.cursor()  # the last step may have run out of batches, and then was not counted
        cursor = self._after(steps)
        if steps and self._has_ended(steps, cursor):
            return replace(cursor, finished=True)
        # Checkpoints hold no gradients, so an unfinished accumulation is done again.
        pending = (self._index_at_origin + steps) % self.trainer.accumulate_grad_batches
        return self._after(max(0, steps - pending))

    def _has_ended(self, steps: int, cursor: Cursor) -> bool:
        """Whether the Trainer's epoch has had its last step."""
        counters = self._counters
        if self._index_at_origin + steps >= self.trainer.num_training_batches:
            return True
        if self._alone and cursor.finished:
            return True
        if self._alone and not self._step_takes_batches:
            return counters.is_last_batch and steps == self._handed()
        return counters.is_last_batch and counters.current.processed == counters.current.ready

    def begin_pass(self, source: BatchSource, fetch: FitLoopFetch | None) -> EpochPass:
        epoch = self.trainer.current_epoch
        if fetch is None and not self._may_be_for_training():
            return EpochPass(Cursor(epoch=epoch), source)  # someone looks at the data, which moves nothing
        if self._epoch == epoch and self._is_same_iteration(fetch) and self._pass.cursor().finished:
            self._begin_cycle(source)
        elif self._resuming and epoch <= self._epoch and not self._steps():
            run = EpochPass(self._carry_over(self._passes[0][1].start, source), source)
            self._set_origin(run, epoch=self._epoch, total=self._total_at_origin, index=self._index_at_origin)
        else:
            self._begin_epoch(source, epoch)
        if fetch is not None:
            self._iteration = fetch.iteration
            self._alone = fetch.has_one_loader
            self._step_takes_batches = fetch.step_takes_batches
        if self._step_takes_batches:
            self._pass.before_batch = self._note_step
        return self._pass

    def _may_be_for_training(self) -> bool:
        """Lightning is not the caller where a wrapper reads the loader on a thread of its own."""
        if self._iteration is not None:
            return False
        return not self._counters.current.ready or (self._resuming and not self._steps())

    def _begin_cycle(self, source: BatchSource) -> None:
        origin = self._pass.cursor().next_cycle()
        if self._chosen_epoch is not None:
            origin = replace(origin, cycle=0)
        before = self._handed()
        self._pass = EpochPass(self._carry_over(origin, source), source)
        self._passes.append((before, self._pass))

    def _begin_epoch(self, source: BatchSource, epoch: int) -> None:
        cursor = self.cursor()
        own_epoch = epoch if self.leads or self._chosen_epoch is None else self._chosen_epoch
        origin = Cursor(epoch=own_epoch, stream=None if cursor.under_way else cursor.stream)
        run = EpochPass(self._carry_over(origin, source), source)
        self._set_origin(run, epoch=epoch, total=self._counters.total.processed, index=0)
        self._resuming = False

    def _note_step(self) -> None:
        step = self._steps()
        if not self._step_starts or self._step_starts[-1][0] != step:
            self._step_starts.append((step, self._handed()))

    def set_epoch(self, epoch: int) -> None:
        self._chosen_epoch = epoch

    def start_epoch(self, epoch: int, training: bool) -> None:
        if training:
            self._chosen_epoch = None

    def load(self, state: Any, source: BatchSource) -> None:
        """Lightning also restores the loader's copy of the state, but not always, so `restore` alone counts."""

    def restore(self, cursor: Cursor, source: BatchSource, *, epoch: int, total: int, index: int) -> None:
        self._set_origin(EpochPass(cursor, source), epoch=epoch, total=total, index=index)
        self._resuming = True
        self._iteration = None
