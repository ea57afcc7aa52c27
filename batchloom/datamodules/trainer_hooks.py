"""The callback that a DataModule adds to its Trainer, for what only a callback gets to see."""

from typing import Any

from lightning.pytorch import Callback

from batchloom.datamodules.resume import FitState
from batchloom.datamodules.saved_statistics import state_in


class TrainerHooks(Callback):
    def __init__(self) -> None:
        self.fit: FitState | None = None  # the Trainer's latest, if that was of one of our DataModules
        self.module: Any = None  # the DataModule of the run that is starting
        self._bar_lacks_total = False

    @classmethod
    def of(cls, trainer: Any) -> "TrainerHooks | None":
        return next((callback for callback in trainer.callbacks if isinstance(callback, TrainerHooks)), None)

    @classmethod
    def install(cls, trainer: Any) -> "TrainerHooks":
        hooks = cls.of(trainer)
        if hooks is None:
            hooks = cls()
            trainer.callbacks.insert(0, hooks)  # ahead of those that read the metrics
        return hooks

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and self.fit is not None and trainer.fit_loop._data_source.instance is not self.fit.module:
            self.fit = None

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """The one hook that sees a checkpoint before Lightning restores its loops from it."""
        if self.module is not None:
            self.module._take_statistics(state_in(checkpoint))
        if trainer.state.fn == "fit" and self.fit is not None:
            self.fit.restore(checkpoint)
            self._bar_lacks_total = True

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.module = None

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._bar_lacks_total = False

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        # In mid-epoch Lightning skips the hook in which a progress bar learns its total.
        if self._bar_lacks_total and trainer.progress_bar_callback is not None:
            trainer.progress_bar_callback.on_train_epoch_start(trainer, pl_module)
        self._bar_lacks_total = False

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self.make_means_exact(trainer)

    # An evaluation's means are taken before its epoch's end is announced. Each rank has passed these by then.
    def on_validation_batch_end(self, trainer: Any, *arguments: Any, **options: Any) -> None:
        self.make_means_exact(trainer, logged_in="validation_step")

    def on_test_batch_end(self, trainer: Any, *arguments: Any, **options: Any) -> None:
        self.make_means_exact(trainer, logged_in="test_step")

    def make_means_exact(self, trainer: Any, logged_in: str = "") -> None:
        """Lightning averages each `self.log`'s count of samples over the ranks, and truncates an integer."""
        results = getattr(trainer, "_results", None)
        if trainer.world_size == 1 or results is None:
            return
        for metric in results.values():
            count = getattr(metric, "cumulated_batch_size", None)
            if count is not None and metric.meta.fx.startswith(logged_in):
                metric.cumulated_batch_size = count.to(metric.value.dtype)
