"""DataModules over arrays in HDF5, NPZ and NPY files."""

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from batchloom.config_values import plain
from batchloom.datamodules.base import DataModule
from batchloom.datamodules.splits import SPLITS, UNNAMED
from batchloom.datamodules.targets import build_without_absent_fields
from batchloom.datasets.arrays import ArrayDataset, HDF5Dataset, NPZDataset, check_array_options
from batchloom.datasets.arrays.field_specs import parse_specs, uses_steps
from batchloom.datasets.patches import PatchOptions, checked_patch
from batchloom.errors import DataError, check_choice, listed

# The middle of the docstrings of the classes below. LightningCLI takes its help from them.
_ARGUMENTS_DOC = """
    Each of `train`, `val`, `test` and `predict` is a source: a path, folder, glob, list file, list, or mapping with
    `path` or `join`. It also takes the arguments of `DataModule`, and the options that all DataModules share with
    `Loader`.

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
        patch_stride: The distance from one patch to the next along each axis. By default, `patch`.
        eval_patch_stride: Replaces `patch_stride` in evaluation.
        patch_jitter: In training, move each patch by up to half a stride each way.
"""


@dataclass(kw_only=True, eq=False, repr=False)
class ArrayDataModule(DataModule):
    __doc__ = f"""What `HDF5DataModule` and `NPZDataModule` share, which is everything but the class of their datasets.
    {_ARGUMENTS_DOC}"""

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
    _shares_categories = False  # whether a split with files of its own has taken its category codes from `train`
    _warned_of_decode = False
    _saved_training_fields = None  # `_training_fields` from a checkpoint, which stands in for the training files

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

    def _dependencies_of(self, split: str) -> tuple[str, ...]:
        dependencies = super()._dependencies_of(split)
        if self.ragged or self._shares_categories:  # then `_build` uses `_training_fields`
            return (*dependencies, "train")
        return dependencies

    def _shape_options(self) -> dict[str, Any]:
        return self._arguments("row_axis", "ragged", "window", "stride", "window_axis", "window_pad")

    def _evaluation_patch(self) -> PatchOptions | None:
        stride = self.patch_stride if self.eval_patch_stride is None else self.eval_patch_stride
        return checked_patch(plain(self.patch), plain(stride), False, "eval_patch_stride")

    def _patch_options(self, split: str) -> dict[str, Any]:
        evaluation_patch = self._evaluation_patch()
        if evaluation_patch is None:
            return {}
        if split == "train":
            return self._arguments("patch", "patch_stride", "patch_jitter")
        return {"patch": evaluation_patch.shape, "patch_stride": evaluation_patch.stride}

    def _build(self, source: Any, split: str) -> ArrayDataset:
        dataset = self._open_dataset(source, split)
        dataset._evaluation_patch = self._evaluation_patch()  # for the fractions that are held out of it
        if _has_unapplied_decoding(dataset):
            self._warned_of_decode = True  # the dataset has just warned

        if dataset.categories and split != "train":
            self._use_training_categories(dataset, split)
        if self.balance is not None and split == "train":
            dataset._balance(self.balance)
        return dataset

    def _open_dataset(self, source: Any, split: str) -> ArrayDataset:
        # A small split may hold one shape by chance, and its batches must still have the keys of training.
        ragged_fields = []
        if self.ragged and split != "train":
            ragged_fields = self._training_fields().get("ragged", [])

        # False reads the same values as None, without repeating the warning for each split.
        decode = self.decode
        if decode is None and self._warned_of_decode:
            decode = False

        def build(fields: Any) -> ArrayDataset:
            return self._dataset_class(
                source,
                fields,
                split=split,
                ragged_fields=ragged_fields,
                decode=decode,
                **self._shape_options(),
                **self._patch_options(split),
            )

        if split != "predict":
            return build(self.fields)

        dataset, absent_keys = build_without_absent_fields(build, plain(self.fields))
        if absent_keys:
            rank = 0 if self.trainer is None else self.trainer.global_rank
            self._once_logger.info(rank, f"`predict` has no {listed(absent_keys)}, so its batches come without.")
        return dataset

    def _use_training_categories(self, dataset: ArrayDataset, split: str) -> None:
        """Give each category of an evaluation dataset the code that it has in training."""
        self._shares_categories = True
        training_fields = self._training_fields()
        if training_fields:
            dataset._continue_categories(training_fields["categories"])
        elif self._has("train"):
            warnings.warn(
                f"`train` cannot be opened, so the codes of {listed(dataset.categories)} in `{split}` follow its "
                "own files, and may differ from those in training. Compare its dataset's `categories`.",
                stacklevel=2,
            )

    def _training_fields(self) -> dict[str, Any]:
        """What other splits take from `train`: its ragged keys and its categories. Empty if they are not known.

        `train.py` saves this in its checkpoints, so it holds only plain values.
        """
        if self._saved_training_fields:
            return self._saved_training_fields

        train = self._training_dataset()
        if train is None:
            return {}
        return {"ragged": train._ragged_keys(), "categories": plain(train.categories)}

    def _training_dataset(self) -> ArrayDataset | None:
        """The whole of `train`, before fractions are held out. None if it is not set or cannot be opened."""
        try:
            train = self._datasets_of("train").get(UNNAMED)
        except DataError:  # an evaluation does not need the training files, and a fit reports the error itself
            return None

        whole = getattr(train, "dataset", train)  # a Subset's
        return whole if isinstance(whole, ArrayDataset) else None


def _has_unapplied_decoding(dataset: ArrayDataset) -> bool:
    """Whether any array has netCDF attributes, such as a scale factor, that were not applied to its values."""
    return any(array.meaning.unapplied for field in dataset._fields() for array in field.arrays)


class HDF5DataModule(ArrayDataModule):
    __doc__ = f"""Serves the arrays of HDF5 files to Lightning, read in place.
    {_ARGUMENTS_DOC}
    Example:
        >>> from batchloom import HDF5DataModule
        >>> from batchloom.demos import digits
        >>> data = HDF5DataModule(digits.path(), val=0.1, fields=["x", "y"], batch_size=64)
        >>> batch = next(iter(data.train_dataloader()))
        >>> batch["x"].shape, batch["y"].shape
        (torch.Size([64, 8, 8]), torch.Size([64]))
    """

    _dataset_class = HDF5Dataset


class NPZDataModule(ArrayDataModule):
    __doc__ = f"""Serves the arrays of NPZ and NPY files to Lightning, read in place.
    {_ARGUMENTS_DOC}
    Example:
        >>> import numpy as np
        >>> from batchloom import NPZDataModule
        >>> np.savez("series.npz", x=np.arange(5))
        >>> data = NPZDataModule(test="series.npz", window=3)
        >>> [batch["x"].tolist() for batch in data.test_dataloader()]
        [[[0, 1, 2], [1, 2, 3], [2, 3, 4]]]
    """

    _dataset_class = NPZDataset
