"""All that batchloom uses of Lightning beyond its public API, and the look at the call stack for its Trainer.

`check` looks for each name when a run starts. Nothing here imports Lightning, so it serves both of its packages.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, ModuleType
from typing import Any, NamedTuple

_PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")

# Paths of attributes, from the Trainer, from a `CombinedLoader` and from its iterator.
_OF_TRAINER = (
    "_results",
    "_checkpoint_connector._ckpt_path",
    "_checkpoint_connector._loaded_checkpoint",
    "_checkpoint_connector._user_managed",
    "_signal_connector._sigterm_notifier_fn",
    "lightning_module._current_fx_name",
    "fit_loop._combined_loader",
    "fit_loop._combined_loader_states_to_load",
    "fit_loop._data_fetcher",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop.epoch_progress.current.processed",
    "fit_loop.epoch_loop.val_loop._combined_loader",
    "predict_loop._combined_loader",
    "predict_loop._get_batch_indices",
)
_OF_COMBINED_LOADER = ("_mode", "_iterator.iterators", "_iterator._idx", "_iterator._consumed")


def package_of(trainer: Any) -> ModuleType:
    """`lightning.pytorch` or `pytorch_lightning`."""
    module = next(cls.__module__ for cls in type(trainer).__mro__ if cls.__module__.startswith(_PACKAGES))
    return sys.modules[module.partition(".trainer")[0]]


def check(trainer: Any) -> None:
    """Raise `RuntimeError` unless this Lightning has all that the functions below rely on."""
    package = package_of(trainer)
    combined_loader = iter(package.utilities.CombinedLoader([range(1)], "max_size_cycle"))
    paths = [(trainer, path) for path in _OF_TRAINER] + [(combined_loader, path) for path in _OF_COMBINED_LOADER]
    paths.append((package, "loops.prediction_loop._IndexBatchSamplerWrapper"))
    missing = [path for owner, path in paths if not _has_path(owner, path)]

    if not missing and not LoopCounters(_fresh_loop_state(trainer)).has_known_layout:
        missing.append("the layout of the fit loop's counters")
    result_metric = package.trainer.connectors.logger_connector.result._ResultMetric
    if "cumulated_batch_size" not in result_metric.__init__.__code__.co_consts:
        missing.append("cumulated_batch_size")
    if missing:
        raise RuntimeError(
            f"batchloom does not work with Lightning {package.__version__}, which lacks {', '.join(missing)}. "
            "Upgrade batchloom, or install lightning 2.6."
        )


def _has_path(owner: Any, path: str) -> bool:
    *parents, name = path.split(".")
    for parent in parents:
        owner = getattr(owner, parent, None)
    return name in dir(owner)


def _fresh_loop_state(trainer: Any) -> dict[str, Any]:
    return package_of(trainer).loops._FitLoop(trainer).state_dict()


# Who is calling. A Trainer and Fabric tell a loader nothing of themselves.


class Run(NamedTuple):
    """A call of a Trainer's `fit`, `validate`, `test` or `predict`."""

    trainer: Any
    loads_checkpoint: bool


def current_run() -> Run | None:
    """The innermost run that is under way on this thread."""
    frame = _calling_frame("Trainer.", "ckpt_path")
    return None if frame is None else Run(frame.f_locals["self"], frame.f_locals["ckpt_path"] is not None)


def fabric_setting_up_loaders() -> Any:
    """The Fabric whose `setup_dataloaders` is under way on this thread, or None."""
    frame = _calling_frame("Fabric.setup_dataloaders", "self")
    return None if frame is None else frame.f_locals["self"]


