"""A place in the data."""

from dataclasses import dataclass
from typing import Any

from batchloom.sampling.blocks import Shuffle
from batchloom.sampling.hashing import key_of

# Later cycles take the orders of epochs that no run reaches. They stay below 2**31, since an iterable dataset may
# seed NumPy with its epoch.
_FIRST_SPARE_EPOCH = 2**30


@dataclass(frozen=True, kw_only=True)
class Cursor:
    epoch: int = 0
    cycle: int = 0  # earlier passes in this epoch, where a Trainer repeats a short loader beside a longer one
    position: int = 0  # samples of this pass that all ranks together have taken
    finished: bool = False
    shuffle: Shuffle | None = None  # what this pass's order was made with
    stream: Any = None  # an iterable dataset's own state

    @property
    def under_way(self) -> bool:
        return self.position > 0 and not self.finished

    @property
    def order_epoch(self) -> int:
        """The number from which the order and the draws of this pass follow. Saved runs depend on it."""
        if not self.cycle:
            return self.epoch
        return _FIRST_SPARE_EPOCH + key_of(self.epoch, "cycle", self.cycle) % _FIRST_SPARE_EPOCH

    def next_epoch(self) -> "Cursor":
        return Cursor(epoch=self.epoch + 1, stream=self.stream)

    def next_cycle(self) -> "Cursor":
        return Cursor(epoch=self.epoch, cycle=self.cycle + 1, stream=self.stream)

    def onward(self) -> "Cursor":
        return self.next_epoch() if self.finished else self
