"""Opening an array as what its file says that it is."""

import posixpath
from collections.abc import Iterable
from dataclasses import replace

from batchloom.formats.array import Array, field_error
from batchloom.formats.composed import InMemoryArray
from batchloom.formats.container import Container
from batchloom.formats.conventions import labels, matlab, netcdf, nullable, sparse, zarr
from batchloom.formats.conventions.metadata import Attributes
from batchloom.formats.views import as_numbers
from batchloom.formats.zarr.container import ZarrContainer
from batchloom.released import old_defaults


def open_array(container: Container, path: str, decode: bool | None = None) -> Array:
    """As `Container.array`, but it also opens sparse matrices, categoricals and references, and sets `meaning`."""
    attributes = Attributes(container, path)
    if matlab.is_object(attributes):
        raise field_error(container.file.path, path, f"it is {matlab.describe_object(attributes)}")

    if container.kind(path) != "array":
        composite = _find_composite(container, path, attributes, decode)
        if composite is not None:
            return composite
    elif netcdf.is_placeholder(attributes):
        group, name = posixpath.split(path)
        variable = posixpath.join(group, netcdf.SHADOWED_PREFIX + name)
        if container.kind(variable) == "array":
            return open_array(container, variable, decode)
        if decode is not False and not old_defaults():
            cause = "it is a netCDF dimension, not a variable, so its values are only filler. Leave it out of `fields`"
            raise field_error(container.file.path, path, cause)

    array = container.array(path)
    if matlab.holds_references(array):
        return matlab.follow_references(container, array)
    empty = matlab.empty_array(container, array, attributes)
    if empty is not None:
        return empty

    names = array.meaning.names
    if names is None and array.dtype.kind in "iu":
        names = labels.names_of(container, array, path, attributes)
    if names is not None:
        array.meaning = replace(array.meaning, names=names)
    elif array.dtype.kind in "iuf":
        array = netcdf.with_cf_meaning(container, array, attributes, decode)
    array = as_numbers(array)
    array.has_scales = "DIMENSION_LIST" in attributes or attributes.text("CLASS") == "DIMENSION_SCALE"
    return array


def _find_composite(container: Container, path: str, attributes: Attributes, decode: bool | None) -> Array | None:
    """The array that several stored ones make up together, if `path` names such a one."""
    if isinstance(container, ZarrContainer):
        if level := zarr.finest_level(container, path):
            return open_array(container, level, decode)
        if path == "is_missing" and container.kind("dates") == "array":
            return InMemoryArray(container.file, path, zarr.missing_dates(container, container.array("dates")))
    column = nullable.find_nullable(container, path, attributes, decode)
    if column is not None:
        return column
    categorical = labels.find_categorical(container, path, attributes)
    if categorical is not None:
        return categorical
    matrix = sparse.find_matrix(container, path)
    if matrix is not None:
        return matrix
    return matlab.find_in_structs(container, path)


def own_fields(container: Container) -> dict[str, str]:
    """The path for each batch key, where a file's convention has other defaults than its top-level arrays."""
    if sparse.is_scipy_file(container):
        return {"data": "/"}
    if isinstance(container, ZarrContainer) and (level := zarr.finest_level(container, "")):
        return {"image": level}
    return {}


def variables_among(container: Container, names: Iterable[str]) -> list[str]:
    """These top-level arrays as netCDF shows them: without mere dimensions, and under their own names."""
    if isinstance(container, ZarrContainer):
        return zarr.data_variables(container, list(names))
    stored_names = dict.fromkeys(names)
    dimensions = {name for name in stored_names if netcdf.is_placeholder(Attributes(container, name))}
    own_names = {netcdf.SHADOWED_PREFIX + name: name for name in dimensions}
    return [own_names.get(name, name) for name in stored_names if name not in dimensions]
