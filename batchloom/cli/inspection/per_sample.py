"""The Dataset that people write by hand, for `bench` to race: one read with the format's own library for each sample.

The command's output calls it the recipe.
"""

import bisect
import math
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from batchloom.datasets.base import Dataset
from batchloom.formats.array import Array, Box, ContiguousArray
from batchloom.formats.arrow.columns import DenseColumn, VariableColumn
from batchloom.formats.b2nd import Blosc2Array
from batchloom.formats.composed import InMemoryArray, ReferenceArray
from batchloom.formats.detection import format_of
from batchloom.formats.images import ImageFiles
from batchloom.formats.members import Names
from batchloom.formats.sparse import SparseMatrix
from batchloom.formats.tar.container import Members, Numbers, StackedMembers
from batchloom.formats.views import FlattenedArray, TableColumn
from batchloom.formats.zarr.array import ZarrArray
from batchloom.reading.field import Field

_MAX_SAMPLES = 2**20  # a race is short, so it visits only a random part of a larger dataset
_MAX_OPEN = 256  # of arrays, and of files

NumPyIndex = tuple[int | slice, ...]


class PerSampleDataset(torch.utils.data.Dataset[Any]):
    """The samples of a batchloom dataset, each as a list of its stored values, read without batchloom's engine.

    Once `time.monotonic()` has passed `deadline`, every sample is None.
    """

    def __init__(self, dataset: Dataset, memory_limit: int) -> None:
        self.deadline = math.inf

        if len(dataset) <= _MAX_SAMPLES:
            samples = np.arange(len(dataset))
        else:
            samples = np.random.default_rng(0).integers(len(dataset), size=_MAX_SAMPLES)
        self._length = len(samples)

        # The rows that the samples need are worked out here, so that the race times only the reading.
        self._requests = list(dataset._probe(samples))
        self._first_rows = [request.field.edges.tolist() for request in self._requests]  # of each array of a field
        self._open_arrays = _OpenArrayCache(memory_limit, min_arrays=len(self._requests))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, sample: int) -> list[Any] | None:
        if time.monotonic() > self.deadline:
            return None

        values = []
        for request, first_rows in zip(self._requests, self._first_rows, strict=True):
            rows = np.ravel(request.starts[sample]).tolist()
            corner = None if request.corners is None else request.corners[sample * len(rows)].tolist()
            for row in rows:
                array_number = bisect.bisect_right(first_rows, row) - 1
                array = request.field.arrays[array_number]
                row_in_array = row - first_rows[array_number]
                if isinstance(array, FlattenedArray):
                    values.append(self._read_flattened(array, row_in_array, request.length or 1))
                else:
                    index = _index_of(request.field, array, row_in_array, request.length, corner)
                    values.append(self._read(array, index))
        return values

    def close(self) -> None:
        self._open_arrays.clear()

    def _read_flattened(self, array: FlattenedArray, start: int, length: int) -> Any:
        """Read a run of values from a matrix that is seen as one long row."""
        matrix = self._open_arrays.get(array.outer)
        row, column = divmod(start, array.width)
        stop = column + length
        if stop <= array.width:
            return matrix[row, column:stop]

        row_count = math.ceil(stop / array.width)
        return matrix[row : row + row_count].ravel()[column:stop]

    def _read(self, array: Array, index: NumPyIndex) -> Any:
        """`array[index]`, read from the stored arrays that it is made of."""
        if isinstance(array, TableColumn):
            return self._read(array.outer, index)[array.column]
        if isinstance(array, InMemoryArray | Numbers):
            return array.values[index]
        if isinstance(array, ReferenceArray):
            return [self._read(target, ()) for target in np.ravel(array.targets[index])]
        if isinstance(array, SparseMatrix):
            rows, columns = _box_of(array, index)
            if array.axis == 0:
                return self._read_dense_lines(array, rows)[:, columns]
            return self._read_dense_lines(array, columns).T[rows]
        if array.base is not array:  # any other view
            box = _box_of(array, index)
            base_values = self._read(array.base, array.base_box(box))
            return array.pick(np.asarray(base_values), box)
        return self._open_arrays.get(array)[index]

    def _read_dense_lines(self, matrix: SparseMatrix, lines: slice) -> np.ndarray:
        """Read rows of a CSR matrix, or columns of a CSC one, each into a row of a dense array."""
        dense = np.zeros((lines.stop - lines.start, matrix.width), matrix.dtype)
        for dense_row, line in zip(dense, range(lines.start, lines.stop), strict=True):
            entries = (slice(matrix.indptr[line], matrix.indptr[line + 1]),)
            positions = self._read(matrix.indices, entries)
            dense_row[positions] = self._read(matrix.data, entries)
        return dense


