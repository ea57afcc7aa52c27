"""A position in the data."""

from dataclasses import dataclass
from typing import Any

from batchloom.sampling.blocks import Shuffle
from batchloom.sampling.hashing import key_of

# Later cycles take the orders of epochs that no run reaches. They stay below 2**31, since an iterable dataset may
# seed NumPy with its epoch.
_FIRST_SPARE_EPOCH = 2**30
_SPARE_EPOCHS = 2**30


@dataclass(frozen=True, kw_only=True)
class Cursor:
    """How far a loader has come. `Cursor()` is the start of the first epoch.

    The order is a function of the seed, the epoch and the position, so a cursor is all that a resume needs. It counts
    the samples of all ranks together, and so is the same on each.

    Attributes:
        epoch: Counted from 0.
        cycle: The earlier passes in this epoch. There are some only where a training loop repeats a short loader beside
            a longer one.
        position: The samples of this pass that have been taken.
        finished: Whether the pass has had its last batch.
        shuffle: What the order of this pass was made with, once the pass has begun.
        stream: What an iterable dataset's own `state_dict` gave at this position.
    """

    epoch: int = 0
    cycle: int = 0
    position: int = 0
    finished: bool = False
    shuffle: Shuffle | None = None
    stream: Any = None

    @property
    def has_begun(self) -> bool:
        """Whether any batch of this epoch has been taken."""
        return self.position > 0 or self.cycle > 0 or self.finished

    @property
    def under_way(self) -> bool:
        """Whether this is in the middle of a pass: after its first batch and before its last."""
        return self.position > 0 and not self.finished

    @property
    def order_epoch(self) -> int:
        """The number from which the order and the draws of this pass follow. Saved runs depend on it."""
        if self.cycle == 0:
            return self.epoch
        key = key_of(self.epoch, "cycle", self.cycle)
        return _FIRST_SPARE_EPOCH + key % _SPARE_EPOCHS

    def next_epoch(self) -> "Cursor":
        """The start of the next epoch."""
        return Cursor(epoch=self.epoch + 1, stream=self.stream)

    def next_cycle(self) -> "Cursor":
        """The start of another pass in the same epoch."""
        return Cursor(epoch=self.epoch, cycle=self.cycle + 1, stream=self.stream)
