"""Reading the attributes and the small arrays that describe other arrays."""

from typing import Any

import numpy as np

from batchloom.datasets.collation import as_text
from batchloom.formats.array import Array, field_error
from batchloom.formats.container import Container
from batchloom.formats.hdf5.library import H5PY_FAULTS
from batchloom.reading.engine import read
from batchloom.sizes import GIB, format_bytes

_MOST_BYTES = 16 * GIB  # the row pointers of two billion rows


class Attributes:
    """Those of one group or array. A value is read when it is asked for."""

    def __init__(self, container: Container, path: str) -> None:
        self._file = container.file.path
        self._path = path
        self._stored = container.attributes(path)
        try:
            self.names: list[str] = list(self._stored) if len(self._stored) else []
        except H5PY_FAULTS as error:
            raise field_error(self._file, path, f"its attributes are damaged ({error}). Restore the file") from error

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def get(self, name: str) -> Any:
        if name not in self.names:
            return None
        try:
            return self._stored[name]
        except H5PY_FAULTS as error:
            cause = f"its attribute {name!r} cannot be read ({error}). Restore the file"
            raise field_error(self._file, self._path, cause) from error

    def text(self, name: str) -> str:
        """Empty unless the attribute is one string."""
        if name not in self.names:
            return ""
        values = np.ravel(self.get(name))
        return as_text(values[0]) if len(values) == 1 and isinstance(values[0], str | bytes) else ""


def values_of(array: Array, container: Container) -> np.ndarray:
    if array.nbytes > _MOST_BYTES:
        raise array.error(f"it claims {format_bytes(array.nbytes)}, too much for an index: the file is damaged")
    return read(array, array.whole, container.store)
