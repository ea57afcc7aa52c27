"""The names that a file gives to the indices along an axis, such as coordinates and genes, and to integer codes."""

import contextlib
import posixpath
import re
from functools import cached_property

import h5py
import numpy as np

from batchloom.errors import DataError
from batchloom.formats.array import Array, Meaning, Name, TimeAxis
from batchloom.formats.container import Container
from batchloom.formats.conventions import netcdf, zarr
from batchloom.formats.conventions.metadata import Attributes, values_of
from batchloom.formats.dtypes import as_text
from batchloom.formats.hdf5.container import HDF5Container
from batchloom.formats.sparse import SparseMatrix
from batchloom.formats.views import TableColumn
from batchloom.formats.zarr.container import ZarrContainer
from batchloom.released import old_defaults

_ANNDATA_MATRIX = re.compile(r"(?P<root>(.*/)?)(X|layers/[^/]+)")

CodeNames = tuple[tuple[int, Name], ...]  # each code with its name, in order of code


class AxisLabels:
    """One axis of an array. All but its name is read when asked for, so the container must still be open."""

    def __init__(self, container: Container, name: str, path: str, labelled: Array) -> None:
        self.name = name
        self._container = container
        self._path = path
        self._labelled = labelled

    @cached_property
    def stored(self) -> np.ndarray:
        """The labels as the file has them, which is the least that a comparison can read."""
        return values_of(self._container.array(self._path), self._container)

    @cached_property
    def time_units(self) -> str:
        """Empty unless the values are times."""
        return ""

    def values(self) -> np.ndarray | None:
        """A number or a `str` for each index, if the file has any."""
        return _as_texts(self.stored)


class _Coordinate(AxisLabels):
    @cached_property
    def stored(self) -> np.ndarray:
        if isinstance(self._container, HDF5Container):
            return self._container.small_values(self._path)
        return values_of(self._container.array(self._path), self._container)

    @cached_property
    def _attributes(self) -> Attributes:
        return Attributes(self._container, self._path)

    @cached_property
    def _time(self) -> TimeAxis | None:
        with contextlib.suppress(DataError):  # in another calendar, times compare only with those of the same units
            return netcdf.time_axis_of(self._labelled, self._attributes)
        return None

    @cached_property
    def time_units(self) -> str:
        if self._time is not None:
            return "nanoseconds since 1970"
        return " ".join(map(self._attributes.text, ("units", "calendar"))) if netcdf.is_time(self._attributes) else ""

    def values(self) -> np.ndarray | None:
        if netcdf.is_placeholder(self._attributes) or self.stored.ndim != 1 or self.stored.dtype.kind not in "iufSUO":
            return None
        if self.stored.dtype.kind in "SUO":
            return _as_texts(self.stored)

        scale = netcdf.one_number(self._labelled, self._attributes, "scale_factor", default=1.0)
        offset = netcdf.one_number(self._labelled, self._attributes, "add_offset", default=0.0)
        if self._time is not None:
            scale, offset = scale * self._time.unit, offset * self._time.unit + self._time.epoch
        return self.stored if (scale, offset) == (1, 0) else self.stored * np.float64(scale) + offset


class _BareDimension(AxisLabels):
    """One that has only a name."""

    stored = np.zeros(0)

    def values(self) -> None:
        return None


def dimensions_of(container: Container, path: str) -> list[tuple[str, str | None] | None]:
    """For each axis of a stored array, its dimension's name and the path of its coordinate. Empty if it has none."""
    path = path.strip("/")
    if isinstance(container, ZarrContainer):
        names = zarr.dimension_names(container, path)
        return [None if name is None else (name, zarr.coordinate_path(container, path, name)) for name in names]
    if not isinstance(container, HDF5Container):
        return []
    scales = container.dimensions(path)
    if scales == [None] and Attributes(container, path).text("CLASS") == "DIMENSION_SCALE":
        scales = [path]
    return [None if scale is None else (posixpath.basename(scale), scale) for scale in scales] if any(scales) else []