def collate(samples: list[Any]) -> tuple[int, list[Any]]:
    """The number of samples that are not None, and a tensor for each field. What does not stack stays a list."""
    samples = [sample for sample in samples if sample is not None]
    fields: list[Any] = []
    for values in zip(*samples, strict=True):
        try:
            fields.append(torch.from_numpy(np.stack(values)))
        except (TypeError, ValueError):
            fields.append(list(values))
    return len(samples), fields


class _Rows:
    """Indexes like an array, where a library gives one row at a time."""

    def __init__(self, read_row: Callable[[int], Any], count: int, nbytes: int = 0) -> None:
        self._read_row = read_row
        self._numbers = range(count)
        self.nbytes = nbytes  # that it holds in memory

    def __getitem__(self, index: NumPyIndex) -> Any:
        rows, *inner = index or (slice(None),)
        if isinstance(rows, slice):
            return [self[row, *inner] for row in self._numbers[rows]]
        value = self._read_row(rows)
        return np.asarray(value)[*inner] if inner else value


def _read_member(members: Members, row: int) -> Any:
    """A member of a tar shard, by its offset, as the readers with an index do it."""
    members.check(np.array([row]))
    with open(members.file.path, "rb") as shard:
        shard.seek(int(members.offsets[row]))
        return members.value(row, np.frombuffer(shard.read(int(members.sizes[row])), np.uint8))


def _open_column(array: DenseColumn | VariableColumn) -> _Rows:
    """Parquet's column is loaded, and Arrow's is mapped."""
    from pyarrow import feather, ipc, memory_map, parquet

    path = array.file.path
    name, *members = array.leaf.names
    if format_of(path) == "Parquet":
        column = parquet.ParquetFile(path).read([name])[name]
    elif memory_map(path).read(6) == b"ARROW1":
        column = feather.read_table(path, [name], memory_map=True)[name]
    else:
        column = ipc.open_stream(memory_map(path)).read_all()[name]

    def read_row(row: int) -> Any:
        value = column[row].as_py()
        for member in members:
            value = [item[member] for item in value] if isinstance(value, list) else value[member]
        return value

    return _Rows(read_row, len(column), column.nbytes)


def _open_zarr(array: ZarrArray) -> Any:
    try:
        import zarr
    except ImportError as error:
        raise ImportError("The per-sample Dataset reads Zarr with its own library. Run `pip install zarr`.") from error

    path = array.file.path
    store: Any = path if os.path.isdir(path) else zarr.storage.ZipStore(path, mode="r")
    return zarr.open_array(store, path=str(array.address), mode="r")


