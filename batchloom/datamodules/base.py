"""The DataModule that all others extend."""

import contextlib
import functools
import inspect
import warnings
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar

import numpy as np
from lightning.pytorch import LightningDataModule, Trainer

from batchloom.callers import lightning_argument, lightning_caller
from batchloom.datamodules.hparams import restored, restored_dataset, saved, saved_dataset, unsaved
from batchloom.datamodules.module_loader import ModuleLoader, describe_split
from batchloom.datamodules.open_splits import OpenSplits
from batchloom.datamodules.packages import ForOnePackage
from batchloom.datamodules.ranks import SplitReport, check_ranks_agree, placement_of, ranks_of
from batchloom.datamodules.resume import FitState
from batchloom.datamodules.saved_statistics import STATE_KEY, SavedStatistics
from batchloom.datamodules.trainer_hooks import TrainerHooks
from batchloom.datamodules.trainer_progress import is_fitting, is_running
from batchloom.datasets.base import Dataset
from batchloom.datasets.containers import using_storage
from batchloom.datasets.fractions import check_split_by, divide
from batchloom.datasets.sources import is_source_mapping, launch_folder, relative_to
from batchloom.datasets.subset import Subset
from batchloom.errors import DataError, check_integer, listed
from batchloom.io.saved_configs import conceal_from_cli, conceal_in_hydra_files
from batchloom.loading.adapters import adapted
from batchloom.loading.batch_source import BatchSource
from batchloom.loading.loader import Loader
from batchloom.loading.once_logger import OnceLogger, log
from batchloom.loading.open_data import OpenData
from batchloom.loading.options import OPTION_NAMES, Options
from batchloom.loading.progress import Progress
from batchloom.loading.run_config import TrainerContext
from batchloom.loading.snapshot import dataset_snapshot, snapshot
from batchloom.loading.statistics.normalize_steps import is_unmeasured
from batchloom.sampling.hashing import digest
from batchloom.transforms.chain import Chain
from batchloom.transforms.values import Statistics

SPLITS = ("train", "val", "test", "predict")
_SPLITS_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


