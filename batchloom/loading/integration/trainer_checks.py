"""Warnings about mistakes that a Trainer would silently make with a Loader."""

import weakref
from typing import Any

from batchloom.loading.batch_source import BatchSource
from batchloom.loading.cursor import Cursor
from batchloom.loading.integration.fit_loop import FitLoopFetch


class LengthCheck:
    """Notices that a loader's length has changed since Lightning asked for it, which it does only when it reloads."""

    def __init__(self) -> None:
        self._combined_loader: weakref.ref[Any] | None = None  # Lightning makes a new one each time that it reloads
        self._known_length: int | None = None

    def warn_if_changed(self, fetch: FitLoopFetch, source: BatchSource) -> None:
        length = source.steps_from(Cursor())
        if self._combined_loader is None or self._combined_loader() is not fetch.combined_loader:
            self._combined_loader = weakref.ref(fetch.combined_loader)
            self._known_length = length
        elif length != self._known_length:
            source.data.warn_once(
                f"The Loader's `dataset` or batch size was changed, so that it has {length} batches, but Lightning "
                f"still counts on {self._known_length}. Set Trainer(reload_dataloaders_every_n_epochs=1)."
            )


def warn_of_inexact_means(trainer: Any, source: BatchSource) -> None:
    """Warn if the ranks evaluate unequal numbers of samples, and no DataModule's callback corrects the means."""
    if trainer.predicting or any(hasattr(callback, "make_means_exact") for callback in trainer.callbacks):
        return
    sample_count = source.data_identity()["samples"]
    world_size = source.config.world_size
    if sample_count is not None and sample_count % world_size != 0:
        source.data.warn_once(
            f"{sample_count} samples do not divide evenly among {world_size} ranks, and Lightning then "
            "gets the mean of self.log(..., sync_dist=True) wrong. Give it batch_size=float(...), "
            "or use a batchloom DataModule."
        )
