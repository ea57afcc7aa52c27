"""The fit loop's counters in a checkpoint. Their layout is not Lightning's public API."""

from collections.abc import Mapping
from typing import Any

_COUNTERS = {"ready", "started", "processed", "completed"}
_TRAIN = "epoch_loop.batch_progress"
_VAL = "epoch_loop.val_loop.batch_progress"
_EPOCHS = "epoch_progress"


class LoopCounters:
    def __init__(self, checkpoint: dict[str, Any]) -> None:
        self._loop = checkpoint.get("loops", {}).get("fit_loop")

    @property
    def known(self) -> bool:
        """Whether they have the layout that all else here relies on."""
        try:
            counters = [self._loop[name][scope] for name in (_TRAIN, _VAL, _EPOCHS) for scope in ("total", "current")]
            flags = [self._loop[name]["is_last_batch"] for name in (_TRAIN, _VAL)]
        except (KeyError, TypeError):
            return False
        known = all(isinstance(counter, Mapping) and counter.keys() == _COUNTERS for counter in counters)
        return known and all(isinstance(flag, bool) for flag in flags)

    @property
    def training_began(self) -> bool:
        return bool(self._loop[_TRAIN]["total"]["ready"] or self._loop[_EPOCHS]["total"]["ready"])

    @property
    def total_steps(self) -> int:
        return self._loop[_TRAIN]["total"]["processed"]

    @property
    def steps_in_epoch(self) -> int:
        return self._loop[_TRAIN]["current"]["processed"]

    @property
    def last_batch_trained(self) -> bool:
        train = self._loop[_TRAIN]
        return train["is_last_batch"] and train["current"]["processed"] == train["current"]["ready"]

    @property
    def epoch(self) -> int:
        """The one to go on with, as far as Lightning knows."""
        epochs = self._loop[_EPOCHS]["current"]
        if self.last_batch_trained and epochs["started"] > epochs["processed"]:
            return epochs["processed"] + 1
        return epochs["processed"]

    @property
    def loader_states(self) -> list[Any]:
        """Lightning's own copies, one for each training loader that has state."""
        return self._loop.get("state_dict", {}).get("combined_loader", [])

    def drop_loader_states(self) -> None:
        self._loop.get("state_dict", {}).pop("combined_loader", None)

    def rewrite(self, epoch: int, index: int) -> None:
        """Lightning asks for `len(loader) - index` more batches, and its own count can be off after many stops."""
        train = self._loop[_TRAIN]
        val = self._loop[_VAL]
        # Batches of an unfinished accumulation come again, and must not count twice.
        epochs = self._loop[_EPOCHS]["current"]
        under_way = epochs["started"] > epochs["processed"] == epoch
        again = max(0, self.steps_in_epoch - index) if under_way else 0
        train["total"] = dict.fromkeys(_COUNTERS, self.total_steps - again)
        train["current"] = dict.fromkeys(_COUNTERS, index)
        train["is_last_batch"] = False
        val["is_last_batch"] = False
        for scope in ("total", "current"):
            val[scope] = dict.fromkeys(_COUNTERS, 0)
            self._loop[_EPOCHS][scope] = {
                "ready": epoch + 1,
                "started": epoch + 1 if index else epoch,
                "processed": epoch,
                "completed": epoch,
            }
