"""Keeping Fabric from loading state into a copy."""

import copy
from typing import Any, Self


class LoadsInPlace:
    """`fabric.load` walks its argument with `apply_to_collection`, which swaps each dataclass for a copy.

    State would go to the copy, and the run would silently start afresh. That walk alone hands `deepcopy` a
    memo that already holds the fields, so it gets the object itself.
    """

    batch_size: int

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if id(self.batch_size) in memo:
            return self
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[attr-defined]
        return clone
