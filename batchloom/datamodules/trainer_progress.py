"""The cursor of one training loader under a Trainer.

This relies on the counters of `trainer.fit_loop`, which are not Lightning's public API. A step, here, is one call of
`training_step`. It takes one batch, unless it has the argument `dataloader_iter` and takes as many as it likes.
"""

from collections import deque
from dataclasses import replace
from typing import Any, NamedTuple

from batchloom.datamodules.trainer_status import is_fitting
from batchloom.loading.batch_source import BatchSource, EpochPass
from batchloom.loading.cursor import Cursor
from batchloom.loading.integration.fit_loop import FitLoopFetch
from batchloom.loading.progress import Progress

# How many recent passes and steps are remembered. A cursor looks back by one gradient accumulation at most.
_HISTORY_LENGTH = 1024


class _PassStart(NamedTuple):
    """A pass, and the number of batches that were delivered between the origin and its start."""

    batches_before: int
    epoch_pass: EpochPass


class _StepStart(NamedTuple):
    """A step, counted from the origin, and the number of batches that were delivered before it."""

    step: int
    batches_before: int


class TrainerProgress(Progress):
    """A loader's progress in a fit. It follows the batches that the model has trained on, not those delivered.

    Steps and batches are counted from an origin, which is the start of the Trainer's epoch or the point of a resume.
    A short loader beside a longer one has several passes from there.

    Args:
        trainer: The Trainer of the fit.
        leads: Whether a resume takes the Trainer's epoch from this loader. If so, its epoch is always the Trainer's.
    """

    def __init__(self, trainer: Any, leads: bool) -> None:
        super().__init__()
        self.trainer = trainer
        self.leads = leads
        self._users_epoch: int | None = None  # from the user's `set_epoch`
        self._is_only_loader = True
        self._step_takes_batches = False

        total_steps = self._batch_counters.total.processed
        self._set_origin(EpochPass(Cursor()), epoch=0, total_steps=total_steps, steps_in_epoch=0)

    def _set_origin(self, epoch_pass: EpochPass, *, epoch: int, total_steps: int, steps_in_epoch: int) -> None:
        """Count from the start of this pass. The other arguments are Lightning's counts at that point."""
        self._pass = epoch_pass
        self._pass_starts = deque([_PassStart(0, epoch_pass)], maxlen=_HISTORY_LENGTH)
        self._step_starts: deque[_StepStart] = deque(maxlen=_HISTORY_LENGTH)  # only if steps take batches
        self._epoch = epoch
        self._total_steps_at_origin = total_steps
        self._steps_in_epoch_at_origin = steps_in_epoch

    @property
    def running(self) -> bool:
        return is_fitting(self.trainer)

    @property
    def _batch_counters(self) -> Any:
        return self.trainer.fit_loop.epoch_loop.batch_progress

    def _steps_done(self) -> int:
        """The steps that the model has finished since the origin."""
        return max(0, self._batch_counters.total.processed - self._total_steps_at_origin)

    def _batches_delivered(self) -> int:
        """The batches that the loader has delivered since the origin."""
        return self._pass_starts[-1].batches_before + self._pass.delivered

    def cursor(self) -> Cursor:
        """Where a run that is resumed from a checkpoint saved now must go on."""
        if self._iterator_steps_have_used_up_epoch():
            return self._pass.cursor()

        steps = self._steps_done()
        cursor = self._cursor_after_steps(steps)
        if steps and self._had_last_step(steps, cursor):
            return replace(cursor, finished=True)

        # Checkpoints hold no gradients, so the steps of an unfinished accumulation are done again.
        accumulated_steps = (self._steps_in_epoch_at_origin + steps) % self.trainer.accumulate_grad_batches
        return self._cursor_after_steps(max(0, steps - accumulated_steps))

    def _iterator_steps_have_used_up_epoch(self) -> bool:
        """Whether steps with `dataloader_iter` have taken all batches, and the Trainer has ended the epoch.

        The count of steps cannot tell, since Lightning does not count a last step that ran out of batches.
        """
        if not (self._step_takes_batches and self._is_only_loader):
            return False
        epoch_is_over = self.trainer.fit_loop.epoch_progress.current.processed > self._epoch
        return epoch_is_over and self._pass.cursor().finished

    def _cursor_after_steps(self, steps: int) -> Cursor:
        batches = self._batches_taken_by(steps)
        batches_before, epoch_pass = self._pass_of_batch(batches)
        batches_in_pass = min(batches - batches_before, epoch_pass.delivered)
        return epoch_pass.cursor_after(max(0, batches_in_pass))

    def _batches_taken_by(self, steps: int) -> int:
        """The batches that the first `steps` steps from the origin took."""
        if not self._step_takes_batches:
            return steps
        for start in self._step_starts:
            if start.step >= steps:
                return start.batches_before
        return self._batches_delivered()

    def _pass_of_batch(self, batches: int) -> _PassStart:
        """The pass that delivered the last of the first `batches` batches. For none, the earliest pass."""
        for start in reversed(self._pass_starts):
            if start.batches_before < batches:
                return start
        return self._pass_starts[0]

    def _had_last_step(self, steps: int, cursor: Cursor) -> bool:
        """Whether the Trainer's epoch ends after these steps, which have brought this loader to `cursor`."""
        if self._steps_in_epoch_at_origin + steps >= self.trainer.num_training_batches:
            return True
        if self._is_only_loader and cursor.finished:
            return True

        counters = self._batch_counters
        if self._is_only_loader and not self._step_takes_batches:
            return counters.is_last_batch and steps == self._batches_delivered()
        return counters.is_last_batch and counters.current.processed == counters.current.ready

    def begin_pass(self, source: BatchSource, fetch: FitLoopFetch | None) -> EpochPass:
        epoch = self.trainer.current_epoch
        if fetch is None and not self._may_be_read_for_training():
            # Someone, such as a callback, is looking at the data. That must not move the cursor.
            return EpochPass(Cursor(epoch=epoch), source)

        if self._epoch == epoch and self._is_same_iteration(fetch) and self._pass.cursor().finished:
            self._begin_cycle(source)
        elif self._resuming and epoch <= self._epoch and not self._steps_done():
            self._begin_resumed_pass(source)
        else:
            self._begin_epoch(source, epoch)

        if fetch is not None:
            self._iteration = fetch.iteration
            self._is_only_loader = fetch.has_one_loader
            self._step_takes_batches = fetch.step_takes_batches
        if self._step_takes_batches:
            self._pass.before_batch = self._record_step_start
        return self._pass

    def _may_be_read_for_training(self) -> bool:
        """Whether a pass that Lightning's fit loop did not start may still be the one that it trains on.

        That happens when a wrapper reads the loader on a thread of its own.
        """
        if self._iteration is not None:  # Lightning has started a pass itself, so there is no such wrapper
            return False
        epoch_has_no_batch_yet = not self._batch_counters.current.ready
        has_just_resumed = self._resuming and not self._steps_done()
        return epoch_has_no_batch_yet or has_just_resumed

    def _begin_cycle(self, source: BatchSource) -> None:
        """Start over within the Trainer's epoch, since a longer loader has not ended yet."""
        start = self._pass.cursor().next_cycle()
        if self._users_epoch is not None:  # the user has fixed the order, so every cycle has the same
            start = replace(start, cycle=0)

        batches_before = self._batches_delivered()
        self._pass = EpochPass(self._carry_over(start, source), source)
        self._pass_starts.append(_PassStart(batches_before, self._pass))

    def _begin_resumed_pass(self, source: BatchSource) -> None:
        """Start from the cursor that `restore` was given."""
        start = self._pass_starts[0].epoch_pass.start
        self._set_origin(
            EpochPass(self._carry_over(start, source), source),
            epoch=self._epoch,
            total_steps=self._total_steps_at_origin,
            steps_in_epoch=self._steps_in_epoch_at_origin,
        )

    def _begin_epoch(self, source: BatchSource, epoch: int) -> None:
        cursor = self.cursor()
        loader_epoch = epoch
        if not self.leads and self._users_epoch is not None:
            loader_epoch = self._users_epoch
        stream = None if cursor.under_way else cursor.stream
        start = Cursor(epoch=loader_epoch, stream=stream)

        self._set_origin(
            EpochPass(self._carry_over(start, source), source),
            epoch=epoch,
            total_steps=self._batch_counters.total.processed,
            steps_in_epoch=0,
        )
        self._resuming = False

    def _record_step_start(self) -> None:
        """Called before each batch is delivered. It notes the first batch of each step."""
        step = self._steps_done()
        if not self._step_starts or self._step_starts[-1].step != step:
            self._step_starts.append(_StepStart(step, self._batches_delivered()))

    def set_epoch(self, epoch: int) -> None:
        self._users_epoch = epoch

    def start_epoch(self, epoch: int, training: bool) -> None:
        if training:
            self._users_epoch = None

    def load(self, state: Any, source: BatchSource) -> None:
        """Ignore the state. Lightning loads its own copy of it only in some resumes, so `restore` alone is used."""

    def restore(
        self, cursor: Cursor, source: BatchSource, *, epoch: int, total_steps: int, steps_in_epoch: int
    ) -> None:
        """Make the next pass go on from `cursor`. The keyword arguments are Lightning's counts at that point."""
        self._set_origin(EpochPass(cursor, source), epoch=epoch, total_steps=total_steps, steps_in_epoch=steps_in_epoch)
        self._resuming = True
        self._iteration = None
