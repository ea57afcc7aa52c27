"""The DataModule that all others extend: its loaders, its state, and its hooks for Lightning.

How it opens its datasets is in `splits.py`, and what it takes from a checkpoint's run in `trained_split.py`.
"""

import contextlib
import functools
import weakref
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

import numpy as np
from lightning.pytorch import LightningDataModule, Trainer

from batchloom.callers import lightning_argument, lightning_caller
from batchloom.config_values import launch_folder
from batchloom.datamodules.hparams import restore_arguments, saveable_arguments
from batchloom.datamodules.module_loader import ModuleLoader, describe_split
from batchloom.datamodules.open_splits import OpenSplits
from batchloom.datamodules.package_guard import LightningPackageGuard
from batchloom.datamodules.ranks import SplitReport, check_ranks_agree, rank_options, trainer_context_of
from batchloom.datamodules.resume import FitState
from batchloom.datamodules.saved_statistics import STATE_KEY as STATISTICS_KEY
from batchloom.datamodules.saved_statistics import SavedStatistics
from batchloom.datamodules.splits import SPLITS, UNNAMED
from batchloom.datamodules.trained_split import STATE_KEY as SPLIT_KEY
from batchloom.datamodules.trained_split import TrainedSplit, TrainedSplitMixin
from batchloom.datamodules.trainer_hooks import TrainerHooks
from batchloom.datamodules.trainer_status import is_fitting, is_running
from batchloom.errors import DataError
from batchloom.loading.batch_source import BatchSource
from batchloom.loading.loader import Loader
from batchloom.loading.once_logger import OnceLogger, log
from batchloom.loading.progress import Progress
from batchloom.loading.run_config import TrainerContext
from batchloom.loading.snapshot import snapshot
from batchloom.near_misses import check_spelling
from batchloom.storage.saved_configs import redact_cli_config, redact_hydra_files
from batchloom.transforms.chain import Chain

_SPLITS_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


