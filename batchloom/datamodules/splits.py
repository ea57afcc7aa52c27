"""From the arguments `train`, `val`, `test` and `predict` of a DataModule to open datasets.

A split is given a source, a mapping of names to sources, or a fraction of `train`. It is opened on first use, and
opened again when anything that it was built from has changed.
"""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from batchloom.config_values import relative_to
from batchloom.datamodules.open_splits import OpenSplits
from batchloom.datamodules.overlap import check_disjoint
from batchloom.datamodules.ranks import is_fitting
from batchloom.datasets.base import Dataset
from batchloom.datasets.fractions import check_split_by, divide
from batchloom.datasets.provenance import files_of
from batchloom.datasets.sources import is_source_mapping
from batchloom.datasets.wrappers import Subset
from batchloom.errors import DataError, check_integer, listed
from batchloom.loading.adapters import adapted
from batchloom.loading.open_data import OpenData
from batchloom.loading.options import OPTION_NAMES, Options
from batchloom.loading.snapshot import Spec, dataset_spec
from batchloom.released import using_old_defaults
from batchloom.sampling.hashing import digest
from batchloom.storage.settings import using_storage
from batchloom.storage.urls import is_url

SPLITS = ("train", "val", "test", "predict")
UNNAMED = ""  # the name of a split's dataset, unless the split was given a mapping of names


