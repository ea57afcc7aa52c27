"""Reading and rewriting the fit loop's counters in a checkpoint. Their layout is not Lightning's public API."""

from collections.abc import Mapping
from typing import Any

# The keys of three progress trackers in the fit loop's state.
_TRAIN_BATCHES = "epoch_loop.batch_progress"
_VAL_BATCHES = "epoch_loop.val_loop.batch_progress"
_EPOCHS = "epoch_progress"

# A tracker counts in two scopes, the whole run and the current epoch. In each, it counts how many batches or epochs
# have reached each of four points.
_SCOPES = ("total", "current")
_COUNTER_NAMES = {"ready", "started", "processed", "completed"}


class LoopCounters:
    """A view of the fit loop's state in a checkpoint. Its methods change the checkpoint in place."""

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        self._loop = checkpoint.get("loops", {}).get("fit_loop")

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
    def total_steps(self) -> int:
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
    def _epoch_is_under_way(self) -> bool:
        return self._loop[_EPOCHS]["current"]["started"] > self._finished_epochs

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

    def drop_loader_states(self) -> None:
        self._loop.get("state_dict", {}).pop("combined_loader", None)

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
        train["total"] = dict.fromkeys(_COUNTER_NAMES, self.total_steps - repeated_steps)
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
