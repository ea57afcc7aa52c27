"""Opening one field, for users' own datasets."""

from collections.abc import Mapping
from typing import Any

from batchloom.datasets.arrays.catalog import Axes, catalog_of
from batchloom.datasets.arrays.row_choice import chosen_rows
from batchloom.datasets.containers import using_storage
from batchloom.datasets.sources import parse_source
from batchloom.errors import check_integer
from batchloom.reading.field import Field


def open_field(
    source: Any,
    path: str,
    *,
    row_axis: int | None = 0,
    decode: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: Any = None,
    cache_limit: int | str | None = None,
    cache_decoded: bool = False,
) -> Field:
    """The rows of an array, through all files of a source. Only metadata is read, and no file stays open.

    The result has `len()`, `shape` and `dtype`, and `rows(numbers)` makes a request for `Dataset.request`.

    Args:
        source: A path, folder, glob, list file or list of them.
        path: The array, as in `fields`: `table.column` and `*` work too.
        row_axis: The axis of the rows. None makes each file or match of `*` one row.
        decode: Whether to apply netCDF's packing, fill values and time units.
        storage_options: For fsspec, where the source has URLs.
        cache_dir: A local folder that keeps indexes and fetched bytes, for all ranks of a node and for later runs.
        cache_limit: The most that it holds: bytes, or a string like "200GiB". By default, half the free space.
        cache_decoded: Keep decoded rows there too. They then read and shuffle as uncompressed rows do.
    """
    check_integer("row_axis", row_axis, least=None, optional=True)
    if not isinstance(path, str):
        raise ValueError(f"path={path!r} is not valid. Give the path of one array.")
    axes = Axes(row_axis)
    with using_storage(storage_options, cache_dir, cache_limit, cache_decoded):
        catalog = catalog_of(parse_source(source, "train", [path], keys=("path", "groups")), axes, "train", decode)
    chosen_rows(catalog)  # refuses a source without any
    arrays: list[Any] = [found.value for found in catalog.fields[path]]
    axis = axes.of(next((array for array in arrays if array.nbytes), arrays[0]))[0]
    return Field(arrays, () if axis is None else (axis,))
