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
from batchloom.formats.conventions import netcdf
from batchloom.formats.conventions.metadata import Attributes, values_of
from batchloom.formats.dtypes import as_text
from batchloom.formats.hdf5.container import HDF5Container
from batchloom.formats.sparse import SparseMatrix
from batchloom.formats.views import TableColumn
from batchloom.released import old_defaults

_ANNDATA_MATRIX = re.compile(r"(?P<root>(.*/)?)(X|layers/[^/]+)")

CodeNames = tuple[tuple[int, Name], ...]  # each code with its name, in order of code


class AxisLabels:
    """One axis of an array. All but its name is read when asked for, so the container must still be open."""

    def __init__(self, container: HDF5Container, name: str, path: str, labelled: Array) -> None:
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
        return self._container.small_values(self._path)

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
        if netcdf.is_placeholder(self._attributes) or self.stored.ndim != 1 or self.stored.dtype.kind not in "iufSO":
            return None
        if self.stored.dtype.kind in "SO":
            return _as_texts(self.stored)

        scale = netcdf.one_number(self._labelled, self._attributes, "scale_factor", default=1.0)
        offset = netcdf.one_number(self._labelled, self._attributes, "add_offset", default=0.0)
        if self._time is not None:
            scale, offset = scale * self._time.unit, offset * self._time.unit + self._time.epoch
        return self.stored if (scale, offset) == (1, 0) else self.stored * np.float64(scale) + offset


def labels_of(container: Container, array: Array, known: dict[str, AxisLabels]) -> list[AxisLabels | None]:
    """The labels of each axis, or an empty list if the file gives none.

    `known` has the coordinates that the container's other arrays have, by path. New ones are added.
    """
    if not isinstance(container, HDF5Container):
        return []
    path = array.name.strip("/")
    if not array.has_scales:
        return _cells_and_genes(container, array, path) if len(array.shape) == 2 else []

    scales = container.dimensions(path)
    if len(scales) == 1 and scales[0] is None:  # it is a coordinate itself
        scales = [path]
    for scale in filter(None, scales):
        known.setdefault(scale, _Coordinate(container, posixpath.basename(scale), scale, array))
    return [None if scale is None else known[scale] for scale in scales]


def _cells_and_genes(container: HDF5Container, array: Array, path: str) -> list[AxisLabels | None]:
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