class SplitsMixin(Options):
    """The half of `DataModule` that opens datasets. The other half makes loaders and talks to Lightning.

    A subclass of `DataModule` overrides `_build`, and `_check_data_options` if it has arguments of its own.
    """

    # Arguments and attributes of `DataModule`.
    train: Any
    split_seed: int
    split_by: str | dict[str, str]
    storage_options: dict[str, Any] | None
    cache_dir: str | None
    cache_limit: int | str | None
    cache_decoded: bool
    trainer: Any
    _launch_folder: str
    _open_splits: OpenSplits
    _old_defaults = False  # whether it has loaded a checkpoint from before some defaults changed

    def _build(self, source: Any, split: str) -> Any:
        """Make the dataset for one source of a split. By default, the source is a dataset already."""
        return source

    def _check_data_options(self) -> None:
        """Raise `ValueError` for a bad argument. This opens no file."""
        check_integer("split_seed", self.split_seed, least=0)
        check_split_by(self.split_by)
        self._fractions()
        with self._opening_files():  # entering it checks the options of storage
            pass

    def _files_named(self, source: Any, split: str) -> list[str] | None:
        """The paths that a source names, which are cheaper to find than its dataset. None if they are not known."""
        return None

    def _training_fields(self) -> dict[str, Any]:
        """What other splits take from `train`, as plain values. Empty if there is nothing, or it is not known."""
        return {}

    def _holds_dataset(self, name: str) -> bool:
        """Whether this argument is itself a dataset, so that a list there holds samples and not paths."""
        return name in SPLITS and type(self)._build is SplitsMixin._build

    # What the splits were given

    def _has(self, split: str) -> bool:
        """Whether the split has data. None and a fraction of 0 mean that it has not."""
        value = getattr(self, split)
        if isinstance(value, int | float):
            return value != 0
        return value is not None

    def _fractions(self) -> dict[str, float]:
        """The splits that are held out of `train`, with the fraction that each takes."""
        fractions = {}
        for split in SPLITS:
            value = getattr(self, split)
            if not isinstance(value, int | float):
                continue
            if split in ("train", "predict") or isinstance(value, bool) or not 0 <= value < 1:
                raise ValueError(f"{split}={value!r} is not valid. `val` and `test` can be fractions below 1.")
            if value > 0:
                fractions[split] = float(value)

        if sum(fractions.values()) >= 1:
            raise ValueError("The fractions `val` and `test` leave nothing to train on. Lower them.")
        return fractions

    def _has_own_source(self, split: str) -> bool:
        """Whether the split has data that is not a fraction of `train`."""
        return self._has(split) and split not in self._fractions()

    def _named_sources(self, split: str) -> dict[str, Any]:
        value = getattr(self, split)
        if split != "train" and isinstance(value, Mapping) and not is_source_mapping(value):
            return {str(name): source for name, source in value.items()}
        return {UNNAMED: value}

    def _overfits(self, split: str) -> bool:
        """Whether the option `overfit` makes this split repeat the training batches."""
        return bool(self.overfit) and split in ("val", "test")

    def _split_to_read(self, split: str) -> str:
        """The split whose data the loaders of `split` read."""
        return "train" if self._overfits(split) else split

    # When a split must be opened again

    def _dependencies_of(self, split: str) -> tuple[str, ...]:
        """The splits whose sources the datasets of this split are built from."""
        return ("train",) if split in self._fractions() else (split,)

    def _data_options(self) -> dict[str, Any]:
        """The arguments that datasets are built from, apart from the sources."""
        names = [field.name for field in fields(self) if field.name not in (*OPTION_NAMES, *SPLITS)]
        return self._arguments(*names)

    def _arguments(self, *names: str) -> dict[str, Any]:
        """The current values of these arguments, by name."""
        return {name: getattr(self, name) for name in names}

    def _spec_of(self, split: str) -> Spec:
        """All that the split is built from. Its datasets are kept for as long as this stays the same."""
        sources = {dependency: self._spec_of_sources(dependency) for dependency in self._dependencies_of(split)}
        fractions = self._fractions() if self._is_part_of_train(split) else None
        return self._data_options() | sources | {"fractions": fractions}

    def _spec_of_sources(self, split: str) -> Spec:
        sources = self._named_sources(split) if self._has(split) else {}
        if self._holds_dataset(split):
            return {name: dataset_spec(source) for name, source in sources.items()}
        return sources

    def _is_part_of_train(self, split: str) -> bool:
        """Whether the split's samples come from dividing the source `train`."""
        return split == "train" or split in self._fractions()

    def _invalidate(self, split: str) -> None:
        """Have the split, and those that are built from it, opened again when they are next used."""
        for other in SPLITS:
            if other in self._open_splits and split in self._dependencies_of(other):
                self._open_splits.invalidate(other)

    def _invalidate_all(self) -> None:
        self._open_splits.invalidate_all()

    def _refresh_training_files(self, reopen: bool) -> None:
        """Make a new fit see the files as they now are. `reopen` opens them again even if none has changed."""
        if reopen or self._open_splits.files_changed("train"):
            self._invalidate_all()
        self._open_splits.forget_divided_files()
        self._open_splits.remember_divided_files(self._datasets_of("train").get(UNNAMED))

    def _refresh_evaluation_files(self, split: str) -> None:
        """Make a split with files of its own see them as they now are."""
        if not self._is_part_of_train(split) and self._open_splits.files_changed(split):
            self._invalidate(split)

    # Opening

    def _datasets_of(self, split: str) -> dict[str, Any]:
        """The datasets of a split by name."""
        return {name: data.original for name, data in self._open_split(split).items()}

    def _data_of(self, split: str, name: str = UNNAMED) -> OpenData:
        """The data that the loader with this split and name reads."""
        data_by_name = self._open_split(self._split_to_read(split))
        if name not in data_by_name:
            names = [other for other in data_by_name if other != UNNAMED]
            raise ValueError(
                f"This loader's data is no longer in `{split}`, which now has {listed(names)} by name. "
                f"Call {split}_dataloader() again."
            )
        return data_by_name[name]

    def _open_split(self, split: str) -> dict[str, OpenData]:
        """The data of a split by name. It is built now unless it is open and up to date."""
        if not self._has(split):
            return {}

        if not self._open_splits.is_current(split, self._spec_of(split)):
            self._check_data_options()
            if self._is_part_of_train(split):
                self._build_train_and_fractions()
            else:
                self._build_from_own_sources(split)
            try:
                self._check_disjoint("train" if self._is_part_of_train(split) else split)
            except DataError:
                self._invalidate("train" if self._is_part_of_train(split) else split)  # so that it fails again
                raise
        return self._open_splits[split]

    @property
    def _unit_field(self) -> str | None:
        return self.split_by["field"] if isinstance(self.split_by, Mapping) and not self._old_defaults else None

    def _check_disjoint(self, split: str) -> None:
        """Refuse a split that has just been opened from its own source, if it shares rows with another such split."""
        if split == "predict" or self._old_defaults:
            return
        datasets = [data.original for data in self._open_splits[split].values()]
        for other_split in ("train", "val", "test"):
            if other_split == split or not self._has_own_source(other_split):
                continue
            for other in self._datasets_to_compare(other_split, datasets):
                for dataset in datasets:
                    with self._opening_files():
                        check_disjoint(split, dataset, other_split, other, self._unit_field)

    def _datasets_to_compare(self, split: str, datasets: list[Any]) -> Iterator[Any]:
        """The datasets of a split that may share rows with these. One that is not open is opened only if it must be."""
        if self._open_splits.is_current(split, self._spec_of(split)):
            yield from (data.original for data in self._open_splits[split].values())
            return

        files = [file.path for dataset in datasets for file in files_of(dataset)]
        for source in self._named_sources(split).values():
            try:
                with self._opening_files(), warnings.catch_warnings(action="ignore"):
                    other = self._build(source, split) if self._may_share_rows(source, split, files) else None
            except (DataError, ValueError):  # its files may not exist yet, and its own stage reports any fault
                continue
            if other is not None:
                yield other

    def _may_share_rows(self, source: Any, split: str, files: list[str]) -> bool:
        if self._holds_dataset(split) or self._unit_field is not None:
            return True
        if "://" in str(source) and not any(map(is_url, files)):  # listing it may need credentials
            return False
        named = self._files_named(source, split)
        if named is None:
            return not is_fitting(self.trainer) or split == "train"
        return not set(map(os.path.realpath, named)).isdisjoint(map(os.path.realpath, files))

    @contextlib.contextmanager
    def _opening_files(self) -> Iterator[None]:
        """Any dataset that is made in this block gets the module's folder and storage options."""
        storage = using_storage(self.storage_options, self.cache_dir, self.cache_limit, self.cache_decoded)
        with relative_to(self._launch_folder), storage, using_old_defaults(self._old_defaults):
            yield

    def _build_from_own_sources(self, split: str) -> None:
        with self._opening_files():
            datasets = {name: self._build(source, split) for name, source in self._named_sources(split).items()}
            self._open_splits.put(split, self._spec_of(split), datasets)

    def _build_train_and_fractions(self) -> None:
        with self._opening_files():
            dataset_by_split = self._divide_train(self._fractions())
        for split, dataset in dataset_by_split.items():
            self._open_splits.put(split, self._spec_of(split), {UNNAMED: dataset})

        if is_fitting(self.trainer):
            self._open_splits.forget_divided_files()
        self._open_splits.remember_divided_files(dataset_by_split["train"])

    def _divide_train(self, fractions: dict[str, float]) -> dict[str, Any]:
        """Build the source `train`, and divide its samples between training and the splits in `fractions`."""
        if not self._has("train"):
            first_split = next(iter(fractions))
            raise ValueError(f"`{first_split}` is a fraction of `train`, which is not set. Set `train`.")

        whole = self._build(self.train, "train")
        if not fractions:
            return {"train": whole}

        has_patches = isinstance(whole, Dataset) and whole.patches is not None
        if not has_patches:  # with patches, `divide` needs the dataset itself, so each part is adapted afterwards
            whole = adapted(whole)
        if not isinstance(whole, Dataset):
            raise ValueError("A fraction of an iterable dataset cannot be held out. Give `val` a dataset of its own.")

        division = (whole.identity, sorted(fractions.items()), self.split_seed, self.split_by)
        subsets = {}
        for split, (dataset, samples) in divide(whole, fractions, self.split_seed, self.split_by).items():
            subsets[split] = Subset(adapted(dataset), samples, digest(split, *division))
        return subsets
