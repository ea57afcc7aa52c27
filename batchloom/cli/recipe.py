"""The Dataset that people write by hand, for `batchloom bench` to race: one h5py or NumPy read for each sample."""

import bisect
import os
import time
from typing import Any

import h5py
import numpy as np
import torch

from batchloom.datasets.base import Dataset
from batchloom.formats.array import Array, Box
from batchloom.formats.composed import HeldArray
from batchloom.formats.contiguous import ContiguousArray
from batchloom.formats.detection import format_of
from batchloom.formats.references import ReferenceArray
from batchloom.formats.sparse import SparseMatrix
from batchloom.formats.views import FlattenedArray, TableColumn
from batchloom.reading.field import Field

_MOST_SAMPLES = 2**20  # a race is short, so of more it visits a random part
_MOST_OPEN = 256


class Recipe(torch.utils.data.Dataset[Any]):
    """The stored values of a dataset's samples. After `deadline`, by `time.monotonic`, samples are None.

    Files stay open, and NPZ members stay loaded as far as `memory_limit` allows.
    """

    def __init__(self, dataset: Dataset, memory_limit: int) -> None:
        count, self.limit, self.deadline = len(dataset), memory_limit, float("inf")
        rows = (
            np.arange(count) if count <= _MOST_SAMPLES else np.random.default_rng(0).integers(count, size=_MOST_SAMPLES)
        )
        self.requests = list(dataset._probe(rows))
        self.count = len(rows)
        self.edges = [request.field.edges.tolist() for request in self.requests]
        self._open: dict[Array, Any] = {}
        self._files: dict[str, h5py.File] = {}
        self._pid = os.getpid()

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, at: int) -> list[Any] | None:
        if time.monotonic() > self.deadline:
            return None
        values = []
        for request, edges in zip(self.requests, self.edges, strict=True):
            rows = np.ravel(request.starts[at]).tolist()
            corner = None if request.corners is None else request.corners[at * len(rows)].tolist()
            for row in rows:
                part = bisect.bisect_right(edges, row) - 1
                array = request.field.arrays[part]
                values.append(self._read(request.field, array, row - edges[part], request.length, corner))
        return values

    def _read(self, field: Field, array: Array, row: int, length: int | None, corner: list[int] | None) -> Any:
        if isinstance(array, FlattenedArray):
            row, step = divmod(row, array.width)
            stop = step + (length or 1)
            if stop <= array.width:
                return self._opened(array.outer)[row, step:stop]
            return self._opened(array.outer)[row : row - -stop // array.width].ravel()[step:stop]
        places: list[Any] = [row] if len(field.axes) < 2 else list(divmod(row, array.shape[field.axes[1]]))
        if length is not None:
            places[-1] = slice(places[-1], places[-1] + length)
        index = dict(zip(field.axes, places, strict=False))
        if corner is not None:
            others = [axis for axis in range(len(array.shape)) if axis not in field.axes]
            for axis, start, side in zip(others, corner, field.row_shape, strict=True):
                index[axis] = slice(start, start + side)
        return self._indexed(array, tuple(index.get(axis, slice(None)) for axis in range(max(index, default=-1) + 1)))

    def _indexed(self, array: Array, index: tuple[Any, ...]) -> Any:
        if isinstance(array, TableColumn):
            return self._indexed(array.outer, index)[array.column]
        if isinstance(array, HeldArray):
            return array.values[index]
        if isinstance(array, ReferenceArray):
            return [self._indexed(target, ()) for target in np.ravel(array.targets[index])]
        if isinstance(array, SparseMatrix):
            box = _box_of(array, index)
            return self._dense(array, box[array.axis])[(box[0], slice(None)) if array.axis else (slice(None), box[1])]
        if array.base is not array:
            box = _box_of(array, index)
            return array.pick(np.asarray(self._indexed(array.base, array.base_box(box))), box)
        return self._opened(array)[index]

    def _dense(self, matrix: SparseMatrix, lines: slice) -> np.ndarray:
        dense = np.zeros((lines.stop - lines.start, matrix.width), matrix.dtype)
        for row, line in zip(dense, range(lines.start, lines.stop), strict=True):
            entries = (slice(*matrix.indptr[line : line + 2]),)
            row[self._indexed(matrix.indices, entries)] = self._indexed(matrix.data, entries)
        return dense.T if matrix.axis else dense

    def _opened(self, array: Array) -> Any:
        if self._pid != os.getpid():  # h5py's handles do not survive a fork
            self._open, self._files, self._pid = {}, {}, os.getpid()
        if array not in self._open:
            self._open[array] = _open(array, self._files)
            while len(self._open) > _MOST_OPEN or (
                len(self._open) > len(self.requests) and self._loaded() > self.limit
            ):
                del self._open[next(iter(self._open))]
        return self._open[array]

    def _loaded(self) -> int:
        return sum(values.nbytes for values in self._open.values() if type(values) is np.ndarray)

    def close(self) -> None:
        self._open, self._files = {}, {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": {}, "_files": {}}


def _box_of(array: Array, index: tuple[Any, ...]) -> Box:
    box = list(array.whole)
    for axis, place in enumerate(index):
        side = place if isinstance(place, slice) else slice(place, place + 1)
        box[axis] = slice(*side.indices(array.shape[axis])[:2])
    return tuple(box)


def _open(array: Array, files: dict[str, h5py.File]) -> Any:
    path = array.file.path
    if (found := "HDF5" if path in files else format_of(path)) == "HDF5":
        if path not in files:
            files[path] = h5py.File(path, "r")
            if len(files) > _MOST_OPEN:
                del files[next(iter(files))]
        name = getattr(array, "address", array.name)
        if name not in files[path]:
            raise array.error("it is behind an external link, which the race does not follow. Name this file itself")
        return files[path][name]
    if found == "NPZ":
        with np.load(path) as archive:
            return archive[array.name]
    assert isinstance(array, ContiguousArray)
    return np.memmap(path, array.stored, "r", array.offset, array.shape, "F" if array.fortran else "C")


def collate(samples: list[Any]) -> tuple[int, list[Any]]:
    """The number of samples, and a tensor for each field. What does not stack stays a list."""
    samples = [sample for sample in samples if sample is not None]
    fields = []
    for values in zip(*samples, strict=True):
        try:
            fields.append(torch.from_numpy(np.stack(values)))
        except (TypeError, ValueError):
            fields.append(list(values))  # type: ignore[arg-type]
    return len(samples), fields
