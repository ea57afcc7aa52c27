"""What a loader reads from Lightning's fit loop, and corrects in it. None of this is Lightning's public API."""

import weakref
from dataclasses import dataclass
from typing import Any

from batchloom.callers import lightning_caller


@dataclass(frozen=True)
class FitLoopFetch:
    """A fit loop that is asking for a training batch."""

    loop: Any

    @classmethod
    def current(cls) -> "FitLoopFetch | None":
        """The fetch that is under way on this thread. None for any other caller, such as a callback or a validation."""
        loop = lightning_caller("_FitLoop")
        fetcher = lightning_caller("_DataFetcher")
        if fetcher is None or fetcher is not getattr(loop, "_data_fetcher", None):
            return None
        return cls(loop)

    @property
    def combined_loader(self) -> Any:
        """Lightning's `CombinedLoader`, which holds all training loaders."""
        return self.loop._combined_loader

    @property
    def iteration(self) -> weakref.ref[Any]:
        """Lightning's iterator over all training loaders. It makes a new one for each epoch, but not for a cycle.

        The reference is weak, or an abandoned pass would keep its threads.
        """
        iterator = self.combined_loader._iterator
        if iterator is None:  # a loader that starts reading in `iter` finds none yet
            return weakref.ref(self.combined_loader)
        return weakref.ref(iterator)

    @property
    def has_one_loader(self) -> bool:
        return len(self.combined_loader.flattened) == 1

    @property
    def step_takes_batches(self) -> bool:
        """Whether `training_step` has the argument `dataloader_iter`, and so takes any number of batches."""
        return type(self.loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher"

    def catch_up(self, loader: Any, batch_count: int, cycled: bool) -> None:
        """Restore what Lightning's checkpoints lack, for a loader that resumes in mid-epoch.

        The loader has had `batch_count` batches in this epoch. `cycled` says that it has reached its end before.
        """
        iterator = self.combined_loader._iterator
        if self.step_takes_batches and iterator is not None:
            # Lightning has restored these from its count of steps, which may be less than that of batches.
            fetcher = self.loop._data_fetcher
            fetcher.fetched = max(fetcher.fetched, batch_count)
            iterator._idx = max(iterator._idx, batch_count)

        if cycled and hasattr(iterator, "_consumed"):
            # An epoch of unknown length ends once each of its loaders has ended.
            for index, training_loader in enumerate(self.combined_loader.flattened):
                if training_loader is loader:
                    iterator._consumed[index] = True


def load_overlooked_state(loop: Any) -> None:
    """Load the loaders' state, which Lightning forgets if `estimated_stepping_batches` had it build them early."""
    if getattr(loop, "_combined_loader_states_to_load", None):
        loop._load_combined_loader_states()
