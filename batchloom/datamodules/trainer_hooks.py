"""The callback that a DataModule adds to its Trainer, for what only a callback gets to see."""

from typing import Any

from lightning.pytorch import Callback

from batchloom.datamodules.resume import FitState


class TrainerHooks(Callback):
    """Restores a DataModule from a checkpoint before Lightning restores its loops, and keeps logged means exact."""

    def __init__(self) -> None:
        self.fit: FitState | None = None  # of the Trainer's latest fit, if that had a batchloom DataModule
        self.module: Any = None  # the DataModule of the run under way
        self._progress_bar_lacks_total = False

    @classmethod
    def of(cls, trainer: Any) -> "TrainerHooks | None":
        """The Trainer's instance, if it has one."""
        return next((callback for callback in trainer.callbacks if isinstance(callback, TrainerHooks)), None)

    @classmethod
    def install(cls, trainer: Any) -> "TrainerHooks":
        """The Trainer's instance, which is added now if it has none."""
        hooks = cls.of(trainer)
        if hooks is None:
            hooks = cls()
            trainer.callbacks.insert(0, hooks)  # ahead of the callbacks that read the metrics
        return hooks

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Forget the last fit when a new one has other data."""
        if stage != "fit" or self.fit is None:
            return
        if trainer.fit_loop._data_source.instance is not self.fit.module:
            self.fit = None

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Restore the DataModule. Only this hook sees a checkpoint before Lightning restores its loops from it."""
        if self.module is not None:
            self.module._load_checkpoint(checkpoint)
            self.module._check_after_loading(trainer.state.fn)
        if trainer.state.fn == "fit" and self.fit is not None:
            self.fit.restore(checkpoint)
            self._progress_bar_lacks_total = True

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.module = None

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._progress_bar_lacks_total = False

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        # When it resumes in mid-epoch, Lightning skips the hook in which a progress bar learns its total.
        if self._progress_bar_lacks_total and trainer.progress_bar_callback is not None:
            trainer.progress_bar_callback.on_train_epoch_start(trainer, pl_module)
        self._progress_bar_lacks_total = False

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self.make_means_exact(trainer)

    # Lightning computes an evaluation's means before it calls the hooks for the epoch's end, so these use the hooks
    # for a batch's end. Every rank has passed them by then.
    def on_validation_batch_end(self, trainer: Any, *arguments: Any, **options: Any) -> None:
        self.make_means_exact(trainer, logged_in="validation_step")

    def on_test_batch_end(self, trainer: Any, *arguments: Any, **options: Any) -> None:
        self.make_means_exact(trainer, logged_in="test_step")

    def make_means_exact(self, trainer: Any, logged_in: str = "") -> None:
        """Turn the count of samples behind each `self.log` into a float.

        Lightning averages that count over the ranks, and would truncate an integer. `logged_in` limits this to the
        values that were logged in one hook. A `Loader` looks for this method by its name, to know if it need warn.
        """
        results = getattr(trainer, "_results", None)
        if trainer.world_size == 1 or results is None:
            return

        for metric in results.values():
            count = getattr(metric, "cumulated_batch_size", None)
            if count is not None and metric.meta.fx.startswith(logged_in):
                metric.cumulated_batch_size = count.to(metric.value.dtype)
