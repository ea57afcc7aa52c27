"""The training loaders of one fit: saving their cursors in a checkpoint, and resuming from it."""

import contextlib
import inspect
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils._pytree import tree_leaves

from batchloom.datamodules.loop_counters import LoopCounters
from batchloom.datamodules.trainer_progress import TrainerProgress
from batchloom.loading.cursor import Cursor
from batchloom.loading.loader import Loader
from batchloom.loading.split_state import SplitState
from batchloom.loading.state import FORMAT_KEY, is_state, restore_state, save_state

# The name of the DataModule's own loader. Each other loader is named by its index among the training loaders.
_MODULE_LOADER = "train"


@dataclass
class _TrackedLoader:
    """A training loader, and its progress in the fit. The progress stays when Lightning reloads the loader."""

    loader: Loader
    progress: TrainerProgress

    def state_dict(self) -> dict[str, Any]:
        cursor = self.progress.cursor()
        # A position within an epoch means something only in the order that it was reached in.
        if cursor.under_way and self.progress.source is not None:
            return save_state(cursor, self.progress.source)
        return save_state(cursor, self.loader._last_source())


class FitState:
    """The state of one fit with a DataModule: the progress of each of its batchloom training loaders.

    Usually there is one loader. A subclass's `train_dataloader` may return several, and loaders of other kinds too.
    The loader that is tracked first is the leader: a resume takes the Trainer's epoch from its cursor.
    """

    def __init__(self, trainer: Any, module: Any) -> None:
        self.trainer = trainer
        self.module = module
        self._tracked: dict[str, _TrackedLoader] = {}  # by name
        self._all_loaders: list[Any] = []  # all that Lightning iterates, of any kind
        self._ends_with_shortest = False  # otherwise an epoch ends with the longest loader

    @property
    def _leader(self) -> str:
        return next(iter(self._tracked))

    def track_module_loader(self, loader: Loader) -> None:
        """Track the loader that `DataModule.train_dataloader` has made."""
        self._track(_MODULE_LOADER, loader)
        self._all_loaders = [loader]

    def track_all(self, loaders: Any) -> None:
        """Track the batchloom loaders among those that a subclass's `train_dataloader` has returned."""
        # By name, since each of Lightning's two packages has its own class.
        if type(loaders).__name__ == "CombinedLoader":
            self._all_loaders = list(loaders.flattened)
            self._ends_with_shortest = loaders._mode == "min_size"
        else:
            self._all_loaders = _flatten(loaders)
            self._ends_with_shortest = False

        module_progress = self.module._progress_of("train")
        names: set[str] = set()
        for index, loader in enumerate(self._all_loaders):
            if not isinstance(loader, Loader):
                continue

            name = str(index)
            if loader._split_state.progress is module_progress:
                if _MODULE_LOADER in names:  # `super().train_dataloader()` was called twice, and each needs a cursor
                    loader._split_state = SplitState(loader._split_state.data)
                else:
                    name = _MODULE_LOADER
            self._track(name, loader)
            names.add(name)

        # The module's own loader stays even if it was not returned, since a wrapper may be reading it.
        names.add(_MODULE_LOADER)
        self._tracked = {name: tracked for name, tracked in self._tracked.items() if name in names}

    def _track(self, name: str, loader: Loader) -> None:
        if name in self._tracked:
            self._tracked[name].loader = loader
        else:
            is_first = not self._tracked
            self._tracked[name] = _TrackedLoader(loader, TrainerProgress(self.trainer, leads=is_first))
        loader._split_state.progress.fit_progress = self._tracked[name].progress

    def state_dict(self) -> dict[str, Any]:
        """The state of the leader, with those of any other loaders by name under "others"."""
        if not self._tracked:
            return {}

        states = {name: tracked.state_dict() for name, tracked in self._tracked.items()}
        state = states.pop(self._leader)
        return state | {"others": states} if states else state

    def restore(self, checkpoint: dict[str, Any]) -> None:
        """Resume the loaders from a checkpoint, and rewrite its loop counters to match, before Lightning reads them."""
        counters = LoopCounters(checkpoint)
        if not counters.has_known_layout:
            warnings.warn(
                "This checkpoint's loop counters have a layout that batchloom does not know, so it cannot resume "
                "in mid-epoch: the epoch starts again from its first batch, and Lightning may end it early.",
                stacklevel=2,
            )
            return
        if not counters.training_began:  # as in the checkpoint that the Tuner saves
            return

        state = _find_state(checkpoint)
        with _current_epoch_set_to(self.trainer, _saved_epoch(state, counters)):
            self.module._make_training_loaders()
        if not self._tracked:
            return

        cursors = self._saved_cursors(state, counters)
        epoch = cursors[self._leader].epoch
        steps_in_epoch = self._steps_in_epoch(cursors, counters, cycles_known=_covers_all_loaders(state))
        if steps_in_epoch is None:  # that epoch is over
            epoch += 1
            steps_in_epoch = 0
            cursors = {name: Cursor(epoch=epoch, stream=cursor.stream) for name, cursor in cursors.items()}

        counters.rewrite(epoch, steps_in_epoch)
        # Lightning's copies of the states are needed only if there are stateful loaders of other kinds.
        if all(isinstance(loader, Loader) for loader in self._stateful_loaders()):
            counters.drop_loader_states()

        for name, tracked in self._tracked.items():
            tracked.progress.restore(
                cursors[name],
                tracked.loader._source(),
                epoch=epoch,
                total_steps=counters.total_steps,
                steps_in_epoch=steps_in_epoch,
            )

    def _stateful_loaders(self) -> list[Any]:
        """The loaders whose state Lightning saves itself."""
        return [loader for loader in self._all_loaders if _is_stateful(loader)]

    def _saved_cursors(self, state: Mapping[str, Any] | None, counters: LoopCounters) -> dict[str, Cursor]:
        """The cursor of each tracked loader. One that has no saved state starts the epoch afresh."""
        states = self._states_by_name(state, counters)
        epoch = counters.epoch
        cursors: dict[str, Cursor] = {}
        for name, tracked in self._tracked.items():
            if name in states:
                cursors[name] = restore_state(states[name], tracked.loader._source(), epoch)
            elif name == self._leader:
                warnings.warn(f"The checkpoint has no batchloom state, so epoch {epoch} starts afresh.", stacklevel=2)
                cursors[name] = Cursor(epoch=epoch)
            else:
                warnings.warn(f"The checkpoint has no state of training loader {name}: it starts afresh.", stacklevel=2)
                cursors[name] = Cursor(epoch=epoch)

            if name == self._leader:  # it comes first, and the others follow its epoch
                epoch = cursors[name].epoch
        return cursors

    def _states_by_name(self, state: Mapping[str, Any] | None, counters: LoopCounters) -> dict[str, Any]:
        if state is not None and _covers_all_loaders(state):
            return {self._leader: state, **state.get("others", {})}

        # Version 1 of the state held the DataModule's own loader alone. Lightning has saved the states of the others.
        states = {} if state is None else {_MODULE_LOADER: state}
        stateful_loaders = self._stateful_loaders()
        if len(stateful_loaders) != len(counters.loader_states):
            return states

        for loader, loader_state in zip(stateful_loaders, counters.loader_states, strict=True):
            for name, tracked in self._tracked.items():
                if name != _MODULE_LOADER and tracked.loader is loader:
                    states[name] = loader_state
        return states

    def _steps_in_epoch(self, cursors: dict[str, Cursor], counters: LoopCounters, cycles_known: bool) -> int | None:
        """The steps that the saved epoch has had, counted in today's batch sizes. None if the epoch is over.

        `cycles_known` says whether the cursors count the passes of a short loader that Lightning repeats.
        """
        leader = cursors[self._leader]
        if not (leader.position or leader.cycle or leader.finished):
            return 0
        if leader.finished and (len(self._all_loaders) == 1 or not cycles_known):
            return None
        if counters.last_batch_trained and all(cursor.finished for cursor in cursors.values()):
            return None

        # Lightning's own count, without the steps of an unfinished gradient accumulation.
        accumulated_steps = counters.steps_in_epoch % self.trainer.accumulate_grad_batches
        counted_steps = counters.steps_in_epoch - accumulated_steps

        name = self._loader_that_ends_epoch()
        if name is None:
            return counted_steps

        source = self._tracked[name].loader._source()
        batches_done = source.steps_before(cursors[name])
        # With larger batches or more ranks than before, nothing may be left of the epoch.
        if source.steps_from(cursors[name]) == 0:
            return None
        if batches_done >= self._batch_limit(source.steps_from(Cursor())):
            return None
        return counted_steps if _step_takes_batches(self.trainer) else batches_done

    def _loader_that_ends_epoch(self) -> str | None:
        """The name of the loader whose end is the end of the epoch. None if it is unknown or not tracked."""
        if len(self._all_loaders) == 1:
            return self._leader

        lengths = [_length_of(loader) for loader in self._all_loaders]
        epoch_length = min(lengths) if self._ends_with_shortest else max(lengths)
        if epoch_length == math.inf:
            return None

        for name, tracked in self._tracked.items():
            if _length_of(tracked.loader) == epoch_length:
                return name
        return None

    def _batch_limit(self, length: int | None) -> float:
        """The most batches that `limit_train_batches` allows in an epoch of a loader of this length."""
        limit = self.trainer.limit_train_batches
        if isinstance(limit, float):  # a fraction
            limit = math.inf if length is None else int(length * limit)
        return max(1, limit)


