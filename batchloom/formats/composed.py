"""Arrays whose values are put together from other arrays, or were read with the metadata."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from batchloom.formats.array import Array, Box, within
from batchloom.formats.dtypes import assign_by_name
from batchloom.io.files import File

Read = Callable[[Array, Box], np.ndarray]


class ComposedArray(Array, ABC):
    @abstractmethod
    def compose(self, box: Box, read: Read, out: np.ndarray) -> None:
        """Fill `out`, which may be strided or of a wider type, from what `read` gives. Safe from any thread."""


class HeldArray(ComposedArray):
    """Values so few that their description would be larger."""

    method = "read with the metadata"
    encoded = False

    def __init__(self, file: File, name: str, values: np.ndarray) -> None:
        super().__init__(file, name, values.shape, values.dtype, (1,) * values.ndim)
        self.values = values

    def compose(self, box: Box, read: Read, out: np.ndarray) -> None:
        assign_by_name(out, within(self.values, box))
