"""DataModules over arrays in HDF5, NPZ and NPY files."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from batchloom.datamodules.base import DataModule
from batchloom.datasets.arrays import ArrayDataset, HDF5Dataset, NPZDataset, check_array_options
from batchloom.errors import DataError


@dataclass(kw_only=True, eq=False, repr=False)
class ArrayDataModule(DataModule):
    """Each split is a source: a path, folder, glob, list file, list, or mapping with `path` or `join`.

    Args:
        fields: Array paths, or a mapping of batch key to path. By default, every top-level array.
        row_axis: The axis of the samples. None makes each file or match of `*` one sample.
        ragged: "pad" or "list" allows samples that differ in shape.
        balance: The batch key of a label whose classes are drawn equally often in training.
        window: Makes a sample of this many consecutive steps.
        stride: Steps from the start of one window to the next.
        window_axis: The stored axis of the steps.
        window_pad: "edge" starts a window at every stride, repeats the last step, and adds `window_mask`.
    """

    fields: list[str] | dict[str, str] | None = None
    row_axis: int | None = 0
    ragged: Literal["pad", "list"] | None = None
    balance: str | None = None
    window: int | None = None
    stride: int = 1
    window_axis: int = 0
    window_pad: Literal["edge"] | None = None

    _dataset_class: ClassVar[type[ArrayDataset]]

    def _check_data_options(self) -> None:
        super()._check_data_options()
        check_array_options(**self._shape_options())

    def _splits_behind(self, split: str) -> tuple[str, ...]:
        own = super()._splits_behind(split)
        return (*own, "train") if self.ragged else own  # see `_ragged_in_train`

    def _shape_options(self) -> dict[str, Any]:
        names = ("row_axis", "ragged", "window", "stride", "window_axis", "window_pad")
        return {name: getattr(self, name) for name in names}

    def _build(self, source: Any, split: str) -> ArrayDataset:
        like_train = self._ragged_in_train() if self.ragged and split != "train" else []
        dataset = self._dataset_class(
            source, self.fields, split=split, ragged_fields=like_train, **self._shape_options()
        )
        if self.balance is not None and split == "train":
            dataset._balance(self.balance)
        return dataset

    def _ragged_in_train(self) -> list[str]:
        """A small split may hold one shape by chance, and its batches must still have the keys of training."""
        try:
            train = self._split("train").get("")
        except DataError:  # evaluating does not need the training files; fitting reports them itself
            return []
        train = getattr(train, "dataset", train)
        return train._ragged_keys() if isinstance(train, ArrayDataset) else []


class HDF5DataModule(ArrayDataModule):
    __doc__ = ArrayDataModule.__doc__
    _dataset_class = HDF5Dataset


class NPZDataModule(ArrayDataModule):
    __doc__ = ArrayDataModule.__doc__
    _dataset_class = NPZDataset