def labels_of(container: Container, array: Array, known: dict[str, AxisLabels]) -> list[AxisLabels | None]:
    """The labels of each axis, or an empty list if the file gives none.

    `known` has the coordinates that the container's other arrays have, by path. New ones are added.
    """
    if not isinstance(container, HDF5Container | ZarrContainer):
        return []
    path = array.name.strip("/")
    dimensions = dimensions_of(container, path) if array.has_scales or isinstance(container, ZarrContainer) else []
    if not dimensions:
        return _cells_and_genes(container, array, path) if len(array.shape) == 2 else []

    def labels(name: str, coordinate: str | None) -> AxisLabels:
        if coordinate is None:
            return _BareDimension(container, name, "", array)
        return known.setdefault(coordinate, _Coordinate(container, name, coordinate, array))

    return [None if dimension is None else labels(*dimension) for dimension in dimensions]


def _cells_and_genes(container: Container, array: Array, path: str) -> list[AxisLabels | None]:
    matrix = _ANNDATA_MATRIX.fullmatch(path)
    if matrix is not None:
        root = matrix["root"]
        cells = _frame_index(container, root.removesuffix("raw/") + "obs")
        genes = _frame_index(container, root + "var")
    elif isinstance(array, SparseMatrix):  # as Cell Ranger writes it
        cells = _first_existing(container, f"{path}/barcodes")
        genes = _first_existing(container, f"{path}/features/id", f"{path}/genes")
    else:
        return []

    if genes is None:
        return []
    cell_labels = None if cells is None else AxisLabels(container, "cells", cells, array)
    return [cell_labels, AxisLabels(container, "genes", genes, array)]


def _frame_index(container: Container, frame: str) -> str | None:
    """The path of the names of a data frame's rows. Before AnnData 0.7, a frame is a table."""
    if container.kind(frame) == "array":
        columns = container.array(frame).dtype.names or ()
        return f"{frame}.index" if "index" in columns else None
    index = Attributes(container, frame).text("_index")
    return _first_existing(container, f"{frame}/{index}", f"{frame}/{index}/values") if index else None


def _first_existing(container: Container, *paths: str) -> str | None:
    return next((path for path in paths if container.kind(path) == "array"), None)


def _as_texts(stored: np.ndarray) -> np.ndarray:
    return np.array([as_text(text) for text in stored.ravel().tolist()])


def find_categorical(container: Container, group: str, attributes: Attributes) -> Array | None:
    """The codes with their names, if this is the group of `codes` and `categories` that AnnData writes since 0.8."""
    if attributes.text("encoding-type") != "categorical":
        return None
    codes = container.array(f"{group}/codes")
    if codes.dtype.kind not in "iu":
        raise codes.error(f"the codes of a categorical are {codes.dtype}, not integers. Write the file again")
    codes.meaning = Meaning(names=_read_names(container, f"{group}/categories"))
    return codes


def names_of(container: Container, array: Array, path: str, attributes: Attributes) -> CodeNames | None:
    """What the integers in an array stand for, if it is an enum or a categorical of AnnData 0.7 or earlier."""
    code_by_name = h5py.check_enum_dtype(array.stored)
    if code_by_name is not None:
        return tuple(sorted((int(code), as_text(name)) for name, code in code_by_name.items()))

    if container.has_one_array:  # which answers to any path
        return None
    if "categories" in attributes:  # a reference to a list of the same name, in a group beside the column
        frame, column = posixpath.split(path)
        names_path = posixpath.join(frame, "__categories", column)
        if container.kind(names_path) == "array":
            return _read_names(container, names_path)

    if isinstance(array, TableColumn) and array.outer.name.strip("/") in ("obs", "var") and not old_defaults():
        names_path = f"uns/{array.column}_categories"
        if container.kind(names_path) == "array":
            return _read_names(container, names_path)
    return None


def _read_names(container: Container, path: str) -> CodeNames:
    """From a list in which each name's index is its code."""
    if container.kind(path) == "group":  # one of pandas' nullable types, whose mask categories never use
        path = f"{path}/values"
    stored = values_of(container.array(path), container).ravel().tolist()
    names = [name if isinstance(name, int | float) else as_text(name) for name in stored]
    return tuple(enumerate(names))