@dataclass(eq=False, repr=False)
class DataModule(Options, ForOnePackage, LightningDataModule):
    """Serves datasets to Lightning, with seeded order, sharding and exact resume.

    Every argument may be assigned later, or changed in place. That takes effect at the next pass.

    Args:
        train: A dataset: ours, or any map-style or iterable torch dataset.
        val: The same, a fraction of `train`, or a mapping of names to several.
        test: Like `val`.
        predict: Like `val`, but no fraction.
        split_seed: Fixes which samples the fractions take.
        split_by: "row", or "group" or "file" to keep each in one split, or {"field": name} for each of its values.
        storage_options: For fsspec, where the source has URLs.
        cache_dir: A local folder that keeps indexes and fetched bytes, for all ranks of a node and for later runs.
        cache_limit: The most that it holds: bytes, or a string like "200GiB". By default, half the free space.
        cache_decoded: Keep decoded rows there too. They then read and shuffle as uncompressed rows do.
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
        for field in fields(self):
            restore = restored_dataset if self._holds_dataset(field.name) else restored
            setattr(self, field.name, restore(field.name, getattr(self, field.name)))
        super().__post_init__()
        self.device = str(self.device)  # as text, a checkpoint can hold it
        conceal_in_hydra_files()
        self._folder = launch_folder()
        self._check_data_options()
        self._progress: dict[tuple[str, str], Progress] = {}  # by split and name
        self._once_logger = OnceLogger()
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()
        self._fit: FitState | None = None
        self._loaded_state: Mapping[str, Any] | None = None
        self._torn_down = False
        self._statistics = SavedStatistics()
        self._open_splits = OpenSplits()
        self._save_arguments()

    def _save_arguments(self) -> None:
        accepted = inspect.signature(type(self).__init__).parameters
        open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
        arguments = {}
        for field in fields(self):
            if open_ended or field.name in accepted:
                save = saved_dataset if self._holds_dataset(field.name) else saved
                arguments[field.name] = save(getattr(self, field.name))
        if arguments.get("storage_options"):
            arguments["storage_options"] = unsaved("set of options that may be secret")
        # Not for loggers: they refuse a name, such as `seed`, that the model has with another value.
        self._log_hyperparams = False
        self._set_hparams(arguments)
        self._hparams_name = "kwargs"

    def __setattr__(self, name: str, value: Any) -> None:
        if "_open_splits" in vars(self) and name in self.__dataclass_fields__:
            if name in SPLITS and value is not getattr(self, name):  # also an equal path: its file may be new
                self._outdate(name)
            if isinstance(value, np.generic):  # a checkpoint's identity must not depend on the type
                value = value.item()
            if name == "batch_size" and lightning_caller("BatchSizeFinder") is not None:
                self._pass_on_tuned_size(value)
        super().__setattr__(name, value)

    def _pass_on_tuned_size(self, size: int) -> None:
        """The Tuner sets `batch_size`, which these options would override. It runs on one device only."""
        names = ["global_batch_size"] if self._fitting_trainer() else ["global_batch_size", "eval_batch_size"]
        for name in names:
            if getattr(self, name) is not None:
                setattr(self, name, size)
                if name in self.hparams:
                    self.hparams[name] = size

    def _build(self, source: Any, split: str) -> Any:
        """The dataset for what a split was given. This is what subclasses write."""
        return source

    def _holds_dataset(self, name: str) -> bool:
        """Whether this argument is a dataset, so that a list is one of samples and not of paths."""
        return name in SPLITS and type(self)._build is DataModule._build

    def _check_data_options(self) -> None:
        check_integer("split_seed", self.split_seed, least=0)
        check_split_by(self.split_by)
        self._fractions()
        with self._opening_files():  # which checks the options of storage
            pass

    @contextlib.contextmanager
    def _opening_files(self) -> Iterator[None]:
        """Any dataset that is made in this block gets the module's folder and storage options."""
        storage = using_storage(self.storage_options, self.cache_dir, self.cache_limit, self.cache_decoded)
        with relative_to(self._folder), storage:
            yield

    def _fractions(self) -> dict[str, float]:
        fractions = {}
        for split in SPLITS:
            share = getattr(self, split)
            if isinstance(share, int | float):
                if split in ("train", "predict") or not 0 <= share < 1 or isinstance(share, bool):
                    raise ValueError(f"{split}={share!r} is not valid. `val` and `test` can be fractions below 1.")
                fractions[split] = float(share)
        fractions = {split: share for split, share in fractions.items() if share}
        if sum(fractions.values()) >= 1:
            raise ValueError("The fractions `val` and `test` leave nothing to train on. Lower them.")
        return fractions

    def _has(self, split: str) -> bool:
        given = getattr(self, split)
        return not (given is None or (isinstance(given, int | float) and not given))

    def _overfits(self, split: str) -> bool:
        return bool(self.overfit) and split in ("val", "test")

    def _source_split(self, split: str) -> str:
        return "train" if self._overfits(split) else split

    def _named_sources(self, split: str) -> dict[str, Any]:
        given = getattr(self, split)
        if split != "train" and isinstance(given, Mapping) and not is_source_mapping(given):
            return {str(name): part for name, part in given.items()}
        return {"": given}

    def _splits_behind(self, split: str) -> tuple[str, ...]:
        """Those whose sources the datasets of this split depend on."""
        return ("train",) if split in self._fractions() else (split,)

    def _data_options(self) -> dict[str, Any]:
        """The arguments that say what a dataset is, apart from the sources."""
        names = [field.name for field in fields(self) if field.name not in (*OPTION_NAMES, *SPLITS)]
        return {name: getattr(self, name) for name in names}

    def _inputs_of(self, split: str) -> Any:
        """A snapshot of all that the split is built from. What was derived from it is kept until this differs."""
        sources = []
        for other in self._splits_behind(split):
            take = dataset_snapshot if self._holds_dataset(other) else snapshot
            parts = self._named_sources(other).items() if self._has(other) else ()
            sources.append([(name, take(part)) for name, part in parts])
        fractions = self._fractions()
        divided = split == "train" or split in fractions
        return sources, fractions if divided else None, snapshot(self._data_options())

    def _outdate(self, split: str) -> None:
        """Have the split, and those built from it, opened again when they are next used."""
        for other in SPLITS:
            if other in self._open_splits and split in self._splits_behind(other):
                self._open_splits.outdate(other)

    def _opened(self, split: str) -> dict[str, OpenData]:
        """The data of a split by name, opened on first use."""
        if not self._has(split):
            return {}
        parts = self._open_splits.get(split, self._inputs_of(split))
        if parts is None:
            self._open(split)
            parts = self._open_splits.get(split, self._inputs_of(split))
            assert parts is not None
        return parts

    def _open(self, split: str) -> None:
        self._check_data_options()
        fractions = self._fractions()
        with self._opening_files():
            if split != "train" and split not in fractions:
                datasets = {name: self._build(part, split) for name, part in self._named_sources(split).items()}
                self._open_splits.put(split, self._inputs_of(split), datasets)
                return
            parts = self._divide_train(fractions)
        for name, dataset in parts.items():
            self._open_splits.put(name, self._inputs_of(name), {"": dataset})
        if self._fitting_trainer() is not None:
            self._open_splits.forget_divided()
        self._open_splits.note_divided(parts["train"])

    def _split(self, split: str) -> dict[str, Any]:
        """The datasets of a split by name."""
        return {name: data.original for name, data in self._opened(split).items()}

    def _data_of(self, split: str, name: str = "") -> OpenData:
        parts = self._opened(self._source_split(split))
        if name not in parts:
            raise ValueError(
                f"This loader's data is no longer in `{split}`, which now has {listed(filter(None, parts))} by name. "
                f"Call {split}_dataloader() again."
            )
        return parts[name]

    def _progress_of(self, split: str, name: str = "") -> Progress:
        return self._progress.setdefault((split, name), Progress())

    def _divide_train(self, fractions: dict[str, float]) -> dict[str, Any]:
        if not self._has("train"):
            raise ValueError(f"`{next(iter(fractions))}` is a fraction of `train`, which is not set. Set `train`.")
        whole = self._build(self.train, "train")
        if not fractions:
            return {"train": whole}
        whole = whole if isinstance(whole, Dataset) and whole.patches is not None else adapted(whole)
        if not isinstance(whole, Dataset):
            raise ValueError("A fraction of an iterable dataset cannot be held out. Give `val` a dataset of its own.")
        how = (whole.identity, sorted(fractions.items()), self.split_seed, self.split_by)
        parts = divide(whole, fractions, self.split_seed, self.split_by)
        return {split: Subset(adapted(part), chosen, digest(split, *how)) for split, (part, chosen) in parts.items()}

    def setup(self, stage: str | None = None) -> None:
        """Open the splits of this stage, or all, and report whatever their metadata shows to be wrong."""
        self._join_trainer()
        if self.trainer is not None:
            conceal_from_cli(self.trainer)
        splits = _SPLITS_OF_STAGE.get(getattr(stage, "value", stage) or "", SPLITS)
        fits = "train" in splits
        splits = tuple(dict.fromkeys(map(self._source_split, splits)))
        if self._fitting_trainer() is not None:
            self._statistics.forget()

        def look() -> list[SplitReport]:
            self._notice_new_files(splits, fits)
            return [report for split in splits for report in self._check_split(split)]

        # Lightning loads a checkpoint after this. An evaluation may then need no training data at all.
        loads_checkpoint = lightning_argument("Trainer._run", "ckpt_path") is not None
        self._statistics.awaited = loads_checkpoint and not fits
        try:
            check_ranks_agree(self._running_trainer(), look)
        finally:
            self._statistics.awaited = False
        described = "; ".join(describe_split(split, *each) for split in splits for each in self._split(split).items())
        if described and (self.trainer is None or self.trainer.is_global_zero):
            log.info("%s: %s", type(self).__name__, described)

    def _notice_new_files(self, splits: tuple[str, ...], fits: bool) -> None:
        """A new fit sees the files as they now are. So does an evaluation that has files of its own."""
        if fits:
            if self._torn_down or self._open_splits.changed_file("train"):
                self._forget_files()
            self._open_splits.forget_divided()
            self._torn_down = False
            self._open_splits.note_divided(self._split("train").get(""))
        for split in splits:
            if split != "train" and split not in self._fractions() and self._open_splits.changed_file(split):
                self._outdate(split)

    def _forget_files(self) -> None:
        self._open_splits.outdate_all()

    def _check_split(self, split: str) -> list[SplitReport]:
        """Making the loaders checks the options against the data. Returns what all ranks must agree on."""
        return [SplitReport.of(split, self._loader(split, name)._source()) for name in self._opened(split)]

    def _running_trainer(self) -> Trainer | None:
        return self.trainer if is_running(self.trainer) else None

    def _fitting_trainer(self) -> Trainer | None:
        return self.trainer if is_fitting(self.trainer) else None

    def _trainer_context(self) -> TrainerContext:
        return placement_of(self._running_trainer())

    def _join_trainer(self) -> FitState | None:
        """Add our callback to a running Trainer. Returns the fit, if that is what it runs."""
        trainer = self._running_trainer()
        if trainer is None:
            return None
        hooks = self._hooks_class.install(trainer)
        hooks.module = self
        if not is_fitting(trainer):
            return None
        if self._fit is None or self._fit.trainer is not trainer:
            self._fit = FitState(trainer, self)
            self._loaded_state = None
        hooks.fit = self._fit
        return self._fit

    def _loader(self, split: str, name: str = "") -> ModuleLoader:
        data = self._data_of(split, name)
        if self._source_split(split) in self._fractions():
            self._open_splits.check_held_out(split, data.original)
        loader = ModuleLoader(
            data.original,
            training=self._source_split(split) == "train",
            module=self,
            split=split,
            name=name,
            **ranks_of(self._running_trainer()),
            **self._shared_options(),
        )
        self._loaders.add(loader)
        return loader

    def _evaluation_loaders(self, split: str) -> Any:
        if self._overfits(split):
            return self._loader(split)
        if not self._has(split) and (split != "val" or self._fitting_trainer() is None) and self._running_trainer():
            raise ValueError(f"{type(self).__name__} has no `{split}` data. Set `{split}`.")
        loaders = {name: self._loader(split, name) for name in self._opened(split)}
        return loaders.get("", loaders) if loaders else []

    def train_dataloader(self) -> Loader:
        if not self._has("train"):
            raise ValueError(f"{type(self).__name__} has no `train` data. Set `train`.")
        fit = self._join_trainer()
        loader = self._loader("train")
        if fit is not None:
            fit.track_own(loader)
            self._measure_for_evaluation()
        return loader

    def _tracked_train_dataloader(self, *arguments: Any, **options: Any) -> Any:
        """Stands in for a subclass's `train_dataloader`, so that the loaders it adds are resumed too."""
        fit = self._join_trainer()
        loaders = type(self).train_dataloader(self, *arguments, **options)
        if fit is not None:
            fit.track_all(loaders)
        return loaders

    def _make_training_loaders(self) -> None:
        if self._has("train") or type(self).train_dataloader is not DataModule.train_dataloader:
            self.train_dataloader()

    def val_dataloader(self) -> Any:
        """A Loader, a dict of them for a mapping of names, or an empty list."""
        return self._evaluation_loaders("val")

    def test_dataloader(self) -> Any:
        return self._evaluation_loaders("test")

    def predict_dataloader(self) -> Any:
        return self._evaluation_loaders("predict")

    def _recall_statistics(self, training: bool, steps: list[Any]) -> dict[int, Statistics] | None:
        """The numbers from a checkpoint for each `Normalize` that would measure. None if they must be measured."""
        unmeasured = [place for place, step in enumerate(steps) if is_unmeasured(step)]
        if self._statistics.awaited:
            return {place: {} for place in unmeasured}
        if not (unmeasured and self._statistics.loaded):
            return None
        self._statistics.drop_unless_for(self._inputs_of("train"))
        recalled = self._statistics.recall(training, steps)
        for place, statistics in (recalled or {}).items():
            steps[place].statistics = statistics
        if recalled is None and self._statistics.loaded:
            warnings.warn(
                "The transforms differ from those that the checkpoint has Normalize's numbers for, so these are "
                "measured on `train` as it now is.",
                stacklevel=2,
            )
        return recalled

    def _take_statistics(self, state: Mapping[str, Any]) -> None:
        """A fit with `strict_resume=False` may be on other data, and measures for itself."""
        if self.strict_resume or self._fitting_trainer() is None:
            self._statistics.load(state, self._inputs_of("train"))

    def _measure_for_evaluation(self) -> None:
        """An `eval_transform` may have a `Normalize` of its own, and a fit without `val` would not measure it."""
        steps = Chain(self.eval_transform).steps
        if self._has("train") and any(map(is_unmeasured, steps)) and not self._statistics.covers(steps):
            data = self._data_of("train")
            options = self._shared_options()
            ModuleLoader(data.original, training=False, module=self, split="train", name="", **options)

    def state_dict(self) -> dict[str, Any]:
        """The place in the training data, and what `Normalize` has measured."""
        return self._position() | self._statistics.state()

    def _position(self) -> dict[str, Any]:
        fit = self._fit if self._fitting_trainer() else None
        saver = lightning_caller("_CheckpointConnector")
        if fit is None and saver is not None:  # a Trainer saves its last fit, whatever has been read since
            hooks = TrainerHooks.of(saver.trainer)
            fit = hooks.fit if hooks else None
        if fit is not None:
            return fit.state_dict()
        if self._loaded_state is not None:
            return dict(self._loaded_state)
        if "train" not in self._open_splits or not self._has("train"):
            return {}
        return self._loader("train").state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Outside a Trainer, the next training pass goes on from here. In a fit, the callback sees to it."""
        self._join_trainer()
        if self._running_trainer() is None:
            self._loaded_state = {key: value for key, value in state_dict.items() if key != STATE_KEY} or None
            self._take_statistics(state_dict)

    def _apply_loaded_state(self, progress: Progress, source: BatchSource) -> None:
        if self._loaded_state is not None:
            progress.load(self._loaded_state, source)
            self._loaded_state = None

    def teardown(self, stage: str | None = None) -> None:
        """End all threads and close all files. What was learnt of the files is kept until the next fit."""
        for loader in list(self._loaders):
            loader.close()
        for data in self._open_splits:
            data.close()
        self._torn_down = True

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    @property
    def trainer(self) -> Trainer | None:
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        self._check_trainer(trainer)
        self._trainer = trainer
        self.__dict__.pop("val_dataloader", None)
        if trainer is None or trainer.state.fn != "fit":
            return
        # Lightning warns of a `val_dataloader` that is empty or unused, so a fit without `val` sees none.
        if type(self).val_dataloader is DataModule.val_dataloader and not (self._has("val") or self.overfit):
            self.__dict__["val_dataloader"] = functools.partial(super().val_dataloader.__func__, self)  # type: ignore[attr-defined]
        if type(self).train_dataloader is not DataModule.train_dataloader:
            self.__dict__.setdefault("train_dataloader", functools.partial(DataModule._tracked_train_dataloader, self))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_loaders": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _loaders=weakref.WeakSet())

    def __str__(self) -> str:
        """The splits, their fields and the choices made. This opens the files, if `setup` has not."""
        lines = [type(self).__name__]
        for split in SPLITS:
            try:
                for name, dataset in self._split(split).items():
                    lines += [
                        f"  {describe_split(split, name, dataset)}",
                        f"    {self._loader(split, name)._choices()}",
                    ]
            except (DataError, ValueError) as error:
                lines.append(f"  {split} cannot be read: {error}")
        return "\n".join(lines)
