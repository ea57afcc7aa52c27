"""DataModules over arrays in HDF5, NPZ and NPY files."""

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from batchloom.config_values import plain
from batchloom.datamodules.base import SPLITS, DataModule
from batchloom.datamodules.targets import without_absent_fields
from batchloom.datasets.arrays import ArrayDataset, HDF5Dataset, NPZDataset, check_array_options
from batchloom.datasets.arrays.field_specs import names_steps, parse_specs
from batchloom.datasets.patches import PatchOptions, checked_patch
from batchloom.errors import DataError, check_choice, listed


@dataclass(kw_only=True, eq=False, repr=False)
class ArrayDataModule(DataModule):
    """Each split is a source: a path, folder, glob, list file, list, or mapping with `path` or `join`.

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
        decode: Whether to apply netCDF's packing, fill values and time units. Left out, it warns where there are any.
        patch: Cuts each sample into boxes of this shape over its last axes, and adds `patch_origin`.
        patch_stride: From one patch to the next along each axis. By default, `patch`.
        eval_patch_stride: The same in evaluation. By default, `patch_stride`.
        patch_jitter: In training, move each patch by up to half a stride each way.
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
    patch: list[int] | None = None
    patch_stride: list[int] | int | None = None
    eval_patch_stride: list[int] | int | None = None
    patch_jitter: bool = False

    _dataset_class: ClassVar[type[ArrayDataset]]
    _shares_categories = False  # whether a split with files of its own has taken the codes of training
    _warned_of_decode = False
    _saved_training_fields = None  # from a checkpoint, which stands in for the training files

    @property
    def categories(self) -> dict[str, list[Any]]:
        """For each field of categoricals or enums in `train`, the names that its codes index in every split."""
        return getattr(self._split("train").get(""), "categories", {})

    def _check_data_options(self) -> None:
        super()._check_data_options()
        described = [plain(getattr(self, name)) for name in ("fields", *SPLITS)]
        check_array_options(**self._shape_options(), has_steps=names_steps(*described))
        parse_specs(described[0], "train")
        checked_patch(plain(self.patch), plain(self.patch_stride), self.patch_jitter)
        self._evaluation_patch()
        check_choice("decode", self.decode, (None, True, False))

    def _splits_behind(self, split: str) -> tuple[str, ...]:
        own = super()._splits_behind(split)
        return (*own, "train") if self.ragged or self._shares_categories else own  # see `_build`

    def _shape_options(self) -> dict[str, Any]:
        names = ("row_axis", "ragged", "window", "stride", "window_axis", "window_pad")
        return {name: getattr(self, name) for name in names}

    def _evaluation_patch(self) -> PatchOptions | None:
        stride = self.patch_stride if self.eval_patch_stride is None else self.eval_patch_stride
        return checked_patch(plain(self.patch), plain(stride), False, "eval_patch_stride")

    def _patch_options(self, split: str) -> dict[str, Any]:
        evaluation = self._evaluation_patch()
        if evaluation is None:
            return {}
        if split != "train":
            return {"patch": evaluation.shape, "patch_stride": evaluation.stride}
        return {"patch": self.patch, "patch_stride": self.patch_stride, "patch_jitter": self.patch_jitter}

    def _build(self, source: Any, split: str) -> ArrayDataset:
        # A small split may hold one shape by chance, and its batches must still have the keys of training.
        like_train = self._training_fields().get("ragged", []) if self.ragged and split != "train" else []
        decode = False if self.decode is None and self._warned_of_decode else self.decode

        def build(fields: Any) -> ArrayDataset:
            options = self._shape_options() | self._patch_options(split)
            return self._dataset_class(source, fields, split=split, ragged_fields=like_train, decode=decode, **options)

        if split == "predict":
            dataset, absent = without_absent_fields(build, plain(self.fields))
            if absent:
                rank = 0 if self.trainer is None else self.trainer.global_rank
                self._once_logger.info(rank, f"`predict` has no {listed(absent)}, so its batches come without.")
        else:
            dataset = build(self.fields)
        dataset._evaluation_patch = self._evaluation_patch()
        if any(array.meaning.unapplied for field in dataset._fields() for array in field.arrays):
            self._warned_of_decode = True
        if dataset.categories and split != "train":
            self._shares_categories = True
            known = self._training_fields()
            if known:
                dataset._continue_categories(known["categories"])
            elif self._has("train"):
                warnings.warn(
                    f"`train` cannot be opened, so the codes of {listed(dataset.categories)} in `{split}` follow its "
                    "own files, and may differ from those in training. Compare its dataset's `categories`.",
                    stacklevel=2,
                )
        if self.balance is not None and split == "train":
            dataset._balance(self.balance)
        return dataset

    def _training_fields(self) -> dict[str, Any]:
        """What other splits take over from `train`, as plain values. Empty if that is not known."""
        if self._saved_training_fields:
            return self._saved_training_fields
        train = self._train_if_there()
        return {} if train is None else {"ragged": train._ragged_keys(), "categories": plain(train.categories)}

    def _train_if_there(self) -> ArrayDataset | None:
        try:
            train = self._split("train").get("")
        except DataError:  # evaluating does not need the training files; fitting reports them itself
            return None
        train = getattr(train, "dataset", train)
        return train if isinstance(train, ArrayDataset) else None


class HDF5DataModule(ArrayDataModule):
    __doc__ = ArrayDataModule.__doc__
    _dataset_class = HDF5Dataset


class NPZDataModule(ArrayDataModule):
    __doc__ = ArrayDataModule.__doc__
    _dataset_class = NPZDataset
