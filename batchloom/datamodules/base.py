"""The DataModule that all others extend."""

import functools
import inspect
import logging
import weakref
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus

from batchloom.datamodules.hparams import restored, saved
from batchloom.datamodules.module_loader import ModuleLoader, describe_split
from batchloom.datamodules.ranks import check_ranks_agree, ranks_of
from batchloom.datamodules.resume import Resume, TrainerProgress
from batchloom.datasets.base import Dataset
from batchloom.datasets.sources import is_source_mapping, launch_folder, relative_to
from batchloom.datasets.subset import Subset
from batchloom.errors import DataError, check_choice, check_integer
from batchloom.loading.adapters import adapted
from batchloom.loading.copying import LoadsInPlace
from batchloom.loading.feed import Setting
from batchloom.loading.loader import Loader
from batchloom.loading.options import Options
from batchloom.loading.progress import Progress
from batchloom.sampling.hashing import digest
from batchloom.sampling.splits import hold_out

# Under Lightning's logger, so that these lines show and hide with its own.
log = logging.getLogger("lightning.pytorch.batchloom")

SPLITS = ("train", "val", "test", "predict")
_SPLITS_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


@dataclass(eq=False, repr=False)
class DataModule(Options, LoadsInPlace, LightningDataModule):
    """Serves datasets to Lightning, with seeded order, sharding and exact resume.

    Args:
        train: A dataset: ours, or any map-style or iterable torch dataset.
        val: The same, a fraction of `train`, or a mapping of names to several.
        test: Like `val`.
        predict: Like `val`, but no fraction.
        split_seed: Fixes which samples the fractions take.
        split_by: "row", or "group" or "file" to keep each in one split.
    """

    train: Any = None
    val: Any = None
    test: Any = None
    predict: Any = None
    _: KW_ONLY
    split_seed: int = 0
    split_by: str = "row"

    def __post_init__(self) -> None:
        LightningDataModule.__init__(self)
        for field in fields(self):
            setattr(self, field.name, restored(field.name, getattr(self, field.name)))
        super().__post_init__()
        check_integer("split_seed", self.split_seed, least=0)
        check_choice("split_by", self.split_by, ("row", "group", "file"))
        self._fractions()
        self._folder = launch_folder()
        self._datasets: dict[str, dict[str, Any]] = {}  # by split, then by name; a lone dataset has the name ""
        self._settings: dict[tuple[str, str], Setting] = {}
        self._shared: dict[str, Any] = {}  # what the loaders of all splits work out once
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()
        self._train_loader: Loader | None = None
        self._loaded_state: Mapping[str, Any] | None = None
        accepted = inspect.signature(type(self).__init__).parameters
        open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
        names = [field.name for field in fields(self) if open_ended or field.name in accepted]
        # Not for loggers: they refuse a name, such as `seed`, that the model has with another value.
        self._log_hyperparams = False
        self._set_hparams({name: saved(getattr(self, name)) for name in names})
        self._hparams_name = "kwargs"

    def __setattr__(self, name: str, value: Any) -> None:
        # Datasets are kept between stages, but not once what they were built from is replaced.
        if name in self.__dataclass_fields__ and name not in Options.__dataclass_fields__ and "_datasets" in vars(self):
            if name == "predict":
                self._datasets.pop(name, None)
            elif value is not vars(self).get(name):
                self._datasets = {}
        super().__setattr__(name, value)

    def _build(self, source: Any, split: str) -> Any:
        """The dataset for what a split was given. This is what subclasses write."""
        return source

    def _fractions(self) -> dict[str, float]:
        fractions = {}
        for split in SPLITS:
            if isinstance(share := getattr(self, split), int | float):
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

    def _split(self, split: str) -> dict[str, Any]:
        """The datasets of a split by name, built on first use."""
        if split not in self._datasets:
            given, fractions = getattr(self, split), self._fractions()
            with relative_to(self._folder):
                if not self._has(split):
                    return {}
                if split == "train" or split in fractions:
                    self._datasets |= {name: {"": part} for name, part in self._divide_train(fractions).items()}
                elif isinstance(given, Mapping) and not is_source_mapping(given):
                    self._datasets[split] = {str(name): self._build(part, split) for name, part in given.items()}
                else:
                    self._datasets[split] = {"": self._build(given, split)}
        return self._datasets[split]

    def _divide_train(self, fractions: dict[str, float]) -> dict[str, Any]:
        if not self._has("train"):
            raise ValueError(f"`{next(iter(fractions))}` is a fraction of `train`, which is not set. Set `train`.")
        whole = self._build(self.train, "train")
        if not fractions:
            return {"train": whole}
        if not isinstance(whole := adapted(whole), Dataset):
            raise ValueError("A fraction of an iterable dataset cannot be held out. Give `val` a dataset of its own.")
        units = None if self.split_by == "row" else whole.units(self.split_by)
        parts = hold_out(whole.layout, fractions, self.split_seed, units)
        how = (whole.identity, sorted(fractions.items()), self.split_seed, self.split_by)
        return {split: Subset(whole, chosen, digest(split, *how)) for split, chosen in parts.items()}

    def setup(self, stage: str | None = None) -> None:
        """Open the splits of this stage, or all, and report whatever their metadata shows to be wrong."""
        self._install_callback()
        splits = _SPLITS_OF_STAGE.get(getattr(stage, "value", stage) or "", SPLITS)
        splits = tuple(dict.fromkeys("train" if self._overfits(split) else split for split in splits))
        check_ranks_agree(self._running_trainer(), lambda: [self._check_split(split) for split in splits])
        described = "; ".join(describe_split(split, *each) for split in splits for each in self._split(split).items())
        if described and (self.trainer is None or self.trainer.is_global_zero):
            log.info("%s: %s", type(self).__name__, described)

    def _check_split(self, split: str) -> list[Any]:
        """Making the loaders checks the options against the data. Returns what all ranks must agree on."""
        feeds = [self._loader(split, name)._feed() for name in self._split(split)]
        return [(split, feed.seed, feed.data_identity(), feed.order_identity(None)) for feed in feeds]

    def _running_trainer(self) -> Trainer | None:
        running = self.trainer is not None and self.trainer.state.status == TrainerStatus.RUNNING
        return self.trainer if running else None

    def _fitting_trainer(self) -> Trainer | None:
        trainer = self._running_trainer()
        return trainer if trainer is not None and trainer.state.fn == TrainerFn.FITTING else None

    def _loader(self, split: str, name: str = "") -> ModuleLoader:
        source, trainer = "train" if self._overfits(split) else split, self._running_trainer()
        setting = self._settings.setdefault((split, name), Setting())
        if split == "train":
            self._choose_progress(setting)
        elif source == "train":
            training = self._settings.setdefault(("train", ""), Setting())
            setting.kept, setting.cache = training.kept, training.cache  # the same rows, one cache
        module = weakref.proxy(self)
        setting.shared = self._shared
        setting.training_data = (lambda: module._split("train")[""]) if self._has("train") else None
        if trainer is not None:
            setting.device, setting.ranks_on_node = trainer.strategy.root_device, trainer.num_devices
            setting.frozen = trainer.overfit_batches > 0  # type: ignore[attr-defined]
        loader = ModuleLoader(
            self._split(source)[name],
            training=source == "train",
            setting=setting,
            module=weakref.ref(self),
            **ranks_of(trainer),
            **self._shared_options(),
        )
        self._loaders.add(loader)
        return loader

    def _choose_progress(self, setting: Setting) -> None:
        trainer, progress = self._fitting_trainer(), setting.progress
        if trainer is not None and getattr(progress, "trainer", None) is not trainer:
            setting.progress, self._loaded_state = TrainerProgress(trainer), None
        elif trainer is None and isinstance(progress, TrainerProgress) and self._running_trainer() is None:
            setting.progress = Progress()
            setting.progress.resume(progress.now())
            setting.progress.begin()

    def _evaluation_loaders(self, split: str) -> Any:
        if self._overfits(split):
            return self._loader(split)
        if not self._has(split) and (split != "val" or self._fitting_trainer() is None) and self._running_trainer():
            raise ValueError(f"{type(self).__name__} has no `{split}` data. Set `{split}`.")
        loaders = {name: self._loader(split, name) for name in self._split(split)}
        return loaders.get("", loaders) if loaders else []

    def train_dataloader(self) -> Loader:
        if not self._has("train"):
            raise ValueError(f"{type(self).__name__} has no `train` data. Set `train`.")
        self._train_loader = loader = self._loader("train")
        if self._loaded_state is not None:
            loader.load_state_dict(self._loaded_state)
            self._loaded_state = None
        return loader

    def val_dataloader(self) -> Any:
        """A Loader, a dict of them for a mapping of names, or an empty list."""
        return self._evaluation_loaders("val")

    def test_dataloader(self) -> Any:
        return self._evaluation_loaders("test")

    def predict_dataloader(self) -> Any:
        return self._evaluation_loaders("predict")

    def state_dict(self) -> dict[str, Any]:
        if self._loaded_state is not None:
            return dict(self._loaded_state)
        if self._train_loader is None and "train" not in self._datasets:
            return {}
        return (self._loader("train") if self._train_loader is None else self._train_loader).state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Outside a Trainer, the next `train_dataloader()` goes on from here. In a fit, the callback sees to it."""
        self._install_callback()
        if self._running_trainer() is None:
            self._loaded_state = state_dict or None

    def _install_callback(self) -> None:
        trainer = self._fitting_trainer()
        if trainer is not None and not any(isinstance(callback, Resume) for callback in trainer.callbacks):  # type: ignore[attr-defined]
            trainer.callbacks.insert(0, Resume())  # type: ignore[attr-defined]

    def _resume_fit(self, checkpoint: dict[str, Any]) -> None:
        if self._has("train"):
            self._train_loader = loader = self._loader("train")
            progress = loader._setting.progress
            assert isinstance(progress, TrainerProgress)
            progress.restore(checkpoint, loader._feed(), self.strict_resume)

    def teardown(self, stage: str | None = None) -> None:
        """End all threads and close all files. What was learnt of the files is kept."""
        for loader in list(self._loaders):
            loader.close()
        for setting in self._settings.values():
            setting.kept.clear()
            setting.cache.drop()
        for datasets in self._datasets.values():
            for dataset in datasets.values():
                if isinstance(dataset, Dataset):
                    dataset.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    @property
    def trainer(self) -> Trainer | None:
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        # Lightning warns of a `val_dataloader` that is empty or unused, so a fit without `val` sees none.
        self._trainer = trainer
        self.__dict__.pop("val_dataloader", None)
        fitting = trainer is not None and trainer.state.fn == TrainerFn.FITTING
        ours = type(self).val_dataloader is DataModule.val_dataloader
        if fitting and ours and not (self._has("val") or self.overfit):
            self.__dict__["val_dataloader"] = functools.partial(LightningDataModule.val_dataloader, self)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_loaders": None, "_train_loader": None}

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
