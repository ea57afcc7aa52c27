"""Describing the predictions: where each row or volume came from, and the names of the classes."""

from numbers import Real
from typing import Any

import h5py
import numpy as np
import torch

from batchloom.datasets.arrays import ArrayDataset
from batchloom.datasets.arrays.row_locator import Locations, NamedCodes
from batchloom.datasets.base import Dataset
from batchloom.datasets.wrappers import without_subsets
from batchloom.formats.conventions.predictions import DESCRIPTION
from batchloom.ranges import Ints, ints

SOURCE_GROUP = "source"

_CHUNK_ROWS = 2**12


def write_sources(group: h5py.Group, dataset: Dataset) -> None:
    """A dataset for each part of the samples' locations. Most rows repeat a name, so they are compressed."""
    for key, column in _locations(dataset, np.arange(len(dataset))).items():
        names, numbers = column if isinstance(column, NamedCodes) else (None, column)
        texts = None if names is None else np.array(list(map(_encoded, names)), bytes)
        dtype = np.int64 if texts is None else h5py.string_dtype(length=texts.itemsize)
        chunks = (min(_CHUNK_ROWS, len(numbers)),)
        stored = group.create_dataset(f"{SOURCE_GROUP}/{key}", numbers.shape, dtype, chunks=chunks, compression=1)
        stored.attrs[DESCRIPTION] = True
        for start in range(0, len(numbers), 16 * _CHUNK_ROWS):
            rows = slice(start, start + 16 * _CHUNK_ROWS)
            stored[rows] = numbers[rows] if texts is None else texts[numbers[rows]].view(dtype)


def write_classes(file: h5py.File, model: Any) -> None:
    """A classifier's name or label for each of its outputs. A user's model may mean anything by these attributes."""
    for attribute in ("class_names", "classes"):
        classes = getattr(model, attribute, None)
        if isinstance(classes, np.ndarray | torch.Tensor):
            classes = classes.tolist()
        is_list = isinstance(classes, list | tuple) and all(isinstance(name, str | Real) for name in classes)
        if is_list and classes and "classes" not in file:
            values = np.array(classes)
            if values.dtype.kind not in "biuf":
                values = np.array(list(map(_encoded, classes)), h5py.string_dtype())
            file.create_dataset("classes", data=values).attrs[DESCRIPTION] = True


def source_attributes(dataset: Dataset, sample: int) -> dict[str, Any]:
    """The location of one sample, as attributes."""
    try:
        location = dataset.locate(int(dataset.index_of(ints([sample]))[0]))
    except TypeError:
        return {}
    parts = {**location._asdict(), **getattr(location, "__dict__", {})}
    return {f"{SOURCE_GROUP}/{key}": _as_attribute(value) for key, value in parts.items()}


def _as_attribute(value: int | str | None) -> Any:
    return value if isinstance(value, int) else np.array(_encoded(value or ""), h5py.string_dtype())


def _locations(dataset: Dataset, samples: Ints) -> Locations:
    """Empty if the dataset does not know them."""
    whole = without_subsets(dataset)
    indices = dataset.index_of(samples)
    if isinstance(whole, ArrayDataset) and type(whole).locate is ArrayDataset.locate:
        return whole._locator.locate_all(whole._steps_of(indices))

    files: dict[str, int] = {}
    groups: dict[str, int] = {}
    columns = np.empty((3, len(samples)), np.int64)
    for sample, index in enumerate(indices.tolist()):
        try:
            file, group, row = dataset.locate(index)
        except TypeError:
            return {}
        columns[:, sample] = files.setdefault(file, len(files)), groups.setdefault(group or "", len(groups)), row
    return {
        "file": NamedCodes(list(files), columns[0]),
        "group": NamedCodes(list(groups), columns[1]),
        "row": columns[2],
    }


def _encoded(text: str) -> bytes:
    return str(text).encode("utf-8", "surrogateescape")
