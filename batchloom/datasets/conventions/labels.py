"""What a file says that the places along an array's axes are: netCDF's coordinates, and AnnData's genes and cells."""

import posixpath
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from batchloom.datasets.collation import as_text
from batchloom.datasets.conventions import netcdf
from batchloom.datasets.conventions.metadata import Attributes, values_of
from batchloom.datasets.conventions.netcdf_times import is_time, time_axis_of
from batchloom.errors import DataError
from batchloom.formats.array import Array
from batchloom.formats.container import Container
from batchloom.formats.hdf5.container import HDF5Container
from batchloom.formats.sparse import SparseMatrix

NANOSECONDS = "nanoseconds since 1970"

_ANNDATA_MATRIX = re.compile(r"(?P<root>(.*/)?)(X|layers/[^/]+)")


class AxisLabels(NamedTuple):
    """One axis of an array. Its values can be read only while the container is open."""

    name: str
    values: Callable[[], np.ndarray | None]  # numbers or `str`, one for each place
    time_units: str = ""  # empty unless the values are times


def labels_of(container: Container, array: Array) -> list[AxisLabels | None]:
    """The labels of each axis, or an empty list if the file gives none."""
    if not isinstance(container, HDF5Container):
        return []
    path = array.name.strip("/")
    attributes = Attributes(container, path)
    if "DIMENSION_LIST" in attributes:
        scales = container.dimensions(path)
        return [None if scale is None else _coordinate(container, array, scale) for scale in scales]
    if len(array.shape) == 1 and attributes.text("CLASS") == "DIMENSION_SCALE":
        return [_coordinate(container, array, path)]
    if len(array.shape) == 2:
        return _cells_and_genes(container, array, path)
    return []


def _coordinate(container: HDF5Container, variable: Array, path: str) -> AxisLabels:
    name = posixpath.basename(path)
    attributes = Attributes(container, path)
    if netcdf.is_placeholder(attributes):
        return AxisLabels(name, lambda: None)

    scale = netcdf.one_number(variable, attributes, "scale_factor", default=1.0)
    offset = netcdf.one_number(variable, attributes, "add_offset", default=0.0)
    time_units = ""
    if is_time(attributes):
        try:
            time = time_axis_of(variable, attributes)
            assert time is not None
            scale, offset, time_units = scale * time.unit, offset * time.unit + time.epoch, NANOSECONDS
        except DataError:  # in another calendar, times compare only with those of the same units
            time_units = f"{attributes.text('units')} {attributes.text('calendar')}"

    def values() -> np.ndarray | None:
        stored = container.small_values(path)
        if stored.ndim != 1 or stored.dtype.kind not in "iufSO":
            return None
        if stored.dtype.kind in "SO":
            return _as_texts(stored)
        return stored if (scale, offset) == (1, 0) else stored * np.float64(scale) + offset

    return AxisLabels(name, values, time_units)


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
    cell_labels = None if cells is None else AxisLabels("cells", partial(_read_texts, container, cells))
    return [cell_labels, AxisLabels("genes", partial(_read_texts, container, genes))]


def _frame_index(container: Container, frame: str) -> str | None:
    """The path of the names of a data frame's rows. Before AnnData 0.7, a frame is a table."""
    if container.kind(frame) == "array":
        columns = container.array(frame).dtype.names or ()
        return f"{frame}.index" if "index" in columns else None
    index = Attributes(container, frame).text("_index")
    return _first_existing(container, f"{frame}/{index}", f"{frame}/{index}/values") if index else None


def _first_existing(container: Container, *paths: str) -> str | None:
    return next((path for path in paths if container.kind(path) == "array"), None)


def _read_texts(container: Container, path: str) -> np.ndarray:
    return _as_texts(values_of(container.array(path), container))


def _as_texts(stored: np.ndarray) -> np.ndarray:
    return np.array([as_text(text) if isinstance(text, str | bytes) else str(text) for text in stored.ravel().tolist()])
