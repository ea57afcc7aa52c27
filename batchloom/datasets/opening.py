"""Opening one field, for users' own datasets."""

from typing import Any

from batchloom.datasets.catalog import Axes, catalog_of
from batchloom.datasets.row_choice import chosen_rows
from batchloom.datasets.sources import parse_source
from batchloom.errors import check_integer
from batchloom.reading.field import Field


def open_field(source: Any, path: str, *, row_axis: int | None = 0, decode: bool | None = None) -> Field:
    """The rows of an array, through all files of a source. Only metadata is read, and no file stays open.

    The result has `len()`, `shape` and `dtype`, and `rows(numbers)` makes a request for `Dataset.request`.

    Args:
        source: A path, folder, glob, list file or list of them.
        path: The array, as in `fields`: `table.column` and `*` work too.
        row_axis: The axis of the rows. None makes each file or match of `*` one row.
        decode: Whether to apply netCDF's packing, fill values and time units.
    """
    check_integer("row_axis", row_axis, least=None, optional=True)
    if not isinstance(path, str):
        raise ValueError(f"path={path!r} is not valid. Give the path of one array.")
    axes = Axes(row_axis)
    catalog = catalog_of(parse_source(source, "train", [path], keys=("path", "groups")), axes, "train", decode)
    chosen_rows(catalog)  # refuses a source without any
    arrays: list[Any] = [found.value for found in catalog.fields[path]]
    axis = axes.of(next((array for array in arrays if array.nbytes), arrays[0]))[0]
    return Field(arrays, () if axis is None else (axis,))
