"""The DataModule that all others extend: its loaders, its state, and its hooks for Lightning.

How it opens its datasets is in `splits.py`, and what it takes from a checkpoint's run in `trained_split.py`.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule, Trainer

from batchloom.config_values import launch_folder, plain
from batchloom.datamodules.descriptions import describe_split, describe_transformed
from batchloom.datamodules.fit import GENERATORS_KEY, Fit
from batchloom.datamodules.hparams import restore_arguments, saveable_arguments
from batchloom.datamodules.lightning_internals import current_run
from batchloom.datamodules.loader import Loader
from batchloom.datamodules.module_loader import ModuleLoader
from batchloom.datamodules.open_splits import OpenSplits
from batchloom.datamodules.ranks import SplitReport, check_ranks_agree, is_fitting, is_running
from batchloom.datamodules.splits import SPLITS, UNNAMED
from batchloom.datamodules.trained_split import SPLIT_KEY, STATISTICS_KEY, TrainedSplit, TrainedSplitMixin
from batchloom.datamodules.trainer_hooks import OfOnePackage, TrainerHooks
from batchloom.errors import DataError
from batchloom.loading.batch_source import BatchSource
from batchloom.loading.measuring import KnownStatistics
from batchloom.loading.once_logger import OnceLogger, log
from batchloom.loading.progress import Progress
from batchloom.loading.snapshot import Derived
from batchloom.loading.state import restore_state
from batchloom.near_misses import check_spelling
from batchloom.opaque import hide_fields
from batchloom.storage.saved_configs import redact_cli_config, redact_hydra_files
from batchloom.storage.secrets import redact
from batchloom.transforms.chain import Chain

_SPLITS_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


@dataclass(eq=False, repr=False)
class DataModule(TrainedSplitMixin, OfOnePackage, LightningDataModule):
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
        cache_dir: A local folder that keeps scans and fetched bytes, for all ranks of a node and for later runs.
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

    def __post_init__(self) -> None:
        hide_fields(type(self))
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
        self._statistics = KnownStatistics()
        self._trained_on = Derived()
        self._seen_hparams: Derived[None] = Derived()
        self._open_splits = OpenSplits()

        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()  # for `teardown` to close
        self._checked_sources: dict[tuple[str, str], Derived[BatchSource]] = {}  # of `setup`, each for one loader
        self._fit: Fit | None = None  # of the latest fit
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
        self._seen_hparams = Derived(spec=self.hparams)

    def _adopt_hparams(self) -> None:
        """Give effect to what has been assigned in `hparams`, which is how options are changed in Lightning."""
        changed = [name for name in self._seen_hparams.changes(self.hparams) if name in self.hparams]
        for name in changed:
            if name not in self._seen_hparams:
                check_spelling(self, name)
        if changed:
            self._seen_hparams.accept(self.hparams)
        for name in changed:
            if name in self.__dataclass_fields__:
                setattr(self, name, self.hparams[name])

    def __setattr__(self, name: str, value: Any) -> None:
        is_constructed = "_open_splits" in vars(self)
        if is_constructed and name in self.__dataclass_fields__:
            self._adopt_hparams()  # first, since this is the later assignment
            # An equal path counts as new too, since its file may have been replaced.
            if name in SPLITS and value is not getattr(self, name):
                self._invalidate(name)
            if isinstance(value, np.generic):  # digests in a checkpoint must not depend on the type of a number
                value = value.item()
            if name == "batch_size" and self._is_being_tuned():
                self._adopt_tuned_batch_size(value)
        super().__setattr__(name, value)

    def _data_options(self) -> dict[str, Any]:
        return super()._data_options() | self._arguments("ragged")  # an option of the loaders that datasets take too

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
        self._check_package(trainer)
        if is_running(trainer) and trainer.datamodule is self:  # type: ignore[union-attr]
            TrainerHooks.of(trainer).attach(self)
        self._use_trainer(trainer)

    def _use_trainer(self, trainer: Trainer | None) -> None:
        self._trainer = trainer
        self._show_loaders()
        if self._hooks() is not None:
            self._hide_missing_loader("val" if is_fitting(trainer) else "train")

    def _hide_missing_loader(self, split: str) -> None:
        """Lightning warns of an empty `val_dataloader` in a fit, and DeepSpeed always calls `train_dataloader`."""
        name = f"{split}_dataloader"
        if not self._has(split) and not self._overfits(split) and not self._overrides(name):
            lightning_default = getattr(super(), name).__func__  # which Lightning takes to mean that there is no data
            self.__dict__[name] = functools.partial(lightning_default, self)

    def _show_loaders(self) -> None:
        for name in ("train_dataloader", "val_dataloader"):
            if getattr(self.__dict__.get(name), "func", None) is getattr(super(), name).__func__:
                del self.__dict__[name]

    def _overrides(self, name: str) -> bool:
        return name in self.__dict__ or getattr(type(self), name) is not getattr(DataModule, name)

    def _running_trainer(self) -> Trainer | None:
        return self.trainer if is_running(self.trainer) else None

    def _hooks(self) -> TrainerHooks | None:
        """batchloom's callback, if a run is under way whose DataModule this is. One inside another's is not."""
        hooks = TrainerHooks.of(self.trainer) if is_running(self.trainer) else None
        return hooks if hooks is not None and hooks.module is self else None

    def _is_being_tuned(self) -> bool:
        hooks = self._hooks()
        return hooks is not None and not hooks.is_installed  # the Tuner removes all callbacks for its trials

    def _begin_fit(self, fit: Fit) -> None:
        self._fit = fit
        self._pending_cursor_state = None

    # Setup and teardown

    def setup(self, stage: str | None = None) -> None:
        """Open the splits of a stage, and check their metadata against the options.

        Calling this yourself is optional, since a split is also opened when it is first used.

        Args:
            stage: "fit", "validate", "test" or "predict". None opens all splits.

        Raises:
            DataError: A file is missing or is not what the options say, or the ranks see different data.
        """
        self._adopt_hparams()
        if self.trainer is not None:
            redact_cli_config(self.trainer)
        if is_fitting(self.trainer):
            self._statistics.load({})
            self._trained = None

        hooks = self._hooks()
        has_other_ranks = hooks is not None and hooks.trainer.world_size > 1  # `_check_ranks_agree` refuses on all
        refusals = (DataError, ValueError) if has_other_ranks else ()
        with contextlib.suppress(*refusals), self._before_checkpoint(stage):
            splits = self._splits_to_read(stage)
            self._log_splits(self._open_loaders(splits, trains="train" in _splits_of_stage(stage)))

    def _splits_to_read(self, stage: Any) -> list[str]:
        return list(dict.fromkeys(self._split_to_read(split) for split in _splits_of_stage(stage)))

    @contextlib.contextmanager
    def _before_checkpoint(self, stage: Any) -> Iterator[None]:
        """If a Trainer is about to load a checkpoint, a refusal in this block waits for `_check_after_loading`.

        With what that knows, an evaluation may need no training data, and files may be read under other defaults.
        """
        run = current_run()
        loads_checkpoint = run is not None and run.loads_checkpoint and self._hooks() is not None
        self._statistics.is_awaited = loads_checkpoint and "train" not in _splits_of_stage(stage)
        try:
            with contextlib.suppress(*((DataError, ValueError) if loads_checkpoint else ())):
                yield
        finally:
            self._statistics.is_awaited = False

    def _check_ranks_agree(self, stage: Any) -> None:
        """Repeat the checks of `setup`, from a hook that all ranks are sure to come to."""

        def reports() -> list[SplitReport]:
            loaders = self._open_loaders(self._splits_to_read(stage), trains=False)
            return [SplitReport.of(loader.split, loader._last_source()) for loader in loaders]

        check_ranks_agree(self.trainer, reports)

    def _check_after_loading(self, stage: Any) -> None:
        self._check_ranks_agree(stage)
        if is_fitting(self.trainer):
            self._check_same_files()

    def _open_loaders(self, splits: list[str], trains: bool) -> list[ModuleLoader]:
        """Open the splits as their files now are. Making their loaders checks the options against the data."""
        if trains:
            self._refresh_training_files(reopen=self._torn_down)
            self._torn_down = False
        for split in splits:
            self._refresh_evaluation_files(split)
        self._checked_sources.clear()
        loaders = [self._make_loader(split, name) for split in splits for name in self._open_split(split)]
        self._checked_sources = {(loader.split, loader.name): loader._built for loader in loaders}
        return loaders

    def _log_splits(self, loaders: list[ModuleLoader]) -> None:
        descriptions = [describe_split(loader.split, loader.name, loader.dataset) for loader in loaders]
        outcomes: dict[str, str] = {}  # of the transforms, each with the first split that has it
        for loader in loaders:
            outcomes.setdefault(describe_transformed(loader.dataset, loader._last_source().config), loader.split)
        descriptions += [f"in {split} the model gets {outcome}" for outcome, split in outcomes.items() if outcome]

        is_first_rank = self.trainer is None or self.trainer.is_global_zero
        if descriptions and is_first_rank:
            log.info("%s: %s", type(self).__name__, "; ".join(descriptions))

    def teardown(self, stage: str | None = None) -> None:
        """End all threads and workers, and close all files. The files' metadata is kept until the next fit."""
        if self._fit is not None and self._fit.trainer is not self.trainer and is_fitting(self._fit.trainer):
            self._use_trainer(self._fit.trainer)  # another Trainer has evaluated from within that fit, which goes on
            return
        for loader in list(self._loaders):
            loader.close()
        for data in self._open_splits:
            data.close()
        self._checked_sources.clear()
        self._torn_down = True
        self._show_loaders()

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
        self._adopt_hparams()
        if not self._has("train"):
            raise ValueError(f"{type(self).__name__} has no `train` data. Set `train`.")

        loader = self._make_loader("train")
        if is_fitting(self.trainer):
            if (hooks := self._hooks()) is not None:
                hooks.fit.track_module_loader(loader)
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

        if not self._has("train"):  # its loaders follow a `Normalize` that others measure
            self._statistics.forget_measurements()

        loader = ModuleLoader(
            dataset,
            training=split_to_read == "train",
            module=self,
            split=split,
            name=name,
            **self._shared_options(),
        )
        self._loaders.add(loader)
        return loader

    def _progress_of(self, split: str, name: str = UNNAMED) -> Progress:
        return self._progress.setdefault((split, name), Progress())

    def _training_loaders(self) -> Any:
        """What Lightning will get from `train_dataloader`, or None if there is nothing."""
        return self.train_dataloader() if self._has("train") or self._overrides("train_dataloader") else None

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
        fit = self._fit
        is_in_fit = is_fitting(self.trainer) and self._hooks() is not None
        follows_fit = fit is not None and fit.is_latest_reader and self._pending_cursor_state is None
        return self._state_with(fit if is_in_fit or follows_fit else None)

    def _state_with(self, fit: Fit | None) -> dict[str, Any]:
        """The state with the position of this fit, or else with that of the module's own training loader."""
        state = self._own_cursor_state() if fit is None else fit.state_dict()
        statistics = {chain: dict(by_label) for chain, by_label in self._statistics.saved.items() if by_label}
        if statistics:
            state[STATISTICS_KEY] = statistics

        trained = self._trained
        if trained is None or is_fitting(self.trainer) or (fit is None and self._has_other_training_data()):
            trained = self._describe_training()
        return state | trained.state_dict() if state or trained != TrainedSplit() else state

    def _own_cursor_state(self) -> dict[str, Any]:
        if self._pending_cursor_state is not None:
            return dict(self._pending_cursor_state)
        if "train" in self._open_splits and self._has("train"):
            return self._make_loader("train").state_dict()
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next training pass go on from a saved position, with the saved statistics.

        Under a Trainer, pass `ckpt_path` instead. The state is then restored together with Lightning's counters, and
        this method does not apply it.
        """
        self._adopt_hparams()
        if self._hooks() is not None:
            return  # see `TrainerHooks.on_load_checkpoint`

        other_keys = (STATISTICS_KEY, SPLIT_KEY, GENERATORS_KEY)
        cursor_state = {key: value for key, value in state_dict.items() if key not in other_keys}
        self._pending_cursor_state = cursor_state if cursor_state and not is_running(self.trainer) else None
        self._load_training(state_dict)

    def _apply_pending_cursor_state(self, progress: Progress, source: BatchSource) -> None:
        """Called by the training loader, since the state can be checked only against open data."""
        if self._pending_cursor_state is not None:
            progress.go_to(restore_state(self._pending_cursor_state, source), source, resumes=True)
            self._pending_cursor_state = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_loaders": None, "_checked_sources": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _loaders=weakref.WeakSet(), _checked_sources={})

    def __repr__(self) -> str:
        """The splits as they were given, or what they hold once they are open. This opens no file."""
        parts = []
        for split in filter(self._has, SPLITS) if "_open_splits" in vars(self) else ():
            if self._open_splits.is_current(split, self._spec_of(split)):
                parts += [describe_split(split, name, data.original) for name, data in self._open_splits[split].items()]
            else:
                value = getattr(self, split)
                shown = type(value).__name__ if self._holds_dataset(split) and self._has_own_source(split) else None
                parts.append(f"{split}={shown or repr(redact(plain(value))):.200}")
        return f"{type(self).__name__}({'; '.join(parts)})"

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
