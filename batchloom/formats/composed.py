"""Arrays whose values are put together from other arrays, or are already in memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from batchloom.formats.array import Array, Box, values_in
from batchloom.formats.dtypes import assign_by_name
from batchloom.storage.files import File

Read = Callable[[Array, Box], np.ndarray]  # gives the values in a box of any array


class ComposedArray(Array, ABC):
    """An array that has no bytes of its own in the file, such as a sparse matrix."""

    @abstractmethod
    def compose(self, box: Box, read: Read, out: np.ndarray) -> None:
        """Fill `out`, which may be strided or of a wider type, from what `read` gives. Safe from any thread."""


class InMemoryArray(ComposedArray):
    """An array so small that its values were read with the metadata, and stay in memory."""

    method = "read with the metadata"
    encoded = False

    def __init__(self, file: File, name: str, values: np.ndarray) -> None:
        super().__init__(file, name, values.shape, values.dtype, chunks=(1,) * values.ndim)
        self.values = values

    def compose(self, box: Box, read: Read, out: np.ndarray) -> None:
        assign_by_name(out, values_in(self.values, box))