@dataclass(eq=False, repr=False)
class DataModule(TrainedSplitMixin, LightningPackageGuard, LightningDataModule):
    """Serves datasets to Lightning, with seeded order, sharding and exact resume.

    It also takes the options that all DataModules share with `Loader`, such as `batch_size` and `transform`. Every
    argument may be assigned later, or changed in place. That takes effect at the next pass.

    Args:
        train: A batchloom dataset, or any map-style or iterable torch dataset.
        val: A dataset, a fraction of `train`, or a mapping of names to several datasets.
        test: Like `val`.
        predict: Like `val`, but it cannot be a fraction.
        split_seed: Fixes which samples the fractions take.
        split_by: What a fraction is made of: "row", whole groups with "group", whole files with "file", or all rows
            that share a value of a field with {"field": name}.
        storage_options: Passed to fsspec, for sources that have URLs.
        cache_dir: A local folder that keeps indexes and fetched bytes, for all ranks of a node and for later runs.
        cache_limit: The most that `cache_dir` holds: bytes, or a string like "200GiB". By default, half the free space.
        cache_decoded: Keep decoded rows in `cache_dir` too. They then read and shuffle as uncompressed rows do.

    Example:
        >>> from batchloom import DataModule
        >>> samples = [{"x": float(number)} for number in range(10)]
        >>> data = DataModule(train=samples, val=0.2, batch_size=4)
        >>> [len(batch["x"]) for batch in data.train_dataloader()]
        [4, 4]
        >>> [len(batch["x"]) for batch in data.val_dataloader()]
        [2]
    """

    train: Any = None
    val: Any = None
    test: Any = None
    predict: Any = None
    _: KW_ONLY
    split_seed: int = 0
    split_by: str | dict[str, str] = "row"
    storage_options: dict[str, Any] | None = None
    cache_dir: str | None = None
    cache_limit: int | str | None = None
    cache_decoded: bool = False

    _hooks_class: ClassVar[type[TrainerHooks]] = TrainerHooks

    def __post_init__(self) -> None:
        LightningDataModule.__init__(self)
        restore_arguments(self)
        super().__post_init__()
        self.device = str(self.device)  # as text, a checkpoint can hold it
        redact_hydra_files()
        self._launch_folder = launch_folder()
        self._check_data_options()

        # Lightning makes new loaders whenever it likes, so all that must outlive a loader is kept here.
        self._progress: dict[tuple[str, str], Progress] = {}  # by split and name
        self._once_logger = OnceLogger()
        self._statistics = SavedStatistics()
        self._open_splits = OpenSplits()

        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()  # for `teardown` to close
        self._fit: FitState | None = None  # of the latest fit
        self._pending_cursor_state: Mapping[str, Any] | None = None  # loaded outside a Trainer, and not yet applied
        self._torn_down = False
        self._save_arguments()

    # Arguments

    def _save_arguments(self) -> None:
        """Make the arguments the module's hyperparameters, for `load_from_checkpoint`."""
        # Loggers do not get them, since they refuse a name, such as `seed`, that the model has with another value.
        self._log_hyperparams = False
        self._set_hparams(saveable_arguments(self))
        self._hparams_name = "kwargs"

    def _set_hparams(self, hp: Any) -> None:
        """Lightning's `save_hyperparameters` comes here too. Neither is an assignment by the user."""
        super()._set_hparams(hp)
        self._seen_hparams = {name: snapshot(value) for name, value in self.hparams.items()}

    def _adopt_hparams(self) -> None:
        """Give effect to what has been assigned in `hparams`, which is how options are changed in Lightning."""
        for name, value in list(self.hparams.items()):
            seen = snapshot(value)
            if name in self._seen_hparams and self._seen_hparams[name] == seen:
                continue
            if name not in self._seen_hparams:
                check_spelling(self, name)
            self._seen_hparams[name] = seen
            if name in self.__dataclass_fields__:
                setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        is_constructed = "_open_splits" in vars(self)
        if is_constructed and name in self.__dataclass_fields__:
            if name in self.hparams:
                self._seen_hparams[name] = snapshot(self.hparams[name])  # this is the later assignment
            # An equal path counts as new too, since its file may have been replaced.
            if name in SPLITS and value is not getattr(self, name):
                self._invalidate(name)
            if isinstance(value, np.generic):  # digests in a checkpoint must not depend on the type of a number
                value = value.item()
            if name == "batch_size" and lightning_caller("BatchSizeFinder") is not None:
                self._adopt_tuned_batch_size(value)
        super().__setattr__(name, value)

    def _adopt_tuned_batch_size(self, size: int) -> None:
        """Set the options that would override the `batch_size` that Lightning's Tuner is trying.

        The Tuner runs on one device only, so the global size equals the local one.
        """
        names = ["global_batch_size"]
        if not is_fitting(self.trainer):
            names.append("eval_batch_size")

        for name in names:
            if getattr(self, name) is not None:
                setattr(self, name, size)
                if name in self.hparams:
                    self.hparams[name] = size

    # The Trainer

    @property
    def trainer(self) -> Trainer | None:
        """The Trainer that this module was last given to, or None."""
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        self._check_trainer(trainer)
        self._trainer = trainer
        self.__dict__.pop("val_dataloader", None)
        if trainer is not None and trainer.state.fn == "fit":
            self._hide_empty_validation()
            self._wrap_overridden_train_dataloader()

    def _hide_empty_validation(self) -> None:
        """Lightning warns of a `val_dataloader` that is empty or unused, so a fit without `val` must see none."""
        is_overridden = type(self).val_dataloader is not DataModule.val_dataloader
        if is_overridden or self._has("val") or self.overfit:
            return
        # Lightning takes its own default method to mean that there is no validation.
        lightning_default = super().val_dataloader.__func__  # type: ignore[attr-defined]
        self.__dict__["val_dataloader"] = functools.partial(lightning_default, self)

    def _wrap_overridden_train_dataloader(self) -> None:
        if type(self).train_dataloader is not DataModule.train_dataloader:
            self.__dict__.setdefault("train_dataloader", functools.partial(DataModule._tracked_train_dataloader, self))

    def _running_trainer(self) -> Trainer | None:
        return self.trainer if is_running(self.trainer) else None

    def _trainer_context(self) -> TrainerContext:
        context = trainer_context_of(self._running_trainer())
        return replace(context, in_module=True, old_defaults=self._old_defaults)

    def _join_trainer(self) -> FitState | None:
        """Add batchloom's callback to a running Trainer. Returns the state of the fit, if it is fitting."""
        self._adopt_hparams()
        trainer = self._running_trainer()
        if trainer is None:
            return None

        hooks = self._hooks_class.install(trainer)
        hooks.module = self
        if not is_fitting(trainer):
            return None

        if self._fit is None or self._fit.trainer is not trainer:
            self._fit = FitState(trainer, self)
            self._pending_cursor_state = None
        hooks.fit = self._fit
        return self._fit

    # Setup and teardown

    def setup(self, stage: str | None = None) -> None:
        """Open the splits of a stage, and check their metadata against the options.

        Calling this yourself is optional, since a split is also opened when it is first used.

        Args:
            stage: "fit", "validate", "test" or "predict". None opens all splits.

        Raises:
            DataError: A file is missing or is not what the options say, or the ranks see different data.
        """
        self._join_trainer()
        if self.trainer is not None:
            redact_cli_config(self.trainer)
        if is_fitting(self.trainer):
            self._statistics.clear()
            self._trained = None

        stage_splits = _splits_of_stage(stage)
        trains = "train" in stage_splits
        splits = list(dict.fromkeys(self._split_to_read(split) for split in stage_splits))

        # Lightning loads a checkpoint after `setup`. With what that knows, an evaluation may need no training data, and
        # files may have to be read under other defaults. So a refusal waits for `_check_after_loading`.
        loads_checkpoint = lightning_argument("Trainer._run", "ckpt_path") is not None
        refusals = (DataError, ValueError) if loads_checkpoint else ()
        with contextlib.suppress(*refusals), self._statistics.awaiting_checkpoint(loads_checkpoint and not trains):
            check_ranks_agree(self._running_trainer(), lambda: self._open_and_report(splits, trains))
            self._log_splits(splits)

    def _check_after_loading(self, stage: Any) -> None:
        """Repeat the checks of `setup`, now that a Trainer has loaded a checkpoint."""
        splits = list(dict.fromkeys(self._split_to_read(split) for split in _splits_of_stage(stage)))
        check_ranks_agree(self._running_trainer(), lambda: self._open_and_report(splits, trains=False))
        if is_fitting(self.trainer):
            self._check_same_files()

    def _open_and_report(self, splits: list[str], trains: bool) -> list[SplitReport]:
        """Open the splits as their files now are, and return what all ranks must agree on."""
        if trains:
            self._refresh_training_files(reopen=self._torn_down)
            self._torn_down = False
        for split in splits:
            self._refresh_evaluation_files(split)

        reports = []
        for split in splits:
            for name in self._open_split(split):
                loader = self._make_loader(split, name)  # this checks the options against the data
                reports.append(SplitReport.of(split, loader._source()))
        return reports

    def _log_splits(self, splits: list[str]) -> None:
        descriptions = []
        for split in splits:
            for name, dataset in self._datasets_of(split).items():
                descriptions.append(describe_split(split, name, dataset))

        is_first_rank = self.trainer is None or self.trainer.is_global_zero
        if descriptions and is_first_rank:
            log.info("%s: %s", type(self).__name__, "; ".join(descriptions))

    def teardown(self, stage: str | None = None) -> None:
        """End all threads and workers, and close all files. The files' metadata is kept until the next fit."""
        for loader in list(self._loaders):
            loader.close()
        for data in self._open_splits:
            data.close()
        self._torn_down = True

    def on_exception(self, exception: BaseException) -> None:
        """Call `teardown`, which Lightning skips when a run fails."""
        self.teardown()

    # Loaders

    def train_dataloader(self) -> Loader:
        """A `Loader` for `train`. Its position in the data belongs to the module, so a new one goes on from there.

        A subclass may override this, and return several loaders. All batchloom loaders among them are resumed.

        Raises:
            ValueError: `train` is not set.
        """
        fit = self._join_trainer()
        if not self._has("train"):
            raise ValueError(f"{type(self).__name__} has no `train` data. Set `train`.")

        loader = self._make_loader("train")
        if fit is not None:
            fit.track_module_loader(loader)
            self._measure_eval_transform()
            self._remember_training(self._describe_training())
        return loader

    def val_dataloader(self) -> Any:
        """A `Loader` for `val`. A mapping of names gives a dict of loaders, and no data gives an empty list."""
        return self._evaluation_loaders("val")

    def test_dataloader(self) -> Any:
        """Like `val_dataloader`, for `test`."""
        return self._evaluation_loaders("test")

    def predict_dataloader(self) -> Any:
        """Like `val_dataloader`, for `predict`."""
        return self._evaluation_loaders("predict")

    def _evaluation_loaders(self, split: str) -> Any:
        self._adopt_hparams()
        if self._overfits(split):
            return self._make_loader(split)

        if not self._has(split):
            is_optional = split == "val" and is_fitting(self.trainer)
            if is_running(self.trainer) and not is_optional:
                raise ValueError(f"{type(self).__name__} has no `{split}` data. Set `{split}`.")

        loaders = {name: self._make_loader(split, name) for name in self._open_split(split)}
        if not loaders:
            return []
        return loaders.get(UNNAMED, loaders)

    def _make_loader(self, split: str, name: str = UNNAMED) -> ModuleLoader:
        dataset = self._data_of(split, name).original
        split_to_read = self._split_to_read(split)
        if split_to_read in self._fractions():
            self._open_splits.check_held_out(split, dataset)
            self._check_as_trained(split)

        loader = ModuleLoader(
            dataset,
            training=split_to_read == "train",
            module=self,
            split=split,
            name=name,
            **rank_options(self._running_trainer()),
            **self._shared_options(),
        )
        self._loaders.add(loader)
        return loader

    def _progress_of(self, split: str, name: str = UNNAMED) -> Progress:
        return self._progress.setdefault((split, name), Progress())

    def _tracked_train_dataloader(self, *arguments: Any, **options: Any) -> Any:
        """Call a subclass's `train_dataloader`, and track the loaders that it adds, so that they are resumed too."""
        fit = self._join_trainer()
        loaders = type(self).train_dataloader(self, *arguments, **options)
        if fit is not None:
            fit.track_all(loaders)
        return loaders

    def _make_training_loaders(self) -> None:
        """Have the fit track its loaders now. A resume needs them before Lightning asks for them."""
        is_overridden = type(self).train_dataloader is not DataModule.train_dataloader
        if self._has("train") or is_overridden:
            self.train_dataloader()

    def _measure_eval_transform(self) -> None:
        """Measure for a `Normalize` in `eval_transform`, so that even a fit without `val` saves its statistics."""
        if self._statistics.covers(Chain(self.eval_transform).steps):
            return
        # Making an evaluation loader measures them, and records them in `_statistics`.
        dataset = self._data_of("train").original
        ModuleLoader(dataset, training=False, module=self, split="train", name=UNNAMED, **self._shared_options())

    # State

    def state_dict(self) -> dict[str, Any]:
        """The position in the training data, which data that is, and what `Normalize` has measured, as plain values."""
        state = self._cursor_state() | self._statistics.state_dict()
        trained = self._trained
        has_moved_on = self._fit_to_save() is None and self._trained_on != self._snapshot_inputs("train")
        if trained is None or has_moved_on or is_fitting(self.trainer):
            trained = self._describe_training()
        return state | trained.state_dict() if state or trained != TrainedSplit() else state

    def _cursor_state(self) -> dict[str, Any]:
        fit = self._fit_to_save()
        if fit is not None:
            return fit.state_dict()
        if self._pending_cursor_state is not None:
            return dict(self._pending_cursor_state)
        if "train" in self._open_splits and self._has("train"):
            return self._make_loader("train").state_dict()
        return {}

    def _fit_to_save(self) -> FitState | None:
        """The fit under way, or else the last fit of a Trainer that is saving a checkpoint, whatever was read since."""
        if is_fitting(self.trainer) and self._fit is not None:
            return self._fit

        checkpoint_connector = lightning_caller("_CheckpointConnector")
        if checkpoint_connector is None:
            return None
        hooks = TrainerHooks.of(checkpoint_connector.trainer)
        return None if hooks is None else hooks.fit

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next training pass go on from a saved position, with the saved statistics.

        Under a Trainer, pass `ckpt_path` instead. The state is then restored together with Lightning's counters, and
        this method does not apply it.
        """
        self._join_trainer()
        if is_running(self.trainer):
            return  # see `TrainerHooks.on_load_checkpoint`

        cursor_state = {key: value for key, value in state_dict.items() if key not in (STATISTICS_KEY, SPLIT_KEY)}
        self._pending_cursor_state = cursor_state if cursor_state else None
        self._load_training(state_dict)

    def _apply_pending_cursor_state(self, progress: Progress, source: BatchSource) -> None:
        """Called by the training loader, since the state can be checked only against open data."""
        if self._pending_cursor_state is not None:
            progress.load(self._pending_cursor_state, source)
            self._pending_cursor_state = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_loaders": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _loaders=weakref.WeakSet())

    def __str__(self) -> str:
        """The splits, their fields and the settings that were chosen. This opens the files, if `setup` has not."""
        lines = [type(self).__name__]
        for split in SPLITS:
            try:
                for name, dataset in self._datasets_of(split).items():
                    description = describe_split(split, name, dataset)
                    settings = self._make_loader(split, name)._describe_settings()
                    lines.append(f"  {description}")
                    lines.append(f"    {settings}")
            except (DataError, ValueError) as error:
                lines.append(f"  {split} cannot be read: {error}")
        return "\n".join(lines)


def _splits_of_stage(stage: Any) -> tuple[str, ...]:
    """The splits that a stage reads. Lightning gives the stage as an enum. None, or any other name, means all."""
    name = getattr(stage, "value", stage)
    return _SPLITS_OF_STAGE.get(name, SPLITS)
