"""The one callback through which a Trainer drives batchloom's loaders, be they a DataModule's or bare."""

import weakref
from collections.abc import Iterator
from typing import Any, ClassVar

from lightning.pytorch import Callback

from batchloom.datamodules import lightning_internals
from batchloom.datamodules.fit import Fit
from batchloom.datamodules.ranks import check_equal_steps, is_fitting, is_running
from batchloom.datamodules.trained_position import TrainedPosition
from batchloom.loading.loader import BaseLoader

# For each of Lightning's two packages, the module that has batchloom's classes for it.
_BATCHLOOM_MODULES = {"lightning.pytorch": "batchloom", "pytorch_lightning": "batchloom.pytorch_lightning"}


class OfOnePackage:
    """Gives a DataModule a clear error under a Trainer of Lightning's other package, whose classes are unrelated."""

    _package: ClassVar[str] = "lightning.pytorch"

    def _check_package(self, trainer: Any) -> None:
        if is_running(trainer) and (package := lightning_internals.package_of(trainer).__name__) != self._package:
            raise TypeError(
                f"This {type(self).__name__} is for {self._package}, but the Trainer is from {package}. Take "
                f"batchloom's classes from {_BATCHLOOM_MODULES[package]}, or the Trainer and the model from "
                f"{self._package}."
            )

    def __iter__(self) -> Iterator[Any]:
        """The other package takes a DataModule for a loader, unless it is passed as `datamodule=`."""
        run = lightning_internals.current_run()
        self._check_package(None if run is None else run.trainer)
        raise TypeError(f"{type(self).__name__} is not iterable. Iterate over its train_dataloader().")
        yield  # makes this a generator: Lightning would replace an error from `iter` with its own


