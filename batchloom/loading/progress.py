"""Where a loader stands. Prefetch runs ahead; this moves only with the batches handed over."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from batchloom.sampling.blocks import Shuffle


@dataclass(frozen=True)
class Place:
    epoch: int = 0
    position: int = 0  # samples of this epoch that all ranks together have taken
    finished: bool = False
    shuffle: Shuffle | None = None  # what this epoch's order was made with
    stream: Any = None  # an iterable dataset's own state

    def onward(self) -> "Place":
        return Place(self.epoch + 1, stream=self.stream) if self.finished else self


@dataclass
class Pass:
    """One run through an epoch. `after(n)` is the place n batches from its origin."""

    origin: Place
    after: Callable[[int], Place] | None = None
    handed: int = 0


class Progress:
    def __init__(self) -> None:
        self._pass = Pass(Place())
        self._resuming = False
        self._pinned = False  # once `set_epoch` is called, epochs move only by it

    def now(self) -> Place:
        return self._place_after(self._pass.handed)

    def _place_after(self, steps: int) -> Place:
        return self._pass.origin if self._pass.after is None else self._pass.after(steps)

    def upcoming(self) -> Place:
        """Where the next pass starts. One that was broken off starts its epoch again."""
        place = self.now()
        if place.finished and not self._pinned:
            return place.onward()
        if self._resuming:
            return place
        start = self._place_after(0)
        return Place(place.epoch, stream=None if start.position else start.stream)

    def begin(self) -> Pass:
        self._pass, self._resuming = Pass(self.upcoming()), False
        return self._pass

    def set_epoch(self, epoch: int) -> None:
        place, self._pinned = self.now(), True
        if epoch != place.epoch or not self._resuming:
            self._pass = Pass(Place(epoch, stream=place.stream if place.finished else self.upcoming().stream))
            self._resuming = False

    def resume(self, place: Place) -> None:
        self._pass, self._resuming, self._pinned = Pass(place), True, False

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pass": replace(self._pass, origin=self.now(), after=None, handed=0)}
