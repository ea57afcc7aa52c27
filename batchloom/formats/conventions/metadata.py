"""Reading the attributes and the small arrays that describe other arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchloom.formats.array import Array, field_error
from batchloom.formats.container import Container
from batchloom.formats.conventions.zarr import cf_attributes
from batchloom.formats.dtypes import as_text
from batchloom.formats.hdf5.library import H5PY_FAULTS
from batchloom.formats.zarr.container import ZarrContainer
from batchloom.sizes import GIB, format_bytes

_MAX_INDEX_BYTES = 16 * GIB  # the row pointers of two billion rows


class Attributes:
    """The attributes of one group or array. Their names are listed at once, and a value is read when asked for."""

    def __init__(self, container: Container, path: str) -> None:
        self._file = container.file.path
        self._path = path
        self._stored: Any = container.attributes(path)
        if isinstance(container, ZarrContainer):
            self._stored = cf_attributes(container, path)
        try:
            # Most arrays have none, and h5py counts them faster than it lists them.
            self.names: list[str] = list(self._stored) if len(self._stored) else []
        except H5PY_FAULTS as error:
            raise field_error(self._file, path, f"its attributes are damaged ({error}). Restore the file") from error

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def get(self, name: str) -> Any:
        """The value of an attribute, or None if there is none of this name."""
        if name not in self.names:
            return None
        try:
            return self._stored[name]
        except H5PY_FAULTS as error:
            cause = f"its attribute {name!r} cannot be read ({error}). Restore the file"
            raise field_error(self._file, self._path, cause) from error

    def text(self, name: str) -> str:
        """The value of an attribute that is one string. Empty if it is missing or anything else."""
        if name not in self.names:
            return ""
        values = np.ravel(np.array(self.get(name), object))  # JSON's lists may be ragged
        is_one_string = len(values) == 1 and isinstance(values[0], str | bytes)
        return as_text(values[0]) if is_one_string else ""


def values_of(array: Array, container: Container) -> np.ndarray:
    """Read the whole of an array that describes another, such as row pointers or the names of categories."""
    if array.nbytes > _MAX_INDEX_BYTES:
        raise array.error(f"it claims {format_bytes(array.nbytes)}, too much for an index: the file is damaged")
    return container.read(array, array.whole, container.store)


def first_with_values(arrays: Sequence[Array]) -> Array:
    """The first array that is not empty, or else the first. An empty one may lack the others' type and axes."""
    for array in arrays:
        if array.nbytes:
            return array
    return arrays[0]
