"""`open_field`, with which users' own datasets open their arrays."""

from collections.abc import Mapping
from typing import Any, Literal

from batchloom.datasets.arrays.catalog import Axes
from batchloom.datasets.arrays.row_choice import chosen_rows
from batchloom.datasets.arrays.scanning import catalog_of
from batchloom.datasets.sources import parse_source
from batchloom.errors import check_choice, check_integer
from batchloom.formats.conventions.metadata import first_with_values
from batchloom.reading.field import Field
from batchloom.storage.settings import using_storage


def open_field(
    source: Any,
    path: str,
    *,
    row_axis: int | None = 0,
    ragged: Literal["pad", "list"] | None = None,
    decode: bool | None = None,
    align: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: Any = None,
    cache_limit: int | str | None = None,
    cache_decoded: bool = False,
) -> Field:
    """Open one array for a `Dataset` of your own, with its rows numbered through all files of a source.

    Only metadata is read, and no file stays open.

    Args:
        source: A path, folder, glob, list file or list of them.
        path: The array, as in `fields`: `table.column` and `*` work too.
        row_axis: The axis of the rows. None makes each file or match of `*` one row.
        ragged: "pad" or "list" allows rows that differ in shape. Each is then an array of its own, in an array of
            objects. The `ragged` of your dataset says what a batch makes of them.
        decode: False leaves netCDF's packing, fill values and time units unapplied.
        align: False reads files as stored, without comparing their coordinates, dimensions and genes.
        storage_options: For fsspec, where the source has URLs.
        cache_dir: A local folder that keeps indexes and fetched bytes, for all ranks of a node and for later runs.
        cache_limit: The most that folder holds: bytes, or a string like "200GiB". By default, half the free space.
        cache_decoded: Keep decoded rows there too. They then read and shuffle as uncompressed rows do.

    Returns:
        A field with `len()`, `shape` and `dtype`. Its `rows(numbers)` makes a request for `Dataset.request` to return.
        The numbers may have any order, repeats and shape. The values then have that shape, followed by a row's.

    Raises:
        DataError: If a file is damaged or lacks the array, if the arrays do not fit together, or if they have no rows.

    Example:
        >>> import numpy as np
        >>> from batchloom import open_field
        >>> np.savez("part_0.npz", x=np.zeros((3, 8), "float32"))
        >>> np.savez("part_1.npz", x=np.ones((2, 8), "float32"))
        >>> field = open_field("part_*.npz", "x")
        >>> print(field.shape, field.dtype)
        (5, 8) float32
    """
    check_integer("row_axis", row_axis, least=None, optional=True)
    check_choice("ragged", ragged, (None, "pad", "list"))
    if not isinstance(path, str):
        raise ValueError(f"path={path!r} is not valid. Give the path of one array.")

    axes = Axes(row_axis)
    with using_storage(storage_options, cache_dir, cache_limit, cache_decoded):
        parsed_source = parse_source(source, "train", fields=[path], keys=("path", "arrays", "groups"))
        catalog = catalog_of(parsed_source, axes, "train", decode, align)
    chosen_rows(catalog)  # raises if there are none

    arrays = catalog.arrays(path)
    return Field(arrays, axes.of(first_with_values(arrays.forms)).present, ragged=bool(ragged))
