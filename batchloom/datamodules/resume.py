"""The training loaders of one fit: their state in a checkpoint, and going on from it."""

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
from batchloom.loading.progress import Progress
from batchloom.loading.state import FORMAT_KEY, is_state, restore_state, save_state

_OWN = "train"  # the DataModule's own loader. Others go by their place among the training loaders


@dataclass
class _Member:
    loader: Loader
    progress: TrainerProgress

    def state(self) -> dict[str, Any]:
        cursor = self.progress.cursor()
        source = self.progress.source if cursor.under_way else None
        return save_state(cursor, source or self.loader._last_source())


class FitState:
    def __init__(self, trainer: Any, module: Any) -> None:
        self.trainer = trainer
        self.module = module
        self._members: dict[str, _Member] = {}  # the first one leads
        self._loaders: list[Any] = []  # all that Lightning iterates, ours or not
        self._ends_with_shortest = False

    def track_own(self, loader: Loader) -> None:
        self._track(_OWN, loader)
        self._loaders = [loader]

    def track_all(self, returned: Any) -> None:
        """Take in what a subclass's `train_dataloader` has returned."""
        combined = type(returned).__name__ == "CombinedLoader"
        self._loaders = list(returned.flattened) if combined else _flattened(returned)
        self._ends_with_shortest = combined and returned._mode == "min_size"
        own_progress = self.module._progress_of("train")
        names = {_OWN} if _OWN in self._members else set()
        own_seen = False
        for slot, loader in enumerate(self._loaders):
            if not isinstance(loader, Loader):
                continue
            name = str(slot)
            if loader._own_progress is own_progress and not own_seen:
                name = _OWN
                own_seen = True
            elif loader._own_progress is own_progress:  # `super().train_dataloader()` was called twice
                loader._own_progress = Progress()
            self._track(name, loader)
            names.add(name)
        self._members = {name: member for name, member in self._members.items() if name in names}

    def _track(self, name: str, loader: Loader) -> None:
        if name not in self._members:
            self._members[name] = _Member(loader, TrainerProgress(self.trainer, leads=not self._members))
        self._members[name].loader = loader
        loader._own_progress.fit_progress = self._members[name].progress

    def state_dict(self) -> dict[str, Any]:
        """The state of the leading loader, with that of any others under "others"."""
        if not self._members:
            return {}
        leader, *others = self._members
        state = self._members[leader].state()
        return state | {"others": {name: self._members[name].state() for name in others}} if others else state

    def restore(self, checkpoint: dict[str, Any]) -> None:
        """Go on from the checkpoint, and rewrite its counters before Lightning reads them."""
        counters = LoopCounters(checkpoint)
        if not counters.known:
            warnings.warn(
                "This checkpoint's loop counters have a layout that batchloom does not know, so it cannot resume "
                "in mid-epoch: the epoch starts again from its first batch, and Lightning may end it early.",
                stacklevel=2,
            )
            return
        if not counters.training_began:  # as in the Tuner's checkpoint
            return
        # Lightning files the state under the class's name, which may have changed since.
        state = next((value for value in checkpoint.values() if is_state(value)), None)
        saved_epoch = None if state is None else state.get("epoch")
        with _epoch_set_to(self.trainer, saved_epoch if isinstance(saved_epoch, int) else counters.epoch):
            self.module._make_training_loaders()
        if not self._members:
            return
        cursors = self._saved_cursors(state, counters)
        epoch = next(iter(cursors.values())).epoch
        index = self._index_of(cursors, counters, cycles_known=state is not None and state[FORMAT_KEY] != 1)
        if index is None:
            epoch += 1
            index = 0
            cursors = {name: Cursor(epoch=epoch, stream=cursor.stream) for name, cursor in cursors.items()}
        counters.rewrite(epoch, index)
        if all(isinstance(loader, Loader) for loader in self._stateful_loaders()):
            counters.drop_loader_states()
        for name, member in self._members.items():
            source = member.loader._source()
            member.progress.restore(cursors[name], source, epoch=epoch, total=counters.total_steps, index=index)

    def _stateful_loaders(self) -> list[Any]:
        return [each for each in self._loaders if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")]

    def _saved_cursors(self, state: Mapping[str, Any] | None, counters: LoopCounters) -> dict[str, Cursor]:
        states = self._states_by_name(state, counters)
        epoch = counters.epoch
        cursors: dict[str, Cursor] = {}
        for name, member in self._members.items():
            if name in states:
                cursors[name] = restore_state(states[name], member.loader._source(), epoch)
            elif cursors:
                warnings.warn(f"The checkpoint has no state of training loader {name}: it starts afresh.", stacklevel=2)
                cursors[name] = Cursor(epoch=epoch)
            else:
                warnings.warn(f"The checkpoint has no batchloom state, so epoch {epoch} starts afresh.", stacklevel=2)
                cursors[name] = Cursor(epoch=epoch)
            epoch = next(iter(cursors.values())).epoch
        return cursors

    def _states_by_name(self, state: Mapping[str, Any] | None, counters: LoopCounters) -> dict[str, Any]:
        if state is not None and state[FORMAT_KEY] != 1:
            return {next(iter(self._members)): state, **state.get("others", {})}
        # Version 1 held the DataModule's own loader alone. Lightning has kept the state of the others.
        states = {} if state is None else {_OWN: state}
        stateful = self._stateful_loaders()
        if len(stateful) == len(counters.loader_states):
            copies = dict(zip(map(id, stateful), counters.loader_states, strict=True))
            for name, member in self._members.items():
                if name != _OWN and id(member.loader) in copies:
                    states[name] = copies[id(member.loader)]
        return states

    def _index_of(self, cursors: dict[str, Cursor], counters: LoopCounters, cycles_known: bool) -> int | None:
        """The steps that the epoch has had, in terms of today's batch sizes. None if it is over."""
        leader = next(iter(cursors.values()))
        if not (leader.position or leader.cycle or leader.finished):
            return 0
        if leader.finished and (len(self._loaders) == 1 or not cycles_known):
            return None
        if counters.last_batch_trained and all(cursor.finished for cursor in cursors.values()):
            return None
        counted = counters.steps_in_epoch - counters.steps_in_epoch % self.trainer.accumulate_grad_batches
        pace = self._pace_setter()
        if pace is None:
            return counted
        source = self._members[pace].loader._source()
        batches = source.steps_before(cursors[pace])
        # Larger steps may have used up the epoch.
        if source.steps_from(cursors[pace]) == 0 or batches >= self._batch_limit(source.steps_from(Cursor())):
            return None
        takes_batches = "dataloader_iter" in inspect.signature(self.trainer.lightning_module.training_step).parameters
        return counted if takes_batches else batches

    def _pace_setter(self) -> str | None:
        """The loader whose end is the end of the epoch, if that is known and it is one of ours."""
        if len(self._loaders) == 1:
            return next(iter(self._members))
        lengths = list(map(_length_of, self._loaders))
        deciding = min(lengths) if self._ends_with_shortest else max(lengths)
        if deciding == math.inf:
            return None
        return next((name for name, member in self._members.items() if _length_of(member.loader) == deciding), None)

    def _batch_limit(self, length: int | None) -> float:
        limit = self.trainer.limit_train_batches
        if isinstance(limit, float):
            limit = math.inf if length is None else int(length * limit)
        return max(1, limit)


def _flattened(loaders: Any) -> list[Any]:
    """As Lightning does: a list of plain values is one iterable, not several."""

    def is_leaf(value: Any) -> bool:
        items = value.values() if isinstance(value, dict) else value
        return isinstance(value, dict | list | tuple) and all(isinstance(item, int | float | str) for item in items)

    return tree_leaves(loaders, is_leaf)


def _length_of(loader: Any) -> float:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return math.inf


@contextlib.contextmanager
def _epoch_set_to(trainer: Any, epoch: int) -> Iterator[None]:
    """A subclass may choose its data by `trainer.current_epoch`, which Lightning has not restored yet."""
    counters = trainer.fit_loop.epoch_progress.current
    before = counters.state_dict()
    counters.processed = epoch
    counters.completed = epoch
    try:
        yield
    finally:
        counters.load_state_dict(before)