class _OpenArrayCache:
    """Keeps files and arrays open, and NPZ members and columns loaded. Over a limit, the oldest are dropped.

    It keeps `min_arrays`, one for each field, even if they exceed `memory_limit`.
    """

    def __init__(self, memory_limit: int, min_arrays: int) -> None:
        self._memory_limit = memory_limit
        self._min_arrays = min_arrays
        self.clear()

    def clear(self) -> None:
        self._arrays: dict[Array, Any] = {}
        self._files: dict[str, h5py.File] = {}
        self._pid = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_arrays": {}, "_files": {}}

    def get(self, array: Array) -> Any:
        """Something to index for the values of this stored array."""
        if self._pid != os.getpid():  # h5py's handles do not survive a fork
            self.clear()
        if array not in self._arrays:
            self._arrays[array] = self._open(array)
            while self._is_over_limit():
                _drop_oldest(self._arrays)
        return self._arrays[array]

    def _is_over_limit(self) -> bool:
        if len(self._arrays) > _MAX_OPEN:
            return True
        if len(self._arrays) <= self._min_arrays:
            return False
        loaded = (values for values in self._arrays.values() if type(values) in (np.ndarray, _Rows))  # not memory maps
        return sum(values.nbytes for values in loaded) > self._memory_limit

    def _open(self, array: Array) -> Any:
        path = array.file.path
        if isinstance(array, StackedMembers):
            array = array.members
        if isinstance(array, Members):
            return _Rows(partial(_read_member, array), array.shape[0])
        if isinstance(array, ImageFiles):
            path_of = array.path_of
            return _Rows(lambda row: Path(path_of(row)).read_bytes(), array.shape[0])
        if isinstance(array, Names):
            return _Rows(array.row_names.__getitem__, array.shape[0])
        if isinstance(array, DenseColumn | VariableColumn):
            return _open_column(array)
        if isinstance(array, ZarrArray):
            return _open_zarr(array)
        if isinstance(array, Blosc2Array):
            import blosc2

            return blosc2.open(path, mode="r")

        file_format = "HDF5" if path in self._files else format_of(path)
        if file_format == "HDF5":
            return self._open_hdf5(array)
        if file_format == "NPZ":
            with np.load(path) as archive:
                return archive[array.name]

        if not isinstance(array, ContiguousArray):
            raise array.error("the per-sample Dataset in this race cannot read it. Name others with --fields")
        if array.fortran:
            return np.memmap(path, array.stored, mode="r", offset=array.offset, shape=array.shape, order="F")
        return np.memmap(path, array.stored, mode="r", offset=array.offset, shape=array.shape)

    def _open_hdf5(self, array: Array) -> h5py.Dataset:
        path = array.file.path
        if path not in self._files:
            self._files[path] = h5py.File(path, "r")
            if len(self._files) > _MAX_OPEN:
                _drop_oldest(self._files)

        file = self._files[path]
        if getattr(array, "root_file", array.file) != array.file or array.name not in file:
            raise array.error("it is behind an external link, which the race does not follow. Name this file itself")
        return file[array.name]


def _drop_oldest(entries: dict[Any, Any]) -> None:
    del entries[next(iter(entries))]


def _index_of(field: Field, array: Array, row: int, length: int | None, corner: list[int] | None) -> NumPyIndex:
    """The index of a row in its array, or of `length` rows from it on. With `corner`, it takes only a patch of each."""
    # With two row axes, the rows run through the second for each step along the first.
    positions: list[Any] = [row] if len(field.axes) < 2 else list(divmod(row, array.shape[field.axes[1]]))
    if length is not None:
        positions[-1] = slice(positions[-1], positions[-1] + length)
    index_by_axis = dict(zip(field.axes, positions, strict=False))  # empty if the whole array is one row

    if corner is not None:
        other_axes = [axis for axis in range(len(array.shape)) if axis not in field.axes]
        for axis, start, side in zip(other_axes, corner, field.row_shape, strict=True):
            index_by_axis[axis] = slice(start, start + side)

    axis_count = max(index_by_axis, default=-1) + 1
    return tuple(index_by_axis.get(axis, slice(None)) for axis in range(axis_count))


def _box_of(array: Array, index: NumPyIndex) -> Box:
    """The index as a slice with both bounds for every axis."""
    box = list(array.whole)
    for axis, position in enumerate(index):
        side = position if isinstance(position, slice) else slice(position, position + 1)
        start, stop, _ = side.indices(array.shape[axis])
        box[axis] = slice(start, stop)
    return tuple(box)
