"""Keeping our place in the data in step with the Trainer's counters, in a run and across a checkpoint.

This leans on `fit_loop`'s counters and their layout in checkpoints, which are not Lightning's public API.
"""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from batchloom.loading.feed import Feed
from batchloom.loading.progress import Pass, Place, Progress
from batchloom.loading.state import is_state, restore_state

_COUNTERS = {"ready", "started", "processed", "completed"}
_TRAIN, _VAL, _EPOCHS = "epoch_loop.batch_progress", "epoch_loop.val_loop.batch_progress", "epoch_progress"


class TrainerProgress(Progress):
    """Counts the batches that the model has trained on, which lag behind those handed over."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.trainer = trainer
        self._trained_at_origin = self._batches.total.processed
        self._index_at_origin = 0  # Lightning's batch index there

    @property
    def _batches(self) -> Any:
        return self.trainer.fit_loop.epoch_loop.batch_progress

    def _trained(self) -> int:
        return max(0, min(self._pass.handed, self._batches.total.processed - self._trained_at_origin))

    def now(self) -> Place:
        steps = self._trained()
        place, index = self._place_after(steps), self._index_at_origin + steps
        last = steps == self._pass.handed and self._batches.is_last_batch
        if steps and (place.finished or last or index >= self.trainer.num_training_batches):
            return replace(place, finished=True)
        # Checkpoints hold no gradients, so an unfinished accumulation is done again.
        return self._place_after(max(0, steps - index % self.trainer.accumulate_grad_batches))

    def begin(self) -> Pass:
        if self._resuming and not self._trained():
            self._pass = Pass(self._pass.origin)
            return self._pass
        if self._batches.current.ready:  # someone peeks at the data in mid-epoch, which is not training
            return Pass(Place(self.trainer.current_epoch))
        place = self.now()
        stream = place.stream if place.finished or not place.position else None
        self._pass, self._resuming = Pass(Place(self.trainer.current_epoch, stream=stream)), False
        self._trained_at_origin, self._index_at_origin = self._batches.total.processed, 0
        return self._pass

    def set_epoch(self, epoch: int) -> None:
        """The epoch is the Trainer's."""

    def resume(self, place: Place) -> None:
        """Lightning also restores the loader's copy of the state, but not always, so `restore` alone counts."""

    def restore(self, checkpoint: dict[str, Any], feed: Feed, strict: bool) -> None:
        """Go on from the checkpoint, and rewrite its counters to agree before Lightning reads them."""
        # Lightning files the state under the class's name, which may have changed since.
        state = next((value for value in checkpoint.values() if is_state(value)), None)
        loop = checkpoint.get("loops", {}).get("fit_loop")
        if not _is_known_layout(loop):
            warnings.warn(
                "This checkpoint's loop counters have a layout that batchloom does not know, so it cannot resume "
                "in mid-epoch: the epoch starts again from its first batch, and Lightning may end it early.",
                stacklevel=2,
            )
            return
        train = loop[_TRAIN]
        if not train["total"]["ready"] and not loop[_EPOCHS]["total"]["ready"]:
            return  # saved before training began, as the Tuner does
        ended = train["is_last_batch"] and train["current"]["processed"] == train["current"]["ready"]
        epochs = loop[_EPOCHS]["current"]
        epoch = epochs["processed"] + bool(ended and epochs["started"] > epochs["processed"])
        if state is None:
            warnings.warn(f"The checkpoint has no batchloom state, so epoch {epoch} starts afresh.", stacklevel=2)
            place = Place(epoch)
        else:
            place = restore_state(state, feed, strict, epoch).onward()
        index, left = place.position // feed.step_size, feed.steps_from(place)
        if left is not None:
            index = (feed.steps_from(Place()) or 0) - left
        if left == 0 or index >= self._batch_limit(feed):  # larger steps have used up the epoch
            place, index = replace(place, finished=True).onward(), 0
        _rewrite_counters(loop, place.epoch, index)
        self._pass, self._resuming = Pass(place), True
        self._trained_at_origin, self._index_at_origin = train["total"]["processed"], index

    def _batch_limit(self, feed: Feed) -> float:
        limit, steps = self.trainer.limit_train_batches, feed.steps_from(Place())
        if isinstance(limit, float):
            limit = math.inf if steps is None else int(steps * limit)
        return max(1, limit)


class Resume(Callback):
    """Its hook is the one that sees a checkpoint before Lightning restores its loops from it."""

    def __init__(self) -> None:
        self._bar_lacks_total = False

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        restore = getattr(getattr(trainer, "datamodule", None), "_resume_fit", None)
        if trainer.state.fn == TrainerFn.FITTING and restore is not None:
            restore(checkpoint)
            self._bar_lacks_total = True

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar_lacks_total = False

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # In mid-epoch Lightning skips the hook in which a progress bar learns its total.
        if self._bar_lacks_total and trainer.progress_bar_callback is not None:
            trainer.progress_bar_callback.on_train_epoch_start(trainer, pl_module)
        self._bar_lacks_total = False


def _is_known_layout(loop: Any) -> bool:
    try:
        counters = [loop[name][scope] for name in (_TRAIN, _VAL, _EPOCHS) for scope in ("total", "current")]
        flags = [loop[name]["is_last_batch"] for name in (_TRAIN, _VAL)]
    except (KeyError, TypeError):
        return False
    known = all(isinstance(counter, Mapping) and counter.keys() == _COUNTERS for counter in counters)
    return known and all(isinstance(flag, bool) for flag in flags)


def _rewrite_counters(loop: dict[str, Any], epoch: int, index: int) -> None:
    """Lightning asks for `len(loader) - index` more batches, and its own count can be off after many stops."""
    train, val = loop[_TRAIN], loop[_VAL]
    # Batches of an unfinished accumulation come again, and must not count twice.
    epochs = loop[_EPOCHS]["current"]
    under_way = epochs["started"] > epochs["processed"] == epoch
    again = max(0, train["current"]["processed"] - index) if under_way else 0
    train["total"] = dict.fromkeys(_COUNTERS, train["total"]["processed"] - again)
    train["current"] = dict.fromkeys(_COUNTERS, index)
    train["is_last_batch"] = val["is_last_batch"] = False
    for scope in ("total", "current"):
        val[scope] = dict.fromkeys(_COUNTERS, 0)
        loop[_EPOCHS][scope] = {
            "ready": epoch + 1,
            "started": epoch + (index > 0),
            "processed": epoch,
            "completed": epoch,
        }
    loop.get("state_dict", {}).pop("combined_loader", None)
