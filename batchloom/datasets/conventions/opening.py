"""Opening an array as what its file says that it is."""

import posixpath
import warnings
from collections.abc import Iterable
from dataclasses import replace

from batchloom.datasets.conventions import categoricals, matlab, netcdf, sparse
from batchloom.datasets.conventions.metadata import Attributes
from batchloom.errors import listed
from batchloom.formats.array import Array, field_error
from batchloom.formats.container import Container
from batchloom.formats.views import as_numbers

_MAX_NAMES_IN_WARNING = 5


def open_array(container: Container, path: str, decode: bool | None = None) -> Array:
    """As `Container.array`, but it also opens sparse matrices, categoricals and references, and sets `meaning`."""
    attributes = Attributes(container, path)
    if matlab.is_object(attributes):
        raise field_error(container.file.path, path, f"it is {matlab.describe_object(attributes)}")

    if container.kind(path) != "array":
        composite = _find_composite(container, path, attributes)
        if composite is not None:
            return composite
    elif netcdf.is_placeholder(attributes):
        group, name = posixpath.split(path)
        variable = posixpath.join(group, netcdf.SHADOWED_PREFIX + name)
        if container.kind(variable) == "array":
            return open_array(container, variable, decode)
        warnings.warn(
            f"{container.file.path}: field {path!r} is a netCDF dimension, not a variable, so its values are only "
            "filler. Leave it out of `fields`.",
            stacklevel=2,
        )

    array = container.array(path)
    if matlab.holds_references(array):
        return matlab.follow_references(container, array)
    empty = matlab.empty_array(container, array, attributes)
    if empty is not None:
        return empty

    names = categoricals.names_of(container, array, path, attributes) if array.dtype.kind in "iu" else None
    if names is not None:
        array.meaning = replace(array.meaning, names=names)
    elif array.dtype.kind in "iuf":
        array.meaning = netcdf.cf_meaning(array, attributes, decode)
    return as_numbers(array)


def _find_composite(container: Container, path: str, attributes: Attributes) -> Array | None:
    """The array that several stored ones make up together, if `path` names such a one."""
    if attributes.text("encoding-type") == "nullable-string-array":  # AnnData stores a missing string as empty
        return container.array(f"{path}/values")

    categorical = categoricals.find_categorical(container, path, attributes)
    if categorical is not None:
        return categorical
    matrix = sparse.find_matrix(container, path)
    if matrix is not None:
        return matrix
    return matlab.find_in_structs(container, path)


def variables_among(container: Container, names: Iterable[str]) -> list[str]:
    """These top-level arrays as netCDF shows them: without mere dimensions, and under their own names."""
    stored_names = dict.fromkeys(names)
    dimensions = {name for name in stored_names if netcdf.is_placeholder(Attributes(container, name))}
    own_names = {netcdf.SHADOWED_PREFIX + name: name for name in dimensions}
    return [own_names.get(name, name) for name in stored_names if name not in dimensions]


def warn_of_undecoded(values: Iterable[object]) -> None:
    """Warn once, for all the arrays among these values whose CF attributes were passed over."""
    undecoded = [value for value in values if isinstance(value, Array) and value.meaning.unapplied]
    if not undecoded:
        return

    first = undecoded[0]
    attributes = dict.fromkeys(name for array in undecoded for name in array.meaning.unapplied)
    others = dict.fromkeys(array.name for array in undecoded if array.name != first.name)
    also = f", as do {listed(others, most=_MAX_NAMES_IN_WARNING)}" if others else ""
    warnings.warn(
        f"{first.file.path}: field {first.name!r} comes as stored{also}, without regard to {', '.join(attributes)}. "
        "Set decode=True for the real values, with NaN where they are missing, or decode=False to keep these.",
        stacklevel=4,
    )