def _find_state(checkpoint: dict[str, Any]) -> Mapping[str, Any] | None:
    """The DataModule's state. Lightning files it under the name of the class, which may have changed since."""
    return next((value for value in checkpoint.values() if is_state(value)), None)


def _covers_all_loaders(state: Mapping[str, Any] | None) -> bool:
    """Whether the state is newer than version 1, and so has the cursor and the cycle of every tracked loader."""
    return state is not None and state[FORMAT_KEY] != 1


def _saved_epoch(state: Mapping[str, Any] | None, counters: LoopCounters) -> int:
    if state is not None and isinstance(state.get("epoch"), int):
        return state["epoch"]
    return counters.epoch


def _is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _step_takes_batches(trainer: Any) -> bool:
    """Whether `training_step` has the argument `dataloader_iter`, so that steps and batches are not the same count."""
    return "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters


def _flatten(loaders: Any) -> list[Any]:
    """The loaders in nested dicts, lists and tuples, in the order in which Lightning finds them."""
    return tree_leaves(loaders, is_leaf=_is_collection_of_plain_values)


def _is_collection_of_plain_values(value: Any) -> bool:
    """Lightning takes such a collection for one loader, and not for several."""
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return all(isinstance(item, int | float | str) for item in items)


def _length_of(loader: Any) -> float:
    """The number of batches, or infinity if the loader does not know it."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return math.inf


@contextlib.contextmanager
def _current_epoch_set_to(trainer: Any, epoch: int) -> Iterator[None]:
    """Set `trainer.current_epoch` for a while. A subclass may choose its data by it, before Lightning restores it."""
    counters = trainer.fit_loop.epoch_progress.current
    original = counters.state_dict()
    counters.processed = epoch
    counters.completed = epoch
    try:
        yield
    finally:
        counters.load_state_dict(original)
