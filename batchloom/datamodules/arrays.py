"""DataModules over arrays in HDF5, NPZ and NPY files."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from batchloom.datamodules.base import DataModule
from batchloom.datasets.arrays import ArrayDataset, HDF5Dataset, NPZDataset, check_array_options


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

    def __post_init__(self) -> None:
        super().__post_init__()
        check_array_options(**self._shape_options())

    def _shape_options(self) -> dict[str, Any]:
        names = ("row_axis", "ragged", "window", "stride", "window_axis", "window_pad")
        return {name: getattr(self, name) for name in names}

    def _build(self, source: Any, split: str) -> ArrayDataset:
        dataset = self._dataset_class(source, self.fields, split=split, **self._shape_options())
        if self.balance is not None and split == "train":
            dataset._balance(self.balance)
        return dataset


class HDF5DataModule(ArrayDataModule):
    __doc__ = ArrayDataModule.__doc__
    _dataset_class = HDF5Dataset


class NPZDataModule(ArrayDataModule):
    __doc__ = ArrayDataModule.__doc__
    _dataset_class = NPZDataset
