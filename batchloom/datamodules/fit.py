"""One fit: the position in each of its training loaders, what a checkpoint holds of them, and resuming from that."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from batchloom.datamodules import lightning_internals
from batchloom.datamodules.generators import GeneratorStates, seed_for_validation, texts_by_rank
from batchloom.datamodules.lightning_internals import LoopCounters
from batchloom.datamodules.ranks import as_combined_loader, length_of
from batchloom.datamodules.trained_position import TrainedPosition
from batchloom.loading.cursor import Cursor
from batchloom.loading.loader import BaseLoader
from batchloom.loading.progress import Progress
from batchloom.loading.state import is_state, restore_state
from batchloom.released import is_of_one_pass

# The name of a DataModule's own loader. Each other loader is named by its index among the training loaders.
_MODULE_LOADER = "train"
GENERATORS_KEY = "generators"  # in the state of the leader, in a checkpoint


class Fit:
    """Owns the positions of a Trainer's batchloom training loaders, and the model's generators that go with them.

    Usually there is one loader, but there may be several, and of other kinds too. The first is the leader: a resume
    takes the epoch from its state. A checkpoint has the states with the DataModule's, or for bare Loaders where
    Lightning keeps those of its loaders.

    Attributes:
        module: The DataModule, or None for bare Loaders.
        positions: By the loaders' names.
    """

    def __init__(self, trainer: Any, module: Any) -> None:
        self.trainer = trainer
        self.module = module
        self.positions: dict[str, TrainedPosition] = {}
        self._loaders: list[Any] = []  # all that Lightning iterates, of any kind
        self._ends_with_shortest = False  # otherwise an epoch ends with the longest loader
        self._steps = 0  # in this epoch
        self._step_takes_batches = False

        # The generators as a resume must find them, while that is not as they are now.
        self._generators_at_cursor: GeneratorStates | None = None
        self._generators_before_validation: GeneratorStates | None = None
        self._loaded_generators: GeneratorStates | None = None

    # Which loaders there are

    def position_of(self, loader: BaseLoader) -> TrainedPosition | None:
        """All loaders that a DataModule makes for `train` have the same."""
        return next((each for each in self.positions.values() if each.loader._progress is loader._progress), None)

    def track_module_loader(self, loader: BaseLoader) -> None:
        """Track the loader that `DataModule.train_dataloader` has made, which Lightning may get inside a wrapper."""
        self._track(_MODULE_LOADER, loader)

    def track(self, combined_loader: Any) -> None:
        """Track the batchloom loaders in a `CombinedLoader`."""
        self._loaders = list(combined_loader.flattened)
        self._ends_with_shortest = lightning_internals.ends_with_shortest(combined_loader)
        module_progress = None if self.module is None else self.module._progress_of("train")

        lengths: dict[str, float] = {}
        for index, loader in enumerate(self._loaders):
            if not isinstance(loader, BaseLoader):
                continue
            if loader._progress is module_progress and _MODULE_LOADER in lengths:
                loader._progress = Progress()  # `super().train_dataloader()` was called twice
            name = _MODULE_LOADER if loader._progress is module_progress else str(index)
            self._track(name, loader)
            lengths[name] = length_of(loader)

        self.positions = {name: each for name, each in self.positions.items() if name in (*lengths, _MODULE_LOADER)}
        for name, position in self.positions.items():
            position.known_length = lengths.get(name)

    def _track(self, name: str, loader: BaseLoader) -> None:
        if name in self.positions:
            self.positions[name].loader = loader
            return

        leads_module = self.module is not None and not self.positions
        position = self.positions[name] = TrainedPosition(self.trainer, loader, keeps_trainers_epoch=leads_module)
        loaded = loader._progress.latest  # the user may have given a bare Loader its state before the fit
        if self.module is None and loader._progress.resumes and loaded.start.epoch == self.trainer.current_epoch:
            position.go_to(loaded.start, loaded.source, loaded.start.epoch)

    # The course of training

    def start(self) -> None:
        self._step_takes_batches = lightning_internals.step_takes_batches(self.trainer)
        for position in self.positions.values():
            position.is_restored = False

    def start_epoch(self) -> None:
        self._steps = 0
        for position in self.positions.values():
            position.users_epoch = None
            position.enter_epoch()
        self._generators_at_cursor = None
        self.start_step()  # a resume from here on repeats the hooks at the epoch's start, with their draws

    def start_step(self) -> None:
        if self._loaded_generators is not None:
            self._loaded_generators.restore(self.trainer.strategy.root_device)
            self._loaded_generators = None
        if self._generators_at_cursor is None:
            self._generators_at_cursor = self._generators_now()

    def end_step(self) -> None:
        self._steps += 1
        is_last = self.trainer.is_last_batch or self._steps >= self.trainer.num_training_batches
        for position in self.positions.values():
            position.count_step(self._step_takes_batches)
        if is_last or self._steps % self.trainer.accumulate_grad_batches == 0:
            self._commit(is_last)

    def end_epoch(self) -> None:
        """Lightning also comes here when it stops in mid-epoch, and after a last step that it did not report."""
        trainer = self.trainer
        was_stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if was_stopped and not trainer.is_last_batch:
            self.stop()
            return
        if self._step_takes_batches:
            for position in self.positions.values():
                position.count_step(takes_all_delivered=True)
        self._commit(ends_epoch=True)

    def _commit(self, ends_epoch: bool) -> None:
        for position in self.positions.values():
            position.commit(ends_epoch)
        self._generators_at_cursor = None

    def start_validation(self) -> None:
        if self.positions:
            self._generators_before_validation = self._generators_now()
            seed_for_validation(self.trainer)

    def end_validation(self) -> None:
        if self._generators_before_validation is not None:
            self._generators_before_validation.restore(self.trainer.strategy.root_device)
        self._generators_before_validation = None

    def stop(self) -> None:
        """Keep all as it is for later checkpoints, and let the loaders go on from here by themselves."""
        self.end_validation()
        self._generators_at_cursor = self._generators_to_save()
        for position in self.positions.values():
            position.hand_back()

    @property
    def is_latest_reader(self) -> bool:
        """Whether the fit has stopped, and none of its loaders has moved since."""
        return bool(self.positions) and all(position.is_as_handed_back for position in self.positions.values())

    def _generators_now(self) -> GeneratorStates:
        return GeneratorStates.now(self.trainer.strategy.root_device)

    def _generators_to_save(self) -> GeneratorStates:
        earlier = self._loaded_generators or self._generators_at_cursor or self._generators_before_validation
        return earlier or self._generators_now()

    # Saving

    def state_dict(self) -> dict[str, Any]:
        """The state of the leader, with those of any other loaders by name under "others"."""
        states = {name: position.state_dict() for name, position in self.positions.items()}
        if not states:
            return {}
        state = states.pop(next(iter(states)))
        return state | {"others": states} if states else state

    def save(self, checkpoint: dict[str, Any]) -> None:
        """Put the trained positions into a checkpoint, whatever has been read from the loaders since."""
        if not self.positions:
            return
        generators = {GENERATORS_KEY: texts_by_rank(self.trainer, self._generators_to_save())}
        if self.module is not None:
            module = self.trainer.datamodule  # after the fit, it may have been given another
            state = module._state_with(self) if module is self.module else self.state_dict()
            key = type(module).__qualname__
            checkpoint[key] = checkpoint.get(key, {}) | state | generators
            return

        states = [self._state_of(loader) for loader in self._stateful_loaders()]
        next(state for state in states if is_state(state)).update(generators)
        LoopCounters.of(checkpoint).loader_states = states

    def _state_of(self, loader: Any) -> dict[str, Any]:
        position = self.position_of(loader) if isinstance(loader, BaseLoader) else None
        return (position or loader).state_dict()

    def _stateful_loaders(self) -> list[Any]:
        """The loaders whose state Lightning saves itself."""
        return [each for each in self._loaders if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")]

    # Resuming

    def resume_module(self, checkpoint: dict[str, Any]) -> None:
        """Resume from a checkpoint that Lightning is about to read. The loaders are asked for early, to do that."""
        counters = LoopCounters.of(checkpoint)
        if not _can_resume(counters):
            return

        # Lightning files the state under the name of the class, which may have changed since.
        state = next((value for value in checkpoint.values() if is_state(value)), None)
        epoch = None if state is None else state.get("epoch")
        if not isinstance(epoch, int):
            epoch = counters.epoch
        with lightning_internals.current_epoch_set_to(self.trainer, epoch):
            loaders = self.module._training_loaders()
        if loaders is None:
            return

        self.track(as_combined_loader(self.trainer, loaders))
        if not self.positions:
            return
        if state is not None and not is_of_one_pass(state):
            self._resume({next(iter(self.positions)): state, **state.get("others", {})}, counters)
        else:
            states = self._lightnings_copies(counters)
            states.pop(_MODULE_LOADER, None)
            self._resume(states if state is None else states | {_MODULE_LOADER: state}, counters)

    def resume_bare_loaders(self) -> None:
        """Resume a fit that has read its checkpoint, and has now shown its loaders."""
        with lightning_internals.resumed_counters(self.trainer) as counters:
            if self.positions and _can_resume(counters):
                self._resume(self._lightnings_copies(counters), counters)

    def _lightnings_copies(self, counters: LoopCounters) -> dict[str, Any]:
        loaders = self._stateful_loaders()
        if len(loaders) != len(counters.loader_states):
            return {}
        by_id = dict(zip(map(id, loaders), counters.loader_states, strict=True))
        return {name: by_id[id(each.loader)] for name, each in self.positions.items() if id(each.loader) in by_id}

    def _resume(self, states: dict[str, Any], counters: LoopCounters) -> None:
        """Go to the saved positions, and rewrite Lightning's counters to match."""
        leader = next(iter(self.positions))
        leaders_state = states.get(leader) if is_state(states.get(leader)) else None
        cursors = self._saved_cursors(states, counters)
        epoch = cursors[leader].epoch
        if self.module is None and leaders_state is not None:  # `set_epoch` may have given a bare Loader any number
            has_begun = any(leaders_state.get(key) for key in ("position", "cycle", "finished"))
            epoch += (counters.last_started_epoch if has_begun else counters.epoch) - leaders_state.get("epoch", epoch)

        cycles_known = leaders_state is not None and not is_of_one_pass(leaders_state)
        steps = self._steps_in_epoch(cursors, counters, cycles_known)
        if steps is None:  # that epoch is over
            epoch += 1
        if steps is None or not cursors[leader].has_begun:
            cursors = {name: Cursor(epoch=epoch, stream=cursor.stream) for name, cursor in cursors.items()}

        self._steps = steps or 0
        counters.rewrite(epoch, self._steps)
        if all(isinstance(loader, BaseLoader) for loader in self._stateful_loaders()):
            counters.loader_states = []  # Lightning's copies are needed only for loaders of other kinds
        for name, position in self.positions.items():
            position.go_to(cursors[name], position.loader._source(), epoch)
            position.is_restored = True
        if leaders_state is not None and leaders_state.get("seed") == self.positions[leader].loader.seed:
            self._load_generators(leaders_state.get(GENERATORS_KEY, []))

    def _load_generators(self, texts: list[str | None]) -> None:
        text = texts[self.trainer.global_rank] if len(texts) == self.trainer.world_size else None
        self._loaded_generators = None if text is None else GeneratorStates.from_text(text)

    def _saved_cursors(self, states: Mapping[str, Any], counters: LoopCounters) -> dict[str, Cursor]:
        """The cursor of each loader. One that has no saved state starts the epoch afresh."""
        epoch = counters.epoch
        cursors: dict[str, Cursor] = {}
        for name, position in self.positions.items():
            source = position.loader._source()
            if name in states:
                # Bare Loaders may be of other data in each epoch, and are made for the one after the state's.
                may_differ = self.module is None and counters.last_batch_trained
                cursors[name] = restore_state(states[name], source, epoch, may_differ)
            elif not cursors:
                warnings.warn(f"The checkpoint has no batchloom state, so epoch {epoch} starts afresh.", stacklevel=2)
                cursors[name] = Cursor(epoch=epoch)
            else:
                warnings.warn(f"The checkpoint has no state of training loader {name}: it starts afresh.", stacklevel=2)
                cursors[name] = Cursor(epoch=epoch)
            epoch = next(iter(cursors.values())).epoch  # the others follow the leader's
        return cursors

    def _steps_in_epoch(self, cursors: dict[str, Cursor], counters: LoopCounters, cycles_known: bool) -> int | None:
        """The steps that the saved epoch has had, counted in today's batch sizes. None if the epoch is over.

        `cycles_known` says whether the cursors count the passes of a short loader that Lightning repeats.
        """
        leader = next(iter(cursors.values()))
        if not leader.has_begun:
            return 0
        if leader.finished and (len(self._loaders) == 1 or not cycles_known):
            return None
        if counters.last_batch_trained and all(cursor.finished for cursor in cursors.values()):
            return None

        # Lightning's own count, without the steps of an unfinished gradient accumulation.
        accumulated_steps = counters.steps_in_epoch % self.trainer.accumulate_grad_batches
        counted_steps = counters.steps_in_epoch - accumulated_steps

        name = self._loader_that_ends_epoch()
        if name is None:
            return counted_steps

        source = self.positions[name].loader._source()
        batches_done = source.steps_before(cursors[name])
        # With larger batches or more ranks than before, nothing may be left of the epoch.
        if source.steps_from(cursors[name]) == 0:
            return None
        if batches_done >= max(1, length_of(self.positions[name].loader, self.trainer.limit_train_batches)):
            return None
        return counted_steps if lightning_internals.step_takes_batches(self.trainer) else batches_done

    def _loader_that_ends_epoch(self) -> str | None:
        """The name of the loader whose end is the end of the epoch. None if it is unknown or not tracked."""
        if len(self._loaders) == 1:
            return next(iter(self.positions))

        lengths = [length_of(loader) for loader in self._loaders]
        epoch_length = min(lengths) if self._ends_with_shortest else max(lengths)
        if epoch_length == math.inf:
            return None
        return next((name for name, each in self.positions.items() if length_of(each.loader) == epoch_length), None)


def _can_resume(counters: LoopCounters) -> bool:
    if not counters.has_known_layout:
        warnings.warn(
            "This checkpoint's loop counters have a layout that batchloom does not know, so it cannot resume "
            "in mid-epoch: the epoch starts again from its first batch, and Lightning may end it early.",
            stacklevel=2,
        )
        return False
    return counters.training_began  # it has not in the checkpoint that the Tuner saves
