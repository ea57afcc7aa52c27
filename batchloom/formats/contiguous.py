"""Arrays stored as plain bytes in one run: contiguous HDF5, NPY, stored NPZ members and raw binary."""

import numpy as np

from batchloom.formats.array import Array
from batchloom.formats.storage import in_one_piece
from batchloom.storage.files import File, Unreadable


class ContiguousArray(Array):
    """An uncompressed array whose elements lie one after another. It needs no subclass and no code to read it.

    It raises `Unreadable` if the array would reach past the end of the file.

    Args:
        file: The file that holds the bytes.
        name: The array's path in its container.
        shape: The length of each axis, as Python integers.
        stored: The type of an element, with the file's byte order, such as `np.dtype(">i4")`.
        offset: Where the first element lies, in bytes from the start of the file. It need not be aligned.
        fortran: Whether the first axis varies fastest, and not the last.
    """

    method = "mapped: stored uncompressed in one run"
    encoded = False

    def __init__(
        self,
        file: File,
        name: str,
        shape: tuple[int, ...],
        stored: np.dtype,
        offset: int,
        fortran: bool = False,
    ) -> None:
        full_shape = shape + stored.shape
        super().__init__(file, name, full_shape, stored.base, chunks=(1,) * len(full_shape))
        self.offset = offset
        self.fortran = fortran
        self.storage = in_one_piece(self.shape, self.stored.itemsize, offset, fortran)
        if offset + self.nbytes > file.size:
            raise Unreadable(
                f"the shape {self.shape} needs {offset + self.nbytes} bytes but the file has {file.size}: "
                "it is truncated. Copy or write it again"
            )