def _calling_frame(name_start: str, argument: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        is_match = code.co_qualname.startswith(name_start) and argument in code.co_varnames[: code.co_argcount]
        if is_match and frame.f_globals["__name__"].startswith(_PACKAGES):
            return frame
        frame = frame.f_back
    return None


def is_in_hook(trainer: Any) -> bool:
    """Whether a hook of the model or of a callback is under way. A step may be, since it can take batches itself."""
    return trainer.lightning_module._current_fx_name not in (None, "training_step")


def is_finding_learning_rate(trainer: Any) -> bool:
    """The Tuner then takes its results from the first callback."""
    return any(type(callback).__name__ == "_LRCallback" for callback in trainer.callbacks)


# The loaders of a run


def training_loaders(trainer: Any) -> Any:
    """The fit's `CombinedLoader`, or None until it has one. Each reload makes a new one."""
    return trainer.fit_loop._combined_loader


def loaders_of_run(trainer: Any) -> list[Any]:
    """The loaders that the run under way has made so far. Those of a fit include its validation's."""
    fit = trainer.fit_loop
    loops = (fit, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop)
    return [loader for loop in loops if loop._combined_loader is not None for loader in loop._combined_loader.flattened]


def is_used_on_all_ranks(trainer: Any, loader: Any) -> bool:
    """Whether the Trainer itself is using this loader, perhaps through a wrapper. A hook may use one on any rank."""
    loaders = loaders_of_run(trainer)
    is_outside_hooks = bool(loaders) and trainer.lightning_module._current_fx_name is None
    return is_outside_hooks or any(other is loader for other in loaders)


def drop_training_loaders(trainer: Any) -> None:
    """Have the fit ask for its loaders again when it starts to train."""
    trainer.fit_loop._combined_loader = None


def note_loaders_were_made_in(trainer: Any, epoch: int) -> None:
    """`reload_dataloaders_every_n_epochs` counts from this epoch."""
    trainer.fit_loop._last_train_dl_reload_epoch = epoch


def ends_with_shortest(combined_loader: Any) -> bool:
    return combined_loader._mode == "min_size"


def epoch_iterator(trainer: Any) -> Any:
    """Lightning's iterator over all training loaders, or None. It is new in each epoch, but not in each cycle."""
    return getattr(training_loaders(trainer), "_iterator", None)


def is_training_iterator(trainer: Any, iterator: Any) -> bool:
    """Whether the fit takes its batches straight from this iterator."""
    return any(other is iterator for other in getattr(epoch_iterator(trainer), "iterators", ()))


def step_takes_batches(trainer: Any) -> bool:
    """Whether `training_step` has the argument `dataloader_iter`, and so takes any number of batches."""
    return "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters


def catch_up(trainer: Any, iterator: Any, batch_count: int, cycled: bool) -> None:
    """Restore what Lightning's checkpoints lack, for the iterator of a loader that resumes in mid-epoch.

    The loader has had `batch_count` batches in this epoch. `cycled` says that it has reached its end before.
    """
    combined = epoch_iterator(trainer)
    if combined is None:
        return
    if step_takes_batches(trainer):  # Lightning has restored these from its count of steps, which may be less
        fetcher = trainer.fit_loop._data_fetcher
        fetcher.fetched = max(fetcher.fetched, batch_count)
        combined._idx = max(combined._idx, batch_count)

    if cycled and hasattr(combined, "_consumed"):  # an epoch of unknown length ends once each of its loaders has ended
        for index, other in enumerate(combined.iterators):
            combined._consumed[index] |= other is iterator


# Evaluation


def make_means_exact(trainer: Any, logged_in: str = "") -> None:
    """Turn the count of samples behind each `self.log` into a float.

    Lightning averages that count over the ranks, and would truncate an integer. `logged_in` limits this to the values
    that were logged in one hook.
    """
    if trainer.world_size == 1:
        return
    for metric in (trainer._results or {}).values():
        count = getattr(metric, "cumulated_batch_size", None)
        if count is not None and metric.meta.fx.startswith(logged_in):
            metric.cumulated_batch_size = count.to(metric.value.dtype)


class _SeenIndices:
    """Stands in for Lightning's list of the indices in each batch, and works out only those that are asked for."""

    def __init__(self, indices_of: Callable[[int], list[int]]) -> None:
        self._indices_of = indices_of

    def __getitem__(self, batch: int) -> list[int]:
        return self._indices_of(batch)


def with_seen_indices(trainer: Any, batch_sampler: Any, indices_of: Callable[[int], list[int]]) -> Any:
    """The batch sampler in Lightning's own wrapper, the only form from which a prediction takes `batch_indices`."""
    wrapper = package_of(trainer).loops.prediction_loop._IndexBatchSamplerWrapper(batch_sampler)
    wrapper.seen_batch_indices = _SeenIndices(indices_of)
    return wrapper


def recorded_indices(loader: Any) -> list[list[int]] | None:
    """The indices of each batch so far, which that wrapper records in a prediction with torch's DataLoader."""
    return getattr(getattr(loader, "batch_sampler", None), "seen_batch_indices", None)


# For the commands


def replace_sigterm_handler(trainer: Any, handler: Callable[[Any, Any], None] | None) -> None:
    """Have Lightning install `handler` in place of its own. None undoes that.

    It calls no hook between installing its handler and opening the loaders, which may take long.
    """
    attributes = vars(trainer._signal_connector)
    if handler is None:
        attributes.pop("_sigterm_notifier_fn", None)
    else:
        attributes["_sigterm_notifier_fn"] = handler


def load_no_checkpoint(trainer: Any) -> None:
    """Under Slurm, Lightning takes `ckpt_path=None` to mean the checkpoint of the last requeue, also in `test`."""
    trainer._checkpoint_connector._ckpt_path = None
    trainer._checkpoint_connector._user_managed = True


# The fit loop's counters


@contextlib.contextmanager
def current_epoch_set_to(trainer: Any, epoch: int) -> Iterator[None]:
    """Set `trainer.current_epoch` for a while. A subclass may choose its data by it, before Lightning restores it."""
    counters = trainer.fit_loop.epoch_progress.current
    original = counters.state_dict()
    counters.processed = epoch
    counters.completed = epoch
    try:
        yield
    finally:
        counters.load_state_dict(original)


@contextlib.contextmanager
def resumed_counters(trainer: Any) -> Iterator["LoopCounters"]:
    """The counters of a fit that has read its checkpoint already, to be rewritten before it trains."""
    checkpoint = trainer._checkpoint_connector._loaded_checkpoint
    if checkpoint:  # the loop has yet to take them from there
        yield LoopCounters.of(checkpoint)
        return

    loop = trainer.fit_loop
    state = loop.state_dict()
    state["state_dict"]["combined_loader"] = loop._combined_loader_states_to_load
    counters = LoopCounters(state)
    yield counters
    if counters.training_began:
        loop.load_state_dict(state)


# The keys of three progress trackers in the fit loop's state.
_TRAIN_BATCHES = "epoch_loop.batch_progress"
_VAL_BATCHES = "epoch_loop.val_loop.batch_progress"
_EPOCHS = "epoch_progress"

# A tracker counts in two scopes, the whole run and the current epoch. In each, it counts how many batches or epochs
# have reached each of four points.
_SCOPES = ("total", "current")
_COUNTER_NAMES = {"ready", "started", "processed", "completed"}


class LoopCounters:
    """A view of the fit loop's state, as a checkpoint holds it. Its methods change that state in place."""

    def __init__(self, loop_state: Any) -> None:
        self._loop = loop_state

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> "LoopCounters":
        return cls(checkpoint.get("loops", {}).get("fit_loop"))

    @property
    def has_known_layout(self) -> bool:
        """Whether the state has the layout that the rest of this class relies on."""
        trackers = (_TRAIN_BATCHES, _VAL_BATCHES, _EPOCHS)
        try:
            counters = [self._loop[tracker][scope] for tracker in trackers for scope in _SCOPES]
            flags = [self._loop[tracker]["is_last_batch"] for tracker in (_TRAIN_BATCHES, _VAL_BATCHES)]
        except (KeyError, TypeError):
            return False

        counters_fit = all(isinstance(counter, Mapping) and counter.keys() == _COUNTER_NAMES for counter in counters)
        flags_fit = all(isinstance(flag, bool) for flag in flags)
        return counters_fit and flags_fit

    @property
    def training_began(self) -> bool:
        return self._loop[_TRAIN_BATCHES]["total"]["ready"] > 0 or self._loop[_EPOCHS]["total"]["ready"] > 0

    @property
    def _total_steps(self) -> int:
        """The training steps of the whole run, whether or not each ended in a step of the optimizer."""
        return self._loop[_TRAIN_BATCHES]["total"]["processed"]

    @property
    def steps_in_epoch(self) -> int:
        return self._loop[_TRAIN_BATCHES]["current"]["processed"]

    @property
    def last_batch_trained(self) -> bool:
        """Whether the model has been through the last batch of the epoch."""
        batches = self._loop[_TRAIN_BATCHES]
        return batches["is_last_batch"] and batches["current"]["processed"] == batches["current"]["ready"]

    @property
    def _finished_epochs(self) -> int:
        return self._loop[_EPOCHS]["current"]["processed"]

    @property
    def last_started_epoch(self) -> int:
        return self._loop[_EPOCHS]["current"]["started"] - 1

    @property
    def _epoch_is_under_way(self) -> bool:
        return self.last_started_epoch >= self._finished_epochs

    @property
    def epoch(self) -> int:
        """The epoch to go on with, as far as Lightning knows."""
        if self.last_batch_trained and self._epoch_is_under_way:
            return self._finished_epochs + 1
        return self._finished_epochs

    @property
    def loader_states(self) -> list[Any]:
        """The states that Lightning saved itself, one for each training loader that has a `state_dict`."""
        return self._loop.get("state_dict", {}).get("combined_loader", [])

    @loader_states.setter
    def loader_states(self, states: list[Any]) -> None:
        self._loop.setdefault("state_dict", {})["combined_loader"] = states

    def rewrite(self, epoch: int, steps_in_epoch: int) -> None:
        """Make the counters say that the run stands in `epoch`, after this many of its steps.

        Lightning will ask for `len(loader) - steps_in_epoch` more batches. Its own count can be wrong, depending on
        where the run stopped.
        """
        # The batches of an unfinished gradient accumulation come again, and must not count twice.
        repeated_steps = 0
        if self._epoch_is_under_way and epoch == self._finished_epochs:
            repeated_steps = max(0, self.steps_in_epoch - steps_in_epoch)

        train = self._loop[_TRAIN_BATCHES]
        train["total"] = dict.fromkeys(_COUNTER_NAMES, self._total_steps - repeated_steps)
        train["current"] = dict.fromkeys(_COUNTER_NAMES, steps_in_epoch)
        train["is_last_batch"] = False

        val = self._loop[_VAL_BATCHES]
        val["is_last_batch"] = False
        for scope in _SCOPES:
            val[scope] = dict.fromkeys(_COUNTER_NAMES, 0)

        for scope in _SCOPES:
            self._loop[_EPOCHS][scope] = {
                "ready": epoch + 1,
                "started": epoch + 1 if steps_in_epoch else epoch,
                "processed": epoch,
                "completed": epoch,
            }
