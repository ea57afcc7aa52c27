"""DataModules over named arrays, in any format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from batchloom.config_values import plain
from batchloom.datamodules.base import DataModule
from batchloom.datamodules.splits import SPLITS, UNNAMED
from batchloom.datamodules.targets import build_without_absent_fields
from batchloom.datasets.arrays import ArrayDataset, HDF5Dataset, NPZDataset, check_array_options
from batchloom.datasets.arrays.episodes import SplitRole
from batchloom.datasets.arrays.field_specs import parse_specs, uses_steps
from batchloom.datasets.patches import PatchOptions, checked_patch
from batchloom.datasets.sources import parse_source, with_arrays_as
from batchloom.errors import DataError, check_choice, listed
from batchloom.formats.dtypes import element_of
from batchloom.formats.objects import NamedArrays, portable
from batchloom.loading.snapshot import ByIdentity, Spec


def _keys_of_even_lists(dataset: ArrayDataset) -> list[str]:
    """Those whose lists may have one length only by chance."""
    return [key for key, field in dataset._main_fields.items() if hasattr(field.arrays.forms[0], "as_variable")]


class _SameArray(ByIdentity):
    def __reduce__(self) -> tuple[Any, ...]:
        return _SameArray, (portable(self.value),)


@dataclass(kw_only=True, eq=False, repr=False)
class ArrayDataModule(DataModule):
    """Serves named arrays to Lightning, read in place. Each file's format is told from its content.

    Each of `train`, `val`, `test` and `predict` is a source: a path, folder, glob, list file, list, or mapping with
    `path`, `join` or `arrays`. It also takes the arguments of `DataModule`, and the options that all DataModules share
    with `Loader`.

    Args:
        fields: Array paths, or a mapping of batch key to path, list of paths or options such as `steps` and
            `select`. By default, every top-level array.
        row_axis: The axis of the samples. None makes each file or match of `*` one sample.
        ragged: "pad" or "list" allows samples that differ in shape.
        balance: The batch key of a label whose classes are drawn equally often in training.
        window: Makes a sample of this many consecutive steps.
        stride: Steps from the start of one window to the next.
        window_axis: The stored axis of the steps.
        window_pad: "edge" starts a window at every stride, repeats the last step, and adds `window_mask`.
        decode: False leaves netCDF's packing, fill values and time units unapplied.
        align: False reads files as stored, without comparing their coordinates, dimensions, times, genes and names.
        patch: Cuts each sample into boxes of this shape over its last axes, and adds `patch_origin`.
        patch_stride: The distance from one patch to the next along each axis. By default, `patch`.
        eval_patch_stride: Replaces `patch_stride` in evaluation. By default that, but at most `patch`.
        patch_jitter: In training, move each patch by up to half a stride each way.

    Example:
        >>> from batchloom import ArrayDataModule
        >>> from batchloom.demos import digits
        >>> data = ArrayDataModule(digits.path(), val=0.1, fields=["x", "y"], batch_size=64)
        >>> next(iter(data.train_dataloader()))["x"].shape
        torch.Size([64, 8, 8])
    """

    fields: list[str] | dict[str, Any] | None = None
    row_axis: int | None = 0
    ragged: Literal["pad", "list"] | None = None
    balance: str | None = None
    window: int | None = None
    stride: int = 1
    window_axis: int = 0
    window_pad: Literal["edge"] | None = None
    decode: bool | None = None
    align: bool = True
    patch: list[int] | None = None
    patch_stride: list[int] | int | None = None
    eval_patch_stride: list[int] | int | None = None
    patch_jitter: bool = False

    _dataset_class: ClassVar[type[ArrayDataset]] = ArrayDataset
    _follows_training = False  # whether a split with files of its own has taken codes or coordinates from `train`

    @property
    def categories(self) -> dict[str, list[Any]]:
        """For each field of categoricals or enums in `train`, the names that its codes index in every split."""
        train = self._datasets_of("train").get(UNNAMED)
        return getattr(train, "categories", {})

    def _check_data_options(self) -> None:
        super()._check_data_options()
        fields = plain(self.fields)
        sources = [plain(getattr(self, split)) for split in SPLITS]
        check_array_options(**self._shape_options(), has_steps=uses_steps(fields, *sources))
        parse_specs(fields, "train")
        checked_patch(plain(self.patch), plain(self.patch_stride), self.patch_jitter)
        self._evaluation_patch()
        check_choice("decode", self.decode, (None, True, False))
        check_choice("align", self.align, (True, False))

    def _dependencies_of(self, split: str) -> tuple[str, ...]:
        dependencies = super()._dependencies_of(split)
        if self.ragged or self._follows_training:  # then `_build` uses `_training_fields`
            return tuple(dict.fromkeys((*dependencies, "train")))
        return dependencies

    def _shape_options(self) -> dict[str, Any]:
        return self._arguments("row_axis", "ragged", "window", "stride", "window_axis", "window_pad")

    def _evaluation_patch(self, predicts: bool = False) -> PatchOptions | None:
        stride = self.patch_stride if self.eval_patch_stride is None else self.eval_patch_stride
        patch = checked_patch(plain(self.patch), plain(stride), False, "eval_patch_stride")
        if patch is None or self.eval_patch_stride is not None or (self._old_defaults and not predicts):
            return patch
        return replace(patch, stride=tuple(map(min, patch.stride, patch.shape)))  # so that no element is left out

    def _patch_options(self, split: str) -> dict[str, Any]:
        evaluation_patch = self._evaluation_patch(predicts=split == "predict")
        if evaluation_patch is None:
            return {}
        if split == "train":
            return self._arguments("patch", "patch_stride", "patch_jitter")
        return {"patch": evaluation_patch.shape, "patch_stride": evaluation_patch.stride}

    def _files_named(self, source: Any, split: str) -> list[str] | None:
        leaves = parse_source(source, split).leaves()
        named = [file for leaf in leaves for files in (leaf.files, *leaf.join.values()) for file in files]
        return None if any(isinstance(file, NamedArrays) for file in named) else named

    def _spec_of_sources(self, split: str) -> Spec:
        """Users' arrays may be huge, so they are compared by identity."""
        return with_arrays_as(_SameArray, super()._spec_of_sources(split))

    def __getstate__(self) -> dict[str, Any]:
        sources = {split: with_arrays_as(portable, getattr(self, split)) for split in SPLITS}
        return super().__getstate__() | sources

    def _build(self, source: Any, split: str) -> ArrayDataset:
        dataset = self._open_dataset(source, split, labels={})
        if split != "train" and (dataset._labels or dataset.categories or _keys_of_even_lists(dataset)):
            dataset = self._like_training(dataset, source, split)
        dataset._evaluation_patch = self._evaluation_patch()  # for the fractions that are held out of it
        if self.balance is not None and split == "train":
            dataset._balance(self.balance)
        return dataset

    def _open_dataset(self, source: Any, split: str, labels: dict[str, Any], lists: Sequence[str] = ()) -> ArrayDataset:
        # A small split may hold one shape by chance, and its batches must still have the keys of training.
        ragged_fields = list(lists)
        if self.ragged and split != "train":
            ragged_fields += self._training_fields().get("ragged", [])
        shape_options = self._shape_options()
        if lists and not self.ragged:
            shape_options["ragged"] = "pad"

        def build(fields: Any) -> ArrayDataset:
            return self._dataset_class(
                source,
                fields,
                split=split,
                ragged_fields=ragged_fields,
                decode=self.decode,
                align=self.align and not (self._old_defaults and split != "predict"),
                role=SplitRole(self._unit_field, labels, predicts=split == "predict"),
                **shape_options,
                **self._patch_options(split),
            )

        if split != "predict":
            return build(self.fields)

        dataset, absent_keys = build_without_absent_fields(build, plain(self.fields))
        if absent_keys:
            rank = 0 if self.trainer is None else self.trainer.global_rank
            self._once_logger.info(rank, f"`predict` has no {listed(absent_keys)}, so its batches come without.")
        return dataset

    def _like_training(self, dataset: ArrayDataset, source: Any, split: str) -> ArrayDataset:
        """An evaluation dataset whose coordinates, genes, codes and lists are as they are in training."""
        self._follows_training = True
        training_fields = self._training_fields()
        labels = training_fields.get("labels", {})
        lists = [key for key in _keys_of_even_lists(dataset) if key in training_fields.get("variable", ())]
        if lists or any(labels.get(name, own) != own for name, own in dataset._labels.items()):
            dataset = self._open_dataset(source, split, labels, lists)

        if training_fields:
            dataset._continue_categories(training_fields["categories"])
        elif dataset.categories and self._has("train"):
            raise DataError(
                f"`train` cannot be opened, so the codes that {listed(dataset.categories)} had in training are not "
                f"known for `{split}`. Restore its files, give a checkpoint, or set train=None for codes of its own."
            )
        return dataset

    def _training_fields(self) -> dict[str, Any]:
        saved = self._saved_training_fields()
        if saved:
            return saved

        train = self._training_dataset()
        if train is None:
            return {}
        return {
            "ragged": train._ragged_keys(),
            "variable": [key for key, field in train._main_fields.items() if element_of(field.dtype) is not None],
            "categories": plain(train.categories),
            "labels": train._labels,
        }

    def _training_dataset(self) -> ArrayDataset | None:
        """The whole of `train`, before fractions are held out. None if it is not set or cannot be opened."""
        try:
            train = self._datasets_of("train").get(UNNAMED)
        except DataError:  # an evaluation does not need the training files, and a fit reports the error itself
            return None

        whole = getattr(train, "dataset", train)  # a Subset's
        return whole if isinstance(whole, ArrayDataset) else None