class TrainerHooks(Callback):
    """Counts the batches that are trained on, saves and resumes their position, and keeps the ranks in step.

    A DataModule adds it when a Trainer takes the module, and a bare Loader when a Trainer first uses it.

    Attributes:
        module: The batchloom DataModule of the run under way, or None.
        fit: The Trainer's latest fit. It outlives the run, for checkpoints that are saved afterwards.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.fit = Fit(trainer, None)
        self._end_run()

    def _end_run(self) -> None:
        self.module: Any = None
        self._has_started = False  # whether the fit has begun to train
        self._tracked: weakref.ref[Any] | None = None  # the `CombinedLoader` whose loaders `fit` has
        self._resumed_from_epoch: int | None = None  # Lightning's epoch when it made bare Loaders that were resumed
        self._progress_bar_lacks_total = False

    @classmethod
    def of(cls, trainer: Any) -> "TrainerHooks":
        """The Trainer's instance. It is not looked for in `callbacks`, since the Tuner empties those for its trials."""
        if not hasattr(trainer, "_batchloom_hooks"):
            lightning_internals.check(trainer)
            trainer._batchloom_hooks = cls(trainer)
        return trainer._batchloom_hooks

    def install(self) -> None:
        """Go ahead of the callbacks that save checkpoints or read metrics. Lightning may be looping over the list."""
        if not self.is_installed:
            self.trainer.callbacks = [self, *self.trainer.callbacks]

    @property
    def is_installed(self) -> bool:
        return self in self.trainer.callbacks

    def attach(self, module: Any) -> None:
        """Begin a run with a DataModule."""
        self._end_run()
        self.module = module
        self.install()
        self._choose_fit()
        if is_fitting(self.trainer):
            module._begin_fit(self.fit)

    def _choose_fit(self) -> None:
        if is_fitting(self.trainer) and self.fit.module is not self.module:
            self.fit = Fit(self.trainer, self.module)

    @classmethod
    def join(cls, run: lightning_internals.Run, loader: BaseLoader) -> "TrainerHooks":
        """A loader calls this whenever it is used in a run. No hook says that Lightning has got new loaders."""
        hooks = cls.of(run.trainer)
        if hooks.module is None and not hooks.is_installed:
            hooks._install_for(loader)
        if is_fitting(run.trainer):
            hooks._track_loaders(run.loads_checkpoint)
        return hooks

    def _install_for(self, loader: BaseLoader) -> None:
        if lightning_internals.is_finding_learning_rate(self.trainer):
            return
        if lightning_internals.is_used_on_all_ranks(self.trainer, loader):
            self._end_run()  # the Tuner's trials have no `teardown`
            self.install()

    def _track_loaders(self, loads_checkpoint: bool) -> None:
        self._choose_fit()
        loaders = lightning_internals.training_loaders(self.trainer)
        if loaders is None or (self._tracked and self._tracked() is loaders):
            return

        is_first = self._tracked is None
        self._tracked = weakref.ref(loaders)
        self.fit.track(loaders)
        if self.module is None and loads_checkpoint and is_first and not self._has_started:
            self._resumed_from_epoch = self.trainer.current_epoch
            self.fit.resume_bare_loaders()

    def position_of(self, loader: BaseLoader) -> TrainedPosition | None:
        """The loader's position in the fit under way, if that trains on it."""
        return self.fit.position_of(loader) if is_fitting(self.trainer) else None

    def _trains(self, trainer: Any) -> bool:
        """Whether the hook is of this callback's own fit. A user may give another Trainer the same callbacks."""
        return trainer is self.trainer and trainer.state.fn == "fit"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_tracked": None}

    # Starting and ending

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._choose_fit()
        if self.module is not None and trainer.world_size > 1:
            with self.module._before_checkpoint(stage):
                self.module._check_ranks_agree(stage)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Only this hook sees a checkpoint before Lightning restores its loops from it."""
        if self._trains(trainer) and not self._has_started:
            # Sharded strategies load after `estimated_stepping_batches` has had loaders made, and perhaps begun.
            lightning_internals.drop_training_loaders(trainer)
            self._tracked = None
        if self.module is not None:
            self.module._load_checkpoint(checkpoint)
            self.module._check_after_loading(trainer.state.fn)
            if self._trains(trainer):
                self.fit.resume_module(checkpoint)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer is self.trainer:
            self.fit.save(checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not self._trains(trainer):
            return
        self._track_loaders(loads_checkpoint=False)
        self._has_started = True
        self._progress_bar_lacks_total = any(position.is_restored for position in self.fit.positions.values())
        if self._resumed_from_epoch is not None:
            lightning_internals.note_loaders_were_made_in(trainer, self._resumed_from_epoch)
        self.fit.start()
        if trainer.enable_validation:
            check_equal_steps(trainer, "val", self._validation_loaders)

    def _validation_loaders(self) -> Any:
        """Lightning has not asked for them yet, unless the first epoch is validated."""
        if self.trainer.val_dataloaders is None and self.module is not None:
            return self.module._evaluation_loaders("val")
        return self.trainer.val_dataloaders

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._trains(trainer):
            self.fit.stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
        self._end_run()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end_run()

    # Training

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._progress_bar_lacks_total = False
        if self._trains(trainer):
            self.fit.start_epoch()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        # When it resumes in mid-epoch, Lightning skips the hook in which a progress bar learns its total.
        if self._progress_bar_lacks_total and trainer.progress_bar_callback is not None:
            trainer.progress_bar_callback.on_train_epoch_start(trainer, pl_module)
        self._progress_bar_lacks_total = False
        if trainer is self.trainer:
            self.fit.start_step()

    def on_train_batch_end(self, trainer: Any, *arguments: Any, **options: Any) -> None:
        if trainer is self.trainer:
            self.fit.end_step()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        lightning_internals.make_means_exact(trainer)
        if self._trains(trainer):
            self.fit.end_epoch()

    # Evaluation

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking:
            limit = trainer.num_sanity_val_steps
            check_equal_steps(trainer, "val", lambda: trainer.val_dataloaders, limit)
            return
        check_equal_steps(trainer, "val", lambda: trainer.val_dataloaders)
        if self._trains(trainer):
            self.fit.start_validation()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self.fit.end_validation()

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        check_equal_steps(trainer, "test", lambda: trainer.test_dataloaders)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        check_equal_steps(trainer, "predict", lambda: trainer.predict_dataloaders)

    # Lightning computes an evaluation's means before it calls the hooks for the epoch's end, so these use the hooks
    # for a batch's end. Every rank has passed them by then.
    def on_validation_batch_end(self, trainer: Any, *arguments: Any, **options: Any) -> None:
        lightning_internals.make_means_exact(trainer, logged_in="validation_step")

    def on_test_batch_end(self, trainer: Any, *arguments: Any, **options: Any) -> None:
        lightning_internals.make_means_exact(trainer, logged_in="test_step")
