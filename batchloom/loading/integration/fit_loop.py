"""The little that a loader must know of Lightning's fit loop, and tell it. None of it is Lightning's public API."""

import weakref
from dataclasses import dataclass
from typing import Any

from batchloom.callers import lightning_caller


@dataclass(frozen=True)
class FitLoopFetch:
    """A fit loop that is asking for a training batch."""

    loop: Any

    @classmethod
    def under_way(cls) -> "FitLoopFetch | None":
        """None for anyone else, such as a callback that looks at the data, or a validation."""
        loop = lightning_caller("_FitLoop")
        fetcher = lightning_caller("_DataFetcher")
        return cls(loop) if fetcher is not None and fetcher is getattr(loop, "_data_fetcher", None) else None

    @property
    def iteration(self) -> weakref.ref[Any]:
        """Lightning's iterator over all training loaders. It makes a new one for each epoch, but not for a cycle."""
        # Weak, or an abandoned pass would keep its threads. A loader that starts reading in `iter` finds none yet.
        combined = self.loop._combined_loader
        return weakref.ref(combined if combined._iterator is None else combined._iterator)

    @property
    def has_one_loader(self) -> bool:
        return len(self.loop._combined_loader.flattened) == 1

    @property
    def step_takes_batches(self) -> bool:
        """Whether `training_step` has the argument `dataloader_iter`, and so takes any number of batches."""
        return type(self.loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher"

    def catch_up(self, loader: Any, batches: int, cycled: bool) -> None:
        """Restore what Lightning's checkpoints lack, for a loader that resumes after so many batches of the epoch."""
        combined = self.loop._combined_loader
        iterator = combined._iterator
        if self.step_takes_batches and iterator is not None:  # it has counted steps instead
            fetcher = self.loop._data_fetcher
            fetcher.fetched = max(fetcher.fetched, batches)
            iterator._idx = max(iterator._idx, batches)
        if cycled and hasattr(iterator, "_consumed"):  # an epoch of unknown length ends once all have ended
            for slot, other in enumerate(combined.flattened):
                if other is loader:
                    iterator._consumed[slot] = True


def load_overlooked_state(loop: Any) -> None:
    """Lightning forgets to load the loaders' state if `estimated_stepping_batches` had it build them early."""
    if getattr(loop, "_combined_loader_states_to_load", None):
        loop._load_combined_loader_states()