@dataclass(kw_only=True, eq=False, repr=False)
class HDF5DataModule(ArrayDataModule):
    """Serves the arrays of HDF5 files to Lightning, read in place.

    It takes the arguments of `ArrayDataModule`, and reads the same sources.

    Example:
        >>> from batchloom import HDF5DataModule
        >>> from batchloom.demos import digits
        >>> data = HDF5DataModule(digits.path(), val=0.1, fields=["x", "y"], batch_size=64)
        >>> batch = next(iter(data.train_dataloader()))
        >>> batch["x"].shape, batch["y"].shape
        (torch.Size([64, 8, 8]), torch.Size([64]))
    """

    _dataset_class = HDF5Dataset


@dataclass(kw_only=True, eq=False, repr=False)
class NPZDataModule(ArrayDataModule):
    """Serves the arrays of NPZ and NPY files to Lightning, read in place.

    It takes the arguments of `ArrayDataModule`, and reads the same sources.

    Example:
        >>> import numpy as np
        >>> from batchloom import NPZDataModule
        >>> np.savez("series.npz", x=np.arange(5))
        >>> data = NPZDataModule(test="series.npz", window=3)
        >>> [batch["x"].tolist() for batch in data.test_dataloader()]
        [[[0, 1, 2], [1, 2, 3], [2, 3, 4]]]
    """

    _dataset_class = NPZDataset
