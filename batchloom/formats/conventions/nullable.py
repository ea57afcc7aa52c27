"""AnnData's columns of pandas' nullable types: a group of `values`, and a `mask` that is true where one is missing."""

from collections.abc import Hashable

import numpy as np

from batchloom.formats.array import Array, Box
from batchloom.formats.composed import ComposedArray, Read
from batchloom.formats.container import Container
from batchloom.formats.conventions.metadata import Attributes, values_of
from batchloom.storage.store import Store

_EXACT_IN_FLOAT64 = 2**53


def find_nullable(container: Container, group: str, attributes: Attributes, decode: bool | None) -> Array | None:
    """The values, if this is such a group. Numbers of which any is missing become floats, with NaN there."""
    encoding = attributes.text("encoding-type")
    if encoding not in ("nullable-string-array", "nullable-integer", "nullable-boolean"):
        return None
    values = container.array(f"{group}/values")
    if encoding == "nullable-string-array" or decode is False:  # a missing string is stored as empty
        return values
    mask = container.array(f"{group}/mask")
    if mask.shape != values.shape:
        raise mask.error(f"its shape {mask.shape} is not that of the values, {values.shape}. Write the file again")
    return _WithGaps(values, mask) if values_of(mask, container).any() else values


class _WithGaps(ComposedArray):
    def __init__(self, values: Array, mask: Array) -> None:
        stored = np.promote_types(values.dtype, np.float32)
        super().__init__(values.file, values.name, values.shape, stored, values.chunks)
        self.method = f"with NaN where its mask is set; {values.method}"
        self._values = values
        self._mask = mask

    @property
    def key(self) -> Hashable:
        return self._values.key, "with gaps"

    @property
    def identity(self) -> Hashable:
        return self._values.identity

    def verify(self, store: Store) -> None:
        self._values.verify(store)

    def compose(self, box: Box, read: Read, out: np.ndarray) -> None:
        out[...] = np.where(read(self._mask, box), np.nan, read(self._values, box))
        if (np.abs(out) >= _EXACT_IN_FLOAT64).any():
            raise self.error(
                "it has missing values, and integers too large for a float. Set decode=False, and read its `mask` too"
            )
